"""The outline of a JSON text, measured without decoding it.

Decoding can take thirty times the text's size, so limits have to be checked first. The text is read
a slice at a time, and only its brackets, commas and quotes are kept. Whatever follows an odd number
of quotes is inside a string. The rest give each point's depth as a running sum.
"""

from collections.abc import Iterator

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

_SLICE = 1 << 16  # Bounds the memory that measuring takes.
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])
_QUOTE, _COMMA = b'",'
_BRACKETS_ONLY = bytes(set(range(256)) - set(b'[]{}"'))
_WITH_COMMAS = _BRACKETS_ONLY.replace(b",", b"")

# A decoded number or short string and its place in a list or a dictionary, in CPython.
_VALUE_BYTES = 64
# Bytes at the peak for each byte of a string that is unescaped, decoded and encoded again. One
# emoji makes CPython keep four for every character, after it has tried with one and with two.
_ASCII_COPIES, _WIDE_COPIES = 3, 7


def nests_deeper(text: bytes, levels: int) -> bool:
    if not _has_more_brackets(text, levels):
        return False
    return any(depths.max() > levels for _, depths in _marks(text, _BRACKETS_ONLY))


def has_more_items(text: bytes | Raw, items: int) -> bool:
    """Whether the outermost object or list has more than so many members."""
    commas = 0
    for marks, depths in _marks(text, _WITH_COMMAS):
        commas += int(np.count_nonzero((marks == _COMMA) & (depths == 1)))
        if commas >= items:
            return True
    return False


def most_objects(text: Raw) -> int:
    """An upper bound on its JSON objects. It counts braces, even in strings, and so is quick."""
    codes = np.frombuffer(text, np.uint8)
    slices = (codes[start : start + _SLICE] for start in range(0, len(codes), _SLICE))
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


def _marks(
    text: bytes | Raw, unwanted: bytes
) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.int64]]]:
    """For each slice, the marks that are outside strings, and the depth after each."""
    view, depth, quotes, escaped = memoryview(text), 0, 0, False
    for start in range(0, len(view), _SLICE):
        piece = view[start + escaped : start + _SLICE].tobytes()
        if escaped := b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            escaped = piece.endswith(b"\\")
        if quotes % 2 and b'"' not in piece:
            continue
        marks = np.frombuffer(piece.translate(None, unwanted), np.uint8)
        is_quote = marks == _QUOTE
        marks = marks[(quotes + np.cumsum(is_quote)) % 2 == 0]
        quotes += int(np.count_nonzero(is_quote))
        if len(marks):
            depths = depth + np.cumsum(_STEPS[marks])
            depth = int(depths[-1])
            yield marks, depths
