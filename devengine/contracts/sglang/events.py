"""SGLang's two encodings of KV events."""

from array import array
from typing import Any

from xxhash import xxh3_64_intdigest

from devengine.core.cache import Cleared, Removed, Stored


def as_maps(page_size: int, event: Stored | Removed | Cleared) -> list[Any]:
    """1.0.1: consecutive pages share an event, and hashes are chained."""
    match event:
        case Stored():
            stored = {
                "type": "BlockStored",
                "block_hashes": [_signed(key) for key in event.keys],
                "parent_block_hash": None if event.parent is None else _signed(event.parent),
                "token_ids": event.tokens.tolist(),
                "block_size": page_size,
                "lora_id": None,
                "medium": "GPU",
            }
            namespace = {
                "cache_salt": event.salt,
                "lora_name": event.adapter and event.adapter.name,
            }
            return [stored | {field: value for field, value in namespace.items() if value}]
        case Removed():
            hashes = [_signed(key) for key in event.keys]
            return [{"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU"}]
        case Cleared():
            return [{"type": "AllBlocksCleared"}]


class TaggedArrays:
    """0.5.4: an event for each page, from which no tree can be rebuilt.

    A hash covers only its own page's tokens, and the first page of a run names no parent.
    """

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._hashes: dict[int, int] = {}  # By the cache's keys.

    def __call__(self, event: Stored | Removed | Cleared) -> list[Any]:
        match event:
            case Stored():
                return self._stored(event.keys, event.tokens)
            case Removed():
                return [["BlockRemoved", [self._hashes.pop(key)]] for key in event.keys]
            case Cleared():
                self._hashes.clear()
                return [["AllBlocksCleared"]]

    def _stored(self, keys: list[int], tokens: "array[int]") -> list[Any]:
        events, parent, size = [], None, self._page_size
        for index, key in enumerate(keys):
            page = tokens[index * size : (index + 1) * size]
            own = self._hashes[key] = _signed(xxh3_64_intdigest(page.tobytes()))
            events.append(["BlockStored", [own], parent, page.tolist(), size, None])
            parent = own
        return events


def _signed(key: int) -> int:
    return key - 2**63
