"""`/generate`, SGLang's own route."""

import time
from typing import Annotated, Any

import msgspec

from devengine.contracts.call import (
    MAX_CHOICES,
    Count,
    Options,
    SamplingRanges,
    is_batch,
    read_prompts,
)
from devengine.contracts.contract import Json, convert, decode
from devengine.contracts.reply import prompt_logprob
from devengine.contracts.sglang.models import Models, default_temperature
from devengine.contracts.sglang.reply import WEIGHT_VERSION, matched_stop, weight_versions
from devengine.contracts.sglang.scheduler import Placement, Scheduler
from devengine.contracts.sse import EventStream
from devengine.core.adapters import Adapter
from devengine.core.errors import EngineFailed, Refused
from devengine.core.faults import Faults
from devengine.core.model import Token
from devengine.core.sequence import SequenceState, Step
from devengine.core.worker import Worker
from devengine.server import Exchange, Response, json_response
from devengine.settings import Settings


class _SamplingParams(SamplingRanges):
    max_new_tokens: Count | None = 128
    min_new_tokens: int | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    sampling_seed: int | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHOICES)] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None

    # Accepted, and without effect.
    top_k: Any = None
    json_schema: Any = None
    regex: Any = None
    ebnf: Any = None
    skip_special_tokens: Any = None
    no_stop_trim: Any = None

    def options(self, body: "_Body", settings: Settings) -> Options:
        return Options(
            max_tokens=self.max_new_tokens,
            min_tokens=self.min_new_tokens,
            temperature=default_temperature(settings, chat=False)
            if self.temperature is None
            else self.temperature,
            seed=self.sampling_seed,
            n=self.n,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            cache_salt=body.cache_salt,
        )


class _Body(msgspec.Struct):
    text: str | list[str] | None = None
    input_ids: list[Any] | None = None
    sampling_params: Json | list[Json] | None = None
    stream: bool | None = None
    cache_salt: str | None = None
    return_logprob: bool | None = None
    logprob_start_len: int | None = None
    top_logprobs_num: int | None = None

    def unknown_sampling_params(self) -> set[str]:
        given = self.sampling_params or {}
        names = {name for each in (given if isinstance(given, list) else [given]) for name in each}
        return names.difference(_SamplingParams.__struct_fields__)


class _NativeOutput:
    """One sequence's answer so far. Streamed events are cumulative, so each is the whole of it."""

    def __init__(
        self, worker: Worker, body: _Body, job: SequenceState, placement: Placement
    ) -> None:
        self._worker = worker
        self._body = body
        self.job = job
        self.placement = placement
        self._text = ""
        self._begun = False
        self._tokens: list[Token] = []
        self._finish_reason: Json | None = None

    async def add(self, step: Step) -> None:
        self._text += step.text
        if step.token:
            self._tokens.append(step.token)
        self._finish_reason = self._describe_finish(step)

    def json(self) -> Json:
        job = self.job
        meta_info: Json = {
            "id": self.placement.rid,
            "finish_reason": self._finish_reason,
            "prompt_tokens": len(job.prompt),
            "completion_tokens": len(job.output),
            "cached_tokens": job.cached_tokens,
            "cached_tokens_details": {"device": job.cached_tokens, "host": 0}
            if job.cached_tokens
            else None,
            "reasoning_tokens": 0,
            "num_retractions": 0,
            "weight_version": WEIGHT_VERSION,
            "dp_rank": self.placement.rank if len(self._worker.engines) > 1 else None,
        }
        if self._finish_reason:
            meta_info |= weight_versions(job)
            meta_info["e2e_latency"] = time.monotonic() - job.timings.arrived
        if not self._begun:
            self._begun, meta_info["response_sent_to_client_ts"] = True, time.time()
        if self._body.return_logprob:
            meta_info |= self._logprobs()
        return {"text": self._text, "output_ids": job.output, "meta_info": meta_info}

    def _describe_finish(self, step: Step) -> Json | None:
        match step.finish_reason:
            case "length":
                on_prefill = self._worker.settings.role == "context"
                length = 0 if on_prefill else len(self.job.output)
                return {"type": "length", "length": length, "ignored_stop": None}
            case "stop":
                return {"type": "stop", "matched": matched_stop(self.job, step)}
            case "abort":
                return {"type": "abort", "message": "Aborted"}
            case "error":
                return {"type": "abort", "status_code": 500, "message": "Injected failure"}
            case None:
                return None

    def _logprobs(self) -> Json:
        entries = {
            "input": self._prompt_logprobs(),
            "output": [[token.logprob, token.id, None] for token in self._tokens],
        }
        logprobs: Json = {f"{side}_token_logprobs": entries[side] for side in entries}
        logprobs["output_token_logprobs_length"] = len(self._tokens)
        if self._body.top_logprobs_num:
            for side, scored in entries.items():
                tops = [None if entry[0] is None else [entry] for entry in scored]
                logprobs[f"{side}_top_logprobs"] = tops
        return logprobs

    def _prompt_logprobs(self) -> list[list[Any]]:
        if self._worker.settings.role == "generation":
            return []  # It never computed the prompt.
        start = self._body.logprob_start_len
        tokens = [] if start is None or start < 0 else self.job.prompt[start:]
        return [[prompt_logprob(t) if i else None, t, None] for i, t in enumerate(tokens)]


class NativeRoute:
    def __init__(self, worker: Worker, scheduler: Scheduler, models: Models) -> None:
        self._models = models
        self._worker = worker
        self._scheduler = scheduler

    async def __call__(self, exchange: Exchange, faults: Faults) -> Response | None:
        fields = decode(exchange.body, Json)
        # Three layers read a request, and each has errors of its own shape.
        body = convert(fields, _Body)
        if unknown := body.unknown_sampling_params():
            return json_response({"error": f"unknown field `{min(unknown)}`"}, 400)
        try:
            return await self._answer(exchange, faults, fields, body)
        except Refused as error:
            if not body.stream:
                return json_response({"error": {"message": str(error)}}, error.status)
            stream, kind = EventStream(exchange, faults), "invalid_request_error"
            refusal = {
                "message": str(error),
                "type": kind,
                "code": error.status,
                "retryable": False,
            }
            await stream.send({"error": refusal})
            await stream.done()
            return None

    async def _answer(
        self, exchange: Exchange, faults: Faults, fields: Json, body: _Body
    ) -> Response | None:
        prompt = body.text if body.input_ids is None else body.input_ids
        if prompt is None:
            raise Refused("Either `text` or `input_ids` is required")
        jobs, n = self._jobs(body, prompt, faults, self._models.adapter_for(None, fields))
        placements = self._scheduler.place(fields, jobs, n=n, batch=is_batch(prompt), native=True)
        answers = [
            _NativeOutput(self._worker, body, *pair) for pair in zip(jobs, placements, strict=True)
        ]
        several = is_batch(prompt) or n > 1
        if body.stream:
            await self._stream(answers, EventStream(exchange, faults), indexed=several)
            return None
        for answer in answers:
            await self._scheduler.run(answer.job, answer.placement, answer.add)
        results = [answer.json() for answer in answers]
        return json_response(results if several else results[0])

    def _jobs(
        self, body: _Body, prompt: Any, faults: Faults, adapter: Adapter | None
    ) -> tuple[list[SequenceState], int]:
        """The jobs, and how many of them each prompt has."""
        prompts = read_prompts(self._worker.model, prompt)
        given = body.sampling_params or {}
        each = convert(
            given if isinstance(given, list) else [given] * len(prompts), list[_SamplingParams]
        )
        if len(each) != len(prompts) or len({one.n or 1 for one in each}) > 1:
            raise Refused("`sampling_params` must match the batch, and have one `n`")
        jobs = [
            job
            for one, ids in zip(each, prompts, strict=True)
            for job in one.options(body, self._worker.settings).jobs(
                self._worker, [ids], faults, adapter
            )
        ]
        return jobs, each[0].n or 1

    async def _stream(
        self, answers: list[_NativeOutput], stream: EventStream, *, indexed: bool
    ) -> None:
        stream.start()
        try:
            for index, answer in enumerate(answers):
                await self._stream_one(answer, stream, {"index": index} if indexed else {})
        except EngineFailed as error:
            await stream.send({"error": {"message": str(error)}})
        await stream.done()

    async def _stream_one(self, answer: _NativeOutput, stream: EventStream, label: Json) -> None:
        async def emit(step: Step) -> None:
            await answer.add(step)
            await stream.send(answer.json() | label)

        await self._scheduler.run(answer.job, answer.placement, emit)
