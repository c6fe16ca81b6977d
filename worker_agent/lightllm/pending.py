"""The requests that a bridge has in hand, and what has arrived for each."""

import asyncio
from collections import OrderedDict
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from controlplane.tasks import race
from worker_agent.lightllm.failures import BridgeError
from worker_agent.lightllm.messages import DecodeNode, Finish, Token

T = TypeVar("T")

MAX_REQUESTS = 8192  # Several times what a worker runs at once: LightLLM's default is 1,000.
# The websocket is shared, so it cannot wait for one slow reader. This is minutes of output.
MAX_UNREAD_TOKENS = 16_384
FAILURES_KEPT = 1024  # For the other leg of a pair, which comes soon or not at all.

_TRANSFER_FAILED = 4
_FAILED_FINISHES = {3: "aborted the request", _TRANSFER_FAILED: "could not transfer the KV cache"}


class Slot(Generic[T]):
    """A value that arrives once."""

    def __init__(self) -> None:
        self.value: T | None = None
        self._filled = asyncio.Event()

    def put(self, value: T) -> None:
        if self.value is None:
            self.value = value
            self._filled.set()

    async def get(self) -> T:
        await self._filled.wait()
        assert self.value is not None
        return self.value


class PendingRequest:
    """One request, by LightLLM's group id. On a prefill bridge it is also the legs' room."""

    def __init__(self, group: int) -> None:
        self.group = group
        self.holders = 0
        self.claimed = False  # By a proxy's request.
        self.running = False  # The worker has it, and would have to be told to stop.
        self.doubtful_tokens = 0  # How many more may be a failed transfer in disguise.
        self.prompt_ids = Slot[list[int]]()
        self.decode_node = Slot[DecodeNode]()
        self.cached_tokens = Slot[int]()  # Known when prefill is over.
        self.failure = Slot[BridgeError]()
        self._tokens: list[Token] = []
        self._more = asyncio.Event()

    def add(self, token: Token) -> None:
        if token.finish != Finish.RUNNING:
            self.running = False
        finish = token.finish
        if self.doubtful_tokens:
            self.doubtful_tokens -= 1
            if (finish, token.metadata.id, token.metadata.logprob) == (Finish.STOP, 0, 0.0):
                finish = _TRANSFER_FAILED
        if not Finish.RUNNING <= finish <= Finish.LENGTH:
            what = _FAILED_FINISHES.get(finish, f"ended with the unknown status {finish}")
            self.failure.put(BridgeError(502, f"The LightLLM worker {what}."))
        elif len(self._tokens) >= MAX_UNREAD_TOKENS:
            self.failure.put(BridgeError(503, "The answer is not being read."))
        else:
            self._tokens.append(token)
            self._more.set()

    async def tokens(self) -> list[Token]:
        """All that have come since the last call, and at least one."""
        await self._more.wait()
        self._more.clear()
        tokens, self._tokens = self._tokens, []
        return tokens


async def unless_interrupted(
    work: Coroutine[Any, Any, T],
    request: PendingRequest,
    interruption: Coroutine[Any, Any, BridgeError],
) -> T:
    """The result of `work`, unless the request fails or `interruption` comes first."""

    async def attempt() -> T | BridgeError:
        try:
            return await work
        except BridgeError as failure:  # Returned, so that failures which coincide make no group.
            return failure

    outcome: T | BridgeError = await race(attempt(), request.failure.get(), interruption)
    if isinstance(outcome, BridgeError):
        raise outcome
    return outcome


class PendingRequests:
    def __init__(self) -> None:
        self._open: dict[int, PendingRequest] = {}
        self._failed: OrderedDict[int, BridgeError] = OrderedDict()

    def get(self, group: int) -> PendingRequest | None:
        return self._open.get(group)

    @contextmanager
    def hold(self, group: int) -> Iterator[PendingRequest]:
        """The proxy's request or the other bridge's may come first, so either opens the entry."""
        request = self._open.get(group) or self._new(group)
        request.holders += 1
        try:
            yield request
        finally:
            request.holders -= 1
            if not request.holders:
                self._close(request)

    def fail_all(self, failure: BridgeError) -> None:
        for request in self._open.values():
            request.running = False
            request.failure.put(failure)

    def _new(self, group: int) -> PendingRequest:
        if len(self._open) >= MAX_REQUESTS:
            raise BridgeError(503, f"The bridge already has {MAX_REQUESTS} requests.")
        request = self._open[group] = PendingRequest(group)
        if group in self._failed:
            request.failure.put(self._failed[group].copy())
        return request

    def _close(self, request: PendingRequest) -> None:
        del self._open[request.group]
        if request.failure.value is not None:
            self._failed[request.group] = request.failure.value.copy()
            if len(self._failed) > FAILURES_KEPT:
                self._failed.popitem(last=False)
