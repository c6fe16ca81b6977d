"""A worker's side of a chat, for the tests of the APIs that are translated to one."""

import json
from dataclasses import dataclass, field

from tests.proxy.scripted import DONE

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
USAGE = {
    "prompt_tokens": 40,
    "completion_tokens": 9,
    "total_tokens": 49,
    "prompt_tokens_details": {"cached_tokens": 32},
    "completion_tokens_details": {"reasoning_tokens": 4},
}


def call(name, arguments, call_id="call_1"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def framed(chunks):
    return [f"data: {json.dumps(each)}\n\n" for each in chunks]


def _halves(text):
    return filter(None, (text[: len(text) // 2], text[len(text) // 2 :]))


@dataclass
class Turn:
    """What a model answers, as a script for a `Scripted` worker."""

    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    ending: dict = field(default_factory=dict)  # The fields of its last choice.

    def __call__(self, body):
        ending = {"finish_reason": "tool_calls" if self.calls else "stop"} | self.ending
        if body.get("stream"):
            last = {"choices": [{"index": 0, "delta": {}} | ending]}
            return [*framed([*self.chunks(), last, {"choices": [], "usage": USAGE}]), DONE]
        message = {"content": self.text, "reasoning": self.reasoning, "tool_calls": self.calls}
        return [json.dumps({"choices": [{"message": message} | ending], "usage": USAGE})]

    def chunks(self):
        yield chunk(role="assistant", content="")
        yield from (chunk(reasoning=half) for half in _halves(self.reasoning))
        yield from (chunk(content=half) for half in _halves(self.text))
        for index, each in enumerate(self.calls):
            name, arguments = each["function"].values()
            yield chunk(tool_calls=[each | {"index": index, "function": {"name": name}}])
            for half in _halves(arguments):
                yield chunk(tool_calls=[{"index": index, "function": {"arguments": half}}])


WHOLE_TURN = Turn(
    "I will look.",
    "Two cities, so two calls.",
    [call("weather", '{"city": "Oslo"}'), call("weather", '{"city": "Köln"}', "call_2")],
)


class Model:
    """The script of a worker that keeps its requests, and gives each the current `answer`."""

    def __init__(self):
        self.answer = Turn("Hello.")
        self.requests = []

    def __call__(self, body):
        self.requests.append(body)
        return self.answer(body) if callable(self.answer) else self.answer

    @property
    def asked(self):
        return self.requests[-1]


def events_of(response):
    """Of a stream whose events are named, each as its data says."""
    assert response.status_code == 200, response.text
    return parse_events(response.text)


def parse_events(text):
    *blocks, rest = text.split("\n\n")
    assert rest == "", "the stream ends in half an event"
    events = []
    for block in blocks:
        if not block.startswith(":"):
            name, data = block.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events
