"""Turns a pool's need, which is a noisy fraction, into a count of workers that stays put.

The count rises as soon as the need passes it. It falls only once the need has stayed clearly below
a smaller count for a hold, and then to what the worst moment of that hold needed. A pool that has
to take a worker back soon after learns to wait longer.
"""

from math import ceil, exp

import msgspec

from controlplane.planning.tuning import (
    ASSUMED_STARTUP,
    CANCEL_SLACK,
    CORRECTION_SECONDS,
    HOLD_STARTUPS,
    MAX_PATIENCE,
    MAX_WORKERS,
    MIN_HOLD,
    PATIENCE_HOLDS,
    REGRET_HOLDS,
    SLACK,
)


class Pool(msgspec.Struct):
    """What the planner remembers of the workers of one model and role. Times are in seconds."""

    desired: int
    current: int = 0
    reason: str = ""
    startup: float = ASSUMED_STARTUP
    correction: float = 1.0  # Its workers have shown to be this many times slower than their costs.
    unchanged_for: float = 0.0
    short_for: float = 0.0  # With fewer workers than desired.
    spare_for: float = 0.0  # With a need that fewer would meet.
    spare_peak: float = 0.0  # The highest need of that time.
    patience: float = 1.0  # What its shortest hold is multiplied by.
    regrets_for: float = 0.0  # The time left in which a rise shows the last fall to be too soon.

    @property
    def hold(self) -> float:
        return max(self.patience * MIN_HOLD, HOLD_STARTUPS * self.startup)

    @property
    def is_followed(self) -> bool:
        """False if nobody starts the workers that it desires, or nobody can."""
        return self.short_for < 2 * self.startup + MIN_HOLD

    def note(self, current: int, seconds: float) -> None:
        self.unchanged_for = self.unchanged_for + seconds if current == self.current else 0.0
        self.short_for = self.short_for + seconds if current < self.desired else 0.0
        self.regrets_for = max(0.0, self.regrets_for - seconds)
        self.patience = 1 + (self.patience - 1) * exp(-seconds / (PATIENCE_HOLDS * self.hold))
        self.correction **= exp(-seconds / CORRECTION_SECONDS)
        if current < self.current and self.spare_for:  # A spare worker has gone by itself.
            self.desired = min(self.desired, max(1, current, ceil(self.spare_peak)))
        self.current = current

    def raise_to(self, need: float) -> None:
        if need > self.desired:
            self.desired = ceil(min(need, MAX_WORKERS))
            if self.regrets_for:
                self.patience, self.regrets_for = min(2 * self.patience, MAX_PATIENCE), 0.0

    def keep(self) -> None:
        self.spare_for = self.spare_peak = 0.0

    def lower_to(self, need: float, seconds: float) -> None:
        """`need` is the most that it may truly be, given the forecast's doubt."""
        need *= 1 + SLACK
        peak = max(self.spare_peak, need)
        if max(1, ceil(need)) >= self.desired:
            self.keep()
            return
        self.spare_for, self.spare_peak = self.spare_for + seconds, peak
        if self.spare_for >= self.hold:
            self.desired, self.regrets_for = max(1, ceil(peak)), REGRET_HOLDS * self.hold
            self.keep()
        elif self.spare_for >= self.patience * MIN_HOLD:
            self._cancel_starts(need)

    def _cancel_starts(self, need: float) -> None:
        """This can be regretted too, or a load that comes in waves would never see a start end."""
        kept = max(self.current, ceil(need * (1 + CANCEL_SLACK)), 1)
        if kept < self.desired:
            self.desired, self.regrets_for = kept, REGRET_HOLDS * self.hold
            self.spare_peak = min(self.spare_peak, kept - 1)
