"""The shapes of the engines' JSON, for use with `==`, which also compares the sets of keys."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.contract.engines import MODEL


@dataclass(frozen=True, eq=False)
class Shape:
    """Equal to every value that it admits."""

    name: str
    admits: Callable[[object], bool]

    def __eq__(self, value):
        return self.admits(value)

    def __repr__(self):
        return f"<{self.name}>"


def list_of(item) -> Shape:
    """It has at least one item."""
    return Shape(f"list of {item}", lambda v: bool(v) and v == [item] * len(v))


def one_of(*shapes) -> Shape:
    return Shape(f"one of {shapes}", lambda value: value in shapes)


def including(fields: dict) -> Shape:
    """Only for settings and statistics, of which the devengine has the part that Muster reads."""
    return Shape(f"including {fields}", lambda value: only(value, fields) == fields)


def only(value: dict, keys) -> dict:
    return {key: value[key] for key in keys if key in value}


def nulls(names: str) -> dict:
    return dict.fromkeys(names.split())


INT = Shape("int", lambda value: type(value) is int)
FLOAT = Shape("float", lambda value: type(value) is float)
STR = Shape("str", lambda value: type(value) is str)
IDS = list_of(INT)
FINGERPRINT = {"system_fingerprint": STR}
WEIGHTS = {
    "weight_version": "default",
    "weight_versions": [{"version": "default", "start": 0, "end": INT}],
}


def envelope(kind: str, choices) -> dict:
    return {"id": STR, "object": kind, "created": INT, "model": MODEL, "choices": choices}


def counts(prompt, completion) -> dict:
    total = prompt + completion if isinstance(completion, int) else INT
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}


def error(engine, status: int) -> dict:
    """Muster reads the message, and passes the rest on."""
    fields = {"message": STR, "type": STR, "code": status}
    return engine.pick(
        vllm={"error": fields | {"param": one_of(None, STR)}},
        sglang=fields | {"object": "error", "param": None},
    )
