"""The hand-off in which prefill answers with a ticket, and generation redeems it.

A ticket pins KV blocks on the context worker until it is redeemed, and is good for one delivery
only: a second one may continue someone else's prompt.
"""

import asyncio
from abc import ABC, abstractmethod

from msgspec import Raw, Struct

from proxy.engines.adapter import Answer, EngineAdapter, unstreamed
from proxy.engines.transcript import OpenAiTranscript
from proxy.lifecycle.attempt import Attempt
from proxy.placement import Booking
from proxy.protocol.errors import detach
from proxy.protocol.fields import Fields, raw, serialize, without
from proxy.upstream.connection import Connection
from proxy.upstream.exchange import Exchange
from proxy.upstream.faults import Cause, WorkerFault
from proxy.upstream.pools import ERRAND_SECONDS

# A generation leg that is aborted before it has pulled the blocks may leave them pinned, so one
# whose client has left gets this long. With the sweep's delay it still closes within a second.
PULL_SECONDS = 0.5


class Ticket(Struct):
    fields: Fields  # The generation leg's whole body.
    headers: bytes = b""
    prompt_ids: Raw | None = None


class ContextFirst(EngineAdapter, ABC):
    takes_token_ids = True

    @abstractmethod
    def prefill_fields(self, attempt: Attempt, context: Booking) -> Fields:
        """The context leg's body."""

    @abstractmethod
    def read_prefill(self, attempt: Attempt, prefill: Exchange, body: bytes) -> Ticket | Answer:
        """A ticket, or the whole answer if the first token was also the last."""

    @abstractmethod
    def answer(self, attempt: Attempt, generation: Exchange, ticket: Ticket) -> Answer: ...

    async def paired(self, attempt: Attempt, context: Booking) -> Answer:
        if not attempt.links.to(attempt.placement.decode.worker).open_connections:
            # It may be dead and not yet evicted. Find out before there is a ticket to strand.
            (await self._reach_generation(attempt)).give_back()
        fields = self.prefill_fields(attempt, context)
        prefill = await attempt.call(context, fields, self.rank_header(context))
        try:
            await prefill.wait()
            ticket = self._ticket(attempt, prefill)
            if isinstance(ticket, Answer):
                return ticket
            connection = await self._reach_generation(attempt)
        except asyncio.CancelledError:
            if prefill.done:
                attempt.links.run_errand(self._spend(attempt, prefill))
            raise
        headers = ticket.headers + self.rank_header(attempt.placement.decode)
        generation = attempt.send(connection, serialize(ticket.fields), headers)
        attempt.on_abandon = lambda: generation.close(0.0 if attempt.started else PULL_SECONDS)
        return self.answer(attempt, generation, ticket)

    def _ticket(self, attempt: Attempt, prefill: Exchange) -> Ticket | Answer:
        body = prefill.result()
        attempt.note_prefill(OpenAiTranscript.check_whole(prefill.worker, body))
        try:
            return self.read_prefill(attempt, prefill, body)
        except (ValueError, LookupError) as error:
            detail = "answered without a usable hand-off; is its KV transfer configured?"
            raise WorkerFault(prefill.worker, Cause.ERROR, detail) from error

    async def _reach_generation(self, attempt: Attempt) -> Connection:
        """Nothing has been delivered yet, so a ticket is as good on another worker."""
        placement, job = attempt.placement, attempt.job
        while True:
            booking = placement.decode
            try:
                return await attempt.links.to(booking.worker).connect()
            except WorkerFault as fault:
                job.ask.avoid.add(booking.worker.id)
                if not placement.move_decode():
                    raise
                detach(fault)
                booking.note_fault(fault.detail)
                booking.failed(certain=True)
                job.timeline.note_fault(fault)
                job.timeline.generation = placement.decode.worker

    async def _spend(self, attempt: Attempt, prefill: Exchange) -> None:
        """Redeem a ticket whose client has left, for one token. Nothing else frees its blocks."""
        ticket = self._ticket(attempt, prefill)
        if isinstance(ticket, Ticket):
            fields = unstreamed(without(ticket.fields, "max_completion_tokens", "min_tokens"))
            connection = await attempt.links.to(attempt.placement.decode.worker).connect()
            body = serialize(fields | {"max_tokens": raw(1)})
            connection.send(attempt.job.path, body, ticket.headers).close(within=ERRAND_SECONDS)
