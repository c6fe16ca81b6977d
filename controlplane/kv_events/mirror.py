"""One rank's KV cache as its events describe it, under Muster's own block keys. No I/O.

An engine names its pages by hashes that a proxy cannot compute from a prompt. But a stored event
also carries the page's tokens and its parent's hash. So the mirror remembers each page under the
engine's hash, and computes Muster's key from the parent's key and those tokens. Small pages are
grouped into blocks of at least `MIN_BLOCK_TOKENS`, and only the page that completes a block holds
its key. A chain whose parent was never seen cannot be keyed, and is skipped.

A page counts as cached while any medium, such as GPU or CPU memory, holds it. Only the GPU's events
say how large a page is and which cache group to follow. Offloading takes time, so its event may
come after the GPU's removal, and the pages that were evicted last are remembered for that.

After lost events every page is in doubt: it is remembered, but not reported until the engine stores
it or something under it. Changes add up until `take_changes` collects their net effect. A block
that came and went meanwhile is the exception. Proxies count on a routed prompt's blocks until the
feed names them, so it is reported as stored, and by the next call as removed.
"""

from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from itertools import chain, islice

from controlplane.feeds.cache import MIN_BLOCK_TOKENS, RankChanges, pack_keys
from controlplane.kv_events.events import GPU, Cleared, Copied, EngineHash, Event, Removed, Stored
from controlplane.tokens.blocks import TOKEN_BYTES, block_keys

MAX_PAGES = 2_000_000  # More tokens than one GPU caches, should every token be a page.
MAX_MEDIA = 8  # Engines know four. Any beyond the limit share one bit.
MAX_EVICTED_PAGES = 4096  # An offload is over in a few steps, which evict far fewer. About 1 MB.
# Once this share of a cache has changed, readers would route by a cache that is mostly gone.
URGENT_SHARE = 0.5


@dataclass(slots=True)
class _Page:
    parent: EngineHash | None
    key: int  # Of the last whole block, up to and including this page.
    tail: bytes  # The tokens since that block. Empty if this page completes it.
    media: int = 0  # A bit for each medium that holds it. 0 while it is in doubt.


class CacheMirror:
    """Maps the engine's hashes to block keys, and gathers the changes that readers need.

    Of several KV cache groups it follows the one with the widest window, which decides how much of
    a prompt can be reused. With `cascade`, removing a page removes its descendants too.
    """

    def __init__(self, *, cascade: bool, max_pages: int = MAX_PAGES) -> None:
        self.block_tokens = 0
        self._cascade = cascade
        self._max_pages = max_pages
        self._group: Hashable = None
        self._window = -1.0
        self._page_tokens = 0
        self._media: dict[str | None, int] = {}
        self._pages: dict[EngineHash, _Page] = {}
        self._evicted: OrderedDict[EngineHash, _Page] = OrderedDict()
        self._children: dict[EngineHash, set[EngineHash]] = {}
        # Pages that differ only in what events leave out, such as an image, share a key.
        self._holders: Counter[int] = Counter()
        self._cleared = False
        self._stored: set[int] = set()
        self._removed: set[int] = set()
        self._short_lived: set[int] = set()  # Stored and removed since the last report.

    @property
    def keys(self) -> Collection[int]:
        return self._holders.keys()

    @property
    def pages(self) -> int:
        return len(self._pages)

    @property
    def is_misleading(self) -> bool:
        """Whether so much has changed since the last report that readers should be told now."""
        changed = max(len(self._stored), len(self._removed)) + len(self._short_lived)
        return self._cleared or changed > URGENT_SHARE * len(self._holders)

    def apply(self, event: Event) -> bool:
        """False for a chain that cannot be keyed, because its parent's event was never seen."""
        match event:
            case Stored():
                if self._is_from_gpu(event):
                    self._learn_layout(event)
                return self._store(event) if self.follows(event) else True
            case Copied() if event.group == self._group:
                self._copy(event)
            case Removed() if event.group == self._group:
                self._remove(event)
            case Cleared():
                self.clear()
        return True

    def follows(self, event: Stored) -> bool:
        """Whether its pages are of the group and the size that are mirrored."""
        return event.group == self._group and event.page_tokens == self._page_tokens

    def clear(self) -> None:
        self._pages.clear()
        self._evicted.clear()
        self._children.clear()
        self._window = -1.0  # A restarted engine may have other groups, or smaller pages.
        self.doubt()

    def doubt(self) -> None:
        """Events were lost, so any page may be gone: claim none until it is seen in use again.

        The pages are remembered all the same. A hot prefix is never announced twice, and without
        it nothing that is stored under it could be keyed.
        """
        for page in self._pages.values():
            page.media = 0
        self._holders.clear()
        self._stored.clear()
        self._removed.clear()
        self._short_lived.clear()
        self._cleared = True

    def take_changes(self, rank: int) -> RankChanges | None:
        """The changes since the last call, if there are any. Two calls leave none."""
        stored = self._stored | self._short_lived
        if not (self._cleared or self._removed or stored):
            return None
        changes = RankChanges(rank, self._cleared, pack_keys(self._removed), pack_keys(stored))
        self._cleared, self._stored = False, set()
        self._removed, self._short_lived = self._short_lived, set()
        return changes

    def _is_from_gpu(self, event: Stored) -> bool:
        """Once an engine has named the GPU, an event that names no medium is a connector's."""
        return event.medium == GPU or (event.medium is None and GPU not in self._media)

    def _learn_layout(self, event: Stored) -> None:
        """Engines also announce partial pages, so the largest size is the true one.

        Whatever came before the first event that names the GPU may have been a connector's.
        """
        resized = event.group == self._group and event.page_tokens > self._page_tokens
        is_first = event.medium == GPU and GPU not in self._media and not self.follows(event)
        if is_first or resized or event.window > self._window:
            self.clear()
            self._group, self._window = event.group, event.window
            self._page_tokens = event.page_tokens
            self.block_tokens = -(-MIN_BLOCK_TOKENS // event.page_tokens) * event.page_tokens

    def _store(self, event: Stored) -> bool:
        if event.parent is None:
            key, tail = event.root, b""
        elif ancestor := self._pages.get(event.parent) or self._evicted.get(event.parent):
            key, tail = ancestor.key, ancestor.tail
        else:
            return False
        medium = self._medium_bit(event.medium)
        if self._is_from_gpu(event):  # A page may be offloaded without its prefix.
            self._confirm(event.parent, medium)
        parent, size = event.parent, self._page_tokens * TOKEN_BYTES
        for index, name in enumerate(event.hashes):
            tail += event.tokens[index * size : (index + 1) * size]
            if completed := block_keys(tail, self.block_tokens, key):
                key, tail = completed[0], b""
            self._hold(self._pages.get(name) or self._add(name, _Page(parent, key, tail)), medium)
            parent = name
        self._shed()
        return True

    def _copy(self, event: Copied) -> None:
        medium = self._medium_bit(event.medium)
        for name in event.hashes:
            if evicted := self._evicted.get(name):
                self._add(name, evicted)
            if page := self._pages.get(name):
                self._hold(page, medium)
        self._shed()

    def _remove(self, event: Removed) -> None:
        medium = self._medium_bit(event.medium)
        for name in event.hashes:
            if page := self._pages.get(name):
                if page.media & ~medium:
                    page.media &= ~medium
                else:
                    self._evict(name, page)

    def _medium_bit(self, medium: str | None) -> int:
        if medium not in self._media and len(self._media) < MAX_MEDIA:
            self._media[medium] = 1 << len(self._media)
        return self._media.get(medium, 1 << MAX_MEDIA)

    def _confirm(self, name: EngineHash | None, medium: int) -> None:
        """An engine extends only a prefix that it holds, which ends all doubt about that prefix."""
        while name is not None and (page := self._pages.get(name)) and not page.media:
            self._hold(page, medium)
            name = page.parent

    def _add(self, name: EngineHash, page: _Page) -> _Page:
        self._pages[name] = page
        self._evicted.pop(name, None)
        if self._cascade and page.parent is not None:
            self._children.setdefault(page.parent, set()).add(name)
        return page

    def _hold(self, page: _Page, medium: int) -> None:
        if not page.media and not page.tail:
            self._holders[page.key] += 1
            if self._holders[page.key] == 1:
                self._short_lived.discard(page.key)
                _note(page.key, self._stored, undoing=self._removed)
        page.media |= medium

    def _release(self, page: _Page) -> None:
        if page.media and not page.tail:
            self._holders[page.key] -= 1
            if not self._holders[page.key]:
                del self._holders[page.key]
                if page.key in self._stored:
                    self._short_lived.add(page.key)
                _note(page.key, self._removed, undoing=self._stored)

    def _evict(self, name: EngineHash, page: _Page) -> None:
        self._drop(name)
        if not self._cascade:  # Or a page could outlive its parent, which nothing would remove.
            page.media = 0
            self._evicted[name] = page
            if len(self._evicted) > MAX_EVICTED_PAGES:
                self._evicted.popitem(last=False)

    def _drop(self, first: EngineHash) -> None:
        doomed = [first]
        while doomed:
            name = doomed.pop()
            if page := self._pages.pop(name, None):
                self._release(page)
                doomed += self._children.pop(name, ())
                if page.parent is not None and page.parent in self._children:
                    self._children[page.parent].discard(name)

    def _shed(self) -> None:
        """If it is full, make room for a while: first the pages in doubt, then the oldest."""
        if len(self._pages) <= self._max_pages:
            return
        excess = len(self._pages) - self._max_pages * 7 // 8
        doubted = (name for name, page in self._pages.items() if not page.media)
        held = (name for name, page in self._pages.items() if page.media)
        for name in list(islice(chain(doubted, held), excess)):
            self._drop(name)


def _note(key: int, changes: set[int], *, undoing: set[int]) -> None:
    if key in undoing:
        undoing.remove(key)
    else:
        changes.add(key)
