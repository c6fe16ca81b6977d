"""Ports that no other test process, and no outgoing connection, will take."""

import fcntl
import os
import random
import socket
import tempfile
from collections import deque
from pathlib import Path

# Below every system's ephemeral range, so the kernel never lends one to a client socket.
PORTS = range(20_000, 32_000)
BLOCK = 50
# Settled on import, before each process of pytest gets a folder of its own for temporary files.
LOCKS = Path(tempfile.gettempdir(), f"muster-test-ports-{os.getuid()}")

_unused: deque[int] = deque()


def free_port() -> int:
    return free_ports(1)[0]


def free_ports(count: int) -> list[int]:
    """Consecutive ports, which stay reserved for this process until it exits."""
    while True:
        if len(_unused) < count:
            _unused.clear()
            _unused.extend(_claim_blocks(-(-count // BLOCK)))
        ports = [_unused.popleft() for _ in range(count)]
        if all(map(_can_bind, ports)):
            return ports


def is_listening(port: int, host: str = "127.0.0.1") -> bool:
    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError:
        return False
    return True


def _claim_blocks(count: int) -> range:
    starts = PORTS[: len(PORTS) - count * BLOCK + 1 : BLOCK]
    # Not the global generator: a test may have seeded it alike in every process.
    for start in random.Random().sample(starts, len(starts)):
        ports = range(start, start + count * BLOCK)
        if _lock_all(ports[::BLOCK]):
            return ports
    raise RuntimeError(f"no {count * BLOCK} consecutive test ports are free")


def _lock_all(blocks: range) -> bool:
    """Lock a file for each block. The descriptors stay open, so the locks end with the process."""
    LOCKS.mkdir(exist_ok=True)
    locks = [os.open(LOCKS / str(block), os.O_CREAT | os.O_RDWR, 0o600) for block in blocks]
    try:
        for lock in locks:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        for lock in locks:
            os.close(lock)
        return False
    return True


def _can_bind(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
