"""The cluster-storage routes of a replica whose store is in another process."""

import httpx
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from controlplane.store import stock_routes

_RELAYED_HEADERS = (b"origin",)  # By which the store knows a web page, and refuses it.


def relayed_routes(store_url: str, client: httpx.AsyncClient) -> list[Route]:
    def route(path: str) -> Route:
        async def relay(request: Request) -> Response:
            try:
                reply = await client.request(
                    request.method,
                    store_url + path,
                    params=tuple(request.query_params.multi_items()),
                    content=await request.body(),
                    headers=[(k, v) for k, v in request.headers.raw if k in _RELAYED_HEADERS],
                )
            except httpx.HTTPError:
                return JSONResponse({"result": False, "error": "the store is away"}, 503)
            return Response(reply.content, reply.status_code, media_type="application/json")

        return Route(path, relay, methods=["GET", "POST", "DELETE"])

    return [route(path) for path in stock_routes.PATHS]
