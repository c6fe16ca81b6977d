"""The top level of a JSON body.

Values stay as the bytes that they arrived in, so unknown fields, key order and 64-bit integers
pass untouched, and a long prompt is never parsed only to be written out again. They refer to the
body and do not copy it, and no function here decodes more than a bounded amount.
"""

import codecs
import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias, TypeVar, overload

import msgspec
from msgspec import Raw

from proxy.protocol import outline
from proxy.protocol.errors import ApiError, bad_field

Fields: TypeAlias = dict[str, Raw]
T = TypeVar("T")

# Deeper than any real tool schema, and well inside the recursion limits of ours and engines' code.
MAX_NESTING = 128
MAX_FIELDS = 1024  # Engines know about a hundred, and each sequence of a batch gets a copy.
# Up to here a text may be copied or decoded without a thought: a few megabytes, for a moment.
SMALL_BYTES = 128 * 1024
# For a value that has to be decoded, such as `model` or `stop`. Prompts and schemas never are.
MAX_READ_BYTES = 256 * 1024
# For all the copies of a value that we have to edit, such as `sampling_params`.
MAX_COPIED_BYTES = 4 * 1024 * 1024
# Each piece of a large body takes a system call, so values this short are copied together.
MAX_JOINED_BYTES = 256

NULL, TRUE, FALSE = Raw(b"null"), Raw(b"true"), Raw(b"false")

decode_fields = msgspec.json.Decoder(Fields).decode
encode = msgspec.json.Encoder().encode

# An escape, so that the search never starts inside one. The group is a surrogate without a partner.
_ESCAPE = re.compile(rb"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f][0-9a-f]{2})|.)", re.IGNORECASE)
_ERROR_PLACE = re.compile(r"\(byte (\d+)\)")


def parse_body(body: bytes) -> Fields:
    if outline.nests_deeper(body, MAX_NESTING):
        raise ApiError(400, f"The request body nests more than {MAX_NESTING} levels deep.")
    if len(body) <= SMALL_BYTES or not outline.has_more_items(body, MAX_FIELDS):
        # Editors on Windows start a file with a byte order mark, and engines accept that.
        text = memoryview(body)[3:] if body.startswith(codecs.BOM_UTF8) else body
        try:
            fields = decode_fields(text)
        except ValueError as error:
            raise ApiError(400, _why_not_json(text, error)) from None
        if len(fields) <= MAX_FIELDS:
            return fields
    raise ApiError(400, f"The request body has more than {MAX_FIELDS} fields.")


def parse_answer(data: bytes) -> Any:
    """All of a worker's JSON, which from a Python server may hold a logprob of `-Infinity`."""
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return json.loads(data)


@cache  # The kinds are those that our code names.
def _decoder(kind: Any) -> Callable[[Raw], Any]:
    return msgspec.json.Decoder(kind, strict=False).decode


@overload
def read(fields: Fields, name: str, kind: type[T]) -> T | None: ...
@overload
def read(fields: Fields, name: str, kind: object) -> Any: ...
def read(fields: Fields, name: str, kind: object) -> Any:
    """One field of a request, or None if it is absent or null. It is as lax as engines are."""
    value = fields.get(name)
    if value is None or value == NULL:
        return None
    if len(value) > MAX_READ_BYTES:
        if kind is not Fields:
            raise bad_field(name, f"is longer than {MAX_READ_BYTES} bytes")
        if outline.has_more_items(value, MAX_FIELDS):
            raise bad_field(name, f"has more than {MAX_FIELDS} fields")
    try:
        return _decoder(kind)(value)
    except ValueError as error:
        raise bad_field(name, f"is not valid: {error}") from None


def given(fields: Fields, name: str) -> bool:
    """Whether the field is there, with something other than an empty or false value."""
    if name not in fields:
        return False
    try:
        return fields[name] == TRUE or bool(read(fields, name, object))
    except ApiError:  # Too long, or with a number such as 1e999. The engine will be the judge.
        return True


def is_text(value: Raw) -> bool:
    return memoryview(value)[0] == ord('"')


def is_list(value: Raw) -> bool:
    return memoryview(value)[0] == ord("[")


def is_object(value: Raw) -> bool:
    return memoryview(value)[0] == ord("{")


def is_long(fields: Fields, name: str) -> bool:
    """Too long to `read`, and so certainly no keyword or default."""
    return len(fields.get(name, NULL)) > MAX_READ_BYTES


def check_copied(name: str, size: int) -> None:
    if size > MAX_COPIED_BYTES:
        raise bad_field(name, f"is longer than {MAX_COPIED_BYTES} bytes, counting every sample")


def serialize(fields: Fields) -> bytes | list[bytes | memoryview]:
    """A body to send. A large one comes in pieces that refer to its long values."""
    if sum(map(len, fields.values())) <= SMALL_BYTES:
        return encode(fields)
    pieces: list[bytes | memoryview] = []
    between: list[bytes | memoryview] = []
    for number, (name, value) in enumerate(fields.items()):
        between += (b"," if number else b"{", encode(name), b":")
        if len(value) <= MAX_JOINED_BYTES:
            between.append(memoryview(value))
        else:
            pieces += (b"".join(between), memoryview(value))
            between.clear()
    return [*pieces, b"".join([*between, b"}"])]


def raw(value: object) -> Raw:
    return Raw(encode(value))


def only(fields: Fields, *names: str) -> Fields:
    return {name: fields[name] for name in names if name in fields}


def without(fields: Fields, *names: str) -> Fields:
    rest = fields.copy()
    for name in names:
        rest.pop(name, None)
    return rest


def _why_not_json(text: bytes | memoryview, error: ValueError) -> str:
    """msgspec's own words mislead where a client has cut a string in the middle of an emoji."""
    place = _ERROR_PLACE.search(str(error))
    end = int(place[1]) if place else len(text)
    for escape in _ESCAPE.finditer(text, max(0, end - 64), end + 12):
        if escape[1] and end - 12 <= escape.start() <= end:
            return (
                f"The request body has half of a UTF-16 surrogate pair, \\{escape[1].decode()}, "
                f"at byte {escape.start()}. A text was probably cut in the middle of a character."
            )
    return f"The request body is not a JSON object: {error}"
