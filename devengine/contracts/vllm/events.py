"""vLLM's encoding of KV events."""

from typing import Any

from devengine.core.cache import Cleared, Removed, Stored


def describe(block_size: int, event: Stored | Removed | Cleared) -> list[Any]:
    match event:
        case Stored():
            adapter = event.adapter
            extra_keys = [[adapter.name] if adapter else [] for _ in event.keys]
            if event.salt and event.parent is None:
                extra_keys[0].append(event.salt)
            stored = {
                "type": "BlockStored",
                "block_hashes": event.keys,
                "parent_block_hash": event.parent,
                "token_ids": event.tokens.tolist(),
                "block_size": block_size,
                "lora_id": adapter and adapter.number,
                "medium": "GPU",
                "lora_name": adapter and adapter.name,
                "extra_keys": [keys or None for keys in extra_keys],
                "group_idx": 0,
                "kv_cache_spec_kind": "full_attention",
            }
            return [stored]
        case Removed():
            return [
                {"type": "BlockRemoved", "block_hashes": [key], "medium": "GPU", "group_idx": 0}
                for key in event.keys
            ]
        case Cleared():
            return [{"type": "AllBlocksCleared"}]
