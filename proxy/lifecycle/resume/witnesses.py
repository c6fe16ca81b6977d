"""The ways to ask workers about a broken stream's tokens.

An engine that has `/tokenize` tells the ids. Every engine reports a count, so any other is asked
for a single token of the same request. That costs a prefill, which the continuation then finds in
the cache.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from controlplane.workers import Worker
from proxy.engines.adapter import unstreamed
from proxy.engines.tokenizer import EngineTokenizer
from proxy.placement import Placer
from proxy.protocol.fields import Fields, raw, without
from proxy.request import Sequence

IsWitness = Callable[[Worker], bool]  # Whether a worker's word counts for the question at hand.


@dataclass(frozen=True, slots=True)
class Witnesses:
    placer: Placer
    tokenizer: EngineTokenizer
    # Runs a sequence of the proxy's own, and waits for workers as a broken stream does.
    probe: Callable[[Sequence], Awaitable[None]]

    def workers_for(self, sequence: Sequence) -> list[Worker]:
        return self.placer.workers_of(sequence.request.model, sequence.routing.name)

    async def ids(
        self, sequence: Sequence, fields: Fields, is_witness: IsWitness
    ) -> list[int] | None:
        workers = self._to_ask(sequence, is_witness)
        return await self.tokenizer.encode(workers, fields, sequence.request.account)

    async def text(self, sequence: Sequence, ids: list[int], is_witness: IsWitness) -> str | None:
        workers = self._to_ask(sequence, is_witness)
        return await self.tokenizer.decode(workers, ids, sequence.request.account)

    def _to_ask(self, sequence: Sequence, is_witness: IsWitness) -> list[Worker]:
        """A worker that has failed the sequence is asked only if there is no other."""
        workers = list(filter(is_witness, self.workers_for(sequence)))
        return [worker for worker in workers if worker.id not in sequence.routing.avoid] or workers

    async def count(
        self, sequence: Sequence, path: bytes, fields: Fields, is_witness: IsWitness
    ) -> int | None:
        """None if the request is refused, or if routing gives it to no witness."""
        fields = unstreamed(without(fields, "max_completion_tokens", "min_tokens"))
        probe = sequence.probe(path, fields | {"max_tokens": raw(1)})
        others = {worker.id for worker in self.workers_for(sequence) if not is_witness(worker)}
        probe.routing.avoid |= others
        probe.routing.other_weights = others
        await self.probe(probe)
        legs = filter(None, (probe.timeline.prefill_worker, probe.timeline.decode_worker))
        return probe.timeline.counted_tokens if any(map(is_witness, legs)) else None
