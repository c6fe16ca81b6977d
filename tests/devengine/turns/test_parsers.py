"""The parsers give the same parts wherever the output is cut into pieces."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from devengine.turns.parsers import ReasoningParser, ToolParser, whole_calls

PROSE = st.text("a <>/\n☀", max_size=8).map(lambda text: f"{text}.")
ARGUMENTS = st.dictionaries(
    st.sampled_from(["name", "arguments", "x"]), st.text('a"<}\\ ', max_size=4)
)
CALLS = st.lists(st.tuples(st.sampled_from(["f", "name"]), ARGUMENTS), max_size=3)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(PROSE, PROSE, CALLS, st.integers(1, 12))
def test_a_turn_is_parsed_alike_in_pieces_of_any_size(reasoning, text, calls, size):
    bodies = (json.dumps({"name": name, "arguments": given}) for name, given in calls)
    answer = text + "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)
    raw = f"<think>{reasoning}</think>{answer}"
    first, second = ReasoningParser(inside=True), ToolParser(drops_stray_tags=False)
    heard_reasoning, heard_text, heard_calls = "", "", {}
    for start in range(0, len(raw), size):
        thought, rest = first.feed(raw[start : start + size], last=start + size >= len(raw))
        said, deltas = second.feed(rest)
        heard_reasoning, heard_text = heard_reasoning + thought, heard_text + said
        for position, name, arguments in deltas:
            heard_calls.setdefault(position, [name, ""])[1] += arguments
    expected = [(name, json.dumps(given)) for name, given in calls]
    assert (heard_reasoning, heard_text) == (reasoning, text)
    assert list(map(tuple, heard_calls.values())) == expected
    assert whole_calls(answer) == (text, expected)
