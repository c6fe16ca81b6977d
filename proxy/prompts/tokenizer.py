"""Loads a model's tokenizer and chat template, and reads prompts without stalling the event loop.

A prompt is read for one of two purposes. Resuming a stream needs its exact tokens, so
`encode_prompt` gives those or raises. Routing only needs something to match against caches, so
`read_for_routing` settles for less where it must: the hash of the text if the prompt cannot be
tokenized, and a guess at its length if there is no memory to keep it. Large prompts are read in a
thread, and the memory for that is charged to the request.
"""

import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import msgspec
import numpy as np
import tokenizers
from tokenizers import CompiledTokenizer

from controlplane.tokens.blocks import pack_tokens
from controlplane.tokens.chat_template import (
    COMPILE_ERRORS,
    TEMPLATE_FIELDS,
    ChatTemplate,
    Fields,
    Finder,
    Untokenizable,
    in_folder,
    option,
    read_special_tokens,
    read_templates,
)
from controlplane.tokens.style import PLAIN_STYLE, ChatRenderer, ChatStyle
from proxy.budget import SMALL_BUFFER_BYTES, Account
from proxy.prompts import bodies
from proxy.prompts.chats import ChatCache, TooMuchWork
from proxy.prompts.turns import TurnCache
from proxy.protocol.errors import NoRoom, detach
from proxy.protocol.fields import FALSE, only, raw
from proxy.routing.requests import Prompt

log = logging.getLogger(__name__)

# A body up to this size is read on the event loop. That takes a few milliseconds at worst, and far
# less for a known chat.
MAX_INLINE_BYTES = 128 << 10
MAX_SEARCHED_BYTES = 2 << 20  # A larger one is too, up to this size, if it continues a known chat.
MAX_TOKENIZED_BYTES = 8 << 20  # Two million tokens: past any context, so the engine will refuse it.
# The memory that tokenizing needs for each byte of a prompt. Prose measures 7, and one endless
# word 52.
SCRATCH_BYTES = 64
KEPT_BYTES_PER_TOKEN = 8  # What stays afterwards is a token's id and its share of a block's key.
DECODING_BYTES = 24  # The part of `SCRATCH_BYTES` that decoding the JSON of tiny messages needs.
# The tokenizer never gives its part back. So a text that is tokenized only for routing may be at
# most this share of the cache's size, which is 2 MiB by default, or half a million tokens.
OPTIONAL_TEXT_SHARE = 1 / 64

_DECODED_FIELDS = (
    *TEMPLATE_FIELDS,
    *("chat_template", "prompt_token_ids", "truncate_prompt_tokens"),
    *("add_special_tokens", "cache_salt", "lora_path"),
)
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_THINKING_FIELDS = ("chat_template", "chat_template_kwargs", "reasoning_effort")
_PROBE = [
    {"role": role, "content": " One, two.\n"} for role in ["user", "assistant"] * 2 + ["user"]
]


class TokenizerUnavailable(Exception):
    pass


class ChatTokenizer:
    def __init__(
        self,
        tokenizer: CompiledTokenizer,
        templates: Mapping[str, ChatTemplate],
        special_tokens: Mapping[str, str] = {},
        style: ChatStyle = PLAIN_STYLE,
    ) -> None:
        """`templates` are by name: `default`, and for some models `tool_use`."""
        self._tokenizer = tokenizer
        self._templates = templates
        self._special_tokens = special_tokens
        self.style = style
        self._renderer = ChatRenderer(templates, special_tokens, style)
        self.sampling_defaults: Mapping[str, float] = {}  # The model's own.
        self.max_optional_text = MAX_TOKENIZED_BYTES
        separator = self._find_separator()
        self._chats = (
            ChatCache(TurnCache(self._pack_if_short, separator), self._text) if separator else None
        )

    def with_style(self, style: ChatStyle) -> "ChatTokenizer":
        """One that shares this one's vocabulary. It has a cache of its own, not yet limited.

        Compiling the style's own template may take a tenth of a second.
        """
        return self if style == self.style else self._sibling(style)

    def with_empty_cache(self) -> "ChatTokenizer":
        return self._sibling(self.style)

    def _sibling(self, style: ChatStyle) -> "ChatTokenizer":
        styled = ChatTokenizer(self._tokenizer, self._templates, self._special_tokens, style)
        styled.sampling_defaults = self.sampling_defaults
        return styled

    @property
    def template_error(self) -> str | None:
        """Why no chat can be rendered, if that is so. Other prompts are read all the same."""
        return self._renderer.error

    @cached_property
    def shows_late_system(self) -> bool:
        """Whether a system message in mid-chat reaches the prompt. Some templates refuse one."""
        late = {"role": "system", "content": "Said late."}
        messages = msgspec.Raw(msgspec.json.encode([*_PROBE[:2], late, *_PROBE[2:]]))
        try:
            return late["content"] in self._text({"messages": messages})
        except Untokenizable:
            return self.template_error is not None  # Then only the engine knows.

    def reasoning_tags(self, fields: Fields) -> tuple[str, str] | None:
        """What the template writes before a turn's reasoning, and between that and its text."""
        question = only(dict(fields), *_THINKING_FIELDS) | {"messages": raw(_PROBE[:1])}
        turn = {
            "role": "assistant",
            "reasoning": "Hmm",
            "reasoning_content": "Hmm",
            "content": "So",
        }
        answered = question | {"messages": raw([_PROBE[0], turn]), "add_generation_prompt": FALSE}
        try:
            prompt, whole = self._text(question), self._text(answered)
        except Untokenizable:
            return None
        found = re.match(f"{re.escape(prompt)}(.*)Hmm(.+)So", whole, re.DOTALL)
        return (found[1], found[2]) if found else None

    def encode(self, text: str) -> list[int]:
        """The ids of the text, with no special tokens added."""
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens)

    def names_of(self, ids: Iterable[int]) -> list[str | None]:
        """How the vocabulary spells each token. None for an id that it lacks."""
        return [self._tokenizer.id_to_token(each) for each in ids]

    def limit_cache(self, size: int) -> None:
        """Keep no more than about so many bytes for the chats that were read lately."""
        self.max_optional_text = max(MAX_INLINE_BYTES, int(size * OPTIONAL_TEXT_SHARE))
        if self._chats is not None:
            self._chats.limit(size)

    async def encode_prompt(self, fields: Fields, account: Account | None = None) -> list[int]:
        """The tokens that the engine would see for a body. Raises `Untokenizable` or `NoRoom`."""
        if (size := _prompt_bytes(fields)) > MAX_TOKENIZED_BYTES:
            raise Untokenizable("the prompt is longer than any model's context")
        work = partial(self._pack_prompt, fields, self._pack)
        packed = await (account or Account.uncounted()).in_thread(work, size * SCRATCH_BYTES)
        ids: list[int] = np.frombuffer(packed, "<u4").tolist()
        return ids

    def can_encode(self, fields: Fields) -> bool:
        """Whether `encode_prompt` would succeed. For a large prompt, a sample stands in."""
        if _prompt_bytes(fields) > MAX_INLINE_BYTES:
            if "messages" not in fields:
                return True
            small = {
                name: value for name, value in fields.items() if len(value) < SMALL_BUFFER_BYTES
            }
            fields = small | {"messages": msgspec.Raw(msgspec.json.encode(_PROBE[:1]))}
        try:
            self._pack_prompt(fields, self._pack)
        except Untokenizable:
            return False
        return True

    def read(self, fields: Fields) -> Prompt:
        """A body's tokens, in the form that routing matches. Raises `Untokenizable`."""
        root = bodies.root_of(fields)
        if self._chats is None or not _is_plain_chat(fields):
            return bodies.of_ids(self._pack_prompt(fields, self._pack_if_short), root)
        return self._chats.prompt(fields, root)

    def read_next_turn(self, fields: Fields) -> Prompt | None:
        """The same for a chat of any length, but only if all except a little of it is known."""
        try:
            if self._chats is not None and _is_plain_chat(fields):
                return self._chats.prompt(fields, bodies.root_of(fields), MAX_INLINE_BYTES)
        except (TooMuchWork, Untokenizable) as error:
            detach(error)
        return None

    def _pack_prompt(self, fields: Fields, pack: Callable[[str, bool], bytes]) -> bytes:
        name, value = bodies.prompt_field(fields)
        if name == "messages":
            return self._pack_chat(fields, pack)
        special = option(fields, "add_special_tokens", bool, True)
        prompt = bodies.text_or_ids(name, value)
        return pack(prompt, special) if isinstance(prompt, str) else prompt

    def _pack_chat(self, fields: Fields, pack: Callable[[str, bool], bytes]) -> bytes:
        text, special, answer_start = self._renderer.render(fields)
        packed = pack(text, special)
        if answer_start:
            first_token = self._pack(self._special_tokens.get("bos_token", ""))
            packed += pack(answer_start, True).removeprefix(first_token)
        return packed

    def _text(self, fields: Fields) -> str:
        return self._renderer.render(fields).text

    def _pack_if_short(self, text: str, add_special_tokens: bool = False) -> bytes:
        if len(text) > self.max_optional_text:
            raise Untokenizable("the text is too long to tokenize only for routing")
        return self._pack(text, add_special_tokens)

    def _pack(self, text: str, add_special_tokens: bool = False) -> bytes:
        if len(text) > MAX_TOKENIZED_BYTES:
            raise Untokenizable("the prompt is longer than any model's context")
        try:
            encoding = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        except Exception as error:  # The bindings raise no narrower type for unknown characters.
            raise Untokenizable(f"the tokenizer raised {type(error).__name__}") from None
        return np.from_dlpack(encoding.ids_dlpack).astype("<u4").tobytes()

    def _find_separator(self) -> str | None:
        """The special token that best marks turns, if cutting before it changes no token."""
        try:
            text = self._text({"messages": msgspec.Raw(msgspec.json.encode(_PROBE))})
            whole = self._pack(text)
        except Untokenizable:
            return None
        added = self._tokenizer.added_tokens.values()
        marks = [
            token.content
            for token in added
            if not (token.lstrip or token.single_word or token.normalized)
            and text.count(token.content) > 1
            and sum(token.content in other.content for other in added) == 1
        ]
        for mark in sorted(marks, key=lambda mark: (-text.count(mark), text.find(mark))):
            first, *rest = text.split(mark)
            if b"".join(map(self._pack, [first, *(mark + each for each in rest)])) == whole:
                return mark
        return None


def load_tokenizer(name: str, style: ChatStyle = PLAIN_STYLE) -> ChatTokenizer:
    """Load from a folder, a `tokenizer.json` or a model on the hub.

    This blocks, so call it from a thread. Never pass a name that a client has chosen.
    """
    # More threads would cost more CPU than they save time, and replicas want the other cores.
    tokenizers.set_max_threads(1)
    try:
        path = Path(name).expanduser()
        folder = path.parent if path.is_file() else path
        find: Finder = partial(in_folder, folder) if folder.is_dir() else partial(_on_hub, name)
        vocabulary = path if path.is_file() else find("tokenizer.json")
        if vocabulary is None:
            raise FileNotFoundError("it has no tokenizer.json")
        tokenizer = tokenizers.Tokenizer.from_file(vocabulary)
        tokenizer.truncation = tokenizer.padding = None
        loaded = ChatTokenizer(
            tokenizer.compile(), _usable_templates(name, find), read_special_tokens(find), style
        )
        loaded.sampling_defaults = _read_sampling_defaults(find)
        return loaded
    except Exception as error:  # The hub, the file system, JSON and Jinja share no base class.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise TokenizerUnavailable(f"cannot load the tokenizer {name!r}: {cause}") from error


def _read_sampling_defaults(find: Finder) -> dict[str, float]:
    file = find("generation_config.json")
    config = json.loads(file.read_bytes()) if file else {}
    return {name: config[name] for name in _SAMPLING_FIELDS if config.get(name) is not None}


def _usable_templates(name: str, find: Finder) -> dict[str, ChatTemplate]:
    """A broken template must not cost the vocabulary: the engine may have been given another."""
    try:
        return read_templates(find)
    except COMPILE_ERRORS as error:
        log.warning("The chat template of %r does not compile: %s", name, error)
        return {}


def _is_plain_chat(fields: Fields) -> bool:
    """Whether it is a chat whose tokens are those of its text, with nothing before or after."""
    return "messages" in fields and not (
        option(fields, "add_special_tokens", bool, False)
        or option(fields, "continue_final_message", bool, False)
    )


def _on_hub(name: str, file: str) -> Path | None:
    # Imported here, in the loading thread: it is slow to import, and many clusters never need it.
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    try:
        return Path(hf_hub_download(name, file))
    except (EntryNotFoundError, HfHubHTTPError):
        if file == "tokenizer.json":
            raise
        return None


def read_prompt(fields: Fields, tokenizer: ChatTokenizer | None) -> Prompt:
    """The prompt of any body, however malformed: its tokens if possible, else its hashed text."""
    name, raw = bodies.prompt_field(fields)
    try:
        if len(raw) > MAX_TOKENIZED_BYTES:  # Even parsing it would hold the GIL for too long.
            return bodies.hashed_text(fields)
        if tokenizer is not None:
            return tokenizer.read(fields)
        if name != "messages" and isinstance(ids := bodies.text_or_ids(name, raw), bytes):
            return bodies.of_ids(ids, bodies.root_of(fields))
    except Untokenizable:
        pass
    return bodies.hashed_text(fields)


async def read_for_routing(
    fields: Fields, tokenizer: ChatTokenizer | None, account: Account | None
) -> Prompt:
    """`read_prompt`, charged to the request's account. If memory is short, only a length."""
    if (size := sum(map(len, fields.values()))) <= MAX_INLINE_BYTES:
        prompt = read_prompt(fields, tokenizer)
    elif tokenizer and size <= MAX_SEARCHED_BYTES and (known := tokenizer.read_next_turn(fields)):
        prompt = known
    else:
        prompt = await _read_in_thread(fields, tokenizer, account or Account.uncounted())
    if account is not None and prompt.tokens * KEPT_BYTES_PER_TOKEN > SMALL_BUFFER_BYTES:
        try:
            account.hold(prompt.known_tokens * KEPT_BYTES_PER_TOKEN)
        except NoRoom:
            return bodies.length_only(fields)
    return prompt


def of_engine_ids(ids: list[int], fields: Fields, account: Account) -> Prompt | None:
    """A body's prompt, from the tokens that an engine made of it. None if memory is short."""
    try:
        account.hold(len(ids) * KEPT_BYTES_PER_TOKEN)
        return bodies.of_ids(pack_tokens(ids), bodies.root_of(fields))
    except (NoRoom, Untokenizable) as error:
        detach(error)
        return None


async def _read_in_thread(
    fields: Fields, tokenizer: ChatTokenizer | None, account: Account
) -> Prompt:
    """Read a large prompt. If tokenizing it would take too much memory, its text is hashed."""
    if (size := _prompt_bytes(fields)) <= MAX_TOKENIZED_BYTES:
        try:
            work = partial(read_prompt, fields, tokenizer)
            longest = min(size, tokenizer.max_optional_text) if tokenizer else 0
            scratch = size * DECODING_BYTES + longest * (SCRATCH_BYTES - DECODING_BYTES)
            return await account.in_thread(work, scratch, optional=True)
        except NoRoom as shortage:
            detach(shortage)
    return await account.in_thread(partial(bodies.hashed_text, fields))


def _prompt_bytes(fields: Fields) -> int:
    """The size of all the fields that reading a prompt decodes."""
    others = sum(len(fields.get(name, b"")) for name in _DECODED_FIELDS)
    return len(bodies.prompt_field(fields)[1]) + others
