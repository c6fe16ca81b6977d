"""Why a request cannot be placed. Each message is fit to show to a client."""

from enum import StrEnum
from math import ceil

from proxy.routing.tuning import MAX_RETRY_AFTER

MAX_LISTED = 32  # A cluster may have thousands of adapters, which `/v1/models` lists.


class Refusal(Exception):
    """Routing will not place the request."""


class UnknownModel(Refusal):
    def __init__(self, served: list[str], what: str = "model") -> None:
        more = f" and {len(served) - MAX_LISTED} more" if len(served) > MAX_LISTED else ""
        listed = ", ".join(served[:MAX_LISTED]) or "no model by name"
        super().__init__(f"no such {what}; this cluster serves {listed}{more}")
        self.served = served


class NotReady(Refusal):
    """The model lacks workers for now."""


class Unservable(Refusal):
    """The model has workers, but none of the kind that this request needs."""


class Shortage(StrEnum):
    """What an overloaded model lacks. It is a label of the metrics."""

    QUEUE = "queue"  # Places in the queue.
    PREFILL = "prefill"  # Time to compute the prompt before its first token is due.
    DECODE = "decode"  # Room for one more answer, within the ITL target and the KV cache.


_SHORTAGES = {
    Shortage.QUEUE: "too many requests are waiting for prefill",
    Shortage.PREFILL: "the cluster is overloaded: no worker could begin the answer in time",
    Shortage.DECODE: "the cluster is overloaded: no worker has room for another answer",
}


class Overloaded(Refusal):
    def __init__(self, shortage: Shortage, retry_after: float) -> None:
        super().__init__(_SHORTAGES[shortage])
        self.shortage = shortage
        self.retry_after = max(1, ceil(min(retry_after, MAX_RETRY_AFTER)))  # In whole seconds.


class QueueFull(Overloaded):
    def __init__(self, retry_after: float) -> None:
        super().__init__(Shortage.QUEUE, retry_after)
