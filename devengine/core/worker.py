"""One worker: an engine for each data-parallel rank, and the state that they share."""

import itertools
import time
from collections.abc import Sequence

from devengine.core import transfer
from devengine.core.adapters import Adapters
from devengine.core.batching_engine import BatchingEngine
from devengine.core.cache import PooledCache, PrefixCache, Started
from devengine.core.chat_template import ChatTemplate
from devengine.core.engine import Engine, Pace
from devengine.core.errors import HandoffMisused, Refused, TransferFailed
from devengine.core.faults import FaultPlan, Faults
from devengine.core.lengths import Lengths
from devengine.core.model import Model
from devengine.core.sequence import SequenceState
from devengine.core.stats import RequestLog, Stats
from devengine.core.transfer import Address, Outbox, Parcel, Source
from devengine.settings import Settings


class Worker:
    def __init__(self, settings: Settings, model: Model, index: int) -> None:
        self.settings = settings
        self.model = model
        self.index = index  # Among the workers of this process.
        self.port = settings.port + index
        self.max_length = settings.max_model_len or model.max_length
        if settings.batching:  # A longer request could never run.
            self.max_length = min(self.max_length, self._blocks() * settings.block_size)
        self.lengths = Lengths(self.max_length)
        self.chat_template = ChatTemplate(
            settings.chat_template.read_text()
            if settings.chat_template
            else model.tokenizer.chat_template,
            settings.default_chat_template_kwargs,
        )
        self.adapters = Adapters(supported=settings.model is None)
        for name, path in settings.lora.items():
            self.adapters.load(name, path)
        self.stats = Stats()
        self.requests = RequestLog()
        self.faults = FaultPlan()
        self.engines = [self._new_engine() for _ in range(settings.dp_size)]
        side_port = settings.bootstrap_port and settings.bootstrap_port + index
        self.outbox = Outbox(
            Address(settings.host, side_port), settings.transfer_timeout, self.stats
        )
        self._ranks_in_turn = itertools.cycle(range(settings.dp_size))

    def rank(self, wanted: int | None = None) -> int:
        """The rank that a request names, or else the next in turn."""
        if wanted is None:
            return next(self._ranks_in_turn)
        if not 0 <= wanted < len(self.engines):
            raise Refused(f"Data-parallel rank {wanted} is out of range [0, {len(self.engines)})")
        return wanted

    def source(self, rank: int) -> Source:
        return Source(self.port, rank, len(self.engines))

    def output_limit(self, prompt: Sequence[int], max_tokens: int | None) -> int:
        return self.lengths.output_limit(len(prompt), max_tokens)

    async def fetch(
        self, job: SequenceState, rank: int, address: Address, key: str
    ) -> tuple[bytes, Parcel]:
        """The KV of the whole prompt: what this rank has cached, and the rest from `address`."""
        cached = self.engines[rank].cached_kv(job)
        job.timings.transfer_started = time.monotonic()
        try:
            parcel = await transfer.pull(address, key, job, self.settings.transfer_timeout)
        except HandoffMisused:
            self.stats.misused += 1
            raise
        if parcel.source.port == job.faults.transfer_fails_from:
            raise TransferFailed("KV transfer failed: injected")
        if len(cached) + len(parcel.kv) != len(job.prompt) * self.model.kv_bytes_per_token:
            raise self.misuse("The KV cache is another model's")
        job.timings.transfer_ended = time.monotonic()
        self.stats.tokens_received += len(job.prompt) - job.cached_tokens
        self.stats.bytes_received += len(parcel.kv)
        return cached + parcel.kv, parcel

    def misuse(self, reason: str) -> HandoffMisused:
        """Count a caller's mistake, and return the error to raise for it."""
        self.stats.misused += 1
        return HandoffMisused(reason)

    def inject(self, faults: Faults) -> None:
        self.faults.set(faults)
        if faults.restart_kv_events:
            for engine in self.engines:
                engine.cache.empty(Started())

    def _blocks(self) -> int:
        settings = self.settings
        blocks = self.model.cache_blocks if settings.cache_blocks is None else settings.cache_blocks
        if settings.max_total_tokens:
            return min(blocks, settings.max_total_tokens // settings.block_size)
        return blocks

    def _new_engine(self) -> Engine:
        settings, blocks = self.settings, self._blocks()
        if settings.batching:
            pool = PooledCache(settings.block_size, blocks)
            return BatchingEngine(self.model, pool, settings.batching, self.stats, self.faults)
        pace = Pace(settings.prefill_tokens_per_second, settings.decode_seconds_per_token)
        cache = PrefixCache(settings.block_size, blocks)
        return Engine(self.model, cache, pace, self.stats, self.faults)
