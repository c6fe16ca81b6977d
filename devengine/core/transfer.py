"""Moving a prompt's KV from the prefill worker to the decode worker, over a socket.

The decode worker connects and sends a `Pull`; the answer is a `Parcel` or a `Denial`. A
hand-off has a key that both sides know, and can be collected once.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import msgspec
from xxhash import xxh3_64_intdigest

from devengine.core.engine import Prefilled
from devengine.core.errors import HandoffMisused, TransferFailed
from devengine.core.model import Token
from devengine.core.sequence import SequenceState
from devengine.core.stats import Stats

SPENT_KEYS_KEPT = 4096  # A key is reused by a retry, which comes soon or not at all.
MAX_PULL_BYTES = 64 * 1024  # A pull is a key and two numbers; anything larger is not one.
MAX_PARCEL_BYTES = 2**31  # The real model's whole context is a fifth of this.
RELEASE_SECONDS = 1  # A refusal waits for this courtesy, and the pin would expire anyway.
_LENGTH_BYTES = 4


class Address(NamedTuple):
    host: str
    port: int


class Source(msgspec.Struct, frozen=True):
    """Who computed a prompt."""

    port: int
    rank: int
    ranks: int


class Pull(msgspec.Struct, frozen=True):
    key: str
    prompt_digest: int
    tokens_held: int  # The puller has this much of the prompt cached already.


class Parcel(msgspec.Struct, frozen=True, tag=True):
    kv: bytes
    first_token: Token
    cached_tokens: int
    source: Source


class Denial(msgspec.Struct, frozen=True, tag=True):
    reason: str
    misuse: bool = False


_REUSED = Denial("The hand-off was already used", misuse=True)
_GONE = Denial("The hand-off has expired, was aborted, or never existed")

_Message = TypeVar("_Message")
_PULLS = msgspec.msgpack.Decoder(Pull)
_ANSWERS: "msgspec.msgpack.Decoder[Parcel | Denial]" = msgspec.msgpack.Decoder(Parcel | Denial)


async def pull(address: Address, key: str, job: SequenceState, timeout: float) -> Parcel:
    """Collect the KV of the job's prompt, beyond the tokens that it has cached."""
    answer = await _ask(address, Pull(key, _digest(job), job.cached_tokens), timeout)
    if isinstance(answer, Denial):
        raise (HandoffMisused if answer.misuse else TransferFailed)(answer.reason)
    return answer


async def release(address: Address, key: str) -> None:
    """Free a pinned hand-off without collecting it: a pull for no prompt spends the key."""
    with suppress(TransferFailed):
        await _ask(address, Pull(key, prompt_digest=0, tokens_held=0), RELEASE_SECONDS)


async def _ask(address: Address, request: Pull, timeout: float) -> Parcel | Denial:
    try:
        async with asyncio.timeout(timeout):
            reader, writer = await asyncio.open_connection(*address)
            with closing(writer):
                _send(writer, request)
                return await _receive(reader, _ANSWERS, MAX_PARCEL_BYTES)
    except (OSError, EOFError, ValueError, OverflowError) as error:
        raise TransferFailed(f"KV transfer failed: {type(error).__name__}") from error


@dataclass(frozen=True, slots=True)
class _Pin:
    prefilled: Prefilled
    source: Source
    expiry: asyncio.TimerHandle


@dataclass(frozen=True, slots=True)
class _Puller:
    request: Pull
    writer: asyncio.StreamWriter


class Outbox:
    """The prefill worker's side.

    Either the KV comes first and waits for its puller (`pin`), or the puller comes first and the
    KV is computed for it (`meet`).
    """

    def __init__(self, address: Address, timeout: float, stats: Stats) -> None:
        self.admits_early_pullers = False
        self._address = address
        self._timeout = timeout
        self._stats = stats
        self._opening: asyncio.Task[asyncio.Server] | None = None
        self._pins: dict[str, _Pin] = {}
        self._pullers: dict[str, asyncio.Future[_Puller]] = {}
        self._meetings: set[str] = set()
        self._spent: OrderedDict[str, Denial] = OrderedDict()

    def __len__(self) -> int:
        return len(self._pins) + len(self._meetings)

    async def port(self) -> int:
        """Listens from the first call on, so that a worker that hands nothing off needs no port."""
        if self._opening is None:
            self._opening = asyncio.create_task(asyncio.start_server(self._serve, *self._address))
        server = await asyncio.shield(self._opening)
        port: int = server.sockets[0].getsockname()[1]
        return port

    def pin(self, key: str, prefilled: Prefilled, source: Source) -> None:
        self._require_fresh(key)
        expiry = asyncio.get_running_loop().call_later(self._timeout, self._expire, key)
        self._pins[key] = _Pin(prefilled, source, expiry)
        prefilled.engine.pin(prefilled.job)

    async def meet(
        self, key: str, prefill: Callable[[], Awaitable[Prefilled]], source: Source
    ) -> Prefilled:
        """Wait for the puller, and only then prefill and send."""
        self._require_fresh(key)
        self._meetings.add(key)
        puller = None
        try:
            puller = await self._wait_for_puller(key)
            with closing(puller.writer):
                prefilled = await prefill()
                if puller.writer.is_closing():
                    raise TransferFailed("The generation worker gave up the transfer")
                prefilled.engine.pin(prefilled.job)
                answer = await _transfer(puller.request, prefilled, source)
                _send(puller.writer, answer)
            if isinstance(answer, Denial):
                raise TransferFailed(answer.reason)
            return prefilled
        finally:
            self._meetings.remove(key)
            self._pullers.pop(key, None)
            self._spend(key, collected=puller is not None)

    async def _wait_for_puller(self, key: str) -> _Puller:
        try:
            return await asyncio.wait_for(self._puller(key), self._timeout)
        except TimeoutError:
            self._stats.expired += 1
            raise TransferFailed("No generation worker came for the KV cache") from None

    def _puller(self, key: str) -> asyncio.Future[_Puller]:
        return self._pullers.setdefault(key, asyncio.get_running_loop().create_future())

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, ValueError):
            async with asyncio.timeout(self._timeout):
                request = await _receive(reader, _PULLS, MAX_PULL_BYTES)
            if answer := await self._answer_now(request):
                _send(writer, answer)
                return
            self._puller(request.key).set_result(_Puller(request, writer))
            try:
                await reader.read(1)  # Ends when either side closes the connection.
            finally:
                self._pullers.pop(request.key, None)

    async def _answer_now(self, request: Pull) -> Parcel | Denial | None:
        key = request.key
        if pin := self._pins.pop(key, None):
            pin.expiry.cancel()
            self._spend(key, collected=True)
            return await _transfer(request, pin.prefilled, pin.source)
        if key in self._spent:
            return self._spent[key]
        if (meeting := self._pullers.get(key)) and meeting.done():
            return _GONE if meeting.cancelled() else _REUSED
        return None if self.admits_early_pullers else _GONE

    def _require_fresh(self, key: str) -> None:
        if key in self._pins or key in self._meetings or key in self._spent:
            self._stats.misused += 1
            raise HandoffMisused(_REUSED.reason)

    def _spend(self, key: str, *, collected: bool) -> None:
        self._spent[key] = _REUSED if collected else _GONE
        if len(self._spent) > SPENT_KEYS_KEPT:
            self._spent.popitem(last=False)

    def _expire(self, key: str) -> None:
        prefilled = self._pins.pop(key).prefilled
        prefilled.engine.unpin(prefilled.job)
        self._stats.expired += 1


async def _transfer(request: Pull, prefilled: Prefilled, source: Source) -> Parcel | Denial:
    """Takes the transfer's time, and then frees the pinned KV."""
    job, engine = prefilled.job, prefilled.engine
    try:
        if request.prompt_digest != _digest(job):
            return Denial("The hand-off belongs to another prompt", misuse=True)
        if seconds := engine.transfer_token_seconds * (len(job.prompt) - request.tokens_held):
            await asyncio.sleep(seconds)
        kv = prefilled.context.kv(request.tokens_held, len(job.prompt))
        return Parcel(kv, prefilled.first_token, job.cached_tokens, source)
    finally:
        engine.unpin(job)


def _digest(job: SequenceState) -> int:
    """Another adapter makes it another prompt: the same tokens have other KV."""
    return xxh3_64_intdigest(job.prompt.tobytes() + (job.sampling.adapter_path or "").encode())


def _send(writer: asyncio.StreamWriter, message: Pull | Parcel | Denial) -> None:
    payload = msgspec.msgpack.encode(message)
    writer.writelines([len(payload).to_bytes(_LENGTH_BYTES), payload])


async def _receive(
    reader: asyncio.StreamReader, decoder: "msgspec.msgpack.Decoder[_Message]", limit: int
) -> _Message:
    length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
    if length > limit:
        raise ValueError("not a KV transfer")
    return decoder.decode(await reader.readexactly(length))
