"""Reads a trace of coding agents' conversations (Callan Fox and WEKA, Apache 2.0).

Each line is a conversation. Its times and block ids are its own, and `shared_tokens` says how long
a prefix it has in common with the others.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path

BLOCK_TOKENS = 512  # Of the blocks that `Turn.blocks` gives.
_TRACE_BLOCK_TOKENS = 64


@dataclass(frozen=True)
class Turn:
    at: float  # Seconds from the start of its conversation.
    think: float  # Seconds since the last answer.
    tokens: int
    output: int
    _ranges: list[list[int]]
    _shared_tokens: int

    def blocks(self, copy: int) -> tuple[int, ...]:
        """Equal ids mean equal prefixes. Each `copy`, from 1, is a conversation of its own."""
        shared = self._shared_tokens // BLOCK_TOKENS
        return tuple(
            1 + depth if depth < shared else copy << 32 | block
            for depth, block in enumerate(self._own_ids)
        )

    @cached_property
    def _own_ids(self) -> list[int]:
        step = BLOCK_TOKENS // _TRACE_BLOCK_TOKENS
        small = [each for first, last in self._ranges for each in range(first, last + 1)]
        ends = small[step - 1 :: step]
        return list(accumulate(ends, lambda before, block: hash((before, block)) % 2**32))


def conversations(trace: Path) -> Iterator[list[Turn]]:
    for line in trace.read_text(encoding="utf-8-sig").splitlines():
        entry = json.loads(line)
        shared = entry["shared_tokens"]
        yield [
            Turn(each["t"], each["think"] or 0.0, each["in"], each["out"], each["blocks"], shared)
            for each in entry["requests"]
        ]
