"""The life of an instance, without I/O: how what is seen, and the end of a job, change its phase.

    STARTING -> SERVING -> DRAINING -> STOPPING -> forgotten
                   ^          |
                   +----- RETURNING

A start that fails or is cancelled goes straight to STOPPING. An instance whose worker someone else
drains is HELD, and one whose worker vanishes is LOST. Either serves again when its worker does.

A phase says what is wanted, and `job_for` gives the job that gets there. Jobs can be repeated, so
an autoscaler that takes over simply runs those that the ledger calls for. The exception is a
start, which is run once, just after it was recorded. Its successor only waits for the worker.
"""

import logging
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from enum import StrEnum

from msgspec.structs import replace

from controlplane.overview.overview import WorkerRow
from controlplane.planning.plan import Advice
from controlplane.registry.roster import address_of
from controlplane.workers import State, Worker
from muster.autoscale.drivers.driver import Survey
from muster.autoscale.ledger import History, Instance, Ledger, Phase
from muster.autoscale.pools import Bounds, Pool

START_TIMEOUT = 1800.0  # The largest models take some 20 minutes to download and load.
PATIENCE_FACTOR = 3  # Times the slowest recent start, which leaves room for a cold disk.
LEAST_PATIENCE = 60.0  # Even quick starts are sometimes held up for this long.
STARTS_REMEMBERED = 8  # Few enough to follow a change of image or model.
# Agents write their records again within this time after a blip, or an outage of the store.
SETTLING = 15.0
LINGERING = 120.0  # A worker that is still registered this long after its stop is stopped again.
# Between failures. The longest still notices within minutes that a cloud has capacity again.
FIRST_PAUSE, LONGEST_PAUSE = 5.0, 300.0
STOPS_IN_DOUBT = 3  # Most commands fail when told to stop what does not exist.


class Job(StrEnum):
    START = "start"
    DRAIN = "drain"
    UNDRAIN = "undrain"
    STOP = "stop"


@dataclass(frozen=True)
class Outcome:
    name: str
    job: Job
    error: str | None = None
    address: str = ""


@dataclass(frozen=True, kw_only=True)
class Situation:
    """All that is known of a pool at one moment, apart from its ledger."""

    pool: Pool
    bounds: Bounds
    now: float
    acting_since: float  # It equals `now` in the first step after the lock was taken.
    advice: Advice | None
    workers: Mapping[str, Worker]  # The whole cluster's, by id.
    survey: Survey
    parked_urls: Set[str] = frozenset()  # Of the instances whose address has a parked mark.
    loads: Mapping[str, WorkerRow] = field(default_factory=dict)
    busy: Set[str] = frozenset()  # Instances whose start or stop is running.
    start_timeout: float = START_TIMEOUT


class Books:
    """A copy of a ledger that is being changed, and the lines for the log that say why."""

    def __init__(self, ledger: Ledger, now: float) -> None:
        self.ledger = ledger.copy()
        self.notes: list[tuple[int, str]] = []
        self.now = now

    def note(self, text: str, level: int = logging.INFO) -> None:
        self.notes.append((level, text))

    def put(self, instance: Instance) -> Instance:
        self.ledger.instances[instance.name] = instance
        return instance

    def move(self, instance: Instance, phase: Phase) -> None:
        self.put(replace(instance, phase=phase, since=self.now, done=False, attempts=0, retry_at=0))

    def forget(self, instance: Instance) -> None:
        del self.ledger.instances[instance.name]

    def start_failed(self, why: str) -> None:
        """Starts that fail during the same pause count as one."""
        history = self.ledger.history
        if self.now >= history.retry_at:
            retry_at = self.now + _pause(history.failures)
            history = replace(history, failures=history.failures + 1, retry_at=retry_at)
            self.ledger.history = history
        wait = history.retry_at - self.now
        self.note(f"{why}. Nothing is started for {wait:.0f} s", logging.ERROR)


def patience(history: History, start_timeout: float) -> float:
    """How long a start may take. Failures double it, in case starts have simply become slower."""
    if not history.startup_seconds:
        return start_timeout
    usual = max(LEAST_PATIENCE, PATIENCE_FACTOR * max(history.startup_seconds))
    return min(start_timeout, _doubled(usual, history.failures))


def job_for(instance: Instance, worker: Worker | None, now: float) -> Job | None:
    if instance.done or now < instance.retry_at:
        return None
    if instance.phase is Phase.STOPPING:
        return Job.STOP
    if worker and instance.phase is Phase.RETURNING:
        return Job.UNDRAIN
    if worker and instance.phase is Phase.DRAINING and worker.state is not State.PARKED:
        return Job.DRAIN
    return None


def record(books: Books, outcome: Outcome) -> None:
    """Take in the end of a job. The instance may have moved on while it ran."""
    instance = books.ledger.instances.get(outcome.name)
    if instance is None:
        return
    if outcome.job is Job.START:
        failed = outcome.error is not None and not instance.worker_id
        instance = books.put(replace(instance, address=outcome.address, may_not_exist=failed))
        if failed and instance.phase is Phase.STARTING:
            books.start_failed(f"Cannot start {instance.name}: {outcome.error}")
            books.move(instance, Phase.STOPPING)
        elif outcome.error:
            books.note(f"The start of {instance.name} failed: {outcome.error}", logging.WARNING)
    elif (outcome.job, instance.phase) == (Job.DRAIN, Phase.DRAINING):
        if outcome.error:  # The order may have arrived all the same, so it has to be taken back.
            books.note(f"Cannot drain {instance.worker_id}: {outcome.error}", logging.WARNING)
            books.move(instance, Phase.RETURNING)
            books.put(replace(books.ledger.instances[instance.name], retry_at=books.now + SETTLING))
    elif (outcome.job, instance.phase) in {
        (Job.UNDRAIN, Phase.RETURNING),
        (Job.STOP, Phase.STOPPING),
    }:
        _record_attempt(books, instance, outcome)


def _record_attempt(books: Books, instance: Instance, outcome: Outcome) -> None:
    if outcome.error is None:
        books.put(replace(instance, done=True, since=books.now))
        return
    problem = f"Cannot {outcome.job} {instance.name}: {outcome.error}"
    if instance.may_not_exist and instance.attempts + 1 >= STOPS_IN_DOUBT:
        books.note(f"{problem}. Giving up, since it may not exist", logging.ERROR)
        books.forget(instance)
        return
    pause = _pause(instance.attempts)
    books.note(f"{problem}. Trying again in {pause:.0f} s", logging.ERROR)
    books.put(replace(instance, attempts=instance.attempts + 1, retry_at=books.now + pause))


def workers_by_instance(ledger: Ledger, seen: Situation) -> dict[str, list[Worker]]:
    """A worker stays with the instance that it was first seen on, since addresses are reused."""
    known = {i.worker_id: i.name for i in ledger.instances.values() if i.worker_id}
    found: dict[str, list[Worker]] = {}
    for worker_id, name in {**seen.survey.instance_of, **known}.items():
        if worker := seen.workers.get(worker_id):
            found.setdefault(name, []).append(worker)
    return found


def strangers(ledger: Ledger, seen: Situation) -> list[Worker]:
    """The pool's workers that are on none of the driver's instances."""
    placed = {w.id for workers in workers_by_instance(ledger, seen).values() for w in workers}
    return [w for w in seen.workers.values() if seen.pool.has(w) and w.id not in placed]


def may_be_a_stranger(instance: Instance, ledger: Ledger, seen: Situation) -> bool:
    """Whether a start may have joined unrecognised.

    Once one has been recognised, all will be. The exception is a start that was to print its
    worker's address, which is lost if the autoscaler that ran it has gone.
    """
    lacks_address = not instance.address and any(i.address for i in ledger.instances.values())
    in_doubt = lacks_address or not ledger.history.startup_seconds
    return in_doubt and len(strangers(ledger, seen)) > instance.strangers


def observe(books: Books, seen: Situation) -> None:
    """Bring each instance's phase into line with its worker, and adopt the driver's others."""
    found = workers_by_instance(books.ledger, seen)
    for name, workers in found.items():
        if name not in books.ledger.instances and any(map(seen.pool.has, workers)):
            books.put(Instance(name=name, phase=Phase.SERVING, since=seen.now))
    for instance in list(books.ledger.instances.values()):
        match found.get(instance.name, []):
            case []:
                _without_worker(books, instance, seen)
            case [worker]:
                latest = replace(instance, worker_id=worker.id, url=worker.url, may_not_exist=False)
                _with_worker(books, books.put(latest), worker, seen)
            case several if instance.phase is not Phase.HELD:
                why = f"it has {len(several)} workers, and a stop would end them all"
                books.note(f"Leaving {instance.name} alone: {why}", logging.WARNING)
                books.move(instance, Phase.HELD)


def give_up_reused_addresses(books: Books, seen: Situation) -> None:
    """Or the stop of an instance that has no worker would hit the next one at its address."""
    found = workers_by_instance(books.ledger, seen)
    expected = (instance.location for instance in books.ledger.in_phase(Phase.STARTING))
    taken = {address_of(url) for url in (*expected, *(w.url for w in seen.workers.values())) if url}
    for instance in list(books.ledger.instances.values()):
        is_empty = instance.name not in found and instance.phase is not Phase.STARTING
        if is_empty and instance.location and address_of(instance.location) in taken:
            books.note(f"The address of {instance.name} now belongs to another worker")
            books.put(replace(instance, url="", address="", may_not_exist=True))


def _with_worker(books: Books, instance: Instance, worker: Worker, seen: Situation) -> None:
    serves = worker.state is State.SERVING
    match instance.phase:
        case Phase.STARTING:
            _arrived(books, instance, worker, seen)
        case Phase.SERVING | Phase.LOST if not serves:
            books.note(f"Leaving {worker.id} alone, since someone else has drained it")
            books.move(instance, Phase.HELD)
        case Phase.SERVING if not seen.pool.has(worker):
            books.note(f"{instance.name} now belongs to {Pool(worker.model, worker.role_name)}")
            books.forget(instance)
        case Phase.HELD | Phase.LOST if serves:
            books.move(instance, Phase.SERVING)
        # The agent's answer can come before the store's word that the worker serves.
        case Phase.RETURNING if instance.done and (serves or seen.now - instance.since > SETTLING):
            books.move(instance, Phase.SERVING if serves else Phase.HELD)
        case Phase.STOPPING if serves and instance.name not in seen.busy:
            books.note(f"{instance.name} was to stop, but {worker.id} serves on it")
            books.move(instance, Phase.SERVING)
        case Phase.STOPPING if instance.done and seen.now - instance.since > LINGERING:
            books.note(f"{worker.id} has outlived the stop of {instance.name}", logging.WARNING)
            books.move(instance, Phase.STOPPING)


def _arrived(books: Books, instance: Instance, worker: Worker, seen: Situation) -> None:
    if worker.state is not State.SERVING:
        why = f"{instance.name} came up drained, and is left alone until `muster undrain`"
        books.start_failed(why)
        books.move(instance, Phase.HELD)
    elif not seen.pool.has(worker):
        other = Pool(worker.model, worker.role_name)
        books.start_failed(f"{instance.name} came up as a worker of {other}, and is removed")
        books.move(instance, Phase.DRAINING)
    else:
        times = books.ledger.history.startup_seconds
        took = round(seen.now - instance.since, 1)
        if seen.now > seen.acting_since:  # Otherwise it came while nobody was looking.
            times = (*times, max(took, 0.0))[-STARTS_REMEMBERED:]
        books.ledger.history = History(times)
        books.note(f"{worker.id} serves on {instance.name}, {took:.0f} s after it was ordered")
        books.move(instance, Phase.SERVING)


def _without_worker(books: Books, instance: Instance, seen: Situation) -> None:
    age = seen.now - instance.since
    settled = seen.now - seen.acting_since >= SETTLING
    overdue = settled and age > patience(books.ledger.history, seen.start_timeout)
    death = seen.survey.dead.get(instance.name)
    match instance.phase:
        case Phase.STARTING if overdue and may_be_a_stranger(instance, books.ledger, seen):
            books.note(
                f"No worker is known to be on {instance.name}, but one has joined that may be. "
                "So it is not stopped: see that new workers can be recognised",
                logging.ERROR,
            )
            books.forget(instance)
        case Phase.STARTING if overdue or death:
            why = death or f"it has no worker after {age:.0f} s"
            books.start_failed(f"Giving up on {instance.name}: {why}")
            books.move(instance, Phase.STOPPING)
        case Phase.SERVING | Phase.HELD | Phase.LOST if instance.url in seen.parked_urls:
            if instance.phase is not Phase.HELD:
                books.move(instance, Phase.HELD)
        case Phase.SERVING | Phase.HELD:
            books.note(f"{instance.name} has lost its worker", logging.WARNING)
            books.move(instance, Phase.LOST)
        case Phase.LOST if overdue or (death and age > SETTLING):
            books.note(f"Stopping {instance.name}, which has had no worker for {age:.0f} s")
            books.move(instance, Phase.STOPPING)
        case Phase.DRAINING | Phase.RETURNING if settled:
            books.note(f"Stopping {instance.name}, whose drained worker has gone")
            books.move(instance, Phase.STOPPING)
        case Phase.STOPPING if instance.done:
            books.note(f"{instance.name} has stopped")
            books.forget(instance)


def _pause(failures: int) -> float:
    return min(LONGEST_PAUSE, _doubled(FIRST_PAUSE, failures))


def _doubled(seconds: float, times: int) -> float:
    return seconds * (1 << min(times, 20))  # Far past any limit, and short of an overflow.
