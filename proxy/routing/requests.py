"""A request, as far as routing cares."""

import re
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from enum import IntEnum
from math import inf
from typing import NamedTuple

import msgspec

from controlplane.capabilities import Engine
from controlplane.tokens.blocks import TOKEN_BYTES, block_keys


class Prompt:
    """A prompt's length, and the keys of its blocks at whatever size a worker uses."""

    __slots__ = ("_keys", "_packed", "_root", "exact", "last_depth", "session", "tokens")

    def __init__(self, tokens: int, packed: bytes = b"", root: int = 0, exact: bool = True) -> None:
        """Without `packed` tokens, a prompt has a length but matches no cache."""
        self.tokens = tokens
        self.exact = exact  # False if it was not tokenized, so that its length is a guess.
        self.last_depth = 0  # The blocks matched in the last cache. Most others match as many.
        self.session = 0  # The key of its session, if it is to be matched by that too.
        self._packed = packed
        self._root = root
        self._keys: dict[int, list[int]] = {}

    @property
    def known_tokens(self) -> int:
        """How many tokens it keeps in memory, which may be fewer than its length."""
        return len(self._packed) // TOKEN_BYTES

    def keys(self, block_tokens: int) -> list[int]:
        """The keys of the blocks that an engine could reuse, which never hold the last token."""
        keys = self._keys.get(block_tokens)
        if keys is None:
            keys = self._keys[block_tokens] = self._all_keys(block_tokens)
            del keys[(self.tokens - 1) // block_tokens :]
        return keys

    def _all_keys(self, block_tokens: int) -> list[int]:
        return block_keys(self._packed, block_tokens, self._root)


UNREAD = Prompt(0)  # Stands for a prompt that has yet to be read from the body.
_TRUE = msgspec.Raw(b"true")
# Inside JSON text a quote is escaped, so this matches a field and never what someone wrote.
_ANSWER = re.compile(rb'"role"\s*:\s*"assistant"')


class FailedHandoff(NamedTuple):
    """By the workers' ids."""

    prefill: str
    decode: str
    reporter: str  # The one of the two whose leg failed.


class Tier(IntEnum):
    """Every request of a lower tier goes before any of a higher one."""

    PRIORITY = -1
    DEFAULT = 0
    FLEX = 1  # Batch work. It uses spare capacity, and waits for that instead of being refused.


class Share(NamedTuple):
    """Whose request it is, and what that entitles it to under contention."""

    tenant: str = ""
    weight: float = 1.0
    tier: Tier = Tier.DEFAULT


NO_TENANT = Share()


@dataclass(slots=True)
class Siblings:
    """What the sequences of one request have in common."""

    any_booked: bool = False


@dataclass(slots=True, eq=False)
class RoutingRequest:
    """One sequence in need of workers. Keep it across retries, so that it is tokenized once."""

    fields: Mapping[str, msgspec.Raw]  # The top level of a body with one prompt.
    max_tokens: int | None = None
    engines: frozenset[Engine] | None = None  # If set, only these may serve it.
    aggregated_only: bool = False
    avoid: set[str] = field(default_factory=set)  # Ids of workers to use only as a last resort.

    prompt: Prompt = UNREAD
    first_asked: float | None = None  # When it first reached routing. A retry is queued by this.
    own_tokens: int = 0  # The prompt's length by our tokenizer, if that has read it.

    name: str = ""  # If set, only workers that know the model by this name may serve it.
    lora: str = ""  # Its adapter.
    lora_is_listed: bool = True  # Then only workers that list the adapter may serve it.
    min_context: int = 0  # Raised when a worker refuses it for its length.
    failed_handoffs: tuple[FailedHandoff, ...] = ()
    other_weights: Set[str] = frozenset()  # Ids of workers unlike the one that began its stream.
    session: int = 0  # The `session_key` of its conversation, if the client has named that.
    share: Share = NO_TENANT
    arrived: float | None = None  # When it reached the proxy, if that was before routing.
    is_repeat: bool = False  # Its client says that it has sent it before.
    attempts: int = 0  # How often it has been booked.
    preemptions: int = 0
    siblings: Siblings | None = None  # If its request has several sequences.

    @property
    def output_limit(self) -> float:
        """`max_tokens`, unless it is absent or absurd, which is for the engine to say."""
        return self.max_tokens if self.max_tokens and 0 < self.max_tokens < 2**31 else inf

    @property
    def is_admitted(self) -> bool:
        """Whether work has been spent on it or on a sibling, so that it must not be refused."""
        return self.attempts > 0 or (self.siblings is not None and self.siblings.any_booked)

    @property
    def has_earlier_turns(self) -> bool:
        return "messages" in self.fields and bool(_ANSWER.search(self.fields["messages"]))

    @property
    def context_needed(self) -> int:
        return max(self.min_context, self.prompt.tokens + max(self.max_tokens or 1, 1))

    @property
    def keyed_fields(self) -> Mapping[str, msgspec.Raw]:
        """The body, with its adapter where block keys look for one, whichever way it was named."""
        if not self.lora:
            return self.fields
        return {**self.fields, "lora_path": msgspec.Raw(msgspec.json.encode(self.lora))}

    @property
    def has_preferences(self) -> bool:
        return bool(self.avoid or self.failed_handoffs or self.other_weights)

    @property
    def failed_partners(self) -> dict[str, set[str]]:
        """For each prefill worker, the decode workers with which it has failed this request."""
        partners: dict[str, set[str]] = {}
        for prefill, decode, _ in self.failed_handoffs:
            partners.setdefault(prefill, set()).add(decode)
        return partners

    @property
    def suspects(self) -> set[str]:
        """The workers that its failed hand-offs point to.

        Two sound workers may not suit each other, so the first retry changes only one end.
        """
        if len(self.failed_handoffs) == 1:
            return {self.failed_handoffs[0].reporter}
        return {worker_id for handoff in self.failed_handoffs for worker_id in handoff}

    @property
    def streamed(self) -> bool:
        """Whether the answer is streamed. If not, the time of its first token cannot be seen."""
        return self.fields.get("stream") == _TRUE
