"""The bridge's own port, where proxies find a worker that takes dual dispatch."""

from functools import partial

import httpx
import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from controlplane.workers import Role
from worker_agent.lightllm.completions import read_completion
from worker_agent.lightllm.endpoint import CALLER_LEFT, Caller, Endpoint
from worker_agent.lightllm.failures import BridgeError
from worker_agent.lightllm.legs import LegRunner
from worker_agent.lightllm.pending import PendingRequest, unless_interrupted
from worker_agent.lightllm.rooms import ROOMS, Round


class _Abort(msgspec.Struct):
    rid: str


class BridgeRoutes:
    def __init__(self) -> None:
        self.runner: LegRunner | None = None  # While a worker is attached.
        self._by_request_id: dict[str | None, PendingRequest] = {}
        completions, chat = (Endpoint(partial(self._complete, chat=c)) for c in (False, True))
        self.routes = [
            Route("/v1/completions", completions, methods=["POST"]),
            Route("/v1/chat/completions", chat, methods=["POST"]),
            Route("/abort_request", Endpoint(self._abort), methods=["POST"]),
            Route("/tokens", Endpoint(self._count_tokens), methods=["POST"]),
            Route("/token_load", self._relay),
            Route("/health", self._relay),
        ]
        # This one is for other bridges, so it goes on the agent's port, with the rooms' routes.
        prefill_round = Endpoint(self._prefill_round)
        self.round_route = Route(ROOMS + "/{room:int}/round", prefill_round, methods=["POST"])

    async def _complete(self, caller: Caller, *, chat: bool) -> object:
        body, runner = await caller.body(), self._attached()
        completion = read_completion(body, chat=chat)
        with runner.claim(completion.body.bootstrap_room) as request:
            leg = (
                runner.prefill(completion, request)
                if runner.session.handshake.role is Role.PREFILL
                else runner.decode(completion, request, caller.stream)
            )
            self._by_request_id[completion.body.rid] = request
            try:
                return await unless_interrupted(leg, request, caller.disconnect())
            finally:
                self._by_request_id.pop(completion.body.rid, None)

    async def _prefill_round(self, caller: Caller) -> object:
        try:
            round_ = msgspec.json.decode(await caller.body(), type=Round)
        except ValueError as error:
            raise BridgeError(400, f"The round is not valid: {error}") from None
        runner = self._attached()
        with runner.claim(caller.request.path_params["room"]) as request:
            leg = runner.prefill_round(round_, request)
            return await unless_interrupted(leg, request, caller.disconnect())

    async def _abort(self, caller: Caller) -> object:
        try:
            request_id = msgspec.json.decode(await caller.body(), type=_Abort).rid
        except ValueError as error:
            raise BridgeError(400, f"The request is not valid: {error}") from None
        if request := self._by_request_id.get(request_id):
            request.failure.put(BridgeError(CALLER_LEFT, "The request was aborted."))
        return {}

    async def _count_tokens(self, caller: Caller) -> object:
        return await self._ask_worker("POST", "/tokens", await caller.body())

    async def _relay(self, request: Request) -> Response:
        try:
            return JSONResponse(await self._ask_worker("GET", request.url.path))
        except BridgeError as failure:
            return JSONResponse(failure.body, failure.status)

    async def _ask_worker(self, method: str, path: str, body: bytes | None = None) -> object:
        runner = self._attached()
        try:
            reply = await runner.client.request(method, runner.url + path, content=body)
            return reply.raise_for_status().json()
        except (httpx.HTTPError, ValueError) as error:
            raise BridgeError(503, f"The worker's {path} failed: {type(error).__name__}.") from None

    def _attached(self) -> LegRunner:
        if self.runner is None:
            raise BridgeError(503, "No LightLLM worker is connected to this bridge.")
        return self.runner
