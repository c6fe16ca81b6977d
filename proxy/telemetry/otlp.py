"""Whether and where to send traces. Nothing here needs the `otlp` extra until tracing is on."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Self
from urllib.parse import urlsplit

from controlplane.net.urls import authority
from proxy.lifecycle.dispatcher import Dispatch

GRPC_PORT = 4317
HTTP_PORT = 4318
HTTP_PATH = "/v1/traces"

Traced = Callable[[Dispatch, str], Dispatch]  # Wraps the dispatch of the replica with this id.


@dataclass(frozen=True)
class Endpoint:
    url: str
    grpc: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises `ValueError`. Where OpenTelemetry's variables name no protocol, the URL does."""
        text = text.strip()
        parts = urlsplit(text if "://" in text else f"//{text}")
        if parts.scheme not in ("", "grpc", "http", "https") or not parts.hostname:
            raise ValueError("an OTLP endpoint is an http://, https:// or grpc:// URL with a host")
        if parts.username or parts.password:
            raise ValueError("give an OTLP endpoint's credentials in OTEL_EXPORTER_OTLP_HEADERS")
        scheme, path = "https" if parts.scheme == "https" else "http", parts.path.rstrip("/")
        protocol = _chosen_protocol() or ("grpc" if parts.port == GRPC_PORT and not path else "")
        if "grpc" in (parts.scheme, protocol):
            return cls(f"{scheme}://{authority(parts.hostname, parts.port or GRPC_PORT)}", True)
        port = parts.port or (None if parts.scheme else HTTP_PORT)
        address = authority(parts.hostname, port) if port else parts.netloc
        return cls(f"{scheme}://{address}{path or HTTP_PATH}", False)


def usable_endpoint(endpoint: str) -> str:
    """Raises `ValueError`, with what to do about it, if traces cannot be sent there."""
    Endpoint.parse(endpoint)
    try:
        import_module("proxy.telemetry.export")
    except ImportError:
        advice = "in Muster's folder, pip install '.[otlp]'"
        raise ValueError(f"the otlp extra is missing: {advice}") from None
    return endpoint


@asynccontextmanager
async def tracing(endpoint: str | None) -> AsyncIterator[Traced]:
    if endpoint is None:
        yield lambda dispatch, _: dispatch
        return
    from proxy.telemetry.export import exporting
    from proxy.telemetry.spans import TracedDispatch

    async with exporting(Endpoint.parse(endpoint)) as tracer:
        yield lambda dispatch, replica_id: TracedDispatch(dispatch, tracer, replica_id)


def _chosen_protocol() -> str | None:
    return os.getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.getenv(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
