"""The seam between the life of a request and an engine."""

from collections.abc import Callable

from msgspec import Raw, Struct

from controlplane.workers import Worker
from proxy.lifecycle.attempt import Attempt
from proxy.placement import Booking
from proxy.protocol.errors import ApiError
from proxy.protocol.fields import FALSE, Fields, given, without
from proxy.upstream.exchange import Exchange


class Answer(Struct):
    """The leg whose response is the client's answer."""

    exchange: Exchange
    rewrite: Callable[[bytes], bytes] | None = None  # Applied to the body, or to each event's data.
    prompt_ids: Raw | None = None  # If the engine has told them.


class EngineAdapter:
    """What any OpenAI server does. An engine's own contract adds to it."""

    reserved: tuple[str, ...] = ()  # The fields of the hand-off.
    takes_token_ids = False  # Known to accept them as a prompt.
    default_max_tokens: int | None = None  # For completions. None if there is none, or none known.
    any_serves_alone = True  # Whether a worker of any role answers a request with no hand-off.

    async def alone(self, attempt: Attempt, booking: Booking) -> Answer:
        """Have one worker do both prefill and decode."""
        return Answer(await attempt.call(booking, attempt.job.fields, self.rank_header(booking)))

    async def paired(self, attempt: Attempt, context: Booking) -> Answer:
        """Prefill on `context`, and decode on the placement's generation worker."""
        message = f"Workers of the engine {context.worker.engine} can only serve as aggregated."
        raise ApiError(503, message, code="not_ready")

    def pairing_fields(self, context: Worker, rank: int | None = None) -> Fields:
        """What two legs that leave at once need to find each other."""
        return {}

    def rank_header(self, booking: Booking) -> bytes:
        """SGLang and vLLM share this header. Other engines choose their own rank."""
        return b"" if booking.rank is None else b"x-data-parallel-rank: %d\r\n" % booking.rank


def unstreamed(fields: Fields) -> Fields:
    """`fields`, asking for one whole reply. Engines refuse `stream_options` with that."""
    if not given(fields, "stream"):
        return fields  # If they hold that mistake already, prefill had better be the one to say so.
    return without(fields, "stream_options") | {"stream": FALSE}
