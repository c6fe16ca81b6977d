"""LightLLM's routes for inference. They become completions, and so are retried and resumed."""

import math
from functools import partial

import msgspec

from controlplane.capabilities import Engine
from proxy.api.front_end import DeferredParse, ParsedRequest, Parser
from proxy.api.lightllm.parameters import Parameters
from proxy.api.lightllm.shapes import PassThroughWriter, StreamWriter, Style, Variant, WholeWriter
from proxy.api.lightllm.workers import NATIVE_ENGINES, ModelWorkers
from proxy.api.sglang.generate import parse_generate
from proxy.budget import Account
from proxy.engines import lora
from proxy.engines.lightllm import GenerateStreamTranscript
from proxy.placement import Placer
from proxy.protocol.chunks import COMPLETIONS
from proxy.protocol.errors import bad_field
from proxy.protocol.fields import NULL, TRUE, Fields, is_long, is_text, only, raw, read


class GenerateRoutes:
    def __init__(self, placer: Placer, variant: Variant) -> None:
        self._placer = placer
        self._variant = variant
        self.routes: dict[tuple[str, str], Parser] = {
            ("POST", "/"): self._by_stream_field,
            ("POST", "/generate"): self._ours_or_sglangs,
            ("POST", "/generate_stream"): lambda body: partial(self._parse, body, stream=True),
            ("POST", "/get_score"): partial(_forwarded, b"/get_score", stream=False),
        }

    def _by_stream_field(self, body: Fields) -> DeferredParse:
        return partial(self._parse, body, stream=bool(read(body, "stream", bool)))

    def _ours_or_sglangs(self, body: Fields) -> ParsedRequest | DeferredParse:
        return (
            partial(self._parse, body, stream=False) if "inputs" in body else parse_generate(body)
        )

    async def _parse(self, body: Fields, account: Account, *, stream: bool) -> ParsedRequest:
        if body.get("inputs", NULL) == NULL:
            raise bad_field("inputs", "is required")
        parameters = Parameters(body)
        workers = ModelWorkers.of(self._placer, read(body, "model", str))
        if stream and parameters.samples > 1:
            raise bad_field("best_of", "must be 1 in a stream")
        if parameters.demands and workers.servers:
            path = b"/generate_stream" if stream else b"/generate"
            return _forwarded(path, body | {"parameters": raw(parameters.fields)}, stream=stream)
        return await self._translated(body, parameters, workers, account, stream=stream)

    async def _translated(
        self,
        body: Fields,
        parameters: Parameters,
        workers: ModelWorkers,
        account: Account,
        *,
        stream: bool,
    ) -> ParsedRequest:
        engines = _able_engines(parameters, workers)
        if not is_long(body, "inputs"):  # A long one is left for the engine to judge.
            read(body, "inputs", str | list[int])
        common: Fields = {"prompt": body["inputs"], "stream": raw(stream)}
        limit, max_len = parameters.max_new_tokens, workers.max_model_len or math.inf
        may_not_fit = (limit or 0) + len(body["inputs"]) >= max_len  # No token is under a byte.
        # These engines take a null limit for their small default, or refuse it.
        needs_limit = any(engine.can.default_max_tokens for engine in engines)
        needs_ids = may_not_fit or workers.servers or (needs_limit and not limit)
        ids = await workers.tokenize(common, account) if needs_ids else None
        clips = all(engine.can.clip_max_tokens for engine in engines) and not workers.servers
        if limit and limit + len(ids or ()) >= max_len and not clips:
            limit = None  # LightLLM would cut it to fit, and these workers would refuse it.
        if needs_limit and not limit:
            ignores_eos = parameters.wants("ignore_eos")
            limit = workers.room_after(len(ids or body["inputs"]), ignores_eos=ignores_eos)
        if limit or not needs_limit:
            common["max_tokens"] = raw(limit)
        if ids and workers.servers:  # Their completions would add no special tokens to a text.
            common["prompt"] = raw(ids)

        echoed = parameters.wants("return_full_text") and is_text(body["inputs"])
        if echoed:  # One wide character makes Python keep four bytes for each.
            account.hold(len(body["inputs"]) * (4 + parameters.samples))
        style = Style(
            variant=self._variant,
            details=parameters.wants("return_details", "details"),
            prefix=msgspec.json.decode(body["inputs"]) if echoed else "",
            prompt_tokens=len(ids or ()),
            tokenizer=workers.model.tokenizer,
        )
        common |= only(body, lora.FIELD)
        common |= _extras(parameters, style, engines, stream=stream)
        return ParsedRequest(
            COMPLETIONS,
            read(body, "model", str),
            [common | parameters.completion(sample) for sample in range(parameters.samples)],
            stream,
            limit,
            writer=StreamWriter(style) if stream else WholeWriter(style),
            engines=engines if workers.all else None,
            copied_bytes=len(common["prompt"]) if ids and workers.servers else 0,
        )


def _forwarded(path: bytes, body: Fields, *, stream: bool) -> ParsedRequest:
    return ParsedRequest(
        path,
        read(body, "model", str),
        [body],
        stream,
        transcript_type=GenerateStreamTranscript,
        writer=PassThroughWriter(),
        engines=NATIVE_ENGINES,
        aggregated_only=True,
        copied_bytes=len(body.get("parameters", b"")),
    )


def _able_engines(parameters: Parameters, workers: ModelWorkers) -> frozenset[Engine]:
    engines = workers.engines
    for name, able in parameters.demands.items():
        if not (engines := engines & frozenset(able)):
            complaint = "cannot be carried over to this model's workers: it needs an aggregated"
            raise bad_field(name, f"{complaint} LightLLM server")
    return engines


def _extras(
    parameters: Parameters, style: Style, engines: frozenset[Engine], *, stream: bool
) -> Fields:
    """The fields that ask for what LightLLM's answers tell beyond their text.

    Some engines refuse a field that they do not know, so each goes only where all of them know it.
    """
    able = [engine.can for engine in engines]
    known = frozenset.intersection(*(can.extra_fields for can in able))
    ranks_samples = style.variant is not Variant.NATIVE and parameters.samples > 1
    extras: Fields = {}
    if style.details or ranks_samples or all(can.stream_logprobs for can in able):
        extras["logprobs"] = raw(1)
    if "return_token_ids" in known:
        extras["return_token_ids"] = TRUE
    if "do_sample" in known and any(can.need_do_sample for can in able):
        extras["do_sample"] = raw(parameters.samples_randomly)
    if stream:
        running = {"continuous_usage_stats": True} if all(can.stream_usage for can in able) else {}
        extras["stream_options"] = raw({"include_usage": True} | running)
    return extras
