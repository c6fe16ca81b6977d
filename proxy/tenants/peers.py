"""Keeps every limited tenant's allowance in step with the other replicas, over the limits feed."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from time import monotonic
from typing import NoReturn

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from controlplane.feeds import Feed, follow
from controlplane.feeds.limits import LIMITS_FEED_PATH, MAX_REPORT_BYTES, LimitsReport
from controlplane.tasks import ChangeSignal, TaskPerKey
from controlplane.tenancy.policy import Policy
from controlplane.workers import Replica
from proxy.placement.report_timer import ReportTimer, report_period
from proxy.tenants.allowance import Allowance

TRAVEL_SECONDS = 0.02  # For a report to cross the network and a busy peer's event loop.


class SharedAllowances:
    """A cluster without limits opens no connection for them."""

    def __init__(self, replica_id: str, secret: str | None) -> None:
        self.feed: Feed[LimitsReport] = Feed(self._snapshot)
        self.route = Route(LIMITS_FEED_PATH, self._serve_feed)
        self.by_tenant: dict[str, Allowance] = {}  # For those that the policy limits.
        self.replicas = 1
        self.lag = 0.0  # The seconds within which peers hear of a change.
        self._replica_id = replica_id
        self._secret = secret
        self._peers: set[Replica] = set()
        self._awaited: dict[str, asyncio.Event] = {}  # By tenant.
        self._changed: set[str] = set()
        self._timer = ReportTimer(self._send)
        self._wanted_changed = ChangeSignal()

    def apply_policy(self, policy: Policy) -> None:
        for tenant in list(self._awaited):
            self.note_room(tenant)
        tenants = policy.tenants.items()
        names = [name for name, its in tenants if its.tokens_per_minute or its.max_concurrent]
        self.by_tenant = {n: self.by_tenant.get(n) or Allowance(self._replica_id) for n in names}
        self._wanted_changed.notify()

    def apply_replicas(self, replicas: Iterable[Replica]) -> None:
        self._peers = {each for each in replicas if each.tenants and each.id != self._replica_id}
        self.replicas = len(self._peers) + 1
        self.lag = report_period(len(self._peers)) + TRAVEL_SECONDS if self._peers else 0.0
        self._wanted_changed.notify()

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as group:
            followers = TaskPerKey(group, self._follow)

            async def match() -> None:
                followers.match(self._peers if self.by_tenant else set())

            await self._wanted_changed.run_on_change(match, spacing=0)

    def announce(self, tenant: str) -> None:
        """Say that this replica's use of the tenant's allowance has changed."""
        if self.feed.has_readers:
            self._changed.add(tenant)
            self._timer.soon(self.replicas - 1)

    async def room_for(self, tenant: str) -> None:
        """Wait until the tenant may have more room."""
        await self._awaited.setdefault(tenant, asyncio.Event()).wait()

    def note_room(self, tenant: str) -> None:
        if awaited := self._awaited.pop(tenant, None):
            awaited.set()

    async def _serve_feed(self, _: Request) -> Response:
        return self.feed.response()

    async def _follow(self, peer: Replica) -> None:
        url, reader = peer.admin_url + LIMITS_FEED_PATH, _Reader(self, peer.id)
        try:
            await follow(
                url, LimitsReport, reader, secret=self._secret, max_frame_bytes=MAX_REPORT_BYTES
            )
        finally:
            reader.lost()

    def _snapshot(self) -> LimitsReport:
        now, allowances = monotonic(), self.by_tenant.items()
        return LimitsReport({name: each.report(now, whole=True) for name, each in allowances})

    def _send(self) -> None:
        now, changed = monotonic(), self._changed & self.by_tenant.keys()
        self._changed.clear()
        uses = {name: self.by_tenant[name].report(now, whole=False) for name in changed}
        self.feed.publish(LimitsReport(uses))


@dataclass
class _Reader:
    shared: SharedAllowances
    replica_id: str

    def reset(self, snapshot: LimitsReport) -> None:
        self.apply(snapshot)

    def apply(self, delta: LimitsReport) -> None:
        now = monotonic()
        for name, use in delta.tenants.items():
            if allowance := self.shared.by_tenant.get(name):
                allowance.hear(self.replica_id, use, now)
                self.shared.note_room(name)

    def lost(self) -> None:
        """Its open requests count no more, but what it has spent counts until that lapses."""
        for name, allowance in self.shared.by_tenant.items():
            if allowance.peers.pop(self.replica_id, None):
                self.shared.note_room(name)
