"""An agent's turn that breaks goes on elsewhere, and the client of no API can tell."""

import json
import re
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from random import Random

import pytest

from devengine.turns.oracle import expected_turn
from tests.proxy.cutter import Cutter
from tests.proxy.sdk_turns import (
    API_ERRORS,
    READERS,
    Question,
    assert_all_are,
    assert_no_cut_shows,
    at_every_cut,
    by_chat,
    by_messages,
    by_responses,
)
from tests.proxy.streams import HELLO, stream

ENGINES = ["vllm", "sglang", "trtllm", "openai"]
PARSERS = ("--reasoning-parser", "qwen3", "--tool-call-parser", "hermes")
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
FUNCTIONS = [{"name": name, "description": "Counts.", "parameters": SCHEMA} for name in "fg"]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CALLING = Question("simulated", "Hello", TOOLS)
ONE_CALL = replace(CALLING, tools=TOOLS[:1])
WORDS = {"type": "object", "properties": {"s": {"type": "string"}}, "required": ["s"]}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture
def cast(stage):
    """Puts an engine on the stage, and gives the cutter before its one worker that decodes."""
    with ExitStack() as cutters:

        def cast(engine, *, flags=PARSERS, alone=False):
            counts = {"aggregated": 1} if alone or engine == "openai" else {}
            record = {"reasoning_logprobs": engine == "sglang" and PARSERS[0] in flags}
            worker = stage.cast(engine, flags=flags, record=record, **counts)[-1]
            cutter = cutters.enter_context(Cutter(worker.url))
            stage.move(worker, cutter.url)
            return cutter

        yield cast


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("engine", ENGINES)
def test_every_cut_gives_the_unbroken_turn(cast, proxy, engine, read):
    turn = assert_no_cut_shows(cast(engine), partial(read, proxy, CALLING))
    thinks = {"enable_thinking": True} if read is by_messages else {}
    messages = [{"role": "user", "content": CALLING.text}]
    expected = expected_turn(messages, tools=TOOLS, chat_template_kwargs=thinks)
    assert (turn.reasoning, turn.calls) == (expected.reasoning, expected.calls)
    assert turn.text.strip() == expected.text.strip()
    assert turn.usage[:2] == (len(expected.prompt_ids), len(expected.ids))


QUESTIONS = {
    "reasoning and text": Question("simulated", "Hello"),
    "a call without reasoning": replace(ONE_CALL, extra=NO_THINKING),
    "a forced call": replace(ONE_CALL, extra={"tool_choice": "required"}),
    "a limit in the reasoning": replace(CALLING, max_tokens=10),
    "a limit in the text": replace(CALLING, max_tokens=28),
    "json": Question("simulated", "Hello", schema=SCHEMA),
    "an image": Question("simulated", "Hello", has_image=True),
    "a stop string": replace(CALLING, extra={"stop": [" ☀"]}),
}
# If TensorRT-LLM dies between its finish reason and its usage, nothing shows these turns' counts.
UNCOUNTABLE = {("trtllm", kind) for kind in ("an image", "a stop string")}


def accept_estimate(outcomes, unbroken):
    """The usage after that one cut may be left out, or fall short, but it is never too high."""
    if counts := outcomes[-2].usage:
        assert counts[0] == unbroken.usage[0]
        assert 0 < counts[1] <= unbroken.usage[1]
    outcomes[-2].usage = unbroken.usage


@pytest.mark.parametrize("kind", QUESTIONS)
@pytest.mark.parametrize("engine", ENGINES[:3])
def test_so_does_every_cut_of_other_turns(cast, proxy, engine, kind):
    cutter, read = cast(engine, alone=True), partial(by_chat, proxy, QUESTIONS[kind])
    unbroken, outcomes = read(), at_every_cut(cutter, read)
    if (engine, kind) in UNCOUNTABLE:
        accept_estimate(outcomes, unbroken)
    assert_all_are(unbroken, outcomes)


@pytest.mark.parametrize("kind", ["json", "an image"])
@pytest.mark.parametrize("read", [by_messages, by_responses])
def test_and_through_the_other_apis(cast, proxy, read, kind):
    assert assert_no_cut_shows(cast("vllm"), partial(read, proxy, QUESTIONS[kind])).text


@pytest.mark.parametrize("engine", ENGINES[:3])
def test_so_does_every_cut_on_a_worker_with_only_a_tool_parser(cast, proxy, engine):
    cutter = cast(engine, flags=PARSERS[2:])
    assert assert_no_cut_shows(cutter, partial(by_chat, proxy, ONE_CALL)).calls


@pytest.mark.parametrize("engine", ENGINES)
def test_a_turn_survives_several_breaks(cast, proxy, engine):
    cutter, unbroken = cast(engine), by_chat(proxy, CALLING)
    for seed in range(8):
        cutter.cut_after(*Random(seed).choices(range(2, 50), k=4))
        assert by_chat(proxy, CALLING) == unbroken, seed
        assert cutter.made > 1


def asked(proxy, messages=HELLO, **fields):
    return stream(proxy, messages, tools=TOOLS[:1], max_tokens=400, temperature=0, **fields)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_client_that_wants_logprobs_gets_each_token_once(cast, proxy, engine):
    def tokens():
        logprobs = (choice.get("logprobs") for choice in asked(proxy, logprobs=True).choices())
        return [entry["bytes"] for each in logprobs if each for entry in each["content"]]

    assert len(assert_no_cut_shows(cast(engine, alone=True), tokens)) == asked(proxy).usage()[1]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_answer_that_the_client_has_begun_goes_on(cast, proxy, engine):
    messages = [*HELLO, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nSo"}]
    switches = {"continue_final_message": True, "add_generation_prompt": False}
    cutter = cast(engine, alone=True)
    assert assert_no_cut_shows(cutter, lambda: asked(proxy, messages, **switches).text())


def test_reasoning_keeps_its_field_on_another_engine(cast, stage, proxy):
    cutter = cast("vllm", alone=True)
    stage.cast("sglang", flags=PARSERS, record={"reasoning_logprobs": True}, aggregated=1)
    cutter.cut_after(6)
    answers = [asked(proxy), asked(proxy)]  # Round robin begins one of them on vLLM.
    assert cutter.made
    for streamed in answers:
        fields = {name for c in streamed.choices() for name, text in c["delta"].items() if text}
        assert len(fields & {"reasoning", "reasoning_content"}) == 1


def form_of(turn):
    """What is left of a sampled turn without the words that the model chose."""
    assert not isinstance(turn, str), turn
    reasoning, text = (re.sub(" [a-z]+", " _", part) for part in (turn.reasoning, turn.text))
    return replace(turn, reasoning=reasoning, text=text)


SAMPLED = {
    "calls": replace(ONE_CALL, temperature=1),
    "image": Question("simulated", "Hello", has_image=True, temperature=1),
    "json": Question("simulated", f"In JSON {json.dumps(WORDS)}", schema=WORDS, temperature=1),
}


@pytest.mark.parametrize("kind", SAMPLED)
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_sampled_turn_goes_on_from_every_cut(cast, proxy, engine, kind):
    cutter, read = cast(engine), partial(by_chat, proxy, SAMPLED[kind])
    unbroken, outcomes = read(), at_every_cut(cutter, read)
    assert_all_are(form_of(unbroken), [*map(form_of, outcomes)])
    assert len({turn.reasoning for turn in outcomes}) > 1


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_even_if_its_text_ends_as_a_stop_string_begins(cast, proxy, engine):
    question = replace(SAMPLED["calls"], extra={"stop": ["\n\nHuman:"]})
    cutter, read = cast(engine), partial(by_chat, proxy, question)
    calls = [getattr(outcome, "calls", outcome) for outcome in at_every_cut(cutter, read)]
    assert_all_are(read().calls, calls)


@pytest.mark.parametrize("kind", SAMPLED)
@pytest.mark.parametrize("engine", ["trtllm", "openai"])
def test_without_its_tokens_it_goes_on_rightly_or_ends_in_an_error(cast, proxy, engine, kind):
    cutter, read = cast(engine), partial(by_chat, proxy, SAMPLED[kind])
    unbroken, outcomes = read(), at_every_cut(cutter, read)
    errors = [outcome for outcome in outcomes if isinstance(outcome, str)]
    assert errors and all("cannot be resumed, because" in error for error in errors)
    if kind != "calls":  # As in `UNCOUNTABLE`.
        accept_estimate(outcomes, unbroken)
    elif engine == "trtllm":  # Only a cut in its reasoning cannot be mended.
        text_begins = [r'"content":"\n' in event for event in cutter.streams[-1]].index(True) + 1
        assert not any(outcome in errors for outcome in outcomes[text_begins:])
    turns = [form_of(outcome) for outcome in outcomes if outcome not in errors]
    assert_all_are(form_of(unbroken), turns)


@pytest.fixture(scope="module")
def eager(shared_stage):
    """A proxy that passes calls on as they come, and waits as long as by default."""
    proxy = shared_stage.cluster.add_proxy("--no-hold-tool-calls")
    yield proxy
    proxy.process.kill()


@pytest.mark.parametrize("engine", ENGINES[:3])
def test_calls_that_are_not_held_go_on_if_they_come_out_alike(cast, eager, engine):
    cutter, read = cast(engine), partial(by_chat, eager, CALLING)
    unbroken, outcomes = read(), at_every_cut(cutter, read)
    if engine == "trtllm":  # As in `UNCOUNTABLE`.
        accept_estimate(outcomes, unbroken)
    assert_all_are(unbroken, outcomes)


@pytest.mark.parametrize("read", READERS)
def test_otherwise_they_end_with_the_apis_error(cast, eager, read):
    cutter = cast("vllm")
    read(eager, SAMPLED["calls"])
    cutter.cut_after(len(cutter.streams[0]) - 6)
    with pytest.raises(API_ERRORS, match="came out differently"):
        read(eager, SAMPLED["calls"])


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_sampled_turn_waits_for_a_tokenizer_that_fails_at_first(cast, eager, engine):
    cutter, read = cast(engine, alone=True), partial(by_chat, eager, SAMPLED["calls"])
    unbroken = read()
    cutter.cut_after(20)
    cutter.tokenizer_faults = 4
    assert form_of(read()) == form_of(unbroken)
    assert (cutter.made, cutter.tokenizer_faults) == (1, 0)
