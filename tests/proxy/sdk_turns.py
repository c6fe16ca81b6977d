"""An agent's turn as each official SDK streams it, and the check that no cut changes it.

Each reader compares the deltas that a user would be shown with what the SDK finally assembles, and
asserts that the turn has one set of ids.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

import anthropic
import openai

from tests.harness import Service
from tests.proxy.cutter import Cutter

PICTURE = "AAAA"  # In base64. Only the devengine takes it for an image.
PICTURE_URL = f"data:image/png;base64,{PICTURE}"


# Making a client takes longer than a turn does.
_openai, _anthropic = (lru_cache(maxsize=1)(make) for make in (Service.openai, Service.anthropic))


@dataclass
class Question:
    model: str
    text: str
    tools: list = field(default_factory=list)  # As a chat has them.
    schema: dict | None = None
    has_image: bool = False
    max_tokens: int = 400
    temperature: float = 0
    extra: dict = field(default_factory=dict)
    on_text: Callable[[], None] = lambda: None  # Called for each piece of the answer's text.

    @property
    def functions(self):
        return [tool["function"] for tool in self.tools]

    @property
    def common(self):
        return {"model": self.model, "extra_body": {"temperature": self.temperature} | self.extra}


@dataclass
class Turn:
    reasoning: str
    text: str
    calls: list[tuple[str, dict]]  # Each name, with its arguments.
    ending: str
    usage: tuple  # The tokens of the prompt, of the output, and of the reasoning in that.


class ResponseFailed(Exception):
    """The SDK raises nothing for the event `response.failed`."""


API_ERRORS = openai.APIError, anthropic.APIStatusError, ResponseFailed


def by_chat(proxy, question: Question) -> Turn:
    image = {"type": "image_url", "image_url": {"url": PICTURE_URL}}
    parts = [{"type": "text", "text": question.text}, image]
    request = {"tools": question.tools} if question.tools else {}
    if question.schema:
        form = {"name": "output", "schema": question.schema, "strict": True}
        request["response_format"] = {"type": "json_schema", "json_schema": form}
    chunks = []
    for chunk in _openai(proxy).chat.completions.create(
        messages=[{"role": "user", "content": parts if question.has_image else question.text}],
        max_tokens=question.max_tokens,
        stream=True,
        stream_options={"include_usage": True},
        **question.common | request,
    ):
        chunks.append(chunk)
        if chunk.choices and chunk.choices[0].delta.content:
            question.on_text()
    choices = [choice for chunk in chunks for choice in chunk.choices]
    deltas = [choice.delta.to_dict() for choice in choices]
    assert len({(chunk.id, chunk.model) for chunk in chunks}) == 1
    assert [delta["role"] for delta in deltas if delta.get("role")] == ["assistant"]
    assert not any(choice.logprobs or choice.to_dict().get("token_ids") for choice in choices)
    calls = {}
    for part in (part for choice in choices for part in choice.delta.tool_calls or ()):
        pieces = part.id, part.function.name, part.function.arguments
        calls.setdefault(part.index, []).append(pieces)
    columns = [[[*filter(None, c)] for c in zip(*parts, strict=True)] for parts in calls.values()]
    assert len({call_id for (call_id,), _, _ in columns}) == len(calls)
    (ending,) = [choice.finish_reason for choice in choices if choice.finish_reason]
    counts = ()
    for usage in filter(None, (chunk.usage for chunk in chunks)):
        details = usage.completion_tokens_details or usage  # SGLang counts at the top.
        counts += usage.prompt_tokens, usage.completion_tokens
        counts += (getattr(details, "reasoning_tokens", 0),)
    return Turn(
        "".join(delta.get("reasoning") or delta.get("reasoning_content") or "" for delta in deltas),
        "".join(delta.get("content") or "" for delta in deltas),
        [(name, json.loads("".join(arguments))) for _, (name,), arguments in columns],
        ending,
        counts,
    )


def by_messages(proxy, question: Question) -> Turn:
    source = {"type": "base64", "media_type": "image/png", "data": PICTURE}
    parts = [{"type": "text", "text": question.text}, {"type": "image", "source": source}]
    tools = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in question.functions
    ]
    request = {"tools": tools} if tools else {}
    if question.schema:
        request["output_config"] = {"format": {"type": "json_schema", "schema": question.schema}}
    kinds, shown = [], {"thinking": "", "text": ""}
    with _anthropic(proxy).messages.stream(
        messages=[{"role": "user", "content": parts if question.has_image else question.text}],
        max_tokens=question.max_tokens,
        thinking={"type": "adaptive"},
        **question.common | request,
    ) as stream:
        for event in stream:
            kinds.append(event.type)
            if event.type in shown:
                shown[event.type] += getattr(event, event.type)
            if event.type == "text":
                question.on_text()
        message = stream.get_final_message()
    assert [kinds.count(f"message_{kind}") for kind in ("start", "delta", "stop")] == [1, 1, 1]
    uses = [block for block in message.content if block.type == "tool_use"]
    assert len({use.id for use in uses}) == len(uses)
    others = [(b.type, getattr(b, b.type)) for b in message.content if b.type != "tool_use"]
    assert others == [(kind, text) for kind, text in shown.items() if text]
    usage = message.usage
    return Turn(
        *shown.values(),
        [(use.name, use.input) for use in uses],
        message.stop_reason,
        (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens),
    )


def by_responses(proxy, question: Question) -> Turn:
    image = {"type": "input_image", "image_url": PICTURE_URL, "detail": "auto"}
    parts = [{"type": "input_text", "text": question.text}, image]
    request = {}
    if question.schema:
        form = {"type": "json_schema", "name": "output", "schema": question.schema, "strict": True}
        request["text"] = {"format": form}
    events = []
    for event in _openai(proxy).responses.create(
        input=[{"role": "user", "content": parts if question.has_image else question.text}],
        tools=[{"type": "function", **function} for function in question.functions],
        max_output_tokens=question.max_tokens,
        store=False,
        stream=True,
        **question.common | request,
    ):
        events.append(event)
        if event.type == "response.output_text.delta":
            question.on_text()
    response = events[-1].response
    if response.error:
        raise ResponseFailed(response.error.message)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert {event.response.id for event in events if hasattr(event, "response")} == {response.id}
    shown = {e.item.id: "" for e in events if e.type == "response.output_item.added"}
    for event in events:
        if event.type.endswith(".delta"):
            shown[event.item_id] += event.delta
    calls = [item for item in response.output if item.type == "function_call"]
    others = [item for item in response.output if item not in calls]
    final = {item.id: "".join(part.text for part in item.content) for item in others}
    assert shown == final | {call.id: call.arguments for call in calls}
    assert len({call.call_id for call in calls}) == len(calls)
    texts, usage = {item.type: final[item.id] for item in others}, response.usage
    assert len(texts) == len(others)
    return Turn(
        texts.get("reasoning", ""),
        texts.get("message", ""),
        [(call.name, json.loads(call.arguments)) for call in calls],
        response.status,
        (usage.input_tokens, usage.output_tokens, usage.output_tokens_details.reasoning_tokens),
    )


READERS = [by_chat, by_messages, by_responses]


def at_every_cut(cutter: Cutter, read: Callable[[], Turn]) -> list[Turn | str]:
    """What the client gets after 0, 1, 2... events: a turn, or the message of its API's error."""
    outcomes = []
    while True:
        cutter.cut_after(len(outcomes))
        try:
            outcome = read()
        except API_ERRORS as error:
            outcome = str(error)
        if not cutter.made:
            assert outcomes, outcome
            return outcomes
        outcomes.append(outcome)


def assert_all_are(expected, outcomes: list):
    wrong = [f"after {events}: {each}" for events, each in enumerate(outcomes) if each != expected]
    assert not wrong, "\n".join([f"expected {expected}", *wrong])


def assert_no_cut_shows(cutter: Cutter, read: Callable[[], Turn]) -> Turn:
    """Gives the unbroken turn."""
    cutter.cut_after()
    unbroken = read()
    assert_all_are(unbroken, outcomes := at_every_cut(cutter, read))
    print(f"{len(outcomes)} cuts gave the unbroken turn")
    return unbroken
