"""Meets the deadlines of drains: it finds the requests that would miss one, and starts their moves.

A worker's record gives the seconds that its drain has left, and they count from when this replica
reads it. Only a worker that serves again loses its deadline, so no rewrite of the record can put it
off. While no worker has one, nothing here runs.
"""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import NoReturn

from controlplane.registry.view import Update
from controlplane.workers import Role, State, Worker
from proxy.lifecycle.attempt import Attempt
from proxy.lifecycle.moves.move import Move, Mover, is_on_trial, why_not_movable
from proxy.lifecycle.moves.schedule import Schedule
from proxy.lifecycle.relays import StreamRelay
from proxy.lifecycle.states import FINISHED
from proxy.placement import Placer
from proxy.upstream.faults import Cause, WorkerFault
from proxy.upstream.pools import WorkerPools

log = logging.getLogger(__name__)

# A review looks at every open request. So reviews are frequent only near a deadline.
MIN_PERIOD, MAX_PERIOD, PERIOD_SHARE = 0.1, 1.0, 0.02
MOVE_SECONDS = 0.02  # What a move costs beside its prompt's tokens.
ACCEPTED_SECONDS = 0.3  # A worker that is busy, or does not like a request, has said so by then.
# After a move has failed. It doubles, since each try pauses the stream and may cost a prefill.
FIRST_PAUSE = 0.5


@dataclass
class _Tries:
    """What has been done for one attempt."""

    move: Move | None = None
    pause: float = FIRST_PAUSE
    not_before: float = 0.0
    said: str = ""  # The last reason that was logged.


class DrainDeadlines:
    def __init__(self, pools: WorkerPools, placer: Placer, mover: Mover) -> None:
        self._pools = pools
        self._placer = placer
        self._mover = mover
        self._schedules: dict[str, Schedule] = {}  # By worker id.
        self._tries: defaultdict[Attempt, _Tries] = defaultdict(_Tries)
        self._replicas = 1
        self._changed = asyncio.Event()

    def apply(self, update: Update) -> None:
        now = monotonic()
        if update.replicas is not None:
            self._replicas = max(1, len(update.replicas))
        for worker in update.workers:
            known = self._schedules.get(worker.id)
            if worker.state is not State.DRAINING:
                if self._schedules.pop(worker.id, None):
                    self._changed.set()
            elif (within := worker.drain_within) is not None and (
                known is None or now + within < known.deadline
            ):
                self._schedules[worker.id] = Schedule(max(0.0, within), now)
                self._changed.set()

    async def run(self) -> NoReturn:
        while True:
            self._changed.clear()
            now, period = monotonic(), None
            if self._schedules or self._tries:
                try:
                    self._review(now)
                except Exception:  # One loop serves every request, so it must not end.
                    log.exception("Could not review the requests of workers that are leaving")
                nearest = min((abs(s.deadline - now) for s in self._schedules.values()), default=0)
                period = min(max(PERIOD_SHARE * nearest, MIN_PERIOD), MAX_PERIOD)
            with suppress(TimeoutError):
                async with asyncio.timeout(period):
                    await self._changed.wait()

    def _review(self, now: float) -> None:
        # A worker that has left keeps its pool, and its deadline, while it has something open.
        for gone in self._schedules.keys() - {pool.worker.id for pool in self._pools}:
            del self._schedules[gone]
        sent_at = self._open_attempts()
        accepted = {
            id(attempt.sequence.timeline): attempt
            for attempt, when in sent_at.items()
            if now - when > ACCEPTED_SECONDS
        }
        leaving = {each: worker for each in sent_at if (worker := self._leaving_worker(each))}
        for attempt in self._tries.keys() - leaving.keys():
            # It has ended, or its worker is undrained, unless it is only between two legs.
            if self._leaving_worker(attempt) is None and (move := self._tries.pop(attempt).move):
                move.call_off()
        waiting: defaultdict[str, list[Attempt]] = defaultdict(list)
        for attempt, worker in leaving.items():
            schedule, move = self._schedules[worker.id], self._tries[attempt].move
            if move is not None and move.is_undecided:
                new = accepted.get(id(move.timeline))
                if new and schedule.is_last_call(now) and move.is_safe(new):
                    move.take_over()
            elif self._must_move(attempt, schedule, now):
                waiting[worker.id].append(attempt)
        for worker_id, attempts in waiting.items():
            attempts.sort(key=_prefill_seconds, reverse=True)
            # Every replica has moves to make, and off every worker that is leaving.
            ranks = self._prefill_ranks(attempts[0]) / (self._replicas * len(waiting))
            due = self._schedules[worker_id].due([*map(_prefill_seconds, attempts)], ranks, now)
            for attempt in attempts[:due]:
                self._start(attempt, leaving[attempt])

    def _open_attempts(self) -> dict[Attempt, float]:
        """Those that a drain may concern, with the time at which their latest leg was sent.

        Until its first token, an attempt also holds a worker on which it has nothing open.
        """
        sent_at: dict[Attempt, float] = {}
        for pool in self._pools:
            is_leaving = pool.worker.id in self._schedules
            for exchange in pool.exchanges:
                if isinstance(attempt := exchange.owner, Attempt) and (
                    is_leaving or not attempt.has_output or attempt.sequence.timeline.moves
                ):
                    sent_at[attempt] = max(exchange.sent_at, sent_at.get(attempt, 0.0))
        return sent_at

    def _leaving_worker(self, attempt: Attempt) -> Worker | None:
        """Of the workers that it holds, the one whose deadline comes first."""
        placement, schedules = attempt.placement, self._schedules
        legs = (placement.decode, placement.prefill)
        leaving = (leg.worker for leg in legs if leg and leg.is_held and leg.worker.id in schedules)
        return min(leaving, key=lambda worker: schedules[worker.id].deadline, default=None)

    def _must_move(self, attempt: Attempt, schedule: Schedule, now: float) -> bool:
        """Whether it may miss the deadline, and a move can be tried."""
        tries, sequence, relay = self._tries[attempt], attempt.sequence, attempt.relay
        if tries.move is not None and tries.move.failure is not None:
            self._note_obstacle(attempt, tries.move.failure)
            tries.move, tries.not_before, tries.pause = None, now + tries.pause, 2 * tries.pause
        is_taken = attempt.has_hedge or is_on_trial(attempt) or attempt.state >= FINISHED
        seconds = relay.seconds_left(attempt) if isinstance(relay, StreamRelay) else inf
        if is_taken or now < tries.not_before or schedule.ends_in_time(seconds, now):
            return False
        obstacle = why_not_movable(attempt)
        if not self._placer.can_place_without(sequence.request.model, sequence.routing, set()):
            obstacle = obstacle or "no other worker can take it"
        if obstacle and schedule.is_last_call(now):
            self._note_obstacle(attempt, obstacle)
        return obstacle is None

    def _start(self, attempt: Attempt, worker: Worker) -> None:
        if (room := attempt.sequence.request.account.room_for_hedge()) is None:
            self._note_obstacle(attempt, "this proxy has no memory or descriptors for a second leg")
            return
        reason = WorkerFault(worker, Cause.MOVED, "had to leave")
        self._tries[attempt].move = Move(self._mover, attempt, reason, room)

    def _prefill_ranks(self, attempt: Attempt) -> int:
        workers = self._placer.workers_of(attempt.sequence.request.model)
        able = (w for w in workers if w.state is State.SERVING and w.roles != (Role.DECODE,))
        return max(1, sum(worker.dp_ranks for worker in able))

    def _note_obstacle(self, attempt: Attempt, obstacle: str) -> None:
        tries = self._tries[attempt]
        if tries.said != obstacle:
            tries.said = obstacle
            request_id = attempt.sequence.request.id.decode(errors="replace")
            log.warning("Request %r stays on a worker that is leaving: %r", request_id, obstacle)


def _prefill_seconds(attempt: Attempt) -> float:
    """With nothing cached, at the speed of the rank that prefilled it before."""
    placement = attempt.placement
    tokens = placement.prompt_tokens + attempt.sequence.timeline.output_events
    return MOVE_SECONDS + tokens * (placement.prefill or placement.decode).target.prefill.per_token
