"""Draining: a worker gets no new requests, and is parked once it has finished those it has.

A drain begins with a write that marks the worker as draining, which gives a revision of the store.
Each proxy's load feed reports the revision that it has applied, and the requests that it holds on
each worker. Once every proxy has reached the drain's revision and holds nothing on the worker, no
more can arrive, and the worker is marked as parked. The engine is never asked.

A worker's agent carries out these steps itself, and `DrainClient` only gives the order and polls
its progress. For a worker without an agent, `DrainClient` carries them out.

A drain may have a deadline. The same write then gives the seconds that are left, and each proxy
counts them down on its own clock and moves the requests that would not end in time. The steps here
stay the same: a request that cannot move is waited for, however late that makes the drain.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx
import msgspec

from controlplane.net.causes import root_cause
from controlplane.net.serving import CONTROL_TIMEOUT, control_client
from controlplane.net.urls import base_url
from controlplane.registry import parking
from controlplane.registry.cluster_view import ClusterView, open_cluster_view
from controlplane.registry.registration import set_agentless_state
from controlplane.registry.roster import Address, address_of, read_roster
from controlplane.store import Store, StoreError
from controlplane.workers import INSTANCE_LABEL, Replica, Role, State, Worker

log = logging.getLogger(__name__)

DRAIN_TIMEOUT = 300.0  # Outlasts all but the longest answers.
STATUS_WAIT = 1.0  # How long an agent holds a request for its status, unless the worker is parked.
ORDER_WAIT = 0.25  # Time for the agent's first write, so that a refusal is in its first answer.
MAX_NAMED = 5  # Candidates listed for an ambiguous name.

AWAITING_STORE = ["the store to answer"]

OnProgress = Callable[[list[str]], None]  # Is told, in words, what a drain is waiting for.


class DrainError(Exception):
    """The message says what went wrong, for an operator."""


class NoSuchWorker(DrainError):
    """No registered worker has the name that was given."""


class DrainStatus(msgspec.Struct, frozen=True):
    """What an agent's `/drain` and `/undrain` answer."""

    state: State
    waiting_for: list[str] = []


class _AgentReply(DrainStatus, frozen=True):
    refusal: str | None = None  # What the store said, while it will not take the new state.
    within: float | None = None  # The seconds until its deadline. Release 0.1.0 knows of none.


def find_worker(workers: Iterable[Worker], name: str) -> Worker:
    """The worker with this id, address, instance name or start of an id, in that order."""
    workers = list(workers)
    address = _address(name)
    found = (
        [worker for worker in workers if worker.id == name]
        or [worker for worker in workers if address_of(worker.url) == address]
        or [worker for worker in workers if worker.labels.get(INSTANCE_LABEL) == name]
        or [worker for worker in workers if name and worker.id.startswith(name)]
    )
    if not found:
        raise NoSuchWorker(
            f"no worker has the id, address or instance {name!r}; `muster status` lists the workers"
        )
    if len(found) > 1:
        named = ", ".join(sorted(worker.id for worker in found)[:MAX_NAMED])
        raise DrainError(f"{name!r} fits {len(found)} workers, such as {named}")
    return found[0]


def last_of_their_role(workers: Iterable[Worker]) -> dict[str, str]:
    """A warning for each worker whose drain would leave its model none of that role, by id."""
    serving: defaultdict[tuple[str, tuple[Role, ...]], list[Worker]] = defaultdict(list)
    for worker in workers:
        if worker.state is State.SERVING:
            serving[worker.model, worker.roles].append(worker)
    warnings = {}
    for (model, roles), (worker, *others) in serving.items():
        # A worker that names no model serves every one.
        rest = (theirs for m, theirs in serving.keys() - {(model, roles)} if m in (model, ""))
        remaining = set().union(*rest)
        if others or remaining.issuperset(roles):
            continue
        served = Role.AGGREGATED in remaining or {Role.PREFILL, Role.DECODE} <= remaining
        of_model = f" of model {model}" if model else ""
        warnings[worker.id] = f"{worker.id} is the last serving {worker.title}{of_model}." + (
            "" if served else " New requests will get 503 until another one serves."
        )
    return warnings


def deadline_warning(replicas: Iterable[Replica]) -> str | None:
    """For an operator, if some proxies would ignore a drain's deadline."""
    if not (old := sorted(replica.id for replica in replicas if not replica.moves)):
        return None
    more = f" and {len(old) - MAX_NAMED} more" if len(old) > MAX_NAMED else ""
    return (
        "These proxies are too old to honour a deadline, and will move no request: "
        f"{', '.join(old[:MAX_NAMED])}{more}."
    )


async def until_idle(view: ClusterView, worker_id: str, revision: int, report: OnProgress) -> None:
    """Wait until every replica has applied `revision` and holds nothing on the worker."""
    report(AWAITING_STORE)
    await view.membership.synced.wait()
    await _until_clear(view, worker_id, revision, report)


async def until_unused(view: ClusterView, worker_id: str) -> None:
    """Wait until no replica holds anything on the worker, though any may still send it more."""
    await _until_clear(view, worker_id, 0, lambda _waiting_for: None)


async def _until_clear(
    view: ClusterView, worker_id: str, revision: int, report: OnProgress
) -> None:
    while obstacles := _obstacles(view, worker_id, revision):
        report(obstacles)
        view.load.changed.clear()
        await view.load.changed.wait()


@dataclass(frozen=True)
class DrainClient:
    """Drains and undrains a worker through its agent, or in the store if it has none.

    Its methods raise `DrainError` or `StoreError`.
    """

    store: Store
    secret: str | None
    cluster_name: str | None = None

    async def drain(
        self,
        worker: Worker,
        report: OnProgress = lambda _waiting_for: None,
        *,
        within: float | None = None,
        warn: Callable[[str], None] = log.warning,
    ) -> None:
        """Returns once the worker is parked. If this is cancelled, the worker goes on draining.

        Proxies move the requests that would not end `within` that many seconds. Those that cannot
        move are still waited for, so a caller that must not be late needs a timeout of its own.
        """
        if worker.agent_url is None:
            await self._drain_agentless(worker, report, within, warn)
            return
        order = {} if within is None else {"within": within}
        async with control_client(self.secret) as client:
            status = await _call(client, "POST", worker, "/drain", wait=ORDER_WAIT, **order)
            if within is not None and status.state is State.DRAINING:
                if status.within is None:
                    old = f"The agent of {worker.id} is too old to pass a deadline on"
                    warn(f"{old}, so no request will be moved.")
                else:
                    await self._warn_of_old_proxies(warn)
            while status.state is State.DRAINING:
                report(status.waiting_for)
                status = await _call(client, "GET", worker, "/drain", wait=STATUS_WAIT)
        _check_still_wanted(worker, status.state)

    async def undrain(self, worker: Worker) -> None:
        if worker.agent_url is None:
            await set_agentless_state(self.store, worker.id, State.SERVING)
            return
        async with control_client(self.secret) as client:
            status = await _call(client, "POST", worker, "/undrain", wait=CONTROL_TIMEOUT)
        if status.waiting_for:
            raise DrainError(f"{worker.id} is still waiting for {'; '.join(status.waiting_for)}")

    async def undrain_address(self, name: str) -> bool:
        """Unpark an address whose agent or engine is down. False if it was not parked."""
        return _address(name) is not None and await parking.unpark(self.store, base_url(name))

    async def _warn_of_old_proxies(self, warn: Callable[[str], None]) -> None:
        with suppress(StoreError):  # The drain goes on, and says that it waits for the store.
            if warning := deadline_warning((await read_roster(self.store)).replicas.values()):
                warn(warning)

    async def _drain_agentless(
        self, worker: Worker, report: OnProgress, within: float | None, warn: Callable[[str], None]
    ) -> None:
        revision = await set_agentless_state(self.store, worker.id, State.DRAINING, within)
        if within is not None:
            await self._warn_of_old_proxies(warn)
        async with open_cluster_view(self.store, self.secret, self.cluster_name) as view:
            states = view.membership.roster.states

            def check_and_report(waiting_for: list[str]) -> None:
                _check_still_wanted(worker, states.get(worker.id))
                report(waiting_for)

            await until_idle(view, worker.id, revision, check_and_report)
        _check_still_wanted(worker, states.get(worker.id))
        await set_agentless_state(self.store, worker.id, State.PARKED)


def _check_still_wanted(worker: Worker, state: State | None) -> None:
    if state is State.SERVING:
        raise DrainError(f"{worker.id} was undrained meanwhile")


def _obstacles(view: ClusterView, worker_id: str, revision: int) -> list[str]:
    """What the drain is still waiting for, in words. Empty once the worker is idle."""
    revision = min(revision, view.membership.revision)  # A wiped store counts from 1 again.
    obstacles = []
    for replica in sorted(view.load.holding(worker_id, revision)):
        report = view.load.reports.get(replica)
        if report is None:
            obstacles.append(f"proxy {replica} to report its load")
        elif report.revision < revision:
            obstacles.append(f"proxy {replica} to learn of the drain")
        else:
            held = report.workers[worker_id].requests
            obstacles.append(f"{held} request{'s' if held > 1 else ''} on proxy {replica}")
    return obstacles


async def _call(
    client: httpx.AsyncClient, method: str, worker: Worker, path: str, **query: Any
) -> _AgentReply:
    agent = f"the agent of {worker.id} at {worker.agent_url}"
    try:
        reply = await client.request(
            method, f"{worker.agent_url}{path}", params=query, timeout=2 * CONTROL_TIMEOUT
        )
        if reply.is_error:
            raise DrainError(f"{agent} answers {reply.status_code}: {reply.text!r:.200}")
        answer = msgspec.json.decode(reply.content, type=_AgentReply)
    except (httpx.HTTPError, httpx.InvalidURL, msgspec.DecodeError) as error:
        raise DrainError(f"cannot reach {agent}: {root_cause(error)}") from error
    if answer.refusal:
        raise DrainError(
            f"the store refuses to record that {worker.id} is {answer.state} ({answer.refusal}). "
            "Its agent keeps trying, so the order takes effect once the store is repaired"
        )
    return answer


def _address(text: str) -> Address | None:
    try:
        return address_of(base_url(text))
    except ValueError:
        return None
