"""The proxy's and the workers' timings, held until those of one request can be joined."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any, Self

import msgspec
from msgspec.structs import replace

Json = dict[str, Any]

# A context worker's record waits for its request to end, and the longest streams take minutes.
UNJOINED_SECONDS = 900.0
MAX_UNJOINED = 20_000  # One for each request that a replica may have open.


class Passage(msgspec.Struct, frozen=True):
    """One request as a proxy saw it."""

    context: str  # The workers' addresses.
    generation: str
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


class Leg(msgspec.Struct, frozen=True):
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


class Entries(msgspec.Struct, frozen=True):
    """What one replica hands to another."""

    passages: list[Passage] = []
    legs: list[Leg] = []
    version: int = 1


class Ledger:
    """Every time in it is on this replica's clock."""

    def __init__(self, max_requests: int) -> None:
        self.own: deque[Passage] = deque(maxlen=max_requests)
        self._passages: deque[Passage] = deque(maxlen=max(max_requests, MAX_UNJOINED))
        self._legs: deque[Leg] = deque(maxlen=2 * max(max_requests, MAX_UNJOINED))

    def add(self, entries: Entries, lead: float) -> None:
        """Take in entries from a clock that is `lead` seconds ahead of ours."""
        self._passages += (passage.shifted(-lead) for passage in entries.passages)
        self._legs += (leg.shifted(-lead) for leg in entries.legs)

    def close_books(self) -> None:
        """Offer the requests that have ended so far to the next `join`.

        Do this before reading the workers, so that each has both of its legs on record.
        """
        self._passages += self.own
        self.own.clear()

    def surrender(self) -> Entries:
        self.close_books()
        entries = Entries(list(self._passages), list(self._legs))
        self._passages.clear()
        self._legs.clear()
        return entries

    def join(self, now: float) -> list[Json]:
        """Remove and return the requests whose generation worker has reported, oldest first."""
        legs = _LegIndex(self._legs)
        joined, waiting = [], []
        for passage in sorted(self._passages, key=lambda passage: passage.arrived):
            if generation := legs.take(passage.generation, passage):
                joined.append(_item(passage, legs.take(passage.context, passage), generation))
            else:
                waiting.append(passage)
        oldest = now - UNJOINED_SECONDS
        self._passages.clear()
        self._passages += (passage for passage in waiting if passage.arrived > oldest)
        self._legs.clear()
        self._legs += (leg for leg in legs.rest() if leg.arrived > oldest)
        return joined


class _LegIndex:
    def __init__(self, legs: Iterable[Leg]) -> None:
        self._legs: dict[tuple[str, int], list[Leg]] = defaultdict(list)
        for leg in legs:
            self._legs[leg.server, leg.handoff_id].append(leg)

    def take(self, server: str, passage: Passage) -> Json | None:
        """Old context workers each count from 1, so ids repeat, and time tells them apart."""
        alike = self._legs.get((server, passage.handoff_id))
        if not alike:
            return None
        nearest = min(alike, key=lambda leg: abs(leg.arrived - passage.prefilled))
        alike.remove(nearest)
        return nearest.item

    def rest(self) -> list[Leg]:
        rest = (leg for alike in self._legs.values() for leg in alike)
        return sorted(rest, key=lambda leg: leg.arrived)


def _item(passage: Passage, context: Json | None, generation: Json) -> Json:
    return {
        "ctx_server": passage.context,
        "gen_server": passage.generation,
        "disagg_server_arrival_time": passage.arrived,
        "disagg_server_first_token_time": passage.first_token,
        "ctx_perf_metrics": context,
        "gen_perf_metrics": generation,
    }


def _is_moment(name: str, value: object) -> bool:
    """Sizes stand among the times, and so do nulls and zeros for what never happened."""
    named = name.endswith(("_time", "_start", "_end"))
    return named and isinstance(value, float | int) and value != 0
