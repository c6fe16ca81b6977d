"""The short cut for tokens of text must keep exactly what the full reading of an event keeps."""

import json
from random import Random

from controlplane.workers import Role, Worker
from proxy.engines.openai_transcript import OpenAiTranscript
from proxy.engines.transcript import OUTPUT
from proxy.protocol.errors import ApiError
from proxy.upstream.faults import WorkerFault

TEXTS = [None, "", "a", 'é"\n', 1]
ODD = {
    "chunk": {"error": [None, {"message": "No."}], "usage": [None, {"completion_tokens": 1}]},
    "choice": {
        "text": TEXTS,
        "token_ids": [None, [], [7], [-1]],
        "logprobs": [None, {"content": [{"token": "a"}]}],
        "finish_reason": [None, "", "stop", "abort"],
    },
    "delta": {
        **dict.fromkeys(["content", "reasoning", "reasoning_content", "refusal"], TEXTS),
        "tool_calls": [None, [], [{}]],
        "function_call": [None, {}],
        "audio": [None, {}],
    },
}


def event(random):
    def odd(level):
        return {name: random.choice(v) for name, v in ODD[level].items() if random.random() < 0.1}

    delta = {random.choice(["content", "reasoning"]): "b"} | odd("delta")
    choice = random.choice([{"text": "c"}, {"delta": delta}, {"delta": delta, "token_ids": [3]}])
    choices = [choice | odd("choice")] * random.choice([0, *[1] * 18, 2])
    return json.dumps({"choices": choices} | odd("chunk")).encode()


def noted(transcript, data):
    try:
        return transcript.note(data)
    except (ApiError, WorkerFault) as error:
        return str(error)


def kept(transcript):
    names = (*OpenAiTranscript.__slots__, "has_calls", "resume_blocker", "usage")
    return {name: getattr(transcript, name) for name in names}


def test_the_short_cut_takes_only_output_and_keeps_the_same():
    random, taken = Random(0), 0
    worker = Worker(id="w", url="http://127.0.0.1:1", role=Role.AGGREGATED)
    for _ in range(500):
        quick, full = OpenAiTranscript(worker), OpenAiTranscript(worker)
        for transcript in (quick, full):
            transcript.note(b'{"choices": [{"text": "First"}]}')
        for data in (event(random) for _ in range(8)):
            taken += (is_taken := quick.note_text(data))
            assert (OUTPUT if is_taken else noted(quick, data)) == noted(full, data)
            assert kept(quick) == kept(full)
    assert taken > 1000
