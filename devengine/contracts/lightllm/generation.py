"""LightLLM's `parameters` as a job, and a job's steps as LightLLM's tokens."""

import random
from array import array
from typing import Annotated

import msgspec

from devengine.contracts.contract import Json
from devengine.core.faults import Faults
from devengine.core.model import Sampling
from devengine.core.sequence import SequenceState, Step
from devengine.core.worker import Worker

# LightLLM cannot say "no limit". These stand for it: a master's round, and the two defaults.
_UNLIMITED = (2048, 16384, 65535)


class Parameters(msgspec.Struct):
    """Others are accepted, and change nothing."""

    do_sample: bool = False
    temperature: Annotated[float, msgspec.Meta(ge=0)] = 1.0
    top_k: int = -1
    seed: int = -1
    max_new_tokens: Annotated[int, msgspec.Meta(ge=1)] = _UNLIMITED[-1]
    min_new_tokens: Annotated[int, msgspec.Meta(ge=1)] = 1
    ignore_eos: bool = False
    stop_sequences: str | list[str | list[int]] | None = None
    best_of: Annotated[int, msgspec.Meta(ge=1, le=8)] = 1
    return_details: bool = False

    def job(
        self, worker: Worker, prompt: "array[int]", faults: Faults, choice: int = 0
    ) -> SequenceState:
        room = worker.output_limit(prompt, None)
        temperature = self.temperature if self.do_sample and self.top_k != 1 else 0
        seed = random.getrandbits(63) if self.seed == -1 else self.seed + choice
        open_ended = self.max_new_tokens in _UNLIMITED or self.max_new_tokens >= room - 1
        stops = self.stop_sequences or []
        stops = [stops] if isinstance(stops, str) else stops
        return SequenceState(
            prompt=prompt,
            max_tokens=min(room, self.max_new_tokens),
            sampling=Sampling(temperature, seed, open_ended),
            min_tokens=self.min_new_tokens - 1,
            ignore_eos=self.ignore_eos,
            stop=[stop for stop in stops if isinstance(stop, str)],
            stop_token_ids=[stop[-1] for stop in stops if isinstance(stop, list) and stop],
            faults=faults,
        )


class Speller:
    """Each token's own text. LightLLM holds nothing back, and leaves a stop string in."""

    def __init__(self, worker: Worker, job: SequenceState) -> None:
        self._job = job
        self._decoder = worker.model.tokenizer.decoder_after(job.prompt)
        self._total = 0.0

    def spell(self, step: Step) -> tuple[str, Json]:
        """The text and the metadata."""
        job, token = self._job, step.token
        self._total += token.logprob if token else 0
        metadata = {
            "id": token and token.id,
            "logprob": token and token.logprob,
            "cumlogprob": self._total,
            "special": False,
            "count_output_tokens": len(job.output),
            "prompt_tokens": len(job.prompt),
            "prompt_cache_len": job.cached_tokens,
            "mtp_accepted_token_num": 0,
        }
        return (self._decoder.step(token.id) if token else None) or "", metadata


def token_load(worker: Worker) -> list[float]:
    """The share of each rank's KV capacity that its requests take."""
    return [engine.active_tokens / kv_capacity(worker) for engine in worker.engines]


def kv_capacity(worker: Worker) -> int:
    cache = worker.engines[0].cache
    return max(worker.max_length, cache.capacity * cache.block_size)
