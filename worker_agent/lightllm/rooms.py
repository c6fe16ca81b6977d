"""How the two bridges of a request meet: the context bridge's routes, and their client.

The prefill worker unpickles part of what is posted here, so these routes stand behind the cluster
secret, and that secret goes only to agents that the registry names.
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, NoReturn, TypeVar

import httpx
import msgspec
from starlette.routing import Route

from controlplane.capabilities import Engine
from controlplane.registry.membership import Membership
from controlplane.registry.view import Update
from controlplane.store import Store
from controlplane.workers import Role
from worker_agent.lightllm.endpoint import Endpoint, Exchange
from worker_agent.lightllm.failures import Failure, within
from worker_agent.lightllm.messages import DecodeNode, group_of
from worker_agent.lightllm.pending import Call, Calls, unless_interrupted

T = TypeVar("T")

ROOMS = "/pd/rooms"
REGISTRY_LAG = 2.0  # A proxy may hear of a new context worker before we do.
FAREWELL_TIMEOUT = 0.5  # It is a courtesy: the proxy aborts the other leg too.


class Prompt(msgspec.Struct):
    prompt_ids: list[int]


class Prefill(msgspec.Struct):
    cached_tokens: int


class _Error(msgspec.Struct):
    message: str
    param: str | None
    code: str | int


class _Refusal(msgspec.Struct):
    error: _Error


class Rooms:
    """The context bridge's side. Each route but the last waits for its prefill worker."""

    def __init__(self, calls: Calls, timeout: float) -> None:
        self._calls = calls
        self._timeout = timeout
        self.routes = [
            Route(ROOMS + "/{room:int}", Endpoint(self._tell_prompt), methods=["GET"]),
            Route(ROOMS + "/{room:int}/decode", Endpoint(self._take_node), methods=["POST"]),
            Route(ROOMS + "/{room:int}", Endpoint(self._give_up), methods=["DELETE"]),
        ]

    async def _tell_prompt(self, exchange: Exchange) -> Prompt:
        with self._calls.hold(_group(exchange)) as call:
            return Prompt(await self._wait(call.prompt_ids.get(), call, exchange))

    async def _take_node(self, exchange: Exchange) -> Prefill:
        try:
            node = msgspec.json.decode(await exchange.body(), type=DecodeNode)
        except ValueError as error:
            raise Failure(400, f"The decode node is not valid: {error}") from None
        with self._calls.hold(_group(exchange)) as call:
            if call.prompt_ids.value is None and call.failure.value is None:
                raise Failure(409, "No prompt is waiting in this room.")
            call.decode_node.put(node)
            return Prefill(await self._wait(call.cached_tokens.get(), call, exchange))

    async def _give_up(self, exchange: Exchange) -> object:
        with self._calls.hold(_group(exchange)) as call:
            call.failure.put(Failure(502, "The generation bridge gave up the request."))
        return {}

    async def _wait(self, value: Coroutine[Any, Any, T], call: Call, exchange: Exchange) -> T:
        async with within(self._timeout, "The prefill worker did not get to the request"):
            return await unless_interrupted(value, call, exchange.disconnect())


def _group(exchange: Exchange) -> int:
    return group_of(exchange.request.path_params["room"])


class Visit:
    """The generation bridge's side of one room."""

    def __init__(self, client: httpx.AsyncClient, url: str) -> None:
        self._client = client
        self._url = url

    async def prompt_ids(self) -> list[int]:
        return (await self._ask("GET", self._url, None, Prompt)).prompt_ids

    async def prefill(self, node: DecodeNode) -> int:
        """Have the prompt's KV sent to `node`. Returns how many of its tokens were cached."""
        body = msgspec.json.encode(node)
        return (await self._ask("POST", self._url + "/decode", body, Prefill)).cached_tokens

    async def give_up(self) -> None:
        with suppress(httpx.HTTPError):
            await self._client.delete(self._url, timeout=FAREWELL_TIMEOUT)

    async def _ask(self, method: str, url: str, body: bytes | None, shape: type[T]) -> T:
        patient = httpx.Timeout(self._client.timeout.connect, read=None)  # The caller has a limit.
        try:
            reply = await self._client.request(method, url, content=body, timeout=patient)
            if reply.is_success:
                return msgspec.json.decode(reply.content, type=shape)
            if reply.status_code == 401:
                raise Failure(502, "The context bridge has another --cluster-secret.")
            error = msgspec.json.decode(reply.content, type=_Refusal).error
        except (httpx.HTTPError, ValueError) as trouble:
            raise Failure(502, f"The context bridge failed: {type(trouble).__name__}.") from None
        if method == "GET" and reply.status_code in (400, 413):  # Its verdict on the same request.
            code = error.code if isinstance(error.code, str) else None
            raise Failure(reply.status_code, error.message, param=error.param, code=code)
        raise Failure(502, f"At the context bridge: {error.message}")


class Partners:
    """The context bridges that are registered, by the address that a proxy gives for them."""

    def __init__(self, store: Store, client: httpx.AsyncClient) -> None:
        """`client` presents the cluster secret."""
        self.needed = asyncio.Event()  # Only a generation bridge has to watch the registry.
        self._client = client
        self._membership = Membership(store, self._note)
        self._agents: dict[tuple[str, int | None], str | None] | None = None
        self._changed = asyncio.Event()

    async def run(self) -> NoReturn:
        await self.needed.wait()
        await self._membership.run()

    @asynccontextmanager
    async def visit(self, host: str, port: int, room: int) -> AsyncIterator[Visit]:
        visit = Visit(self._client, f"{await self._agent_at(host.strip('[]'), port)}{ROOMS}/{room}")
        try:
            yield visit
        except BaseException:
            await visit.give_up()
            raise

    async def _agent_at(self, host: str, port: int) -> str:
        async with within(REGISTRY_LAG, "No registered context bridge had the bootstrap address"):
            while not (url := self._directory().get((host, port))):
                await self._changed.wait()
        return url

    def _directory(self) -> dict[tuple[str, int | None], str | None]:
        if self._agents is None:
            self._agents = {
                (worker.host, worker.bootstrap_port): worker.agent_url
                for worker in self._membership.workers.values()
                if worker.engine is Engine.LIGHTLLM and worker.role is Role.PREFILL
            }
        return self._agents

    def _note(self, _: Update) -> None:
        self._agents = None
        self._changed.set()  # Wakes everyone who waits now.
        self._changed.clear()
