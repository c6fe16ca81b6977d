"""A monitor's health checks: of workers, which may die, and of evicted ones, which may recover.

Each worker has a task that probes it once an interval. No worker is evicted on this monitor's word
alone while there is a proxy to ask, so a round has four steps:

- `Witnesses.cross_check` probes the worker, and has some proxies repeat a probe that could get it
  evicted.
- `_verdict` weighs the findings. It takes the most favourable, and decides whether our own failure
  was the fault of our network.
- `health.step` is given that result, with the time at which the worker's requests last made
  progress. When most workers are silent at once, it is told to wait longer.
- If the worker now counts as dead, it is evicted.

An evicted worker that has an agent is registered again by that agent. One that has none is probed
here until it is well, and then its record is restored.
"""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from math import inf
from typing import NoReturn

from controlplane.feeds.activity import Activity
from controlplane.health import rules as health
from controlplane.health.probes import Prober
from controlplane.health.rules import Finding, Health, Observation, ProbeResult
from controlplane.health.witness import CrossCheck, NoFinding, Witnesses
from controlplane.monitor.evictions import Evictor
from controlplane.monitor.reachability import Reachability
from controlplane.store import StoreError
from controlplane.tasks import TaskPerKey

log = logging.getLogger(__name__)

WorkerKey = tuple[str, str]  # A worker's id and URL.

# A stock worker writes its key before it listens, so eviction and recovery are part of its start.
_RECOVERY_INTERVAL = 1.0

# Workers take their turns in this many batches an interval. Waking the event loop for each one
# costs more than its probe does.
_BATCHES = 10

# First probes do not wait their turn, since a new leader is already a lease late. A thousand
# connections are spread over this long.
_FIRST_PROBE_WITHIN = 0.5

_REPORT_LAG = 0.5  # From a worker's last token to the load report that counts it.


@dataclass(frozen=True)
class _Verdict:
    finding: Finding
    our_fault: bool = False  # Whether our own probe failed for a reason that is not the worker's.


class HealthChecker:
    def __init__(
        self,
        group: asyncio.TaskGroup,
        evictor: Evictor,
        activity: Activity,
        witnesses: Witnesses,
        reachability: Reachability,
        timing: health.Timing,
        worker_api_key: str | None,
    ) -> None:
        self._roster = evictor.roster
        self._evictor = evictor
        self._activity = activity
        self._witnesses = witnesses
        self._reachability = reachability
        self._timing = timing
        self._api_key = worker_api_key
        self._living = TaskPerKey(group, self._check_living)
        self._evicted = TaskPerKey(group, self._check_evicted)
        self._silent: set[str] = set()
        self._silent_in_use: set[str] = set()
        self._in_charge = False

    def review(self, *, in_charge: bool) -> None:
        """Start and stop tasks to match the roster.

        An isolated monitor probes even while another is in charge, to learn when it can stand for
        election again.
        """
        self._in_charge = in_charge
        living = self._roster.workers if in_charge or self._reachability.isolated else {}
        evicted = self._roster.restorable if in_charge else {}
        self._living.match({(w.id, w.url) for w in living.values()})
        self._evicted.match({(w.id, w.url) for w in evicted.values()})

    async def _check_living(self, worker_key: WorkerKey) -> NoReturn:
        worker_id, url = worker_key
        state = Health(alive=True)
        phase = random.randrange(_BATCHES) / _BATCHES * self._timing.interval
        await asyncio.sleep(random.uniform(0, min(_FIRST_PROBE_WITHIN, self._timing.interval)))
        try:
            with Prober(url, self._api_key) as prober:
                while True:
                    asked_at = time.monotonic()
                    if self._in_charge:
                        state = await self._check_once(worker_id, prober, state)
                    else:
                        state = Health(alive=True)
                        await prober.ask(self._timing.timeout)
                        known = worker_id in self._reachability.cut_off
                        self._reachability.note(worker_id, prober.finding, our_fault=known)
                    await prober.rest(self._pause(asked_at, phase))
        finally:
            self._forget_silence(worker_id)
            self._reachability.forget(worker_id)

    async def _check_evicted(self, worker_key: WorkerKey) -> NoReturn:
        worker_id, url = worker_key
        state, consulted_at = Health(alive=False), -inf
        with Prober(url, self._api_key) as prober:
            while True:
                asked_at, timeout = time.monotonic(), self._timing.timeout
                # It may stay dead for ever, so proxies are asked less often than we probe.
                if state.alive or state.streak or asked_at - consulted_at >= self._timing.interval:
                    consulted_at = asked_at
                    seen = await self._witnesses.cross_check(
                        prober, worker_id, timeout, suspect=True
                    )
                    result = seen.finding.result
                else:
                    result = await prober.ask(timeout)
                observation = Observation(result, asked_at)
                state = health.step(state, observation, time.monotonic(), self._timing)
                if state.alive and result is ProbeResult.WELL and await self._restore(worker_id):
                    state = Health(alive=False)
                await asyncio.sleep(min(_RECOVERY_INTERVAL, self._timing.interval))

    def _pause(self, asked_at: float, phase: float) -> float:
        """The time until this worker's next turn, or 0 if its last probe overran the interval."""
        interval, now = self._timing.interval, time.monotonic()
        pause = (phase - now) % interval
        if pause < interval / _BATCHES / 2:  # The timer fired early, and this is the turn just had.
            pause += interval
        return 0 if now - asked_at >= interval else pause

    async def _check_once(self, worker_id: str, prober: Prober, state: Health) -> Health:
        """Probe a worker once, and evict it if that shows it dead."""
        activity, asked_at = self._activity.of(worker_id), time.monotonic()
        suspect = state != Health(alive=True) or worker_id in self._reachability.cut_off
        seen = await self._witnesses.cross_check(
            prober, worker_id, self._timing.timeout, suspect=suspect
        )
        verdict = await self._verdict(worker_id, seen, state.since if state.streak else asked_at)
        self._reachability.note(worker_id, seen.own, our_fault=verdict.our_fault)
        result = verdict.finding.result
        self._count_silence(worker_id, result)
        doubtful = self._is_doubtful(seen)
        observation = Observation(result, asked_at, activity.progressed_at, doubtful)
        state = health.step(state, observation, time.monotonic(), self._timing)
        if not state.alive and await self._evict(worker_id, verdict.finding):
            return Health(alive=True)  # Its agent may have it back at once.
        return state

    async def _verdict(self, worker_id: str, seen: CrossCheck, failing_since: float) -> _Verdict:
        """Which finding to go by. `UNASKED` leaves the worker's health as it was."""
        undecided = Finding(ProbeResult.UNASKED)
        match seen.own.result, seen.theirs:
            case _, Finding(result=ProbeResult.WELL):
                return _Verdict(seen.finding, our_fault=True)
            case _ if seen.own.is_reply:  # That is the worker's own word.
                return _Verdict(seen.finding)
            case _, NoFinding.OUT_OF_REACH:
                return _Verdict(undecided, our_fault=True)
            case _, Finding(result=ProbeResult.UNASKED):
                return _Verdict(undecided)
            case ProbeResult.REFUSED, NoFinding.NO_WITNESS if await self._stays_in_use(worker_id):
                return _Verdict(undecided, our_fault=True)
            case ProbeResult.UNREACHABLE, NoFinding.NO_WITNESS:
                progressed_at = self._activity.of(worker_id).progressed_at
                return _Verdict(seen.own, our_fault=progressed_at > failing_since + _REPORT_LAG)
        return _Verdict(seen.finding)

    def _is_in_use(self, worker_id: str) -> bool:
        idle_for = time.monotonic() - self._activity.of(worker_id).progressed_at
        return idle_for < self._timing.patience or self._activity.has_requests(worker_id)

    async def _stays_in_use(self, worker_id: str) -> bool:
        """Whether proxies go on using a worker that has just refused our connection.

        This stands in for a second opinion, which proxies of release 0.1.0 cannot give. A worker
        that was really killed would lose their requests.
        """
        if not self._is_in_use(worker_id):
            return False
        activity, refused_at = self._activity.of(worker_id), time.monotonic()
        await asyncio.sleep(2 * _REPORT_LAG)
        progresses = activity.progressed_at > refused_at + _REPORT_LAG
        return progresses or self._activity.has_requests(worker_id)

    def _is_doubtful(self, seen: CrossCheck) -> bool:
        """Whether a worker's silence may have another cause than its death.

        When most workers are silent, only a proxy's finding rules out our own network. Even that
        does not rule out overload, in which workers accept connections and go on with their
        requests, but health checks hang everywhere.
        """
        overload = seen.finding.result is ProbeResult.SILENT and bool(self._silent_in_use)
        return self._most_are_silent() and (overload or not isinstance(seen.theirs, Finding))

    def _count_silence(self, worker_id: str, result: ProbeResult) -> None:
        before = self._most_are_silent()
        self._forget_silence(worker_id)
        if result.is_silence:
            self._silent.add(worker_id)
        if result is ProbeResult.SILENT and self._is_in_use(worker_id):
            self._silent_in_use.add(worker_id)
        if self._most_are_silent() and not before:
            log.warning("Most workers are silent. The fault may be here, so evictions may wait")

    def _forget_silence(self, worker_id: str) -> None:
        self._silent.discard(worker_id)
        self._silent_in_use.discard(worker_id)

    def _most_are_silent(self) -> bool:
        return len(self._silent) > max(1, len(self._roster.workers) / 2)

    async def _evict(self, worker_id: str, finding: Finding) -> bool:
        if (
            finding.result in (ProbeResult.WELL, ProbeResult.UNASKED)
            or worker_id not in self._roster.workers
        ):
            return False
        return await _attempt(f"evict {worker_id}", self._evictor.evict(worker_id, str(finding)))

    async def _restore(self, worker_id: str) -> bool:
        if worker_id not in self._roster.restorable:
            return False
        return await _attempt(f"restore {worker_id}", self._evictor.restore(worker_id))


async def _attempt(doing: str, transaction: Awaitable[bool]) -> bool:
    """Try a transaction once. By the time the store is back, a later probe may know better."""
    try:
        return await transaction
    except StoreError as error:
        log.warning("Cannot %s yet: %s", doing, error)
        return False
