"""An autoscaler: it follows the cluster and the plan, and runs a loop for each of its pools."""

import asyncio
import logging
import os
import time
from contextlib import suppress
from typing import NoReturn

from controlplane.net.serving import control_client
from controlplane.planning.plan import NoPlan, fetch_plan
from controlplane.registry.drain import DrainClient
from controlplane.registry.membership import Membership
from controlplane.store import StoreSettings, connect
from controlplane.tasks import TaskPerKey, alongside
from muster.autoscale.drivers.driver import Driver
from muster.autoscale.ledger import pools_with_instances
from muster.autoscale.pools import Pool, Scope
from muster.autoscale.scaler import PERIOD, Cluster, PoolScaler, Settings

log = logging.getLogger(__name__)


class SeveralModels(Exception):
    """A driver starts workers of some model, and the autoscaler cannot tell which."""


async def run_autoscaler(
    settings: Settings,
    driver: Driver,
    store_settings: StoreSettings,
    secret: str | None = None,
    cluster_name: str | None = None,
) -> NoReturn:
    # Drivers fork only to run a program. gRPC, which `connect` loads, would start its threads again
    # in each child, and now and then abort there.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    async with connect(store_settings) as store, control_client(secret) as client:
        membership = Membership(store, lambda _update: None, cluster_name=cluster_name)
        cluster = Cluster(store, membership, client, DrainClient(store, secret, cluster_name))
        async with alongside(membership.run()), asyncio.TaskGroup() as group:
            loops: TaskPerKey[Pool] = TaskPerKey(
                group, lambda pool: PoolScaler(pool, settings, cluster, driver).run()
            )
            finder = _PoolFinder(settings.scope, cluster, driver)
            await membership.synced.wait()
            while True:
                await finder.refresh()
                loops.match(finder.pools)
                with suppress(TimeoutError):
                    async with asyncio.timeout(PERIOD):
                        await cluster.plan_wanted.wait()
    raise AssertionError("unreachable")


class _PoolFinder:
    """Fetches the plan, and finds the pools. One stays ours even when it has lost every worker."""

    def __init__(self, scope: Scope, cluster: Cluster, driver: Driver) -> None:
        self.pools: set[Pool] = set()
        self._scope, self._cluster, self._driver = scope, cluster, driver
        self._models = scope.models
        self._troubles: set[str] = set()

    async def refresh(self) -> None:
        cluster, troubles = self._cluster, set()
        had_plan, asked_at = cluster.plan is not None, time.monotonic()
        cluster.plan_wanted.clear()
        try:
            cluster.plan = await fetch_plan(cluster.client, cluster.membership.roster)
            if not had_plan:
                log.info("Following the monitor's plan")
        except NoPlan as error:
            cluster.plan = None
            troubles.add(f"No worker is removed while there is no plan: {error}")
        cluster.plan_asked_at = asked_at
        async with cluster.plan_fetched:
            cluster.plan_fetched.notify_all()
        cluster.changed.notify()

        existing = self._existing()
        self._models = self._models or _only_model(existing)
        for model in self._models:
            if planned := self._planned_as(model):
                troubles.add(f"The plan knows {model!r} as {planned!r}: give that as --model")
                continue
            for pool in self._scope.pools(model, existing):
                if objection := self._driver.objection(pool):
                    troubles.add(f"{pool} is not scaled: {objection}")
                else:
                    self.pools.add(pool)
        if not self.pools:
            troubles.add("There is nothing to scale yet. To start a pool, give --model and --role")
        for trouble in sorted(troubles - self._troubles):
            log.warning("%s", trouble)
        self._troubles = troubles

    def _planned_as(self, alias: str) -> str | None:
        """The plan's name for a model that it does not know by this one."""
        models = self._cluster.plan.models if self._cluster.plan else {}
        ours = (w for w in self._cluster.membership.workers.values() if w.serves(alias))
        names = {
            name for worker in ours if worker.model for name in (worker.model, *worker.aliases)
        }
        return None if alias in models else min(names & models.keys(), default=None)

    def _existing(self) -> set[Pool]:
        """The plan goes before the workers' records, which may have several names for a model."""
        roster, plan = self._cluster.membership.roster, self._cluster.plan
        models = plan.models if plan else {}
        planned = {Pool(model, role) for model, roles in models.items() for role in roles}
        registered = {Pool(worker.model, worker.role_name) for worker in roster.workers.values()}
        return (planned or registered) | pools_with_instances(roster.store_copy.entries)


def _only_model(existing: set[Pool]) -> tuple[str, ...]:
    models = sorted({pool.model for pool in existing} - {""})
    if len(models) > 1:
        named = ", ".join(map(repr, models))
        raise SeveralModels(f"the cluster has several models, so give --model: {named:.500}")
    return tuple(models)
