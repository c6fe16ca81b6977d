"""vLLM with its `qwen3` and `hermes` parsers.

In a stream the reasoning parser looks at the prompt's tokens, and so knows whether a begun turn has
ended its reasoning. It does not for a whole reply, nor when it counts tokens. The tool parser never
looks, so the rest of a begun call arrives as text.
"""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from devengine.contracts import chats
from devengine.contracts.contract import Json
from devengine.contracts.turns import Calls, TurnJson
from devengine.core.sequence import SequenceState, Step
from devengine.simulated import TOKENIZER
from devengine.turns.parsers import CallDelta, ReasoningParser, whole_calls
from devengine.turns.script import CALL, END_CALL, END_THINK, THINK, begun_turn
from devengine.turns.task import Task


class VllmTurnJson(TurnJson):
    reasoning_field = "reasoning"
    drops_stray_tags = False

    def task(self) -> Task:
        task = super().task()
        is_single = self.call.fields.get("parallel_tool_calls") is False
        return replace(task, calls=task.calls[:1]) if is_single else task

    def reasoning_parser(self, job: SequenceState) -> ReasoningParser:
        has_ended = self.call.body.stream and {END_THINK, CALL} & set(begun_turn(job.prompt))
        return ReasoningParser(inside=self.thinks and not has_ended)

    def reasoning_tokens(self, output: Sequence[int]) -> int | None:
        if not self.thinks:
            return 0 if self.settings.reasoning_parser else None
        reasoning = takewhile(lambda token: token not in (END_THINK, CALL), output)
        return sum(token not in (THINK, END_CALL, TOKENIZER.end_id) for token in reasoning)

    def whole_calls(self, text: str) -> tuple[str, Calls]:
        """If one call was cut short, they all stay text."""
        before, calls = whole_calls(text)
        return (before, [call for call in calls if call]) if all(calls) else (text, [])

    def call_id(self) -> str:
        return f"chatcmpl-tool-{secrets.token_hex(8)}"

    def message(self, reasoning: str, text: str, calls: Calls) -> Json:
        message = super().message("" if self._hides_reasoning else reasoning, text, calls)
        return message if text or calls else message | {"content": None}

    def call_delta(self, call: CallDelta) -> Json:
        delta = super().call_delta(call)
        return delta if call.name is None else delta | {"function": {"name": call.name}}

    def parsed_chunks(
        self, index: int, step: Step, reasoning: str, text: str, calls: list[Json]
    ) -> list[Json]:
        hides = self._hides_reasoning
        if hides and not (text or calls or step.finish_reason):
            return []
        chunks = super().parsed_chunks(index, step, "" if hides else reasoning, text, calls)
        for chunk in chunks:
            [choice] = chunk["choices"]
            if calls:
                choice["delta"].setdefault("content", None)
            if hides:  # Either would give the reasoning away.
                choice |= {"logprobs": None, "token_ids": None}
        return chunks

    def ending_in_calls(self) -> Json:
        return {} if chats.chosen_tool(self.call.body) else super().ending_in_calls()

    @property
    def _hides_reasoning(self) -> bool:
        return self.call.fields.get("include_reasoning") is False
