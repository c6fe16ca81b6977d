"""The request path's way into routing.

The `Router` makes every decision, but does no I/O and has no clock. The `Placer` runs it on the
event loop and supplies what it lacks. It passes on changes in membership, follows each worker's
cache feed and each peer's load feed, publishes this replica's load feed, loads tokenizers, and
keeps the one timer that wakes the scheduler.

For a request, `select` finds the model and `place` books its workers. `place` first reads the
prompt, if a policy needs it, and then asks the router. If the scheduler queues the request, `place`
waits until it is dispatched or refused.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from math import inf
from typing import NoReturn

from controlplane.capabilities import Engine
from controlplane.feeds import Feed
from controlplane.feeds.activity import Activity
from controlplane.feeds.load import ClusterLoad, LoadReport
from controlplane.registry.view import Update
from controlplane.tokens.chat_template import Fields
from controlplane.workers import Role, Worker
from proxy.budget import DEFAULT_LIMIT, TOKEN_CACHE_SHARE, Account
from proxy.placement import status
from proxy.placement.cache_feeds import CacheFeed
from proxy.placement.models import Model, ServedModels
from proxy.placement.names import ListedName, NameResolver
from proxy.placement.report_timer import ReportTimer, progress_period
from proxy.placement.tokenizers import Tokenizers
from proxy.prompts import bodies
from proxy.prompts.tokenizer import of_engine_ids, read_for_routing
from proxy.routing import lengths, sharing
from proxy.routing.bookings import Placement
from proxy.routing.errors import NotReady
from proxy.routing.model_router import any_policy
from proxy.routing.request_queue import QueuedRequest
from proxy.routing.requests import UNREAD, RoutingRequest
from proxy.routing.router import Router
from proxy.routing.settings import RoutingSettings

TIMER_RESOLUTION = 0.001  # The event loop's. A timer that fired early would only be set again.

EngineTokens = Callable[[list[Worker], Fields, Account], Awaitable[list[int] | None]]
"""Asks one of these workers for the tokens of a body's prompt."""


class Placer:
    """Call it only from the event loop, and keep `run` running for as long as it is in use."""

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
        self.engine_tokens: EngineTokens | None = None  # Set by whoever can call workers.
        self._replica_id = replica_id
        self._secret = secret
        self._models = ServedModels()
        self._names = NameResolver(self._router, self._models)
        self.select, self.set_aliases = self._names.select, self._names.set_aliases
        self.set_targets, self.targets_of = self._router.set_targets, self._router.targets_of
        self.demand = self._router.demand
        cache_bytes = int(memory_bytes * TOKEN_CACHE_SHARE)
        self._tokenizers = Tokenizers(cache_bytes, settings.tokenizer, self.workers_of)
        self._activity = Activity()  # The workers' progress, as peers report it.
        self._cache_feeds: dict[str, CacheFeed] = {}
        self._peers = ClusterLoad(secret, self._apply_peer_report)
        self._reports = ReportTimer(self._send_report)
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = inf
        conditional = settings.max_local_prefill_length > 0
        self._reads_caches = conditional or any_policy(settings, lambda policy: policy.reads_cache)
        self._shares_load = settings.shared_load and any_policy(
            settings, lambda each: each.reads_load
        )

    async def run(self) -> NoReturn:
        """Wait until cancelled, and then stop the feeds, the timers and any tokenizer's loading."""
        try:
            async with self._peers:
                await asyncio.Future()
        finally:
            self._tokenizers.close()
            self._reports.cancel()
            self._clear_alarm()
            for feed in self._cache_feeds.values():
                feed.close()
        raise AssertionError("nothing completes that future")

    def apply(self, update: Update) -> None:
        """Apply a change in membership. A new worker can be routed to as soon as this returns."""
        for worker_id in update.departures:
            self.workers.pop(worker_id, None)
            self._unfollow(worker_id)
        self.workers.update((worker.id, worker) for worker in update.workers)
        self._router.apply(update)
        if update.departures:
            self._activity.forget_all_but(self._router.workers.keys())
        for worker in update.workers:
            self._follow(worker)
        self._update_models(update.workers)
        if update.replicas is not None and self._shares_load:
            peers = [replica for replica in update.replicas if replica.id != self._replica_id]
            self._router.ledger.replicas = len(peers) + 1
            self._peers.follow(peers)
        for replica_id, report in self._peers.reports.items():
            sharing.catch_up(self._router, replica_id, report, update.workers)
        if self.load_feed.has_readers:
            # A drain may be waiting to hear that this replica has the new revision.
            self._reports.soon(peers=self._router.ledger.replicas - 1)
        else:
            self._router.ledger.clear_changes()  # A reader starts from a snapshot.

    def models(self) -> list[str]:
        return self._models.names

    def listed_names(self) -> list[ListedName]:
        """Every name that a worker lists: models, aliases and adapters."""
        return self._names.listing()

    def listed_name(self, name: str) -> ListedName | None:
        return self._names.describe(name)

    def resolve(self, name: str | None) -> Model:
        """The model that `select` finds. For an adapter, that is its base model."""
        return self.select(name).model

    def workers_of(self, model: Model, name: str = "") -> list[Worker]:
        """Those that are present, in any state, and know the model by `name` if that is given."""
        try:
            tracked = self._router.for_model(model.name).workers.values()
        except NotReady:
            return []
        return [each.worker for each in tracked if each.worker.serves(name)]

    def engines_of(self, model: Model) -> frozenset[Engine]:
        """Of its serving workers."""
        model_router = self._router.models.get(model.name)
        return model_router.serving.engines if model_router else frozenset()

    def has_targets(self, model: Model) -> bool:
        model_router = self._router.models.get(model.name)
        return model_router is not None and model_router.has_targets

    def some_ready_model(self) -> str | None:
        """The first model that can be served. If none can, the first of all, to be refused."""
        routers, usual = self._router.models, self._router.catalog.usual_names
        models = sorted(self.models(), key=lambda n: routers[n].serving.unready_reason is not None)
        return usual.get(models[0]) if models else None

    def unready_reason(self) -> str | None:
        """Why no model can be served, or None if at least one can."""
        reasons = [each.serving.unready_reason for each in self._router.models.values()]
        return None if None in reasons else "; ".join(map(str, reasons)) or "no worker has joined"

    async def place(
        self, model: Model, ask: RoutingRequest, account: Account | None = None
    ) -> Placement:
        """Book workers for a request, or raise a `Refusal`. The caller must release the result.

        It suspends only to read a large prompt, or while the request is queued.
        """
        if ask.prompt is UNREAD:
            if self._router.for_model(model.name).reads_prompts:
                await self._read(model, ask, account)
            else:
                ask.prompt = bodies.length_only(ask.fields)
        placed = self._router.place(model.name, ask)
        return placed if isinstance(placed, Placement) else await _outcome_of(placed)

    async def read_prompt(self, model: Model, ask: RoutingRequest, account: Account) -> None:
        """Read the prompt ahead of `place`, if the model's policies have any use for it."""
        if self._router.for_model(model.name).reads_prompts:
            await self._read(model, ask, account)

    async def _read(self, model: Model, ask: RoutingRequest, account: Account | None) -> None:
        """Ours is read even where the engine is asked, to find out when they agree again."""
        fields = ask.keyed_fields
        ask.prompt = prompt = await read_for_routing(fields, model.tokenizer, account)
        if prompt.exact:
            ask.own_tokens = prompt.tokens
        if self.engine_tokens and model.needs_engine_to_tokenize(is_chat="messages" in ask.fields):
            account = account or Account.uncounted()
            if ids := await self.engine_tokens(
                self.workers_of(model, ask.name), ask.fields, account
            ):
                ask.prompt = of_engine_ids(ids, fields, account) or prompt
        if ask.session and not ask.prompt.exact:
            ask.prompt = bodies.in_session(ask.prompt, fields, ask.session)

    def suspect(self, worker_id: str, finding: str | None) -> None:
        """Hold a worker's breaker open for the watchdog's `finding`, or with None let it go."""
        if (tracked := self._router.workers.get(worker_id)) and tracked.present:
            tracked.last_fault = finding or tracked.last_fault
            self._router.ledger.breakers.suspect(worker_id, finding is not None)

    def can_place_without(self, model: Model, ask: RoutingRequest, worker_ids: set[str]) -> bool:
        """Whether `ask` could be served without these workers and those with open breakers."""
        blocked, _ = self._router.ledger.breakers.blocked(self.now())
        try:
            serving = self._router.for_model(model.name).serving.fit_for(ask)
            return serving.can_serve_without(ask, worker_ids | blocked)
        except NotReady:
            return False

    def move_to_longer(self, model: Model, ask: RoutingRequest, refused: Placement) -> bool:
        """Keep `ask` from workers as short as those that refused it. False if none is longer."""
        legs = [leg.worker for leg in (refused.prefill, refused.decode) if leg]
        needed = min(map(lengths.assumed, legs)) + 1
        ask.min_context = max(ask.min_context, needed)
        try:
            serving = self._router.for_model(model.name).serving.fit_for(ask)
        except NotReady:
            return False
        return not {leg.id for leg in legs} <= {each.worker.id for each in serving.workers}

    def longest_prefill(self, worker_id: str, known: Iterable[Placement]) -> float:
        """The most seconds that a sound worker could need for the prompts that it has.

        A rank's active tokens also include expected output, which needs no prefill. It is
        subtracted for the placements in `known`.
        """
        tracked = self._router.workers.get(worker_id)
        if tracked is None or tracked.worker.role is Role.DECODE:
            return 0.0
        tokens = {rank: rank.active_tokens for rank in tracked.ranks}
        for placement in known:
            if (booking := placement.decode).target in tokens:
                tokens[booking.target] -= booking.tokens - placement.prompt_tokens
        return max(count * rank.prefill.slowest_per_token for rank, count in tokens.items())

    def peers_saw_progress(self, worker_id: str) -> float:
        """When another replica last saw output from the worker. The first call starts the watch."""
        return self._activity.of(worker_id).progressed_at

    def note_progress(self, worker_id: str) -> None:
        """Note output from a worker, so that peers and the monitor can see that it is alive."""
        since = self.now() - progress_period(len(self._peers.reports))
        tracked = self._router.workers.get(worker_id)
        if tracked and self.peers_saw_progress(worker_id) <= since:
            tracked.progress += 1
            if self.load_feed.has_readers:
                self._router.ledger.changed.add(tracked)
                self._reports.eventually()

    def describe(self) -> status.RoutingStatus:
        peers = sorted(self._peers.reports)
        return status.describe(self._router, self._models.by_name, self._cache_feeds, peers)

    # With `now`, the next two methods make the placer the router's `Runtime`.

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

    def _apply_peer_report(self, replica_id: str, report: LoadReport | None) -> None:
        self._activity.note(replica_id, report)
        if report is None:
            sharing.drop_peer(self._router, replica_id)
        else:
            sharing.apply_report(self._router, replica_id, report)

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

    def _update_models(self, changed: Iterable[Worker]) -> None:
        router, models = self._router, self._models
        new = router.models.keys() - models.by_name.keys()
        models.update(router.models)
        self._names.update()
        by_model: dict[Model, list[Worker]] = {}
        # A model also comes to be when its workers part from another, though no record changes.
        moved = [each.worker for name in new for each in router.models[name].workers.values()]
        for worker in {worker.id: worker for worker in (*changed, *moved)}.values():
            model = models.by_name[router.catalog.model_of(worker)]
            by_model.setdefault(model, []).append(worker)
        self._tokenizers.update(models.by_name.values(), by_model)


async def _outcome_of(queued: QueuedRequest) -> Placement:
    """Wait for the scheduler's decision. A request that is cancelled leaves nothing booked."""
    try:
        if queued.outcome is None:
            decided = asyncio.Event()
            queued.on_outcome = decided.set
            await decided.wait()
    except BaseException:
        queued.cancel()
        raise
    if isinstance(queued.outcome, Placement):
        return queued.outcome
    assert queued.outcome is not None
    raise queued.outcome
