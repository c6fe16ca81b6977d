"""What one replica of Dynamo's router is told: its workers, its settings and its peers."""

from typing import Any

import msgspec

# Requests wait in the router while every worker has a prefill, and the shortest goes first. Their
# hits are looked up again when they leave the queue, which by default happens only after 10 s.
SHORTEST_FIRST = {"queue_threshold": 0, "queue_policy": "wspt", "overlap_refresh_after_secs": 0.001}


class Tuning(msgspec.Struct, frozen=True):
    """Dynamo's options, as its `DYN_ROUTER_` variables in lower case and without that prefix."""

    options: dict[str, Any] = {}  # For workers that prefill, aggregated ones included.
    decode_options: dict[str, Any] = {}
    policy: dict[str, Any] = {}  # What `--router-policy-config` holds, for workers that prefill.


class Member(msgspec.Struct):
    url: str
    bootstrap_port: int | None = None  # Only SGLang's hand-off has one.
    events: str | None = None  # Where its KV events are published.


class PoolPlan(msgspec.Struct):
    members: list[Member]
    variables: dict[str, str]  # Dynamo reads its settings from the environment.
    sync_port: int | None
    sync_peers: list[str]


class Limits(msgspec.Struct):
    """What every worker would tell Dynamo of itself."""

    block_size: int
    total_kv_blocks: int
    max_num_batched_tokens: int


class Plan(msgspec.Struct):
    port: int
    limits: Limits
    pools: dict[str, PoolPlan]  # Either "aggregated", or "prefill" and "decode".
