"""Serves Prometheus metrics."""

import asyncio
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route


def metrics_route(*collectors: Collector, path: str = "/metrics") -> Route:
    """Serves the collectors' metrics, and the process's CPU time, memory and descriptors."""
    everything = [*collectors, ProcessCollector(registry=None)]

    async def scrape(_: Request) -> Response:
        pieces = []
        for collector in everything:
            for family in collector.collect():
                pieces.append(generate_latest(_Only(family)))
                await asyncio.sleep(0)  # A large cluster's take long enough to hold up streams.
        return Response(b"".join(pieces), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return Route(path, scrape)


@dataclass(eq=False)
class _Only(Collector):
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]
