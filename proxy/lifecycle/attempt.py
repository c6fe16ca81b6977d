"""One try at a job, on one placement."""

import asyncio
from collections.abc import Callable
from functools import lru_cache
from time import monotonic
from typing import Self
from urllib.parse import quote

from proxy.http.send_queue import Piece
from proxy.placement import Booking, Placement
from proxy.protocol.fields import Fields, serialize
from proxy.request import Job
from proxy.upstream.connection import Connection
from proxy.upstream.exchange import Exchange
from proxy.upstream.faults import WorkerFault
from proxy.upstream.pools import WorkerPools

# After success a leg may still owe a few bytes. Waiting for them keeps its connection reusable.
TAIL_SECONDS = 2.0

# Runs an attempt's job on other workers as well, if it may. False if the replica has no room yet.
StartCopy = Callable[["Attempt", WorkerFault], bool]


class Attempt:
    """Owns the placement's bookings and every leg's exchange, and releases them on exit."""

    __slots__ = (
        "_exchanges",
        "_failure",
        "copy",
        "job",
        "links",
        "on_abandon",
        "placement",
        "prefilled",
        "rescue_after",
        "start_copy",
        "started",
    )

    def __init__(
        self, job: Job, placement: Placement, links: WorkerPools, start_copy: StartCopy
    ) -> None:
        self.job = job
        self.placement = placement
        self.links = links
        self.prefilled = False
        self.started = False  # The first token has come, so the hand-off is over.
        self.on_abandon: Callable[[], None] | None = None  # Runs unless the attempt succeeds.
        self.start_copy = start_copy
        self.copy: asyncio.Task[bool] | None = None  # The same job elsewhere. True if it succeeds.
        self.rescue_after = 0.0  # If it is stuck, a rescue is not tried again before then.
        self._exchanges: list[Exchange] = []
        self._failure: Exception | None = None

    def __enter__(self) -> Self:
        timeline, placement = self.job.timeline, self.placement
        timeline.queued_seconds += placement.queued
        if not timeline.first_token:
            timeline.placed = monotonic()
            timeline.context = placement.prefill.worker if placement.prefill else None
            timeline.generation = placement.decode.worker
            timeline.prompt_tokens = placement.prompt_tokens
            timeline.predicted_hit = self._prefiller.predicted_hit
        if placement.prefill is None:
            self.job.account.free_context_descriptor()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self.placement.release()
        self._failure = None
        if self.copy is not None and not (failure and issubclass(failure, WorkerFault)):
            self.copy.cancel()  # After a fault it runs on, and the dispatcher waits for it.
            self.copy = None
        on_abandon, self.on_abandon = self.on_abandon, None
        if failure is None:
            if self.placement.prefill is not None and not self.started:
                self.placement.prefill.succeeded()
            self.placement.decode.succeeded()
        elif on_abandon is not None:
            on_abandon()
        for exchange in self._exchanges:
            if not exchange.done:
                exchange.close(within=0.0 if failure else TAIL_SECONDS)
            # After a client has left, an errand may still need its ticket.
            if exchange.charged and failure is not asyncio.CancelledError:
                exchange.discard()

    @property
    def route_header(self) -> bytes:
        context, generation = self.placement.prefill, self.placement.decode
        if context is None:
            workers = b"%b=%b" % (generation.worker.role.encode(), _label(generation))
        else:
            workers = b"context=%b; generation=%b" % (_label(context), _label(generation))
        counts = (self._prefiller.predicted_hit, self.placement.prompt_tokens)
        return b"x-muster-route: %b; predicted-hit=%d; prompt=%d\r\n" % (workers, *counts)

    async def call(self, booking: Booking, fields: Fields, headers: bytes = b"") -> Exchange:
        connection = await self.links.to(booking.worker).connect()
        return self.send(connection, serialize(fields), headers)

    def send(
        self, connection: Connection, body: bytes | list[Piece], headers: bytes = b""
    ) -> Exchange:
        job = self.job
        exchange = connection.send(job.path, body, job.headers + headers, job.account)
        if not exchange.done:
            exchange.owner = self
        if job.stream:
            exchange.deadline = exchange.sent_at + self.links.settings.first_token_timeout
        self._exchanges.append(exchange)
        if self._failure is not None:
            exchange.fail(self._failure)
        return exchange

    def fail(self, failure: Exception) -> None:
        """End every leg with `failure`, and any that is still being dialled."""
        self._failure = failure
        for exchange in self._exchanges:
            if not exchange.done:
                exchange.fail(failure)

    @property
    def has_copy(self) -> bool:
        return self.copy is not None and not self.copy.done()

    @property
    def awaited_workers(self) -> set[str]:
        return {exchange.worker.id for exchange in self._exchanges if not exchange.done}

    def note_prefill(self, cached_tokens: int | None) -> None:
        timeline = self.job.timeline
        if timeline.cached_tokens is None:
            timeline.cached_tokens = cached_tokens
        if not self.prefilled:
            self.prefilled = True
            self._prefiller.prefilled(cached_tokens)
            self.job.account.free_context_descriptor()
            if not timeline.first_token:
                timeline.prefilled = monotonic()

    def note_first_token(self) -> None:
        self.started = True
        if not self.prefilled:
            self.note_prefill(None)
        self.job.timeline.first_token = self.job.timeline.first_token or monotonic()
        if self.placement.prefill is not None:
            self.placement.prefill.release()
            self.placement.prefill.succeeded()
        self.placement.decode.started()

    @property
    def _prefiller(self) -> Booking:
        return self.placement.prefill or self.placement.decode


def _label(booking: Booking) -> bytes:
    label = _escaped(booking.worker.id)
    return label if booking.rank is None else b"%b@%d" % (label, booking.rank)


@lru_cache(maxsize=16_384)  # More than a cluster has workers.
def _escaped(worker_id: str) -> bytes:
    """Anyone who can write to etcd chooses an id, and it goes into a header."""
    return quote(worker_id, safe=":[]").encode()
