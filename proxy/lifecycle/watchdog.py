"""A replica's own judgement of its workers, which needs neither etcd nor a monitor.

A worker is judged by its progress on real requests, from any replica. While it makes some, nothing
happens here. When it has had work and shown none for a while, it may be frozen, wedged behind a
green `/health`, or just busy with long answers that are not streamed. An investigation then runs
two checks to tell which:

- Health probes find a frozen worker. One failure stops new work, and two move its open requests.
- A canary, a request for four tokens, finds a wedged one. A busy worker answers it, and that is
  progress. If it goes unanswered, new work stops first, and then the open requests are rescued.

A worker whose batch is full cannot answer a canary either, so a rescue must cost a healthy answer
nothing. A request that is not streamed stays open while a hedge runs elsewhere, and the first
answer wins. It is cut only once the longest answer that the worker owes could have had a whole
`--silence-timeout` for each token, or after `LONGEST_STALL`. Any progress ends the investigation.
"""

import asyncio
import logging
from dataclasses import dataclass, field
from time import monotonic
from typing import NoReturn

from controlplane.health.probes import Prober
from controlplane.health.rules import FAILURES_TO_DIE, ProbeResult, Timing
from controlplane.tasks import TaskPerKey, alongside
from controlplane.workers import Role, State
from proxy.budget import Account, Budget
from proxy.lifecycle.attempt import Attempt
from proxy.lifecycle.canary import TOKENS, NoCanaryFits, needs_partner, send_canary
from proxy.placement import Placer
from proxy.protocol.errors import NoRoom
from proxy.upstream.faults import Cause, WorkerFault
from proxy.upstream.pool import ConnectionPool
from proxy.upstream.pools import SWEEP_SECONDS, WorkerPools

log = logging.getLogger(__name__)

PROBES = Timing(interval=1.0)
# Probes start this long before the canary, and it has this long before they can cut anything.
PROBE_LEAD_SECONDS = 5.0
CANARY_LEAD_SECONDS = 3.0
# In silence timeouts: ten minutes, after which OpenAI's clients have given up anyway.
LONGEST_STALL = 60
ASKS_PER_SILENCE = 4  # For a canary that fails at once.

_STUCK = "makes no progress on any request"


@dataclass
class _Investigation:
    began: float
    findings: dict[str, str] = field(default_factory=dict)  # By the probes, and by the canary.
    # The partners with which a canary has failed. None stands for one that needed no partner.
    failed_with: set[ConnectionPool | None] = field(default_factory=set)
    prefill: float = 0.0  # The seconds that the latest canary was allowed for prompts ahead of it.
    time_is_up: bool = False  # A canary has had all of its time, so requests are being rescued.


class Watchdog:
    def __init__(self, pools: WorkerPools, placer: Placer, budget: Budget) -> None:
        self._pools = pools
        self._placer = placer
        self._budget = budget
        self._settings = pools.settings
        self._silence = silence = pools.settings.silence_timeout
        self._probe_after = max(silence / 2, silence - PROBE_LEAD_SECONDS)
        self._investigations: dict[ConnectionPool, _Investigation] = {}

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as group:
            tasks = TaskPerKey(group, self._investigate)
            while True:
                await asyncio.sleep(SWEEP_SECONDS)
                now = monotonic()
                tasks.match({pool for pool in self._pools if self._is_in_doubt(pool, now)})

    def _is_in_doubt(self, pool: ConnectionPool, now: float) -> bool:
        """A suspect stays in doubt after its requests have moved, so no client has to test it."""
        investigation = self._investigations.get(pool)
        if (
            investigation
            and (investigation.findings or investigation.failed_with)
            and self._is_serving(pool)
        ):
            return not pool.progress.is_recent(now, now - investigation.began)
        return pool.progress.stalled_for(now) > self._probe_after

    async def _investigate(self, pool: ConnectionPool) -> NoReturn:
        investigation = self._investigations[pool] = _Investigation(monotonic())
        try:
            async with alongside(self._probe(pool), self._keep_rescuing(pool, investigation)):
                await asyncio.sleep(self._silence - self._probe_after)
                while True:
                    # Streams that have begun keep their own deadlines.
                    if _unstarted(pool) or investigation.findings or investigation.failed_with:
                        await self._test(pool, investigation)
                    await asyncio.sleep(self._silence / ASKS_PER_SILENCE)
        finally:
            del self._investigations[pool]
            if investigation.findings:
                self._placer.suspect(pool.worker.id, None)

    async def _probe(self, pool: ConnectionPool) -> NoReturn:
        failures = 0
        with Prober(pool.worker.url, self._settings.worker_api_key) as prober:
            while True:
                answer = await prober.ask(PROBES.timeout)
                finding = f"makes no progress, and {prober.finding}"
                if answer is not ProbeResult.UNASKED:
                    self._note(pool, "probes", None if answer is ProbeResult.WELL else finding)
                # A server that is shutting down refuses connections, and finishes what it has.
                failures = failures + 1 if answer.is_silence or answer is ProbeResult.UNWELL else 0
                stalled_for = pool.progress.stalled_for(monotonic())
                if (
                    failures >= FAILURES_TO_DIE
                    and stalled_for > self._silence + CANARY_LEAD_SECONDS
                ):
                    for exchange in pool.awaited:
                        exchange.fault(Cause.SILENT, finding)
                await asyncio.sleep(PROBES.interval)

    async def _test(self, pool: ConnectionPool, investigation: _Investigation) -> None:
        """One canary's time. If the worker answers, the whole investigation is cancelled."""
        partner = self._partner_for(pool, investigation)
        investigation.prefill = self._longest_prefill(pool, partner)
        try:
            async with alongside(self._keep_asking(pool, partner)):
                await asyncio.sleep(self._silence)
                self._weigh(pool, partner, investigation)
                await asyncio.sleep(self._silence + investigation.prefill)
                self._weigh(pool, partner, investigation)
                investigation.time_is_up = True
        except (NoCanaryFits, NoRoom) as obstacle:  # Then its silence proves nothing.
            investigation.failed_with.clear()
            investigation.time_is_up = False
            self._note(pool, "canary", None)
            if isinstance(obstacle, NoCanaryFits):
                await asyncio.sleep(LONGEST_STALL * self._silence)

    async def _keep_asking(self, pool: ConnectionPool, partner: ConnectionPool | None) -> None:
        if partner is None and needs_partner(pool.worker):
            return
        account = Account(self._budget)
        try:
            while True:
                await send_canary(pool, partner, account)
                await asyncio.sleep(self._silence / ASKS_PER_SILENCE)
        finally:
            account.close()

    def _weigh(
        self, pool: ConnectionPool, partner: ConnectionPool | None, investigation: _Investigation
    ) -> None:
        """Each leg of a dual dispatch also hangs if its partner does, so that takes more proof."""
        now, alone = monotonic(), not needs_partner(pool.worker)
        if alone or (partner is not None and not self._is_suspected(partner)):
            investigation.failed_with.add(partner)
        if (
            alone
            or len(investigation.failed_with) > 1
            or (partner is not None and partner.progress.is_recent(now, now - investigation.began))
        ):
            self._note(pool, "canary", _STUCK)

    async def _keep_rescuing(self, pool: ConnectionPool, investigation: _Investigation) -> NoReturn:
        """Again and again, since another worker, or room for a hedge, may turn up at any time."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            if investigation.time_is_up:
                self._rescue(pool, investigation)

    def _rescue(self, pool: ConnectionPool, investigation: _Investigation) -> None:
        attempts, to_blame, now = _unstarted(pool), "canary" in investigation.findings, monotonic()
        detail = _STUCK if to_blame else f"or its partner {_STUCK}"
        tokens = max(
            [TOKENS, *(each.sequence.routing.max_tokens or LONGEST_STALL for each in attempts)]
        )
        allowed = investigation.prefill + self._silence * min(tokens, LONGEST_STALL)
        stalled_for, has_room = pool.progress.stalled_for(now), True
        for attempt in attempts:
            sequence, age = attempt.sequence, now - attempt.sequence.timeline.placed
            overdue = not sequence.request.stream and min(stalled_for, age) > allowed
            is_due = age > self._silence and now > attempt.rescue_after
            may_leave = to_blame if sequence.request.stream else has_room
            if attempt.has_hedge or not (overdue or (is_due and may_leave)):
                continue
            fault = WorkerFault(pool.worker, Cause.SILENT, detail)
            if not self._has_alternative(attempt, pool, to_blame):
                attempt.rescue_after = now + self._silence / ASKS_PER_SILENCE
                if overdue:
                    attempt.fail(fault.client_error)
            elif overdue or sequence.request.stream:
                attempt.fail(fault)  # A stream has no token yet, and so nothing to lose.
            else:
                has_room = attempt.start_hedge(attempt, fault)

    def _has_alternative(self, attempt: Attempt, pool: ConnectionPool, to_blame: bool) -> bool:
        """A stream gives up its place to move, so it goes to no worker that has failed it."""
        sequence = attempt.sequence
        stuck = {pool.worker.id} if to_blame else attempt.awaited_workers
        failed = sequence.routing.avoid | sequence.routing.suspects
        excluded = stuck | failed if sequence.request.stream else stuck
        return self._placer.can_place_without(sequence.request.model, sequence.routing, excluded)

    def _longest_prefill(self, pool: ConnectionPool, partner: ConnectionPool | None) -> float:
        """The canary also waits for the prompts ahead of it, though not for ever."""
        seconds = sum(
            self._placer.longest_prefill(leg.worker.id, (a.placement for a in _unstarted(leg)))
            for leg in filter(None, (pool, partner))
        )
        return min(seconds, self._settings.first_token_timeout)

    def _partner_for(
        self, pool: ConnectionPool, investigation: _Investigation
    ) -> ConnectionPool | None:
        """Of the workers that it can exchange KV blocks with, a new one that looks well."""
        ours, now = pool.worker, monotonic()
        if not needs_partner(ours):
            return None
        partners = (
            other
            for other in self._pools
            if self._is_serving(other)
            and other.worker.role not in (ours.role, Role.AGGREGATED)
            and other.worker.pairs_with(ours)
            and ("" in (other.worker.model, ours.model) or other.worker.model == ours.model)
        )
        return min(
            partners,
            key=lambda other: (
                self._is_suspected(other),
                other in investigation.failed_with,
                other.progress.stalled_for(now),
            ),
            default=None,
        )

    def _is_suspected(self, pool: ConnectionPool) -> bool:
        return pool in self._investigations and bool(self._investigations[pool].findings)

    def _is_serving(self, pool: ConnectionPool) -> bool:
        return self._pools.is_present(pool) and pool.worker.state is State.SERVING

    def _note(self, pool: ConnectionPool, source: str, finding: str | None) -> None:
        findings = self._investigations[pool].findings
        if finding is None:
            findings.pop(source, None)
        else:
            if not findings:
                log.warning("Giving %s no new work, because it %s", pool.worker.id, finding)
            findings[source] = finding
        self._placer.suspect(pool.worker.id, next(iter(findings.values()), None))


def _unstarted(pool: ConnectionPool) -> list[Attempt]:
    """Clients' requests that have no token to show: waiting for the first, or not streamed."""
    owners = (exchange.owner for exchange in pool.awaited)
    return [owner for owner in owners if isinstance(owner, Attempt) and not owner.has_output]
