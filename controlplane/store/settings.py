"""How to reach a store."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from controlplane.net.urls import base_url

_ETCD_PORT = 2379


@dataclass(frozen=True)
class EtcdSettings:
    LOCAL: ClassVar[str] = f"http://127.0.0.1:{_ETCD_PORT}"

    urls: tuple[str, ...]
    ca_cert: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, urls: str, **credentials: Any) -> Self:
        """From `URL[,URL]`, each `http://`, `https://`, `etcd://` or bare. Raises ValueError."""
        members = [re.sub(r"(?i)^\s*etcd://", "", url) for url in urls.split(",") if url.strip()]
        return cls(tuple(base_url(url, default_port=_ETCD_PORT) for url in members), **credentials)

    def __post_init__(self) -> None:
        if not self.urls:
            raise ValueError("no etcd member is named")
        if bool(self.cert) != bool(self.key):
            raise ValueError("a client certificate for etcd and its key go together")
        if bool(self.user) != bool(self.password):
            raise ValueError("a user for etcd and a password go together")
        self._check_certificates()

    @property
    def tls(self) -> bool:
        """Any sign of TLS turns it on for every member, so that none is reached in the clear."""
        return bool(self.ca_cert or self.cert) or any(u.startswith("https:") for u in self.urls)

    def _check_certificates(self) -> None:
        """gRPC would report a bad file only as a connection that keeps failing."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if self.ca_cert:
                context.load_verify_locations(self.ca_cert)
        except OSError as error:
            raise ValueError(f"{self.ca_cert} is not a PEM certificate: {error}") from None
        try:
            if self.cert:
                context.load_cert_chain(self.cert, self.key, password="")
        except OSError as error:
            problem = f"{self.cert} and {self.key} are not a PEM certificate and its key"
            raise ValueError(f"{problem}: {error}") from None


@dataclass(frozen=True)
class BuiltinSettings:
    """A `muster store`."""

    url: str
    secret: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str, secret: str | None = None) -> Self:
        return cls(base_url(url), secret)


StoreSettings = EtcdSettings | BuiltinSettings
