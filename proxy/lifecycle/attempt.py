"""One try at a sequence, on one placement.

An attempt owns everything that the try holds: the bookings that routing made, the exchange of each
leg, and the state of the answer. It is a context manager, and leaving it releases whatever is
still held, whether the try succeeded, failed or was cancelled. Only the prefill's booking usually
goes earlier, once the KV blocks have left that worker. A drain waits until then.

To the engine's adapter it is only a `LegSender`.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import lru_cache
from time import monotonic
from typing import TYPE_CHECKING, Self
from urllib.parse import quote

from proxy.engines import ADAPTERS, lora
from proxy.engines.adapter import Destination, WorkerResponse
from proxy.engines.transcript import PREFILLED, Event, Usage
from proxy.http.send_queue import Piece
from proxy.lifecycle.states import DECODING, FINISHED, PREFILLING, TRANSITIONS, StreamState
from proxy.placement import Booking, Placement
from proxy.protocol.errors import detach
from proxy.protocol.fields import Fields, serialize
from proxy.request import Sequence
from proxy.upstream.connection import Connection
from proxy.upstream.exchange import Exchange
from proxy.upstream.faults import Cause, WorkerFault
from proxy.upstream.pools import WorkerPools

if TYPE_CHECKING:
    from proxy.lifecycle.relays import Relay

# After success a leg may still owe a few bytes. Waiting for them keeps its connection reusable.
TAIL_SECONDS = 2.0

# Runs an attempt's sequence on other workers as well, if it may. False if there is no room yet.
StartHedge = Callable[["Attempt", WorkerFault], bool]


class Attempt:
    __slots__ = (
        "_exchanges",
        "_failure",
        "can_move",
        "hedge",
        "on_abandon",
        "placement",
        "pools",
        "relay",
        "rescue_after",
        "sequence",
        "start_hedge",
        "state",
    )

    def __init__(
        self,
        sequence: Sequence,
        relay: "Relay",
        placement: Placement,
        pools: WorkerPools,
        start_hedge: StartHedge,
    ) -> None:
        self.sequence = sequence
        self.relay = relay
        self.placement = placement
        self.pools = pools
        self.state: StreamState = PREFILLING  # Only `advance` changes it.
        self.on_abandon: Callable[[], None] | None = None  # Runs unless the attempt succeeds.
        self.start_hedge = start_hedge
        self.hedge: asyncio.Task[bool] | None = None  # Or a move. It gives True if it succeeds.
        self.can_move: Callable[[], bool] | None = None  # Whether its stream could go on elsewhere.
        self.rescue_after = 0.0  # If it is stuck, a rescue is not tried again before then.
        self._exchanges: list[Exchange] = []
        self._failure: Exception | None = None

    def __enter__(self) -> Self:
        timeline, placement = self.sequence.timeline, self.placement
        timeline.queued_seconds += placement.queued
        placement.watch(timeline, self._preempt)
        if not timeline.first_token:
            timeline.placed = monotonic()
            timeline.prefill_worker = placement.prefill.worker if placement.prefill else None
            timeline.decode_worker = placement.decode.worker
            timeline.prompt_tokens = placement.prompt_tokens
            timeline.predicted_hit = (placement.prefill or placement.decode).predicted_hit
        if placement.prefill is None:
            self.sequence.request.account.free_prefill_descriptor()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self.placement.release()
        self._failure = self.can_move = None
        if self.hedge is not None and not (failure and issubclass(failure, WorkerFault)):
            self.drop_hedge()  # After a fault it runs on, and the dispatcher waits for it.
        on_abandon, self.on_abandon = self.on_abandon, None
        if failure is None:
            if self.placement.prefill is not None and self.state < DECODING:
                self.placement.prefill.succeeded()
            self.placement.decode.succeeded()
        elif on_abandon is not None:
            on_abandon()
        for exchange in self._exchanges:
            if not exchange.done:  # One that `on_abandon` has closed keeps the time it was given.
                exchange.close(within=0.0 if failure else TAIL_SECONDS)
            # After a client has left, the adapter may still need the prefill's reply.
            if exchange.charged and failure is not asyncio.CancelledError:
                exchange.discard()

    def hand_off(self) -> Awaitable[WorkerResponse]:
        """Have the engine's adapter send the legs."""
        prefill, decode = self.placement.prefill, self.placement.decode
        adapter, sequence = ADAPTERS[decode.worker.engine], self.sequence
        if sequence.continuation is not None:
            sequence.path, sequence.fields = sequence.continuation.request_for(decode.worker)
        if name := sequence.routing.lora:
            sequence.fields = lora.spelled_for(decode.worker, sequence.fields, name)
        if prefill is None:
            return adapter.aggregated(self, decode)
        return adapter.disaggregated(self, prefill)

    def advance(self, event: Event, cached_tokens: int | None = None) -> None:
        """Move the state, and tell routing and the timeline of each phase that has ended."""
        before, placement, timeline = self.state, self.placement, self.sequence.timeline
        after = self.state = TRANSITIONS[before].get(event, before)
        if before is PREFILLING and after is not PREFILLING:
            (placement.prefill or placement.decode).prefilled(cached_tokens)
            self.sequence.request.account.free_prefill_descriptor()
            if not timeline.first_token:
                timeline.prefilled = monotonic()
        if before < DECODING <= after:
            if self.hedge is not None:  # A move, and the first token decides which of us goes on.
                if self._failure is not None:
                    raise self._failure
                self.drop_hedge()
            timeline.first_token = timeline.first_token or monotonic()
            if placement.prefill is not None:
                placement.prefill.release()
                placement.prefill.succeeded()
            placement.decode.started()

    def fail(self, failure: Exception) -> None:
        """End every leg with `failure`, and any that is still being dialled."""
        self._failure = failure
        for exchange in self._exchanges:
            if not exchange.done:
                exchange.fail(failure)

    def drop_hedge(self) -> None:
        if self.hedge is not None:
            self.hedge.cancel()
            self.hedge = None

    def _preempt(self) -> bool:
        """Give way to other requests, unless that would cost the client its answer."""
        if self.has_output:
            # Its last resume is kept for a failure.
            has_resumes = self.sequence.resumes_left > 1
            if self.state >= FINISHED or not (has_resumes and self.can_move and self.can_move()):
                return False
        elif self.state is not PREFILLING and self.sequence.request.stream:
            return False  # Blocks would stay pinned. In a moment it will have its first token.
        if self._failure is not None or not self.awaited_workers:
            return False
        self.fail(WorkerFault(self.decode.worker, Cause.PREEMPTED, "was needed for other requests"))
        return True

    @property
    def route_header(self) -> bytes:
        prefill, decode = self.placement.prefill, self.placement.decode
        if prefill is None:
            workers = b"%b=%b" % (decode.worker.role.encode(), _label(decode))
        else:
            workers = b"context=%b; generation=%b" % (_label(prefill), _label(decode))
        counts = ((prefill or decode).predicted_hit, self.placement.prompt_tokens)
        return b"x-muster-route: %b; predicted-hit=%d; prompt=%d\r\n" % (workers, *counts)

    @property
    def has_hedge(self) -> bool:
        return self.hedge is not None and not self.hedge.done()

    @property
    def holds_calls(self) -> bool:
        return self.sequence.holds_calls and self.state < FINISHED

    @property
    def awaited_workers(self) -> set[str]:
        return {exchange.worker.id for exchange in self._exchanges if not exchange.done}

    # The adapter's side, which `LegSender` describes

    @property
    def decode(self) -> Destination:
        return self.placement.decode

    @property
    def has_output(self) -> bool:
        return self.state >= DECODING

    async def call(self, to: Destination, fields: Fields, headers: bytes = b"") -> Exchange:
        connection = await self.pools.to(to.worker).connect()
        return self.send(connection, serialize(fields), headers)

    async def connect_decode(self) -> Connection:
        """Nothing has been delivered yet, so another decode worker is as good."""
        placement, sequence = self.placement, self.sequence
        while True:
            booking = placement.decode
            try:
                return await self.pools.to(booking.worker).connect()
            except WorkerFault as fault:
                sequence.routing.avoid.add(booking.worker.id)
                if not placement.move_decode():
                    raise
                detach(fault)
                booking.note_fault(fault.detail)
                booking.failed(certain=True)
                sequence.timeline.note_fault(fault)
                sequence.timeline.decode_worker = placement.decode.worker

    def send(
        self, connection: Connection, body: bytes | list[Piece], headers: bytes = b""
    ) -> Exchange:
        sequence, request = self.sequence, self.sequence.request
        exchange = connection.send(sequence.path, body, sequence.headers + headers, request.account)
        if not exchange.done:
            exchange.owner = self
        if request.stream:
            exchange.deadline = exchange.sent_at + self.pools.settings.first_token_timeout
        self._exchanges.append(exchange)
        if self._failure is not None:
            exchange.fail(self._failure)
        return exchange

    def note_prefill(self, usage: Usage | None) -> None:
        cached_tokens = usage.cached_tokens if usage else None
        if usage:
            self.sequence.timeline.note_usage(usage.prompt_tokens, cached_tokens)
        if self.state is PREFILLING:
            self.advance(PREFILLED, cached_tokens)

    def note_transfer(self) -> None:
        if self.placement.prefill is not None:
            self.placement.prefill.release()


def _label(booking: Booking) -> bytes:
    label = _escaped(booking.worker.id)
    return label if booking.rank is None else b"%b@%d" % (label, booking.rank)


@lru_cache(maxsize=16_384)  # More than a cluster has workers.
def _escaped(worker_id: str) -> bytes:
    """Anyone who can write to etcd chooses an id, and it goes into a header."""
    return quote(worker_id, safe=":[]").encode()
