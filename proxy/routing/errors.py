"""Why a request cannot be placed. Each message is fit to show to a client."""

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


class QueueFull(Refusal):
    def __init__(self, retry_after: int) -> None:
        super().__init__("too many requests are waiting for prefill")
        self.retry_after = retry_after  # Whole seconds, as the header needs.
