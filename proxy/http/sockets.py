"""The public port's socket and its TLS, and what the kernel knows of a client's."""

import asyncio
import contextlib
import fcntl
import socket
import ssl
import sys
import termios
from pathlib import Path

from controlplane.net.serving import ListenError, http_url

BACKLOG = 4096  # Linux caps this at `net.core.somaxconn`.


def reserve(host: str, port: int, *, shared: bool) -> socket.socket:
    """Bind, but do not listen yet: on a shared port, a listener is dealt connections at once."""
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        with contextlib.ExitStack() as on_failure:
            sock = on_failure.enter_context(socket.socket(family, socket.SOCK_STREAM))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
            sock.bind(address)
            on_failure.pop_all()
    except (OSError, UnicodeError) as error:
        raise ListenError(f"cannot listen on {http_url(host, port)}: {error}") from error
    return sock


def listen(sock: socket.socket) -> None:
    """A reserved port can still be taken, by whoever listens on it first."""
    try:
        sock.listen(BACKLOG)
    except OSError as error:
        address = http_url(*sock.getsockname()[:2])
        raise ListenError(f"cannot listen on {address}: {error}") from error


def tls_context(cert: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key)
    except OSError as error:
        raise ListenError(f"cannot use the TLS certificate {cert} and its key: {error}") from error
    return context


def unacknowledged_bytes(transport: asyncio.Transport) -> int:
    """What the kernel has taken from us and the client has not, where the system tells."""
    try:
        count = fcntl.ioctl(transport.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4))
    except (OSError, TypeError, ValueError):
        return 0
    return int.from_bytes(count, sys.byteorder)


def was_reset(transport: asyncio.Transport) -> bool:
    """For a socket that is no longer read, and so would not tell."""
    return bool(transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
