"""The public port: who may call it, and which code answers which route."""

import asyncio
import hmac
import random
from collections.abc import Callable, Collection, Sequence
from functools import partial
from urllib.parse import parse_qsl

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as StarletteRequest
from starlette.responses import Response
from starlette.routing import BaseRoute

from proxy.api import openai
from proxy.api.inference import InferenceRoutes, LaterOrder, Order, Orders
from proxy.api.sglang import generate as sglang
from proxy.engines import drop_handoff_fields
from proxy.http.asgi import call_asgi
from proxy.http.reply import Reply
from proxy.http.request import Request
from proxy.protocol.errors import ApiError, detach
from proxy.protocol.fields import Fields, parse_body, raw
from proxy.request import Job
from proxy.trtllm.templates import refuse_templates

# Each turns a body into an order. Starlette answers every other route.
INFERENCE_ROUTES: InferenceRoutes = {
    ("POST", "/v1/completions"): openai.completions,
    ("POST", "/v1/chat/completions"): openai.chat,
    ("POST", "/v1/embeddings"): openai.embeddings,
    ("POST", "/v1/responses"): openai.responses,
    ("POST", "/v1/rerank"): sglang.rerank,
    ("PUT", "/generate"): sglang.generate,
}

OPEN_PATHS = frozenset({"/health", "/healthz", "/liveness", "/readiness"})  # Balancers have no key.
# Like those, these are answered from memory. They count against no limit, since a replica that is
# full must not look dead. Every other route does.
LISTINGS = ("/v1/models", "/cluster_info", "/version", "/get_model_name", "/prometheus/metrics")

MAX_INLINE_BYTES = 1 << 20  # Checking a larger body could hold up other requests' tokens.

_REPLY_HEADERS = b"x-muster-replica: %b\r\nx-request-id: %b\r\n"


class PublicApi:
    def __init__(
        self,
        orders: Orders,
        routes: Sequence[BaseRoute],
        *,
        inference_routes: InferenceRoutes,
        replica_id: str,
        api_keys: Collection[str],
        open_paths: Collection[str],
        allows_templates: bool,
        total_timeout: float | None,
        on_refusal: Callable[[ApiError], None],
    ) -> None:
        self._orders = orders
        self._inference_routes = INFERENCE_ROUTES | inference_routes
        self._starlette = starlette_app(routes)
        self._replica_id = replica_id.encode()
        self._api_keys = [key.encode() for key in api_keys]
        self._open_paths = OPEN_PATHS.union(open_paths)
        self._allows_templates = allows_templates
        self._total_timeout = total_timeout
        self._on_refusal = on_refusal

    def admit(self, request: Request) -> bool:
        if request.path in self._open_paths:
            return False
        if self._api_keys:
            scheme, _, key = request.headers.get(b"authorization", b"").partition(b" ")
            known = any(hmac.compare_digest(key.strip(), ours) for ours in self._api_keys)
            if scheme.lower() != b"bearer" or not known:
                message = "The API key is missing or wrong."
                challenge = {"www-authenticate": "Bearer"}
                raise ApiError(401, message, code="invalid_api_key", headers=challenge)
        if request.headers.get(b"content-encoding", b"").lower() not in (b"", b"identity"):
            message = "Compressed bodies, such as gzip, are not read: send no Content-Encoding."
            raise ApiError(415, message, headers={"accept-encoding": "identity"})
        return not request.path.startswith(LISTINGS)

    def refused(self, error: ApiError) -> None:
        self._on_refusal(error)

    async def handle(self, request: Request, reply: Reply) -> None:
        request_id = request.headers.get(b"x-request-id") or b"%032x" % random.getrandbits(128)
        request.headers[b"x-request-id"] = request_id
        reply.headers += _REPLY_HEADERS % (self._replica_id, request_id)
        take_order = self._inference_routes.get((request.method, request.path))
        if take_order is None:
            await self._answer_otherwise(request, reply)
            return
        try:
            if len(request.body) > MAX_INLINE_BYTES:
                order = await reply.account.in_thread(partial(self._read, request, take_order))
            else:
                order = self._read(request, take_order)
            if not isinstance(order, Order):
                order = await order(reply.account)
            jobs = self._orders.jobs(order, request, reply.account)
        except ApiError as error:
            self.refused(error)
            reply.refuse(error)
            return
        try:
            if self._total_timeout is None:
                await self._orders.serve(order, jobs, reply)
            else:
                await self._serve_within(self._total_timeout, order, jobs, reply)
        except ApiError as error:
            reply.refuse(error)

    def _read(
        self, request: Request, take_order: Callable[[Fields], Order | LaterOrder]
    ) -> Order | LaterOrder:
        if request.method == "GET":
            query = parse_qsl(request.query.decode("latin-1"))
            return take_order({name: raw(value) for name, value in query})
        fields = parse_body(request.body)
        if not self._allows_templates:
            refuse_templates(fields)
        return take_order(drop_handoff_fields(fields))

    async def _serve_within(
        self, seconds: float, order: Order, jobs: list[Job], reply: Reply
    ) -> None:
        def expire() -> None:
            for job in jobs:
                if not job.timeline.ended:
                    job.timeline.status = 504  # Or it would count as a client that left.

        timer = asyncio.get_running_loop().call_later(seconds, expire)
        try:
            async with asyncio.timeout(seconds):
                await self._orders.serve(order, jobs, reply)
        except TimeoutError:
            message = f"The answer took longer than this proxy's --total-timeout of {seconds:g} s."
            raise ApiError(504, message, code="total_timeout") from None
        finally:
            timer.cancel()

    async def _answer_otherwise(self, request: Request, reply: Reply) -> None:
        if allowed := [method for method, path in self._inference_routes if path == request.path]:
            message = f"Method Not Allowed: {request.method} {request.path}"
            reply.refuse(ApiError(405, message, headers={"allow": ", ".join(sorted(allowed))}))
        else:
            await call_asgi(self._starlette, request, reply)


def starlette_app(routes: Sequence[BaseRoute]) -> Starlette:
    """An application whose errors have OpenAI's shape."""
    app = Starlette(routes=routes, exception_handlers={ApiError: _render, HTTPException: _render})
    app.router.redirect_slashes = False
    return app


def _render(request: StarletteRequest, error: Exception) -> Response:
    detach(error)
    if isinstance(error, HTTPException):
        route = f"{request.method} {request.scope['path']}"
        headers = dict(error.headers or {})
        error = ApiError(error.status_code, f"{error.detail}: {route}", headers=headers)
    assert isinstance(error, ApiError)
    return Response(error.body, error.status, error.headers, media_type="application/json")
