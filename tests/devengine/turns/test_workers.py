"""The simulated model's turns on every contract. `tests/contract` checks the engines' shapes."""

import json

import httpx
import pytest

from devengine.simulated import expected_text
from devengine.turns.oracle import expected_turn
from devengine.turns.script import END_THINK
from tests.contract.test_turns import NAMES, QUESTION, RESULT, STRUCTURED
from tests.devengine.client import choice, dual_dispatch, events, text, trtllm_prefill, vllm_prefill
from tests.real.reciter import SCHEMA, TOOLS

PARSERS = "--reasoning-parser qwen3 --tool-call-parser hermes"
TURN = {"messages": QUESTION, "tools": TOOLS}
PICTURE = [
    {"type": "text", "text": "Where?"},
    {"type": "image_url", "image_url": {"url": "data:,"}},
]
CHATS = {
    "calls": TURN,
    "result": TURN | {"messages": QUESTION + RESULT},
    "no tools": {"messages": QUESTION},
    "no thinking": TURN | {"chat_template_kwargs": {"enable_thinking": False}},
    "required": TURN | {"tool_choice": "required"},
    "structured": STRUCTURED,
    "image": TURN | {"messages": [{"role": "user", "content": PICTURE}]},
}
NAMED = TURN | {"tool_choice": {"type": "function", "function": {"name": "get_time"}}}


@pytest.fixture(params=["trtllm", "sglang", "vllm", "openai"])
def worker(request, devengine):
    return devengine(f"--engine {request.param} {PARSERS}")


@pytest.fixture
def trtllm(devengine):
    return devengine(f"--engine trtllm {PARSERS}")


def parts(response):
    """The reasoning, the text and the calls, streamed or not."""
    streamed = response.raise_for_status().headers["content-type"].startswith("text/event-stream")
    replies = events(response) if streamed else [response.json()]
    deltas = [c.get("message") or c["delta"] for each in replies for c in each["choices"]]
    reasoning = "".join(d.get("reasoning") or d.get("reasoning_content") or "" for d in deltas)
    calls = []
    for function in (call["function"] for d in deltas for call in d.get("tool_calls") or ()):
        if function.get("name"):
            calls.append([function["name"], ""])
        calls[-1][1] += function.get("arguments", "")
    return reasoning, text(response), [(name, json.loads(given)) for name, given in calls]


def parts_of(turn):
    return turn.reasoning, turn.text, turn.calls


@pytest.mark.parametrize("chat", CHATS)
def test_a_turn_is_the_expected_one(worker, chat):
    turn = expected_turn(**CHATS[chat])
    assert parts(worker.complete(**CHATS[chat], stream=True)) == parts_of(turn)
    whole = worker.complete(**CHATS[chat])
    reasoning, answer, calls = parts(whole)
    assert (reasoning, answer.strip(), calls) == (turn.reasoning, turn.text.strip(), turn.calls)
    assert choice(whole)["finish_reason"] == ("tool_calls" if calls else "stop")
    usage = whole.json()["usage"]
    assert usage["prompt_tokens"] == len(turn.prompt_ids)
    assert usage["completion_tokens"] == len(turn.ids)


def test_what_each_kind_of_chat_gets():
    turns = {name: expected_turn(**chat) for name, chat in CHATS.items()}
    assert [name for name, turn in turns.items() if not turn.reasoning] == ["no thinking"]
    assert [name for name, turn in turns.items() if not turn.text] == ["required"]
    silent = [name for name, turn in turns.items() if not turn.calls]
    assert silent == ["result", "no tools", "structured"]
    assert [name for name, _ in turns["calls"].calls] == NAMES


def test_a_user_can_dictate_a_call(worker):
    asked = [{"role": "user", "content": 'Please get_time({"zone": "\\"Łódź\\" }"}) now.'}]
    _, _, calls = parts(worker.complete(messages=asked, tools=TOOLS, stream=True))
    assert calls == [("get_time", {"zone": '"Łódź" }'})]


def test_a_schema_in_the_message_is_heeded_without_a_grammar(worker):
    asked = [{"role": "user", "content": f"Answer in JSON, as in {json.dumps(SCHEMA)}."}]
    assert list(json.loads(text(worker.complete(messages=asked)))) == SCHEMA["required"]


def test_a_sampled_turn_is_new_each_time_unless_it_has_a_seed(worker):
    first, second = (parts(worker.complete(**TURN, temperature=1)) for _ in range(2))
    assert first[:2] != second[:2]
    seeded = worker.complete(**TURN, temperature=1, seed=7, stream=True)
    assert parts(seeded) == parts_of(expected_turn(**TURN, seed=7))


def test_a_stop_string_that_never_comes_changes_nothing(worker):
    """vLLM's holdback then cuts the tags into pieces."""
    response = worker.complete(**TURN, stop="never", stream=True)
    assert parts(response) == parts_of(expected_turn(**TURN))


def test_a_completion_is_not_a_turn(worker):
    assert text(worker.complete(prompt="Hi", max_tokens=5)) == expected_text("Hi", 5)


def test_a_tool_parser_alone_brings_no_reasoning(devengine):
    reasoning, _, calls = parts(
        devengine("--engine vllm --tool-call-parser hermes").complete(**TURN)
    )
    assert (reasoning, [name for name, _ in calls]) == ("", NAMES)


@pytest.mark.parametrize("engine", ["trtllm", "sglang", "vllm"])
def test_a_pair_gives_the_same_turn(devengine, engine):
    flags = f"--engine {engine} {PARSERS}"
    prefill, decode = (devengine(f"{flags} --role {role}") for role in ("prefill", "decode"))
    body = TURN | {"stream": True}
    if engine == "sglang":
        _, response = dual_dispatch(prefill, decode, "/v1/chat/completions", **body)
    else:
        first_leg = vllm_prefill if engine == "vllm" else trtllm_prefill
        response = decode.complete(**first_leg(prefill, **body))
    assert parts(response) == parts_of(expected_turn(**TURN))


def test_a_stream_can_be_cut_after_any_event(trtllm):
    body = {"messages": QUESTION, "max_tokens": 3, "stream": True}
    count = trtllm.complete(**body).text.count("data: ")
    for cut in range(count):
        trtllm.inject(cut_after_events=cut)
        lines = []
        with (
            trtllm.http.stream("POST", "/v1/chat/completions", json=body) as response,
            pytest.raises(httpx.RemoteProtocolError),
        ):
            lines.extend(filter(None, response.iter_lines()))
        assert len(lines) == cut
    trtllm.inject(cut_after_events=count)
    assert len(events(trtllm.complete(**body))) == count - 1


def test_trtllm_goes_on_rightly_from_text_and_takes_begun_reasoning_for_text(trtllm):
    turn = expected_turn(**TURN)

    def after(count):
        ids = turn.prompt_ids + turn.ids[:count]
        return parts(trtllm.complete(**TURN, prompt_token_ids=ids, stream=True))

    assert after(2) == ("", f"{turn.reasoning[1:]}</think>{turn.text}", turn.calls)
    assert after(turn.ids.index(END_THINK) + 1) == ("", turn.text, turn.calls)


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
def test_trtllm_writes_only_the_arguments_of_a_named_tool(trtllm, stream):
    reasoning, answer, [(name, arguments)] = parts(trtllm.complete(**NAMED, stream=stream))
    assert (reasoning, answer, name, list(arguments)) == ("", "", "get_time", ["zone"])


def test_trtllm_has_an_event_with_both_texts_for_every_token(trtllm):
    _, *chunks = events(trtllm.complete(**TURN, stream=True))
    keys = [set(chunk["choices"][0]["delta"]) - {"tool_calls"} for chunk in chunks]
    assert keys == [{"content", "reasoning_content"}] * len(expected_turn(**TURN).ids)
