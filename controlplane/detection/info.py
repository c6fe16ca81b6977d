"""What detection finds out."""

from collections.abc import Mapping
from typing import Any

import msgspec

from controlplane.capabilities import Engine
from controlplane.detection.launch import CommandLine
from controlplane.workers import Role, Worker

DEFAULT_REVISION = "main"  # Of a model on the hub.


class DetectionError(Exception):
    """An engine cannot be registered as it is. The message says what to change."""


class NoAnswer(DetectionError):
    """The engine is starting, busy or gone. Ask again later."""


class KeyRefused(DetectionError):
    """The engine wants another API key."""


class NoHandOff(DetectionError):
    """The engine cannot take one of a hand-off's legs."""


class EventSource(msgspec.Struct, frozen=True):
    """One rank's ZMQ sockets, spelled as in the engine's own configuration."""

    rank: int  # Among this worker's ranks, from 0.
    endpoint: str
    replay_endpoint: str | None = None


class Hints(msgspec.Struct, frozen=True, kw_only=True):
    """What the user has said of an engine, where that changes what must be asked of it."""

    role: Role | None = None
    connector: str | None = None  # The name of vLLM's KV connector.
    command: CommandLine = CommandLine()
    overrides: Mapping[str, Any] = {}  # Of `EngineInfo`, by field.
    any_role: bool = False  # In place of a `role`.


class EngineInfo(msgspec.Struct, frozen=True):
    """Only named fields are ever copied here, since server info may hold an API key."""

    engine: Engine
    role: Role | None  # None if it is set up for hand-offs and does not say on which side.
    model: str = ""
    version: str = ""
    pairing: str = ""
    bootstrap_port: int | None = None
    dp_ranks: int = 1
    tokenizer: str | None = None
    max_model_len: int | None = None
    cache_tokens: int | None = None
    event_sources: tuple[EventSource, ...] = ()
    aliases: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    chat_template: str | None = None
    template_defaults: dict[str, Any] = {}
    template_stops: tuple[str, ...] = ()
    kv_traits: dict[str, str] = {}
    engine_ids: tuple[str, ...] = ()
    first_rank: int = 0  # Among the ranks of all nodes, if each node has a server of its own.
    open_question: str | None = None  # A look-up that failed. Detect again later to fill the gap.
    reasoning_logprobs: bool = False
    any_role: bool = False
    any_role_failure: str = ""

    def lasting(self) -> "EngineInfo":
        """Only what cannot change while the engine's process, and so its cache, lives."""
        return EngineInfo(
            self.engine,
            self.role,
            self.model,
            self.version,
            cache_tokens=self.cache_tokens,
            event_sources=self.event_sources,
        )

    def worker(self, *, role: Role | None = None, **fields: Any) -> Worker:
        """A worker's record made from this. `fields` add to it and override it."""
        role = role or self.role
        if role is None:
            raise DetectionError(
                f"this {self.engine} server is set up to transfer KV caches but does not say in "
                "which role: pass --role context, generation or aggregated, or --role any"
            )
        found: dict[str, Any] = msgspec.structs.asdict(self) | {"role": role}
        del found["event_sources"], found["first_rank"], found["open_question"]
        return Worker(**found | fields)


def known(**traits: str | None) -> dict[str, str]:
    """The traits that have a value. One that is left out agrees with any."""
    return {name: value for name, value in traits.items() if value}


def explicit_dtype(name: str | None) -> str | None:
    """A `--dtype` in one spelling. Only the engine knows what `auto` comes to."""
    name = (name or "auto").removeprefix("torch.")
    return {"auto": None, "half": "float16", "float": "float32"}.get(name, name)


def sources_by_rank(
    endpoint: str, replay: str | None, ranks: int, first: int = 0
) -> tuple[EventSource, ...]:
    """SGLang and vLLM both give rank r, counted over all nodes, the configured ports plus r."""
    return tuple(
        EventSource(rank - first, _for_rank(endpoint, rank), replay and _for_rank(replay, rank))
        for rank in range(first, first + ranks)
    )


def _for_rank(endpoint: str, rank: int) -> str:
    base, _, port = endpoint.rpartition(":")
    if endpoint.startswith("tcp://") and port.isdecimal():
        return f"{base}:{int(port) + rank}"
    return f"{endpoint}_dp{rank}" if rank else endpoint
