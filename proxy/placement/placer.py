"""Gives the pure router a clock, timers, tokenizers and feeds."""

import asyncio
import time
from collections.abc import Iterable
from functools import partial
from math import inf
from typing import NoReturn

from controlplane.feeds import Feed
from controlplane.feeds.activity import Activity
from controlplane.feeds.load import ClusterLoad, LoadReport
from controlplane.registry.view import Update
from controlplane.workers import Role, Worker
from proxy.budget import DEFAULT_LIMIT, TOKEN_CACHE_SHARE, Account
from proxy.placement import status
from proxy.placement.cache_feeds import CacheFeed
from proxy.placement.models import Catalogue, Model
from proxy.placement.report_timer import ReportTimer
from proxy.prompts import bodies
from proxy.prompts.tokenizer import read_for_routing
from proxy.routing import sharing
from proxy.routing.bookings import Placement
from proxy.routing.candidates import any_policy
from proxy.routing.errors import NotReady
from proxy.routing.request_queue import Waiter
from proxy.routing.requests import UNREAD, RoutingRequest
from proxy.routing.router import Router
from proxy.routing.settings import RoutingSettings

TIMER_RESOLUTION = 0.001  # The event loop's. A timer that fired early would only be set again.


class Placer:
    """Call it from the event loop only, and keep `run` running beside it."""

    now = staticmethod(time.monotonic)

    def __init__(
        self,
        settings: RoutingSettings,
        replica_id: str,
        secret: str | None,
        memory_bytes: int = DEFAULT_LIMIT,
    ) -> None:
        self._router = Router(settings, self)
        self.workers: dict[str, Worker] = {}  # The current view, draining workers included.
        self.load_feed: Feed[LoadReport] = Feed(partial(sharing.snapshot, self._router))
        self._replica_id = replica_id
        self._secret = secret
        self._catalogue = Catalogue(int(memory_bytes * TOKEN_CACHE_SHARE))
        self._activity = Activity()  # As peers report it.
        self._cache_feeds: dict[str, CacheFeed] = {}
        self._peers = ClusterLoad(secret, self._take_peer_report)
        self._reports = ReportTimer(self._send_report)
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = inf
        conditional = settings.max_local_prefill_length > 0
        self._reads_caches = conditional or any_policy(settings, lambda policy: policy.reads_cache)
        self._shares = settings.shared_load and any_policy(settings, lambda each: each.reads_load)

    async def run(self) -> NoReturn:
        """Owns the feeds' followers, the timers and the tokenizers' loading, until cancelled."""
        try:
            async with self._peers:
                await asyncio.Future()
        finally:
            self._catalogue.close()
            self._reports.cancel()
            self._clear_alarm()
            for feed in self._cache_feeds.values():
                feed.close()
        raise AssertionError("nothing completes that future")

    def apply(self, update: Update) -> None:
        """A new worker is routable on return."""
        for worker_id in update.departures:
            self.workers.pop(worker_id, None)
            self._unfollow(worker_id)
        self.workers.update((worker.id, worker) for worker in update.workers)
        self._router.apply(update)
        if update.departures:
            self._activity.forget_all_but(self._router.members.keys())
        for worker in update.workers:
            self._follow(worker)
        self._catalogue.update(self._router.services, self._tokenizers_named_by(update))
        if update.replicas is not None and self._shares:
            peers = [replica for replica in update.replicas if replica.id != self._replica_id]
            self._router.ledger.replicas = len(peers) + 1
            self._peers.follow(peers)
        for replica_id, report in self._peers.reports.items():
            sharing.catch_up(self._router, replica_id, report, update.workers)
        if self.load_feed.has_readers:
            # A drain is waiting for the new revision.
            self._reports.soon(peers=self._router.ledger.replicas - 1)
        else:
            self._router.ledger.forget_news()  # A reader starts from a snapshot.

    def models(self) -> list[str]:
        return self._catalogue.names

    def resolve(self, name: str | None) -> Model:
        """Raises `UnknownModel` or `NotReady`. A cluster with one model accepts any name."""
        return self._catalogue.resolve(name)

    def some_ready_model(self) -> str | None:
        """The first that can be served, or else the first, whose reason will then be given."""
        names, services = self.models(), self._router.services
        return min(names, key=lambda n: services[n].sets.unready_reason is not None, default=None)

    def unready_reason(self) -> str | None:
        """None if at least one model can be served."""
        reasons = [service.sets.unready_reason for service in self._router.services.values()]
        return None if None in reasons else "; ".join(map(str, reasons)) or "no worker has joined"

    async def place(
        self, model: Model, ask: RoutingRequest, account: Account | None = None
    ) -> Placement:
        """Suspends only to read a large prompt or to wait for room. Raises a `Refusal`."""
        if ask.prompt is UNREAD:
            if self._router.serving(model.name).reads_prompts:
                ask.prompt = await read_for_routing(ask.fields, model.tokenizer, account)
            else:
                ask.prompt = bodies.unread(ask.fields)
        placed = self._router.place(model.name, ask)
        return placed if isinstance(placed, Placement) else await _outcome_of(placed)

    async def read_prompt(self, model: Model, ask: RoutingRequest, account: Account) -> None:
        """Read it ahead of `place`, if the model's policies have any use for it."""
        if self._router.serving(model.name).reads_prompts:
            ask.prompt = await read_for_routing(ask.fields, model.tokenizer, account)

    def suspect(self, worker_id: str, finding: str | None) -> None:
        """Keep new work from a worker while there is a finding, unless no other can take it."""
        if (member := self._router.members.get(worker_id)) and member.present:
            member.last_fault = finding or member.last_fault
            self._router.ledger.breakers.suspect(worker_id, finding is not None)

    def can_place_without(self, model: Model, ask: RoutingRequest, worker_ids: set[str]) -> bool:
        """Whether workers other than these, and than those with open breakers, could serve it."""
        barred, _ = self._router.ledger.breakers.barred(self.now())
        try:
            return self._router.serving(model.name).sets.can_serve_without(ask, worker_ids | barred)
        except NotReady:
            return False

    def longest_prefill(self, worker_id: str, known: Iterable[Placement]) -> float:
        """The most seconds that a sound worker could need for the prompts that it has.

        A load also counts the output to expect. That is left out for the placements `known`.
        """
        member = self._router.members.get(worker_id)
        if member is None or member.worker.role is Role.DECODE:
            return 0.0
        tokens = {target: target.tokens for target in member.targets}
        for placement in known:
            if (booking := placement.decode).target in tokens:
                tokens[booking.target] -= booking.tokens - placement.prompt_tokens
        return max(count * target.prefill.slowest_per_token for target, count in tokens.items())

    def peers_saw_progress(self, worker_id: str) -> float:
        """When another replica last did, counting from the first time that this was asked."""
        return self._activity.of(worker_id).progressed_at

    def note_progress(self, worker_id: str) -> None:
        if member := self._router.members.get(worker_id):
            member.progress += 1
            if self.load_feed.has_readers:
                self._router.ledger.changed.add(member)
                self._reports.eventually()

    def describe(self) -> status.RoutingStatus:
        peers = sorted(self._peers.reports)
        return status.describe(self._router, self._catalogue.served, self._cache_feeds, peers)

    def wake_at(self, when: float) -> None:
        if when < self._alarm_at:
            self._clear_alarm()
            self._alarm_at = when
            delay = max(when - self.now(), TIMER_RESOLUTION)
            self._alarm = asyncio.get_running_loop().call_later(delay, self._wake)

    def load_changed(self) -> None:
        if not self.load_feed.has_readers:
            return
        if peers := self._router.ledger.replicas - 1:
            self._reports.soon(peers)
        else:
            self._reports.eventually()

    def _wake(self) -> None:
        self._clear_alarm()
        self._router.wake()

    def _clear_alarm(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm, self._alarm_at = None, inf

    def _send_report(self) -> None:
        self.load_feed.publish(sharing.delta(self._router))

    def _take_peer_report(self, replica_id: str, report: LoadReport | None) -> None:
        self._activity.note(replica_id, report)
        if report is None:
            sharing.lapse(self._router, replica_id)
        else:
            sharing.absorb(self._router, replica_id, report)

    def _follow(self, worker: Worker) -> None:
        feed = self._cache_feeds.get(worker.id)
        if feed is not None and feed.origin == (worker.feed_url, worker.dp_ranks):
            return
        self._unfollow(worker.id)
        if worker.feed_url and self._reads_caches:
            feed = CacheFeed(self._router, worker, worker.feed_url, self._secret)
            self._cache_feeds[worker.id] = feed

    def _unfollow(self, worker_id: str) -> None:
        if feed := self._cache_feeds.pop(worker_id, None):
            feed.close()

    def _tokenizers_named_by(self, update: Update) -> dict[str, str]:
        """The flag, else a record's tokenizer, else the model's name. One that works is kept."""
        names: dict[str, str] = {}
        for worker in update.workers:
            model = self._catalogue.served.get(worker.model)
            if model is None or not model.tokenizer_name:
                name = worker.tokenizer or names.get(worker.model) or worker.model
            else:
                name = (model.tokenizer is None and worker.tokenizer) or names.get(worker.model, "")
            if name := self._router.settings.tokenizer or name:
                names[worker.model] = name
        return {model: name for model, name in names.items() if model in self._router.services}


async def _outcome_of(waiter: Waiter) -> Placement:
    try:
        if waiter.outcome is None:
            settled = asyncio.Event()
            waiter.on_outcome = settled.set
            await settled.wait()
    except BaseException:
        waiter.give_up()
        raise
    if isinstance(waiter.outcome, Placement):
        return waiter.outcome
    assert waiter.outcome is not None
    raise waiter.outcome
