"""One conversation of an agent's in each of the three APIs, and the turn that their answers hold.

A reader builds a streamed turn from its deltas alone, as a client that shows them does. It asserts
what must hold of any answer, such as one set of ids, and leaves the content to be compared.
"""

import json
from dataclasses import dataclass, replace

from devengine.turns.oracle import expected_turn
from tests.proxy.api.chats import SCHEMA, parse_events
from tests.proxy.streams import Stream

MAX_TOKENS = 400  # More than any turn takes, so that none ends inside a call.
ABOUT = "Looks a city up."
TOOL_NAMES = ("get_weather", "get_time")
CALL_ID, ARGUMENTS = "call_1", {"city": "Oslo"}  # Of the call that a conversation has had.


@dataclass(frozen=True)
class Conversation:
    question: str
    result: str | None  # If the model has called a tool already, what that gave.


@dataclass(frozen=True)
class Turn:
    reasoning: str
    text: str
    calls: list[tuple[str, dict]]
    prompt_tokens: int
    output_tokens: int


def _calls(calls: list[tuple[str, str, str]]) -> list[tuple[str, dict]]:
    """From the id, the name and the arguments of each."""
    assert len({call_id for call_id, _, _ in calls if call_id}) == len(calls), calls
    return [(name, json.loads(arguments)) for _, name, arguments in calls]


class Chat:
    path = "/v1/chat/completions"

    @staticmethod
    def body(conversation: Conversation, stream: bool) -> dict:
        messages = [{"role": "user", "content": conversation.question}]
        if conversation.result:
            call = {"name": TOOL_NAMES[0], "arguments": json.dumps(ARGUMENTS)}
            calls = [{"id": CALL_ID, "type": "function", "function": call}]
            messages += [
                {"role": "assistant", "content": "", "tool_calls": calls},
                {"role": "tool", "tool_call_id": CALL_ID, "content": conversation.result},
            ]
        functions = ({"name": n, "description": ABOUT, "parameters": SCHEMA} for n in TOOL_NAMES)
        tools = [{"type": "function", "function": function} for function in functions]
        options = {"stream_options": {"include_usage": True}} if stream else {}
        return {"messages": messages, "tools": tools, "max_tokens": MAX_TOKENS, **options}

    @staticmethod
    def read(answer: str, stream: bool) -> Turn:
        if stream:
            streamed = Stream.parse(answer)
            assert streamed.done, streamed.error
            assert len({chunk["id"] for chunk in streamed.chunks}) == 1
            pieces = [choice["delta"] for choice in streamed.choices()]
            (finish_reason,), usage = streamed.finish_reasons(), streamed.usage()[:2]
        else:
            whole = json.loads(answer)
            (choice,) = whole["choices"]
            pieces, finish_reason = [choice["message"]], choice["finish_reason"]
            usage = whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]
        calls = {}
        for piece in pieces:
            for place, call in enumerate(piece.get("tool_calls") or []):
                seen = calls.setdefault(call["index"] if stream else place, ["", "", ""])
                assert not seen[0] or call.get("id") in (None, seen[0]), "a call has two ids"
                seen[0] = seen[0] or call.get("id")
                seen[1] += call["function"].get("name") or ""
                seen[2] += call["function"].get("arguments") or ""
        assert finish_reason == ("tool_calls" if calls else "stop")
        reasoning = (piece.get("reasoning") or piece.get("reasoning_content") for piece in pieces)
        text = "".join(piece.get("content") or "" for piece in pieces)
        return Turn("".join(filter(None, reasoning)), text, _calls([*calls.values()]), *usage)


class Messages:
    path = "/v1/messages"

    @staticmethod
    def body(conversation: Conversation, stream: bool) -> dict:
        messages = [{"role": "user", "content": conversation.question}]
        if conversation.result:
            call = {"type": "tool_use", "id": CALL_ID, "name": TOOL_NAMES[0], "input": ARGUMENTS}
            result = {"type": "tool_result", "tool_use_id": CALL_ID, "content": conversation.result}
            messages += [
                {"role": "assistant", "content": [call]},
                {"role": "user", "content": [result]},
            ]
        tools = [{"name": n, "description": ABOUT, "input_schema": SCHEMA} for n in TOOL_NAMES]
        return {"messages": messages, "tools": tools, "max_tokens": MAX_TOKENS}

    @classmethod
    def read(cls, answer: str, stream: bool) -> Turn:
        message = cls._assemble(parse_events(answer)) if stream else json.loads(answer)
        blocks, usage = message["content"], message["usage"]
        calls = [
            (block["id"], block["name"], block.get("partial_json") or json.dumps(block["input"]))
            for block in blocks
            if block["type"] == "tool_use"
        ]
        assert message["stop_reason"] == ("tool_use" if calls else "end_turn")
        return Turn(
            "".join(block.get("thinking", "") for block in blocks),
            "".join(block.get("text", "") for block in blocks),
            _calls(calls),
            usage["input_tokens"] + usage["cache_read_input_tokens"],
            usage["output_tokens"],
        )

    @staticmethod
    def _assemble(events: list[dict]) -> dict:
        start, *middle, ending, stop = (event for event in events if event["type"] != "ping")
        assert stop["type"] == "message_stop", stop
        blocks = start["message"]["content"]
        for event in middle:
            if event["type"] == "content_block_start":
                blocks.append(event["content_block"])
            assert event["index"] == len(blocks) - 1, event
            for name, piece in event.get("delta", {}).items():
                if name != "type":
                    blocks[-1][name] = blocks[-1].get(name, "") + piece
        return start["message"] | ending["delta"] | {"usage": ending["usage"]}


class Responses:
    path = "/v1/responses"

    @staticmethod
    def body(conversation: Conversation, stream: bool) -> dict:
        items = [{"role": "user", "content": conversation.question}]
        if conversation.result:
            call = {"call_id": CALL_ID, "name": TOOL_NAMES[0], "arguments": json.dumps(ARGUMENTS)}
            items += [
                {"type": "function_call", **call},
                {"type": "function_call_output", "call_id": CALL_ID, "output": conversation.result},
            ]
        function = {"type": "function", "description": ABOUT, "parameters": SCHEMA}
        tools = [function | {"name": name} for name in TOOL_NAMES]
        return {"input": items, "tools": tools, "store": False, "max_output_tokens": MAX_TOKENS}

    @classmethod
    def read(cls, answer: str, stream: bool) -> Turn:
        response = cls._check(parse_events(answer)) if stream else json.loads(answer)
        assert response["status"] == "completed", response
        items, usage = response["output"], response["usage"]
        calls = [item for item in items if item["type"] == "function_call"]
        return Turn(
            "".join(cls._content(item) for item in items if item["type"] == "reasoning"),
            "".join(cls._content(item) for item in items if item["type"] == "message"),
            _calls([(call["call_id"], call["name"], call["arguments"]) for call in calls]),
            usage["input_tokens"],
            usage["output_tokens"],
        )

    @classmethod
    def _check(cls, events: list[dict]) -> dict:
        """The last event has the whole response, and the events before it must add up to that."""
        assert events[-1]["type"] == "response.completed", events[-2:]
        assert [event["sequence_number"] for event in events] == [*range(len(events))]
        assert len({event["response"]["id"] for event in events if "response" in event}) == 1
        contents = {}
        for event in events:
            if event["type"] == "response.output_item.added":
                contents[event["item"]["id"]] = ""
            elif "delta" in event:
                contents[event["item_id"]] += event["delta"]
        response = events[-1]["response"]
        assert contents == {item["id"]: cls._content(item) for item in response["output"]}
        return response

    @staticmethod
    def _content(item: dict) -> str:
        return item.get("arguments") or "".join(part["text"] for part in item["content"])


APIS = (Chat, Messages, Responses)


def read(api, answer: str, *, stream: bool) -> Turn:
    return _as_compared(api.read(answer, stream), stream)


def unbroken(conversation: Conversation, stream: bool) -> Turn:
    """What the simulated model says, worked out here. It is the same in every API."""
    turn = expected_turn(**Chat.body(conversation, stream))
    usage = len(turn.prompt_ids), len(turn.ids)
    return _as_compared(Turn(turn.reasoning, turn.text, turn.calls, *usage), stream)


def _as_compared(turn: Turn, stream: bool) -> Turn:
    """Some engines strip the text before calls, though only in an answer that is not streamed."""
    return replace(turn, text=turn.text.strip()) if turn.calls and not stream else turn
