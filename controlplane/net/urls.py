"""Servers' addresses, as people and engines write them."""

import re
from urllib.parse import urlsplit

_HOST = re.compile(r"[\w.:%-]+", re.ASCII)


def base_url(text: str, *, default_port: int | None = None) -> str:
    """`scheme://host[:port]` from a URL or a bare `host:port`. Raises ValueError."""
    text = text.strip()
    if "@" in text:
        raise ValueError("a server's URL must not hold a user name or password")
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        host, port = parts.hostname or "", parts.port
    except ValueError as error:
        raise ValueError(f"{text!r} is not a URL: {error}") from None
    if parts.scheme not in ("http", "https"):
        raise ValueError(f"{text!r} is not an http or https URL")
    if not _HOST.fullmatch(host) or port == 0:
        raise ValueError(f"{text!r} has no usable host and port")
    if parts.path.strip("/") or parts.query:
        raise ValueError(f"{text!r} must end after its host and port")
    return f"{parts.scheme}://{authority(host, port or default_port)}"


def authority(host: str, port: int | None) -> str:
    """Host and port as they stand in a URL, where an IPv6 address needs brackets."""
    if ":" in host:
        host = f"[{host.strip('[]')}]"
    return host if port is None else f"{host}:{port}"


def host_and_port(url: str) -> tuple[str, int]:
    """Where a connection to `url` goes."""
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
