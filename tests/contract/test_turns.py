"""Reasoning, tool calls and structured output, and how a turn goes on from a part of itself.

The models differ in their words. Both reason, write a text with a "<" and a character of several
tokens, and call the two tools. An engine may put several tokens into one event, so no test here
counts events.
"""

import json
from dataclasses import dataclass, field, replace

import pytest

from tests.contract.engines import MODEL, choice, choices, events, reply
from tests.contract.shapes import INT, STR, including, nulls, one_of
from tests.real.reciter import SCHEMA, TOOLS

QUESTION = [{"role": "user", "content": "What is the weather?"}]
CALL = {"id": "a", "type": "function", "function": {"name": "get_time", "arguments": "{}"}}
RESULT = [
    {"role": "assistant", "content": "Wait.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "Noon"},
]
TURN = {"messages": QUESTION, "tools": TOOLS, "max_tokens": 200}
STRUCTURED = {
    "messages": [{"role": "user", "content": "Answer in JSON."}],
    "response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": SCHEMA}},
    "max_tokens": 200,
}
NAMES = ["get_weather", "get_time"]
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@dataclass
class Heard:
    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # Names and arguments.
    finish_reason: str | None = None
    raw: str = field(default="", compare=False)  # By the logprobs, without the end of the sequence.
    usage: dict = field(default_factory=dict, compare=False)

    @property
    def names(self):
        return [name for name, _ in self.calls]

    @property
    def reasoning_tokens(self):
        return self.usage["completion_tokens_details"]["reasoning_tokens"]


def hear(engine, fields, *, stream=True) -> Heard:
    response = engine.ask(**fields, **(STREAM if stream else {}), logprobs=True)
    heard, spelling = Heard(), b""
    for each in choices(response):
        part = each["delta" if stream else "message"]
        heard.reasoning += part.get(engine.pick(vllm="reasoning", sglang="reasoning_content")) or ""
        heard.text += part.get("content") or ""
        for call in part.get("tool_calls") or ():
            if name := call["function"].get("name"):
                heard.calls.append([name, ""])
            heard.calls[-1][1] += call["function"].get("arguments", "")
        heard.finish_reason = each["finish_reason"]
        for token in (each["logprobs"] or {}).get("content", ()):
            spelling += bytes(token["bytes"])
    heard.raw = spelling.decode(errors="ignore").removesuffix("<|im_end|>")
    heard.usage = (events(response)[-1] if stream else reply(response))["usage"]
    return heard


def tokens(engine, **fields) -> list[int]:
    return reply(engine.post("/tokenize", {"model": MODEL} | fields))["tokens"]


def through(text: str, mark: str) -> str:
    return text[: text.index(mark) + len(mark)]


def continued(engine, fields, begun: str, way: str) -> dict:
    if way == "message":
        messages = [*fields["messages"], {"role": "assistant", "content": begun}]
        switch = engine.pick(vllm={"add_generation_prompt": False}, sglang={})
        return fields | switch | {"messages": messages, "continue_final_message": True}
    chat = {name: fields[name] for name in fields.keys() & {"messages", "tools", *NO_THINKING}}
    ids = tokens(engine, **chat) + tokens(engine, prompt=begun)
    by_vllm = {"kv_transfer_params": {"prompt_token_ids": ids}}
    return fields | engine.pick(vllm=by_vllm, sglang={"input_ids": ids})


@pytest.fixture(scope="module")
def unbroken(parsing) -> Heard:
    return hear(parsing, TURN)


either_way = pytest.mark.parametrize("way", ["ids", "message"])
either_force = pytest.mark.parametrize(
    "forced",
    [{"type": "function", "function": {"name": "get_time"}}, "required"],
    ids=["named", "required"],
)
streamed_or_not = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


def test_a_stream_is_the_raw_output_without_its_tags(unbroken):
    calls = [f'{{"name": "{name}", "arguments": {given}}}' for name, given in unbroken.calls]
    tagged = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    assert unbroken.raw == f"<think>{unbroken.reasoning}</think>{unbroken.text}{tagged}"
    assert (unbroken.names, unbroken.finish_reason) == (NAMES, "tool_calls")
    assert {"<", "☀"} <= set(unbroken.text)
    assert unbroken.text == f"\n\n{unbroken.text.strip()}\n"


def test_a_whole_turn_is_the_streamed_one_but_sglang_strips_its_text(parsing, unbroken):
    text = parsing.pick(vllm=unbroken.text, sglang=unbroken.text.strip())
    whole = hear(parsing, TURN, stream=False)
    assert (whole, whole.raw) == (replace(unbroken, text=text), unbroken.raw)


def test_every_key_of_a_message_with_calls(parsing):
    answer = choice(parsing.ask(**TURN))
    call = {"id": STR, "type": "function", "function": {"name": STR, "arguments": STR}}
    assert answer["message"] == {"role": "assistant", "content": STR} | parsing.pick(
        vllm=nulls("refusal annotations audio function_call")
        | {"reasoning": STR, "tool_calls": [call, call]},
        sglang={"reasoning_content": STR, "tool_calls": [call | {"index": i} for i in (0, 1)]},
    )
    assert answer[parsing.pick(vllm="stop_reason", sglang="matched_stop")] is None
    ids = {each["id"] for each in answer["message"]["tool_calls"]}
    prefix = parsing.pick(vllm="chatcmpl-tool-", sglang="call_")
    assert [each.startswith(prefix) for each in ids] == [True, True]


def test_every_key_of_the_deltas_of_a_turn(parsing):
    _, *middle, last = choices(parsing.ask(**TURN, stream=True))
    named = {"id": STR, "type": "function", "index": INT}
    if parsing.name == "vllm":
        kinds = [{"reasoning": STR}, {"content": STR}]
        around = {"content": None}
        calls = [
            named | {"function": {"name": STR}},
            {"index": INT, "function": {"arguments": STR}},
        ]
    else:
        around = nulls("role content reasoning_content")
        kinds = [{"reasoning_content": STR}, around | {"content": STR}]
        calls = [
            named | {"function": {"name": STR, "arguments": ""}},
            named | {"id": None, "function": {"name": None, "arguments": STR}},
        ]
    kinds += [around | {"tool_calls": [call]} for call in calls]
    deltas = [each["delta"] for each in middle]
    assert [kind for kind in kinds if kind not in deltas] == []
    # Tokens that share an event can make one delta of two kinds.
    merged = including({"content": STR}), including({"tool_calls": one_of(calls, calls[::-1])})
    assert [each for each in deltas if each not in kinds + list(merged)] == []
    ending = parsing.pick(vllm={"stop_reason": None}, sglang={"matched_stop": INT})
    assert last == including(ending | {"finish_reason": "tool_calls"})


def test_only_vllm_has_logprobs_on_the_events_that_pass_the_tool_parser(parsing):
    chunks = choices(parsing.ask(**TURN, stream=True, logprobs=True))
    parsed = [c for c in chunks if c["delta"].get("content") or c["delta"].get("tool_calls")]
    assert {bool(each["logprobs"]) for each in parsed} == {parsing.name == "vllm"}
    reasoned = [c for c in chunks if any(map(c["delta"].get, ("reasoning", "reasoning_content")))]
    assert {bool(each["logprobs"]) for each in reasoned} == {True}


def test_logprobs_of_a_character_of_three_tokens(parsing):
    listed = choice(parsing.ask(**TURN, logprobs=True))["logprobs"]["content"]
    spellings = [[each["token"], each["bytes"]] for each in listed]
    sun = list("☀".encode())
    wanted = parsing.pick(
        vllm=[["", []], ["", []], ["☀", sun]], sglang=[["\ufffd", [byte]] for byte in sun]
    )
    assert wanted in [spellings[start : start + 3] for start in range(len(spellings))]


def test_token_ids_include_the_tags(parsing, unbroken):
    assert parsing.output_ids(**TURN)[:-1] == tokens(parsing, prompt=unbroken.raw)
    if parsing.name == "vllm":
        chunks = choices(parsing.ask(**TURN, stream=True, return_token_ids=True))
        streamed = [token for each in chunks for token in each.get("token_ids") or ()]
        assert streamed == parsing.output_ids(**TURN)


@streamed_or_not
def test_only_sglang_counts_the_tags_as_reasoning(parsing, unbroken, stream):
    count = len(tokens(parsing, prompt=unbroken.reasoning)) + parsing.pick(vllm=0, sglang=2)
    assert hear(parsing, TURN, stream=stream).reasoning_tokens == count


@streamed_or_not
def test_a_tools_result_is_answered_in_text(parsing, stream):
    heard = hear(parsing, TURN | {"messages": QUESTION + RESULT}, stream=stream)
    assert heard.raw == f"<think>{heard.reasoning}</think>{heard.text}"
    assert (heard.calls, heard.finish_reason) == ([], "stop")


@streamed_or_not
@pytest.mark.parametrize(
    "switch", [NO_THINKING, {"reasoning_effort": "none"}], ids=["kw", "effort"]
)
def test_thinking_can_be_switched_off(parsing, switch, stream):
    heard = hear(parsing, TURN | switch, stream=stream)
    assert (heard.reasoning, heard.reasoning_tokens, heard.names) == ("", 0, NAMES)


def test_vllm_can_hide_reasoning_and_sglang_can_leave_it_in_the_text(parsing, unbroken):
    switch = parsing.pick(vllm="include_reasoning", sglang="separate_reasoning")
    heard = hear(parsing, TURN | {switch: False})
    kept = parsing.pick(vllm="", sglang=through(unbroken.raw, "</think>"))
    assert heard == replace(unbroken, reasoning="", text=kept + unbroken.text)
    assert heard.raw == parsing.pick(vllm="", sglang=unbroken.raw)


def test_no_call_is_reported_if_tool_choice_is_none(parsing):
    heard = hear(parsing, TURN | {"tool_choice": "none"})
    assert (heard.calls, heard.finish_reason) == ([], "stop")


def test_only_vllm_heeds_a_wish_for_one_call(parsing):
    heard = hear(parsing, TURN | {"parallel_tool_calls": False})
    assert heard.names == parsing.pick(vllm=NAMES[:1], sglang=NAMES)


@either_force
def test_a_forced_call_follows_the_reasoning_without_any_text(parsing, forced):
    """Only the start counts: under SGLang's grammar the reciter loses its way in the arguments."""
    chunks = choices(parsing.ask(**TURN, tool_choice=forced, stream=True))
    deltas = [each["delta"] for each in chunks]
    first = next(place for place, delta in enumerate(deltas) if delta.get("tool_calls"))
    assert not any(delta.get("content") for delta in deltas[:first])
    assert any(delta.get("reasoning") or delta.get("reasoning_content") for delta in deltas[:first])
    name = deltas[first]["tool_calls"][0]["function"]["name"]
    assert name in (NAMES if forced == "required" else ["get_time"])


@streamed_or_not
@either_force
@pytest.mark.parametrize("parsing", ["vllm"], indirect=True)
def test_vllm_reports_a_plain_stop_after_a_named_call(parsing, forced, stream):
    heard = hear(parsing, TURN | {"tool_choice": forced}, stream=stream)
    assert (heard.text, heard.names[-1]) == ("", "get_time")
    assert json.loads(heard.calls[-1][1]) == {"zone": STR}
    assert heard.finish_reason == ("tool_calls" if forced == "required" else "stop")


def test_a_whole_reply_that_ends_inside_its_second_call(parsing, unbroken):
    limit = len(tokens(parsing, prompt=through(unbroken.raw, "zone")))
    heard = hear(parsing, TURN | {"max_tokens": limit}, stream=False)
    assert heard.finish_reason == "length"
    assert (heard.text, heard.calls) == parsing.pick(
        vllm=(heard.raw.partition("</think>")[2], []),
        sglang=(unbroken.text.strip(), unbroken.calls[:1]),
    )


def test_a_whole_reply_that_ends_in_its_reasoning(parsing):
    message = choice(parsing.ask(**TURN | {"max_tokens": 4}))["message"]
    assert message["content"] == parsing.pick(vllm=None, sglang="")


def test_a_stream_loses_a_last_character_that_could_begin_a_call(parsing, unbroken):
    begun = through(unbroken.raw, " <")
    heard = hear(parsing, TURN | {"max_tokens": len(tokens(parsing, prompt=begun))})
    assert (heard.raw, heard.text.rstrip()) == (begun, unbroken.text.partition(" <")[0])


@streamed_or_not
@pytest.mark.parametrize("tools", [{}, {"tools": TOOLS}], ids=["alone", "with tools"])
def test_structured_output_follows_the_reasoning(parsing, tools, stream):
    heard = hear(parsing, STRUCTURED | tools, stream=stream)
    assert heard.raw == f"<think>{heard.reasoning}</think>{heard.text}"
    assert json.loads(heard.text) == {"city": STR, "degrees": INT}


@pytest.mark.parametrize("parsing", ["sglang"], indirect=True)
def test_sglang_names_its_parsers(parsing):
    info = reply(parsing.get("/server_info"))
    assert info == including({"reasoning_parser": "qwen3", "tool_call_parser": STR})


@either_way
@pytest.mark.parametrize("mark", ["<think>", "."])
def test_a_turn_goes_on_from_its_reasoning(parsing, unbroken, way, mark):
    begun = through(unbroken.raw, mark)
    rest = unbroken.reasoning.removeprefix(begun.removeprefix("<think>"))
    assert hear(parsing, continued(parsing, TURN, begun, way)) == replace(unbroken, reasoning=rest)


@either_way
@streamed_or_not
@pytest.mark.parametrize("mark", ["</think>", " <", "☀"])
def test_a_turn_goes_on_from_its_text_only_if_the_parser_knows(
    parsing, unbroken, way, stream, mark
):
    begun = through(unbroken.raw, mark)
    rest = unbroken.text.removeprefix(begun.partition("</think>")[2])
    heard = hear(parsing, continued(parsing, TURN, begun, way), stream=stream)
    knows = parsing.pick(vllm=stream, sglang=way == "message")
    text = rest.strip() if parsing.name == "sglang" and not stream else rest
    assert (heard.reasoning, heard.text) == (("", text) if knows else (rest, ""))
    assert heard.calls == unbroken.calls
    # Neither engine's count knows that the reasoning is over.
    assert heard.reasoning_tokens == parsing.pick(
        vllm=len(tokens(parsing, prompt=rest)), sglang=heard.usage["completion_tokens"]
    )


@either_way
def test_a_turn_without_reasoning_goes_on_from_its_text(parsing, way):
    whole = hear(parsing, TURN | NO_THINKING)
    begun = through(whole.raw, "☀")
    heard = hear(parsing, continued(parsing, TURN | NO_THINKING, begun, way))
    assert heard == replace(whole, text=whole.text.removeprefix(begun))


@either_way
def test_the_rest_of_a_begun_call_is_not_taken_for_a_call(parsing, unbroken, way):
    begun = through(unbroken.raw, "days")
    rest = through(unbroken.raw.removeprefix(begun), "</tool_call>\n")
    heard = hear(parsing, continued(parsing, TURN, begun, way))
    assert heard.calls == unbroken.calls[1:]
    if (parsing.name, way) == ("sglang", "ids"):
        assert (heard.reasoning, heard.text) == (rest, "")
    else:
        assert heard.reasoning == ""
        assert heard.text.split() == parsing.pick(vllm=rest, sglang=rest.partition("<")[0]).split()


@either_way
def test_a_grammar_waits_for_the_end_of_begun_reasoning(parsing, way):
    whole = hear(parsing, STRUCTURED)
    heard = hear(parsing, continued(parsing, STRUCTURED, through(whole.raw, "."), way))
    assert heard == replace(whole, reasoning="\n")


@either_way
@pytest.mark.parametrize("thinks", [True, False], ids=["after reasoning", "without"])
def test_a_grammar_starts_begun_json_again_unless_it_still_waits(parsing, thinks, way):
    fields = STRUCTURED | ({} if thinks else NO_THINKING)
    whole = hear(parsing, fields)
    heard = hear(parsing, continued(parsing, fields, through(whole.raw, "city"), way))
    if parsing.name == "sglang" and thinks:
        rest = whole.text.partition("city")[2]
        assert (heard.reasoning, heard.text) == ((rest, "") if way == "ids" else ("", rest))
    else:
        assert heard.text.lstrip().startswith("{")
