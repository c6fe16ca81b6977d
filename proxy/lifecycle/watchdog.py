"""A replica's own judgement of its workers, which needs neither etcd nor a monitor.

A worker is judged by its progress on real requests, from any replica. While it makes some, nothing
happens here. When it has had work and shown none for a while, it may be frozen, wedged behind a
green `/health`, or just busy with long answers that are not streamed. Two inquiries tell which:

- Health probes find a frozen worker. One failure stops new work, and two move its open requests.
- A canary, a request for four tokens, finds a wedged one. A busy worker answers it, and that is
  progress. If it goes unanswered, new work stops first, and then the open requests are rescued.

A worker whose batch is full cannot answer a canary either, so a rescue must cost a healthy answer
nothing. A request that is not streamed stays open while a copy runs elsewhere, and the first answer
wins. It is cut only once the longest answer that the worker owes could have had a whole
`--silence-timeout` for each token, or after `LONGEST_LULL`. Any progress ends both inquiries.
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
LONGEST_LULL = 60
ASKS_PER_SILENCE = 4  # For a canary that fails at once.

_STUCK = "makes no progress on any request"


@dataclass
class _Inquiry:
    began: float
    findings: dict[str, str] = field(default_factory=dict)  # By the probes, and by the canary.
    # The partners with which a canary has failed. None stands for one that needed no partner.
    failed_with: set[ConnectionPool | None] = field(default_factory=set)
    prefill: float = 0.0  # The seconds that the latest canary was allowed for prompts ahead of it.
    time_is_up: bool = False  # A canary has had all of its time, so requests are being rescued.


class Watchdog:
    def __init__(self, links: WorkerPools, placer: Placer, budget: Budget) -> None:
        self._links = links
        self._placer = placer
        self._budget = budget
        self._settings = links.settings
        self._silence = silence = links.settings.silence_timeout
        self._probe_after = max(silence / 2, silence - PROBE_LEAD_SECONDS)
        self._inquiries: dict[ConnectionPool, _Inquiry] = {}

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as group:
            tasks = TaskPerKey(group, self._inquire)
            while True:
                await asyncio.sleep(SWEEP_SECONDS)
                now = monotonic()
                tasks.match({link for link in self._links if self._is_in_doubt(link, now)})

    def _is_in_doubt(self, link: ConnectionPool, now: float) -> bool:
        """A suspect stays in doubt after its requests have moved, so no client has to test it."""
        inquiry = self._inquiries.get(link)
        if inquiry and (inquiry.findings or inquiry.failed_with) and self._is_serving(link):
            return not link.progress.is_recent(now, now - inquiry.began)
        return link.progress.lull(now) > self._probe_after

    async def _inquire(self, link: ConnectionPool) -> NoReturn:
        inquiry = self._inquiries[link] = _Inquiry(monotonic())
        try:
            async with alongside(self._probe(link), self._keep_rescuing(link, inquiry)):
                await asyncio.sleep(self._silence - self._probe_after)
                while True:
                    # Streams that have begun keep their own deadlines.
                    if _unstarted(link) or inquiry.findings or inquiry.failed_with:
                        await self._test(link, inquiry)
                    await asyncio.sleep(self._silence / ASKS_PER_SILENCE)
        finally:
            del self._inquiries[link]
            if inquiry.findings:
                self._placer.suspect(link.worker.id, None)

    async def _probe(self, link: ConnectionPool) -> NoReturn:
        failures = 0
        with Prober(link.worker.url, self._settings.worker_api_key) as prober:
            while True:
                answer = await prober.ask(PROBES.timeout)
                finding = f"makes no progress, and {prober.finding}"
                if answer is not ProbeResult.UNASKED:
                    self._note(link, "probes", None if answer is ProbeResult.WELL else finding)
                # A server that is shutting down refuses connections, and finishes what it has.
                failures = failures + 1 if answer.is_silence or answer is ProbeResult.UNWELL else 0
                lull = link.progress.lull(monotonic())
                if failures >= FAILURES_TO_DIE and lull > self._silence + CANARY_LEAD_SECONDS:
                    for exchange in link.awaited:
                        exchange.fault(Cause.SILENT, finding)
                await asyncio.sleep(PROBES.interval)

    async def _test(self, link: ConnectionPool, inquiry: _Inquiry) -> None:
        """One canary's time. If the worker answers, the whole inquiry is cancelled."""
        partner = self._partner_for(link, inquiry)
        inquiry.prefill = self._longest_prefill(link, partner)
        try:
            async with alongside(self._keep_asking(link, partner)):
                await asyncio.sleep(self._silence)
                self._weigh(link, partner, inquiry)
                await asyncio.sleep(self._silence + inquiry.prefill)
                self._weigh(link, partner, inquiry)
                inquiry.time_is_up = True
        except (NoCanaryFits, NoRoom) as obstacle:  # Then its silence proves nothing.
            inquiry.failed_with.clear()
            inquiry.time_is_up = False
            self._note(link, "canary", None)
            if isinstance(obstacle, NoCanaryFits):
                await asyncio.sleep(LONGEST_LULL * self._silence)

    async def _keep_asking(self, link: ConnectionPool, partner: ConnectionPool | None) -> None:
        if partner is None and needs_partner(link.worker):
            return
        account = Account(self._budget)
        try:
            while True:
                await send_canary(link, partner, account)
                await asyncio.sleep(self._silence / ASKS_PER_SILENCE)
        finally:
            account.close()

    def _weigh(
        self, link: ConnectionPool, partner: ConnectionPool | None, inquiry: _Inquiry
    ) -> None:
        """Each leg of a dual dispatch also hangs if its partner does, so that takes more proof."""
        now, alone = monotonic(), not needs_partner(link.worker)
        if alone or (partner is not None and not self._is_suspected(partner)):
            inquiry.failed_with.add(partner)
        if (
            alone
            or len(inquiry.failed_with) > 1
            or (partner is not None and partner.progress.is_recent(now, now - inquiry.began))
        ):
            self._note(link, "canary", _STUCK)

    async def _keep_rescuing(self, link: ConnectionPool, inquiry: _Inquiry) -> NoReturn:
        """Again and again, since another worker, or room for a copy, may turn up at any time."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            if inquiry.time_is_up:
                self._rescue(link, inquiry)

    def _rescue(self, link: ConnectionPool, inquiry: _Inquiry) -> None:
        attempts, to_blame, now = _unstarted(link), "canary" in inquiry.findings, monotonic()
        detail = _STUCK if to_blame else f"or its partner {_STUCK}"
        tokens = max([TOKENS, *(each.job.ask.max_tokens or LONGEST_LULL for each in attempts)])
        patience = inquiry.prefill + self._silence * min(tokens, LONGEST_LULL)
        lull, has_room = link.progress.lull(now), True
        for attempt in attempts:
            job, age = attempt.job, now - attempt.job.timeline.placed
            overdue = not job.stream and min(lull, age) > patience
            is_due = age > self._silence and now > attempt.rescue_after
            may_leave = to_blame if job.stream else has_room
            if attempt.has_copy or not (overdue or (is_due and may_leave)):
                continue
            fault = WorkerFault(link.worker, Cause.SILENT, detail)
            if not self._has_alternative(attempt, link, to_blame):
                attempt.rescue_after = now + self._silence / ASKS_PER_SILENCE
                if overdue:
                    attempt.fail(fault.verdict)
            elif overdue or job.stream:  # A stream has no token yet, and so nothing to lose.
                attempt.fail(fault)
            else:
                has_room = attempt.start_copy(attempt, fault)

    def _has_alternative(self, attempt: Attempt, link: ConnectionPool, to_blame: bool) -> bool:
        """A stream gives up its place to move, so it goes to no worker that has failed it."""
        job = attempt.job
        stuck = {link.worker.id} if to_blame else attempt.awaited_workers
        excluded = stuck | job.ask.avoid if job.stream else stuck
        return self._placer.can_place_without(job.model, job.ask, excluded)

    def _longest_prefill(self, link: ConnectionPool, partner: ConnectionPool | None) -> float:
        """The canary also waits for the prompts ahead of it, though not for ever."""
        seconds = sum(
            self._placer.longest_prefill(leg.worker.id, (a.placement for a in _unstarted(leg)))
            for leg in filter(None, (link, partner))
        )
        return min(seconds, self._settings.first_token_timeout)

    def _partner_for(self, link: ConnectionPool, inquiry: _Inquiry) -> ConnectionPool | None:
        """Of the workers that it can exchange KV blocks with, a new one that looks well."""
        ours, now = link.worker, monotonic()
        if not needs_partner(ours):
            return None
        partners = (
            other
            for other in self._links
            if self._is_serving(other)
            and other.worker.role not in (ours.role, Role.AGGREGATED)
            and (other.worker.engine, other.worker.pairing) == (ours.engine, ours.pairing)
            and ("" in (other.worker.model, ours.model) or other.worker.model == ours.model)
        )
        return min(
            partners,
            key=lambda other: (
                self._is_suspected(other),
                other in inquiry.failed_with,
                other.progress.lull(now),
            ),
            default=None,
        )

    def _is_suspected(self, link: ConnectionPool) -> bool:
        return link in self._inquiries and bool(self._inquiries[link].findings)

    def _is_serving(self, link: ConnectionPool) -> bool:
        return self._links.is_present(link) and link.worker.state is State.SERVING

    def _note(self, link: ConnectionPool, source: str, finding: str | None) -> None:
        findings = self._inquiries[link].findings
        if finding is None:
            findings.pop(source, None)
        else:
            if not findings:
                log.warning("Giving %s no new work, because it %s", link.worker.id, finding)
            findings[source] = finding
        self._placer.suspect(link.worker.id, next(iter(findings.values()), None))


def _unstarted(link: ConnectionPool) -> list[Attempt]:
    """Clients' requests that have no token to show: waiting for the first, or not streamed."""
    owners = (exchange.owner for exchange in link.awaited)
    return [owner for owner in owners if isinstance(owner, Attempt) and not owner.started]
