"""The tokens of a turn, in the manner of Qwen3.

A turn has up to three sections: reasoning, text and calls. Each is a fixed row of tokens, in which
some places are left for words that the model chooses by its usual hash. The tags that have been
written say which section is open, and the count of tokens since then says what comes next. So a
script needs no state, and goes on from any part of a turn that it finds in the prompt.
"""

import json
from array import array
from collections.abc import Sequence

from devengine.simulated import TOKENIZER
from devengine.turns.task import Task
from devengine.turns.values import WORD

# Each is one token. The line breaks set a call's tags apart from those that the template writes.
[THINK], [END_THINK] = TOKENIZER.encode("<think>"), TOKENIZER.encode("</think>")
[CALL], [END_CALL] = TOKENIZER.encode("<tool_call>\n"), TOKENIZER.encode("\n</tool_call>")
_OPENING = TOKENIZER.encode("<|im_start|>assistant\n")

# Parsers hold a "<" back, and a character outside ASCII takes several tokens.
_REASONING = f"<think>\nHm{WORD * 3} é{WORD * 2}.\n</think>"
_TEXT = f"So{WORD * 2} <{WORD} ☀{WORD * 2}."


def begun_turn(prompt: "array[int]") -> "array[int]":
    """The tokens after the prompt's last opening of a turn, if that is the assistant's."""
    if _OPENING[0] not in prompt:
        return array("I")
    turn = prompt[len(prompt) - prompt[::-1].index(_OPENING[0]) - 1 :]
    is_open = turn[: len(_OPENING)] == _OPENING and TOKENIZER.end_id not in turn
    return turn[len(_OPENING) :] if is_open else array("I")


class Script:
    def __init__(self, task: Task, prompt_length: int, begun: int, *, restarts: bool) -> None:
        """The prompt's last `begun` tokens are part of the turn.

        A grammar that has not seen them `restarts` the answer, whatever they hold of it.
        """
        self.start = prompt_length - begun
        self._answer_start = begun if restarts and task.has_grammar else 0
        self._thinks = task.thinks
        self._reasoning = _row(_REASONING)
        self._calls = _row("\n".join(_call(*call) for call in task.calls))
        is_prose = task.json is None and not task.has_grammar
        prose = _TEXT + "\n" if task.calls else _TEXT
        self._text = _row(prose if is_prose else task.json or "")
        self._text_after_reasoning = _row("\n\n") + self._text if is_prose else self._text

    def choose(self, written: Sequence[int]) -> int | None:
        has_thought = END_THINK in written
        if self._thinks and not has_thought and (not written or written[0] == THINK):
            return _at(self._reasoning, len(written), END_THINK)
        start = written.index(END_THINK) + 1 if has_thought else 0
        answer = written[max(start, self._answer_start) :]
        if CALL in answer:
            return _at(self._calls, len(answer) - answer.index(CALL), TOKENIZER.end_id)
        text = self._text_after_reasoning if has_thought else self._text
        return _at(text, len(answer), CALL if self._calls else TOKENIZER.end_id)


def _call(name: str, arguments: object) -> str:
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def _row(text: str) -> list[int | None]:
    """None is the place of a word."""
    row = [token for part in text.split(WORD) for token in (None, *TOKENIZER.encode(part))]
    return row[1:]


def _at(row: list[int | None], position: int, after: int) -> int | None:
    return row[position] if position < len(row) else after
