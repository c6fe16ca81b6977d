"""`/metrics`, `/perf_metrics`, and the clock that its times are on."""

import asyncio
import time
from collections import deque

import msgspec

from devengine.contracts.contract import Json, decode
from devengine.core.batching_engine import BatchingEngine
from devengine.core.sequence import SequenceState
from devengine.core.worker import Worker
from devengine.server import Exchange, Response, json_response

RECORDS_KEPT = 1000  # Stands for `perf_metrics_max_requests`.
CLOCK_PAUSE_SECONDS = 0.2  # The real worker pauses this long between its two readings.


class _Offset(msgspec.Struct):
    offset: float


class PerfMetrics:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._records: deque[Json] = deque(maxlen=RECORDS_KEPT)
        self._skew = worker.settings.clock_skew
        self._offset = 0.0
        self._steps_reported = [0 for _ in worker.engines]

    def iterations(self) -> list[Json]:
        """A record for each rank that has stepped since the last call. It is the latest only."""
        records = []
        for rank, engine in enumerate(self._worker.engines):
            if isinstance(engine, BatchingEngine) and engine.steps > self._steps_reported[rank]:
                self._steps_reported[rank] = engine.steps
                records.append(_iteration(engine))
        return records

    def add(self, job: SequenceState, request_id: int, ctx_request_id: int | None) -> None:
        size = self._worker.settings.block_size
        blocks, reused = -(-len(job.prompt) // size), job.cached_tokens // size
        metrics = {
            "first_iter": 0,
            "last_iter": len(job.output),
            "timing_metrics": self._timings(job),
            "kv_cache_metrics": {
                "num_total_allocated_blocks": blocks - reused,
                "num_new_allocated_blocks": blocks - reused,
                "num_reused_blocks": reused,
                "num_missed_blocks": blocks - reused,
            },
        }
        record = {"request_id": request_id, "perf_metrics": metrics}
        if ctx_request_id is not None:
            record["ctx_request_id"] = ctx_request_id
        self._records.append(record)

    def drain(self) -> list[Json]:
        records = list(self._records)
        self._records.clear()
        return records

    async def read_clock(self, exchange: Exchange) -> Response:
        received = time.monotonic() + self._skew
        await asyncio.sleep(CLOCK_PAUSE_SECONDS)
        return json_response({"receive_ts": received, "transmit_ts": time.monotonic() + self._skew})

    async def set_offset(self, exchange: Exchange) -> Response:
        self._offset = decode(exchange.body, _Offset).offset
        return Response()

    def _timings(self, job: SequenceState) -> Json:
        timings = job.timings
        moments = {
            "server_arrival_time": timings.arrived,
            "arrival_time": timings.arrived,
            "first_scheduled_time": timings.scheduled,
            "first_token_time": timings.first_token,
            "server_first_token_time": timings.first_token,
            "last_token_time": timings.last_token,
            "kv_cache_transfer_start": timings.transfer_started,
            "kv_cache_transfer_end": timings.transfer_ended,
        }
        shift = self._skew + self._offset
        report = {name: moment + shift for name, moment in moments.items() if moment is not None}
        if timings.transfer_ended:
            report["kv_cache_size"] = len(job.prompt) * self._worker.model.kv_bytes_per_token
        return report


def _iteration(engine: BatchingEngine) -> Json:
    blocks, size = engine.cache.capacity, engine.cache.block_size
    used = min(blocks, -(-engine.active_tokens // size))
    return {
        "iter": engine.steps,
        "iterLatencyMS": engine.step_seconds * 1000,
        "numActiveRequests": engine.running,
        "numQueuedRequests": engine.waiting,
        "kvCacheStats": {
            "maxNumBlocks": blocks,
            "usedNumBlocks": used,
            "freeNumBlocks": blocks - used,
            "tokensPerBlock": size,
        },
    }
