"""What it costs an agent to mirror its engine's cache."""

import time
import tracemalloc
from collections.abc import Iterable, Iterator

from benchmarks.scale.figures import Figure
from controlplane.kv_events.events import Stored
from controlplane.kv_events.mirror import CacheMirror
from controlplane.tokens.blocks import pack_tokens

PROMPT_TOKENS = 2048
PAGES = 200_000


def mirroring() -> Iterator[Figure]:
    for page_tokens in (32, 1):
        events = list(_prompts(page_tokens))
        began = time.process_time()
        pages = _filled(events).pages
        seconds = time.process_time() - began
        tracemalloc.start()
        mirror = _filled(_prompts(page_tokens))
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        title = f"An agent mirrors a {page_tokens}-token page"
        yield Figure(f"{title}, CPU", 1e6 * seconds / pages, "µs")
        yield Figure(f"{title}, memory", size / mirror.pages, "bytes")


def _prompts(page_tokens: int) -> Iterator[Stored]:
    pages = PROMPT_TOKENS // page_tokens
    for first in range(0, PAGES, pages):
        tokens = pack_tokens(range(first, first + PROMPT_TOKENS))
        yield Stored(None, range(2**63 + first, 2**63 + first + pages), tokens, page_tokens)


def _filled(events: Iterable[Stored]) -> CacheMirror:
    mirror = CacheMirror(cascade=False)
    for event in events:
        mirror.apply(event)
        mirror.take_changes(0)
    return mirror
