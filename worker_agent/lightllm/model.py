"""What the bridge knows of its worker's model: a master's share of the work needs its files."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
from jinja2 import TemplateError

from controlplane.tokens.chat_template import ChatTemplate, in_folder, read_templates
from worker_agent.lightllm.greeting import StartArguments

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    name: str
    max_len: int
    vocabulary_size: int | None
    templates: Mapping[str, ChatTemplate]


class _Config(msgspec.Struct):
    vocab_size: int | None = None


def read_model(name: str, max_len: int, arguments: StartArguments, elsewhere: Path) -> Model:
    """`elsewhere` has the files if `model_dir` is a path that only the worker's container has.

    Without its files a model still serves completions.
    """
    folder = Path(arguments.model_dir) if Path(arguments.model_dir).is_dir() else elsewhere
    vocabulary_size, templates = None, {}
    try:
        templates = read_templates(partial(_find, folder, arguments))
        if config := in_folder(folder, "config.json"):
            vocabulary_size = msgspec.json.decode(config.read_bytes(), type=_Config).vocab_size
    except (OSError, ValueError, LookupError, TemplateError) as error:
        log.warning("Cannot read the model's files in %s: %r", folder, error)
    if not templates:
        log.warning("No chat template in %s, so chats will be refused: see --tokenizer", folder)
    return Model(name, max_len, vocabulary_size, templates)


def _find(folder: Path, arguments: StartArguments, file: str) -> Path | None:
    if file == "chat_template.jinja" and arguments.chat_template:
        return Path(arguments.chat_template)
    return in_folder(folder, file)
