"""The routers in the comparison, each with the settings that are tried for it."""

from typing import NamedTuple

from benchmarks.dynamo.plan import SHORTEST_FIRST, Tuning
from benchmarks.goodput.capacity import Layout


class Contestant(NamedTuple):
    router: str
    setting: str
    layout: Layout

    def __str__(self) -> str:
        return f"{self.router}, {self.setting}, {self.layout}"


MUSTER = "muster"
DYNAMO = "dynamo"
WITH_TARGETS = "targets"

# smg polls its workers' loads, by default every 10 s. A second is the least that it takes.
_SMG = ("--load-monitor-interval=1", "--worker-warmup-secs=0", "--worker-warmup-divert-every=0")
_BALANCED = ("cache_aware", "--balance-abs-threshold=2", "--balance-rel-threshold=1.1")
# Dynamo refuses a request when every worker has a prefill.
_NO_QUEUE = {
    "default_policy_family": "all",
    "uncached_isl_buckets": [{"min_tokens": 0, "bucket": "all"}],
    "policy_classes": [
        {
            "name": "all",
            "policy_family": "all",
            "cache_bucket": "all",
            "quantum": 1,
            "prefill_busy_threshold_frac": 0,
            "request_queue_limit_per_worker": 0,
        }
    ],
}

# Those of the Rust routers are a policy, and then any flags.
SETTINGS = {
    DYNAMO: {
        "shortest_first": Tuning(SHORTEST_FIRST, {"track_output_blocks": True}),
        "shedding": Tuning({"track_output_blocks": True}, policy=_NO_QUEUE),
        "stock": Tuning(),
    },
    "vllm-router": {
        "power_of_two": ("power_of_two",),
        "cache_aware": _BALANCED,
        "round_robin": ("round_robin",),
    },
    "smg": {
        "power_of_two": ("power_of_two", "--power-of-two-load-metric=requests", *_SMG),
        "least_requests": ("power_of_two", "--power-of-two-load-metric=least_requests", *_SMG),
        "cache_aware": (*_BALANCED, *_SMG),
        "least_load": ("least_load", *_SMG),
        "round_robin": ("round_robin", *_SMG),
    },
}
# Whose hand-off each router speaks.
ENGINES = {MUSTER: "vllm", DYNAMO: "vllm", "vllm-router": "vllm", "smg": "sglang"}
