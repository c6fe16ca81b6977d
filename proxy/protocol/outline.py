"""The outline of a JSON text, measured without decoding it.

Decoding can take thirty times the text's size, so limits have to be checked first. The text is read
a slice at a time, and only its brackets, commas and quotes are kept. Whatever follows an odd number
of quotes is inside a string. The rest give each point's depth as a running sum. A conversation's
next request begins with the same slices, so what each has shown is remembered by its hash.
"""

import secrets
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from msgspec import Raw
from xxhash import xxh3_128_intdigest

_SLICE = 1 << 15  # Bounds the memory that measuring takes, and what a next turn measures again.
_COUNTED_SLICE = 1 << 18  # Mere counting takes only a byte for each.
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])
_QUOTE, _COMMA, _BACKSLASH = b'",\\'
_UNWANTED = bytes(set(range(256)) - set(b'[]{}",'))
_MAX_KNOWN_SLICES = 1 << 13  # Of 256 MB of text. They take 2 MB.
_SEED = secrets.randbits(64)  # Secret, so that clients cannot work out which slices would collide.

# A decoded number or short string and its place in a list or a dictionary, in CPython.
_VALUE_BYTES = 64
# Bytes at the peak for each byte of a string that is unescaped, decoded and encoded again. One
# emoji makes CPython keep four for every character, after it has tried with one and with two.
_ASCII_COPIES, _WIDE_COPIES = 3, 7


class _Slice(NamedTuple):
    deepest: int = 0
    commas: int = 0  # Those of the outermost object or list.
    # At its end:
    depth: int = 0
    in_string: bool = False
    in_escape: bool = False


_known: dict[tuple[int, int, bool], _Slice] = {}  # A race between threads can only lose an entry.


def nests_deeper(text: bytes, levels: int) -> bool:
    return _has_more_brackets(text, levels) and any(s.deepest > levels for s in _slices(text))


def has_more_items(text: bytes | Raw, items: int) -> bool:
    """Whether the outermost object or list has more than so many members."""
    return any(commas >= items for commas in accumulate(each.commas for each in _slices(text)))


def most_objects(text: Raw) -> int:
    """An upper bound on its JSON objects. It counts braces, even in strings, and so is quick."""
    codes = np.frombuffer(text, np.uint8)
    slices = (codes[at : at + _COUNTED_SLICE] for at in range(0, len(codes), _COUNTED_SLICE))
    return sum(int(np.count_nonzero(each == ord("{"))) for each in slices)


def decoded_size(text: bytes) -> int:
    """About the most memory that decoding all of `text` and encoding it again can take."""
    is_ascii = text.isascii() and b"\\u" not in text
    copies = _ASCII_COPIES if is_ascii else _WIDE_COPIES
    return copies * len(text) + _VALUE_BYTES * sum(map(text.count, b",:[{"))


def _has_more_brackets(text: bytes, count: int) -> bool:
    """Most texts have too few to nest deeply. `find` shows that far sooner than `count`."""
    found = 0
    for bracket in b"{[":
        at = -1
        while found <= count and (at := text.find(bracket, at + 1)) >= 0:
            found += 1
    return found > count


def _slices(text: bytes | Raw) -> Iterator[_Slice]:
    view, last = memoryview(text), _Slice()
    for start in range(0, len(view), _SLICE):
        piece = view[start + last.in_escape : start + _SLICE]
        key = xxh3_128_intdigest(piece, _SEED), last.depth, last.in_string
        if (known := _known.get(key)) is None:
            if len(_known) >= _MAX_KNOWN_SLICES:
                _known.clear()
            known = _known[key] = _measure(piece.tobytes(), last.depth, last.in_string)
        yield (last := known)


def _measure(piece: bytes, depth: int, in_string: bool) -> _Slice:
    if in_escape := b"\\" in piece:
        piece = _thinned(piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        in_escape = piece.endswith(b"\\")
    if (in_string and b'"' not in piece) or not (piece := piece.translate(None, _UNWANTED)):
        return _Slice(depth, 0, depth, in_string, in_escape)
    marks = np.frombuffer(piece, np.uint8)
    is_outside = np.logical_xor.accumulate(marks == _QUOTE) == in_string
    marks = marks.compress(is_outside)
    steps = _STEPS.take(marks)
    depths = depth + steps.cumsum()
    commas = int(np.count_nonzero((marks == _COMMA) & (depths == 1)))
    deepest, depth = int(depths.max(initial=depth)), depth + int(steps.sum())
    return _Slice(deepest, commas, depth, not is_outside[-1], in_escape)


def _thinned(piece: bytes) -> bytes:
    """Little more than its marks and escapes. `replace` takes ten times as long for each byte."""
    codes = np.frombuffer(piece, np.uint8)
    kept = (codes | 0x20) - ord("{") < 3  # The brackets, the backslash, and `|`.
    kept |= (codes == _QUOTE) | (codes == _COMMA)
    kept[1:] |= codes[:-1] == _BACKSLASH
    return codes.compress(kept).tobytes()
