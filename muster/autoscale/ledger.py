"""What an autoscaler knows of a pool. It is kept in the store, for whichever one acts next.

An *instance* is what a driver starts and stops: a container, a machine or a job, with one worker
on it. Each has a key of its own, so that no write grows with the pool.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from urllib.parse import quote, unquote

import msgspec

from controlplane.net.urls import base_url
from controlplane.registry import records
from controlplane.store import Entry, Put, Store, keys
from muster.autoscale.pools import Pool


class Phase(StrEnum):
    STARTING = "starting"
    SERVING = "serving"
    HELD = "held"  # Someone else drained its worker, or it has several. It is left alone.
    LOST = "lost"  # Its worker has left the registry, and may yet return.
    DRAINING = "draining"
    RETURNING = "returning"  # Its drain is being undone.
    STOPPING = "stopping"


class Instance(msgspec.Struct, frozen=True, kw_only=True):
    name: str  # As its driver knows it.
    phase: Phase
    since: float  # When the phase began, in seconds since 1970.
    done: bool = False  # Whether the phase's job has succeeded.
    attempts: int = 0  # How often that job has failed,
    retry_at: float = 0.0  # and when it may be tried again.
    worker_id: str = ""  # Of its latest worker, like the next.
    url: str = ""
    address: str = ""  # Where its worker will be, if the driver said so.
    strangers: int = 0  # How many of the pool's workers were not the driver's when it was ordered.
    may_not_exist: bool = False  # Its start failed, or its address has gone to another worker.

    @property
    def location(self) -> str:
        """The URL at which its worker was last seen or is expected, if either is known."""
        return self.url or (self.address and base_url(self.address))


class History(msgspec.Struct, frozen=True):
    startup_seconds: tuple[float, ...] = ()  # From the order until it served, for the latest few.
    failures: int = 0  # Rounds of starts that have failed since one last succeeded.
    retry_at: float = 0.0  # No start is ordered before this time.


@dataclass
class Ledger:
    instances: dict[str, Instance] = field(default_factory=dict)
    history: History = field(default_factory=History)

    def copy(self) -> "Ledger":
        return Ledger(dict(self.instances), self.history)

    def in_phase(self, *phases: Phase) -> list[Instance]:
        return [instance for instance in self.instances.values() if instance.phase in phases]


async def read_ledger(store: Store, pool: Pool) -> Ledger | None:
    return decode_ledger(pool, (await store.read([_prefix(pool)])).entries)


def decode_ledger(pool: Pool, among: Mapping[str, Entry | None]) -> Ledger | None:
    """None if there is none. Raises `Malformed`, since acting on a part of one could leak."""
    prefix = _prefix(pool)
    entries = {key: entry for key, entry in among.items() if key.startswith(prefix)}
    if not entries:
        return None
    history = entries.pop(prefix, None)
    instances = (records.decode(entry.value, Instance) for entry in entries.values() if entry)
    return Ledger(
        {instance.name: instance for instance in instances},
        records.decode(history.value, History) if history else History(),
    )


def changes(pool: Pool, stored: Ledger | None, ledger: Ledger) -> dict[str, Put | None]:
    """The writes that turn the stored ledger into this one."""
    old, new = _by_key(pool, stored) if stored else {}, _by_key(pool, ledger)
    puts = {key: Put(records.encode(value)) for key, value in new.items() if old.get(key) != value}
    return {**puts, **dict.fromkeys(old.keys() - new.keys())}


def pools_with_instances(stored_keys: Iterable[str]) -> set[Pool]:
    paths = (key.split("/")[2:] for key in stored_keys if key.startswith(keys.INSTANCES))
    return {Pool(unquote(path[1]), path[0]) for path in paths if len(path) == 3 and path[2]}


def _by_key(pool: Pool, ledger: Ledger) -> dict[str, msgspec.Struct]:
    prefix = _prefix(pool)
    instances = {prefix + name: instance for name, instance in ledger.instances.items()}
    return {prefix: ledger.history, **instances}


def _prefix(pool: Pool) -> str:
    return f"{keys.INSTANCES}{pool.role}/{quote(pool.model, safe='')}/"
