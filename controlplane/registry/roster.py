"""The rules of membership, without I/O: from what the store holds to who takes requests."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import quote

from msgspec.structs import replace

from controlplane.feeds.cache import CACHE_FEED_PATH
from controlplane.net.urls import host_and_port
from controlplane.registry import records
from controlplane.registry.records import Eviction, Leader, Malformed, Marking, MonitorTrouble
from controlplane.registry.store_copy import Absence, Mirror
from controlplane.registry.view import Departure, Update
from controlplane.store import Changes, Entry, Store, keys
from controlplane.workers import Replica, Source, State, Worker

T = TypeVar("T")
Address = tuple[str, int]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Record:
    """A key's claim that some worker is at some address."""

    key: str
    entry: Entry
    worker: Worker
    address: Address


@dataclass
class _Step:
    """What one step has disturbed so far."""

    addresses: set[Address] = field(default_factory=set)
    departures: dict[str, Departure] = field(default_factory=dict)
    replicas_changed: bool = False


class Roster:
    """Of the records for an address, at most one stands for it, and only that one is a worker."""

    def __init__(self) -> None:
        self.revision = 0
        self.workers: dict[str, Worker] = {}
        self.replicas: dict[str, Replica] = {}
        self.leader: Leader | None = None
        self.monitor_troubles: dict[str, MonitorTrouble] = {}
        self.evictions: dict[str, Eviction] = {}
        self.restorable: dict[str, Worker] = {}  # The evicted that have no agent to return them.
        self.states: dict[str, State] = {}
        self.records: dict[str, Record] = {}
        # Workers and replicas that are still members although their keys are gone, by key.
        self.suspects: dict[str, Worker | Replica] = {}
        self.mirror = Mirror()
        self._claims: dict[Address, set[str]] = {}
        self._standing: dict[Address, str] = {}
        self._feeds_url: str | None = None
        self._just_left: set[str] = set()
        self._step = _Step()

    def apply(self, changes: Changes) -> Update:
        self.revision = changes.revision
        for key, change in self.mirror.apply(changes).items():
            try:
                self._note(key, change)
            except Malformed as problem:
                log.warning("Skipping %s: %s", key, problem)
                self._note(key, Absence.UNEXPLAINED)
        return self._conclude()

    def presume(self, replicas: Iterable[Replica]) -> Update:
        """Start from replicas that were known before. They are suspects until their keys show."""
        for replica in replicas:
            self.replicas[replica.id] = self.suspects[keys.REPLICAS + replica.id] = replica
        self._step.replicas_changed = True
        return self._conclude()

    def give_up(self, key: str) -> Update:
        """Drop a suspect."""
        self._dismiss(key, Departure.VANISHED)
        return self._conclude()

    def claims(self, worker_id: str) -> list[Record]:
        """Every record for this worker's address, its own included."""
        return [self.records[rival] for rival in self._claims[self.records[worker_id].address]]

    def is_outdated(self, record: Record) -> bool:
        """Whether a later incarnation has registered at its address, in the same way."""
        rivals = (r for r in self.claims(record.worker.id) if r.key not in self.suspects)
        return record.key not in self.suspects and any(
            rival.worker.source is record.worker.source and self._rank(rival) > self._rank(record)
            for rival in rivals
        )

    def standing_at(self, url: str) -> Worker | None:
        return self.workers.get(self._standing.get(address_of(url), ""))

    # Taking in one key.

    def _note(self, key: str, change: Entry | Absence) -> None:
        if not key.startswith(keys.OURS):
            self._note_record(key, change)
        elif key.startswith(keys.REPLICAS):
            self._note_replica(key, change)
        elif key.startswith(keys.EVICTED):
            self._note_eviction(key.removeprefix(keys.EVICTED), _decode(change, Eviction))
        elif key.startswith(keys.STATES) and key not in self.mirror.lost:
            self._note_state(key.removeprefix(keys.STATES), _decode(change, Marking))
        elif key.startswith(keys.LEFT) and isinstance(change, Entry):
            self._dismiss(key.removeprefix(keys.LEFT), Departure.LEFT)
        elif key.startswith(keys.MONITORS):
            _assign(self.monitor_troubles, key, _decode(change, MonitorTrouble))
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
            self._add(Record(key, change, worker, address_of(worker.url)))
        elif known and known.key == key:
            self._step.addresses.add(known.address)
            self._miss(key, known.worker, change)

    def _note_replica(self, key: str, change: Entry | Absence) -> None:
        replica_id = key.removeprefix(keys.REPLICAS)
        if isinstance(change, Entry):
            replica = records.decode_replica(key, change.value)
            self.suspects.pop(key, None)
            self._step.replicas_changed |= replica != self.replicas.get(replica_id)
            self.replicas[replica_id] = replica
        elif replica_id in self.replicas:
            self._miss(key, self.replicas[replica_id], change)

    def _note_eviction(self, worker_id: str, eviction: Eviction | None) -> None:
        _assign(self.restorable, worker_id, _restorable(worker_id, eviction))
        _assign(self.evictions, worker_id, eviction)
        self._disturb(worker_id)
        if eviction and worker_id in self._just_left:  # Two halves of one transaction.
            self._step.departures[worker_id] = Departure.EVICTED

    def _note_state(self, worker_id: str, marking: Marking | None) -> None:
        _assign(self.states, worker_id, marking.state if marking else None)
        self._disturb(worker_id)

    def _note_leader(self, leader: Leader | None) -> None:
        self.leader = leader
        # Between leaders the feeds stay where they were, as the same monitor often returns.
        if leader and leader.url != self._feeds_url:
            self._feeds_url = leader.url
            self._step.addresses.update(self._standing)

    def _miss(self, key: str, member: Worker | Replica, absence: Absence) -> None:
        self.suspects[key] = member
        if absence is Absence.DELETED or keys.LEFT + key in self.mirror.entries:
            self._dismiss(key, Departure.LEFT)

    def _dismiss(self, key: str, departure: Departure) -> None:
        member = self.suspects.pop(key, None)
        if isinstance(member, Replica):
            del self.replicas[member.id]
            self._step.replicas_changed = True
        elif member:
            self._remove(self.records[member.id])
            if member.id in self.workers:
                self._step.departures[member.id] = departure

    def _disturb(self, worker_id: str) -> None:
        if record := self.records.get(worker_id):
            self._step.addresses.add(record.address)

    def _add(self, record: Record) -> None:
        self.records[record.worker.id] = record
        self._claims.setdefault(record.address, set()).add(record.worker.id)
        self._step.addresses.add(record.address)

    def _remove(self, record: Record) -> None:
        del self.records[record.worker.id]
        self.suspects.pop(record.key, None)
        self._claims[record.address].remove(record.worker.id)
        if not self._claims[record.address]:
            del self._claims[record.address]
        self._step.addresses.add(record.address)

    # Working out what a step means.

    def _conclude(self) -> Update:
        winners = {address: self._judge(address) for address in sorted(self._step.addresses)}
        for address, winner in winners.items():
            self._unseat(address, winner)
        changed = [self._seat(winner) for winner in winners.values() if winner]
        step, self._step = self._step, _Step()
        self._just_left = {id_ for id_, how in step.departures.items() if how is Departure.LEFT}
        return Update(
            revision=self.revision,
            departures=step.departures,
            workers=tuple(worker for worker in changed if worker),
            replicas=tuple(self.replicas.values()) if step.replicas_changed else None,
        )

    def _judge(self, address: Address) -> Record | None:
        """The record that stands for an address. Suspects that lose get no second chance."""
        claims = [self.records[worker_id] for worker_id in self._claims.get(address, ())]
        eligible = [record for record in claims if record.worker.id not in self.evictions]
        winner = max(eligible, key=self._rank, default=None)
        for record in claims:
            if record is not winner:
                self._dismiss(record.key, Departure.REPLACED)
        return winner

    def _rank(self, record: Record) -> tuple[bool, bool, int, str]:
        from_agent = record.worker.source is Source.AGENT
        return from_agent, record.key not in self.suspects, record.entry.created, record.key

    def _unseat(self, address: Address, winner: Record | None) -> None:
        holder = self._standing.get(address)
        if holder is None or (winner and winner.worker.id == holder):
            return
        del self._standing[address], self.workers[holder]
        if holder in self.evictions:
            self._step.departures[holder] = Departure.EVICTED
        self._step.departures.setdefault(holder, Departure.REPLACED)

    def _seat(self, record: Record) -> Worker | None:
        """Returns the worker if it is new, or has changed."""
        worker = self._completed(record.worker)
        if worker == self.workers.get(worker.id):
            return None
        self._standing[record.address] = worker.id
        self.workers[worker.id] = worker
        return worker

    def _completed(self, worker: Worker) -> Worker:
        """Fill in what a worker without an agent cannot say for itself."""
        if worker.agent_url is not None:
            return worker
        if self._feeds_url and is_read_by_leader(worker):
            feed_url = f"{self._feeds_url}{CACHE_FEED_PATH}/{quote(worker.id, safe='')}"
            worker = replace(worker, feed_url=feed_url)
        return replace(worker, state=self.states.get(worker.id, worker.state))


async def read_roster(store: Store, cluster_name: str | None = None) -> Roster:
    """The cluster as the store has it now."""
    roster = Roster()
    roster.apply(await store.read(keys.registry(cluster_name)))
    return roster


def is_read_by_leader(worker: Worker) -> bool:
    """Whether the leading monitor reads this worker's KV events, for want of an agent."""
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
