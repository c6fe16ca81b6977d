"""What the tests of feeds share: a listener for a feed, and a strict reader of cache feeds."""

from collections import defaultdict
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.routing import Route

from controlplane.feeds import follow
from controlplane.feeds.cache import CacheChanges, unpack_keys
from controlplane.net.serving import bind, http_url, serve
from controlplane.tasks import alongside
from controlplane.tokens.blocks import block_keys, pack_tokens


def keys_of(tokens, block_tokens=16, root=0):
    return set(block_keys(pack_tokens(tokens), block_tokens, root))


def held(relay, rank=0):
    """The keys that a new reader would be told of."""
    ranks = {changes.rank: changes.stored for changes in relay.snapshot().ranks}
    return set(unpack_keys(ranks.get(rank, b"")))


class CacheCopy:
    """Holds a cache feed to its promises, and keeps what it describes."""

    def __init__(self):
        self.block_tokens = None
        self.ranks = defaultdict(set)
        self.broken_promises = []

    def reset(self, snapshot):
        self.ranks.clear()
        self.apply(snapshot)

    def apply(self, delta):
        self.block_tokens = delta.block_tokens
        for changes in delta.ranks:
            keys = self.ranks[changes.rank]
            if changes.cleared:
                keys.clear()
            removed, stored = set(unpack_keys(changes.removed)), set(unpack_keys(changes.stored))
            if removed - keys or stored & (keys - removed):
                self.broken_promises.append(changes)
            keys -= removed
            keys |= stored

    def lost(self):
        self.block_tokens = None


@asynccontextmanager
async def following_cache(url, secret=None):
    copy = CacheCopy()
    async with alongside(follow(url, CacheChanges, copy, secret=secret)):
        yield copy
    assert not copy.broken_promises


@asynccontextmanager
async def serving(feed, *, host="127.0.0.1", port=0, secret=None):
    async def endpoint(_):
        return feed.response()

    sock = bind(host, port)
    async with alongside(serve(Starlette(routes=[Route("/feed", endpoint)]), sock, secret=secret)):
        yield http_url(host, sock.getsockname()[1]) + "/feed"
