"""How the workers of one process are set up."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from devengine.core.batching import StepCosts

Role = Literal["context", "generation", "aggregated"]


@dataclass(frozen=True)
class GenerationConfig:
    """What acts of a model's `generation_config.json`."""

    temperature: float = 1
    max_new_tokens: int | None = None


@dataclass(frozen=True)
class Batching:
    costs: StepCosts
    max_sequences: int


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The command's flags; `muster devengine --help` describes each."""

    engine: str
    release: str | None
    role: Role
    host: str
    port: int
    workers: int
    model: str | None  # None is the simulated one.
    served_model_name: str
    served_model_alias: tuple[str, ...]
    lora: dict[str, str]  # Paths by name.
    chat_template: Path | None
    default_chat_template_kwargs: dict[str, Any] | None
    generation_config: GenerationConfig | None
    reasoning_parser: str | None
    tool_call_parser: str | None
    api_key: str | None
    admin_api_key: str | None
    max_model_len: int | None
    max_total_tokens: int | None
    block_size: int
    cache_blocks: int | None
    dp_size: int
    prefill_tokens_per_second: float
    decode_seconds_per_token: float
    batching: Batching | None
    bootstrap_port: int
    transfer_timeout: float
    kv_events: bool
    kv_events_endpoint: str
    kv_events_topic: str
    kv_replay_port: int
    kv_event_buffer: int
    internal_request_auth_key: str | None
    clock_skew: float
    pd_master_port: int
