"""The members of a cluster: workers, which run an engine, and replicas of the proxy."""

from enum import StrEnum
from typing import Any, Self
from urllib.parse import urlsplit

import msgspec

from controlplane.capabilities import Engine


class Role(StrEnum):
    """Records, flags, headers and labels have TensorRT-LLM's words for prefill and decode."""

    PREFILL = CONTEXT = "context"
    DECODE = GENERATION = "generation"
    AGGREGATED = "aggregated"

    @classmethod
    def parse(cls, name: str) -> Self:
        """Accept any letter case, and the names that SGLang and vLLM users know."""
        name = name.strip().lower()
        return cls({"prefill": "context", "decode": "generation"}.get(name, name))


ANY_ROLE = "any"  # What people call a worker with `any_role`. Release 0.1.0 would skip such a role.
INSTANCE_LABEL = "instance"  # It holds the name under which something has started a worker.


class State(StrEnum):
    SERVING = "serving"
    DRAINING = "draining"  # Takes no new work, and finishes what it has.
    PARKED = "parked"  # Drained: no replica holds anything on it.


class Source(StrEnum):
    """How a worker came to be in the registry."""

    AGENT = "agent"
    STOCK = "stock"  # TensorRT-LLM's own unleased key under `trtllm/`.
    CLUSTER = "cluster"  # TensorRT-LLM's own leased key, in the `disagg_cluster` scheme.
    STATIC = "static"  # A flag or a configuration file.


class Worker(msgspec.Struct, frozen=True, kw_only=True):
    """One incarnation of an engine. A restart at the same address has a new `id`."""

    id: str
    url: str  # Scheme, host and port, with no trailing slash.
    role: Role
    also_decodes: bool = False  # It is a prefill worker that takes decode legs too.
    # It is an aggregated worker that takes either leg of a hand-off too. Release 0.1.0 ignores
    # this field, and so sends it whole requests.
    any_role: bool = False
    any_role_failure: str = ""  # Why it is only aggregated, although it was offered for any role.
    model: str = ""  # Empty when nothing names it.
    aliases: tuple[str, ...] = ()  # Its other names for that model.
    adapters: tuple[str, ...] = ()  # The LoRA adapters that it has loaded, by the engine's names.
    omitted_names: int = 0  # How many more names it has, for which the record had no room.
    engine: Engine = Engine.TRTLLM
    state: State = State.SERVING
    # The seconds that its drain had left when this was written, since hosts share no clock.
    drain_within: float | None = None
    source: Source = Source.AGENT
    version: str = ""  # The engine's.
    pairing: str = ""  # Workers of one engine exchange KV blocks only if this is equal.
    kv_traits: dict[str, str] = {}  # What is known of its weights and of its cache's format.
    bootstrap_port: int | None = None  # Where a prefill worker awaits its partner, if it does.
    engine_ids: tuple[str, ...] = ()  # By rank, if a partner must ask for a rank there by its id.
    dp_ranks: int = 1
    tokenizer: str | None = None  # A folder or a hub name; the model's name is the fallback.
    chat_template: str | None = None  # Its text, if the engine was started with one of its own.
    template_defaults: dict[str, Any] = {}  # The template's arguments, unless a request has them.
    template_stops: tuple[str, ...] = ()  # Strings that end a turn, if the template has its own.
    # Its streams lack the tags around reasoning, and token ids. Their logprobs have every token.
    reasoning_logprobs: bool = False
    max_model_len: int | None = None
    cache_tokens: int | None = None  # Capacity of each rank's KV cache.
    feed_url: str | None = None  # The cache feed, if anyone reads this engine's KV events.
    agent_url: str | None = None
    labels: dict[str, str] = {}
    startup_seconds: float | None = None  # From its agent's start until the engine was first ready.

    def serves(self, name: str) -> bool:
        """Whether it knows its model by this name. An empty name, ours or this, fits any."""
        return not self.model or name in ("", self.model) or name in self.aliases

    def pairs_with(self, other: "Worker") -> bool:
        """Whether the two can exchange KV blocks. A trait that only one has is no obstacle."""
        return (self.engine, self.pairing) == (other.engine, other.pairing) and all(
            other.kv_traits.get(name, value) == value for name, value in self.kv_traits.items()
        )

    def hands_to(self, other: "Worker") -> bool:
        """Whether their roles let it prefill for the other."""
        return Role.PREFILL in self.roles and Role.DECODE in other.roles

    def complements(self, other: "Worker") -> bool:
        """Whether their roles let these be two different ends of a hand-off."""
        return self.id != other.id and (self.hands_to(other) or other.hands_to(self))

    def has_weights_of(self, other: "Worker") -> bool:
        """As far as the two records show, which is by names and versions."""
        ours, theirs = ({"tokenizer": w.tokenizer} | w.kv_traits for w in (self, other))
        return all(
            ours[name] == theirs[name]
            for name in ("tokenizer", "weights", "revision", "weight_version", "quantization")
            if ours.get(name) and theirs.get(name)
        )

    @property
    def roles(self) -> tuple[Role, ...]:
        if self.any_role:
            return tuple(Role)
        return (self.role, Role.DECODE) if self.also_decodes else (self.role,)

    @property
    def role_name(self) -> str:
        """Its role as people see it."""
        return ANY_ROLE if self.any_role else self.role

    @property
    def title(self) -> str:
        """Its name in a sentence, such as "context worker"."""
        return "any-role worker" if self.any_role else f"{self.role} worker"

    @property
    def hands_off(self) -> bool:
        """Whether it takes either leg of a hand-off."""
        return self.roles != (Role.AGGREGATED,)

    @property
    def only_prefills(self) -> bool:
        return self.roles == (Role.PREFILL,)

    @property
    def host(self) -> str:
        """The name or address, without the brackets that an IPv6 address has in a URL."""
        return urlsplit(self.url).hostname or ""

    @property
    def address(self) -> str:
        """Host and port, as they stand in the URL."""
        return urlsplit(self.url).netloc


class Replica(msgspec.Struct, frozen=True, kw_only=True):
    """One proxy process."""

    id: str
    url: str  # The public API.
    admin_url: str  # The load feed, metrics and admin routes.
    probes: bool = False  # Whether it gives second opinions, which release 0.1.0 does not.
    tenants: bool = False  # Whether it obeys the policy and the keys, and has a feed of limits.
    moves: bool = False  # Whether it moves requests to meet a drain's deadline.
