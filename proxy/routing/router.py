"""One replica's routing state, and the events that change it.

The `Router` tracks every worker and its ranks, and has a `ModelRouter` for each model. Four kinds
of event reach it: a change in membership (`apply`), a change in a worker's KV cache
(`apply_cache_changes`), a request (`place`), and a reason to look at the queues again (`wake`).
Other replicas' load comes in through `sharing`, and the progress of a request through its bookings.

Every method returns without waiting. Time and timers come from the `Runtime`, so the same code runs
in the proxy, in tests and in the simulation.
"""

from collections.abc import Mapping
from random import Random

from controlplane.feeds.cache import CacheChanges
from controlplane.feeds.demand import Demand
from controlplane.registry.view import Update
from controlplane.workers import Worker
from proxy.routing.bookings import BookingLedger, Placement, Runtime
from proxy.routing.catalog import ANY_MODEL, Catalog
from proxy.routing.errors import NotReady
from proxy.routing.landmarks import PrefixIndex
from proxy.routing.model_router import ModelRouter
from proxy.routing.ranks import Rank, TrackedWorker, pairing_of
from proxy.routing.request_queue import QueuedRequest
from proxy.routing.requests import RoutingRequest
from proxy.routing.settings import RoutingSettings, Targets


class Router:
    def __init__(
        self, settings: RoutingSettings, runtime: Runtime, random: Random | None = None
    ) -> None:
        self.settings = settings
        self.revision = 0  # Of the store, as far as it has been applied.
        self.workers: dict[str, TrackedWorker] = {}  # Also those that left but are still booked.
        self.ranks: dict[str, Rank] = {}  # By name.
        self.models: dict[str, ModelRouter] = {}
        self.catalog = Catalog()
        self._targets_by_name: Mapping[str, Targets] = {}
        self.ledger = BookingLedger(runtime, self.wake)
        self._runtime = runtime
        self._random = random or Random()
        self._prefixes: PrefixIndex[Rank] = PrefixIndex()
        self._departed: set[TrackedWorker] = set()

    def place(self, model: str, request: RoutingRequest) -> Placement | QueuedRequest:
        """Book workers now, or queue the request. A queued one may already have its outcome."""
        return self.for_model(model).place(request, self._runtime.now())

    def for_model(self, model: str) -> ModelRouter:
        model_router = self.models.get(model)
        if model_router is None and (stand_in := self.catalog.stand_in_for(model)) is not None:
            model_router = self.models.get(stand_in)
        if model_router is None:
            raise NotReady(f"model {model} has no worker" if model else "no worker has joined")
        return model_router

    def set_targets(self, by_name: Mapping[str, Targets]) -> None:
        """Give models targets of their own, under any of their names. They override the flags'."""
        self._targets_by_name = by_name
        self._apply_targets()
        self.wake()

    def targets_of(self, model: str) -> Targets:
        default, models_of = self.settings.targets, self.catalog.models_by_name
        for name, own in self._targets_by_name.items():
            if model in models_of.get(name, (name,)):
                return Targets(own.ttft or default.ttft, own.itl or default.itl)
        return default

    def wake(self, freed: Rank | None = None) -> None:
        """Run a pass over every queue. `freed` is a rank on which a prefill has just ended."""
        for model_router in self.models.values():
            if model_router.queue or model_router.has_targets:
                model_router.reschedule(freed, self._runtime.now())

    @property
    def queued(self) -> int:
        return sum(len(each.queue) for each in self.models.values())

    def demand(self) -> Demand:
        return Demand(models={model: each.demand() for model, each in self.models.items()})

    def apply(self, update: Update) -> None:
        self.revision = update.revision
        regrouped = self.catalog.apply(update)
        for worker_id in update.departures:
            if (tracked := self.workers.get(worker_id)) and tracked.present:
                self._leave_models(tracked)
                tracked.present = False
                self._departed.add(tracked)
                self.ledger.breakers.forget(worker_id)
        for worker in update.workers:
            self._add_or_update(worker)
        for tracked in self.workers.values() if regrouped else ():
            if tracked.present and tracked.model != self.catalog.model_of(tracked.worker):
                self._add_or_update(tracked.worker)
        self._apply_targets()
        self.wake()
        self.models = {
            model: model_router
            for model, model_router in self.models.items()
            if any(tracked.model == model for tracked in model_router.workers.values())
            or model_router.queue
        }
        self._forget_departed()
        counts = self.ledger.prefilling_by_model
        for model in [model for model, count in counts.items() if not count]:
            del counts[model]

    def apply_cache_changes(self, worker_id: str, changes: CacheChanges, snapshot: bool) -> None:
        tracked = self.workers.get(worker_id)
        if tracked is None:
            return
        for rank in tracked.ranks:
            if changes.block_tokens > 0 and changes.block_tokens != rank.cache.block_tokens:
                rank.cache.clear()  # Keys made at another block size match nothing.
                rank.cache.block_tokens = changes.block_tokens
            elif snapshot:
                rank.cache.forget_stored()
        for of_rank in changes.ranks:
            if 0 <= of_rank.rank < len(tracked.ranks):
                tracked.ranks[of_rank.rank].cache.apply(of_rank, snapshot)

    def _apply_targets(self) -> None:
        for model, model_router in self.models.items():
            model_router.set_targets(self.targets_of(model))

    def _add_or_update(self, worker: Worker) -> None:
        tracked, model = self.workers.get(worker.id), self.catalog.model_of(worker)
        if tracked is None:
            tracked = self.workers[worker.id] = TrackedWorker(worker)
        elif tracked.present:
            self._leave_models(tracked, staying=model == tracked.model)
        tracked.worker, tracked.model, tracked.present = worker, model, True
        tracked.pairing = pairing_of(worker)
        self._departed.discard(tracked)
        model_router = self._ensure_model(model)
        for index in range(len(tracked.ranks), tracked.rank_count):
            self._add_rank(tracked, index)
        for rank in tracked.ranks:
            rank.cache.capacity_tokens = worker.cache_tokens
        for joined in self.models.values() if model == ANY_MODEL else [model_router]:
            joined.workers[worker.id] = tracked
            joined.workers_changed()

    def _add_rank(self, tracked: TrackedWorker, index: int) -> None:
        block_tokens = self.settings.of_role(tracked.worker.role).tokens_per_block
        rank = Rank(tracked, index, self._prefixes, block_tokens)
        # Replicas that broke their first ties alike would all pick the same rank.
        rank.turns = self._random.random()
        tracked.ranks.append(rank)
        self.ranks[rank.name] = rank

    def _ensure_model(self, model: str) -> ModelRouter:
        if model not in self.models:
            new = ModelRouter(model, self.settings, self.ledger, self._prefixes, self._random)
            if any_model := self.models.get(ANY_MODEL):
                new.workers.update(any_model.workers)
            self.models[model] = new
        return self.models[model]

    def _leave_models(self, tracked: TrackedWorker, staying: bool = False) -> None:
        """Take a worker out of its models. If it is `staying`, only tell them that it changed."""
        for model_router in self.models.values():
            if tracked.worker.id in model_router.workers:
                model_router.workers_changed()
                if not staying:
                    del model_router.workers[tracked.worker.id]

    def _forget_departed(self) -> None:
        """Drop the workers that have left and have no bookings.

        One that returns while it still has bookings, as after a lost lease, so keeps its counts.
        """
        for tracked in [tracked for tracked in self._departed if not tracked.bookings]:
            self._departed.remove(tracked)
            del self.workers[tracked.worker.id]
            for rank in tracked.ranks:
                rank.cache.close()
                del self.ranks[rank.name]
            self.ledger.mark_changed(tracked)
