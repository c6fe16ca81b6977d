"""Remembers the tokens and block keys of chats, turn by turn.

A tokenizer cuts its text at special tokens before it does anything else, so the segments between
them can be tokenized apart with the same result. A rendered chat is cut at the special token that
marks its turns, and each segment is remembered under a hash of the chat up to there. A chat's next
request then costs only the tokenizing of its new messages.
"""

import secrets
from collections.abc import Callable

from xxhash import xxh3_64_intdigest

from controlplane.tokens.blocks import TOKEN_BYTES, block_keys
from proxy.routing.requests import Prompt

# The cache has a recent half and an older one, each of this many tokens. With their block keys,
# the two take about 60 MB and hold 700 chats of 12,000 tokens.
HALF_CACHE_TOKENS = 4 << 20
TURN_OVERHEAD_TOKENS = 100  # What an entry costs beside its tokens.

SEED = secrets.randbits(64)  # Secret, so that clients cannot work out which texts would collide.


class Turn:
    """The tokens of one segment of a chat, which are valid after one particular beginning."""

    __slots__ = ("blocks", "chat_hash", "digest", "end", "packed")

    def __init__(self, chat_hash: int, digest: int, packed: bytes, start: int) -> None:
        self.chat_hash = chat_hash  # A hash of the chat up to here.
        self.digest = digest  # A hash of this segment alone.
        self.packed = packed
        self.end = start + len(packed) // TOKEN_BYTES  # The tokens of the chat up to here.
        # By block size: the keys of the blocks that end here, and the tokens left over.
        self.blocks: dict[int, tuple[list[int], bytes]] = {}


class ChatPrompt(Prompt):
    __slots__ = ("_inherited", "turns")

    def __init__(self, turns: list[Turn], root: int) -> None:
        super().__init__(turns[-1].end, root=root)
        self.turns = turns
        self._inherited: dict[int, tuple[int, list[int]]] = {}

    @property
    def known_tokens(self) -> int:
        return self.tokens + TURN_OVERHEAD_TOKENS // 2 * len(self.turns)

    def inherit_keys(self, earlier: "ChatPrompt", shared_turns: int) -> None:
        """Spare it collecting the keys of those turns again."""
        if (turns := shared_turns - 1) > 0:  # The last one's last key may have been left out.
            self._inherited = {size: (turns, keys) for size, keys in earlier._keys.copy().items()}

    def _all_keys(self, block_tokens: int) -> list[int]:
        keys: list[int] = []
        rest, done = b"", 0
        if inherited := self._inherited.pop(block_tokens, None):
            done, last = inherited[0], self.turns[inherited[0] - 1]
            keys, rest = inherited[1][: last.end // block_tokens], last.blocks[block_tokens][1]
        for turn in self.turns[done:]:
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
    """Remembers recent turns. It is safe to share with a thread: a race can only lose an entry."""

    def __init__(self, encode: Callable[[str], bytes], separator: str) -> None:
        self._encode = encode
        self.separator = separator
        self.scale = 1.0  # The share of its full size that it may use.
        self._recent: dict[int, Turn] = {}
        self._older: dict[int, Turn] = {}
        self._recent_tokens = 0

    def extended(self, turns: list[Turn], segments: list[str], root: int) -> ChatPrompt:
        """The prompt of `turns` and then `segments`. It appends to the list, and keeps it."""
        chat_hash = turns[-1].chat_hash if turns else SEED ^ root
        for segment in segments:
            chat_hash = xxh3_64_intdigest(segment.encode(), chat_hash)
            turns.append(self._recent.get(chat_hash) or self._recall(chat_hash, segment, turns))
        return ChatPrompt(turns, root)

    def _recall(self, chat_hash: int, segment: str, before: list[Turn]) -> Turn:
        turn = self._older.get(chat_hash)
        if turn is None:
            packed = self._encode(self.separator + segment if before else segment)
            turn = Turn(chat_hash, digest(segment), packed, before[-1].end if before else 0)
        if self._recent_tokens > self.scale * HALF_CACHE_TOKENS:
            self._older, self._recent, self._recent_tokens = self._recent, {}, 0
        self._recent[chat_hash] = turn
        self._recent_tokens += len(turn.packed) // TOKEN_BYTES + TURN_OVERHEAD_TOKENS
        return turn


def digest(segment: str) -> int:
    return xxh3_64_intdigest(segment.encode(), SEED)
