"""LightLLM's HTTP routes. A prefill or decode worker answers only those that do not generate."""

import asyncio
from array import array
from functools import partial

import msgspec

from devengine.contracts.contract import Json, answering, decode
from devengine.contracts.lightllm.generation import Parameters, Speller, kv_capacity, token_load
from devengine.contracts.lightllm.node import Node
from devengine.contracts.lightllm.parameters import NEW, OLD
from devengine.contracts.openai import OpenAI
from devengine.core.errors import Refused
from devengine.core.faults import Faults
from devengine.core.sequence import SequenceState, Step, collect
from devengine.core.worker import Worker
from devengine.server import Exchange, Response, json_response

EXPECTATION_FAILED = 417  # LightLLM's status for whatever has no better one.

_MODES = {"context": "prefill", "generation": "decode", "aggregated": "normal"}
_LOADS = ("current_load", "logical_max_load", "dynamic_max_load")


class _Media(msgspec.Struct):
    images: list[Json] = []


class _Generate(msgspec.Struct):
    inputs: str
    parameters: Parameters
    multimodal_params: _Media = msgspec.field(default_factory=_Media)
    stream: bool = False


class _Count(msgspec.Struct):
    text: str
    multimodal_params: _Media = msgspec.field(default_factory=_Media)


class _Score(msgspec.Struct):
    chat: str


class LightLlm(OpenAI):
    owner = "lightllm"
    releases = (OLD, NEW)

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.routes |= {
            "POST /": self.inference(partial(self._generate, stream=None)),
            "POST /generate": self.inference(partial(self._generate, stream=False)),
            "POST /generate_stream": self.inference(partial(self._generate, stream=True)),
            "POST /get_score": self.inference(self._score),
        }
        if self.settings.role != "aggregated":
            generating = [r for r in self.routes if r.startswith("POST") and "/dev/" not in r]
            self.routes |= dict.fromkeys(generating, _only_for_the_master)
        well = answering(lambda: {"status": "ok"})
        self.routes |= {
            "GET /healthz": self.health,
            "GET /liveness": well,
            "GET /readiness": well,
            "GET /get_model_name": answering(
                lambda: {"model_name": self.settings.served_model_name}
            ),
            "GET /token_load": answering(self._token_load),
            "POST /tokens": self._count_tokens,
        }
        if self.release == NEW:
            self.routes["GET /get_server_info"] = answering(self._start_arguments)

    async def start(self) -> None:
        if self.settings.role != "aggregated":
            node = Node(self.worker, self.release, self._start_arguments())
            self._dialing = asyncio.create_task(node.run())

    async def health(self, exchange: Exchange) -> Response:
        status = (await super().health(exchange)).status
        return json_response({"message": "Ok" if status == 200 else "Error"}, status)

    def error_body(self, message: str, status: int) -> Json:
        return {"message": message} if self.release == OLD else super().error_body(message, status)

    def error_response(self, exchange: Exchange, error: Exception, status: int) -> Response:
        if self.release == OLD and status == 400 and not exchange.path.startswith("/v1/"):
            status = EXPECTATION_FAILED
        return super().error_response(exchange, error, status)

    def model_card(self) -> Json:
        return super().model_card() | {"max_model_len": self.worker.max_length}

    def _start_arguments(self) -> Json:
        worker, mode = self.worker, _MODES[self.settings.role]
        return {
            "run_mode": f"nixl_{mode}" if self.release == OLD and mode != "normal" else mode,
            "model_dir": worker.model.path,
            "model_name": self.settings.served_model_name,
            "max_req_total_len": worker.max_length,
            "max_total_token_num": kv_capacity(worker),
            "dp": len(worker.engines),
            **({"pd_trans_mode": "nccl"} if self.release == NEW else {}),
        }

    def _token_load(self) -> Json:
        loads = token_load(self.worker)
        return dict.fromkeys(_LOADS, loads if len(loads) > 1 else loads[0])

    async def _count_tokens(self, exchange: Exchange) -> Response:
        body = decode(exchange.body, _Count)
        return json_response({"ntokens": len(self._encode(body.text, body.multimodal_params))})

    async def _score(self, exchange: Exchange, faults: Faults) -> Response:
        """The logprob of the next token stands in for a reward."""
        prompt = self.worker.model.tokenizer.encode(decode(exchange.body, _Score).chat)
        job = Parameters(max_new_tokens=1).job(self.worker, prompt, faults)
        [token] = await self._tokens(job)
        score = {"score": token["logprob"], "prompt_tokens": len(prompt)}
        return json_response(score | {"finish_reason": token["finish_reason"]})

    async def _generate(
        self, exchange: Exchange, faults: Faults, *, stream: bool | None
    ) -> Response | None:
        body = decode(exchange.body, _Generate)
        parameters, prompt = body.parameters, self._encode(body.inputs, body.multimodal_params)
        jobs = [parameters.job(self.worker, prompt, faults, i) for i in range(parameters.best_of)]
        if not (body.stream if stream is None else stream):
            return json_response(_whole([await self._tokens(job) for job in jobs], parameters))
        if len(jobs) > 1:
            raise Refused("A stream must have best_of 1")
        await self._stream_tokens(jobs[0], exchange)
        return None

    async def _tokens(self, job: SequenceState) -> list[Json]:
        steps = await collect(partial(self.worker.engines[self.worker.rank()].generate, job))
        speller = Speller(self.worker, job)
        return [
            _token(speller, step) | {"count_output_tokens": i, "finish_reason": step.finish_reason}
            for i, step in enumerate(steps, 1)
        ]

    async def _stream_tokens(self, job: SequenceState, exchange: Exchange) -> None:
        speller = Speller(self.worker, job)

        async def emit(step: Step) -> None:
            event = {
                "token": _token(speller, step),
                "generated_text": None,
                "finished": step.finish_reason is not None,
                "finish_reason": step.finish_reason,
                "details": None,
            }
            if not exchange.streaming:
                exchange.start_stream("text/event-stream; charset=utf-8")
            await exchange.write(b"data:%b\n\n" % msgspec.json.encode(event))

        await self.worker.engines[self.worker.rank()].generate(job, emit)

    def _encode(self, text: str, media: _Media) -> "array[int]":
        return self.worker.model.tokenizer.encode("<image>" * len(media.images) + text)


async def _only_for_the_master(exchange: Exchange) -> Response:
    raise Refused("A prefill or decode worker takes requests from its master", EXPECTATION_FAILED)


def _token(speller: Speller, step: Step) -> Json:
    text, metadata = speller.spell(step)
    return metadata | {"text": text}


def _whole(choices: list[list[Json]], parameters: Parameters) -> Json:
    columns: dict[str, list[object]] = {
        "count_output_tokens": [len(tokens) for tokens in choices],
        "finish_reason": [tokens[-1]["finish_reason"] for tokens in choices],
        **({"tokens": list(choices)} if parameters.return_details else {}),
    }
    return {
        "generated_text": ["".join(token["text"] for token in tokens) for tokens in choices],
        **{name: column if len(choices) > 1 else column[0] for name, column in columns.items()},
        "prompt_tokens": choices[0][0]["prompt_tokens"],
    }
