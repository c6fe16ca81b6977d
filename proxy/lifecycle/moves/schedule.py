"""When the moves off one worker start. It has no clock and does no I/O.

Most answers end long before their token limit, and a move costs a prefill. So moves start as late
as they safely can, and a request that ends meanwhile has cost nothing. The last part of the notice
is a reserve, for the moves to prove themselves and for another try. Before it they are spaced so
that they take only a share of the other workers' time. If the notice is too short for that, they
are spread over what there is.
"""

from collections.abc import Sequence

RESERVE_SHARE = 0.25  # Of the notice.
MIN_RESERVE = 3.0  # For a queue, a prefill and a first token, unless that is most of the notice.
MAX_RESERVE_SHARE = 0.6
PREFILL_SHARE = 0.5  # The rest of the other workers' time is for the requests that they get anyway.
# A request is left alone if it should end this far before the deadline, as a share of the reserve.
FINISH_MARGIN = 0.2
# A move with nothing to show takes over this long before it. A load report takes up to 0.2 s.
LAST_CALL = 0.6


class Schedule:
    def __init__(self, within: float, now: float) -> None:
        self.deadline = now + within
        self._reserve = min(max(RESERVE_SHARE * within, MIN_RESERVE), MAX_RESERVE_SHARE * within)
        self._next_start: float | None = None

    def ends_in_time(self, seconds: float, now: float) -> bool:
        return now + seconds < self.deadline - FINISH_MARGIN * self._reserve

    def is_last_call(self, now: float) -> bool:
        return now > self.deadline - LAST_CALL

    def due(self, prefills: Sequence[float], ranks: float, now: float) -> int:
        """How many requests start now, from the first on.

        `prefills` has the seconds that each would take, longest first. `ranks` are there for them.
        """
        started, total = 0, sum(prefills)
        for seconds in prefills:
            # A prefill cannot be shared among ranks, so the longest adds its whole time.
            spare = self.deadline - self._reserve - seconds - now
            gap_per_second = 1 / (PREFILL_SHARE * ranks)
            if spare > total * gap_per_second:
                self._next_start = None
                break
            start = now if self._next_start is None else self._next_start
            if start > now and spare > 0:
                break
            window = max(0.0, spare + now - start)
            self._next_start = start + seconds * min(gap_per_second, window / total)
            started, total = started + 1, total - seconds
        else:
            self._next_start = None
        return started
