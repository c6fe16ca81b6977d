"""The private port of a replica: its load feed, its state and the operator's routes."""

import asyncio
from collections.abc import Callable

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from controlplane.feeds.demand import DEMAND_PATH
from controlplane.feeds.figures import FIGURES_PATH
from controlplane.feeds.load import LOAD_FEED_PATH
from controlplane.registry.membership import Membership
from proxy.http.server import Server
from proxy.placement import Placer
from proxy.telemetry.stats import ProxyStats
from proxy.telemetry.usage import TenantUsage
from proxy.upstream.pools import WorkerPools


def admin_routes(
    replica_id: str,
    membership: Membership,
    placer: Placer,
    server: Server,
    pools: WorkerPools,
    stats: ProxyStats,
    usage: TenantUsage,
    unready_reason: Callable[[], str | None],
) -> list[Route]:
    async def load_feed(request: Request) -> Response:
        return placer.load_feed.response()

    async def state(request: Request) -> Response:
        body = {
            "id": replica_id,
            "revision": membership.revision,
            "stale_seconds": membership.stale_seconds,
            "store_error": membership.store_error,
            "unready_reason": unready_reason(),
            "leaving": server.leaving,
            "requests": server.requests,
            "buffered_bytes": server.budget.used,
            "troubles": server.troubles,
            "client_connections": len(server.connections),
            "worker_connections": pools.open_connections,
            "tasks": len(asyncio.all_tasks()),
            "usage": usage.reports(),
            "routing": placer.describe(),
            "recent": stats.recent(),
        }
        return Response(msgspec.json.encode(body), media_type="application/json")

    async def figures(request: Request) -> Response:
        return Response(msgspec.json.encode(stats.figures()), media_type="application/json")

    async def demand(request: Request) -> Response:
        return Response(msgspec.json.encode(placer.demand()), media_type="application/json")

    return [
        Route(LOAD_FEED_PATH, load_feed),
        Route("/state", state),
        Route(FIGURES_PATH, figures),
        Route(DEMAND_PATH, demand),
    ]
