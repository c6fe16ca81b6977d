"""The load feed: what one proxy replica has booked, has just routed, and is holding back.

Counts are absolute, so a lost message cannot leak one, and they lapse with the connection.
"""

import asyncio
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Annotated, Self

import msgspec

from controlplane.feeds.cache import MAX_RANKS, check_keys
from controlplane.feeds.follower import follow
from controlplane.feeds.wire import FeedBroken
from controlplane.workers import Replica

LOAD_FEED_PATH = "/feeds/load"

# Room for 2 MB of routing history and 50,000 ranks. It is far below the cache feed's limit, because
# a report is made of small objects that can take a hundred times their size on the wire.
MAX_REPORT_BYTES = 8 << 20
MAX_WORKERS = 1 << 16  # For one replica, in case it never says that any has gone.

# Replicas adopt each other's figures, so one NaN or infinity would spread and stay.
Finite = Annotated[float, msgspec.Meta(ge=-1e15, le=1e15)]
Moment = Annotated[float, msgspec.Meta(ge=0, le=1e60)]

# A replica keeps several of these structs for each peer and worker, and replaces them all the time.
# They form no cycles, so `gc=False` spares the collector its part in that.


class Pace(msgspec.Struct, array_like=True, gc=False):
    """What has been learned of one rank's prefill speed. Means favour recent requests."""

    samples: int = 0
    tokens: Finite = 0.0  # Mean uncached tokens of a request.
    busy: Finite = 0.0  # Mean seconds that a request added to the rank's busy time.
    alone: Finite = 0.0  # Mean seconds that a request would have taken on an idle rank.
    best_latency: Finite = 0.0
    best_per_token: Finite = 0.0
    queues: bool = False  # Whether a request has been seen to wait behind others.


class Moments(msgspec.Struct, array_like=True, frozen=True):
    """The weighted sums from which least squares find the costs that make up some time."""

    samples: int
    noise: Finite  # The relative error of one.
    weight: Finite
    terms: list[list[Moment]]  # The products of each two of a sample's terms.
    times: list[Moment]  # The product of each term and the time.
    bias: Finite = 0.0  # How far the latest samples have missed to one side.


class Learned(msgspec.Struct, array_like=True, frozen=True):
    """What is known of one rank's costs. `proxy/routing/goodput/costs.py` has the terms."""

    steps: Moments
    prefills: Moments
    chunks: Moments
    handoffs: Moments


class BatchLoad(msgspec.Struct, array_like=True, gc=False):
    """The legs that a replica follows closely on one rank, because their model has targets."""

    bookings: int = 0  # Their part of `RankLoad.active`.
    booked_tokens: int = 0  # Their part of `RankLoad.tokens`.
    streams: int = 0  # Answers that the rank is decoding, or is about to.
    planned: int = 0  # The KV tokens that those will hold, on average.
    shared: int = 0  # Of these, the tokens of prefixes that are in memory only once.
    running: int = 0  # The streams that have their first token.
    kv_tokens: int = 0  # What those hold now.
    prefills: int = 0  # Sent, and not yet ended.
    backlog: int = 0  # Their uncached tokens.
    work: Finite = 0.0  # The seconds that they take.
    sent: int = 0  # The uncached tokens of all prefills ever.
    interactive: Finite = 0.0  # The share of its time lately spent on prefills, batch work aside.
    slack: Finite = 1e9  # The longest pause, in seconds, that all the streams can afford.
    waiting: bool = False  # Whether a stream seems to wait for a place in the engine's batch.
    learned: Learned | None = None  # Only if it has changed.


class RankLoad(msgspec.Struct, array_like=True, gc=False):
    """One replica's part in the load of one data-parallel rank."""

    active: int = 0  # Requests that the rank is computing, or has yet to.
    tokens: int = 0  # Their prompt tokens.
    prefilling: int = 0  # Requests that are sent and not yet prefilled.
    backlog: int = 0  # Their uncached tokens.
    waiting: int = 0  # Uncached tokens that wait in the replica for this rank.
    prefills: int = 0  # How many have ever finished.
    pace: Pace | None = None
    batch: BatchLoad | None = None


class WorkerLoad(msgspec.Struct, array_like=True, gc=False):
    requests: int = 0  # Everything booked on the worker, pending transfers included.
    progress: int = 0  # Rises with output on a stream, and with each whole answer of 200.
    ranks: Annotated[list[RankLoad], msgspec.Meta(max_length=MAX_RANKS)] = []


class Routed(msgspec.Struct, array_like=True, gc=False):
    """Blocks that a rank is about to hold, as packed block keys."""

    worker: str
    rank: int
    keys: bytes
    in_order: bool = False  # They are consecutive blocks of one prompt.
    sessions: bytes = b""  # The keys of the sessions that were named, packed in the same way.

    def __post_init__(self) -> None:
        check_keys(self.keys)
        check_keys(self.sessions)


class Claim(msgspec.Struct, array_like=True):
    """A request near the head of a replica's queue. Ranks are named `worker@rank`."""

    model: str
    serial: int
    due_in: Finite  # Seconds, since replicas share no clock. The earliest goes first.
    age: Finite
    home: str  # The rank that it waits for.
    uncached: dict[str, int]  # Tokens to prefill on the ranks that hold more of it than others.
    uncached_elsewhere: int
    tolled: int  # Its length, less a discount for any prefix that other prompts share.
    tokens: int = 0  # Its length.
    tier: int = 0
    tenant: str = ""
    is_new: bool = True  # It continues nothing that the cluster has begun.
    is_too_long: bool = False  # No rank could prefill it in time.


class Charge(msgspec.Struct, array_like=True):
    """What a tenant has been served since the last report."""

    model: str
    tier: int
    tenant: str
    requests: int
    amount: Finite  # Tokens, divided by the tenant's weight.


class LoadReport(msgspec.Struct, omit_defaults=True):
    """A snapshot, or a delta that names only the workers whose load has changed."""

    revision: int  # Of the store, as far as this replica has applied it.
    workers: dict[str, WorkerLoad] = {}
    gone: list[str] = []  # Workers that have left the view, with nothing booked on them.
    routed: list[Routed] = []
    claims: list[Claim] = []  # All of them, each time.
    charges: list[Charge] = []


class ClusterLoad:
    """Follows the load feeds of a changing set of replicas. Use it as an async context manager."""

    def __init__(
        self,
        secret: str | None,
        on_report: Callable[[str, LoadReport | None], None] = lambda _replica, _report: None,
    ) -> None:
        """`on_report` gets each replica's id and report, or None once its reports have lapsed."""
        # Only `revision` and `workers` are kept, and only for replicas whose feed is connected.
        self.reports: dict[str, LoadReport] = {}
        self.changed = asyncio.Event()  # Set by every change. Whoever waits on it clears it.
        self._secret = secret
        self._on_report = on_report
        self._followers: dict[Replica, asyncio.Task[None]] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        followers = list(self._followers.values())
        self.follow(())
        await asyncio.gather(*followers, return_exceptions=True)

    def follow(self, replicas: Iterable[Replica]) -> None:
        """Follow these replicas from now on, and no others."""
        wanted = set(replicas)
        for replica in self._followers.keys() - wanted:
            self._followers.pop(replica).cancel()
            self._lapse(replica.id)
        for replica in wanted - self._followers.keys():
            url = replica.admin_url + LOAD_FEED_PATH
            reading = follow(
                url,
                LoadReport,
                _Reader(self, replica),
                secret=self._secret,
                max_frame_bytes=MAX_REPORT_BYTES,
            )
            self._followers[replica] = asyncio.create_task(reading)
        self.changed.set()

    def holding(self, worker_id: str, revision: int) -> list[str]:
        """The replicas that have yet to report `revision` with nothing booked on the worker."""
        return [
            replica.id
            for replica in self._followers
            if (report := self.reports.get(replica.id)) is None
            or report.revision < revision
            or report.workers.get(worker_id, _NO_LOAD).requests
        ]

    def _take(self, replica_id: str, report: LoadReport) -> None:
        known = self.reports.setdefault(replica_id, LoadReport(report.revision))
        known.revision = report.revision
        known.workers.update(report.workers)
        for worker_id in report.gone:
            known.workers.pop(worker_id, None)
        if len(known.workers) > MAX_WORKERS:
            raise FeedBroken(f"it reports on more than {MAX_WORKERS} workers")
        self._on_report(replica_id, report)
        self.changed.set()

    def _lapse(self, replica_id: str) -> None:
        if self.reports.pop(replica_id, None) is not None:
            self._on_report(replica_id, None)
            self.changed.set()


_NO_LOAD = WorkerLoad()


class _Reader:
    def __init__(self, cluster: ClusterLoad, replica: Replica) -> None:
        self._cluster = cluster
        self._replica = replica

    def reset(self, snapshot: LoadReport) -> None:
        self.apply(snapshot)

    def apply(self, delta: LoadReport) -> None:
        # A cancelled follower's socket can deliver once more before its task unwinds.
        if self._replica in self._cluster._followers:
            self._cluster._take(self._replica.id, delta)

    def lost(self) -> None:
        self._cluster._lapse(self._replica.id)
