"""The limits feed: how much of each limited tenant's allowance one proxy replica has taken.

Counts are absolute, so a snapshot after a break counts nothing twice.
"""

from typing import Annotated

import msgspec

from controlplane.feeds.load import Finite

LIMITS_FEED_PATH = "/feeds/limits"

MAX_REPORT_BYTES = 16 << 20  # Room for 10,000 tenants that have been busy for a whole minute.

Count = Annotated[int, msgspec.Meta(ge=0)]


class Spending(msgspec.Struct, array_like=True, gc=False):
    """The tokens that were charged in one second of the replica's clock."""

    second: int
    lapses_in: Finite  # Replicas share no clock.
    tokens: Count


class Reservation(msgspec.Struct, array_like=True, gc=False):
    """A request that is about to be admitted, unless an earlier one takes its room."""

    arrived: Finite  # Seconds since 1970. It only sets an order, so clocks need not agree.
    tokens: Count


class TenantUse(msgspec.Struct, array_like=True):
    requests: Count = 0  # Those that are open.
    reservations: list[Reservation] = []  # All of them, each time.
    spendings: list[Spending] = []  # In a delta, only those that have changed.


class LimitsReport(msgspec.Struct):
    """A snapshot, or a delta that names only the tenants whose use has changed."""

    tenants: dict[str, TenantUse] = {}
