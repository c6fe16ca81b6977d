"""The ways a request can fail. Each contract reports them in its own engine's manner."""


class Refused(Exception):
    """The request is turned away before any work is done."""

    def __init__(self, message: str, status: int = 400, *, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param  # The field at fault, for the engines that name it.


class EngineFailed(Exception):
    """The request was accepted, and then could not be finished."""


class TransferFailed(EngineFailed):
    """The KV cache did not get from one worker to the other."""


class HandoffMisused(TransferFailed):
    """A hand-off was used twice, or for another prompt: always the caller's mistake."""


class Cut(Exception):
    """The connection is to be dropped where it stands."""
