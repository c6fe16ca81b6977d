"""However an engine cuts a turn into chunks, both writers give the same well-formed answer."""

import json
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from proxy.api.anthropic.writer import MessageWriter
from proxy.api.openai.responses.writer import ResponsesWriter
from proxy.protocol.errors import ApiError
from tests.proxy.api.chats import USAGE, WHOLE_TURN, Turn, call, chunk, parse_events

LETTERS = [*'ab {}[]"\\%\n\t', "é", "日", "😀", "\u2028", "%b", "data: "]


def settings(single_call=False):
    return SimpleNamespace(model_name="m", max_tokens=100, single_call=single_call)


class Messages:
    schema = TypeAdapter(RawMessageStreamEvent)

    @staticmethod
    def writer(**options):
        return MessageWriter(settings(**options), 100, [])

    @staticmethod
    def parts_of_whole(message):
        Message.model_validate(message, strict=True)
        return [
            (each["id"], each["name"], each["input"])
            if each["type"] == "tool_use"
            else (each["type"].replace("thinking", "reasoning"), each[each["type"]])
            for each in message["content"]
        ]

    @classmethod
    def parts_of_stream(cls, events):
        start, *events, delta, stop = (each for each in events if each["type"] != "ping")
        assert (start["type"], stop["type"]) == ("message_start", "message_stop")
        blocks, is_open = [], False
        for event in [start, *events, delta, stop]:
            cls.schema.validate_python(event, strict=True)
        for event in events:
            assert is_open == (event["type"] != "content_block_start")
            if not is_open:
                blocks.append(event["content_block"] | {"partial_json": ""})
            assert event["index"] == len(blocks) - 1
            is_open = event["type"] != "content_block_stop"
            for name, text in event.get("delta", {}).items():
                blocks[-1][name] += text if name != "type" else ""
        assert not is_open
        for block in blocks:
            assert block.get("signature") != ""
            if arguments := block.pop("partial_json"):
                block["input"] = json.loads(arguments)
        return cls.parts_of_whole(start["message"] | delta["delta"] | {"content": blocks})


class Responses:
    schema = TypeAdapter(ResponseStreamEvent)

    @staticmethod
    def writer(**options):
        return ResponsesWriter(settings(**options), {}, {})

    @staticmethod
    def parts_of_whole(response):
        Response.model_validate(response)
        return [
            (each["call_id"], each["name"], json.loads(each["arguments"]))
            if each["type"] == "function_call"
            else (each["type"].replace("message", "text"), each["content"][0]["text"])
            for each in response["output"]
        ]

    @classmethod
    def parts_of_stream(cls, events):
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        for event in events:
            cls.schema.validate_python(event)
        created, *events, last = (e for e in events if e["type"] != "response.in_progress")
        assert (created["type"], last["type"]) == ("response.created", "response.completed")
        assert created["response"]["id"] == last["response"]["id"]
        output = last["response"]["output"]
        assert len({item["id"] for item in output}) == len(output)
        for index, item in enumerate(output):
            own = [event for event in events if event["output_index"] == index]
            assert own == events[: len(own)]
            events = events[len(own) :]
            cls.check_item(item, own)
        assert events == []
        return cls.parts_of_whole(last["response"])

    @staticmethod
    def check_item(item, events):
        added, *inner, done = events
        assert (added["item"]["id"], added["item"]["status"]) == (item["id"], "in_progress")
        assert (done["type"], done["item"]) == ("response.output_item.done", item)
        assert {event["item_id"] for event in inner} == {item["id"]}
        if item["type"] != "function_call":
            opened, *inner, closed = inner
            assert (opened["part"]["text"], [closed["part"]]) == ("", item["content"])
        *deltas, whole = inner
        text = item.get("arguments") or item["content"][0]["text"]
        assert "".join(event["delta"] for event in deltas) == text
        assert whole.get("arguments", whole.get("text")) == text


@pytest.fixture(params=[Messages, Responses], ids=["messages", "responses"])
def api(request):
    return request.param


def streamed(writer, chunks, pings=lambda: False):
    written = b""
    for each in chunks:
        written += writer.ping(b": ping\n\n") if pings() else b""
        written += writer.event(0, json.dumps(each).encode())
    return parse_events((written + writer.ending()).decode())


def whole(writer, turn):
    return json.loads(writer.whole([turn({})[0].encode()]))


def parts_of(turn):
    texts = [("reasoning", turn.reasoning), ("text", turn.text)]
    calls = [
        (each["id"], each["function"]["name"], json.loads(each["function"]["arguments"] or "{}"))
        for each in turn.calls
    ]
    return [part for part in texts if part[1]] + calls


def some_turn(random):
    def text():
        return "".join(random.choices(LETTERS, k=random.randrange(12)))

    def arguments():
        value = {text(): random.choice([text(), {}, [1, {"a": text()}]]) for _ in range(2)}
        return random.choice(["", "{}", *[json.dumps(value, ensure_ascii=False)] * 4])

    calls = [call(f"tool_{n % 2}", arguments(), f"id_{n}") for n in range(random.randrange(4))]
    return Turn(random.choice(["", f"{text()}.{text()}"]), random.choice(["", text()]), calls)


@dataclass
class Engine:
    """One with a random choice of the habits that engines have."""

    random: Random

    def chunks(self, turn):
        random = self.random
        name = random.choice(["reasoning", "reasoning_content"])
        deltas = [{name: piece} for piece in self.pieces(turn.reasoning)]
        deltas += [{"content": piece} for piece in self.pieces(turn.text)]
        calls = [self.call_pieces(index, each) for index, each in enumerate(turn.calls)]
        interleaves = random.random() < 0.2
        pieces = [own.pop(0) for own in calls] if interleaves else []
        deltas += [{"tool_calls": [piece]} for piece in pieces]
        while calls := [own for own in calls if own]:
            own = random.choice(calls) if interleaves else calls[0]
            deltas.append({"tool_calls": [own.pop(0)]})
            if not own and random.random() < 0.5:
                deltas += [{}, {"content": "\n"}]
        chunks = [chunk(role="assistant", content=""), *(chunk(**d) for d in self.merged(deltas))]
        if random.random() < 0.5:
            chunks.append(chunk())
        chunks[-1]["choices"][0]["finish_reason"] = random.choice(["stop", "tool_calls"])
        return [*chunks, {"choices": [], "usage": USAGE}]

    def pieces(self, text):
        places = sorted({0, len(text), *self.random.choices(range(len(text) + 1), k=5)})
        cut = [text[start:end] for start, end in pairwise(places)]
        return cut if self.random.random() < 0.8 else [text]

    def call_pieces(self, index, whole_call):
        name, arguments = whole_call["function"].values()
        head = whole_call | {"index": index}
        if self.random.random() < 0.3:
            return [head]
        names = self.random.choice([[name], [name[:3], name[3:]]])
        repeated = self.random.choice([{}, {"name": None}, {"name": name}])
        functions = [{"name": piece} for piece in names]
        functions += [repeated | {"arguments": piece} for piece in self.pieces(arguments)]
        first, *rest = functions
        return [head | {"function": first}, *({"index": index, "function": f} for f in rest)]

    def merged(self, deltas):
        """Several tokens may come in one event. A delta has no place for text after a call."""
        merged = []
        for delta in deltas:
            last = merged[-1] if merged else None
            if last and "tool_calls" in last and "tool_calls" not in delta:
                last = None
            if last is None or self.random.random() < 0.6:
                merged.append(dict(delta))
            else:
                last |= {k: last[k] + value if k in last else value for k, value in delta.items()}
        return merged


def test_any_chunking_gives_the_parts_of_the_whole_answer(api):
    for seed in range(200):
        random = Random(seed)
        turn = some_turn(random)
        events = streamed(
            api.writer(), Engine(random).chunks(turn), lambda r=random: r.random() < 0.1
        )
        assert api.parts_of_stream(events) == parts_of(turn), seed
        assert api.parts_of_whole(whole(api.writer(), turn)) == parts_of(turn), seed


def test_a_real_stream_of_vllms(api):
    lines = (Path(__file__).parent / "data/vllm-chat-tools.sse").read_text().splitlines()
    chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    assert api.parts_of_stream(streamed(api.writer(), chunks)) == [
        ("text", "<think>I need the weather of Paris.</think>"),
        ("chatcmpl-tool-8f87eff333d08d47", "get_weather", {"city": "Paris"}),
    ]


def piece(arguments, name=None, call_id=None, index=0):
    function = {"name": name, "arguments": arguments}
    return chunk(tool_calls=[{"index": index, "id": call_id, "function": function}])


A, B = ("a", "f", {"x": 1}), ("b", "f", {})
ODD_STREAMS = {
    "one index for all": ([piece('{"x": 1}', "f", "a"), piece("{}", "f", "b")], [A, B]),
    "no index": ([piece('{"x": 1}', "f", "a", None), piece("{}", "f", "b", None)], [A, B]),
    "an id for each piece": ([piece('{"x"', "f", "a"), piece(": 1}", "f", "z")], [A]),
    "arguments as an object": ([piece({"x": 1}, "f", "a")], [A]),
    "text inside a call": (
        [piece('{"x"', "f", "a"), chunk(content="Hm"), piece(": 1}")],
        [A, ("text", "Hm")],
    ),
    "text between calls": (
        [
            piece('{"x": 1}', "f", "a"),
            chunk(content="\n"),
            chunk(content="And"),
            piece("", "f", "b", 1),
        ],
        [A, ("text", "\nAnd"), B],
    ),
    "white space before a call": ([chunk(content="\n\n"), piece("{}", "f", "b")], [B]),
    "only white space": ([chunk(content=" "), chunk(content="\n")], [("text", " \n")]),
    "reasoning under both names": (
        [chunk(reasoning="So", reasoning_content="So")],
        [("reasoning", "So")],
    ),
    "reasoning again": (
        [chunk(reasoning="A", content="B"), chunk(reasoning="C")],
        [("reasoning", "A"), ("text", "B"), ("reasoning", "C")],
    ),
    "nothing": ([], []),
}


@pytest.mark.parametrize("name", ODD_STREAMS)
def test_odd_streams(api, name):
    chunks, expected = ODD_STREAMS[name]
    assert api.parts_of_stream(streamed(api.writer(), [*chunks, chunk("stop")])) == expected


def test_calls_without_ids_or_with_the_same_get_their_own(api):
    chunks = [piece("{}", "f", each, index) for index, each in enumerate([None, "a", "a"])]
    ids = [part[0] for part in api.parts_of_stream(streamed(api.writer(), chunks))]
    assert len(set(filter(None, ids))) == 3


def test_a_client_that_allows_one_call_gets_one_from_any_engine(api):
    expected = parts_of(WHOLE_TURN)[:-1]
    events = streamed(api.writer(single_call=True), WHOLE_TURN.chunks())
    assert api.parts_of_stream(events) == expected
    assert api.parts_of_whole(whole(api.writer(single_call=True), WHOLE_TURN)) == expected


def test_text_and_arguments_are_sent_as_they_come(api):
    writer = api.writer()
    for each in [chunk(reasoning="R1"), chunk(content="T1"), piece('{"A1', "f"), piece("A2")]:
        data = json.dumps(each).encode()
        assert any(mark in data and mark in writer.event(0, data) for mark in MARKS)


MARKS = (b"R1", b"T1", b"A1", b"A2")


def test_a_writer_counts_all_that_it_keeps(api):
    size = 50_000
    for chunks in (
        [piece("a" * size, "f")],
        [piece("{", "f"), chunk(content="a" * size)],
        [chunk(content=" " * size)],
        [piece("", "f", index=index) for index in range(size // 100)],
    ):
        writer = api.writer()
        for each in chunks:
            writer.event(0, json.dumps(each).encode())
        assert writer.held_bytes() >= size


def test_a_call_that_is_no_json_object_is_never_a_tool_use():
    with pytest.raises(ApiError, match="not a JSON object"):
        streamed(Messages.writer(), [piece('{"x": ', "f"), chunk("tool_calls")])
