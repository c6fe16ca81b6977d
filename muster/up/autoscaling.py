"""`muster up --autoscale`: an autoscaler whose workers are processes on this machine."""

import json
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NoReturn

from controlplane.store import BuiltinSettings, EtcdSettings
from muster import logs
from muster.autoscale.drivers.driver import Driver, DriverError
from muster.autoscale.ledger import Instance
from muster.autoscale.pools import DEFAULT_MAX, Pool, Scope
from muster.autoscale.scaler import Settings
from muster.autoscale.service import run_autoscaler
from muster.flags.default_store import StoreFlag
from muster.up.children import Children
from muster.up.plan import ProcessSpec

# A worker then meets the targets for about a dozen streams, so that a shell loop can fill several.
STEP_COSTS = ("--step-seconds=0.02", "--token-seconds=0.002")
TARGETS = ("--ttft-target=2", "--itl-target=0.05")


class LocalDriver(Driver):
    """An instance is an engine and its agent, which are named after it."""

    def __init__(
        self,
        children: Children,
        processes: Callable[[str, str], list[ProcessSpec]],
        first: Mapping[str, int],
    ) -> None:
        """`processes` takes a name and a role. `first` has each role's count at the start."""
        self._children, self._processes, self._numbers = children, processes, Counter(first)

    async def reserve(self, pool: Pool, count: int, known: Collection[str]) -> list[str]:
        self._numbers[pool.role] += count
        last = self._numbers[pool.role]
        return [f"{pool.role}-{number}" for number in range(last - count + 1, last + 1)]

    async def start(self, pool: Pool, name: str) -> str:
        try:
            for spec in self._processes(name, pool.role):
                await self._children.start(spec.name, spec.command)
        except OSError as error:
            raise DriverError(str(error)) from None
        return ""

    async def stop(self, pool: Pool, instance: Instance) -> None:
        await self._children.retire({instance.name, f"{instance.name}-agent"})


async def autoscale(
    driver: LocalDriver, store: StoreFlag, model: str, first: Mapping[str, int]
) -> NoReturn:
    """Keeps at least the workers that there were at first."""
    logs.configure("info", "text")
    least = {Pool("", str(role)): count for role, count in first.items()}
    most = {pool: max(count, DEFAULT_MAX) for pool, count in least.items()}
    scope = Scope((model,), tuple(pool.role for pool in least), least, most)
    is_etcd = store.name == "--etcd"
    found = EtcdSettings.parse(store.url) if is_etcd else BuiltinSettings.parse(store.url, None)
    await run_autoscaler(Settings(scope), driver, found)


def how_to_load(url: str, model: str) -> str:
    body = {"model": model, "prompt": "Count", "max_tokens": 200, "stream": True}
    return f"""
Workers are added and removed by demand, and each step is logged here. For two minutes of load:

  (for i in $(seq 480); do curl -s -o /dev/null {url}/v1/completions \\
    -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))} & sleep 0.25; done)
"""
