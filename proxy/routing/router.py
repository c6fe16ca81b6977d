"""One replica's routing state, and the events that change it."""

from random import Random

from controlplane.feeds.cache import CacheChanges
from controlplane.registry.view import Update
from controlplane.workers import Worker
from proxy.routing.bookings import Host, Ledger, Placement
from proxy.routing.errors import NotReady
from proxy.routing.model_router import ModelRouter
from proxy.routing.prefix_index import Directory
from proxy.routing.ranks import Member, Target
from proxy.routing.request_queue import Waiter
from proxy.routing.requests import RoutingRequest
from proxy.routing.settings import RoutingSettings

ANY_MODEL = ""  # A worker whose record names no model serves every one.


class Router:
    def __init__(self, settings: RoutingSettings, host: Host, random: Random | None = None) -> None:
        self.settings = settings
        self.revision = 0
        self.members: dict[str, Member] = {}  # Also those that have left but are still booked.
        self.targets: dict[str, Target] = {}  # By name.
        self.services: dict[str, ModelRouter] = {}
        self.ledger = Ledger(host, self.wake)
        self._host = host
        self._random = random or Random()
        self._directory: Directory[Target] = Directory()
        self._departed: set[Member] = set()

    def place(self, model: str, ask: RoutingRequest) -> Placement | Waiter:
        """Book workers now, or queue the request. A waiter may already have its outcome."""
        return self.serving(model).place(ask, self._host.now())

    def serving(self, model: str) -> ModelRouter:
        service = self.services.get(model) or self.services.get(ANY_MODEL)
        if service is None:
            raise NotReady(f"model {model} has no worker" if model else "no worker has joined")
        return service

    def wake(self, freed: Target | None = None) -> None:
        for service in self.services.values():
            if service.scheduler is not None and service.scheduler.line:
                service.reschedule(freed, self._host.now())

    @property
    def queued(self) -> int:
        return sum(len(each.scheduler.line) for each in self.services.values() if each.scheduler)

    def apply(self, update: Update) -> None:
        self.revision = update.revision
        for worker_id in update.departures:
            if (member := self.members.get(worker_id)) and member.present:
                self._leave_services(member)
                member.present = False
                self._departed.add(member)
                self.ledger.breakers.forget(worker_id)
        for worker in update.workers:
            self._admit(worker)
        self.wake()
        self.services = {
            model: service
            for model, service in self.services.items()
            if any(member.worker.model == model for member in service.members.values())
            or (service.scheduler and service.scheduler.line)
        }
        self._forget_departed()
        counts = self.ledger.prefilling_by_model
        for model in [model for model, count in counts.items() if not count]:
            del counts[model]

    def take_cache_changes(self, worker_id: str, changes: CacheChanges, snapshot: bool) -> None:
        member = self.members.get(worker_id)
        if member is None:
            return
        for target in member.targets:
            if changes.block_tokens > 0 and changes.block_tokens != target.cache.block_tokens:
                target.cache.clear()
                target.cache.block_tokens = changes.block_tokens
            elif snapshot:
                target.cache.forget_stored()
        for rank in changes.ranks:
            if 0 <= rank.rank < len(member.targets):
                member.targets[rank.rank].cache.apply(rank, snapshot)

    def _admit(self, worker: Worker) -> None:
        member = self.members.get(worker.id)
        if member is None:
            member = self.members[worker.id] = Member(worker)
        elif member.present:
            self._leave_services(member, staying=worker.model == member.worker.model)
        member.worker, member.present = worker, True
        self._departed.discard(member)
        service = self._service(worker.model)
        for rank in range(len(member.targets), member.ranks):
            self._add_target(member, rank)
        for target in member.targets:
            target.cache.capacity_tokens = worker.cache_tokens
        for joined in self.services.values() if worker.model == ANY_MODEL else [service]:
            joined.members[worker.id] = member
            joined.members_changed()

    def _add_target(self, member: Member, rank: int) -> None:
        block_tokens = self.settings.of_role(member.worker.role).tokens_per_block
        target = Target(member, rank, self._directory, block_tokens)
        # Replicas that broke their first ties alike would all pick the same target.
        target.turn = self._random.random()
        member.targets.append(target)
        self.targets[target.name] = target

    def _service(self, model: str) -> ModelRouter:
        if model not in self.services:
            service = ModelRouter(model, self.settings, self.ledger, self._directory, self._random)
            if anyone := self.services.get(ANY_MODEL):
                service.members.update(anyone.members)
            self.services[model] = service
        return self.services[model]

    def _leave_services(self, member: Member, staying: bool = False) -> None:
        for service in self.services.values():
            if member.worker.id in service.members:
                service.members_changed()
                if not staying:
                    del service.members[member.worker.id]

    def _forget_departed(self) -> None:
        """One that returns while it still has bookings, as after a lost lease, keeps its counts."""
        for member in [member for member in self._departed if not member.held]:
            self._departed.remove(member)
            del self.members[member.worker.id]
            for target in member.targets:
                target.cache.close()
                del self.targets[target.name]
            self.ledger.touch(member)
