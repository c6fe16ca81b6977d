"""Reads the values of a request that is to be translated, and refuses them by their full names.

Texts, images and schemas are nearly all of an agent's request. They stay `Raw`, which is JSON as
the client wrote it, and are at most put end to end. A text here is such a `Raw`, quotes included.
"""

import re
from collections.abc import Callable, Iterable, Set
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw

from proxy.protocol.errors import BadField, bad_field
from proxy.protocol.fields import NULL, Fields, given, is_text, read

T = TypeVar("T")

EMPTY = Raw(b'""')
MAX_SHOWN = 64  # Characters of a client's word that an error repeats.

_PLACE = re.compile(r" - at `\$(.*)`$")


class Shape(Generic[T]):
    """What a field of a request must look like. Only what the type names is decoded."""

    def __init__(self, kind: type[T]) -> None:
        self._decode = msgspec.json.Decoder(kind).decode

    def read(self, value: Raw, name: str) -> T:
        try:
            return self._decode(value)
        except ValueError as error:
            complaint = str(error)
            if place := _PLACE.search(complaint):
                name, complaint = name + place[1], complaint[: place.start()]
            raise bad_field(name, f"is not valid: {complaint[: 4 * MAX_SHOWN]}") from None


def for_each(items: Iterable[T], name: str, take: Callable[[T], object]) -> None:
    """Take the items of the list `name`. A refusal of an item's field gets the item's place."""
    for index, item in enumerate(items):
        try:
            take(item)
        except BadField as refusal:
            raise refusal.within(f"{name}[{index}]") from None


def check_known(fields: Fields, known: Set[str], within: str = "") -> None:
    """Any other field might change the answer, unless it is empty or false."""
    if fields.keys() <= known:
        return
    for name in fields:
        if name not in known and given(fields, name):
            raise bad_field(within + name[:MAX_SHOWN], "is not supported")


def options(fields: Fields, name: str, known: Set[str]) -> Fields:
    """An object of settings, all of them known. Each has its full name, as in `text.format`."""
    settings = read(fields, name, Fields) or {}
    check_known(settings, known, f"{name}.")
    return {f"{name}.{key}": value for key, value in settings.items() if value != NULL}


def unsupported(name: str, value: Any, advice: str = "") -> BadField:
    return bad_field(name, f"is `{str(value)[:MAX_SHOWN]}`, which is not supported{advice}")


def text(value: Raw, name: str) -> Raw:
    if not is_text(value):
        raise bad_field(name, "must be a string")
    return value


def joined(*pieces: Raw | bytes) -> Raw:
    """One text, from others that have passed `text` and from bytes that are escaped already."""
    inner = [memoryview(piece)[1:-1] if type(piece) is Raw else piece for piece in pieces]
    return Raw(b"".join([b'"', *inner, b'"']))


def quoted(value: Raw) -> Raw:
    """The text that spells a JSON value. Line ends and tabs can only stand between its tokens."""
    spelling = bytes(value).translate(None, b"\n\r\t")
    return Raw(b'"%b"' % spelling.replace(b"\\", b"\\\\").replace(b'"', b'\\"'))
