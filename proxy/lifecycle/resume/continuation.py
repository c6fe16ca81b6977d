"""The request that asks another worker for the rest of an answer."""

from msgspec import Raw

from controlplane.workers import Worker
from proxy.engines import ANY_DIALECT
from proxy.lifecycle.resume.output import Output
from proxy.lifecycle.resume.safety import CannotResume
from proxy.protocol.chunks import CHAT
from proxy.protocol.fields import NULL, Fields, encode, given, is_text, raw, read, without
from proxy.request import Sequence

# These have done their work once the answer has begun, and some engines refuse strangers.
# Any other field goes along, since dropping one that we do not know might change the text.
_SPENT_FIELDS = (
    "add_generation_prompt",
    "chat_template",
    "chat_template_kwargs",
    "continue_final_message",
    "documents",
    "max_completion_tokens",
    "messages",
    "parallel_tool_calls",
    "reasoning_effort",
    "response_format",
    "tool_choice",
    "tools",
    "top_logprobs",
    *ANY_DIALECT.prompt,
)


def token_limit(sequence: Sequence, worker: Worker) -> int | None:
    """How many tokens the whole answer may have."""
    if sequence.path == CHAT or "max_tokens" in sequence.fields:  # An explicit null is no limit.
        return sequence.routing.max_tokens
    return worker.engine.can.default_max_tokens


def continuation_fields(sequence: Sequence, output: Output, worker: Worker) -> Fields:
    """`sequence` is the client's own, and `worker` the one that failed."""
    context_ids = output.context_ids
    prompt = NULL if sequence.path == CHAT else sequence.fields.get("prompt", NULL)
    fields = without(sequence.fields, *_SPENT_FIELDS)
    if is_text(prompt) and (context_ids is None or not worker.engine.can.take_token_ids):
        fields["prompt"] = Raw(b"".join((memoryview(prompt)[:-1], encode(output.text)[1:])))
    elif context_ids is not None:
        # Stop strings are ours to match, and so the worker's text keeps up with its ids.
        fields = without(fields, "stop", "add_special_tokens", "truncate_prompt_tokens")
        fields["prompt"] = raw(context_ids)
    else:
        raise CannotResume("its token ids are not known; see the proxy's --tokenizer")

    if (limit := token_limit(sequence, worker)) is not None:
        fields["max_tokens"] = raw(limit - output.tokens)
    elif sequence.path == CHAT:  # It may fill the context, which a completion does only if told to.
        fields["max_tokens"] = NULL
        if worker.max_model_len and context_ids:  # Some releases keep the last position free.
            fields["max_tokens"] = raw(max(1, worker.max_model_len - len(context_ids) - 1))
    if minimum := read(fields, "min_tokens", int):
        fields["min_tokens"] = raw(max(0, minimum - output.tokens))
    if sequence.path == CHAT:
        fields.pop("logprobs", None)
        if given(sequence.fields, "logprobs"):
            fields["logprobs"] = raw(read(sequence.fields, "top_logprobs", int) or 0)
    return fields
