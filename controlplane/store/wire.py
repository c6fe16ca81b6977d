"""What the built-in store's server and its clients say to each other, as JSON."""

import msgspec

from controlplane.store.contract import Put

PATH = "/store/v1"

# A watch is a line of JSON for each step, and an empty line when there has been none for a while.
HEARTBEAT_PERIOD = 2.0
SILENCE_TIMEOUT = 3 * HEARTBEAT_PERIOD

LEASE_LOST_STATUS = 410
FULL_STATUS = 507


class Prefixes(msgspec.Struct):
    prefixes: list[str]


class Commit(msgspec.Struct):
    writes: dict[str, Put | None]
    expect: dict[str, bytes | None]


class Grant(msgspec.Struct):
    ttl: int


class LeaseId(msgspec.Struct):
    lease: int
