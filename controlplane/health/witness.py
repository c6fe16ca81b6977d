"""Second opinions: before a worker is evicted, some proxies probe it for themselves.

A failed probe shows only that one process cannot reach a worker, and the fault may lie on the way
there. Proxies are the ones that need the worker, so a monitor or an agent asks up to three of them
to act as witnesses, and goes by the most favourable finding.

`Witnesses` is the asking side. It gathers the probes that are wanted within a short time, and posts
them to each chosen proxy as one JSON list. `Witness` is the proxy's side, which streams back a line
of JSON as each probe ends. The asker stops waiting once a witness finds the worker well, all have
replied, or time runs out.
"""

import asyncio
import logging
import random
import resource
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, NoReturn, Protocol

import httpx
import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from controlplane.health.probes import Prober
from controlplane.health.rules import Finding, ProbeResult
from controlplane.net.causes import root_cause
from controlplane.net.serving import control_client, read_body
from controlplane.net.urls import host_and_port
from controlplane.workers import Replica, Worker

log = logging.getLogger(__name__)

PROBES_PATH = "/probes"

MAX_PROBES = 1024  # At once. It allows for the largest tested cluster freezing as a whole.
DESCRIPTOR_SHARE = 16  # Probes take at most one descriptor in 16. Requests need the rest.
MAX_TIMEOUT = 60.0  # Bounds how long a probe is held. The default probe takes 4 s.

_WATCH_LAG = 0.25  # Whoever asks may have heard of a new worker before we have.

MAX_WITNESSES = 3  # One may share our firewall and one may be down, and a third still knows.

# A refusal is disproved by any connection, so that probe need not wait for a slow `/health`.
_REFUSAL_TIMEOUT = 0.5
_REPLY_MARGIN = 1.0  # For a busy proxy. A frozen one delays a verdict by this much.

# Probes that are wanted within this time share a request. httpx's pool is quadratic in its
# connections, and a thousand workers can fail at once.
_REQUEST_SPACING = 0.1

# An error does not disprove a refusal: a port forwarder in front of a
# dead engine gives one. Whoever could not connect at all knows least.
_BEST_TO_WORST = (
    ProbeResult.WELL,
    ProbeResult.SILENT,
    ProbeResult.REFUSED,
    ProbeResult.UNWELL,
    ProbeResult.UNREACHABLE,
    ProbeResult.UNASKED,
)


class ProbeRequest(msgspec.Struct, frozen=True):
    worker: str  # An id and never a URL, so that a proxy can be aimed only at registered workers.
    timeout: Annotated[float, msgspec.Meta(gt=0)]


class ProbeReply(msgspec.Struct, frozen=True):
    worker: str
    finding: Finding | None  # None if this proxy does not know the worker.


class KnownWorkers(Protocol):
    """The workers that a proxy may be asked to probe, by id. The registry's `Roster` is one."""

    @property
    def workers(self) -> Mapping[str, Worker]: ...

    @property
    def restorable(self) -> Mapping[str, Worker]: ...


class Witness:
    """A proxy's route that probes the workers which it is asked about."""

    def __init__(self, roster: KnownWorkers, worker_api_key: str | None) -> None:
        self.route = Route(PROBES_PATH, self._answer, methods=["POST"])
        self._roster = roster
        self._api_key = worker_api_key
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._slots = asyncio.Semaphore(min(MAX_PROBES, descriptors // DESCRIPTOR_SHARE))

    async def _answer(self, request: Request) -> Response:
        probes = await read_body(request, list[ProbeRequest])
        return StreamingResponse(self._lines(probes), media_type="application/x-ndjson")

    async def _lines(self, probes: list[ProbeRequest]) -> AsyncIterator[bytes]:
        """Yield each reply as it is ready, so that a frozen worker delays no other's."""
        replies = [asyncio.create_task(self._reply(probe)) for probe in probes]
        try:
            for reply in asyncio.as_completed(replies):
                yield msgspec.json.encode(await reply) + b"\n"
        finally:
            for task in replies:
                task.cancel()

    async def _reply(self, probe: ProbeRequest) -> ProbeReply:
        if self._find(probe.worker) is None:
            await asyncio.sleep(_WATCH_LAG)
        worker, timeout = self._find(probe.worker), min(probe.timeout, MAX_TIMEOUT)
        return ProbeReply(probe.worker, await self._probe(worker, timeout) if worker else None)

    def _find(self, worker_id: str) -> Worker | None:
        return self._roster.workers.get(worker_id) or self._roster.restorable.get(worker_id)

    async def _probe(self, worker: Worker, timeout: float) -> Finding:
        try:
            async with asyncio.timeout(timeout):
                await self._slots.acquire()
        except TimeoutError:
            return Finding(ProbeResult.UNASKED, "the proxy has too many probes open")
        try:
            with Prober(worker.url, self._api_key) as prober:
                await prober.ask(timeout)
            return prober.finding
        finally:
            self._slots.release()


class NoFinding(Enum):
    """Why there is no second opinion."""

    NOT_ASKED = auto()  # There was no need, or there is no proxy to ask.
    NO_WITNESS = auto()  # Those that were asked are too old, or do not know the worker.
    OUT_OF_REACH = auto()  # There are proxies, and none of those asked was reached.


@dataclass(frozen=True)
class CrossCheck:
    """What our own probe of a worker found, and the best that the witnesses found."""

    own: Finding
    theirs: Finding | NoFinding = NoFinding.NOT_ASKED

    @property
    def finding(self) -> Finding:
        """The more favourable of the two."""
        return _best([self.own, self.theirs]) if isinstance(self.theirs, Finding) else self.own


class Witnesses:
    """Asks some of the proxies that `candidates` returns. It works only while `run` runs."""

    def __init__(self, secret: str | None, candidates: Callable[[], Collection[Replica]]) -> None:
        self._secret = secret
        self._candidates = candidates
        self._unsent: dict[str, _PendingProbe] = {}  # At most one for each worker.
        self._wanted = asyncio.Event()

    async def cross_check(
        self, prober: Prober, worker_id: str, timeout: float, *, suspect: bool
    ) -> CrossCheck:
        """Probe a worker, and have proxies do so too if the result could get it evicted.

        A `suspect` worker has failed before, so the proxies probe it while we do, which adds no
        time.
        """
        if not suspect:
            if await prober.ask(timeout) is not ProbeResult.REFUSED:
                return CrossCheck(prober.finding)
            theirs = await self._open(
                ProbeRequest(worker_id, min(timeout, _REFUSAL_TIMEOUT))
            ).outcome()
            # A lost packet is sent again after a second, so failing to connect sooner shows little.
            if not (isinstance(theirs, Finding) and theirs.result is ProbeResult.UNREACHABLE):
                return CrossCheck(prober.finding, theirs)
        pending = self._open(ProbeRequest(worker_id, timeout))
        if await prober.ask(timeout) is ProbeResult.WELL:
            return CrossCheck(prober.finding)
        return CrossCheck(prober.finding, await pending.outcome())

    async def run(self) -> NoReturn:
        async with control_client(self._secret) as client, asyncio.TaskGroup() as tasks:
            while True:
                await self._wanted.wait()
                self._wanted.clear()
                self._send(client, tasks)
                await asyncio.sleep(_REQUEST_SPACING)

    def _send(self, client: httpx.AsyncClient, tasks: asyncio.TaskGroup) -> None:
        batch, self._unsent = self._unsent, {}
        witnesses = _choose(self._candidates())
        for pending in batch.values():
            pending.await_replies(witnesses)
        for witness in witnesses:
            tasks.create_task(_ask_witness(client, witness, batch))

    def _open(self, probe: ProbeRequest) -> "_PendingProbe":
        pending = _PendingProbe(probe)
        if not self._candidates():
            pending.await_replies([])
            return pending
        self._wanted.set()
        return self._unsent.setdefault(probe.worker, pending)


class _PendingProbe:
    """A probe that witnesses have been asked to make, and their replies so far."""

    def __init__(self, probe: ProbeRequest) -> None:
        self.probe = probe
        self._deadline = asyncio.get_running_loop().time() + probe.timeout + _REPLY_MARGIN
        self._awaited: set[str] = set()
        self._findings: dict[str, Finding | None] = {}  # Of the witnesses that were reached.
        self._if_none_reached = NoFinding.OUT_OF_REACH  # The outcome if no witness is reached.
        self._closed = asyncio.Event()

    def await_replies(self, witnesses: list[Replica]) -> None:
        self._awaited = {witness.id for witness in witnesses}
        if not witnesses:
            self._if_none_reached = NoFinding.NOT_ASKED
            self._closed.set()

    def reached(self, witness_id: str) -> None:
        self._findings[witness_id] = Finding(ProbeResult.UNASKED, "the proxy did not reply in time")

    def note(self, witness_id: str, finding: Finding | None) -> None:
        self._findings[witness_id] = finding
        self.stop_awaiting(witness_id)
        if finding and finding.result is ProbeResult.WELL:
            self._closed.set()

    def stop_awaiting(self, witness_id: str) -> None:
        self._awaited.discard(witness_id)
        if not self._awaited:
            self._closed.set()

    async def outcome(self) -> Finding | NoFinding:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._deadline):
                await self._closed.wait()
        if findings := list(filter(None, self._findings.values())):
            return _best(findings)
        return NoFinding.NO_WITNESS if self._findings else self._if_none_reached


async def _ask_witness(
    client: httpx.AsyncClient, witness: Replica, batch: dict[str, _PendingProbe]
) -> None:
    probes = [pending.probe for pending in batch.values()]
    url, body = witness.admin_url + PROBES_PATH, msgspec.json.encode(probes)
    try:
        async with (
            asyncio.timeout(max(probe.timeout for probe in probes) + _REPLY_MARGIN),
            client.stream("POST", url, content=body, timeout=None) as response,
        ):
            if not response.is_success:  # It is of release 0.1.0, or has another secret.
                for pending in batch.values():
                    pending.note(witness.id, None)
                return
            for pending in batch.values():
                pending.reached(witness.id)
            async for line in response.aiter_lines():
                reply = msgspec.json.decode(line, type=ProbeReply)
                if reply.worker in batch:
                    batch[reply.worker].note(witness.id, reply.finding)
    except (TimeoutError, httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        log.debug("No second opinion from %s: %s", witness.id, root_cause(error))
    for pending in batch.values():
        pending.stop_awaiting(witness.id)


def _choose(candidates: Collection[Replica]) -> list[Replica]:
    """Pick proxies that can probe, on different hosts if possible: a host shares a firewall."""
    seen: Counter[str] = Counter()

    def rank(replica: Replica) -> tuple[bool, int]:
        host, _ = host_and_port(replica.admin_url)
        seen[host] += replica.probes
        return not replica.probes, seen[host]

    return sorted(random.sample(list(candidates), len(candidates)), key=rank)[:MAX_WITNESSES]


def _best(findings: Iterable[Finding]) -> Finding:
    return min(findings, key=lambda finding: _BEST_TO_WORST.index(finding.result))
