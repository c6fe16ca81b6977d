"""The private HTTP listeners of agents, monitors and proxies, and the client that calls them."""

import asyncio
import hmac
import ipaddress
import resource
import signal
import socket
import ssl
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from typing import NoReturn, TypeVar
from urllib.parse import urlsplit

import httpx
import msgspec
import uvicorn
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from controlplane.net.urls import authority

T = TypeVar("T")

BACKLOG = 2048  # Every replica reconnects to every feed at once after a restart.
CLOSE_GRACE = 0.5  # For a reply that is already written to leave a closing listener.
CONTROL_TIMEOUT = 5.0  # Control calls do no real work, so a slower one has gone wrong.
KEEPALIVE_EXPIRY = 4.0  # Engines and uvicorn close an idle connection after 5 s.

# Addresses reserved for documentation. They select the default route and never get a packet.
_ELSEWHERE = {socket.AF_INET: "192.0.2.1", socket.AF_INET6: "2001:db8::1"}

MAX_BODY_BYTES = 2**21  # For a control request. etcd's own limit is 1.5 MiB.


class ListenError(Exception):
    """A listener cannot be set up as asked. The message says what to change."""


def bind(host: str, port: int) -> socket.socket:
    """A listening socket. Port 0 takes any free one."""
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        raise ListenError(f"cannot listen on {authority(host, port)}: {error}") from error


def http_url(host: str, port: int) -> str:
    return "http://" + authority(host, port)


def is_loopback(host: str) -> bool:
    address = _ip_address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def is_wildcard(host: str) -> bool:
    address = _ip_address(host)
    return address is not None and address.is_unspecified


def advertised_host(host: str, advertise: str | None) -> str:
    """The host at which others reach a listener that is bound to `host`."""
    if advertise:
        return advertise
    if not is_wildcard(host):
        return host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect((_ELSEWHERE[family], 9))
            return str(route.getsockname()[0])
    except OSError:  # No default route, as on an internal container network.
        return socket.gethostname()


def require_secret(host: str, secret: str | None) -> None:
    if not secret and not is_loopback(host):
        raise ListenError(
            f"feeds and admin routes on {host} are beyond loopback and need a secret: "
            "give every Muster process the same --cluster-secret (MUSTER_CLUSTER_SECRET)"
        )


async def serve(
    app: ASGIApp,
    sock: socket.socket,
    *,
    secret: str | None,
    open_paths: Collection[str] = ("/health",),
) -> NoReturn:
    """Serve `app` on `sock` until cancelled, then close the socket and every connection."""
    config = uvicorn.Config(
        _Guard(app, secret, open_paths),
        backlog=BACKLOG,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
    )
    config.load()
    # `Server.serve` would take over signals, tick ten times a second and wait for endless feeds.
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup([sock])
    try:
        never: asyncio.Future[NoReturn] = asyncio.Future()
        await never
    finally:
        await _close(server)


def control_client(secret: str | None) -> httpx.AsyncClient:
    """A client for control traffic, which presents `secret` as a bearer token."""
    return httpx.AsyncClient(
        headers={b"authorization": f"Bearer {secret}".encode()} if secret else {},
        timeout=CONTROL_TIMEOUT,
        limits=httpx.Limits(max_keepalive_connections=20, keepalive_expiry=KEEPALIVE_EXPIRY),
        verify=tls_context(),
        trust_env=False,
    )


@cache
def tls_context() -> ssl.SSLContext:
    """Trusts the system's authorities. Shared, since loading them takes some 20 ms."""
    return ssl.create_default_context()


def shutdown_requested() -> asyncio.Event:
    """An event that SIGTERM and SIGINT set from now on, in place of ending the process."""
    requested = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, requested.set)
    return requested


class _Guard:
    """Admits holders of the secret or, where there is none, anyone but a foreign web page."""

    def __init__(self, app: ASGIApp, secret: str | None, open_paths: Collection[str]) -> None:
        self._app = app
        self._expected = f"Bearer {secret}".encode() if secret else None
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["path"] in self._open_paths else self._refusal(Headers(scope=scope))
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> Response | None:
        if self._expected is None:
            if _from_foreign_page(headers):
                return JSONResponse({"error": "other sites' pages may not call this port"}, 403)
        elif not hmac.compare_digest(
            headers.get("authorization", "").encode("latin-1"), self._expected
        ):
            body = {"error": "the cluster secret is missing or wrong"}
            return JSONResponse(body, 401, {"www-authenticate": "Bearer"})
        return None


def _from_foreign_page(headers: Headers) -> bool:
    """Browsers name the origin of every request that can change state. Programs name none."""
    if "origin" not in headers:
        return False
    try:
        origin = urlsplit(headers["origin"])
    except ValueError:
        return True
    # A page whose own name was rebound to loopback matches Host, so the name is checked too.
    return origin.netloc != headers.get("host") or not is_loopback(origin.hostname or "")


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None


async def _close(server: uvicorn.Server) -> None:
    state = server.server_state
    for listener in server.servers:
        listener.close()
    for connection in list(state.connections):
        connection.transport.close()
    if state.tasks:
        await asyncio.wait(state.tasks, timeout=CLOSE_GRACE)
    for connection in list(state.connections):
        connection.transport.abort()
    for task in state.tasks:
        task.cancel()


async def read_body(request: Request, kind: type[T]) -> T:
    """Decode a control request's JSON body, or raise an `HTTPException` of 400 or 413."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is longer than {MAX_BODY_BYTES} bytes")
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HTTPException(400, f"bad body: {error}") from None


def raise_descriptor_limit() -> None:
    """Raise the limit on open files, whose usual 1,024 is too low for a large cluster."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS has no hard limit, and refuses to lift the soft.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
