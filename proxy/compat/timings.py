"""The proxy's and the workers' timings, held until those of one request can be joined."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any, Self

import msgspec
from msgspec.structs import replace

Json = dict[str, Any]

# A prefill worker's record waits for its request to end, and the longest streams take minutes.
UNJOINED_SECONDS = 900.0
MAX_UNJOINED = 20_000  # One for each request that a replica may have open.


class ProxyTiming(msgspec.Struct, frozen=True):
    """One request as a proxy saw it."""

    # The workers' addresses. Replicas send these to each other by their released names.
    prefill: str = msgspec.field(name="context")
    decode: str = msgspec.field(name="generation")
    handoff_id: int
    arrived: float
    prefilled: float
    first_token: float

    def shifted(self, seconds: float) -> Self:
        return replace(
            self,
            arrived=self.arrived + seconds,
            prefilled=self.prefilled + seconds,
            first_token=self.first_token + seconds,
        )


class WorkerTiming(msgspec.Struct, frozen=True):
    """One request as a worker saw it. Only its times are ever changed."""

    server: str
    handoff_id: int
    item: Json

    @classmethod
    def parse(cls, server: str, item: Json) -> Self | None:
        """None for a request that was not handed off, or a record that has no times."""
        match item:
            case {
                "ctx_request_id": int(handoff_id),
                "perf_metrics": {"timing_metrics": {"arrival_time": float() | int()}},
            }:
                return cls(server, handoff_id, item)
        return None

    @property
    def arrived(self) -> float:
        return float(self.item["perf_metrics"]["timing_metrics"]["arrival_time"])

    def shifted(self, seconds: float) -> Self:
        metrics = self.item["perf_metrics"]
        timings = {
            name: value + seconds if _is_moment(name, value) else value
            for name, value in metrics["timing_metrics"].items()
        }
        return replace(
            self, item=self.item | {"perf_metrics": metrics | {"timing_metrics": timings}}
        )


class TimingBatch(msgspec.Struct, frozen=True):
    """What one replica hands to another."""

    requests: list[ProxyTiming] = msgspec.field(default_factory=list, name="passages")
    legs: list[WorkerTiming] = []
    version: int = 1


class TimingStore:
    """Every time in it is on this replica's clock."""

    def __init__(self, max_requests: int) -> None:
        self.own: deque[ProxyTiming] = deque(maxlen=max_requests)
        self._requests: deque[ProxyTiming] = deque(maxlen=max(max_requests, MAX_UNJOINED))
        self._legs: deque[WorkerTiming] = deque(maxlen=2 * max(max_requests, MAX_UNJOINED))

    def add(self, batch: TimingBatch, offset: float) -> None:
        """Take in timings from a clock that is `offset` seconds ahead of ours."""
        self._requests += (request.shifted(-offset) for request in batch.requests)
        self._legs += (leg.shifted(-offset) for leg in batch.legs)

    def offer_own(self) -> None:
        """Offer the requests that have ended so far to the next `join`.

        Do this before reading the workers, so that each has both of its legs on record.
        """
        self._requests += self.own
        self.own.clear()

    def hand_over(self) -> TimingBatch:
        self.offer_own()
        batch = TimingBatch(list(self._requests), list(self._legs))
        self._requests.clear()
        self._legs.clear()
        return batch

    def join(self, now: float) -> list[Json]:
        """Remove and return the requests whose decode worker has reported, oldest first."""
        legs = _WorkerTimingIndex(self._legs)
        joined, waiting = [], []
        for request in sorted(self._requests, key=lambda request: request.arrived):
            if decode := legs.take(request.decode, request):
                joined.append(_item(request, legs.take(request.prefill, request), decode))
            else:
                waiting.append(request)
        oldest = now - UNJOINED_SECONDS
        self._requests.clear()
        self._requests += (request for request in waiting if request.arrived > oldest)
        self._legs.clear()
        self._legs += (leg for leg in legs.rest() if leg.arrived > oldest)
        return joined


class _WorkerTimingIndex:
    def __init__(self, legs: Iterable[WorkerTiming]) -> None:
        self._legs: dict[tuple[str, int], list[WorkerTiming]] = defaultdict(list)
        for leg in legs:
            self._legs[leg.server, leg.handoff_id].append(leg)

    def take(self, server: str, request: ProxyTiming) -> Json | None:
        """Old prefill workers each count from 1, so ids repeat, and time tells them apart."""
        alike = self._legs.get((server, request.handoff_id))
        if not alike:
            return None
        nearest = min(alike, key=lambda leg: abs(leg.arrived - request.prefilled))
        alike.remove(nearest)
        return nearest.item

    def rest(self) -> list[WorkerTiming]:
        rest = (leg for alike in self._legs.values() for leg in alike)
        return sorted(rest, key=lambda leg: leg.arrived)


def _item(request: ProxyTiming, prefill: Json | None, decode: Json) -> Json:
    return {
        "ctx_server": request.prefill,
        "gen_server": request.decode,
        "disagg_server_arrival_time": request.arrived,
        "disagg_server_first_token_time": request.first_token,
        "ctx_perf_metrics": prefill,
        "gen_perf_metrics": decode,
    }


def _is_moment(name: str, value: object) -> bool:
    """Sizes stand among the times, and so do nulls and zeros for what never happened."""
    named = name.endswith(("_time", "_start", "_end"))
    return named and isinstance(value, float | int) and value != 0
