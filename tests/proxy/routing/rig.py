"""A router with a clock that tests move by hand."""

from itertools import count
from math import inf
from random import Random

import msgspec

from controlplane.feeds.cache import CacheChanges, RankChanges, pack_keys
from controlplane.feeds.load import LoadReport
from controlplane.registry.view import Departure, Update
from controlplane.tokens.blocks import block_keys, pack_tokens
from controlplane.workers import Role, Worker
from proxy.routing import sharing
from proxy.routing.bookings import Placement
from proxy.routing.requests import Prompt, RoutingRequest
from proxy.routing.router import Router
from proxy.routing.scheduler import MAX_LINGER
from proxy.routing.settings import PolicyName, PolicySettings, RoutingSettings

BLOCK = 16
SECONDS_PER_TOKEN = 0.001
ROLES = {"c": Role.PREFILL, "g": Role.DECODE, "a": Role.AGGREGATED}

_unused_tokens = count()


def fresh(length: int) -> list[int]:
    """Tokens that no other prompt has."""
    return [next(_unused_tokens) for _ in range(length)]


def keys_of(tokens) -> list[int]:
    return block_keys(pack_tokens(tokens), BLOCK)


def worker(name: str, **fields) -> Worker:
    """Its role is the first letter of its name."""
    return Worker(id=name, url=f"http://{name}", role=ROLES[name[0]], **{"model": "m"} | fields)


def ask(tokens=None, streamed=True, **options) -> RoutingRequest:
    tokens = fresh(100) if tokens is None else tokens
    fields = {"stream": msgspec.Raw(msgspec.json.encode(streamed))}
    return RoutingRequest(fields, prompt=Prompt(len(tokens), pack_tokens(tokens)), **options)


def first(placement: Placement) -> str:
    return (placement.prefill or placement.decode).worker.id


class Rig:
    def __init__(self, names="", policy="predictive", rule=None, **settings):
        everyone = PolicySettings(PolicyName(policy), BLOCK, **rule or {})
        self.time = 1.0
        self.alarm = inf
        self.router = Router(RoutingSettings(*[everyone] * 3, **settings), self, Random(0))
        self.join(*map(worker, names.split()))

    def now(self):
        return self.time

    def wake_at(self, when):
        self.alarm = min(self.alarm, when)

    def load_changed(self):
        pass

    def advance(self, seconds):
        end = self.time + seconds
        while self.alarm <= end:
            self.time, self.alarm = max(self.time, self.alarm), inf
            self.router.wake()
        self.time = end

    def join(self, *workers):
        self.router.apply(Update(revision=1, workers=workers))

    def leave(self, *names):
        self.router.apply(Update(revision=1, departures=dict.fromkeys(names, Departure.LEFT)))

    def target(self, name, rank=0):
        return self.router.targets[f"{name}@{rank}"]

    def place(self, tokens=None, model="m", **fields):
        """A placement, or a waiter that has none yet."""
        placed = self.router.place(model, ask(tokens, **fields))
        return placed if isinstance(placed, Placement) else placed.outcome or placed

    def send(self, tokens=None, **fields) -> Placement:
        """For a request that finds room, though it may linger first."""
        placed = self.place(tokens, **fields)
        if not isinstance(placed, Placement):
            self.advance(MAX_LINGER)
        return getattr(placed, "outcome", placed)

    def serve(self, tokens=None, seconds=0.0, **fields) -> Placement:
        placement = self.send(tokens, **fields)
        self.advance(seconds)
        self.finish(placement)
        return placement

    def finish(self, placement):
        (placement.prefill or placement.decode).prefilled()
        placement.release()

    def store(self, name, tokens, rank=0):
        self.tell(name, RankChanges(rank, stored=pack_keys(keys_of(tokens))))

    def tell(self, name, changes: RankChanges, snapshot=False):
        self.router.take_cache_changes(name, CacheChanges(BLOCK, [changes]), snapshot)

    def teach(self, name, seconds_per_token=SECONDS_PER_TOKEN):
        """Show the router that this worker prefills one request at a time, at this speed."""
        others = set(self.router.members) - {name}
        for placement in [self.place(fresh(20), avoid=others) for _ in range(5)]:
            self.advance(20 * seconds_per_token)
            self.finish(placement)

    def report_to(self, other: "Rig", name="peer"):
        packed = msgspec.msgpack.encode(sharing.delta(self.router))
        sharing.absorb(other.router, name, msgspec.msgpack.decode(packed, type=LoadReport))

    def assert_idle(self):
        assert self.router.queued == self.router.ledger.prefilling == 0
        assert all(member.held == 0 for member in self.router.members.values())
        for target in self.router.targets.values():
            counts = target.active, target.tokens, target.waiting
            assert (*counts, target.prefill.requests, target.prefill.backlog) == (0,) * 5


def replicas(names: str, **options) -> tuple[Rig, Rig]:
    pair = Rig(names, **options), Rig(names, **options)
    for rig in pair:
        rig.router.ledger.replicas = 2
    return pair
