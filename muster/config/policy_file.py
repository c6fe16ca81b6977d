"""The policy's YAML file: reading it strictly, writing it, and saying how two policies differ."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

import click
import msgspec
import yaml

from controlplane.registry.names import MAX_NAME_CHARACTERS
from controlplane.tenancy.policy import (
    TENANT_NAME,
    TENANT_NAME_RULE,
    ModelPolicy,
    Policy,
    TenantPolicy,
    TierName,
)
from muster.config.document import NULL_TAG, ConfigError, compose, syntax_error
from muster.logs import escape

_MERGE_TAG = "tag:yaml.org,2002:merge"
_WHOLE_NUMBER = re.compile(r"\+?([0-9][0-9_]*)(\.0)?")

Children = dict[str, tuple[yaml.Node, yaml.Node]]  # The key's node and the value's.


def _count(text: str) -> int:
    """`200.000` may be two hundred or two hundred thousand, so it is refused."""
    if not (found := _WHOLE_NUMBER.fullmatch(text)) or not 1 <= int(found[1]) <= 10**15:
        raise ValueError("expected a whole number of at least 1, in digits alone, such as 200000")
    return int(found[1])


def _amount(text: str) -> float:
    try:
        if 1e-6 <= (value := float(text)) <= 1e6:
            return value
    except ValueError:
        pass
    raise ValueError("expected a number above 0 and up to 1000000, without a unit, such as 0.5")


def _switch(text: str) -> bool:
    try:
        return bool(click.BOOL.convert(text or "?", None, None))
    except click.BadParameter:
        raise ValueError("expected true or false") from None


def _tier(text: str) -> str:
    if text.lower() not in get_args(TierName):
        raise ValueError(f"expected one of {', '.join(get_args(TierName))}")
    return text.lower()


def _model_name(text: str) -> str:
    if not (0 < len(text) <= MAX_NAME_CHARACTERS and text.isprintable()):
        raise ValueError(f"expected a name of 1 to {MAX_NAME_CHARACTERS} printable characters")
    if ", " in text:
        raise ValueError("expected one name; write several as [first, second]")
    return text


def _tenant_name(text: str) -> str:
    if not re.match(TENANT_NAME, text):
        raise ValueError(TENANT_NAME_RULE)
    return text


_LISTS = ("models", "aliases")
_TENANT_KEYS: Mapping[str, Callable[[str], Any]] = {
    "weight": _amount,
    "tokens_per_minute": _count,
    "max_concurrent": _count,
    "models": _model_name,
    "default_tier": _tier,
    "allow_priority": _switch,
    "own_cache": _switch,
}
_MODEL_KEYS: Mapping[str, Callable[[str], Any]] = {
    "aliases": _model_name,
    "ttft_target": _amount,
    "itl_target": _amount,
}


class PolicyFile:
    """Raises `ConfigError`, with the line and the key, for anything that it does not understand."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._alias_nodes: dict[str, tuple[str, yaml.Node]] = {}  # With the model's name.
        self._checked: set[yaml.Node] = set()
        sections = self._known(compose(path), "", ("tenants", "models"))
        tenants = self._entries(sections, "tenants", _tenant_name)
        models = self._entries(sections, "models", _model_name)
        self.policy = Policy(
            tenants={
                name: TenantPolicy(**self._settings(node, f"tenants.{name}", _TENANT_KEYS))
                for name, node in tenants.items()
            },
            models={name: self._model(name, node, models) for name, node in models.items()},
        )

    def alias_error(self, alias: str, problem: str) -> ConfigError:
        model, node = self._alias_nodes[alias]
        return self._error(node, f"models.{model}.aliases", f"`{alias}` {problem}")

    def _model(self, name: str, node: yaml.Node, models: Collection[str]) -> ModelPolicy:
        model = ModelPolicy(**self._settings(node, f"models.{name}", _MODEL_KEYS))
        for alias in model.aliases:
            _, listed = self._known(node, "", _MODEL_KEYS)["aliases"]
            item = next(each for each in _items(listed) if each.value.strip() == alias)
            earlier, self._alias_nodes[alias] = self._alias_nodes.get(alias), (name, item)
            if earlier:
                where = f"on line {earlier[1].start_mark.line + 1}"
                raise self.alias_error(alias, f"is already an alias of {earlier[0]}, {where}")
            if alias in models:
                raise self.alias_error(alias, "is also the name of a model in this file")
        return model

    def _entries(
        self, sections: Children, section: str, check: Callable[[str], str]
    ) -> dict[str, yaml.Node]:
        children = self._children(sections[section][1], section) if section in sections else {}
        return {self._value(key, section, check): node for key, node in children.values()}

    def _settings(
        self, node: yaml.Node, path: str, readers: Mapping[str, Callable[[str], Any]]
    ) -> dict[str, Any]:
        settings = {}
        for name, (key, value) in self._known(node, path, readers).items():
            where, read = f"{path}.{name}", readers[name]
            if value.tag == NULL_TAG:
                if not value.value:  # A limit whose number was forgotten must not mean no limit.
                    raise self._error(key, where, "it has no value")
            elif name in _LISTS:
                items = (self._value(item, where, read) for item in _items(value))
                settings[name] = tuple(dict.fromkeys(items))
            else:
                settings[name] = self._value(value, where, read)
        return settings

    def _value(self, node: yaml.Node, path: str, read: Callable[[str], Any]) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, path, "expected a single value")
        try:
            return read(node.value.strip())
        except ValueError as problem:
            raise self._error(node, path, f"{problem}, and found {node.value[:80]!r}") from None

    def _known(self, node: yaml.Node, path: str, names: Collection[str]) -> Children:
        children = self._children(node, path, lambda name: name.lower().replace("-", "_"))
        for name, (key, _) in children.items():
            if name not in names:
                close = get_close_matches(name, names, 1) or [n for n in names if name in n][:1]
                hint = f"did you mean `{close[0]}`?" if close else f"expected {', '.join(names)}"
                raise self._error(key, _joined(path, key.value), f"unknown key; {hint}")
        return children

    def _children(self, node: yaml.Node, path: str, spell: Callable[[str], str] = str) -> Children:
        if node.tag == NULL_TAG:
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, path, "expected `key: value` lines")
        if node not in self._checked:  # Once merged, its own keys may repeat those of an anchor.
            self._refuse_repeats(node, path, spell)
            try:
                yaml.SafeLoader("").flatten_mapping(node)
            except yaml.MarkedYAMLError as error:
                raise syntax_error(self._path, error) from None
            self._checked.add(node)
        return {spell(self._value(key, path, str)): (key, value) for key, value in node.value}

    def _refuse_repeats(self, node: yaml.Node, path: str, spell: Callable[[str], str]) -> None:
        seen: dict[str, yaml.Node] = {}
        for key, _ in node.value:
            first = seen.setdefault(spell(self._value(key, path, str)), key)
            if first is not key and key.tag != _MERGE_TAG:
                problem = f"it is given twice, first on line {first.start_mark.line + 1}"
                raise self._error(key, _joined(path, key.value), problem)

    def _error(self, node: yaml.Node, key: str, problem: str) -> ConfigError:
        line = node.start_mark.line + 1
        return ConfigError(escape(f"{self._path}, line {line}: {key}: {problem}"))


def _items(node: yaml.Node) -> list[yaml.Node]:
    """A lone value is a list of one."""
    return list(node.value) if isinstance(node, yaml.SequenceNode) else [node]


def _joined(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def _plain(value: object) -> Any:
    """As YAML writes it, and with whole numbers as people write them."""
    match value:
        case dict():
            return {key: _plain(each) for key, each in value.items()}
        case float() if value.is_integer():
            return int(value)
        case tuple():
            return list(value)
    return value


def as_yaml(policy: Policy) -> str:
    plain = {"tenants": {}, "models": {}} | _plain(msgspec.to_builtins(policy))
    return yaml.safe_dump(plain, sort_keys=False, allow_unicode=True, default_flow_style=None)


def differences(old: Policy, new: Policy) -> Iterator[str]:
    """A line for each tenant or model that comes or goes, and for each setting that changes."""
    yield from _differences("tenants", old.tenants, new.tenants)
    yield from _differences("models", old.models, new.models)


def _differences(
    section: str, old: Mapping[str, msgspec.Struct], new: Mapping[str, msgspec.Struct]
) -> Iterator[str]:
    for name in {**old, **new}:
        if name not in new:
            yield f"- {section}.{name}"
        elif name not in old:
            yield f"+ {section}.{name}: {_inline(msgspec.to_builtins(new[name]))}"
        else:
            for key in new[name].__struct_fields__:
                if (before := getattr(old[name], key)) != (after := getattr(new[name], key)):
                    yield f"~ {section}.{name}.{key}: {_inline(before)} -> {_inline(after)}"


def _inline(value: object) -> str:
    options: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": 10**9}
    return str(yaml.safe_dump([_plain(value)], default_flow_style=True, **options).strip()[1:-1])
