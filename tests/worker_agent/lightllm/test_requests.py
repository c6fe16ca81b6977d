"""What a bridge checks before its worker sees a request, and what it trims from the answer."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from worker_agent.lightllm import pending
from worker_agent.lightllm.completions import ModelInfo, read_completion
from worker_agent.lightllm.failures import BridgeError
from worker_agent.lightllm.master import TOKENS_OF_A_TRANSFER
from worker_agent.lightllm.messages import Finish, Metadata, Token
from worker_agent.lightllm.output import StopTrimmer
from worker_agent.lightllm.rounds import ROUND_TOKENS, Rounds

MODEL = ModelInfo("m", max_len=100, vocabulary_size=1000, templates={})
PAIRING = {"bootstrap_host": "127.0.0.1", "bootstrap_port": 1, "bootstrap_room": 8}


def read(*, chat=False, **fields):
    body = json.dumps({"prompt": "Hi"} | PAIRING | fields).encode()
    completion = read_completion(body, chat=chat)
    completion.prompt(MODEL)
    return completion


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": -1},
        {"temperature": 1e39},
        {"top_p": 0},
        {"top_p": 1.5},
        {"top_k": 0},
        {"top_k": 2**31},
        {"seed": 2**63},
        {"presence_penalty": -0.5},
        {"frequency_penalty": -0.5},
        {"repetition_penalty": 0.9},
        {"max_tokens": 0},
        {"min_tokens": 5, "max_tokens": 4},
        {"min_tokens": 100, "prompt": [1]},
        {"n": 2},
        {"stop": ["a"] * 11},
        {"stop": "é" * 128},
        {"stop": "a\0b"},
        {"regular_constraint": "a+"},
        {"guided_grammar": "json"},
        {"guided_json": {"type": "object"}},
        {"guided_choice": ["a"]},
        {"regex": "a+"},
        {"structured_outputs": {"regex": "a+"}},
        {"response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}},
        {"allowed_token_ids": [1]},
        {"function_call": {"name": "f"}},
        {"prompt": ""},
        {"prompt": [-1]},
        {"prompt": [1000]},
        {"logit_bias": {"5": 1}},
        {"multimodal_params": {"images": [{}]}},
        {"tool_choice": "required"},
        {"messages": [{"role": "user", "content": "no template"}], "chat": True},
        {"bootstrap_room": 7},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_what_the_worker_could_not_take_is_refused_by_name(fields):
    with pytest.raises(BridgeError, match=next(iter(fields))) as refusal:
        read(**fields)
    assert refusal.value.status == 400


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (None, None, None, None)),
        ({"temperature": 0, "top_p": 0.5}, (False, 1, 1, 1)),
        ({"do_sample": False, "temperature": 0.7}, (False, 1, 1, 1)),
        ({"top_p": 0.5}, (True, 1, 0.5, -1)),
    ],
)
def test_the_four_fields_of_randomness_are_set_together(fields, expected):
    scalars = read(**fields).sampling.scalars
    assert tuple(map(scalars.get, ("do_sample", "temperature", "top_p", "top_k"))) == expected


def test_a_limit_is_cut_to_the_context_and_a_prompt_is_not():
    assert read(max_tokens=10**12).output_limit(60, MODEL) == 40
    with pytest.raises(BridgeError) as refusal:
        read(prompt=[1] * 100)
    assert refusal.value.code == "context_length_exceeded"


def test_without_a_limit_an_answer_may_have_65_536_tokens():
    roomy = ModelInfo("m", max_len=10**6, vocabulary_size=None, templates={})
    assert read(response_format={"type": "text"}, guided_json="").output_limit(9, roomy) == 65_536


def token(text, finish=Finish.RUNNING, token_id=0):
    return Token(8, text, Metadata(token_id), finish)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.text("ab", max_size=3), min_size=1, max_size=12),
    st.lists(st.text("ab", min_size=1, max_size=4), max_size=2),
)
def test_an_answer_ends_before_its_first_stop_string(pieces, stops):
    trimmer, sent, seen = StopTrimmer(stops, ()), [], ""
    for index, piece in enumerate(pieces, 1):
        sent += trimmer.feed([token(piece, Finish.LENGTH if index == len(pieces) else 0)])
        seen += piece
        if starts := [seen.index(stop) for stop in stops if stop in seen]:
            break
        assert len(seen) - sum(len(each.text) for each in sent) < 4 + 3, "too much is held back"
    assert "".join(each.text for each in sent) == seen[: min(starts, default=None)]
    finish = Finish.STOP if starts else Finish.LENGTH
    assert [each.finish for each in sent] == [Finish.RUNNING] * (index - 1) + [finish]


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.integers(1, 3 * ROUND_TOKENS), st.integers(0, 3 * ROUND_TOKENS), st.integers(1, 4))
@example(2 * ROUND_TOKENS, ROUND_TOKENS + 1, 3)
def test_rounds_join_into_one_answer_and_split_no_character(limit, least, width):
    """The model counts upwards, and each `width` tokens spell one character."""
    least, answer = min(least, limit), []
    rounds = Rounds(read(max_tokens=limit, min_tokens=least).body, [0], limit)
    while not (answer and answer[-1].finish):
        fields, start = rounds.begin(), len(rounds.context)
        assert rounds.context == list(range(start))
        assert len(answer) % width == 0
        assert fields.token_limit <= ROUND_TOKENS
        assert fields.min_tokens == min(max(0, least - len(answer)), fields.token_limit)
        *ids, last = range(start, start + fields.token_limit)
        for id_, finish in [*((id_, Finish.RUNNING) for id_ in ids), (last, Finish.LENGTH)]:
            assert rounds.in_round
            answer += rounds.feed([token("" if id_ % width else "x", finish, id_)])
        assert not rounds.in_round
    assert [each.metadata.id for each in answer] == list(range(1, limit + 1))
    assert [each.finish for each in answer] == [Finish.RUNNING] * (limit - 1) + [Finish.LENGTH]


@pytest.mark.parametrize(
    ("before", "logprob", "fails"),
    [(0, 0.0, True), (1, 0.0, True), (2, 0.0, False), (0, -1, False)],
)
def test_token_0_with_a_stop_is_a_failed_transfer_only_where_one_can_be(before, logprob, fails):
    request = pending.PendingRequest(8)
    request.doubtful_tokens = TOKENS_OF_A_TRANSFER
    for each in [token("x", token_id=5)] * before + [Token(8, "!", Metadata(0, logprob), 1)]:
        request.add(each)
    assert (request.failure.value is not None) is fails


def test_a_stop_token_has_no_text():
    assert StopTrimmer([], [7]).feed([token("x", Finish.STOP, 7)]) == [token("", Finish.STOP, 7)]


def test_an_answer_that_nobody_reads_fails_alone():
    registry = pending.PendingRequests()
    with registry.hold(8) as unread, registry.hold(16) as other:
        for _ in range(pending.MAX_UNREAD_TOKENS + 1):
            unread.add(token("x"))
        assert unread.failure.value.status == 503
        assert other.failure.value is None
    with registry.hold(8) as latecomer:
        assert "not being read" in str(latecomer.failure.value)
