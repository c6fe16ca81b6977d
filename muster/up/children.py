"""The processes that `muster up` starts, none of which outlives it."""

import asyncio
import ctypes
import os
import signal
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

STOP_GRACE = 5.0  # An idle process stops in a fraction of this; a long stream is not waited for.
LOG_TAIL_LINES = 15  # Enough for the end of a traceback.
PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Child:
    name: str
    process: asyncio.subprocess.Process
    log: Path

    @property
    def running(self) -> bool:
        return self.process.returncode is None

    def exit_report(self) -> str:
        tail = self.log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
        return "\n    ".join([f"{self.name} exited with status {self.process.returncode}", *tail])

    def signal(self, number: signal.Signals) -> None:
        if self.running:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)


class Children:
    """Stops its children when the block ends, the last started first."""

    def __init__(self, logs: Path) -> None:
        self.all: list[Child] = []
        self.exits: asyncio.Queue[Child] = asyncio.Queue()  # Of those that were not retired.
        self._watchers: set[asyncio.Task[None]] = set()
        self._logs = logs
        # MUSTER_PORT, say, was meant for `up`. Each child gets its settings as flags.
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("MUSTER_", "ETCD_"))
        }

    async def start(self, name: str, command: Sequence[str]) -> Child:
        path = self._logs / f"{name}.log"
        with path.open("wb") as log:
            process = await asyncio.create_subprocess_exec(
                *command,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment,
                start_new_session=True,  # Ctrl-C reaches only us, so that we choose the order.
                preexec_fn=_die_with_parent(),
            )
        self.all.append(child := Child(name, process, path))
        self._watchers.add(watcher := asyncio.create_task(self._watch(child)))
        watcher.add_done_callback(self._watchers.remove)
        return child

    async def _watch(self, child: Child) -> None:
        await child.process.wait()
        if child in self.all:
            self.exits.put_nowait(child)

    async def retire(self, names: Collection[str]) -> None:
        """Stop these children, and forget them."""
        retiring = [child for child in self.all if child.name in names]
        self.all = [child for child in self.all if child not in retiring]
        await _stop(retiring)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await _stop(self.all)


async def _stop(children: Sequence[Child]) -> None:
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_GRACE):
                for child in reversed(children):
                    child.signal(signal.SIGTERM)
                    await child.process.wait()
    finally:
        for child in children:
            child.signal(signal.SIGKILL)
        for child in children:
            await child.process.wait()


def _die_with_parent() -> Callable[[], object] | None:
    """What a child runs first, on Linux, so that it ends even if we are killed with SIGKILL."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
