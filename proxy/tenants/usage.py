"""What a request has used, and how a stream is made to tell that."""

from collections.abc import Sequence as Listing

from msgspec import Struct

from proxy.placement import Placer
from proxy.prompts.bodies import prompt_field
from proxy.protocol.chunks import CHAT, COMPLETIONS, wants_usage
from proxy.protocol.errors import ApiError
from proxy.protocol.fields import FALSE, TRUE, Fields, raw, read
from proxy.request import Sequence

_USAGE: Fields = {"include_usage": TRUE}
_FINAL_USAGE = _USAGE | {"continuous_usage_stats": FALSE}  # One engine's default is true.
_OPTIONS = {False: raw(_USAGE), True: raw(_FINAL_USAGE)}


class Ending(Struct, gc=False):
    """How a request ended, and its tokens as its client would be told them."""

    status: int  # A stream that failed after its 200 has its error's.
    error: ApiError | None = None
    sequences: Listing[Sequence] = ()  # None if it was refused before its model was known.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


def ending_of(sequences: Listing[Sequence], status: int, error: ApiError | None) -> Ending:
    """A request that got nothing for an error costs nothing. One whose client left does."""
    ending, earlier = Ending(status, error, sequences), None
    for sequence in sequences:
        timeline = sequence.timeline
        if not (timeline.first_token or (timeline.placed and error is None)):
            continue
        ending.output_tokens += timeline.output_tokens or timeline.output_events
        if earlier is None or not is_further_sample(sequence, earlier):
            ending.prompt_tokens += timeline.counted_tokens or timeline.prompt_tokens
            ending.cached_tokens += timeline.cached_tokens or 0
        earlier = sequence
    return ending


def is_further_sample(sequence: Sequence, earlier: Sequence) -> bool:
    """A prompt counts once. Its samples stand together, and refer to the very same value."""
    return prompt_field(sequence.routing.fields)[1] is prompt_field(earlier.routing.fields)[1]


def ask_for_usage(sequences: Listing[Sequence], placer: Placer) -> None:
    """Have a stream end with its usage, which is then kept from a client that has not asked."""
    for sequence in sequences:
        fields = sequence.fields
        if sequence.path not in (CHAT, COMPLETIONS):
            return
        is_known = all(each.can.stream_usage for each in placer.engines_of(sequence.request.model))
        options = _OPTIONS[is_known]
        if "stream_options" in fields:
            if wants_usage(fields):
                return
            own = read(fields, "stream_options", Fields) or {}
            options = raw(own | (_FINAL_USAGE if is_known else _USAGE))
        sequence.routing.fields = sequence.fields = fields | {"stream_options": options}
        sequence.hides_usage = True
