"""Where two workers' streams meet: what is held, what is skipped, and what is never let through."""

import json
import threading
from contextlib import nullcontext
from copy import deepcopy
from itertools import takewhile
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devengine.simulated import TOKENIZER
from proxy.lifecycle.resume.safety import WentAstray
from proxy.lifecycle.resume.turns.seams import Join, Replay, SplitStops, check_json
from proxy.lifecycle.resume.turns.turn import REASONING, TEXT, Turn, pieces_of
from tests.harness import http
from tests.proxy.api.chats import SCHEMA, USAGE, WHOLE_TURN, chunk, events_of, framed
from tests.proxy.scripted import DONE, Scripted
from tests.proxy.streams import HELLO, stream

quick = settings(max_examples=200, derandomize=True, database=None, deadline=None)
WORDS = st.text("think <>/\né", min_size=1, max_size=12)
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


@st.composite
def pieces(draw, text):
    ends = sorted(draw(st.sets(st.integers(1, len(text)))) | {len(text)})
    return [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]


@st.composite
def choices(draw, reasoning, text, arguments):
    """A turn's, cut up at random."""
    calls = [{"id": draw(st.uuids()).hex, "function": {"name": "f"}}]
    calls += [{"function": {"arguments": piece}} for piece in draw(pieces(arguments))]
    deltas = [{"reasoning": piece} for piece in draw(pieces(reasoning))]
    deltas += [{"content": piece} for piece in draw(pieces(text))]
    deltas += [{"tool_calls": [{"index": 0} | call]} for call in calls]
    return [*({"delta": delta} for delta in deltas), {"finish_reason": "tool_calls"}]


def turn_of(choices):
    turn = Turn([])
    for choice in choices:
        turn.add(choice)
    return turn


@quick
@given(st.data(), st.tuples(WORDS, WORDS, WORDS))
def test_a_replay_adds_exactly_the_rest_however_either_stream_is_cut_up(data, parts):
    first, second = data.draw(choices(*parts)), data.draw(choices(*parts))
    sent = first[: data.draw(st.integers(0, len(first) - 1))]
    whole = [*sent, *filter(Replay(turn_of(sent)).fit, second)]
    assert tuple(turn_of(whole).texts().values()) == parts
    calls = [call for choice in whole for call in choice.get("delta", {}).get("tool_calls", ())]
    assert sum("id" in call for call in calls) == sum("name" in c["function"] for c in calls) == 1


@quick
@given(st.data(), st.tuples(WORDS, WORDS, WORDS), WORDS)
def test_a_replay_that_differs_lets_nothing_through(data, parts, other):
    sent = data.draw(choices(*parts))[:-1]
    changed = [*parts]
    place = data.draw(st.integers(0, 2))
    changed[place] = f"{parts[place][:-1]}#{other}"
    replay = Replay(turn_of(sent))
    with pytest.raises(WentAstray):
        for choice in data.draw(choices(*changed)):
            assert not replay.fit(choice)


@pytest.mark.parametrize(("first", "second"), [("So\n", "So"), ("So", "So\n")])
def test_either_stream_may_lack_the_line_break_before_a_call(first, second):
    def turn(text, arguments):
        call = {"index": 0, "function": {"name": "f", "arguments": arguments}}
        return [{"delta": {"content": text}}, {"delta": {"tool_calls": [call]}}]

    sent = turn(first, "{")
    rest = filter(Replay(turn_of(sent)).fit, turn(second, "{}"))
    assert turn_of([*sent, *rest]).texts() == {TEXT: first, 0: "{}"}


def test_a_line_break_after_a_call_is_not_repeated():
    def turn():
        return [
            {"delta": delta} for delta in ({"content": "So"}, deepcopy(CALL), {"content": "\n"})
        ]

    assert not any(map(Replay(turn_of(turn())).fit, turn()))


@quick
@given(st.data(), WORDS, WORDS, st.sampled_from(["", "<", "<tool_call>\n", "\n<tool_call>\n{"]))
def test_a_cut_ends_where_the_clients_text_does_or_is_not_made(data, reasoning, text, kept_back):
    marked = [(True, piece) for piece in data.draw(pieces(f"Hm{reasoning}."))]
    marked += [(False, piece) for piece in data.draw(pieces(text))]
    turn, raw = Turn(marked), f"<think>Hm{reasoning}.</think>{text}"
    is_distinct = (raw + kept_back).count(text) == 1 and len({*text}) > 1
    assert turn.cut(raw + kept_back) in ((raw,) if is_distinct else (raw, None))
    assert turn.cut(raw.replace("Hm", "Oh")) is None
    assert turn.reasoning_in(raw, with_tags=False) == f"Hm{reasoning}."


@pytest.mark.parametrize(
    ("marked", "raw", "lags", "expected"),
    [
        ([(True, "Hm"), (False, "\n")], "<t>Hm</t>\n<call>\n", False, "<t>Hm</t>\n"),
        ([(True, "Hm"), (False, "t")], "<t>Hm</t>t", False, "<t>Hm</t>t"),
        ([(True, "\n")], "<t>\nHm", False, "<t>\n"),
        ([(True, "Hm"), (False, "So")], "HmSo", False, None),
        ([(False, " So")], "So", False, "So"),
        ([(False, " So")], "", True, " So"),
        ([(True, "Hm"), (False, "So"), (False, " on")], "Hm</t>So", True, "Hm</t>So on"),
        ([(True, "Hm"), (False, "So")], "Hm", True, None),
        ([(True, "<")], "<t>", True, "<t><"),
        ([(True, "Hm"), (False, "t")], "Hm</t>", True, "Hm</t>t"),
        ([(True, "Hm"), (False, "\n")], "Hm</t>\n<call>\n", True, "Hm</t>\n"),
    ],
)
def test_hard_cuts(marked, raw, lags, expected):
    assert Turn(marked).cut(raw, lags=lags) == expected


def test_a_templates_line_breaks_are_used_only_if_the_parser_trims_the_models():
    tags = "<t>\n", "\n</t>\n\n"
    assert Turn([(True, "Hm"), (False, "So")]).tagged(*tags) == "<t>\nHm\n</t>\n\nSo"
    assert Turn([(True, "\nHm\n"), (False, "{")]).tagged(*tags) == "<t>\nHm\n</t>{"


CALL = {"tool_calls": [{"index": 0, "function": {"name": "rm"}}]}


@pytest.mark.parametrize(
    ("channel", "tokens", "delta", "fits"),
    [
        (TEXT, [" on"], {"content": " on"}, True),
        (TEXT, ["{", " on"], {"content": " on"}, False),
        (TEXT, [" on"], {"reasoning": " on"}, False),
        (TEXT, ["<|im_end|>"], {}, True),
        (TEXT, ["[1]", " Done.", "<|im_end|>"], {}, False),
        (TEXT, [], {}, False),
        (TEXT, ["\n", "<tool_call>", '{"name": "rm"'], CALL, True),
        (TEXT, ["[TOOL_CALLS]", "rm"], CALL, True),
        (TEXT, ['{"name"', ': "rm"'], CALL, False),
        (REASONING, ["</think>", "So"], {"content": "So"}, True),
        (REASONING, ["</think>"], {"content": "</think>"}, False),
        (REASONING, [" more"], {"content": " more"}, False),
        (REASONING, [], {"content": "So"}, False),
        (REASONING, [], CALL, False),
    ],
)
def test_a_joined_parser_may_swallow_only_tags(channel, tokens, delta, fits):
    spelled = SimpleNamespace(logprob_tokens=len(tokens), spelling="".join(tokens).encode())
    with nullcontext() if fits else pytest.raises(WentAstray):
        assert Join(channel, spelled, None).fit({"delta": delta, "finish_reason": "stop"})


@pytest.mark.parametrize(
    ("text", "schema"),
    [
        ('{"city": "Os', SCHEMA),
        ('{"city": 1}', SCHEMA),
        ('{"city": "Oslo"} Done.', SCHEMA),
        ("{}", {"$ref": "elsewhere.json"}),
        ("{}", {"type": "no such type"}),
    ],
)
def test_json_that_was_finished_without_its_grammar_must_fit_the_schema(text, schema):
    check_json('{"city": "Oslo"}', {"type": "json_schema", "json_schema": {"schema": SCHEMA}})
    with pytest.raises(WentAstray):
        check_json(text, {"type": "json_schema", "json_schema": {"schema": schema}})


@pytest.mark.parametrize(
    ("rest", "fits"), [("\nUser: Hi", False), ("\nUse it", True), ("So", True)]
)
def test_a_join_may_not_complete_a_stop_string(rest, fits):
    stops = SplitStops(["never", "", "\n\nUser:"], Turn([(False, "Done.\n")]))
    assert not stops.has_enough({"delta": {"content": rest[:2]}})
    with nullcontext() if fits else pytest.raises(WentAstray):
        stops.check([*pieces_of({"delta": {"content": rest}})])


# With a proxy

OPENING = framed(WHOLE_TURN.chunks())
FINISH = framed([chunk("tool_calls")])


def arguments_of(streamed):
    pieces = (piece for choice in streamed.choices() for piece in pieces_of(choice))
    return "".join(piece.text for piece in pieces if piece.channel == 0)


@pytest.mark.parametrize("ending", [[DONE], []], ids=["done", "closed"])
def test_held_calls_are_sent_even_if_the_worker_gives_no_usage(scripts, proxy, ending):
    scripts.append([*OPENING, *FINISH, *ending])
    streamed = stream(proxy, HELLO, tools=TOOLS)
    assert json.loads(arguments_of(streamed)) == {"city": "Oslo"}
    assert (streamed.finish_reasons(), streamed.done) == (["tool_calls"], True)


def test_a_turn_that_cannot_go_on_shows_no_part_of_a_call(scripted, proxy):
    answers = iter([OPENING[:-1]])
    other = [*framed([chunk(reasoning="Something else."), chunk("stop")]), DONE]
    scripted(lambda _: next(answers, other), engine="openai")
    streamed = stream(proxy, HELLO, tools=TOOLS)
    assert (streamed.text(), arguments_of(streamed)) == (WHOLE_TURN.text, "")
    assert "came out differently" in streamed.error["message"]


@pytest.mark.parametrize(("rest", "fits"), [("\nUser: Hi", False), ("\nUse it.", True)])
def test_a_join_waits_until_it_has_completed_no_stop_string(scripted, proxy, rest, fits):
    def script(body):
        if "tokens" in body:
            return [json.dumps({"text": TOKENIZER.decode(body["tokens"])})]
        if not body.get("stream"):
            said = "".join(message["content"] for message in body["messages"])
            return [json.dumps({"tokens": list(TOKENIZER.encode(said))})]
        return next(answers)

    def whole(*texts):
        return [*framed([*(chunk(content=text) for text in texts), chunk("stop")]), DONE]

    answers = iter([framed([chunk(content="Done.\n")]), whole("Another answer."), whole(*rest)])
    scripted(script, engine="sglang", tokenizes=True)
    streamed = stream(proxy, HELLO, tools=TOOLS, stop="\n\nUser:", max_tokens=99)
    assert (streamed.text(), streamed.done) == ("Done.\n" + rest * fits, fits)
    assert fits or "stop string" in streamed.error["message"]


def test_an_old_function_call_is_not_repeated(scripted, proxy):
    scripted(
        lambda _: framed([chunk(content="So"), chunk(content=".", function_call={"name": "f"})])
    )
    streamed = stream(proxy, HELLO, functions=[TOOLS[0]["function"]])
    assert len(streamed.choices()) == 2
    assert "function_call" in streamed.error["message"]


def test_a_held_call_that_cannot_be_written_is_an_error(scripts, proxy):
    stray = framed([chunk(tool_calls=[{"index": 0, "function": {"arguments": "}"}}])])
    ending = [*FINISH, *framed([{"choices": [], "usage": USAGE}]), DONE]
    scripts.append([*OPENING[:-1], *stray, OPENING[-1], *ending])
    events = events_of(proxy.post("/v1/responses", {"input": "Hello", "stream": True}))
    assert events[-1]["type"] == "response.failed"


@pytest.mark.parametrize(
    ("path", "body", "ping"),
    [
        ("/v1/chat/completions", {"messages": HELLO}, ": ping"),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 99}, "event: ping"),
        ("/v1/responses", {"input": "Hello"}, ": ping"),
    ],
    ids=["chat", "messages", "responses"],
)
def test_the_client_is_pinged_while_calls_are_held(pinging, path, body, ping):
    proxy, go_on = pinging
    go_on.clear()
    with http().stream("POST", proxy.url + path, json=body | {"stream": True}) as response:
        lines = response.iter_lines()
        assert "Oslo" not in "".join(takewhile(lambda line: line != ping, lines))
        go_on.set()
        assert "Oslo" in "".join(lines)


@pytest.fixture(scope="module")
def pinging(module_cluster):
    """Its worker never stops sending arguments until it is told to go on."""
    go_on = threading.Event()

    def script(_):
        yield from OPENING
        while not go_on.wait(0.02):
            yield from framed([chunk(tool_calls=[{"index": 1, "function": {"arguments": " "}}])])
        yield from (*FINISH, *framed([{"choices": [], "usage": USAGE}]), DONE)

    proxy = module_cluster.add_proxy("--ping-interval", 0.2)
    with Scripted(script) as worker:
        worker.join(module_cluster)
        yield proxy, go_on
        go_on.set()
