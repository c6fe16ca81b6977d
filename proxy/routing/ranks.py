"""Workers as routing sees them.

A request is routed to one data-parallel rank of a worker, because each rank has a KV cache and a
load of its own. A worker without data parallelism has a single rank.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Set
from functools import cached_property
from operator import attrgetter

from controlplane.capabilities import Engine
from controlplane.feeds.load import RankLoad
from controlplane.workers import Role, Worker
from proxy.routing.goodput.batches import BatchEstimator
from proxy.routing.landmarks import PrefixIndex
from proxy.routing.lateness import Lateness
from proxy.routing.prefill_speed import PrefillEstimator
from proxy.routing.prefix_index import RankCache
from proxy.routing.requests import Prompt
from proxy.routing.tuning import MAX_FULL_SCAN, SAMPLE_SIZE

MAX_RANKS = 1024  # Beyond any real deployment, so that a bad record cannot exhaust memory.

BY_NAME = attrgetter("name")


# Workers whose pairing is equal have the same partners. See `Worker.pairs_with`.
Pairing = tuple[Engine, str, frozenset[tuple[str, str]]]


def pairing_of(worker: Worker) -> Pairing:
    return worker.engine, worker.pairing, frozenset(worker.kv_traits.items())


class TrackedWorker:
    """What routing keeps for one worker id. It outlives changes to the worker's record."""

    __slots__ = (
        "bookings",
        "last_fault",
        "model",
        "pairing",
        "present",
        "progress",
        "ranks",
        "worker",
    )

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.model = worker.model  # The catalog's name for it, which may be one of its aliases.
        self.pairing = pairing_of(worker)
        self.present = True  # False once it has left the cluster, while bookings remain.
        self.bookings = 0  # This replica's that are not released, finished prefills included.
        self.progress = 0  # Rises whenever this replica sees output from the worker.
        self.last_fault: str | None = None  # It completes the sentence "The worker ...".
        self.ranks: list[Rank] = []  # Never shrinks. The first `rank_count` are in use.

    @property
    def rank_count(self) -> int:
        return min(max(self.worker.dp_ranks, 1), MAX_RANKS)


class Rank:
    """One data-parallel rank of a worker. Its load is the total over every replica."""

    __slots__ = (
        "active_requests",
        "active_tokens",
        "batch",
        "cache",
        "finished_prefills",
        "index",
        "lateness",
        "name",
        "owner",
        "peer_loads",
        "prefill",
        "turns",
        "waiting_tokens",
    )

    def __init__(
        self, owner: TrackedWorker, index: int, prefixes: PrefixIndex["Rank"], block_tokens: int
    ) -> None:
        self.owner = owner
        self.index = index
        self.name = f"{owner.worker.id}@{index}"
        self.cache = RankCache(self, prefixes, block_tokens)
        self.prefill = PrefillEstimator()
        self.lateness = Lateness()
        self.batch = BatchEstimator()  # It is told only of requests whose model has targets.
        self.active_requests = 0  # A prefill worker's stop counting once they are prefilled.
        self.active_tokens = 0  # Their prompts, and their expected output if it decodes.
        self.waiting_tokens = 0  # Uncached tokens of the queued requests that prefer this rank.
        self.finished_prefills = 0  # Only this replica's.
        self.turns = 0.0  # Breaks ties. See `Policy.booked`.
        self.peer_loads: dict[str, RankLoad] = {}  # Each other replica's part of the totals.

    @property
    def decodes(self) -> bool:
        return self.owner.worker.role is not Role.PREFILL

    @property
    def untracked_requests(self) -> int:
        """Those that `batch` was not told of, as by a replica that has no targets."""
        return self.active_requests - self.batch.total.bookings

    @property
    def untracked_tokens(self) -> int:
        return self.active_tokens - self.batch.total.booked_tokens

    def own_load(self, *, whole: bool = False) -> RankLoad:
        """This replica's part of the load, which is the totals less the peers' parts."""
        prefill = self.prefill
        own = RankLoad(
            self.active_requests,
            self.active_tokens,
            prefill.requests,
            prefill.backlog,
            self.waiting_tokens,
        )
        own.prefills = self.finished_prefills
        own.pace = prefill.pace if prefill.pace.samples else None
        own.batch = self.batch.report(whole=whole)
        for peer in self.peer_loads.values():
            own.active -= peer.active
            own.tokens -= peer.tokens
            own.prefilling -= peer.prefilling
            own.backlog -= peer.backlog
            own.waiting -= peer.waiting
        return own

    def set_peer_load(self, replica: str, load: RankLoad, now: float) -> None:
        """Replace another replica's part of the load with what it has just reported."""
        before = self.peer_loads.get(replica) or RankLoad(prefills=load.prefills)
        self.peer_loads[replica] = load
        self.active_requests += load.active - before.active
        self.active_tokens += load.tokens - before.tokens
        self.waiting_tokens += load.waiting - before.waiting
        self.batch.set_peer_load(replica, load.batch, now)
        # Every replica builds on the latest estimate, so that together they keep a single one.
        if load.pace is not None and load.pace.samples > self.prefill.pace.samples:
            self.prefill.adopt(load.pace)
        # A report holds counts and no events, so what happened is inferred from their change.
        requests, tokens = load.prefilling - before.prefilling, load.backlog - before.backlog
        if load.prefills > before.prefills:
            self.prefill.finish(-requests, -tokens, now)
            if (begun := requests + load.prefills - before.prefills) > 0:
                share = begun / max(begun, load.prefilling)
                self.prefill.recent.add(begun, int(share * load.backlog), now)
        elif tokens > 0:
            self.prefill.start(requests, tokens, now)
        elif requests or tokens:
            self.prefill.abandon(-requests, -tokens)

    def drop_peer(self, replica: str, now: float) -> None:
        if replica in self.peer_loads:
            self.set_peer_load(replica, RankLoad(), now)
            del self.peer_loads[replica]


class RankSet:
    """Ranks that could serve the same leg of a request, in the order of their names."""

    def __init__(
        self, ranks: Iterable[Rank], prefixes: PrefixIndex[Rank], scope: Hashable = None
    ) -> None:
        self.scope = scope  # What they have that the model's other ranks lack, if anything.
        self.ranks = sorted(ranks, key=BY_NAME)
        self.as_set = set(self.ranks)
        self._prefixes = prefixes
        self._cursor = 0
        self._passed = 0  # By `first_that`.
        self._passed_in = -1
        self._last_without: tuple[set[str], RankSet] | None = None

    def __len__(self) -> int:
        return len(self.ranks)

    def __iter__(self) -> Iterator[Rank]:
        return iter(self.ranks)

    def without(self, worker_ids: Set[str]) -> "RankSet":
        """The ranks of all other workers, or the whole set if that would leave none."""
        if not worker_ids:
            return self
        if self._last_without is None or self._last_without[0] != worker_ids:
            rest = [rank for rank in self if rank.owner.worker.id not in worker_ids]
            remaining = RankSet(rest, self._prefixes, self.scope) if rest else self
            self._last_without = set(worker_ids), remaining
        return self._last_without[1]

    @cached_property
    def of_any_role(self) -> "RankSet":
        return RankSet((rank for rank in self if rank.owner.worker.any_role), self._prefixes)

    @cached_property
    def of_fixed_role(self) -> "RankSet":
        return RankSet(self.as_set - self.of_any_role.as_set, self._prefixes)

    def first_that(self, test: Callable[[Rank], bool], period: int) -> Rank | None:
        """In a large set, a rank that has failed the test is passed over until another period."""
        if period != self._passed_in or len(self.ranks) <= MAX_FULL_SCAN:
            self._passed, self._passed_in = 0, period
        while self._passed < len(self.ranks):
            if test(rank := self.ranks[self._passed]):
                return rank
            self._passed += 1
        return None

    def sample(self, size: int = SAMPLE_SIZE) -> list[Rank]:
        """All of a small set, or the next few of a large one, in rotation."""
        if len(self.ranks) <= MAX_FULL_SCAN:
            return self.ranks
        start = self._cursor
        self._cursor = (start + size) % len(self.ranks)
        drawn = self.ranks[start : start + size]
        return drawn + self.ranks[: size - len(drawn)]

    def shortlist(self, prompt: Prompt, size: int = SAMPLE_SIZE) -> list[Rank]:
        """A sample, together with the ranks that are likely to hold most of the prompt."""
        drawn = self.sample(size)
        if len(drawn) == len(self.ranks):
            return drawn
        keys = prompt.keys(drawn[0].cache.block_tokens)
        likely = self._prefixes.likely_holders(keys)
        if prompt.session:
            likely += self._prefixes.likely_holders([prompt.session])
        holders = [rank for rank in likely if rank in self.as_set]
        return list(dict.fromkeys(holders + drawn))
