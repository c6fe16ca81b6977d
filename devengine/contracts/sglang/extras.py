"""Embeddings, reranking and responses: right in shape, so that they can be routed."""

import math
import secrets
import time
from array import array
from typing import Any

import msgspec
from xxhash import xxh3_64_digest

from devengine.contracts.call import Body, Positive, read_prompts
from devengine.contracts.contract import Json, convert, decode
from devengine.contracts.sglang.prompts import chat_prompt
from devengine.contracts.sglang.scheduler import Scheduler
from devengine.contracts.sse import EventStream
from devengine.core.errors import EngineFailed, Refused
from devengine.core.faults import Faults
from devengine.core.sequence import SequenceState, Step, collect
from devengine.core.worker import Worker
from devengine.server import Exchange, Response, json_response


class _Embeddings(msgspec.Struct):
    input: str | list[Any]


class _Rerank(msgspec.Struct):
    query: str
    documents: list[str]
    top_n: Positive | None = None
    return_documents: bool = True


class _Responses(msgspec.Struct):
    input: str | list[Json]
    max_output_tokens: Positive | None = None
    stream: bool | None = None
    previous_response_id: str | None = None


class Extras:
    def __init__(self, worker: Worker, scheduler: Scheduler) -> None:
        self._worker = worker
        self._scheduler = scheduler

    async def embeddings(self, exchange: Exchange, faults: Faults) -> Response:
        self._require_aggregated()
        prompts = read_prompts(self._worker.model, decode(exchange.body, _Embeddings).input)
        tokens = sum(map(len, prompts))
        data = [
            {"object": "embedding", "index": index, "embedding": _embed(prompt)}
            for index, prompt in enumerate(prompts)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        model = self._worker.settings.served_model_name
        return json_response({"object": "list", "model": model, "data": data, "usage": usage})

    async def rerank(self, exchange: Exchange, faults: Faults) -> Response:
        """A document scores the share of the query's words that it has."""
        self._require_aggregated()
        body = decode(exchange.body, _Rerank)
        words = set(body.query.split())
        results: list[Json] = [
            {
                "score": len(words.intersection(document.split())) / (len(words) or 1),
                "index": index,
                "document": document if body.return_documents else None,
                "meta_info": {},
            }
            for index, document in enumerate(body.documents)
        ]
        return json_response(sorted(results, key=lambda result: -result["score"])[: body.top_n])

    async def responses(self, exchange: Exchange, faults: Faults) -> Response | None:
        fields = decode(exchange.body, Json)
        body = convert(fields, _Responses)
        job = self._response_job(body, faults)
        [placement] = self._scheduler.place(fields, [job], n=1, batch=False, native=False)
        steps = await collect(lambda emit: self._scheduler.run(job, placement, emit))
        if steps[-1].token is None:
            raise EngineFailed("The response was broken off")
        response = self._response(job, steps)
        if not body.stream:
            return json_response(response)
        stream = EventStream(exchange, faults)
        events: list[Json] = [
            {"type": "response.created", "response": response | _NOT_YET},
            *({"type": "response.output_text.delta", "delta": step.text} for step in steps),
            {"type": f"response.{response['status']}", "response": response},
        ]
        for number, event in enumerate(events):
            await stream.send(event | {"sequence_number": number}, name=event["type"])
        return None

    def _response_job(self, body: _Responses, faults: Faults) -> SequenceState:
        if body.previous_response_id:
            raise Refused("Responses are not stored")
        given = body.input
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        chat = Body(messages=messages, max_tokens=body.max_output_tokens)
        [job] = chat.jobs(self._worker, [chat_prompt(self._worker, chat)], faults)
        return job

    def _response(self, job: SequenceState, steps: list[Step]) -> Json:
        text = "".join(step.text for step in steps)
        cut_short = steps[-1].finish_reason == "length"
        message = {
            "id": f"msg_{secrets.token_hex(8)}",
            "type": "message",
            "role": "assistant",
            "status": "completed",
            "content": [{"type": "output_text", "text": text, "annotations": []}],
        }
        return {
            "id": f"resp_{secrets.token_hex(8)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._worker.settings.served_model_name,
            "status": "incomplete" if cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "output": [message],
            "usage": {
                "input_tokens": len(job.prompt),
                "output_tokens": len(job.output),
                "total_tokens": len(job.prompt) + len(job.output),
            },
        }

    def _require_aggregated(self) -> None:
        if self._worker.settings.role != "aggregated":
            raise Refused("This route needs an aggregated worker")


_NOT_YET: Json = {"status": "in_progress", "output": [], "usage": None}


def _embed(prompt: "array[int]") -> list[float]:
    """A unit vector that depends on the prompt and means nothing."""
    vector = [byte - 127.5 for byte in xxh3_64_digest(prompt.tobytes())]
    length = math.hypot(*vector)
    return [component / length for component in vector]
