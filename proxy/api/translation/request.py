"""The chat request that stands for a client's, fitted to the model's engines and template."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Raw, Struct

from controlplane.capabilities import Engine
from proxy.api.front_end import ParsedRequest, ResponseWriter
from proxy.api.translation.conversation import Conversation
from proxy.api.translation.values import unsupported
from proxy.budget import MIB, Account
from proxy.engines import ANY_DIALECT
from proxy.placement import Model, Placer, Refusal
from proxy.protocol import outline
from proxy.protocol.chunks import CHAT
from proxy.protocol.errors import bad_field, detach
from proxy.protocol.fields import FALSE, NULL, SMALL_BYTES, TRUE, Fields, raw, read

T = TypeVar("T")
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TokenLimit = Annotated[int, Meta(ge=1, lt=1 << 31)]

# They mean the same in a chat. Most are the engines' own, which clients send as extra fields.
PASSED_FIELDS = frozenset(ANY_DIALECT.grammar) | {
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "do_sample"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("stop", "stop_token_ids", "ignore_eos", "min_tokens", "skip_special_tokens"),
    *("cache_salt", "priority", "lora_path", "chat_template_kwargs", "thinking_token_budget"),
}

# While a request is translated: its texts are decoded, at up to four bytes for a character, and
# joined and encoded, reasoning twice. Each of its objects is a few of Python's.
SCRATCH_BYTES_PER_BYTE = 10
SCRATCH_BYTES_PER_OBJECT = 768
MAX_INLINE_SCRATCH = 8 * MIB  # Some ten milliseconds of work.

_ARGUMENTS = "chat_template_kwargs"
_WITH_USAGE = raw({"include_usage": True})
_NEAREST_EFFORT = {"minimal": "low", "xhigh": "high", "max": "high"}  # Of the three that all know.
_STRICT_ENGINES = Engine.which(lambda can: can.refuse_unknown_fields)


class Function(Struct, gc=False, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: Raw | None = None
    strict: bool = False


class _Tool(Struct, gc=False):
    type: str
    function: Function


class ChatRequest:
    """A front end says what its client wants, and this spells it for the workers."""

    def __init__(self, fields: Fields, placer: Placer) -> None:
        self._requested = read(fields, "model", str)
        self._context_length: int | None = None
        self.model: Model | None = None
        self._strict = False  # Whether a worker may refuse a field that others know.
        self.model_name = self._requested or ""
        try:
            self.model, name, _, _ = placer.select(self._requested)
            listed = placer.listed_name(served_name := name or self.model.name)
            self._context_length = listed.max_model_len if listed else None
            self._strict = not _STRICT_ENGINES.isdisjoint(placer.engines_of(self.model))
            self.model_name = self._requested or served_name
        except Refusal as refusal:  # Admission will meet it again, and tell the client.
            detach(refusal)
        self.stream = bool(read(fields, "stream", bool))
        self.conversation = Conversation(self.model.tokenizer if self.model else None)
        self.functions: dict[str, Function] = {}
        self.single_call = False
        self.max_tokens: int | None = None
        self.body: Fields = {}
        if not PASSED_FIELDS.isdisjoint(fields):
            self.body = {k: v for k, v in fields.items() if k in PASSED_FIELDS and v != NULL}
        self._arguments: Fields = {}  # For the template.
        self._engines: frozenset[Engine] | None = None
        self.ignored: set[str] = set()

    def ignore(self, name: str) -> None:
        """Tell the client of something that agents always send, and that no chat can carry."""
        self.ignored.add(name)

    def limit_output(self, tokens: int | None) -> None:
        """Agents ask for more than many a context holds. That limits nothing, and is refused."""
        if not (tokens and self._context_length and tokens >= self._context_length):
            self.max_tokens = tokens

    def offer(self, function: Function) -> None:
        if self.functions.setdefault(function.name, function) is not function:
            raise bad_field("name", "is also the name of another tool")

    def choose(self, mode: Literal["auto", "none", "required"]) -> None:
        if self.functions:
            self.body["tool_choice"] = raw(mode)
        elif mode == "required":
            raise bad_field("tool_choice", "needs `tools`")

    def choose_function(self, name: str | None) -> None:
        if name not in self.functions:
            raise unsupported("tool_choice.name", name, ": no tool has that name")
        self.body["tool_choice"] = raw({"type": "function", "function": {"name": name}})

    def allow_one_call(self) -> None:
        """Not every engine obeys, so the writer also leaves out any further call."""
        self.single_call = True
        if self.functions and not self._strict:
            self.body["parallel_tool_calls"] = FALSE

    def think(self, *, enabled: bool) -> None:
        """Templates have two names for this switch."""
        self._arguments["enable_thinking"] = self._arguments["thinking"] = raw(enabled)

    def set_effort(self, effort: Effort) -> None:
        if effort == "none":
            self.think(enabled=False)
        if not self._strict:
            self.body["reasoning_effort"] = raw(effort)
        elif effort != "none":
            self.body["reasoning_effort"] = raw(_NEAREST_EFFORT.get(effort, effort))

    def require_schema(self, json_schema: Fields) -> None:
        self.body["response_format"] = raw({"type": "json_schema", "json_schema": json_schema})

    def continue_final_message(self) -> None:
        """The text has begun, so the engine's parser must not take the rest for reasoning."""
        if self._arguments.get("thinking") == TRUE:
            self.ignore("thinking")
        self.think(enabled=False)
        self.body["add_generation_prompt"] = FALSE
        if self._strict:  # Those lack the field, but hand any argument to the template's renderer.
            self._arguments["continue_final_message"], self._engines = TRUE, _STRICT_ENGINES
        else:
            self.body["continue_final_message"] = TRUE

    def finish(self, messages_field: str) -> None:
        """Complete `body`. `messages_field` is the client's name for the conversation."""
        body = self.body
        body["messages"] = self.conversation.take_messages(messages_field)
        if self.functions:
            body["tools"] = raw([_Tool("function", each) for each in self.functions.values()])
            self.functions.clear()
        if self._arguments:
            body[_ARGUMENTS] = raw(self._arguments | (read(body, _ARGUMENTS, Fields) or {}))

    def parsed(self, writer: ResponseWriter) -> ParsedRequest:
        body = dict(self.body)
        if self._requested is not None:
            body["model"] = raw(self._requested)
        if self.max_tokens is not None:
            body["max_tokens"] = raw(self.max_tokens)
        if self.stream:
            body["stream"], body["stream_options"] = TRUE, _WITH_USAGE
        parsed = ParsedRequest(CHAT, self._requested, [body], self.stream, self.max_tokens)
        parsed.writer, parsed.engines = writer, self._engines
        parsed.needs_tool_parser = "tools" in body and body.get("tool_choice") != raw("none")
        parsed.copied_bytes = sum(map(len, body.values()))
        if self.ignored:
            parsed.headers = b"x-muster-ignored: %b\r\n" % ", ".join(sorted(self.ignored)).encode()
        return parsed


async def translate(
    translator: Callable[[Fields, ChatRequest], T], fields: Fields, placer: Placer, account: Account
) -> T:
    """Run a front end's translator, with room for its work, and in a thread if that is much."""
    work = partial(translator, fields, ChatRequest(fields, placer))
    if (size := sum(map(len, fields.values()))) <= SMALL_BYTES:
        return work()
    objects = sum(map(outline.most_objects, fields.values()))
    scratch = size * SCRATCH_BYTES_PER_BYTE + objects * SCRATCH_BYTES_PER_OBJECT
    if scratch > MAX_INLINE_SCRATCH:
        return await account.in_thread(work, scratch)
    account.afford(scratch)
    return work()
