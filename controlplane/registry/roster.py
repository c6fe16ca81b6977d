"""The rules of membership, without I/O: from what the store holds to who takes requests.

`Roster.apply` takes one step of the store's history, in two passes. The first decodes each changed
key and notes which addresses it affects. The second chooses the one record that is the worker at
each of those addresses, and returns the differences as an `Update`.

An address can have several records, for instance when an engine restarts before its old lease runs
out. Evicted records are passed over. Of the rest, an agent's beats any other, then one whose key
exists beats a suspect, and then the newest wins.

A member leaves at once if its owner deleted its key on purpose or if it was evicted. If its key
merely vanished, it becomes a suspect and keeps its place until `Membership` gives up on it.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import quote

from msgspec.structs import replace

from controlplane.feeds.cache import CACHE_FEED_PATH
from controlplane.net.urls import host_and_port
from controlplane.registry import names, records
from controlplane.registry.records import Eviction, Leader, Malformed, MonitorTrouble, StateRecord
from controlplane.registry.store_copy import Absence, StoreCopy
from controlplane.registry.view import Departure, ServedName, Update
from controlplane.store import Changes, Entry, Store, keys
from controlplane.workers import Replica, Source, State, Worker

T = TypeVar("T")
Address = tuple[str, int]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerRecord:
    """One key in the store, and the worker that it describes."""

    key: str
    entry: Entry
    worker: Worker
    address: Address


@dataclass
class _PendingUpdate:
    """What the keys of the current step have changed so far."""

    addresses: set[Address] = field(default_factory=set)
    departures: dict[str, Departure] = field(default_factory=dict)
    replicas_changed: bool = False
    remembered: list[ServedName] = field(default_factory=list)
    forgotten: list[ServedName] = field(default_factory=list)


class Roster:
    """The cluster's members. `workers` has at most one of the `records` for each address."""

    def __init__(self) -> None:
        self.revision = 0
        self.workers: dict[str, Worker] = {}
        self.replicas: dict[str, Replica] = {}
        self.leader: Leader | None = None
        self.monitor_troubles: dict[str, MonitorTrouble] = {}
        self.evictions: dict[str, Eviction] = {}
        self.restorable: dict[str, Worker] = {}  # Evicted, with no agent to register them again.
        self.states: dict[str, State] = {}
        self.records: dict[str, WorkerRecord] = {}
        # Workers and replicas that are still members although their keys are gone, by key.
        self.suspects: dict[str, Worker | Replica] = {}
        self.store_copy = StoreCopy()
        self._ids_at: dict[Address, set[str]] = {}
        self._active_at: dict[Address, str] = {}
        self._drain_within: dict[str, float] = {}  # Goes with `states`.
        self._feeds_url: str | None = None
        self._just_left: set[str] = set()
        self._pending = _PendingUpdate()

    def apply(self, changes: Changes) -> Update:
        self.revision = changes.revision
        differences = self.store_copy.apply(changes)
        for key, change in differences.items():
            try:
                self._note(key, change)
            except Malformed as problem:
                log.warning("Skipping %s: %s", key, problem)
                self._note(key, Absence.UNEXPLAINED)
        # Only a monitor writes the epoch that reveals a wipe, but a wipe takes proxies' keys too.
        if self._pending.forgotten and not self.suspects.keys().isdisjoint(differences):
            self._pending.forgotten.clear()
        return self._finish_update()

    def presume(self, replicas: Iterable[Replica]) -> Update:
        """Start from replicas that were known before. They are suspects until their keys show."""
        for replica in replicas:
            self.replicas[replica.id] = self.suspects[keys.REPLICAS + replica.id] = replica
        self._pending.replicas_changed = True
        return self._finish_update()

    def give_up(self, key: str) -> Update:
        """Drop a suspect."""
        self._drop_suspect(key, Departure.VANISHED)
        return self._finish_update()

    def records_at_address_of(self, worker_id: str) -> list[WorkerRecord]:
        """Every record for this worker's address, its own included."""
        return [self.records[rival] for rival in self._ids_at[self.records[worker_id].address]]

    def is_outdated(self, record: WorkerRecord) -> bool:
        """Whether a later incarnation has registered at its address, in the same way."""
        rivals = (
            r for r in self.records_at_address_of(record.worker.id) if r.key not in self.suspects
        )
        return record.key not in self.suspects and any(
            rival.worker.source is record.worker.source and self._rank(rival) > self._rank(record)
            for rival in rivals
        )

    def worker_at(self, url: str) -> Worker | None:
        return self.workers.get(self._active_at.get(address_of(url), ""))

    # The first pass: decode each key.

    def _note(self, key: str, change: Entry | Absence) -> None:
        if not key.startswith(keys.OURS):
            self._note_record(key, change)
        elif key.startswith(keys.REPLICAS):
            self._note_replica(key, change)
        elif key.startswith(keys.EVICTED):
            self._note_eviction(key.removeprefix(keys.EVICTED), _decode(change, Eviction))
        elif key.startswith(keys.STATES) and key not in self.store_copy.lost:
            self._note_state(key.removeprefix(keys.STATES), _decode(change, StateRecord))
        elif key.startswith(keys.LEFT) and isinstance(change, Entry):
            self._drop_suspect(key.removeprefix(keys.LEFT), Departure.LEFT)
        elif key.startswith(keys.MONITORS):
            _assign(self.monitor_troubles, key, _decode(change, MonitorTrouble))
        elif key.startswith(keys.NAMES):
            self._note_name(names.name_in(key), change)
        elif key == keys.LEADER:
            self._note_leader(_decode(change, Leader))

    def _note_record(self, key: str, change: Entry | Absence) -> None:
        known = self.records.get(records.worker_id(key))
        if isinstance(change, Entry):
            if known and known.key != key:
                raise Malformed(f"its id is taken by {known.key}")
            worker = records.decode_worker(key, change.value)
            if known:
                self._remove(known)
            self._add(WorkerRecord(key, change, worker, address_of(worker.url)))
        elif known and known.key == key:
            self._pending.addresses.add(known.address)
            self._note_missing(key, known.worker, change)

    def _note_replica(self, key: str, change: Entry | Absence) -> None:
        replica_id = key.removeprefix(keys.REPLICAS)
        if isinstance(change, Entry):
            replica = records.decode_replica(key, change.value)
            self.suspects.pop(key, None)
            self._pending.replicas_changed |= replica != self.replicas.get(replica_id)
            self.replicas[replica_id] = replica
        elif replica_id in self.replicas:
            self._note_missing(key, self.replicas[replica_id], change)

    def _note_eviction(self, worker_id: str, eviction: Eviction | None) -> None:
        _assign(self.restorable, worker_id, _restorable(worker_id, eviction))
        _assign(self.evictions, worker_id, eviction)
        self._mark_changed(worker_id)
        if eviction and worker_id in self._just_left:  # Two halves of one transaction.
            self._pending.departures[worker_id] = Departure.EVICTED

    def _note_state(self, worker_id: str, state_record: StateRecord | None) -> None:
        _assign(self.states, worker_id, state_record.state if state_record else None)
        _assign(self._drain_within, worker_id, state_record.drain_within if state_record else None)
        self._mark_changed(worker_id)

    def _note_name(self, name: ServedName, change: Entry | Absence) -> None:
        if change is Absence.DELETED:
            self._pending.forgotten.append(name)
        elif _decode(change, names.NameRecord) and any(name):
            self._pending.remembered.append(name)

    def _note_leader(self, leader: Leader | None) -> None:
        self.leader = leader
        # Between leaders the feeds stay where they were, as the same monitor often returns.
        if leader and leader.url != self._feeds_url:
            self._feeds_url = leader.url
            self._pending.addresses.update(self._active_at)

    def _note_missing(self, key: str, member: Worker | Replica, absence: Absence) -> None:
        self.suspects[key] = member
        if absence is Absence.DELETED or keys.LEFT + key in self.store_copy.entries:
            self._drop_suspect(key, Departure.LEFT)

    def _drop_suspect(self, key: str, departure: Departure) -> None:
        member = self.suspects.pop(key, None)
        if isinstance(member, Replica):
            del self.replicas[member.id]
            self._pending.replicas_changed = True
        elif member:
            self._remove(self.records[member.id])
            if member.id in self.workers:
                self._pending.departures[member.id] = departure

    def _mark_changed(self, worker_id: str) -> None:
        if record := self.records.get(worker_id):
            self._pending.addresses.add(record.address)

    def _add(self, record: WorkerRecord) -> None:
        self.records[record.worker.id] = record
        self._ids_at.setdefault(record.address, set()).add(record.worker.id)
        self._pending.addresses.add(record.address)

    def _remove(self, record: WorkerRecord) -> None:
        del self.records[record.worker.id]
        self.suspects.pop(record.key, None)
        self._ids_at[record.address].remove(record.worker.id)
        if not self._ids_at[record.address]:
            del self._ids_at[record.address]
        self._pending.addresses.add(record.address)

    # The second pass: choose each address's worker.

    def _finish_update(self) -> Update:
        winners = {
            address: self._choose_record(address) for address in sorted(self._pending.addresses)
        }
        for address, winner in winners.items():
            self._remove_loser(address, winner)
        changed = [self._install(winner) for winner in winners.values() if winner]
        pending, self._pending = self._pending, _PendingUpdate()
        self._just_left = {id_ for id_, how in pending.departures.items() if how is Departure.LEFT}
        return Update(
            revision=self.revision,
            departures=pending.departures,
            workers=tuple(worker for worker in changed if worker),
            replicas=tuple(self.replicas.values()) if pending.replicas_changed else None,
            remembered=tuple(pending.remembered),
            forgotten=tuple(pending.forgotten),
        )

    def _choose_record(self, address: Address) -> WorkerRecord | None:
        """Choose the record that is the worker at this address, and drop suspects that lose."""
        rivals = [self.records[worker_id] for worker_id in self._ids_at.get(address, ())]
        eligible = [record for record in rivals if record.worker.id not in self.evictions]
        winner = max(eligible, key=self._rank, default=None)
        for record in rivals:
            if record is not winner:
                self._drop_suspect(record.key, Departure.REPLACED)
        return winner

    def _rank(self, record: WorkerRecord) -> tuple[bool, bool, int, str]:
        from_agent = record.worker.source is Source.AGENT
        return from_agent, record.key not in self.suspects, record.entry.created, record.key

    def _remove_loser(self, address: Address, winner: WorkerRecord | None) -> None:
        holder = self._active_at.get(address)
        if holder is None or (winner and winner.worker.id == holder):
            return
        del self._active_at[address], self.workers[holder]
        if holder in self.evictions:
            self._pending.departures[holder] = Departure.EVICTED
        self._pending.departures.setdefault(holder, Departure.REPLACED)

    def _install(self, record: WorkerRecord) -> Worker | None:
        """Make the record its address's worker. Returns the worker if it is new or has changed."""
        worker = self._with_agentless_fields(record.worker)
        if worker == self.workers.get(worker.id):
            return None
        self._active_at[record.address] = worker.id
        self.workers[worker.id] = worker
        return worker

    def _with_agentless_fields(self, worker: Worker) -> Worker:
        """Fill in what a worker without an agent cannot say for itself."""
        if worker.agent_url is not None:
            return worker
        if self._feeds_url and is_read_by_leader(worker):
            feed_url = f"{self._feeds_url}{CACHE_FEED_PATH}/{quote(worker.id, safe='')}"
            worker = replace(worker, feed_url=feed_url)
        state = self.states.get(worker.id, worker.state)
        within = self._drain_within.get(worker.id, worker.drain_within)
        return replace(worker, state=state, drain_within=within)


async def read_roster(store: Store, cluster_name: str | None = None) -> Roster:
    """The cluster as the store has it now."""
    roster = Roster()
    roster.apply(await store.read(keys.registry(cluster_name)))
    return roster


def is_read_by_leader(worker: Worker) -> bool:
    """Whether the leading monitor polls this worker's KV events, because it has no agent."""
    return worker.source is not Source.AGENT and worker.engine.can.poll_kv_events


def address_of(url: str) -> Address:
    host, port = host_and_port(url)
    return "127.0.0.1" if host == "localhost" else host, port


def _restorable(worker_id: str, eviction: Eviction | None) -> Worker | None:
    if eviction is None:
        return None
    worker = records.decode_worker(eviction.key, eviction.record.encode())
    if worker.id != worker_id:
        raise Malformed(f"it holds the record of {worker.id}")
    return None if worker.source is Source.AGENT else worker


def _decode(change: Entry | Absence, kind: type[T]) -> T | None:
    return records.decode(change.value, kind) if isinstance(change, Entry) else None


def _assign(mapping: dict[str, T], key: str, value: T | None) -> None:
    if value is None:
        mapping.pop(key, None)
    else:
        mapping[key] = value
