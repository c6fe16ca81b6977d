"""The seam between the life of a request and an engine.

An adapter turns one sequence into one or two legs, each an HTTP request to a worker, and says which
leg's response is the client's answer. It sends them through a `LegSender`. It chooses no
worker, retries nothing, and writes nothing to the client.
"""

from collections.abc import Callable, Iterable, Set
from typing import Protocol, Self

from msgspec import Raw, Struct, structs

from controlplane.workers import Worker
from proxy.engines.transcript import Usage
from proxy.http.send_queue import Piece
from proxy.protocol.errors import ApiError
from proxy.protocol.fields import FALSE, Fields, given, without
from proxy.request import Sequence
from proxy.upstream.connection import Connection
from proxy.upstream.exchange import Exchange
from proxy.upstream.pools import WorkerPools


class Destination(Protocol):
    """Where a leg goes."""

    worker: Worker
    rank: int | None  # The data-parallel rank, if the worker has several.


class LegSender(Protocol):
    """All that an adapter is given. Whatever it sends through this is closed for it."""

    sequence: Sequence
    pools: WorkerPools
    on_abandon: Callable[[], None] | None  # Set it to clean up on workers if the try fails.

    @property
    def decode(self) -> Destination:
        """Read it after `connect_decode`, which may change it."""

    @property
    def has_output(self) -> bool:
        """Whether a stream's first token has come, so that the hand-off is over."""

    async def call(self, to: Destination, fields: Fields, headers: bytes = b"") -> Exchange:
        """Connect, and send a leg."""

    async def connect_decode(self) -> Connection:
        """Connect to the decode worker, or to another one if it cannot be reached."""

    def send(
        self, connection: Connection, body: bytes | list[Piece], headers: bytes = b""
    ) -> Exchange:
        """Send a leg on a connection that was opened beforehand."""

    def note_prefill(self, usage: Usage | None) -> None:
        """Say that the prefill leg has answered."""

    def note_transfer(self) -> None:
        """Say that the KV blocks have left the prefill worker, where no first token will."""


class WorkerResponse(Struct):
    """The leg whose response is the client's answer."""

    exchange: Exchange
    # Applied to the body, or to each event's data. An event that it leaves empty is dropped.
    rewrite: Callable[[bytes], bytes] | None = None
    prompt_ids: Raw | None = None  # If the engine has told them.


class Dialect(Struct, frozen=True):
    """The fields that an engine has beyond OpenAI's, by what the proxy must do about them.

    The proxy applies all engines' dialects to every request, whichever engine serves it.
    """

    handoff: Set[str] = frozenset()  # Those of the hand-off, which no client may set.
    merged: Set[str] = frozenset()  # Objects that the engine merges with its hand-off fields.
    grammar: Set[str] = frozenset()  # They constrain the output, from its first token on.
    prompt: Set[str] = frozenset()  # They describe the prompt, so a continuation leaves them out.
    keep_stop: Set[str] = frozenset()  # They ask for a stop string to stay in the text.
    show_reasoning: Set[str] = frozenset()  # If they are false, the stream leaves tokens out.
    choice: Set[str] = frozenset()  # Those of a reply's choice that chats and completions share.

    @classmethod
    def union(cls, dialects: Iterable[Self]) -> Self:
        columns = zip(*map(structs.astuple, dialects), strict=True)
        return cls(*(frozenset().union(*column) for column in columns))


class EngineAdapter:
    """What any OpenAI server does. An engine's own adapter adds to it."""

    dialect = Dialect()

    async def aggregated(self, legs: LegSender, to: Destination) -> WorkerResponse:
        """Have one worker do both prefill and decode."""
        return WorkerResponse(await legs.call(to, legs.sequence.fields, self.rank_header(to)))

    async def disaggregated(self, legs: LegSender, prefill: Destination) -> WorkerResponse:
        """Prefill on `prefill`, and decode on `legs.decode`."""
        message = f"Workers of the engine {prefill.worker.engine} can only serve as aggregated."
        raise ApiError(503, message, code="not_ready")

    def pairing_fields(self, prefill: Worker, rank: int | None = None) -> Fields:
        """What the two legs of a dual dispatch need to find each other."""
        return {}

    def chat_from_ids(self, worker: Worker, ids: Raw) -> Fields:
        """What makes the chat route go on with plain text from these ids. Nothing, if it cannot."""
        return {}

    def turn_from_ids(self, ids: Raw) -> Fields:
        """The same, with the engine's reasoning and tool parsers at work."""
        return {}

    def turn_from_message(self) -> Fields:
        """What makes those parsers go on from the last message, which has the raw output."""
        return {}

    def tokenize_fields(self, fields: Fields) -> Fields:
        """The body for which `/tokenize` gives the tokens of this completion or chat."""
        raise NotImplementedError  # For an engine that `can.tokenize`.

    def rank_header(self, to: Destination) -> bytes:
        """The header that sends a leg to one rank. SGLang and vLLM share this one."""
        return b"" if to.rank is None else b"x-data-parallel-rank: %d\r\n" % to.rank


def unstreamed(fields: Fields) -> Fields:
    """`fields`, asking for one whole reply. Engines refuse `stream_options` with that."""
    if not given(fields, "stream"):
        return fields  # If they hold that mistake already, prefill had better be the one to say so.
    return without(fields, "stream_options") | {"stream": FALSE}
