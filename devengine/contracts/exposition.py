"""Prometheus's text format, for the engines that report their load in it."""

from collections.abc import Iterable

from devengine.server import Response

Sample = tuple[str, dict[str, object], float]


def metrics_response(prefix: str, samples: Iterable[Sample]) -> Response:
    lines = []
    for name, labels, value in samples:
        pairs = ",".join(f'{key}="{_escape(label)}"' for key, label in labels.items())
        lines.append(f"{prefix}:{name}{{{pairs}}} {float(value)}\n")
    return Response("".join(lines).encode(), 200, "text/plain; version=0.0.4; charset=utf-8")


def _escape(label: object) -> str:
    return str(label).replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
