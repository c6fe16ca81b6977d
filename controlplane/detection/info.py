"""What detection finds out."""

from typing import Any

import msgspec

from controlplane.capabilities import Engine
from controlplane.workers import Role, Worker


class DetectionError(Exception):
    """An engine cannot be registered as it is. The message says what to change."""


class NoAnswer(DetectionError):
    """The engine is starting, busy or gone. Ask again later."""


class EventSource(msgspec.Struct, frozen=True):
    """One rank's ZMQ sockets, spelled as in the engine's own configuration."""

    rank: int
    endpoint: str
    replay_endpoint: str | None = None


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

    def worker(self, *, role: Role | None = None, **fields: Any) -> Worker:
        """A worker's record made from this. `fields` add to it and override it."""
        role = role or self.role
        if role is None:
            raise DetectionError(
                f"this {self.engine} server is set up to transfer KV caches but does not say in "
                "which role: pass --role context, generation or aggregated"
            )
        known: dict[str, Any] = msgspec.structs.asdict(self) | {"role": role}
        del known["event_sources"]
        return Worker(**known | fields)


def sources_by_rank(endpoint: str, replay: str | None, ranks: int) -> tuple[EventSource, ...]:
    """SGLang and vLLM both give rank r the configured ports plus r."""
    return tuple(
        EventSource(rank, _for_rank(endpoint, rank), replay and _for_rank(replay, rank))
        for rank in range(ranks)
    )


def _for_rank(endpoint: str, rank: int) -> str:
    base, _, port = endpoint.rpartition(":")
    if endpoint.startswith("tcp://") and port.isdecimal():
        return f"{base}:{int(port) + rank}"
    return f"{endpoint}_dp{rank}" if rank else endpoint
