"""Parses OpenAI's completions, chats and embeddings."""

import re

import msgspec
from msgspec import Raw

from proxy.api.billing import without_billing_line
from proxy.api.front_end import MAX_SEQUENCES, ParsedRequest, check_fan_out
from proxy.api.openai.merging import MergingWriter
from proxy.engines import lora
from proxy.engines.openai_transcript import PassThroughTranscript
from proxy.protocol import outline
from proxy.protocol.chunks import CHAT, COMPLETIONS
from proxy.protocol.errors import bad_field
from proxy.protocol.fields import SMALL_BYTES, Fields, given, is_list, raw, read, without

# A list of strings or of lists, told from a list of token ids without reading it all.
BATCH = re.compile(rb'\[\s*["\[\]]')

_SEVERAL = frozenset({"n", "best_of", "use_beam_search"})  # Fields that ask for several sequences.


def parse_completion(fields: Fields) -> ParsedRequest:
    if "prompt" not in fields and "prompt_embeds" not in fields:
        raise bad_field("prompt", "is required")
    if "prompt_embeds" in fields and BATCH.match(fields["prompt_embeds"]):
        return passed_on(COMPLETIONS, fields)
    if "prompt" in fields and BATCH.match(fields["prompt"]):
        return _split(COMPLETIONS, fields, _one_for_each_prompt(fields))
    return _split(COMPLETIONS, fields, [fields])


def parse_chat(fields: Fields) -> ParsedRequest:
    if "messages" not in fields:
        raise bad_field("messages", "is required")
    if (messages := without_billing_line(fields["messages"])) is None:
        return _split(CHAT, fields, [fields])
    fields = fields | {"messages": messages}
    parsed = _split(CHAT, fields, [fields])
    parsed.copied_bytes = len(messages)
    return parsed


def parse_embeddings(fields: Fields) -> ParsedRequest:
    return passed_on(b"/v1/embeddings", fields, streams=False)


def batch(fields: Fields, name: str) -> list[Raw]:
    prompts = items(fields[name])
    check_fan_out(len(prompts))
    if any(map(BATCH.match, prompts)):
        raise bad_field(name, "must be a list of texts, or of lists of token ids")
    return prompts


def items(column: Raw) -> list[Raw]:
    """A list with an entry for each prompt. One with too many is refused before it is decoded."""
    if len(column) > SMALL_BYTES and outline.has_more_items(column, MAX_SEQUENCES):
        check_fan_out(MAX_SEQUENCES + 1, exact=False)
    return msgspec.json.decode(column, type=list[Raw])


def passed_on(path: bytes, fields: Fields, *, streams: bool = True) -> ParsedRequest:
    """A route that has no hand-off, and so needs an aggregated worker."""
    return ParsedRequest(
        path,
        read(fields, "model", str),
        [fields],
        streams and bool(read(fields, "stream", bool)),
        transcript_type=PassThroughTranscript,
        aggregated_only=True,
    )


def _one_for_each_prompt(fields: Fields) -> list[Fields]:
    bodies = [fields | {"prompt": prompt} for prompt in batch(fields, "prompt")]
    if lora.FIELD in fields and is_list(fields[lora.FIELD]):
        adapters = items(fields[lora.FIELD])
        if len(adapters) != len(bodies):
            raise bad_field(lora.FIELD, f"has {len(adapters)} entries for a batch of {len(bodies)}")
        for body, adapter in zip(bodies, adapters, strict=True):
            body[lora.FIELD] = adapter
    return bodies


def _split(path: bytes, fields: Fields, prompts: list[Fields]) -> ParsedRequest:
    """Make a sequence of each sample. No engine is safe with several in one hand-off."""
    stream = bool(read(fields, "stream", bool))
    limit = read(fields, "max_completion_tokens", int) if path == CHAT else None
    max_tokens = limit or read(fields, "max_tokens", int)
    model = read(fields, "model", str)
    if len(prompts) == 1 and _SEVERAL.isdisjoint(fields):
        return ParsedRequest(path, model, prompts, stream, max_tokens)
    samples = 1 if (n := read(fields, "n", int)) is None else n
    if given(fields, "use_beam_search") or (read(fields, "best_of", int) or 0) > samples:
        return passed_on(path, fields)  # These compare sequences with each other.
    parsed = ParsedRequest(path, model, prompts, stream, max_tokens)
    if samples != 1 or len(prompts) > 1:
        check_fan_out(samples * len(prompts))
        parsed.bodies = [_sample(prompt, i) for prompt in prompts for i in range(samples)]
        parsed.writer = MergingWriter(samples)
    return parsed


def _sample(fields: Fields, index: int) -> Fields:
    sample = without(fields, "n", "best_of")
    if (seed := read(fields, "seed", int)) is not None:
        sample["seed"] = raw(seed + index)  # Or all samples would be the same.
    return sample
