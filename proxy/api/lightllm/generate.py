"""LightLLM's routes for inference. They become completions, and so are retried and resumed."""

import math
from functools import partial

import msgspec

from controlplane.capabilities import Engine
from proxy.api.inference import InferenceRoutes, LaterOrder, Order
from proxy.api.lightllm.parameters import Parameters
from proxy.api.lightllm.shapes import Stream, Style, Untouched, Variant, Whole
from proxy.api.lightllm.workers import Pool
from proxy.api.sglang import generate as sglang
from proxy.budget import Account
from proxy.engines.transcript import LightLlmTranscript
from proxy.placement import Placer
from proxy.protocol.errors import bad_field
from proxy.protocol.fields import NULL, TRUE, Fields, is_long, is_text, raw, read
from proxy.request import COMPLETIONS

ONLY_LIGHTLLM = frozenset({Engine.LIGHTLLM})

# Some engines refuse a field that they do not know, so these go only where all of them do know it.
_TELL_IDS = frozenset({Engine.LIGHTLLM, Engine.VLLM})
_KNOW_DO_SAMPLE = _TELL_IDS | {Engine.SGLANG}  # A LightLLM server needs it; the others let it be.
_STREAM_LOGPROBS = _TELL_IDS | {Engine.SGLANG}
_COUNT_AS_THEY_GO = frozenset(Engine) - {Engine.OPENAI}


class Generation:
    def __init__(self, placer: Placer, variant: Variant) -> None:
        self._placer = placer
        self._variant = variant
        self.routes: InferenceRoutes = {
            ("POST", "/"): self._by_stream_field,
            ("POST", "/generate"): self._ours_or_sglangs,
            ("POST", "/generate_stream"): lambda body: partial(self._order, body, stream=True),
            ("POST", "/get_score"): partial(_forwarded, b"/get_score", stream=False),
        }

    def _by_stream_field(self, body: Fields) -> LaterOrder:
        return partial(self._order, body, stream=bool(read(body, "stream", bool)))

    def _ours_or_sglangs(self, body: Fields) -> Order | LaterOrder:
        return (
            partial(self._order, body, stream=False) if "inputs" in body else sglang.generate(body)
        )

    async def _order(self, body: Fields, account: Account, *, stream: bool) -> Order:
        if body.get("inputs", NULL) == NULL:
            raise bad_field("inputs", "is required")
        parameters, pool = Parameters(body), Pool.of(self._placer, read(body, "model", str))
        if stream and parameters.samples > 1:
            raise bad_field("best_of", "must be 1 in a stream")
        if parameters.demands and pool.servers:
            path = b"/generate_stream" if stream else b"/generate"
            return _forwarded(path, body | {"parameters": raw(parameters.fields)}, stream=stream)
        return await self._translated(body, parameters, pool, account, stream=stream)

    async def _translated(
        self, body: Fields, parameters: Parameters, pool: Pool, account: Account, *, stream: bool
    ) -> Order:
        engines = _able_engines(parameters, pool)
        if not is_long(body, "inputs"):  # A long one is left for the engine to judge.
            read(body, "inputs", str | list[int])
        common: Fields = {"prompt": body["inputs"], "stream": raw(stream)}
        limit, context = parameters.max_new_tokens, pool.max_model_len or math.inf
        may_not_fit = (limit or 0) + len(body["inputs"]) >= context  # No token is under a byte.
        ids = await pool.tokenize(common, account) if may_not_fit or pool.servers else None
        only_bridges = engines == ONLY_LIGHTLLM and not pool.servers
        if limit and limit + len(ids or ()) >= context and not only_bridges:
            limit = (
                None  # LightLLM cuts a limit to fit, as the bridge does. Others would refuse it.
            )
        if ids and pool.servers:  # Their completions would add no special tokens to a text.
            common["prompt"] = raw(ids)

        echoed = parameters.wants("return_full_text") and is_text(body["inputs"])
        if echoed:  # One wide character makes Python keep four bytes for each.
            account.hold(len(body["inputs"]) * (4 + parameters.samples))
        style = Style(
            variant=self._variant,
            details=parameters.wants("return_details", "details"),
            prefix=msgspec.json.decode(body["inputs"]) if echoed else "",
            prompt_tokens=len(ids or ()),
            tokenizer=pool.model.tokenizer,
        )
        common |= {"max_tokens": raw(limit)} | _extras(parameters, style, engines, stream=stream)
        return Order(
            COMPLETIONS,
            read(body, "model", str),
            [common | parameters.completion(sample) for sample in range(parameters.samples)],
            stream,
            limit,
            presenter=Stream(style) if stream else Whole(style),
            engines=engines if pool.workers else None,
            copied_bytes=len(common["prompt"]) if ids and pool.servers else 0,
        )


def _forwarded(path: bytes, body: Fields, *, stream: bool) -> Order:
    return Order(
        path,
        read(body, "model", str),
        [body],
        stream,
        transcript_type=LightLlmTranscript,
        presenter=Untouched(),
        engines=ONLY_LIGHTLLM,
        aggregated_only=True,
        copied_bytes=len(body.get("parameters", b"")),
    )


def _able_engines(parameters: Parameters, pool: Pool) -> frozenset[Engine]:
    engines = pool.engines
    for name, able in parameters.demands.items():
        if not (engines := engines & frozenset(able)):
            complaint = "cannot be carried over to this model's workers: it needs an aggregated"
            raise bad_field(name, f"{complaint} LightLLM server")
    return engines


def _extras(
    parameters: Parameters, style: Style, engines: frozenset[Engine], *, stream: bool
) -> Fields:
    """The fields that ask for what LightLLM's answers tell beyond their text."""
    ranks_samples = style.variant is not Variant.NATIVE and parameters.samples > 1
    extras: Fields = {}
    if style.details or ranks_samples or (stream and engines <= _STREAM_LOGPROBS):
        extras["logprobs"] = raw(1)
    if (style.details or stream) and engines <= _TELL_IDS:
        extras["return_token_ids"] = TRUE
    if Engine.LIGHTLLM in engines and engines <= _KNOW_DO_SAMPLE:
        extras["do_sample"] = raw(parameters.samples_randomly)
    if stream:
        running = {"continuous_usage_stats": True} if engines <= _COUNT_AS_THEY_GO else {}
        extras["stream_options"] = raw({"include_usage": True} | running)
    return extras
