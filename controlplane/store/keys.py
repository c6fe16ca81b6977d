"""Where things are in the store. docs/registry.md has each value's format."""

# Stock TensorRT-LLM proxies take every key under this prefix for a worker.
WORKERS = "trtllm/"

OURS = "muster/"
REPLICAS = "muster/proxies/"
EVICTED = "muster/evicted/"
STATES = "muster/states/"
PARKED = "muster/parked/"  # Followed by a worker's address, which outlasts its ids.
MONITORS = "muster/monitors/"  # Only those that are in trouble.
LEFT = "muster/left/"  # Followed by the whole key that its owner deleted.
NAMES = "muster/names/"  # Followed by a model's name, and perhaps by a slash and an adapter's.
STARTING = "muster/starting/"  # Followed by an id of the agent that is waiting for its engine.
AUTOSCALERS = "muster/autoscalers/"  # Followed by a role, a slash and a model's name.
INSTANCES = "muster/instances/"  # Followed by a role, a model and an instance, with slashes.
PLANS = "muster/plans/"  # Followed by a model's name.
LEADER = "muster/leader"
EPOCH = "muster/epoch"  # Written once, so that its loss tells a wipe from a deletion.

TENANCY = "muster/tenancy/"
MANIFEST = "muster/tenancy/manifest"
POLICY = "muster/tenancy/policy"
API_KEYS = "muster/tenancy/keys/"  # Followed by a key's digest, like the next.
REVOKED = "muster/tenancy/revoked/"

REPLICAS_ONLY = (REPLICAS, LEFT + REPLICAS)  # The prefixes that say which proxies there are.
WRITTEN = (WORKERS, OURS)  # The prefixes under which Muster writes.

CLUSTERS = "/trtllm-disagg/"


def cluster_workers(cluster_name: str) -> str:
    """The prefix of TensorRT-LLM's `disagg_cluster` scheme."""
    return f"{CLUSTERS}{cluster_name}/workers/"


def registry(cluster_name: str | None) -> list[str]:
    """Every prefix that has a bearing on membership."""
    return [WORKERS, OURS] + ([] if cluster_name is None else [cluster_workers(cluster_name)])
