"""TensorRT-LLM with its `qwen3` parsers, which know nothing of a turn that the prompt has begun.

So the rest of begun reasoning arrives as text, with its closing tag. A named `tool_choice` puts the
start of the call into the prompt, and the whole output is then its arguments.
"""

import json
import secrets

from devengine.contracts import chats
from devengine.contracts.call import Body
from devengine.contracts.contract import Json
from devengine.contracts.turns import Calls, TurnJson
from devengine.core.sequence import SequenceState, Step
from devengine.turns.parsers import CallDelta
from devengine.turns.script import Script
from devengine.turns.task import Task


def forced_prefix(body: Body) -> str:
    name = chats.chosen_tool(body)
    return f'<tool_call>\n{{"name":"{name}", "arguments":' if name else ""


class TensorRtLlmTurnJson(TurnJson):
    def task(self) -> Task:
        task = super().task()
        if not (task.calls and self._forced):
            return task
        arguments = json.dumps(task.calls[0][1], ensure_ascii=False)
        return Task(thinks=False, json=arguments, has_grammar=True)

    def script(self, task: Task, job: SequenceState) -> Script:
        """Its grammars span the reasoning too, so under one the whole turn starts again."""
        if task.has_grammar:
            return Script(task, len(job.prompt), 0, restarts=True)
        return super().script(task, job)

    def whole_calls(self, text: str) -> tuple[str, Calls]:
        if not self._forced:
            return super().whole_calls(text)
        try:
            json.loads(text)
        except ValueError:
            return text, []
        return "", [(self._forced, text)]

    def streamed_calls(self, index: int, text: str) -> tuple[str, list[CallDelta]]:
        if not self._forced:
            return super().streamed_calls(index, text)
        name = None if index in self.have_called else self._forced
        return "", [CallDelta(0, name, text)] if text else []

    def call_id(self) -> str:
        return f"chatcmpl-tool-{secrets.token_hex(16)}"

    def message(self, reasoning: str, text: str, calls: Calls) -> Json:
        message = super().message(reasoning, text, calls)
        return {"tool_calls": []} | message | {"reasoning_content": reasoning}

    def parsed_chunks(
        self, index: int, step: Step, reasoning: str, text: str, calls: list[Json]
    ) -> list[Json]:
        """Every token has a chunk, with both texts even if they are empty."""
        delta: Json = {} if self._forced else {"content": text, "reasoning_content": reasoning}
        return self.reply.chat_chunks(
            index, step, delta | {"tool_calls": calls} if calls else delta
        )

    @property
    def _forced(self) -> str | None:
        return chats.chosen_tool(self.call.body)
