"""A replica's two ports, and the addresses by which others know them."""

import secrets
import socket

from controlplane.net import serving
from controlplane.net.urls import authority
from controlplane.store import stock_routes
from controlplane.workers import Replica
from proxy.app.settings import ProxySettings
from proxy.http import sockets


class Listeners:
    """Binds both. Raises `ListenError`."""

    def __init__(self, settings: ProxySettings) -> None:
        serving.require_secret(settings.admin_host, settings.cluster_secret)
        if settings.serve_cluster_storage:
            stock_routes.require_consent(settings.host, settings.allow_remote_workers)
        self._settings = settings
        self.tls = (
            sockets.tls_context(settings.tls_cert, settings.tls_key) if settings.tls_cert else None
        )
        self.public = sockets.reserve(settings.host, settings.port, shared=settings.reuse_port)
        self.is_open = False  # Whether the public port takes connections.
        self.admin = serving.bind(settings.admin_host, settings.admin_port)
        self.replica = Replica(
            id=f"proxy-{secrets.token_hex(6)}",
            url=f"{'https' if self.tls else 'http'}://{self._public_address()}",
            admin_url=admin_url(settings, _port(self.admin)),
        )

    def open(self) -> None:
        """Take connections, and write the address where a launcher waits for it, all at once."""
        sockets.listen(self.public)
        self.is_open = True
        if path := self._settings.report_addr:
            draft = path.with_name(f".{path.name}.{self.replica.id}")
            try:
                draft.write_text(f"{self._public_address()}\n")
                draft.replace(path)
            except OSError as error:
                raise serving.ListenError(f"cannot write {path}: {error.strerror}") from error

    def _public_address(self) -> str:
        host = serving.advertised_host(self._settings.host, self._settings.advertise_host)
        return authority(host, _port(self.public))


def admin_url(settings: ProxySettings, port: int) -> str:
    """An admin port that is kept on loopback is not reached by the public port's name."""
    host = settings.admin_host
    kept_back = serving.is_loopback(host) and not serving.is_loopback(settings.host)
    advertised = host if kept_back else serving.advertised_host(host, settings.advertise_host)
    return serving.http_url(advertised, port)


def _port(sock: socket.socket) -> int:
    return int(sock.getsockname()[1])
