"""A value that fits a JSON schema, for the arguments of a call or for structured output."""

import math
from typing import Any

from devengine.core.errors import Refused

WORD = "\ue000"  # A character of private use. It stands for a word that the model chooses.
MAX_SIZE = 4096  # Values and characters of padding, so that no schema takes long.


def value_for(schema: Any) -> Any:
    """It has the required properties, or all if none is required. Patterns are not heeded."""
    try:
        return _Builder(schema).build(schema)
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError) as error:
        raise Refused(f"The simulated model has no value for this schema: {error!r}") from error


class _Builder:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._size = 0

    def build(self, schema: Any) -> Any:
        self._spend(1)
        match schema:
            case {"$ref": str(pointer)}:
                return self.build(self._resolve(pointer))
            case {"const": value} | {"enum": [value, *_]} | {"examples": [value, *_]}:
                return value
            case {"anyOf": options} | {"oneOf": options}:
                # Null comes first, since that is how a recursive schema ends.
                return None if {"type": "null"} in options else self.build(options[0])
            case {"allOf": [only]}:
                return self.build(only)
            case {"type": [kind, *_]}:
                return self.build(schema | {"type": kind})
        return self._of_its_type(schema)

    def _of_its_type(self, schema: Any) -> Any:
        match schema:
            case {"type": "object"} | {"properties": _}:
                properties = schema.get("properties") or {}
                names = schema.get("required") or properties
                return {name: self.build(properties.get(name)) for name in names}
            case {"type": "array"}:
                return self._array(schema)
            case {"type": "integer" | "number"}:
                return _number(schema)
            case {"type": "boolean"}:
                return True
            case {"type": "null"}:
                return None
            case {"minLength": _} | {"maxLength": _}:
                length = schema.get("minLength") or min(1, schema.get("maxLength", 1))
                return "a" * self._spend(length)
        return f"a{WORD}"

    def _array(self, schema: dict[str, Any]) -> list[Any]:
        if first := schema.get("prefixItems"):
            return [self.build(each) for each in first]
        items = schema.get("items") or {}
        usual = 0 if "$ref" in items else min(1, schema.get("maxItems", 1))  # It might recurse.
        return [self.build(items) for _ in range(schema.get("minItems") or usual)]

    def _resolve(self, pointer: str) -> Any:
        schema = self._root
        for name in pointer.split("/")[1:]:
            schema = schema[name]
        return schema

    def _spend(self, size: int) -> int:
        self._size += size
        if self._size > MAX_SIZE:
            raise OverflowError("the value is too large")
        return size


def _number(schema: dict[str, Any]) -> float:
    low: float = max(schema.get("minimum", -math.inf), schema.get("exclusiveMinimum", -math.inf))
    high: float = min(schema.get("maximum", math.inf), schema.get("exclusiveMaximum", math.inf))
    whole = 2 if low < 2 < high else math.floor(low) + 1 if low >= 2 else math.ceil(high) - 1
    if low < whole < high:
        return whole
    if schema["type"] == "number":
        return (low + high) / 2
    return math.ceil(low) if "minimum" in schema else math.floor(high)
