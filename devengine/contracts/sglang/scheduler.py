"""Running one job in the worker's role: the rendezvous, the choice of rank, and aborts."""

import asyncio
import secrets
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Annotated, Any

import msgspec

from devengine.contracts.contract import convert
from devengine.core.errors import Refused
from devengine.core.sequence import Emit, SequenceState, Step
from devengine.core.transfer import Address
from devengine.core.worker import Worker

OLD, NEW = "0.5.4", "1.0.1"
DEFAULT_BOOTSTRAP_PORT = 8998
EARLY_ABORT_SECONDS = 30  # 1.0.1 remembers the abort of an unknown id this long.
EARLY_ABORTS_KEPT = 4096

_Room = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Fields(msgspec.Struct):
    rid: str | list[str] | None = None
    bootstrap_host: str | list[str] | None = None
    bootstrap_port: int | list[int | None] | None = None
    bootstrap_room: _Room | list[_Room] | None = None
    data_parallel_rank: int | None = None
    routed_dp_rank: int | None = None
    disagg_prefill_dp_rank: int | None = None


@dataclass(frozen=True, slots=True)
class Placement:
    """What a request says about one of its prompts, beyond the prompt."""

    rid: str
    host: str | None
    port: int | None
    room: int | None
    rank: int | None
    prefill_rank: int | None


class Scheduler:
    def __init__(self, worker: Worker, release: str) -> None:
        self._worker = worker
        self._release = release
        self._role = worker.settings.role
        self._live: dict[str, asyncio.Timeout] = {}
        self._early_aborts: OrderedDict[str, float] = OrderedDict()

    def place(
        self,
        body: Mapping[str, Any],
        jobs: list[SequenceState],
        *,
        n: int,
        batch: bool,
        native: bool,
    ) -> list[Placement]:
        """A placement for each job. The `n` choices of one prompt share theirs, room and all."""
        fields = convert(body, _Fields)
        if self._release == OLD:
            rank = fields.data_parallel_rank if native else None
            fields.data_parallel_rank = fields.routed_dp_rank = fields.disagg_prefill_dp_rank = rank
        if n > 1 and self._role != "aggregated" and self._release == NEW:
            raise Refused("n > 1 is not supported with disaggregation")
        fields.rid = fields.rid or secrets.token_hex(16)
        size = len(jobs) // n
        placements = [_placement(fields, i, size if batch else None) for i in range(size)]
        for placement, job in zip(placements, jobs[::n], strict=True):
            self._check(placement, job)
        return [placement for placement in placements for _ in range(n)]

    async def run(self, job: SequenceState, placement: Placement, emit: Emit) -> None:
        try:
            # A timeout that is moved to now is how one task interrupts another and is told apart.
            async with asyncio.timeout(None) as self._live[placement.rid]:
                if monotonic() < self._early_aborts.pop(placement.rid, 0):
                    raise TimeoutError
                await self._run_in_role(job, placement, emit)
        except TimeoutError:
            await emit(Step(None, finish_reason="abort"))
        finally:
            self._live.pop(placement.rid, None)

    def abort(self, rid: str, *, everything: bool) -> None:
        if everything or rid in self._live:
            for live_rid, interrupter in self._live.items():
                if (everything or live_rid.startswith(rid)) and not interrupter.expired():
                    interrupter.reschedule(0)
        elif self._release == NEW:
            self._early_aborts[rid] = monotonic() + EARLY_ABORT_SECONDS
            if len(self._early_aborts) > EARLY_ABORTS_KEPT:
                self._early_aborts.popitem(last=False)

    def _check(self, placement: Placement, job: SequenceState) -> None:
        if placement.rid in self._live:
            raise Refused(f"Duplicate request id: {placement.rid}")
        if placement.rank is not None:
            self._worker.rank(placement.rank)
        if placement.room is None and not self._answers_alone(placement, job):
            raise Refused("Disaggregated request received without bootstrap room id")

    def _answers_alone(self, placement: Placement, job: SequenceState) -> bool:
        if self._role == "context" and self._release == NEW:
            return placement.host is None and job.max_tokens == 1
        return self._role == "aggregated"

    async def _run_in_role(self, job: SequenceState, placement: Placement, emit: Emit) -> None:
        if placement.room is None or self._answers_alone(placement, job):
            await self._worker.engines[self._worker.rank(placement.rank)].generate(job, emit)
        elif self._role == "context":
            await self._prefill(job, placement, placement.room, emit)
        else:
            await self._decode(job, placement, placement.room, emit)

    async def _prefill(
        self, job: SequenceState, placement: Placement, room: int, emit: Emit
    ) -> None:
        worker = self._worker
        rank = room % len(worker.engines) if placement.rank is None else placement.rank
        if rank != room % len(worker.engines) and placement.prefill_rank is None:
            raise worker.misuse("`routed_dp_rank` disagrees with `bootstrap_room`")
        engine = worker.engines[rank]
        prefill = partial(engine.prefill, job)
        job.max_tokens = 1
        prefilled = await worker.outbox.meet(str(room), prefill, worker.source(rank))
        await engine.decode(prefilled, emit)

    async def _decode(
        self, job: SequenceState, placement: Placement, room: int, emit: Emit
    ) -> None:
        worker, host = self._worker, placement.host or ""
        if room == 0 or not host:
            raise worker.misuse("The bootstrap host or room is missing")
        if self._release == OLD and ":" in host and not host.startswith("["):
            raise worker.misuse("An IPv6 bootstrap host needs brackets")
        port = placement.port or worker.settings.bootstrap_port or DEFAULT_BOOTSTRAP_PORT
        rank = worker.rank(placement.rank)
        kv, parcel = await worker.fetch(job, rank, Address(host.strip("[]"), port), str(room))
        source, named_rank = parcel.source, placement.prefill_rank
        if source.rank != (room % source.ranks if named_rank is None else named_rank):
            raise worker.misuse("The KV cache is on another prefill rank")
        job.cached_tokens = parcel.cached_tokens
        engine = worker.engines[rank]
        await engine.decode(await engine.adopt(job, kv, parcel.first_token), emit)


def _placement(fields: _Fields, index: int, batch_size: int | None) -> Placement:
    def own(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        if len(value) != batch_size:
            raise Refused("A list of ids or bootstrap fields needs a batch of the same length")
        return value[index]

    rid, room = fields.rid, fields.bootstrap_room
    return Placement(
        rid=f"{rid}_{index}" if batch_size and isinstance(rid, str) else own(rid),
        host=own(fields.bootstrap_host),
        port=own(fields.bootstrap_port),
        room=room + index if isinstance(room, int) else own(room),
        rank=fields.data_parallel_rank if fields.routed_dp_rank is None else fields.routed_dp_rank,
        prefill_rank=fields.disagg_prefill_dp_rank,
    )
