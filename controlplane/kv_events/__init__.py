"""Engines' KV events, turned into the cache feed.

A reader (`subscriber.py` for ZMQ, `trtllm.py` for polling) decodes an engine's messages into the
events of `events.py`. A `CacheRelay` checks their numbering and applies them to a `CacheMirror` for
each rank, whose changes it publishes to the proxies.
"""

from controlplane.kv_events.relay import CacheRelay
from controlplane.kv_events.trtllm import read_trtllm_events

__all__ = ["CacheRelay", "read_trtllm_events"]
