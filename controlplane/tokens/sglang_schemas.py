"""What SGLang changes in the JSON Schema of a tool's parameters, before the template sees it.

It replaces the types of databases and programming languages with JSON's. And if a `$ref` points to
the root's definitions while they lie in a nested schema, it copies them to the root.
"""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import msgspec

from controlplane.tokens.chat_template import Json, Untokenizable

MAX_GROWTH = 4  # A definition is copied with all those inside it, which could multiply a schema.

_SUFFIX = r"(?:[0-9\[< \t].*)?"  # As in `int32` and `list[str]`.
_SPELLINGS = {
    "string": "str|text|(var)?char|enum|uuid|date|(date)?time|timestamp|(var)?binary|blob|byte[as]",
    "integer": f"(big|small|tiny)int|(u?int|long|short|unsigned){_SUFFIX}",
    "number": f"double|decimal|real|numeric|(num|float){_SUFFIX}",
    "boolean": "bool",
    "array": f"arr|tuple|set|list{_SUFFIX}",
    "object": f"map|dict{_SUFFIX}",
    "null": "null",
}
_TYPE = re.compile(
    "|".join(f"(?P<{name}>{name}|{others})" for name, others in _SPELLINGS.items()), re.DOTALL
)
# Nearly every schema has only JSON's types, and searching its text is far cheaper than walking it.
_OTHER_TYPE = re.compile(rf'"type":(?!"(?:{"|".join(_SPELLINGS)})")'.encode())

_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas")
_NESTED = (
    *("anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalProperties", "not", "if"),
    *("then", "else", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
)


def repair_schema(schema: object) -> None:
    """It is changed in place."""
    if not isinstance(schema, dict):
        return
    text = msgspec.json.encode(schema)
    if _OTHER_TYPE.search(text):
        for each in _walk(schema):
            match each.get("type"):
                case str(name):
                    each["type"] = _json_type(name)
                case list(names):
                    each["type"] = list(dict.fromkeys(map(_json_type, names)))
    if b'"$ref"' in text:
        _lift_definitions(schema, room=MAX_GROWTH * len(text))


def _json_type(name: str) -> str:
    known = _TYPE.fullmatch(name.partition("(")[0].strip().lower())
    return (known and known.lastgroup) or name


def _children(schema: Json, by_name: tuple[str, ...]) -> Iterator[Json]:
    found: list[object] = []
    for key in by_name:
        if isinstance(named := schema.get(key), dict):
            found += named.values()
    for key in _NESTED:
        if nested := schema.get(key):
            found += nested if isinstance(nested, list) else [nested]
    return (child for child in found if isinstance(child, dict))


def _walk(schema: Json) -> Iterator[Json]:
    pending = [schema]
    while pending:
        yield (schema := pending.pop())
        pending += reversed(list(_children(schema, _BY_NAME + _DEFINITIONS)))


def _lift_definitions(root: Json, room: int) -> None:
    buried: dict[str, Json] = {key: {} for key in _DEFINITIONS if key not in root}
    for schema in _walk(root):
        if schema is not root and ("$id" in schema or "id" in schema):
            return  # References inside it are not relative to the root.
        for key, pool in buried.items():
            for name, definition in (schema.get(key) or {}).items():
                if pool.setdefault(name, definition) != definition:
                    return  # One name has two meanings.
    used = _references(root, root | buried)
    for key, pool in buried.items():
        if needed := {name: each for name, each in pool.items() if (key, name) in used}:
            for definition in needed.values():
                if (room := room - len(msgspec.json.encode(definition))) < 0:
                    raise Untokenizable("a tool's definitions are nested in each other too often")
            root[key] = needed


def _references(root: Json, document: Json) -> set[tuple[str, ...]]:
    """The first two steps of each pointer into `document` that the root leads to."""
    used: set[tuple[str, ...]] = set()
    seen: set[int] = set()
    pending: list[Any] = [root]
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        pending += _children(schema, _BY_NAME)
        if isinstance(pointer := schema.get("$ref"), str) and pointer.startswith("#/"):
            steps = unquote(pointer[2:]).split("/")
            steps = [step.replace("~1", "/").replace("~0", "~") for step in steps]
            used.add(tuple(steps[:2]))
            pending.append(_follow(document, steps))
    return used


def _follow(value: Any, steps: list[str]) -> object:
    try:
        for step in steps:
            value = value[int(step) if isinstance(value, list) else step]
    except (LookupError, TypeError, ValueError):
        return None
    return value
