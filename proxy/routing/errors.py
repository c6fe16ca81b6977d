"""Why a request cannot be placed. Each message is fit to show to a client."""


class Refusal(Exception):
    """Routing will not place the request."""


class UnknownModel(Refusal):
    def __init__(self, served: list[str]) -> None:
        super().__init__(f"no such model; this cluster serves {', '.join(served)}")
        self.served = served


class NotReady(Refusal):
    """The model lacks workers for now."""


class Unservable(Refusal):
    """The model has workers, but none of the kind that this request needs."""


class QueueFull(Refusal):
    def __init__(self, retry_after: int) -> None:
        super().__init__("too many requests are waiting for prefill")
        self.retry_after = retry_after  # Whole seconds, as the header needs.
