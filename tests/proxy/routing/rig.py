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
from proxy.routing.settings import PolicyName, PolicySettings, RoutingSettings
from proxy.routing.tuning import MAX_DISPATCH_DELAY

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


def routing_request(tokens=None, streamed=True, **options) -> RoutingRequest:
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

    def rank(self, name, index=0):
        return self.router.ranks[f"{name}@{index}"]

    def place(self, tokens=None, model="m", **fields):
        """A placement, or a queued request that has none yet."""
        placed = self.router.place(model, routing_request(tokens, **fields))
        return placed if isinstance(placed, Placement) else placed.outcome or placed

    def send(self, tokens=None, **fields) -> Placement:
        """For a request that finds room, though it may be delayed first."""
        placed = self.place(tokens, **fields)
        if not isinstance(placed, Placement):
            self.advance(MAX_DISPATCH_DELAY)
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
        self.router.apply_cache_changes(name, CacheChanges(BLOCK, [changes]), snapshot)

    def teach(self, name, seconds_per_token=SECONDS_PER_TOKEN):
        """Show the router that this worker prefills one request at a time, at this speed."""
        others = set(self.router.workers) - {name}
        for placement in [self.place(fresh(20), avoid=others) for _ in range(5)]:
            self.advance(20 * seconds_per_token)
            self.finish(placement)

    def report_to(self, other: "Rig", name="peer"):
        packed = msgspec.msgpack.encode(sharing.delta(self.router))
        sharing.apply_report(other.router, name, msgspec.msgpack.decode(packed, type=LoadReport))

    def assert_idle(self):
        assert self.router.queued == sum(self.router.ledger.prefilling_by_model.values()) == 0
        assert all(tracked.bookings == 0 for tracked in self.router.workers.values())
        for rank in self.router.ranks.values():
            counts = rank.active_requests, rank.active_tokens, rank.waiting_tokens
            assert (*counts, rank.prefill.requests, rank.prefill.backlog) == (0,) * 5


def replicas(names: str, **options) -> tuple[Rig, Rig]:
    pair = Rig(names, **options), Rig(names, **options)
    for rig in pair:
        rig.router.ledger.replicas = 2
    return pair
