"""Reads one counter from an engine's or an agent's metrics."""

import asyncio

import httpx
from prometheus_client.parser import text_string_to_metric_families

from controlplane.net.serving import CONTROL_TIMEOUT, control_client

MAX_METRICS_BYTES = 16 << 20  # An engine's have some 100 kB for each rank.


async def scrape(url: str, key: str | None, name: str, label: str | None = None) -> float | None:
    """The sum of its samples, or of those with this value of a label. None if there are none."""
    try:
        lines = [line for line in (await _fetch(url, key)).splitlines() if line.startswith(name)]
        families = list(text_string_to_metric_families("\n".join(lines)))
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, ValueError):
        return None
    samples = (sample for family in families for sample in family.samples)
    values = [each.value for each in samples if label is None or label in each.labels.values()]
    return sum(values) if values else None


async def _fetch(url: str, key: str | None) -> str:
    body = bytearray()
    async with (
        asyncio.timeout(CONTROL_TIMEOUT),
        control_client(key) as client,
        client.stream("GET", f"{url}/metrics") as reply,
    ):
        async for piece in reply.raise_for_status().aiter_bytes():
            body += piece
            if len(body) > MAX_METRICS_BYTES:
                raise ValueError("the metrics are too long")
    return body.decode()
