"""The hand-off in which the prefill leg ends before the decode leg begins.

The prefill worker answers with transfer parameters, which say where the prompt's KV blocks are. The
decode worker is sent the request with those parameters, and pulls the blocks. Two things follow:

- The parameters are good for one delivery. A second may continue someone else's prompt. So once a
  decode leg may have arrived, a retry starts from a new prefill.
- The blocks stay pinned on the prefill worker until someone pulls them. So if the decode worker
  cannot be reached, the parameters go to another. If the client leaves before the decode leg is
  sent, they are used up on one token, and just after, that leg gets a moment to pull the blocks.
  Blocks that nobody pulls, as when the decode worker dies, wait for the engine's own timeout.
"""

import asyncio
from abc import ABC, abstractmethod

from msgspec import Raw, Struct

from proxy.engines.adapter import Destination, EngineAdapter, LegSender, WorkerResponse, unstreamed
from proxy.engines.openai_transcript import OpenAiTranscript
from proxy.protocol import outline
from proxy.protocol.chunks import as_event_stream
from proxy.protocol.fields import SMALL_BYTES, Fields, raw, serialize, without
from proxy.request import Sequence
from proxy.upstream.exchange import Exchange
from proxy.upstream.faults import Cause, WorkerFault
from proxy.upstream.pools import BACKGROUND_SECONDS

# A decode leg that is aborted before it has pulled the blocks may leave them pinned, so one whose
# client has left gets this long. With the sweep's delay it still closes within a second.
PULL_SECONDS = 0.5


class DecodeRequest(Struct):
    fields: Fields  # The decode leg's whole body, with the transfer parameters.
    headers: bytes = b""
    prompt_ids: Raw | None = None  # If the prefill worker has told them.
    cached_tokens: int | None = None  # The prefill worker's count, if decode will not report it.


class PrefillFirst(EngineAdapter, ABC):
    @abstractmethod
    def prefill_fields(self, legs: LegSender, prefill: Destination) -> Fields:
        """The prefill leg's body."""

    @abstractmethod
    def read_prefill(
        self, legs: LegSender, prefill: Exchange, body: bytes
    ) -> DecodeRequest | WorkerResponse:
        """What to send to decode, or the whole answer if the first token was also the last."""

    def response(self, legs: LegSender, decode: Exchange, sent: DecodeRequest) -> WorkerResponse:
        """The client's answer, from the decode leg."""
        return WorkerResponse(decode, None, sent.prompt_ids)

    async def disaggregated(self, legs: LegSender, prefill: Destination) -> WorkerResponse:
        if not legs.pools.to(legs.decode.worker).open_connections:
            # It may be dead and not yet evicted. Find out before any blocks are pinned for it.
            (await legs.connect_decode()).give_back()
        fields = self.prefill_fields(legs, prefill)
        prefill_leg = await legs.call(prefill, fields, self.rank_header(prefill))
        try:
            await prefill_leg.wait()
            request = self._after_prefill(legs, prefill_leg)
            if isinstance(request, WorkerResponse):
                return request
            connection = await legs.connect_decode()
        except asyncio.CancelledError:
            if prefill_leg.done:
                legs.pools.run_in_background(self._unpin_blocks(legs, prefill_leg))
            raise
        headers = request.headers + self.rank_header(legs.decode)
        decode_leg = legs.send(connection, serialize(request.fields), headers)
        legs.on_abandon = lambda: decode_leg.close(0.0 if legs.has_output else PULL_SECONDS)
        return self.response(legs, decode_leg, request)

    def _after_prefill(self, legs: LegSender, prefill: Exchange) -> DecodeRequest | WorkerResponse:
        body = prefill.result()
        legs.note_prefill(OpenAiTranscript.check_whole(prefill.worker, body))
        try:
            return self.read_prefill(legs, prefill, body)
        except (ValueError, LookupError) as error:
            detail = "answered without a usable hand-off; is its KV transfer configured?"
            raise WorkerFault(prefill.worker, Cause.ERROR, detail) from error

    async def _unpin_blocks(self, legs: LegSender, prefill: Exchange) -> None:
        """Decode one token for a client that has left. It runs after the attempt has ended."""
        request = self._after_prefill(legs, prefill)
        if isinstance(request, DecodeRequest):
            fields = unstreamed(without(request.fields, "max_completion_tokens", "min_tokens"))
            connection = await legs.pools.to(legs.decode.worker).connect()
            body = serialize(fields | {"max_tokens": raw(1)})
            headers = legs.sequence.headers + request.headers + self.rank_header(legs.decode)
            connection.send(legs.sequence.path, body, headers).close(within=BACKGROUND_SECONDS)


def as_whole_answer(sequence: Sequence, prefill: Exchange, body: bytes) -> WorkerResponse:
    """The prefill leg's reply as the client's answer, in the form that the client asked for."""
    request = sequence.request
    if request.stream:
        if len(body) > SMALL_BYTES:
            request.account.afford(2 * len(body) + outline.decoded_size(body))
        body = as_event_stream(sequence.path, sequence.fields, body)
    return WorkerResponse(Exchange.answered(prefill.worker, body, is_event_stream=request.stream))
