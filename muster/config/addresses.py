"""`hostname` and `port`, which both of TensorRT-LLM's files have."""

import re

import click

from controlplane.net.urls import authority, base_url, host_and_port
from muster.config.document import Document


def take_host(document: Document) -> tuple[str, str, int | None]:
    """The scheme, host and port. The hostname may be written as a URL, with or without a port."""
    url = document.take("hostname", _url) or "http://localhost"
    port = document.take("port", click.IntRange(0, 65535))
    host, url_port = host_and_port(url)
    if url.endswith(f":{url_port}"):
        if port not in (None, url_port):
            raise document.error("port", f"{port} is not the port in `hostname`, {url_port}")
        port = url_port
    return url.partition(":")[0], host, port


def _url(text: str) -> str:
    text = re.sub(r"(?i)^etcd://", "", text.strip())
    is_bare_ipv6 = text.count(":") > 1 and not re.search(r"[/\[]", text)
    return base_url(authority(text, None) if is_bare_ipv6 else text)
