"""The msgpack batches of KV events that SGLang and vLLM publish, in both of their encodings."""

import math
from typing import Annotated, Any

import msgspec

from controlplane.capabilities import Engine
from controlplane.kv_events.events import (
    Cleared,
    EngineHash,
    Event,
    MalformedEvent,
    Removed,
    Stored,
)
from controlplane.tokens.blocks import pack_tokens, root_key

# Events are decoded one at a time, since their Python objects can take 70 times the bytes.
MAX_EVENTS = 1 << 20  # In one batch: with pages of one token, a step that stores a million.
MAX_EVENT_BYTES = 8 << 20  # One chain of a million tokens.


class UnchainedHashes(Exception):
    """Old SGLang hashes each page alone and drops parent links, so no prefix can be rebuilt."""


class _Batch(msgspec.Struct, array_like=True):
    timestamp: float
    events: Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_EVENTS)]


class _BlockStored(msgspec.Struct):
    block_hashes: list[Any]
    parent_block_hash: Any
    token_ids: list[int | tuple[int, int]]  # Pairs where EAGLE keys the cache by bigrams.
    block_size: Annotated[int, msgspec.Meta(gt=0)]
    lora_id: int | str | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None  # vLLM's, for each block.
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    cache_salt: str | None = None  # SGLang's.


class _BlockRemoved(msgspec.Struct):
    block_hashes: list[Any]
    medium: str | None = None
    group_idx: int | None = None


# Older releases send arrays: the tag, and then the fields in the order above.
_ARRAY_FIELDS = {
    "BlockStored": ("type", *_BlockStored.__struct_fields__),
    "BlockRemoved": ("type", *_BlockRemoved.__struct_fields__),
}
_batches = msgspec.msgpack.Decoder(_Batch)
_events: msgspec.msgpack.Decoder[dict[str, Any] | list[Any]] = msgspec.msgpack.Decoder(
    dict[str, Any] | list[Any]
)


def decode_batch(payload: bytes, engine: Engine) -> list[Event]:
    try:
        events = (_translate(_named(raw, engine)) for raw in _batches.decode(payload).events)
        return [event for event in events if event is not None]
    except (msgspec.DecodeError, ValueError, OverflowError, RecursionError) as error:
        raise MalformedEvent(str(error)) from error


def _named(packed: msgspec.Raw, engine: Engine) -> dict[str, Any]:
    if len(packed) > MAX_EVENT_BYTES:
        raise ValueError(f"an event of {len(packed)} bytes is over the limit of {MAX_EVENT_BYTES}")
    raw = _events.decode(packed)
    if isinstance(raw, dict):
        return raw
    names = _ARRAY_FIELDS.get(str(raw[0]) if raw else "", ("type",))
    fields = dict(zip(names, raw, strict=False))
    # SGLang chained its hashes before it added `medium`.
    if engine.can.send_unchained_hashes and "token_ids" in fields and "medium" not in fields:
        raise UnchainedHashes
    return fields


def _translate(fields: dict[str, Any]) -> Event | None:
    if fields.get("ownership") is not None:  # Held by a shared store, and not by this worker.
        return None
    match fields.get("type"):
        case "BlockStored":
            return _stored(msgspec.convert(fields, _BlockStored))
        case "BlockRemoved":
            event = msgspec.convert(fields, _BlockRemoved)
            return Removed(list(map(_hash, event.block_hashes)), event.medium, event.group_idx or 0)
        case "AllBlocksCleared":
            return Cleared()
    return None


def _stored(event: _BlockStored) -> Stored | None:
    # Neighbouring bigrams overlap, so their first halves spell the prompt.
    tokens = [token if isinstance(token, int) else token[0] for token in event.token_ids]
    whole_pages = len(tokens) // event.block_size
    if not whole_pages or whole_pages > len(event.block_hashes):
        return None  # Tokens are missing, or hashes are: nothing says which belongs to which.
    lora = event.lora_name or (None if event.lora_id is None else str(event.lora_id))
    return Stored(
        parent=None if event.parent_block_hash is None else _hash(event.parent_block_hash),
        hashes=list(map(_hash, event.block_hashes[:whole_pages])),
        tokens=pack_tokens(tokens),
        page_tokens=event.block_size,
        root=root_key(lora, event.cache_salt or _salt_among_extra_keys(event)),
        medium=event.medium,
        group=event.group_idx or 0,
        window=_window(event),
    )


def _salt_among_extra_keys(event: _BlockStored) -> str | None:
    """A first block's extra keys are the adapter's name, any images, and then the salt."""
    extras = (event.extra_keys[0] if event.extra_keys else None) or []
    if event.lora_name is not None and extras[:1] == [event.lora_name]:
        extras = extras[1:]
    return next((key for key in reversed(extras) if isinstance(key, str)), None)


def _window(event: _BlockStored) -> float:
    if event.kv_cache_spec_sliding_window:
        return event.kv_cache_spec_sliding_window
    kind = event.kv_cache_spec_kind or "full_attention"
    return math.inf if kind.endswith(("full_attention", "mla_attention")) else 0


def _hash(value: object) -> EngineHash:
    if not isinstance(value, EngineHash):
        raise ValueError(f"a block hash cannot be a {type(value).__name__}")
    return value
