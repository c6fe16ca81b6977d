"""Where two workers' streams meet: what is held, what is skipped, and what is never let through."""

import json
import threading
from itertools import takewhile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.lifecycle.resume.safety import WentAstray
from proxy.lifecycle.resume.turns.seams import Replay, check_json
from proxy.lifecycle.resume.turns.turn import Turn, pieces_of
from tests.harness import http
from tests.proxy.api.chats import SCHEMA, USAGE, WHOLE_TURN, chunk, framed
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


@quick
@given(st.data(), WORDS, WORDS, st.sampled_from(["", "<", "</tool"]))
def test_a_cut_ends_where_the_clients_text_does(data, reasoning, text, kept_back):
    reasoning, text = f"Hm{reasoning}.", f"So{text}."
    marked = [(True, piece) for piece in data.draw(pieces(reasoning))]
    marked += [(False, piece) for piece in data.draw(pieces(text))]
    turn, raw = Turn(marked), f"<think>{reasoning}</think>{text}"
    assert turn.cut(raw + kept_back) == turn.tagged("<think>", "</think>") == raw
    assert turn.cut(raw.removesuffix(marked[-1][1]), lags=True) == raw
    assert turn.cut(raw.replace("So", "Go")) is None
    assert turn.reasoning_in(raw, with_tags=False) == reasoning


def test_no_cut_is_guessed_where_a_stop_string_has_kept_text_back():
    turn = Turn([(True, "Hm"), (False, "\n")])
    assert turn.cut("<think>Hm</think>\nSo", leads=True) == "<think>Hm</think>\n"
    assert turn.cut("<think>Hm</think>\n\nSo", leads=True) is None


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
