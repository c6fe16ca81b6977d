"""When a worker last made progress on a real request."""

from math import inf


class Progress:
    """Progress is output on a stream, or a whole answer with the status 200.

    Headers, comments, errors and health checks are not: an engine's HTTP server goes on sending
    those after the engine behind it has hung.
    """

    __slots__ = ("awaited_since", "made", "made_at")

    def __init__(self) -> None:
        self.made = False  # Since the last sweep. Setting it is all that a token costs.
        self.made_at = -inf  # As this replica saw it, or any of its peers.
        self.awaited_since = inf  # Since when some request has been waiting for the worker.

    def stalled_for(self, now: float) -> float:
        """For how long the worker has had work to do, and has shown none."""
        return 0.0 if self.made else max(0.0, now - max(self.made_at, self.awaited_since))

    def is_recent(self, now: float, within: float) -> bool:
        return self.made or now - self.made_at < within
