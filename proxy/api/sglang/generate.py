"""Parses SGLang's own routes for inference."""

from msgspec import Raw

from controlplane.capabilities import Engine
from proxy.api.front_end import ParsedRequest, ResponseWriter, check_fan_out
from proxy.api.openai.completions import BATCH, batch, items, passed_on
from proxy.engines.sglang import GENERATE, GenerateTranscript
from proxy.placement import Placer
from proxy.protocol.chunks import COMPLETIONS
from proxy.protocol.errors import ApiError, bad_field
from proxy.protocol.fields import (
    NULL,
    Fields,
    check_copied,
    decode_fields,
    encode,
    is_list,
    raw,
    read,
    without,
)
from proxy.protocol.sse import frame

NATIVE_ENGINES = Engine.which(lambda can: can.native_api == "sglang")

_PROMPTS = ("text", "input_ids", "input_embeds")


def parse_generate(fields: Fields) -> ParsedRequest:
    prompt = next((name for name in _PROMPTS if fields.get(name, NULL) != NULL), None)
    if prompt is None:
        raise ApiError(400, "One of `text`, `input_ids` and `input_embeds` is required.")
    is_batch = prompt != "input_embeds" and BATCH.match(fields[prompt])
    prompts = _split(fields, prompt) if is_batch else [fields]
    counts = [_sample_count(one) for one in prompts]
    check_fan_out(sum(counts))
    sizes = (len(one.get("sampling_params", NULL)) for one in prompts)
    copied = sum(size * count for size, count in zip(sizes, counts, strict=True) if count > 1)
    check_copied("sampling_params", copied)
    sequences = [
        s for one, count in zip(prompts, counts, strict=True) for s in _samples(one, count)
    ]
    return ParsedRequest(
        GENERATE,
        read(fields, "model", str),
        sequences,
        bool(read(fields, "stream", bool)),
        read(_sampling(sequences[0]), "max_new_tokens", int),
        transcript_type=GenerateTranscript,
        writer=_BatchWriter() if is_batch or len(sequences) > 1 else ResponseWriter(),
        engines=NATIVE_ENGINES,
        copied_bytes=copied,
    )


def health_generate(placer: Placer, query: Fields) -> ParsedRequest:
    """One token by the ordinary path, which unlike a worker's own check proves the KV link too."""
    model = read(query, "model", str) or placer.some_ready_model()
    fields = {"model": raw(model), "prompt": raw("Hi"), "max_tokens": raw(1)}
    return ParsedRequest(
        COMPLETIONS, model, [fields if model else without(fields, "model")], False, 1
    )


def parse_rerank(fields: Fields) -> ParsedRequest:
    return passed_on(b"/v1/rerank", fields, streams=False)


class _BatchWriter(ResponseWriter):
    def whole(self, bodies: list[bytes]) -> bytes:
        return b"[%b]" % b",".join(bodies)

    def event(self, index: int, data: bytes) -> bytes:
        return frame(encode(decode_fields(data) | {"index": raw(index)}))


def _split(fields: Fields, prompt: str) -> list[Fields]:
    """In a batch, a field that is a list has one entry for each prompt."""
    size = len(batch(fields, prompt))
    columns = {name: items(value) for name, value in fields.items() if _is_column(name, value)}
    for name, column in columns.items():
        if len(column) != size:
            raise bad_field(name, f"has {len(column)} entries for a batch of {size}")
    return [fields | {name: column[i] for name, column in columns.items()} for i in range(size)]


def _is_column(name: str, value: Raw) -> bool:
    if name == "token_ids_logprob":  # One list of ids may serve the whole batch.
        return bool(BATCH.match(value))
    return is_list(value)


def _sample_count(fields: Fields) -> int:
    samples = read(_sampling(fields), "n", int)
    check_fan_out(1 if samples is None else samples)
    return samples or 1


def _samples(fields: Fields, samples: int) -> list[Fields]:
    if samples == 1:
        return [fields]
    sampling = _sampling(fields)
    seed = read(sampling, "sampling_seed", int)
    seeds = [{} if seed is None else {"sampling_seed": raw(seed + i)} for i in range(samples)]
    return [fields | {"sampling_params": raw(without(sampling, "n") | own)} for own in seeds]


def _sampling(fields: Fields) -> Fields:
    return read(fields, "sampling_params", Fields) or {}
