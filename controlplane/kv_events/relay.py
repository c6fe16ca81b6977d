"""From one worker's numbered KV events to its cache feed.

Each rank numbers its messages. A number that is too high means that events were lost, and puts the
rank's mirror in doubt. One that is too low means that the engine restarted, and clears the mirror.
Changes are gathered until a `DeltaTimer` says so, and published as one delta. While most chains
cannot be keyed, the feed reports a block size of 0, and proxies go by their routing history.
"""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from controlplane.feeds import Feed
from controlplane.feeds.cache import CacheChanges, RankChanges, pack_keys
from controlplane.kv_events.delta_timer import DeltaTimer
from controlplane.kv_events.events import Cleared, Event, Stored, Unreadable
from controlplane.kv_events.mirror import CacheMirror

log = logging.getLogger(__name__)

# A reader that joins a warm engine never learns the hot prefixes, and so cannot key what is stored
# under them. While that is most of what it sees, proxies do better with their routing history.
ORPHAN_MEMORY = 64  # Chains over which the share is averaged.
BLIND_ABOVE = 0.5
SIGHTED_BELOW = 0.2


@dataclass(slots=True)
class EventStats:
    events: int = 0
    gaps: int = 0  # Times that events were lost for good.
    restarts: int = 0  # Times that the numbering went back.
    orphans: int = 0  # Chains stored under a parent that was never announced.
    unreadable: int = 0  # Single events that were skipped.
    last_event: float | None = None  # On the monotonic clock.


class CacheRelay:
    """Keeps a mirror of each rank and publishes what changes in them."""

    def __init__(self) -> None:
        self.feed: Feed[CacheChanges] = Feed(self.snapshot)
        self.stats = EventStats()
        self._mirrors: dict[int, CacheMirror] = {}
        self._expected: dict[int, int] = {}
        # Ranks that have claimed blocks, or may have lost some. No delta clears any other, or
        # its first events would make proxies forget the prompts that they have just sent it.
        self._clearable: set[int] = set()
        self._orphan_share = 0.0
        self._blind = False
        self._published_block_tokens = 0
        self._timer = DeltaTimer(self._publish)

    @property
    def blocks(self) -> int:
        return sum(len(mirror.keys) for mirror in self._mirrors.values())

    def expected(self, rank: int) -> int:
        """The number that this rank's next message should have."""
        return self._expected.get(rank, 0)

    def receive(
        self, rank: int, number: int, events: Iterable[Event], *, cascade: bool = False
    ) -> None:
        """Take one message. `cascade` says that this engine drops descendants without an event."""
        if rank not in self._mirrors:
            self._mirrors[rank] = CacheMirror(cascade=cascade)
        mirror = self._mirrors[rank]
        if number < self.expected(rank):
            self.restart(rank)
        elif number > self.expected(rank):
            log.info(
                "KV events %d to %d of rank %d are lost", self.expected(rank), number - 1, rank
            )
            self.stats.gaps += 1
            mirror.doubt()
            self._clearable.add(rank)
        self._expected[rank] = number + 1
        for event in events:
            keyed = mirror.apply(event)
            self.stats.events += 1
            if isinstance(event, Stored) and mirror.follows(event):
                self._count_chain(orphan=not keyed)
            elif isinstance(event, Unreadable):
                self._count_unreadable(event)
            if not keyed or (number and isinstance(event, Cleared)):  # Number 0 is its start.
                self._clearable.add(rank)
        self.stats.last_event = time.monotonic()
        self._publish_soon()

    def restart(self, rank: int) -> None:
        """The rank's numbering began again, and so did its cache."""
        log.info("KV events of rank %d are numbered from the start again", rank)
        self.stats.restarts += 1
        self._expected.pop(rank, None)
        self._clearable.add(rank)
        if mirror := self._mirrors.get(rank):
            mirror.clear()
        self._publish_soon()

    def reset(self) -> None:
        """Forget everything: the events that follow, if any, are another engine's."""
        for mirror in self._mirrors.values():
            mirror.clear()
        self._clearable.update(self._mirrors)
        self._publish()
        self._mirrors.clear()
        if self._published_block_tokens:  # Otherwise readers have yet to be told.
            self._clearable.clear()
        self._expected.clear()
        self._orphan_share, self._blind = 0.0, False
        self._publish()

    def snapshot(self) -> CacheChanges:
        self._publish()  # Or the next delta would repeat part of this snapshot.
        return self._everything()

    def _count_chain(self, *, orphan: bool) -> None:
        self.stats.orphans += orphan
        self._orphan_share += (orphan - self._orphan_share) / ORPHAN_MEMORY
        self._blind = self._orphan_share > (SIGHTED_BELOW if self._blind else BLIND_ABOVE)

    def _count_unreadable(self, event: Unreadable) -> None:
        self.stats.unreadable += 1
        if (count := self.stats.unreadable).bit_count() == 1:  # There may be one at every step.
            log.warning(
                "Skipped a KV event that cannot be read (%d so far): %s", count, event.reason
            )

    def _block_tokens(self) -> int:
        sizes = (mirror.block_tokens for mirror in self._mirrors.values())
        return 0 if self._blind else max(sizes, default=0)

    def _everything(self) -> CacheChanges:
        size = self._block_tokens()
        ranks = (
            RankChanges(rank, cleared=True, stored=pack_keys(mirror.keys if size else ()))
            for rank, mirror in self._mirrors.items()
        )
        return self._in_blocks_of(size, ranks)

    def _in_blocks_of(self, size: int, ranks: Iterable[RankChanges]) -> CacheChanges:
        """A feed has one block size, so a rank that has another claims nothing."""
        return CacheChanges(
            size,
            [
                changes
                if self._mirrors[changes.rank].block_tokens == size
                else RankChanges(changes.rank, cleared=True)
                for changes in ranks
            ],
        )

    def _publish_soon(self) -> None:
        misleading = any(mirror.is_misleading for mirror in self._mirrors.values())
        if misleading or self._block_tokens() != self._published_block_tokens:
            self._timer.urgently()  # What readers believe is wrong, and not just a little old.
        else:
            self._timer.soon(self.feed.readers)

    def _publish(self) -> None:
        self._timer.cancel()
        # The second round removes the short-lived blocks that the first has named.
        rounds = self._take_changes(), self._take_changes()
        size = self._block_tokens()
        if size != self._published_block_tokens:
            self._published_block_tokens = size
            self._send(self._everything())
        elif size:
            for changes in filter(None, rounds):
                self._send(self._in_blocks_of(size, changes))

    def _take_changes(self) -> list[RankChanges]:
        taken = (mirror.take_changes(rank) for rank, mirror in self._mirrors.items())
        return [changes for changes in taken if changes]

    def _send(self, delta: CacheChanges) -> None:
        ranks = [
            changes if changes.rank in self._clearable else replace(changes, cleared=False)
            for changes in delta.ranks
        ]
        self._clearable.update(changes.rank for changes in ranks if changes.stored)
        self.feed.publish(replace(delta, ranks=ranks))
