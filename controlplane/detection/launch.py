"""What an engine was started with, where its routes do not tell: its command line and its files."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

T = TypeVar("T")

MAX_FILE_BYTES = 1 << 20  # The longest public chat templates have some 20 kB.

_UNKNOWN = "\0"  # No argument can hold this character.


class CommandLine:
    """The options of the command that the agent runs, read as vLLM's parser reads them.

    The command may be a script that adds options, so the absence of one may prove nothing.
    """

    def __init__(self, command: Sequence[str] = ()) -> None:
        words = _unwrapped(command)
        given: dict[str, Any] = {}
        for word, following in zip(words, [*words[1:], ""], strict=False):
            if word.startswith("--"):
                name, equals, value = word.removeprefix("--").partition("=")
                name, dot, key = name.partition(".")
                name, value = name.replace("_", "-"), value if equals else following
                if not dot:
                    given[name] = value
                elif isinstance(fields := given.setdefault(name, {}), dict):
                    fields[key] = _json_or_text(value)
        # It inherits the agent's variables, and may set more as `env NAME=VALUE` does.
        assigned = re.findall(r"^([A-Z_]+)=(\w+)$", "\n".join(words), re.MULTILINE)
        self.environment: dict[str, str] = {**os.environ, **dict(assigned)} if words else {}
        in_file = _config_file(given.get("config"))
        self._options = in_file | given
        is_read = _UNKNOWN not in words and bool(in_file or "config" not in given)
        self.is_whole = is_read and "serve" in words  # Then an absent option has its default.

    def option(self, name: str, shape: type[T]) -> T | None:
        """None if it is not given, or not in this shape. An object may be written in JSON."""
        if (value := self._options.get(name)) == _UNKNOWN:
            return None
        if isinstance(value, str) and shape is not str:
            value = _json_or_text(value)
        try:
            return msgspec.convert(value, shape)
        except msgspec.ValidationError:
            return None


def chat_template(given: str | None) -> str | None:
    """The text of a template that is given as a file or as itself. None for anything else."""
    if not given:
        return None
    return read_file(given) or (given if "{{" in given or "{%" in given else None)


def read_file(name: str) -> str | None:
    """None if it cannot be read from here, as when the engine has a container of its own."""
    with suppress(OSError, ValueError):
        path = Path(name)
        if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES:
            return path.read_text(encoding="utf-8")
    return None


def _unwrapped(command: Sequence[str]) -> list[str]:
    """The words of the command, or of its script if it is `sh -c SCRIPT`."""
    match command:
        case [shell, "-c" | "-lc" | "-ec", script] if shell.endswith("sh"):
            with suppress(ValueError):
                return [part for word in shlex.split(script) for part in _unexpanded(word)]
    return list(command)


def _unexpanded(word: str) -> list[str]:
    """Only the shell knows what a word with a variable or a command in it comes to."""
    if "$" not in word and "`" not in word:
        return [word]
    return [word.partition("=")[0], _UNKNOWN] if word.startswith("--") else [_UNKNOWN]


def _config_file(name: object) -> dict[str, Any]:
    with suppress(yaml.YAMLError):
        if isinstance(options := yaml.safe_load(read_file(str(name or "")) or ""), dict):
            return {str(key).replace("_", "-"): value for key, value in options.items()}
    return {}


def _json_or_text(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return text
