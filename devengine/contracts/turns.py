"""A chat on a worker that has a reasoning parser or a tool parser.

This is how a plain OpenAI server answers it. The engines' subclasses differ in their shapes, and in
what their parsers and grammars know of a turn that the prompt has begun.
"""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from devengine.contracts import chats
from devengine.contracts.call import Call
from devengine.contracts.contract import Json
from devengine.contracts.reply import CompletionJson
from devengine.core.sequence import SequenceState, Step
from devengine.settings import Settings
from devengine.turns.parsers import CallDelta, ReasoningParser, ToolParser, whole_calls
from devengine.turns.script import Script, begun_turn
from devengine.turns.task import Task, read_task

Calls = list[tuple[str, str]]  # Names and arguments.


class TurnJson:
    """Gives the call's jobs their scripts, and writes their choices in place of `reply`."""

    reasoning_field: ClassVar[str] = "reasoning_content"
    drops_stray_tags: ClassVar[bool] = True

    def __init__(self, call: Call, reply: CompletionJson, settings: Settings) -> None:
        self.call = call
        self.reply = reply
        self.settings = settings
        self.thinks = bool(settings.reasoning_parser and self._thinking_switch())
        offers_tools = call.body.tools and call.body.tool_choice != "none"
        self.parses_calls = bool(settings.tool_call_parser and offers_tools)
        task = self.task()
        for job in call.jobs:
            if task.needs_script or call.body.tools:
                job.sampling = replace(job.sampling, script=self.script(task, job))
            job.reasoning_tokens = self.reasoning_tokens([])
        self._reasoning_parsers = [self.reasoning_parser(job) for job in call.jobs]
        self._tool_parsers = [ToolParser(drops_stray_tags=self.drops_stray_tags) for _ in call.jobs]
        self.have_called: set[int] = set()  # The indexes of choices.

    def choice(self, index: int, steps: Sequence[Step]) -> Json:
        choice = self.reply.choice(index, steps)
        reasoning, text = self._split(index, choice["message"]["content"], last=True)
        text, calls = self.whole_calls(text) if self.parses_calls else (text, [])
        choice["message"] |= self.message(reasoning, text, calls)
        if calls and choice["finish_reason"] == "stop":
            choice |= self.ending_in_calls()
        return choice

    def chunks(self, index: int, step: Step, *, first: bool) -> list[Json]:
        reasoning, text = self._split(index, step.text, last=bool(step.finish_reason))
        text, calls = self.streamed_calls(index, text) if self.parses_calls else (text, [])
        if calls:
            self.have_called.add(index)
        chunks = self.parsed_chunks(index, step, reasoning, text, list(map(self.call_delta, calls)))
        if index in self.have_called and step.finish_reason == "stop":
            chunks[-1]["choices"][0] |= self.ending_in_calls()
        return chunks

    # What differs between engines: what the model writes.

    def task(self) -> Task:
        return read_task(self.call.fields, thinks=self.thinks, calls_tools=self.parses_calls)

    def script(self, task: Task, job: SequenceState) -> Script:
        return Script(task, len(job.prompt), len(begun_turn(job.prompt)), restarts=True)

    # How it is parsed.

    def reasoning_parser(self, job: SequenceState) -> ReasoningParser:
        """This one knows nothing of the prompt, and takes all for text until it sees a tag."""
        return ReasoningParser(inside=False, waits=bool(self.settings.reasoning_parser))

    def reasoning_tokens(self, output: Sequence[int]) -> int | None:
        """None if usage does not tell."""
        return None

    def whole_calls(self, text: str) -> tuple[str, Calls]:
        """A call that was cut short is left out."""
        before, calls = whole_calls(text)
        return before.strip() if calls else text, [call for call in calls if call]

    def streamed_calls(self, index: int, text: str) -> tuple[str, list[CallDelta]]:
        return self._tool_parsers[index].feed(text)

    # And its shapes.

    def call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def message(self, reasoning: str, text: str, calls: Calls) -> Json:
        message: Json = {"content": text, self.reasoning_field: reasoning or None}
        listed = [
            {"id": self.call_id(), "type": "function", "function": {"name": n, "arguments": given}}
            for n, given in calls
        ]
        return message | {"tool_calls": listed} if listed else message

    def call_delta(self, call: CallDelta) -> Json:
        if call.name is None:
            return {"index": call.position, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        naming = {"id": self.call_id(), "type": "function"}
        return naming | {"index": call.position, "function": function}

    def parsed_chunks(
        self, index: int, step: Step, reasoning: str, text: str, calls: list[Json]
    ) -> list[Json]:
        parts = {self.reasoning_field: reasoning, "content": text, "tool_calls": calls}
        delta = {name: part for name, part in parts.items() if part}
        return self.reply.chat_chunks(index, step, delta)

    def ending_in_calls(self) -> Json:
        return {"finish_reason": "tool_calls"}

    def _thinking_switch(self) -> object:
        asked = chats.template_arguments(self.call.body, [], opens_turn=True)
        arguments = (self.settings.default_chat_template_kwargs or {}) | asked
        return arguments.get("enable_thinking", True)

    def _split(self, index: int, text: str, *, last: bool) -> tuple[str, str]:
        job = self.call.jobs[index]
        job.reasoning_tokens = self.reasoning_tokens(job.output)
        return self._reasoning_parsers[index].feed(text, last=last)
