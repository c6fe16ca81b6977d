"""The msgpack batches of KV events that SGLang and vLLM publish, in both of their encodings.

An engine's own cache shares its stream with any connector that offloads blocks, and connectors say
less: vLLM's sends no tokens, or no salt, and LMCache names no adapter. So their stores only count
as copies of pages that the engine itself has described. Each event is read by itself, and one that
cannot be read costs no other.

A page may depend on more than its tokens, its adapter's name and its salt: on an image, say. No
proxy can derive its key, so it is given a token that no prompt has. Neither it nor any page after
it can then pass for plain text.
"""

import math
from typing import Annotated, Any

import msgspec

from controlplane.capabilities import Engine
from controlplane.feeds.cache import MAX_BLOCK_TOKENS
from controlplane.kv_events.events import (
    GPU,
    Cleared,
    Copied,
    EngineHash,
    Event,
    MalformedEvent,
    Removed,
    Stored,
    Unreadable,
)
from controlplane.tokens.blocks import pack_tokens, root_key

# Events are decoded one at a time, since their Python objects can take 70 times the bytes.
MAX_EVENTS = 1 << 20  # In one batch: with pages of one token, a step that stores a million.
MAX_EVENT_BYTES = 8 << 20  # One chain of a million tokens.

_DESCRIBED_MEDIA = (None, GPU, "CPU_PINNED")  # The last is SGLang's own hierarchical cache.
_FOREIGN_TOKEN = 2**32 - 1  # The highest that can be packed, and far beyond any vocabulary.
_DAMAGE = (msgspec.DecodeError, ValueError, RecursionError)


class UnchainedHashes(Exception):
    """Old SGLang hashes each page alone and drops parent links, so no prefix can be rebuilt."""


class _Batch(msgspec.Struct, array_like=True):
    timestamp: float
    events: Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_EVENTS)]


class _BlockStored(msgspec.Struct):
    block_hashes: list[Any]
    parent_block_hash: Any
    token_ids: list[int | tuple[int, int]] | None = None  # Pairs where EAGLE keys by bigrams.
    block_size: Annotated[int, msgspec.Meta(ge=0, le=MAX_BLOCK_TOKENS)] | None = None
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
        batch = _batches.decode(payload)
    except _DAMAGE as error:
        raise MalformedEvent(str(error)) from error
    events = (_decode_event(packed, engine) for packed in batch.events)
    return [event for event in events if event is not None]


def _decode_event(packed: msgspec.Raw, engine: Engine) -> Event | None:
    try:
        return _translate(_named(packed, engine))
    except _DAMAGE as error:
        return Unreadable(str(error))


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
    if isinstance(metadata := fields.get("lora_name"), dict):  # SGLang's salt has that place.
        fields |= {"lora_name": None, "cache_salt": metadata.get("cache_salt")}
    return fields


def _translate(fields: dict[str, Any]) -> Event | None:
    if fields.get("ownership") is not None or fields.get("locality") == "REMOTE":
        return None  # Held by a shared store, and not by this worker.
    match fields.get("type"):
        case "BlockStored":
            return _stored(msgspec.convert(fields, _BlockStored))
        case "BlockRemoved":
            event = msgspec.convert(fields, _BlockRemoved)
            return Removed(list(map(_hash, event.block_hashes)), event.medium, event.group_idx or 0)
        case "AllBlocksCleared":
            return Cleared()
    return None


def _stored(event: _BlockStored) -> Stored | Copied:
    hashes, group = list(map(_hash, event.block_hashes)), event.group_idx or 0
    tokens, size = event.token_ids or [], event.block_size or 0
    pages = len(tokens) // size if size else 0
    # Where tokens are missing, or hashes are, nothing says which belongs to which.
    if event.medium not in _DESCRIBED_MEDIA or not 0 < pages <= len(hashes):
        return Copied(hashes, event.medium, group)
    ids = _plain_ids(tokens)
    salt, foreign_page = _salt_and_first_foreign_page(event)
    if foreign_page is not None and foreign_page < pages:
        ids[foreign_page * size] = _FOREIGN_TOKEN
    return Stored(
        parent=None if event.parent_block_hash is None else _hash(event.parent_block_hash),
        hashes=hashes[:pages],
        tokens=pack_tokens(ids),
        page_tokens=size,
        root=root_key(event.lora_name or None, salt or None),
        medium=event.medium,
        group=group,
        window=_window(event),
    )


def _plain_ids(tokens: list[int | tuple[int, int]]) -> list[int]:
    # Neighbouring bigrams overlap, so their first halves spell the prompt.
    ids = [token if isinstance(token, int) else token[0] for token in tokens]
    # SGLang fills an image's place with numbers of up to 63 bits.
    return [token if 0 <= token < _FOREIGN_TOKEN else _FOREIGN_TOKEN for token in ids]


def _salt_and_first_foreign_page(event: _BlockStored) -> tuple[str | None, int | None]:
    """A page's extra keys are its adapter's name, any images, and on a first page the salt."""
    salt = event.cache_salt
    if event.lora_id is not None and not event.lora_name:
        return salt, 0  # An adapter's number says nothing to a proxy.
    for page, keys in enumerate(event.extra_keys or ()):
        rest = keys or []
        if event.lora_name and rest[:1] == [event.lora_name]:
            rest = rest[1:]
        match rest:
            case []:
                pass
            case [str(first_salt)] if page == 0 and event.parent_block_hash is None:
                salt = first_salt
            case _:
                return salt, page
    return salt, None


def _window(event: _BlockStored) -> float:
    if event.kv_cache_spec_sliding_window:
        return event.kv_cache_spec_sliding_window
    kind = event.kv_cache_spec_kind or "full_attention"
    return math.inf if kind.endswith(("full_attention", "mla_attention")) else 0


def _hash(value: object) -> EngineHash:
    if not isinstance(value, EngineHash):
        raise ValueError(f"a block hash cannot be a {type(value).__name__}")
    return value
