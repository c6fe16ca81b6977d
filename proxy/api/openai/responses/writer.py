"""Writes a turn as a response, or as the numbered events of one."""

import time

from proxy.api.openai.responses.events import event, failure_events
from proxy.api.openai.responses.tools import Callee, as_input
from proxy.api.translation.overflow import OVERFLOW, overflow_in
from proxy.api.translation.request import ChatRequest
from proxy.api.translation.turn import CALL, REASONING, TEXT, Part, TurnWriter, new_id
from proxy.engines.transcript import Transcript
from proxy.protocol.chunks import Json
from proxy.protocol.errors import ApiError
from proxy.protocol.fields import NULL, SMALL_BYTES, Fields, encode

# Three events repeat a part as it closes. Three repeat the request's settings, of which two leave
# together, and each is encoded, framed and joined to the next.
COPIES_OF_TEXT, COPIES_OF_SETTINGS = 4, 5

# What a response repeats of its request, and what it says if the request did not.
_SETTINGS: Json = {
    "instructions": None,
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "max_output_tokens": None,
    "temperature": None,
    "top_p": None,
    "reasoning": None,
    "text": {"format": {"type": "text"}},
    "truncation": "disabled",
    "metadata": {},
    "prompt_cache_key": None,
    "user": None,
}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ID_PREFIXES = {REASONING: "rs", TEXT: "msg", CALL: "fc"}
_EVENT_NAMES = {
    REASONING: "response.reasoning_text",
    TEXT: "response.output_text",
    CALL: "response.function_call_arguments",
}
_DELTA = b'event: %b.delta\ndata: {"type":"%b.delta",%b,"delta":%%b,"sequence_number":%%d}\n\n'


class ResponsesWriter(TurnWriter):
    def __init__(self, chat: ChatRequest, fields: Fields, callees: dict[str, Callee]) -> None:
        super().__init__(chat)
        settings = {name: fields[name] for name in _SETTINGS if fields.get(name, NULL) != NULL}
        size = sum(map(len, settings.values()))
        self.echo_bytes = COPIES_OF_SETTINGS * size if size > SMALL_BYTES else 0
        self._callees = callees
        self._is_for_codex = "client_metadata" in fields
        self._response: Json = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": chat.model_name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            "previous_response_id": None,
            **_SETTINGS,
            **settings,
        }
        self._item_ids: list[str] = []
        self._number = -1  # Of the latest event.
        self._place: Json = {}  # How events name the open part.
        self._delta = b""  # Its event, with places for the text and the number. Empty if none.

    def answer(self) -> bytes:
        self._item_ids = [new_id(_ID_PREFIXES[part.kind]) for part in self.parts]
        return encode(self._final_response())

    def start_events(self) -> bytes:
        return self._event("response.created", response=self._response) + self._in_progress()

    def open_events(self, part: Part) -> bytes:
        index, name = len(self._item_ids), _EVENT_NAMES[part.kind].encode()
        self._item_ids.append(new_id(_ID_PREFIXES[part.kind]))
        place = self._place = {"item_id": self._item_ids[-1], "output_index": index}
        item = self._item(index, "in_progress")
        events = self._event("response.output_item.added", output_index=index, item=item)
        if part.kind is not CALL:
            place["content_index"] = 0
            events += self._event("response.content_part.added", **place, part=_content(part, ""))
        named = encode(place | {"logprobs": []} if part.kind is TEXT else place)[1:-1]
        # A custom tool's input can be unwrapped only when it is whole.
        self._delta = b"" if item["type"] == "custom_tool_call" else _DELTA % (name, name, named)
        return events

    def delta_events(self, text: str) -> bytes:
        if not self._delta:
            return b""
        self._number += 1
        return self._delta % (encode(text), self._number)

    def close_events(self, part: Part) -> bytes:
        place, done = self._place, f"{_EVENT_NAMES[part.kind]}.done"
        index = place["output_index"]
        item = self._item(index, self._status_of(part))
        if "input" in item:
            events = [
                self._event("response.custom_tool_call_input.delta", **place, delta=item["input"]),
                self._event("response.custom_tool_call_input.done", **place, input=item["input"]),
            ]
        elif part.kind is CALL:
            events = [self._event(done, **place, name=item["name"], arguments=item["arguments"])]
        else:
            (content,) = item["content"]
            logprobs: Json = {"logprobs": []} if part.kind is TEXT else {}
            events = [
                self._event(done, **place, text=content["text"], **logprobs),
                self._event("response.content_part.done", **place, part=content),
            ]
        events.append(self._event("response.output_item.done", output_index=index, item=item))
        self._delta = b""
        return b"".join(events)

    def end_events(self) -> bytes:
        response = self._final_response()
        return self._event(f"response.{response['status']}", response=response)

    def held_bytes(self) -> int:
        return COPIES_OF_TEXT * self.kept_bytes

    def ping(self, comment: bytes) -> bytes:
        """Codex's idle timer ignores comments, so an event that adds nothing goes with each."""
        return comment + (self.started() or self.delta_events("") or self._in_progress())

    def failure(self, error: ApiError, transcript: Transcript | None) -> bytes:
        """Without the output, since a lack of memory may be the very reason."""
        return self.started() + failure_events(error, self._number + 1, self._response)

    def reworded(self, error: ApiError) -> ApiError:
        return with_overflow_code(error)

    def needs_stream_for(self, error: ApiError) -> bool:
        """Codex shortens its history only if it finds this code in `response.failed`."""
        return self._is_for_codex and error.code == OVERFLOW

    def _event(self, kind: str, **fields: object) -> bytes:
        self._number += 1
        return event(kind, self._number, **fields)

    def _in_progress(self) -> bytes:
        """Some clients take its output for all that there is so far."""
        output = [
            self._item(index, "completed" if part.closed else "in_progress")
            for index, part in enumerate(self.parts[: len(self._item_ids)])
        ]
        return self._event("response.in_progress", response=self._response | {"output": output})

    def _final_response(self) -> Json:
        output = [self._item(i, self._status_of(part)) for i, part in enumerate(self.parts)]
        response = self._response | {"output": output, "usage": self._usage()}
        if reason := _INCOMPLETE.get(self.finish_reason or ""):
            return response | {"status": "incomplete", "incomplete_details": {"reason": reason}}
        return response | {"status": "completed", "completed_at": int(time.time())}

    def _status_of(self, part: Part) -> str:
        is_cut = part is self.parts[-1] and self.finish_reason in _INCOMPLETE
        return "incomplete" if is_cut else "completed"

    def _item(self, index: int, status: str) -> Json:
        """One that is in progress is shown empty."""
        part, item = self.parts[index], {"id": self._item_ids[index], "status": status}
        text = "" if status == "in_progress" else part.content.decode()
        if part.kind is CALL:
            return item | self._call(part, text)
        content = [_content(part, text)] if text else []
        if part.kind is TEXT:
            return item | {"type": "message", "role": "assistant", "content": content}
        return item | {"type": "reasoning", "summary": [], "content": content}

    def _call(self, part: Part, arguments: str) -> Json:
        callee = self._callees.get(part.name) or Callee(part.name)
        call = {"call_id": part.call_id, "name": callee.name}
        if callee.namespace:
            call["namespace"] = callee.namespace
        if callee.is_custom:
            return call | {"type": "custom_tool_call", "input": as_input(arguments)}
        return call | {"type": "function_call", "arguments": arguments}

    def _usage(self) -> Json | None:
        if (usage := self.usage) is None:
            return None
        prompt, output = usage.prompt_tokens or 0, usage.output
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": prompt + output,
        }


def with_overflow_code(error: ApiError) -> ApiError:
    if overflow_in(error) is None:
        return error
    return ApiError(400, error.message, code=OVERFLOW, param="input")


def _content(part: Part, text: str) -> Json:
    if part.kind is REASONING:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
