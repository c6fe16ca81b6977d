"""The live view of the cluster's workers and proxies.

A `Membership` watches the store and hands each change to a `Roster`, which works out who has
joined, changed or left. The result goes to the owner as an `Update`. When the watch breaks, the
last view stands, and a fresh listing corrects it once the store is back.

A key that vanishes does not prove that its owner is dead: a lease may have run out during an outage
of the store, or the store may have been wiped. So such a member stays in the view as a suspect, and
is probed here. It is cleared when its key returns. It is dropped when the probes find it dead, or
when `GRACE` passes without its key although the store works.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

from controlplane.health import rules as health
from controlplane.health.probes import Prober
from controlplane.registry.roster import Roster
from controlplane.registry.view import Update
from controlplane.store import Changes, Store, StoreError, keys
from controlplane.store.recovery import Watch
from controlplane.store.write_check import WriteCheck
from controlplane.tasks import TaskPerKey
from controlplane.workers import Replica, Worker

log = logging.getLogger(__name__)

# How long a member that still answers is kept once its key has vanished. Owners write their keys
# again within seconds, so this runs out only for an engine whose agent is dead.
GRACE = 60.0

# Most suspects are back before their first probe, so a wipe sets off no storm of connections.
_SUSPECT_TIMING = health.Timing(interval=0.5)


class Membership:
    """Calls `on_update` for each change. While the store is away, the last view stands.

    With `writes_under`, it also keeps checking that keys can be written under those prefixes.
    `on_changes` gets each step of the watch first, for keys that are not about members.
    """

    def __init__(
        self,
        store: Store,
        on_update: Callable[[Update], None],
        *,
        cluster_name: str | None = None,
        replicas_only: bool = False,
        worker_api_key: str | None = None,
        grace: float = GRACE,
        writes_under: Sequence[str] = (),
        on_writability: Callable[[], None] = lambda: None,
        on_changes: Callable[[Changes], None] = lambda _changes: None,
    ) -> None:
        self.roster = Roster()
        self.synced = asyncio.Event()
        self._on_update = on_update
        self._on_changes = on_changes
        self._worker_api_key = worker_api_key
        self._grace = grace
        prefixes = keys.REPLICAS_ONLY if replicas_only else keys.registry(cluster_name)
        self._watch = Watch(store, prefixes, self._apply)
        self._writes = WriteCheck(store, writes_under, on_writability) if writes_under else None
        self._changed = asyncio.Event()

    @property
    def workers(self) -> Mapping[str, Worker]:
        return self.roster.workers

    @property
    def replicas(self) -> Mapping[str, Replica]:
        return self.roster.replicas

    @property
    def revision(self) -> int:
        """The store's, which starts again when the store is wiped."""
        return self.roster.revision

    @property
    def stale_seconds(self) -> float:
        """How long the watch has been known to be broken."""
        return self._watch.stale_seconds

    @property
    def watch_error(self) -> StoreError | None:
        return self._watch.error

    @property
    def write_error(self) -> StoreError | None:
        return self._writes.error if self._writes else None

    @property
    def store_error(self) -> str | None:
        """What the store said, while the watch on it is broken or it takes no writes."""
        error = self.watch_error or self.write_error
        return str(error) if error else None

    def presume(self, replicas: Iterable[Replica]) -> None:
        """Start from replicas that are already known, without waiting for the store."""
        self._publish(self.roster.presume(replicas))

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._watch.run())
            if self._writes:
                group.create_task(self._writes.run())
            checks = TaskPerKey(group, self._check_suspect)
            while True:
                await self._changed.wait()
                self._changed.clear()
                await asyncio.sleep(_SUSPECT_TIMING.interval)
                checks.match(self.roster.suspects.keys())

    def _apply(self, changes: Changes) -> None:
        self._on_changes(changes)
        self._publish(self.roster.apply(changes))
        self.synced.set()

    def _publish(self, update: Update) -> None:
        self._changed.set()
        self._on_update(update)

    async def _check_suspect(self, key: str) -> None:
        while True:  # The same key may come back and vanish again before we are cancelled.
            member = self.roster.suspects.get(key)
            reason = member and await self._reason_to_drop(member)
            if reason and self.roster.suspects.get(key) is member:
                log.warning("Dropping %s: its key is gone, and %s", key, reason)
                self._publish(self.roster.give_up(key))
            await asyncio.sleep(_SUSPECT_TIMING.interval)

    async def _reason_to_drop(self, member: Worker | Replica) -> str:
        state = health.Health()
        deadline = time.monotonic() + self._grace
        with self._prober(member) as prober:
            while (asked_at := time.monotonic()) < deadline:
                result = await prober.ask(_SUSPECT_TIMING.timeout)
                seen = health.Observation(result, asked_at)
                state = health.step(state, seen, time.monotonic(), _SUSPECT_TIMING)
                if not state.alive:
                    return str(prober.finding)
                await prober.rest(_SUSPECT_TIMING.interval)
                # Its key may be back unseen, or the store may refuse it, so the grace starts again.
                if not self._watch.healthy or self.write_error:
                    deadline = time.monotonic() + self._grace
        return f"it has not returned in {self._grace:g} s"

    def _prober(self, member: Worker | Replica) -> Prober:
        if isinstance(member, Replica):
            return Prober(member.admin_url)
        return Prober(member.url, self._worker_api_key)
