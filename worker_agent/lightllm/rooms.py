"""How the two bridges of a request meet: the prefill bridge's routes, and their client.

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
from worker_agent.lightllm.endpoint import Caller, Endpoint
from worker_agent.lightllm.failures import BridgeError, within
from worker_agent.lightllm.messages import DecodeNode, group_of
from worker_agent.lightllm.pending import PendingRequest, PendingRequests, unless_interrupted
from worker_agent.lightllm.sampling import SamplingFields, TokenId

T = TypeVar("T")

ROOMS = "/pd/rooms"
REGISTRY_LAG = 2.0  # A proxy may hear of a new prefill worker before we do.
GIVE_UP_TIMEOUT = 0.5  # It is a courtesy: the proxy aborts the other leg too.


class Prompt(msgspec.Struct):
    prompt_ids: list[int]


class Prefill(msgspec.Struct):
    cached_tokens: int


class Round(msgspec.Struct):
    """A later round of a long answer, for which no proxy sends the prefill bridge a leg."""

    prompt_ids: list[TokenId]
    fields: SamplingFields
    node: DecodeNode


class _Error(msgspec.Struct):
    message: str
    param: str | None
    code: str | int


class _Refusal(msgspec.Struct):
    error: _Error


class RoomRoutes:
    """The prefill bridge's side. Each route but the last waits for its prefill worker."""

    def __init__(self, requests: PendingRequests, timeout: float) -> None:
        self._requests = requests
        self._timeout = timeout
        self.routes = [
            Route(ROOMS + "/{room:int}", Endpoint(self._tell_prompt), methods=["GET"]),
            Route(ROOMS + "/{room:int}/decode", Endpoint(self._take_node), methods=["POST"]),
            Route(ROOMS + "/{room:int}", Endpoint(self._give_up), methods=["DELETE"]),
        ]

    async def _tell_prompt(self, caller: Caller) -> Prompt:
        with self._requests.hold(_group(caller)) as request:
            return Prompt(await self._wait(request.prompt_ids.get(), request, caller))

    async def _take_node(self, caller: Caller) -> Prefill:
        try:
            node = msgspec.json.decode(await caller.body(), type=DecodeNode)
        except ValueError as error:
            raise BridgeError(400, f"The decode node is not valid: {error}") from None
        with self._requests.hold(_group(caller)) as request:
            if request.prompt_ids.value is None and request.failure.value is None:
                raise BridgeError(409, "No prompt is waiting in this room.")
            request.decode_node.put(node)
            return Prefill(await self._wait(request.cached_tokens.get(), request, caller))

    async def _give_up(self, caller: Caller) -> object:
        with self._requests.hold(_group(caller)) as request:
            request.failure.put(BridgeError(502, "The generation bridge gave up the request."))
        return {}

    async def _wait(
        self, value: Coroutine[Any, Any, T], request: PendingRequest, caller: Caller
    ) -> T:
        async with within(self._timeout, "The prefill worker did not get to the request"):
            return await unless_interrupted(value, request, caller.disconnect())


def _group(caller: Caller) -> int:
    return group_of(caller.request.path_params["room"])


class RoomClient:
    """The decode bridge's side of one room."""

    def __init__(self, client: httpx.AsyncClient, url: str) -> None:
        self._client = client
        self._url = url

    async def prompt_ids(self) -> list[int]:
        return (await self._ask("GET", self._url, None, Prompt)).prompt_ids

    async def prefill(self, node: DecodeNode) -> int:
        """Have the prompt's KV sent to `node`. Returns how many of its tokens were cached."""
        body = msgspec.json.encode(node)
        return (await self._ask("POST", self._url + "/decode", body, Prefill)).cached_tokens

    async def prefill_round(self, round_: Round) -> None:
        await self._ask("POST", self._url + "/round", msgspec.json.encode(round_), Prefill)

    async def give_up(self) -> None:
        with suppress(httpx.HTTPError):
            await self._client.delete(self._url, timeout=GIVE_UP_TIMEOUT)

    async def _ask(self, method: str, url: str, body: bytes | None, shape: type[T]) -> T:
        patient = httpx.Timeout(self._client.timeout.connect, read=None)  # The caller has a limit.
        try:
            reply = await self._client.request(method, url, content=body, timeout=patient)
            if reply.is_success:
                return msgspec.json.decode(reply.content, type=shape)
            if reply.status_code == 401:
                raise BridgeError(502, "The context bridge has another --cluster-secret.")
            error = msgspec.json.decode(reply.content, type=_Refusal).error
        except (httpx.HTTPError, ValueError) as trouble:
            raise BridgeError(
                502, f"The context bridge failed: {type(trouble).__name__}."
            ) from None
        if method == "GET" and reply.status_code in (400, 413):  # Its verdict on the same request.
            code = error.code if isinstance(error.code, str) else None
            raise BridgeError(reply.status_code, error.message, param=error.param, code=code)
        raise BridgeError(502, f"At the context bridge: {error.message}")


class PrefillBridges:
    """The prefill bridges that are registered, by the address that a proxy gives for them."""

    def __init__(self, store: Store, client: httpx.AsyncClient) -> None:
        """`client` presents the cluster secret."""
        self.needed = asyncio.Event()  # Only a decode bridge has to watch the registry.
        self._client = client
        self._membership = Membership(store, self._note)
        self._agents: dict[tuple[str, int | None], str | None] | None = None
        self._changed = asyncio.Event()

    async def run(self) -> NoReturn:
        await self.needed.wait()
        await self._membership.run()

    @asynccontextmanager
    async def open_room(self, host: str, port: int, room: int) -> AsyncIterator[RoomClient]:
        room_client = RoomClient(
            self._client, f"{await self._agent_at(host.strip('[]'), port)}{ROOMS}/{room}"
        )
        try:
            yield room_client
        except BaseException:
            await room_client.give_up()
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
