"""The turn that a worker with both parsers answers with, for tests to compare against."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from devengine.core.chat_template import Message
from devengine.simulated import TOKENIZER, expected_ids, prompt_ids
from devengine.turns.script import Script
from devengine.turns.task import read_task

_TURN = re.compile(r"(?:<think>(.*?)</think>)?(.*?)(<tool_call>.*)?", re.DOTALL)


@dataclass(frozen=True)
class Turn:
    """The reasoning and the text are as a stream gives them, with line breaks around them."""

    reasoning: str
    text: str
    calls: list[tuple[str, Any]]  # Names and arguments.
    raw: str  # What the model wrote, tags included.
    ids: list[int]  # The last one ends the sequence. Usage counts them all.
    prompt_ids: list[int]


def expected_turn(messages: Sequence[Message], *, seed: int | None = None, **fields: Any) -> Turn:
    """`fields` are the request's others, such as `tools`. No limit or stop string is applied.

    It uses none of the parsers, so that it can check them.
    """
    arguments = fields.get("chat_template_kwargs") or {}
    if effort := fields.get("reasoning_effort"):
        arguments = {"enable_thinking": effort != "none"} | arguments
    prompt = prompt_ids(messages, tools=fields.get("tools"), **arguments)
    thinks = bool(arguments.get("enable_thinking", True))
    task = read_task(fields | {"messages": messages}, thinks=thinks, calls_tools=True)
    script = Script(task, len(prompt), 0, restarts=False)
    is_scripted = task.needs_script or fields.get("tools")
    ids = expected_ids(prompt, seed=seed, script=script if is_scripted else None)
    raw = TOKENIZER.decode(ids, skip_special=True)
    sections = _TURN.fullmatch(raw)
    assert sections, "the pattern fits any text"
    reasoning, text, tagged = sections.groups("")
    calls = [json.loads(line) for line in tagged.split("\n") if line.startswith("{")]
    return Turn(reasoning, text, [(c["name"], c["arguments"]) for c in calls], raw, ids, prompt)
