"""The part of vLLM's `/metrics` that routers and tests read."""

from collections.abc import Iterator

from devengine.contracts.exposition import Sample, metrics_response
from devengine.core.worker import Worker
from devengine.server import Response


def render(worker: Worker) -> Response:
    samples = []
    for name, labels, value in _samples(worker):
        all_labels = {"engine": 0, "model_name": worker.settings.served_model_name} | labels
        if name == "cache_config_info":
            del all_labels["model_name"]
        samples.append((name, all_labels, value))
    return metrics_response("vllm", samples)


def _samples(worker: Worker) -> Iterator[Sample]:
    stats, block_size = worker.stats, worker.settings.block_size
    for rank, engine in enumerate(worker.engines):
        own: dict[str, object] = {"engine": rank}
        blocks = engine.cache.capacity
        room = blocks * block_size
        yield "num_requests_running", own, engine.running
        yield "num_requests_waiting", own, engine.waiting
        yield "kv_cache_usage_perc", own, min(engine.active_tokens / (room or 1), 1)
        yield "num_preemptions_total", own, engine.preemptions
        sizes = {"block_size": block_size, "num_gpu_blocks": blocks, "kv_cache_size_tokens": room}
        yield "cache_config_info", {**own, **sizes, "cache_dtype": "auto"}, 1

    # Counters are kept for the whole worker, and shown under its first rank.
    sources = {
        "local_compute": stats.tokens_computed,
        "local_cache_hit": stats.tokens_cached,
        "external_kv_transfer": stats.tokens_received,
    }
    for source, tokens in sources.items():
        yield "prompt_tokens_by_source_total", {"source": source}, tokens
    yield "prompt_tokens_total", {}, sum(sources.values())
    yield "generation_tokens_total", {}, stats.tokens_generated
    yield "prefix_cache_queries_total", {}, sum(sources.values())
    yield "prefix_cache_hits_total", {}, stats.tokens_cached
    yield "external_prefix_cache_hits_total", {}, stats.tokens_received
    yield "nixl_bytes_transferred_sum", {}, stats.bytes_received
    yield "nixl_num_kv_expired_reqs_total", {}, stats.expired
