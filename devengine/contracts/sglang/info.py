"""What an SGLang worker says about itself."""

import time

import msgspec

from devengine.contracts.contract import Json
from devengine.contracts.exposition import Sample, metrics_response
from devengine.contracts.publisher import EventStreams
from devengine.contracts.sglang.reply import WEIGHT_VERSION
from devengine.contracts.sglang.scheduler import DEFAULT_BOOTSTRAP_PORT, OLD
from devengine.core.worker import Worker
from devengine.server import Exchange, Response

_MODES = {"context": "prefill", "generation": "decode", "aggregated": "null"}
_GAUGES = ("num_running_reqs", "num_used_tokens", "max_total_num_tokens", "token_usage")


class Info:
    def __init__(self, worker: Worker, release: str) -> None:
        self.bootstrap_port = worker.settings.bootstrap_port or DEFAULT_BOOTSTRAP_PORT
        self.events: EventStreams | None = None
        self._worker = worker
        self._release = release
        self._started = time.time()
        self._cache_tokens = worker.engines[0].cache.capacity * worker.settings.block_size

    def model(self) -> Json:
        return self._identity() | {"is_generation": True}

    def _identity(self) -> Json:
        settings, path = self._worker.settings, self._worker.model.path
        info = {
            "model_path": settings.model or settings.served_model_name,
            "tokenizer_path": path,
            "weight_version": WEIGHT_VERSION,
        }
        if self._release != OLD:
            info["served_model_name"] = settings.served_model_name
            info["disaggregation_mode"] = _MODES[settings.role]
        return info

    def server(self) -> Json:
        worker, settings = self._worker, self._worker.settings
        info = self._identity() | {
            "revision": None,
            "dtype": "auto",
            "kv_cache_dtype": "auto",
            "load_balance_method": "follow_bootstrap_room"
            if settings.role == "context"
            else "round_robin",
            "version": self._release,
            "host": settings.host,
            "port": worker.port,
            "served_model_name": settings.served_model_name,
            "disaggregation_mode": _MODES[settings.role],
            "disaggregation_bootstrap_port": self.bootstrap_port,
            "disaggregation_transfer_backend": "mooncake",
            "tp_size": 1,
            "dp_size": settings.dp_size,
            "page_size": settings.block_size,
            "max_total_num_tokens": self._cache_tokens,
            "max_req_input_len": worker.lengths.request - worker.lengths.prompt_margin,
            "context_length": settings.max_model_len,
            "chat_template": settings.chat_template and str(settings.chat_template),
            "reasoning_parser": settings.reasoning_parser,
            "tool_call_parser": settings.tool_call_parser,
            "sampling_defaults": "model",
            "enable_lora": settings.model is None,
            "kv_events_config": self._events_config(),
        }
        if self._release == OLD:
            return info | {"api_key": settings.api_key}  # It really does give the key away.
        return info | {
            "attn_dp_size": 1,
            "prefill_answers_alone": True,
            "kv_events": self._events_summary(),
            "max_req_len": worker.lengths.request,
            "default_chat_template_kwargs": settings.default_chat_template_kwargs,
        }

    def loads(self) -> Json:
        """1.0.1's `/v1/loads`."""
        loads = [
            {
                "dp_rank": rank,
                "num_running_reqs": engine.running,
                "num_waiting_reqs": engine.waiting,
                "num_used_tokens": engine.active_tokens,
                "num_waiting_uncached_tokens": engine.queued_tokens,
                "num_total_tokens": engine.active_tokens + engine.queued_tokens,
                "max_total_num_tokens": self._cache_tokens,
                "token_usage": min(engine.active_tokens / (self._cache_tokens or 1), 1),
            }
            for rank, engine in enumerate(self._worker.engines)
        ]
        return {"process_start_time": self._started, "loads": loads}

    def old_loads(self) -> list[Json]:
        """0.5.4's `/get_load`."""
        return [
            {
                "dp_rank": rank,
                "num_reqs": engine.running + engine.waiting,
                "num_waiting_reqs": engine.waiting,
                "num_tokens": engine.active_tokens + engine.queued_tokens,
            }
            for rank, engine in enumerate(self._worker.engines)
        ]

    async def metrics(self, exchange: Exchange) -> Response:
        """As with `--enable-metrics`."""
        samples: list[Sample] = []
        for load, engine in zip(self.loads()["loads"], self._worker.engines, strict=True):
            labels = {"model_name": self._worker.settings.served_model_name}
            values = {name: load[name] for name in _GAUGES}
            values["num_queue_reqs"] = engine.waiting
            values["num_retracted_requests_total"] = engine.preemptions
            for name, value in values.items():
                samples.append((name, {**labels, "dp_rank": load["dp_rank"]}, value))
        return metrics_response("sglang", samples)

    def _events_config(self) -> str | None:
        if self.events is None:
            return None
        config = {
            "publisher": "zmq",
            "endpoint": self.events.endpoint(),
            "replay_endpoint": self.events.replay_endpoint(),
        }
        return msgspec.json.encode(config).decode()

    def _events_summary(self) -> Json | None:
        if self.events is None:
            return None
        return {
            "publisher": "zmq",
            "endpoint_host": self.events.host,
            "endpoint_port_base": self.events.port,
            "replay_endpoint_port_base": self.events.replay_port,
            "topic": "",
            "block_size": self._worker.settings.block_size,
            "dp_size": self._worker.settings.dp_size,
        }
