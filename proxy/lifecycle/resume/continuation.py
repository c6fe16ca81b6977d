"""The request that asks another worker for the rest of an answer.

It is phrased once its worker is known, since engines differ in what they take. Where the engine's
chat route takes token ids, a chat stays a chat: all of its fields are then accepted as before, and
it samples by the same defaults. Anything else becomes a completion, which every engine takes.
"""

from msgspec import Raw

from controlplane.workers import Worker
from proxy.engines import ADAPTERS, ANY_DIALECT
from proxy.engines.openai_transcript import OpenAiTranscript
from proxy.lifecycle.resume.output import Output
from proxy.lifecycle.resume.safety import CannotResume
from proxy.lifecycle.resume.translation import text_of
from proxy.protocol.chunks import CHAT, COMPLETIONS, Json, wants_running_usage, wants_usage
from proxy.protocol.fields import NULL, Fields, encode, given, is_text, raw, read, without
from proxy.request import Sequence
from proxy.routing.lengths import room_for_answer

# A completion has no use for these, and some engines refuse strangers. Any other field goes along,
# since dropping one that we do not know might change the text.
_CHAT_FIELDS = (
    *("messages", "documents", "add_generation_prompt", "continue_final_message"),
    *("chat_template", "chat_template_kwargs", "reasoning_effort", "response_format"),
    *("tools", "tool_choice", "parallel_tool_calls", "logprobs", "top_logprobs"),
    *("store", "metadata", "service_tier", "modalities", "prediction", "verbosity"),
    *("prompt_cache_key", "prompt_cache_retention", "safety_identifier"),
)
# Token ids have these applied already. Stop strings are then ours to match, so that the worker's
# text keeps up with its ids.
_TEXT_FIELDS = ("add_special_tokens", "truncate_prompt_tokens", "stop")


def token_limit(sequence: Sequence, transcript: OpenAiTranscript) -> int | None:
    """How many tokens the whole answer may have. `transcript` is that of its start."""
    limit, default = sequence.routing.max_tokens, transcript.worker.engine.can.default_max_tokens
    if sequence.path == CHAT or limit is not None or default is None:
        return limit
    # A release may take an explicit null for no limit, which shows once it passes the default.
    return default if len(transcript.pieces) <= default else None


def for_the_rest(fields: Fields, limit: int | None, carried_tokens: int) -> Fields:
    """The request, with limits that allow for the tokens that have moved into its prompt."""
    fields = without(fields, "max_completion_tokens", *ANY_DIALECT.prompt)
    if limit is not None:
        fields["max_tokens"] = raw(limit - carried_tokens)
    if minimum := read(fields, "min_tokens", int):
        fields["min_tokens"] = raw(max(0, minimum - carried_tokens))
    return fields


class Continuation:
    def __init__(
        self, sequence: Sequence, output: Output, limit: int | None, began_on: Worker
    ) -> None:
        """`sequence` is the client's own, and `limit` that of the whole answer."""
        self._sequence = sequence
        ids, prompt = output.context_ids, sequence.fields.get("prompt", NULL)
        self._ids = raw(ids) if ids else None
        self._length = len(ids or ())
        self._text = None
        if sequence.path != CHAT and is_text(prompt):
            self._text = Raw(b"".join((memoryview(prompt)[:-1], encode(output.text)[1:])))
        elif ids is None:
            raise CannotResume(
                "its token ids could not be checked against the engine's; see `muster doctor`"
            )

        self.max_tokens = None if limit is None else limit - output.tokens
        fields = self._fields = for_the_rest(sequence.fields, limit, output.tokens)
        # An engine that is given ids applies no template, and so none of a template's stops.
        has_template_stops = sequence.path == CHAT and not given(fields, "ignore_eos")
        self._template_stops = began_on.template_stops if has_template_stops else ()
        self._asks_for_counts = self._confirmed = False

    @property
    def routed_fields(self) -> Fields:
        """The body as routing should read it."""
        return without(self._fields, *_CHAT_FIELDS) | {"prompt": self._ids or self._text or NULL}

    def request_for(self, worker: Worker) -> tuple[bytes, Fields]:
        """The route and the body."""
        self._asks_for_counts = self._confirmed = False
        if self._text is not None and not (self._ids and worker.engine.can.take_token_ids):
            return COMPLETIONS, self._fields | {"prompt": self._text}
        assert self._ids is not None
        fields = without(self._fields, *_TEXT_FIELDS)
        if self._template_stops:
            fields["stop"] = raw(self._template_stops)
        if self._sequence.path != CHAT:
            return COMPLETIONS, fields | {"prompt": self._ids}
        if by_ids := ADAPTERS[worker.engine].chat_from_ids(worker, self._ids):
            self._asks_for_counts = wants_running_usage(by_ids)
            return CHAT, fields | by_ids
        return COMPLETIONS, self._as_completion(fields, worker) | {"prompt": self._ids}

    def review(self, chunk: Json) -> bool:
        """Check the counts that we have asked for, and take out those that the client has not.

        Raises if they are another prompt's. False if nothing is left of the chunk.
        """
        if not self._asks_for_counts:
            return True
        fields, choices = self._sequence.fields, chunk.get("choices")
        counted = (chunk.get("usage") or {}).get("prompt_tokens")
        if not self._confirmed and any(map(text_of, choices or ())):
            if counted != self._length:
                raise CannotResume("the next worker ignored its token ids")
            self._confirmed = True
        if choices and not wants_running_usage(fields):
            chunk.pop("usage", None)
        return bool(choices) or wants_usage(fields)

    def _as_completion(self, chat: Fields, worker: Worker) -> Fields:
        fields = without(chat, *_CHAT_FIELDS)
        if given(chat, "logprobs"):
            fields["logprobs"] = raw(read(chat, "top_logprobs", int) or 0)
        if self.max_tokens is None:  # It may fill the context, which a completion does if told to.
            room = room_for_answer(worker, self._length, ignores_eos=given(chat, "ignore_eos"))
            if room is None and worker.engine.can.default_max_tokens:
                raise CannotResume("it has no limit, and the next worker's context is not known")
            fields["max_tokens"] = raw(None if room is None else max(1, room))
        tokenizer = self._sequence.request.model.tokenizer
        if tokenizer is not None and worker.engine.can.sample_only_chats_by_model:
            for name, default in tokenizer.sampling_defaults.items():
                if fields.get(name, NULL) == NULL:
                    fields[name] = raw(default)
        return fields
