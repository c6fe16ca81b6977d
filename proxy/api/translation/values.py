"""Reads the values of a request that is to be translated, and refuses them by their full names.

A conversation is decoded in one pass, and only as far as its types name fields. Schemas and the
inputs of calls stay `Raw`, which is JSON as the client wrote it.
"""

import re
from collections.abc import Callable, Iterable, Set
from typing import Any, Generic, NoReturn, TypeVar

import msgspec
from msgspec import Raw

from proxy.protocol.errors import BadField, bad_field
from proxy.protocol.fields import NULL, Fields, given, raw, read

T = TypeVar("T")
Target = TypeVar("Target")

MAX_SHOWN = 64  # Characters of a client's word that an error repeats.

_EMPTY = (NULL, raw([]), raw({}), raw(""))
_OFF_BY_DEFAULT = frozenset({"background", "logprobs", "top_logprobs", "prewarm"})
_PLACE = re.compile(r" - at `\$(.*)`$")


class Shape(Generic[T]):
    """What a field of a request must look like. Only what the type names is decoded."""

    def __init__(self, kind: object) -> None:
        self._decode: Callable[[Raw], T] = msgspec.json.Decoder(kind).decode

    def read(self, value: Raw, name: str) -> T:
        try:
            return self._decode(value)
        except ValueError as error:
            complaint = str(error)
            if place := _PLACE.search(complaint):
                name, complaint = name + place[1], complaint[: place.start()]
            raise bad_field(name, f"is not valid: {complaint[: 4 * MAX_SHOWN]}") from None


def for_each(
    items: Iterable[T], name: str, take: Callable[[Target, T], None], into: Target, first: int = 0
) -> None:
    """Take the list `name` from its item `first` on. A refusal of a field gets the item's place."""
    taken = first
    try:
        for item in items:
            take(into, item)
            taken += 1
    except BadField as refusal:
        raise refusal.within(f"{name}[{taken}]") from None


def check_known(fields: Fields, known: Set[str], within: str = "") -> None:
    """Any other field might change the answer, and `false` or 0 is not the default of all."""
    if fields.keys() <= known:
        return
    for name, value in fields.items():
        is_unset = value in _EMPTY or (name in _OFF_BY_DEFAULT and not given(fields, name))
        if name not in known and not is_unset:
            raise bad_field(within + name[:MAX_SHOWN], "is not supported")


def options(fields: Fields, name: str, known: Set[str]) -> Fields:
    """An object of settings, all of them known. Each has its full name, as in `text.format`."""
    settings = read(fields, name, Fields) or {}
    check_known(settings, known, f"{name}.")
    return {f"{name}.{key}": value for key, value in settings.items() if value != NULL}


def unsupported(name: str, value: Any, advice: str = "") -> BadField:
    return bad_field(name, f"is `{str(value)[:MAX_SHOWN]}`, which is not supported{advice}")


def missing(name: str) -> NoReturn:
    raise bad_field(name, "is required")


def spelling(value: Raw, name: str) -> str:
    """A value's JSON, as a text."""
    try:
        return str(value, "utf-8")
    except UnicodeDecodeError:
        raise bad_field(name, "is not UTF-8") from None


def paragraphs(first: str | None, second: str | None) -> str | None:
    return f"{first}\n\n{second}" if first and second else first or second
