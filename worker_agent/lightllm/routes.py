"""The bridge's own port, where proxies find a worker that takes dual dispatch."""

from functools import partial

import httpx
import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from controlplane.workers import Role
from worker_agent.lightllm.completions import Completion, read_completion
from worker_agent.lightllm.endpoint import CALLER_LEFT, Endpoint, Exchange
from worker_agent.lightllm.failures import Failure, bad_field
from worker_agent.lightllm.legs import Legs
from worker_agent.lightllm.messages import group_of
from worker_agent.lightllm.pending import Call, Calls, unless_interrupted


class _Abort(msgspec.Struct):
    rid: str


class Api:
    def __init__(self, calls: Calls) -> None:
        self.legs: Legs | None = None  # While a worker is attached.
        self._calls = calls
        self._by_request_id: dict[str | None, Call] = {}
        completions, chat = (Endpoint(partial(self._complete, chat=c)) for c in (False, True))
        self.routes = [
            Route("/v1/completions", completions, methods=["POST"]),
            Route("/v1/chat/completions", chat, methods=["POST"]),
            Route("/abort_request", Endpoint(self._abort), methods=["POST"]),
            Route("/tokens", Endpoint(self._count_tokens), methods=["POST"]),
            Route("/token_load", self._relay),
            Route("/health", self._relay),
        ]

    async def _complete(self, exchange: Exchange, *, chat: bool) -> object:
        body, legs = await exchange.body(), self._attached()
        constrains = legs.session.greeting.start_args.output_constraint_mode != "none"
        completion = read_completion(body, legs.model, chat=chat, constrains=constrains)
        with self._calls.hold(group_of(completion.body.bootstrap_room)) as call:
            if call.claimed:
                raise bad_field("bootstrap_room", "is in use")
            call.claimed = True
            return await self._run(legs, completion, call, exchange)

    async def _run(
        self, legs: Legs, completion: Completion, call: Call, exchange: Exchange
    ) -> object:
        leg = (
            legs.prefill(completion, call)
            if legs.session.greeting.role is Role.PREFILL
            else legs.decode(completion, call, exchange.stream)
        )
        self._by_request_id[completion.body.rid] = call
        try:
            return await unless_interrupted(leg, call, exchange.disconnect())
        except Failure as failure:
            call.failure.put(failure)  # For the other bridge to find.
            raise
        finally:
            self._by_request_id.pop(completion.body.rid, None)
            legs.session.stop(call)

    async def _abort(self, exchange: Exchange) -> object:
        try:
            request_id = msgspec.json.decode(await exchange.body(), type=_Abort).rid
        except ValueError as error:
            raise Failure(400, f"The request is not valid: {error}") from None
        if call := self._by_request_id.get(request_id):
            call.failure.put(Failure(CALLER_LEFT, "The request was aborted."))
        return {}

    async def _count_tokens(self, exchange: Exchange) -> object:
        return await self._ask_worker("POST", "/tokens", await exchange.body())

    async def _relay(self, request: Request) -> Response:
        try:
            return JSONResponse(await self._ask_worker("GET", request.url.path))
        except Failure as failure:
            return JSONResponse(failure.body, failure.status)

    async def _ask_worker(self, method: str, path: str, body: bytes | None = None) -> object:
        legs = self._attached()
        try:
            reply = await legs.client.request(method, legs.url + path, content=body)
            return reply.raise_for_status().json()
        except (httpx.HTTPError, ValueError) as error:
            raise Failure(503, f"The worker's {path} failed: {type(error).__name__}.") from None

    def _attached(self) -> Legs:
        if self.legs is None:
            raise Failure(503, "No LightLLM worker is connected to this bridge.")
        return self.legs
