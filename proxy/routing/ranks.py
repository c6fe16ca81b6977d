"""Workers as routing sees them: each data-parallel rank is a target, with a cache and a load."""

from collections.abc import Iterable, Iterator
from operator import attrgetter

from controlplane.feeds.load import RankLoad
from controlplane.workers import Role, Worker
from proxy.routing.prefill_speed import PrefillClock
from proxy.routing.prefix_index import Cache, Directory
from proxy.routing.requests import Prompt

MAX_RANKS = 1024  # Beyond any real deployment, so that a bad record cannot exhaust memory.
SMALL_POOL = 16  # Up to here a decision weighs every target.
SAMPLE = 8  # In larger pools: with three quarters busy, nine draws in ten include an idle one.

BY_NAME = attrgetter("name")


class Member:
    """One worker id. It outlives changes to its record, so that no count is lost to them."""

    __slots__ = ("held", "last_fault", "present", "progress", "targets", "worker")

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.present = True  # False once it has left the view, while bookings remain.
        self.held = 0  # This replica's bookings, finished prefills included.
        self.progress = 0
        self.last_fault: str | None = None  # It completes "The worker ...".
        self.targets: list[Target] = []  # Never shrinks; `ranks` says how many are in use.

    @property
    def ranks(self) -> int:
        return min(max(self.worker.dp_ranks, 1), MAX_RANKS)


class Target:
    """One rank. Its counts are totals over every replica."""

    __slots__ = (
        "active",
        "cache",
        "member",
        "name",
        "peers",
        "prefill",
        "prefills",
        "rank",
        "tokens",
        "turn",
        "waiting",
    )

    def __init__(
        self, member: Member, rank: int, directory: Directory["Target"], block_tokens: int
    ) -> None:
        self.member = member
        self.rank = rank
        self.name = f"{member.worker.id}@{rank}"
        self.cache = Cache(self, directory, block_tokens)
        self.prefill = PrefillClock()
        self.active = 0
        self.tokens = 0
        self.waiting = 0
        self.prefills = 0  # This replica's alone.
        self.turn = 0.0  # See `Policy.booked`.
        self.peers: dict[str, RankLoad] = {}

    @property
    def decodes(self) -> bool:
        return self.member.worker.role is not Role.PREFILL

    def own_load(self) -> RankLoad:
        clock = self.prefill
        own = RankLoad(self.active, self.tokens, clock.requests, clock.backlog, self.waiting)
        own.prefills, own.pace = self.prefills, clock.pace if clock.pace.samples else None
        for peer in self.peers.values():
            own.active -= peer.active
            own.tokens -= peer.tokens
            own.prefilling -= peer.prefilling
            own.backlog -= peer.backlog
            own.waiting -= peer.waiting
        return own

    def take_peer_load(self, replica: str, load: RankLoad, now: float) -> None:
        before = self.peers.get(replica) or RankLoad(prefills=load.prefills)
        self.peers[replica] = load
        self.active += load.active - before.active
        self.tokens += load.tokens - before.tokens
        self.waiting += load.waiting - before.waiting
        # Every replica builds on the latest estimate, so that together they keep a single one.
        if load.pace is not None and load.pace.samples > self.prefill.pace.samples:
            self.prefill.adopt(load.pace)
        requests, tokens = load.prefilling - before.prefilling, load.backlog - before.backlog
        if load.prefills > before.prefills:
            self.prefill.finish(-requests, -tokens, now)
        elif tokens > 0:
            self.prefill.start(requests, tokens, now)
        elif requests or tokens:
            self.prefill.abandon(-requests, -tokens)

    def drop_peer(self, replica: str, now: float) -> None:
        if replica in self.peers:
            self.take_peer_load(replica, RankLoad(), now)
            del self.peers[replica]


class Pool:
    """Targets that could do the same job."""

    def __init__(self, targets: Iterable[Target], directory: Directory[Target]) -> None:
        self.targets = sorted(targets, key=BY_NAME)
        self.members = set(self.targets)
        self._directory = directory
        self._cursor = 0
        self._narrowed: tuple[set[str], Pool] | None = None

    def __len__(self) -> int:
        return len(self.targets)

    def __iter__(self) -> Iterator[Target]:
        return iter(self.targets)

    def without(self, worker_ids: set[str]) -> "Pool":
        """The rest of the pool, or all of it if nothing else is left."""
        if not worker_ids:
            return self
        if self._narrowed is None or self._narrowed[0] != worker_ids:
            rest = [target for target in self if target.member.worker.id not in worker_ids]
            self._narrowed = set(worker_ids), Pool(rest, self._directory) if rest else self
        return self._narrowed[1]

    def sample(self, size: int = SAMPLE) -> list[Target]:
        """All of a small pool, or the next few of a large one."""
        if len(self.targets) <= SMALL_POOL:
            return self.targets
        start = self._cursor
        self._cursor = (start + size) % len(self.targets)
        drawn = self.targets[start : start + size]
        return drawn + self.targets[: size - len(drawn)]

    def contenders(self, prompt: Prompt, size: int = SAMPLE) -> list[Target]:
        """A sample that includes whoever is likely to hold most of the prompt."""
        drawn = self.sample(size)
        if len(drawn) == len(self.targets):
            return drawn
        keys = prompt.keys(drawn[0].cache.block_tokens)
        holders = [target for target in self._directory.suggest(keys) if target in self.members]
        return list(dict.fromkeys(holders + drawn))
