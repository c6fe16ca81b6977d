"""Compares the token ids that the proxy makes of chats with those that an engine makes."""

import json
import os
import subprocess
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path

from controlplane.capabilities import Engine
from controlplane.tokens.chat_template import ChatTemplate, in_folder, read_special_tokens
from proxy.prompts import ChatStyle, ChatTokenizer, Untokenizable, load_tokenizer
from tests.controlplane.tokens.rendering import fields_of
from tests.real.engines import BIN

ORACLE = Path(__file__).with_name("oracle.py")
NOW = datetime(2026, 5, 1, 12)  # Some templates print the date, and one the very second.


@dataclass
class Setup:
    """An engine as it was started, and the requests that it is sent."""

    name: str
    template: str
    bodies: list[dict]
    overrides: bool = False  # Whether the template comes from `--chat-template`.
    defaults: dict = field(default_factory=dict)


def make_model(weights: Path, folder: Path) -> Path:
    """The model with a tokenizer that adds a first token as Llama's does."""
    config, settings, vocabulary = (
        json.loads((weights / name).read_bytes())
        for name in ("config.json", "tokenizer_config.json", "tokenizer.json")
    )
    first = settings["bos_token"]
    single = [
        {"SpecialToken": {"id": first, "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    vocabulary["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {
            first: {"id": first, "ids": [config["bos_token_id"]], "tokens": [first]}
        },
    }
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"  # It takes the file as it is.
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(weights / name)
    return folder


def engine_ids(engine: Engine, model: Path, setups: list[Setup], scratch: Path) -> list[list]:
    """For each setup and each of its bodies: the ids, or None if the engine refuses the body."""
    cases, answers = scratch / "cases.json", scratch / "answers.json"
    cases.write_text(json.dumps([asdict(setup) for setup in setups]))
    python = BIN.parents[1] / engine / "bin/python"
    env = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command = [python, ORACLE, engine, model, cases, answers, NOW.isoformat()]
    subprocess.run(command, check=True, env=env)
    return json.loads(answers.read_bytes())


def tokenizers_for(engine: Engine, model: Path, setups: list[Setup]):
    """The proxy's tokenizer for each setup. They share one vocabulary, which is slow to load."""
    loaded, special = load_tokenizer(str(model)), read_special_tokens(partial(in_folder, model))
    for setup in setups:
        own = {} if setup.overrides else {"default": ChatTemplate(setup.template, special)}
        style = ChatStyle(engine, setup.template if setup.overrides else None, setup.defaults)
        yield ChatTokenizer(loaded._tokenizer, own, special, style)


async def proxy_ids(tokenizer: ChatTokenizer, body: dict) -> list[int] | None:
    try:
        return await tokenizer.encode_prompt(fields_of(body))
    except Untokenizable:
        return None
