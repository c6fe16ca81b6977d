"""Deciding what to do about a pool, without I/O: a ledger and a situation in, a decision out.

The goal is the planner's advice within the operator's bounds. The advice is already damped, so it
is followed at once. Workers that are starting count towards it. A pool that is short first undoes
its drains, which is instant, and then orders starts. A pool that is over first cancels its newest
starts, and then drains. Without advice nothing is removed, and the lower bound is still kept.
"""

from dataclasses import dataclass

from controlplane.workers import State, Worker
from muster.autoscale import phases, victims
from muster.autoscale.ledger import Instance, Ledger, Phase
from muster.autoscale.phases import LEAST_PATIENCE, SETTLING, Books, Job, Situation

MAX_STARTS_AT_ONCE = 32  # Each is a process here, and a call to a cloud that limits their rate.


@dataclass(frozen=True)
class Decision:
    ledger: Ledger
    starts: int  # How many more instances to order.
    jobs: dict[str, Job]  # What should be running, by instance.
    notes: list[tuple[int, str]]  # For the log, each with its level.
    reason: str  # Why the goal is what it is.
    obstacle: str | None  # What keeps the pool from the advice, for as long as it does.


def decide(ledger: Ledger, seen: Situation) -> Decision:
    books = Books(ledger, seen.now)
    phases.observe(books, seen)
    sizing = _Sizing(books, seen)
    sizing.undo_drains()
    starts = sizing.grow()
    if seen.advice:
        sizing.shrink()
    sizing.stop_drained()
    phases.give_up_reused_addresses(books, seen)
    jobs = {
        instance.name: job
        for instance in books.ledger.instances.values()
        if (job := phases.job_for(instance, sizing.worker_on(instance), seen.now))
    }
    return Decision(books.ledger, starts, jobs, books.notes, sizing.reason, sizing.obstacle)


class _Sizing:
    def __init__(self, books: Books, seen: Situation) -> None:
        self._books, self._ledger, self._seen = books, books.ledger, seen
        least, most = seen.bounds
        desired = seen.advice.desired if seen.advice else 0
        self._goal = min(max(desired, least), most)
        self.reason = seen.advice.reason if seen.advice else "There is no advice for this pool"
        self.obstacle: str | None = None
        if desired < least:
            self.reason = f"--min is {least}. {self.reason}"
        elif desired > most:
            self.reason = f"--max is {most}, and {desired} are advised. {self.reason}"
            self.obstacle = f"More workers are advised than --max, which is {most}"

    def worker_on(self, instance: Instance) -> Worker | None:
        return self._seen.workers.get(instance.worker_id)

    def undo_drains(self) -> None:
        draining = [i for i in self._ledger.in_phase(Phase.DRAINING) if self._is_in_pool(i)]
        # Starts are not counted, as a worker that is there beats one that is on its way.
        short = self._goal - self._staying() if self._seen.advice else len(draining)
        for instance in sorted(draining, key=lambda i: -i.since)[: max(short, 0)]:
            why = self.reason if self._seen.advice else "There is no advice for this pool"
            self._books.note(f"Undoing the drain of {instance.worker_id}: {why}")
            self._books.move(instance, Phase.RETURNING)

    def grow(self) -> int:
        seen, ledger = self._seen, self._ledger
        lost = ledger.in_phase(Phase.LOST)
        arriving = self._arriving()
        expected = len(ledger.in_phase(Phase.STARTING)) + arriving
        may_return = sum(seen.now - instance.since < SETTLING for instance in lost)
        short = self._goal - self._staying() - expected - may_return
        if short <= 0 or seen.now < ledger.history.retry_at:
            return 0
        # Whatever has not been stopped yet is still paid for, and may hold the next one's GPUs.
        own = len(ledger.instances) - len(ledger.in_phase(Phase.HELD))
        others = sum(worker.state is State.SERVING for worker in phases.strangers(ledger, seen))
        room = seen.bounds.most - own - others - arriving
        if room < short:
            self.obstacle = "Instances that are lost or have yet to stop leave no room under --max"
            leaving = len(ledger.in_phase(Phase.DRAINING, Phase.STOPPING))
            self._make_room(lost[: max(short - room - leaving, 0)])
        return max(0, min(short, room, MAX_STARTS_AT_ONCE - len(seen.busy)))

    def shrink(self) -> None:
        goal = max(self._goal, 1)
        starting = sorted(self._ledger.in_phase(Phase.STARTING), key=lambda i: -i.since)
        for instance in starting[: max(self._staying() + len(starting) - goal, 0)]:
            if phases.may_be_a_stranger(instance, self._ledger, self._seen):
                self.obstacle = (
                    "A worker has joined that is not recognised as any instance's, "
                    "so no start is cancelled"
                )
            else:
                self._books.note(f"Cancelling the start of {instance.name}: {self.reason}")
                self._books.move(instance, Phase.STOPPING)
        if (surplus := sum(map(self._seen.pool.has, self._serving())) - goal) > 0:
            self._drain(surplus)

    def stop_drained(self) -> None:
        # While another drain is being undone, this worker may yet be needed in its place.
        if self._seen.advice and sum(map(self._seen.pool.has, self._serving())) >= self._goal:
            ready = self._ledger.in_phase(Phase.DRAINING)
        else:
            ready = [i for i in self._ledger.in_phase(Phase.DRAINING) if not self._is_in_pool(i)]
        for instance in ready:
            if (worker := self.worker_on(instance)) and worker.state is State.PARKED:
                self._books.note(f"{worker.id} is drained: stopping {instance.name}")
                self._books.move(instance, Phase.STOPPING)

    def _drain(self, count: int) -> None:
        ours = {i.worker_id: i for i in self._ledger.in_phase(Phase.SERVING) if self._is_in_pool(i)}
        serving = self._serving()
        # The ledger may have been written with another driver, whose instances ours cannot stop.
        stoppable = ours.keys() & self._seen.survey.instance_of.keys()
        candidates = (worker for worker in serving if worker.id in stoppable)
        chosen = victims.choose(count, candidates, serving, self._seen.loads)
        for worker in chosen:
            load = self._seen.loads.get(worker.id)
            has = load and f" ({load.requests} requests, {load.cached_tokens or 0} cached tokens)"
            self._books.note(
                f"Draining {worker.id}{has or ''} to reach {self._goal}: {self.reason}"
            )
            self._books.move(ours[worker.id], Phase.DRAINING)
        if len(chosen) < count:
            self.obstacle = (
                "There are more workers than advised, but the rest are not this driver's to stop, "
                "or are the last with some adapter or partner"
            )

    def _arriving(self) -> int:
        """Others' starts are waited for, unless they may be the workers that we cannot place."""
        seen = self._seen
        patience = phases.patience(self._ledger.history, seen.start_timeout)
        recent = sum(seen.now - started < patience for started in seen.survey.arriving)
        return max(recent - len(phases.strangers(self._ledger, seen)), 0)

    def _make_room(self, lost: list[Instance]) -> None:
        for instance in lost:
            if self._seen.now - max(instance.since, self._seen.acting_since) > LEAST_PATIENCE:
                self._books.note(f"Stopping {instance.name}, which has no worker, to make room")
                self._books.move(instance, Phase.STOPPING)

    def _serving(self) -> list[Worker]:
        """The cluster's workers that serve, and that no order of ours is about to change."""
        changing = self._ledger.in_phase(Phase.DRAINING, Phase.RETURNING, Phase.STOPPING)
        ids = {instance.worker_id for instance in changing}
        workers = self._seen.workers.values()
        return [w for w in workers if w.state is State.SERVING and w.id not in ids]

    def _staying(self) -> int:
        """How many of the pool's workers serve, or are about to serve again."""
        returning = sum(map(self._is_in_pool, self._ledger.in_phase(Phase.RETURNING)))
        return sum(map(self._seen.pool.has, self._serving())) + returning

    def _is_in_pool(self, instance: Instance) -> bool:
        worker = self.worker_on(instance)
        return worker is not None and self._seen.pool.has(worker)
