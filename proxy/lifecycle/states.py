"""The states of one attempt's answer, and every transition between them.

    PREFILLING -> AWAITING_DECODE -> DECODING -> FINISHED -> COUNTED

The `Attempt` owns the state, and it only ever moves to the right. What a failure costs depends on
how far it has got. Before DECODING the client has seen nothing of this attempt, so the sequence is
simply tried again. In DECODING the client has part of the answer, which must be resumed. From
FINISHED on it has all of the answer, and at most the token counts are missing.

An answer that is not streamed shows no tokens, and so never gets past AWAITING_DECODE.
"""

from enum import IntEnum, auto

from proxy.engines.transcript import (
    FINISH,
    FINISH_WITH_USAGE,
    OUTPUT,
    OUTPUT_WITH_USAGE,
    PREFILLED,
    USAGE,
    Event,
)


class StreamState(IntEnum):
    PREFILLING = auto()  # The first leg has been sent, or is about to be.
    AWAITING_DECODE = auto()  # The prefill leg has answered. A single leg skips this state.
    DECODING = auto()  # The first token has come, and the client has its 200.
    FINISHED = auto()  # The last token has come.
    COUNTED = auto()  # The final usage has come too.


# Python 3.11 is slow to find an enum's members, and these are needed for every token.
PREFILLING, AWAITING_DECODE, DECODING, FINISHED, COUNTED = StreamState

_ON_OUTPUT = {
    OUTPUT: DECODING,
    OUTPUT_WITH_USAGE: DECODING,
    FINISH: FINISHED,
    FINISH_WITH_USAGE: COUNTED,
}

# An event that is not listed leaves the state as it is.
TRANSITIONS: dict[StreamState, dict[Event, StreamState]] = {
    PREFILLING: {PREFILLED: AWAITING_DECODE, **_ON_OUTPUT},
    AWAITING_DECODE: _ON_OUTPUT,
    DECODING: _ON_OUTPUT,
    FINISHED: {USAGE: COUNTED, OUTPUT_WITH_USAGE: COUNTED, FINISH_WITH_USAGE: COUNTED},
    COUNTED: {},
}
