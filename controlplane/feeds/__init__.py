"""Feeds: a snapshot and then numbered deltas, over one long-lived HTTP response.

A `Feed` sends each new reader a snapshot of its whole state, then every change as a delta, and a
heartbeat when there is none. `follow` is the reading end. Whatever goes wrong, be it a gap in the
numbers, a malformed frame or silence, it reconnects and starts again from a snapshot. The publisher
never waits for a reader: one that falls too far behind is disconnected.

There are two feeds. In the load feed (`load.py`) each proxy says what it has booked on each worker.
In the cache feed (`cache.py`) an agent or the leading monitor says which KV blocks a worker holds.
"""

from controlplane.feeds.follower import Reader, follow
from controlplane.feeds.publisher import Feed

__all__ = ["Feed", "Reader", "follow"]
