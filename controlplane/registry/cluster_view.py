"""A temporary view of the cluster's members and their load.

Following every proxy's load feed is too costly for each agent to do all the time. So an agent opens
a view only while it has a need, such as a drain or an engine that fails its checks. The `drain`
command opens one too, for a worker that has no agent.
"""

from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import NoReturn

from controlplane.feeds.activity import Activity
from controlplane.feeds.load import ClusterLoad
from controlplane.health.witness import Witnesses
from controlplane.registry.membership import Membership
from controlplane.registry.view import Update
from controlplane.store import Store
from controlplane.tasks import alongside
from controlplane.workers import Replica


@dataclass(frozen=True)
class ClusterView:
    membership: Membership
    load: ClusterLoad
    activity: Activity


@asynccontextmanager
async def open_cluster_view(
    store: Store, secret: str | None, cluster_name: str | None = None, known: Iterable[Replica] = ()
) -> AsyncIterator[ClusterView]:
    """Follow the store and every replica's load feed for as long as the block runs."""
    activity = Activity()
    async with ClusterLoad(secret, activity.note) as load:

        def note(update: Update) -> None:
            if update.replicas is not None:
                load.follow(update.replicas)
            load.changed.set()

        membership = Membership(store, note, cluster_name=cluster_name)
        membership.presume(known)
        async with alongside(membership.run()):
            yield ClusterView(membership, load, activity)


class ReplicaTracker:
    """Keeps the list of proxies while no view is open, which is cheap.

    A view that it opens can then find the load feeds even while the store is away or has just been
    wiped.
    """

    def __init__(self, store: Store, secret: str | None) -> None:
        self._store = store
        self._secret = secret
        self._membership = Membership(store, lambda _update: None, replicas_only=True)
        self.witnesses = Witnesses(secret, self._membership.replicas.values)

    async def run(self) -> NoReturn:
        async with alongside(self.witnesses.run()):
            await self._membership.run()

    def open(self) -> AbstractAsyncContextManager[ClusterView]:
        return open_cluster_view(
            self._store, self._secret, known=self._membership.replicas.values()
        )
