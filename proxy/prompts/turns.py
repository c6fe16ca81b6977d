"""Tokens and block keys of chats, remembered turn by turn.

A tokenizer cuts its text at special tokens before it does anything else, so the stretches between
them can be tokenized apart with the same result. The next turn of a chat then costs only its news.
"""

import secrets
from collections.abc import Callable

from xxhash import xxh3_64_intdigest

from controlplane.tokens.blocks import TOKEN_BYTES, block_keys
from proxy.routing.requests import Prompt

# In each of two generations: with block keys, about 60 MB for 700 chats of 12,000 tokens in all.
GENERATION_TOKENS = 4 << 20
TURN_OVERHEAD_TOKENS = 100  # What an entry costs beside its tokens.

SEED = secrets.randbits(64)  # Clients cannot work out which texts would collide.


class Turn:
    """A stretch of a chat, after one particular beginning."""

    __slots__ = ("blocks", "digest", "name", "packed")

    def __init__(self, name: int, digest: int, packed: bytes) -> None:
        self.name = name  # A hash of the chat up to here.
        self.digest = digest  # Of this stretch alone.
        self.packed = packed
        # By block size: the keys of the blocks that end here, and the tokens left over.
        self.blocks: dict[int, tuple[list[int], bytes]] = {}


class ChatPrompt(Prompt):
    __slots__ = ("turns",)

    def __init__(self, turns: list[Turn], root: int) -> None:
        super().__init__(sum([len(turn.packed) for turn in turns]) // TOKEN_BYTES, root=root)
        self.turns = turns

    @property
    def known_tokens(self) -> int:
        return self.tokens + TURN_OVERHEAD_TOKENS // 2 * len(self.turns)

    def _all_keys(self, block_tokens: int) -> list[int]:
        keys: list[int] = []
        rest = b""
        for turn in self.turns:
            known = turn.blocks.get(block_tokens)
            if known is None:
                packed = rest + turn.packed
                new = block_keys(packed, block_tokens, keys[-1] if keys else self._root)
                whole = len(new) * block_tokens * TOKEN_BYTES
                known = turn.blocks[block_tokens] = new, packed[whole:]
            keys += known[0]
            rest = known[1]
        return keys


class TurnCache:
    """Safe to share with a thread: a race costs an entry, never a wrong one."""

    def __init__(self, encode: Callable[[str], bytes], separator: str) -> None:
        self._encode = encode
        self.separator = separator
        self.scale = 1.0  # Of its bounds.
        self._recent: dict[int, Turn] = {}
        self._older: dict[int, Turn] = {}
        self._recent_tokens = 0

    def prompt(self, text: str, root: int) -> ChatPrompt:
        return self.extended([], text.split(self.separator), root)

    def extended(self, turns: list[Turn], stretches: list[str], root: int) -> ChatPrompt:
        """The prompt of `turns` and then `stretches`. It takes the list of turns over."""
        name = turns[-1].name if turns else SEED ^ root
        for stretch in stretches:
            name = xxh3_64_intdigest(stretch.encode(), name)
            turns.append(self._recent.get(name) or self._recall(name, stretch, first=not turns))
        return ChatPrompt(turns, root)

    def _recall(self, name: int, stretch: str, *, first: bool) -> Turn:
        turn = self._older.get(name)
        if turn is None:
            packed = self._encode(stretch if first else self.separator + stretch)
            turn = Turn(name, digest(stretch), packed)
        if self._recent_tokens > self.scale * GENERATION_TOKENS:
            self._older, self._recent, self._recent_tokens = self._recent, {}, 0
        self._recent[name] = turn
        self._recent_tokens += len(turn.packed) // TOKEN_BYTES + TURN_OVERHEAD_TOKENS
        return turn


def digest(stretch: str) -> int:
    return xxh3_64_intdigest(stretch.encode(), SEED)
