"""Cuts output into reasoning, text and calls, as the engines' parsers for Qwen3 do."""

import json
import re
from dataclasses import dataclass
from typing import NamedTuple

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"

_NAME = re.compile(r'"name":\s*("(?:[^"\\]|\\.)*")')
_ARGUMENTS = re.compile(r'"arguments":\s*')


class CallDelta(NamedTuple):
    position: int  # Among the calls of its turn.
    name: str | None  # Only a call's first delta has it.
    arguments: str


class ReasoningParser:
    def __init__(self, *, inside: bool, waits: bool = False) -> None:
        """One that `waits` looks out for tags even while it is outside the reasoning."""
        self._inside = inside
        self._waits = waits
        self._held = ""

    def feed(self, text: str, *, last: bool) -> tuple[str, str]:
        """The reasoning and the other text that this sets free."""
        text, self._held = self._held + text, ""
        if self._waits and THINK in text:
            self._inside = True
        if not self._inside:
            if self._waits and not last and _partial_tag(text, THINK, END_THINK) == text:
                text, self._held = "", text
            return "", text
        text = text.replace(THINK, "")
        if ending := re.search(f"{END_THINK}|(?={CALL})", text):  # A call ends the reasoning too.
            self._inside = False
            return text[: ending.start()], text[ending.end() :]
        self._held = "" if last else _partial_tag(text, THINK, END_THINK, CALL)
        return text.removesuffix(self._held), ""


@dataclass(slots=True)
class _Call:
    body: str = ""  # All that follows its opening tag.
    name: str | None = None
    arguments: str = ""  # As far as they were given out.


class ToolParser:
    """Text after the first call is lost, and so is a last "<" that might have begun a call."""

    def __init__(self, *, drops_stray_tags: bool) -> None:
        self._drops_stray_tags = drops_stray_tags
        self._held = ""
        self._calls: list[_Call] = []

    def feed(self, text: str) -> tuple[str, list[CallDelta]]:
        """The text and the parts of calls that this sets free."""
        text = self._held + text
        self._held = _partial_tag(text, CALL, END_CALL)
        before, *bodies = text.removesuffix(self._held).split(CALL)
        changed = max(0, len(self._calls) - 1)
        if self._calls:
            self._calls[-1].body += before
            before = ""
        self._calls += map(_Call, bodies)
        deltas = [each for i in range(changed, len(self._calls)) for each in self._advance(i)]
        return before.replace(END_CALL, "") if self._drops_stray_tags else before, deltas

    def _advance(self, position: int) -> list[CallDelta]:
        call, deltas = self._calls[position], []
        body = call.body.partition(END_CALL)[0].strip()
        if call.name is None and (name := _NAME.search(body)):
            call.name = json.loads(name[1])
            deltas.append(CallDelta(position, call.name, ""))
        if call.name is not None and (key := _ARGUMENTS.search(body)):
            arguments = body[key.end() : -1 if _read_call(body) else None]
            if more := arguments[len(call.arguments) :]:
                call.arguments = arguments
                deltas.append(CallDelta(position, None, more))
        return deltas


def whole_calls(text: str) -> tuple[str, list[tuple[str, str] | None]]:
    """The text before any call, and each call's name and arguments; None for a broken one."""
    before, *bodies = text.split(CALL)
    return before, [_read_call(body.partition(END_CALL)[0].strip()) for body in bodies]


def _read_call(body: str) -> tuple[str, str] | None:
    if not body.endswith("}"):
        return None
    try:
        call = json.loads(body)
        return call["name"], json.dumps(call["arguments"], ensure_ascii=False)
    except (ValueError, KeyError):
        return None


def _partial_tag(text: str, *tags: str) -> str:
    """The end of the text, if that could be the beginning of a tag."""
    tail = text[text.rfind("<") :] if "<" in text else ""
    return tail if any(tag != tail and tag.startswith(tail) for tag in tags) else ""
