"""SGLang with its `qwen3` and `qwen` parsers.

Its reasoning parser reads a message that is to be continued, but never the prompt's tokens: after
`input_ids` it takes text for reasoning. Its grammar, and its count of reasoning tokens, wait for an
end of the reasoning in the output, even if the prompt has had one.
"""

from collections.abc import Sequence

from devengine.contracts.contract import Json
from devengine.contracts.sglang.scheduler import OLD
from devengine.contracts.turns import Calls, TurnJson
from devengine.core.sequence import SequenceState, Step
from devengine.turns import parsers
from devengine.turns.parsers import CallDelta, ReasoningParser
from devengine.turns.script import END_THINK, Script, begun_turn
from devengine.turns.task import Task


class SgLangTurnJson(TurnJson):
    def script(self, task: Task, job: SequenceState) -> Script:
        return Script(task, len(job.prompt), len(begun_turn(job.prompt)), restarts=not self.thinks)

    def reasoning_parser(self, job: SequenceState) -> ReasoningParser:
        if not (
            self.settings.reasoning_parser and self.call.fields.get("separate_reasoning", True)
        ):
            return ReasoningParser(inside=False)
        begun = self._continued_message()
        inside = (self.thinks or parsers.THINK in begun) and parsers.END_THINK not in begun
        return ReasoningParser(inside=inside, waits=True)

    def reasoning_tokens(self, output: Sequence[int]) -> int:
        if not self.thinks:
            return 0
        return output.index(END_THINK) + 1 if END_THINK in output else len(output)

    def message(self, reasoning: str, text: str, calls: Calls) -> Json:
        message = super().message(reasoning, text, calls)
        for position, call in enumerate(message.get("tool_calls", ())):
            call["index"] = position
        return message

    def call_delta(self, call: CallDelta) -> Json:
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": None, "type": "function"} | super().call_delta(call) | {"function": function}

    def parsed_chunks(
        self, index: int, step: Step, reasoning: str, text: str, calls: list[Json]
    ) -> list[Json]:
        """What has passed the tool parser has no logprobs. They follow in a chunk of their own."""
        chunks = []
        unsent = step._replace(finish_reason=None)
        if reasoning:
            chunks += self.reply.chat_chunks(index, unsent, {"reasoning_content": reasoning})
            unsent = Step(None)
        if self.parses_calls:
            deltas: list[Json] = [{"content": text}] if text else []
            for delta in deltas + [{"content": None, "tool_calls": [call]} for call in calls]:
                chunks += self.reply.chat_chunks(index, Step(None), {"role": None} | delta)
        elif text:
            chunks += self.reply.chat_chunks(index, unsent, {"content": text})
            unsent = Step(None)
        token = None if self.settings.release == OLD else unsent.token
        return chunks + self.reply.chat_chunks(index, step._replace(token=token), {})

    def ending_in_calls(self) -> Json:
        ending = super().ending_in_calls()
        return ending if self.call.body.stream else ending | {"matched_stop": None}

    def _continued_message(self) -> str:
        body = self.call.body
        match body.messages:
            case [*_, {"role": "assistant", "content": str(text)}] if body.continue_final_message:
                return "" if self.settings.release == OLD else text
        return ""
