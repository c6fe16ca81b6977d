"""A YAML file, read key by key, that knows which keys nobody asked for.

Values are taken as text and converted by the type of the flag that they stand for. So `"8000"`
is a port like `8000`, and a key such as `0123` is not turned into a number.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import yaml

MAX_BYTES = 2**22  # Room for 100,000 workers. A larger file was named by mistake.

# A file without a byte-order mark is read in the first of these that fits. Windows-1252 leaves five
# bytes undefined, which comments in other encodings may hold. Latin-1 defines all 256 and has the
# same accented letters, so such a file opens and no encoding is ever guessed.
_ENCODINGS = ("utf-8", "windows-1252", "iso-8859-1")
NULL_TAG = "tag:yaml.org,2002:null"
# Pasted spaces, and the control characters that YAML refuses even in a comment.
_STRAY_CHARACTERS = str.maketrans(
    {"\u00a0": " ", "\u200b": None, "\ufeff": None, "\x1a": None}
    | dict.fromkeys(map(chr, range(0x80, 0xA0)), "\N{REPLACEMENT CHARACTER}")
)

Convert = Callable[[str], Any]  # Raises `ValueError`, or `click.BadParameter` as click's types do.


class ConfigError(click.ClickException):
    """The message names the file, and the key if there is one."""


class Document:
    """Keys are dotted paths, in lower case."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._asked: set[str] = set()
        self._root = compose(path)

    def has(self, key: str) -> bool:
        return self._find(key) is not None

    def take(self, key: str, convert: Convert) -> Any:
        """None if the key is absent or null."""
        self._asked.add(key)
        node = self._find(key)
        return node and self._convert(key, node, convert)

    def take_list(self, key: str, convert: Convert) -> list[Any]:
        """A lone value is a list of one."""
        self._asked.add(key)
        node = self._find(key)
        nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return [
            self._convert(key, item, convert) for item in nodes if item and item.tag != NULL_TAG
        ]

    def untaken(self) -> list[str]:
        """A section of which nothing was asked is named once, as a whole."""
        return list(self._untaken(self._root, ""))

    def error(self, key: str, problem: str, node: yaml.Node | None = None) -> ConfigError:
        node = node or self._find(key)
        line = f", line {node.start_mark.line + 1}" if node else ""
        return ConfigError(f"{self.path}{line}: {key}: {problem}")

    def _find(self, key: str) -> yaml.Node | None:
        parent, _, name = key.rpartition(".")
        section = self._find(parent) if parent else self._root
        if section is None:
            return None
        if not isinstance(section, yaml.MappingNode):
            raise self.error(parent, f"expected a section, with keys such as `{name}`", section)
        node = self._children(section).get(name)
        return None if node is None or node.tag == NULL_TAG else node

    def _convert(self, key: str, node: yaml.Node, convert: Convert) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            raise self.error(key, "expected a single value", node)
        try:
            value = convert("inf" if node.value.lower() == ".inf" else node.value)
        except (ValueError, click.BadParameter) as problem:
            raise self.error(key, str(problem), node) from None
        if isinstance(value, float) and math.isnan(value):
            raise self.error(key, "expected a number", node)
        return value

    def _untaken(self, section: yaml.MappingNode, prefix: str) -> Iterator[str]:
        for name, node in self._children(section).items():
            key = prefix + name
            if not any(asked.startswith(f"{key}.") for asked in self._asked):
                yield from [key] if key not in self._asked else []
            elif isinstance(node, yaml.MappingNode):
                yield from self._untaken(node, f"{key}.")

    def _children(self, section: yaml.MappingNode) -> dict[str, yaml.Node]:
        """Of two equal keys the last counts, as it does for TensorRT-LLM."""
        try:
            yaml.SafeLoader("").flatten_mapping(section)  # Resolves `<<: *anchor`.
        except yaml.MarkedYAMLError as error:
            raise syntax_error(self.path, error) from None
        named = ((key.value, node) for key, node in section.value if isinstance(key.value, str))
        return {name.strip().lower().replace("-", "_"): node for name, node in named}


def compose(path: Path) -> yaml.MappingNode:
    try:
        parts = yaml.compose_all(_read(path).translate(_STRAY_CHARACTERS), yaml.SafeLoader)
        documents = [part for part in parts if part.tag != NULL_TAG]
    except yaml.MarkedYAMLError as error:
        raise syntax_error(path, error) from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"{path}: this is not a YAML file") from None
    match documents:
        case [yaml.MappingNode() as root]:
            return root
        case []:
            raise ConfigError(f"{path}: the file is empty")
    raise ConfigError(f"{path}: expected one YAML document of `key: value` lines")


def _read(path: Path) -> str:
    # Imported here, since it takes a tenth of a second and most proxies are given no file.
    from bs4.dammit import UnicodeDammit

    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: the file is larger than {MAX_BYTES} bytes")
    if not data:
        raise ConfigError(f"{path}: the file is empty")
    return UnicodeDammit(data, user_encodings=_ENCODINGS).unicode_markup or ""


def syntax_error(path: Path, error: yaml.MarkedYAMLError) -> ConfigError:
    """PyYAML's own message quotes the line, which may hold a password."""
    line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
    hint = "; indent with spaces" if "'\\t'" in str(error.problem) else ""
    return ConfigError(f"{path}{line}: this is not valid YAML: {error.problem}{hint}")
