"""Follows each worker's cache feed into the router."""

import asyncio
import time
from enum import StrEnum

from controlplane.feeds import follow
from controlplane.feeds.cache import CacheChanges
from controlplane.workers import Worker
from proxy.routing.router import Router


class FeedState(StrEnum):
    NONE = "none"  # The worker has no feed, or no policy here reads caches.
    DOWN = "down"
    SILENT = "silent"  # Connected, but the engine has not reported a single block.
    LIVE = "live"


class CacheFeed:
    """Reads one worker's feed until closed. While the feed is down, its blocks still count."""

    def __init__(self, router: Router, worker: Worker, url: str, secret: str | None) -> None:
        self.origin = url, worker.dp_ranks  # A change in either needs a new snapshot.
        self.resets = 0  # Times that the feed broke, or that its publisher lost track.
        self.changed_at: float | None = None
        self._connected = False
        self._router = router
        self._worker_id = worker.id
        self._task = asyncio.create_task(follow(url, CacheChanges, self, secret=secret))

    @property
    def state(self) -> FeedState:
        if not self._connected:
            return FeedState.DOWN
        return FeedState.SILENT if self.changed_at is None else FeedState.LIVE

    def close(self) -> None:
        self._task.cancel()

    def reset(self, snapshot: CacheChanges) -> None:
        self._connected = True
        self._forward(snapshot, is_snapshot=True)

    def apply(self, delta: CacheChanges) -> None:
        if self.changed_at is not None and any(rank.cleared for rank in delta.ranks):
            self.resets += 1
        self._forward(delta, is_snapshot=False)

    def lost(self) -> None:
        self._connected = False
        self.resets += 1

    def _forward(self, changes: CacheChanges, is_snapshot: bool) -> None:
        if any(rank.stored or rank.removed for rank in changes.ranks):
            self.changed_at = time.monotonic()
        self._router.apply_cache_changes(self._worker_id, changes, is_snapshot)
