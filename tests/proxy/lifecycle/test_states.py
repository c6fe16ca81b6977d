"""An answer's states, as the events of an OpenAI stream move them."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from controlplane.workers import Role, Worker
from proxy.engines.openai_transcript import OpenAiTranscript
from proxy.engines.transcript import PREFILLED
from proxy.lifecycle.states import COUNTED, DECODING, FINISHED, PREFILLING, TRANSITIONS

WORKER = Worker(id="w", url="http://127.0.0.1:1", role=Role.DECODE)

chunks = st.tuples(st.sampled_from(["", "a"]), st.sampled_from([None, "stop"]), st.booleans())


@settings(derandomize=True)
@given(st.lists(chunks | st.just(PREFILLED), max_size=8))
def test_the_state_says_what_has_come_and_never_goes_back(arrivals):
    transcript, state = OpenAiTranscript(WORKER), PREFILLING
    has_output = has_finished = is_counted = False
    for arrival in arrivals:
        event = arrival
        if arrival is not PREFILLED:
            text, reason, has_usage = arrival
            chunk = {"choices": [{"text": text, "finish_reason": reason}]}
            event = transcript.note(json.dumps(chunk | ({"usage": {}} if has_usage else {})))
            has_output |= bool(text or reason)
            has_finished |= bool(reason)
            is_counted |= has_finished and has_usage
        before, state = state, TRANSITIONS[state].get(event, state)

        assert state >= before
        assert (state >= DECODING) == has_output
        assert (state >= FINISHED) == has_finished
        assert (state is COUNTED) == is_counted
