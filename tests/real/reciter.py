"""A small model that recites an agent's turns, for real engines to cut up with their own parsers.

Its template, `reciter.jinja`, decides which turn a chat gets:

- `AFTER_RESULT`, if the chat ends in a tool's result;
- `SHELL`, if it has Codex's shell tool;
- `STRUCTURED`, if the user's last message has the word "JSON";
- `CALLS` otherwise.

It goes on from any prefix of a turn, at any usual temperature, and leaves the reasoning out if
`enable_thinking` is false. It is trained on first use, in about a minute, and then kept.
"""

import fcntl
import hashlib
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.harness import Worker
from tests.real.engines import BIN, start_sglang, start_vllm

CONTEXT = 16384
TEMPLATE = Path(__file__).with_suffix(".jinja")
TRAINING = Path(__file__).with_name("reciter_training.py")


@dataclass(frozen=True)
class Turn:
    """The parsers differ in the line breaks that they leave around the reasoning and the text."""

    cue: str  # The token with which the template ends the message before this turn.
    reasoning: str
    text: str
    calls: tuple[tuple[str, dict], ...] = ()

    def raw(self, thinking=True) -> str:
        """What the model writes, tags included."""
        calls = (json.dumps({"name": name, "arguments": given}) for name, given in self.calls)
        answer = self.text + "".join(f"\n<tool_call>\n{call}\n</tool_call>" for call in calls)
        gap = "" if answer.startswith("{") else "\n\n"  # A grammar allows nothing before its JSON.
        return f"<think>\n{self.reasoning}\n</think>{gap}{answer}" if thinking else answer


CALLS = Turn(
    "<|calls|>",
    "The user wants the weather and the time. I have a tool for each.",
    "Let me look: 3 < 4, and ☀ is likely.",
    (("get_weather", {"city": "Paris", "days": 2}), ("get_time", {"zone": "CET"})),
)
AFTER_RESULT = Turn("</tool_response>", "Both results are in.", "It is 21 °C at noon. All done.")
STRUCTURED = Turn("<|json|>", "Only an object will do.", '{"city": "Zürich", "degrees": 21}')
SHELL = Turn(
    "<|shell|>",
    "One command should be enough.",
    "Running it now.",
    (("exec_command", {"cmd": "echo hello > hello.txt"}),),
)


def _object(**types: str) -> dict:
    properties = {name: {"type": kind} for name, kind in types.items()}
    closed = {"required": [*types], "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


SCHEMA = _object(city="string", degrees="integer")  # `STRUCTURED` fits it.
TOOLS = [
    {"type": "function", "function": {"name": name, "description": about, "parameters": schema}}
    for name, about, schema in (
        ("get_weather", "The forecast for a city.", _object(city="string", days="integer")),
        ("get_time", "The time in a zone.", _object(zone="string")),
    )
]


def weights() -> Path:
    """The model's folder. Its name changes with whatever the model is made from."""
    turns = (CALLS, AFTER_RESULT, STRUCTURED, SHELL)
    lessons = [(turn.cue, on, turn.raw(on)) for turn in turns for on in (True, False)]
    task = json.dumps({"lessons": lessons, "template": TEMPLATE.read_text(), "context": CONTEXT})
    digest = hashlib.sha256(task.encode() + TRAINING.read_bytes()).hexdigest()
    folder = BIN.parents[1].resolve() / "reciter" / digest[:12]
    folder.parent.mkdir(exist_ok=True)
    with (folder.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            unfinished = folder.with_suffix(".part")
            command = [BIN / "python", "-P", TRAINING, unfinished]
            subprocess.run(command, input=task, text=True, check=True)
            unfinished.rename(folder)
    return folder


def start(engine: str, role: str, logs: Path, *flags, env=None) -> Worker:
    """Real vLLM or SGLang, with its own parsers and grammars. `flags` override the usual ones."""
    env = {"TORCHDYNAMO_DISABLE": "1"} | (env or {})  # Or logprobs and grammars compile at length.
    if engine == "vllm":
        return start_vllm(
            *(role, weights(), logs, "--max-model-len", CONTEXT, "--reasoning-parser", "qwen3"),
            *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", *flags),
            env=env,
        )
    return start_sglang(
        *(role, weights(), logs, "--context-length", CONTEXT, "--max-total-tokens", 4 * CONTEXT),
        *("--reasoning-parser", "qwen3", "--tool-call-parser", "qwen"),
        *("--grammar-backend", "llguidance", *flags),
        env=env,
    )
