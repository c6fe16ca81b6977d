"""The fields of a request's body that make up its prompt. Any of them may be malformed."""

import re

import msgspec
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from controlplane.tokens.blocks import TOKEN_BYTES, pack_tokens, root_key
from controlplane.tokens.chat_template import Fields, Untokenizable, option, parse
from proxy.routing.requests import Prompt

BYTES_PER_TOKEN = TOKEN_BYTES  # About right for English, and it lets text be hashed as tokens are.
MAX_HASHED_BYTES = 512 << 10  # Some 128,000 tokens. A longer prompt is matched by its start.
MEDIA_TOKENS = 1024  # An image's order of magnitude; its size in base64 says nothing.
MAX_MEDIA_PARTS = 256  # More than any engine takes in one prompt.

_PROMPT_FIELDS = ("messages", "prompt", "input_ids", "text")
_NULL = msgspec.Raw(b"null")
_ABSENT = ("", msgspec.Raw(b""))
_MEDIA = re.compile(rb";base64,")
_IDS = re.compile(rb"\[\s*\d")
_BYTES_PER_ID = 7  # Five digits, a comma and a space.
_QUOTE = re.compile(rb'"')


def prompt_field(fields: Fields) -> tuple[str, msgspec.Raw]:
    """The name and the JSON of the field that holds the prompt. Both are empty if none does."""
    for name in _PROMPT_FIELDS:
        if name in fields and fields[name] != _NULL:
            return name, fields[name]
    return _ABSENT


def text_or_ids(name: str, raw: msgspec.Raw) -> str | bytes:
    """A completion's prompt: its text, or its packed token ids. A batch of one is unwrapped."""
    value = parse(name, raw)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str | list):
        value = value[0]
    if isinstance(value, str):
        return value
    try:
        return pack_tokens(value)
    except (TypeError, OverflowError) as error:
        raise Untokenizable(f"`{name}` is neither text nor token ids") from error


def root_of(fields: Fields) -> int:
    """The key that precedes the first block. It keeps LoRA adapters and cache salts apart."""
    if "cache_salt" not in fields and "lora_path" not in fields:
        return 0
    lora, salt = option(fields, "lora_path", str, ""), option(fields, "cache_salt", str, "")
    return root_key(lora or None, salt or None)


def length_only(fields: Fields) -> Prompt:
    """A prompt with only a guess at its length, for policies that need no more."""
    return Prompt(len(prompt_field(fields)[1]) // BYTES_PER_TOKEN, exact=False)


def guess_tokens(fields: Fields) -> int:
    """A length without a tokenizer, also for an embedding's or a Responses request's `input`."""
    name, prompt = prompt_field(fields)
    if name != "messages" and _IDS.match(prompt):
        return len(prompt) // _BYTES_PER_ID
    pieces = _without_media(memoryview(prompt if name else fields.get("input", b"")))
    return (sum(map(len, pieces)) + len(fields.get("tools", b""))) // BYTES_PER_TOKEN


def of_ids(packed: bytes, root: int) -> Prompt:
    return Prompt(len(packed) // TOKEN_BYTES, packed, root)


def hashed_text(fields: Fields) -> Prompt:
    """A prompt whose JSON stands in for its tokens. Only routing history can match its keys."""
    pieces = _without_media(memoryview(prompt_field(fields)[1]))
    start = bytearray()
    for piece in pieces:
        start += piece[: MAX_HASHED_BYTES - len(start)]
    root, tools = 1, len(fields.get("tools", b""))
    for name in ("tools", "chat_template_kwargs", "cache_salt", "lora_path"):
        root = xxh3_64_intdigest(fields.get(name, b""), root)
    tokens = (sum(map(len, pieces)) + tools) // BYTES_PER_TOKEN
    return Prompt(tokens, bytes(start), root, exact=False)


def in_session(prompt: Prompt, fields: Fields, session: int) -> Prompt:
    """Have a prompt that could not be tokenized match the ranks that have served its session."""
    if not prompt.tokens:  # As in a Responses request that is passed on. A hit needs a length.
        prompt = Prompt(len(fields.get("input", b"")) // BYTES_PER_TOKEN, exact=False)
    prompt.session = session
    return prompt


def _without_media(text: memoryview) -> list[bytes | memoryview]:
    """Each inline image becomes its digest, padded to the length that its tokens might have."""
    pieces: list[bytes | memoryview] = []
    position = 0
    for _ in range(MAX_MEDIA_PARTS):
        media = _MEDIA.search(text, position, position + MAX_HASHED_BYTES)
        if media is None or (quote := _QUOTE.search(text, media.start())) is None:
            break
        digest = xxh3_64_hexdigest(text[media.start() : quote.start()]).encode()
        pieces += [text[position : media.start()], digest.ljust(MEDIA_TOKENS * BYTES_PER_TOKEN)]
        position = quote.start()
    return [*pieces, text[position:]]
