"""Finding out that a store refuses writes, before anyone needs one.

A full etcd goes on serving reads, watches and renewals, so a settled cluster shows no sign of it.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import NoReturn

from prometheus_client.core import GaugeMetricFamily, Metric

from controlplane.store.interface import Store, StoreDenied, StoreError, StoreFull

log = logging.getLogger(__name__)

CHECK_PERIOD = 5.0  # etcd syncs each check to disk, and every proxy and monitor makes them.


class WriteCheck:
    """Keeps asking whether keys could be written under `prefixes`."""

    def __init__(
        self, store: Store, prefixes: Sequence[str], on_change: Callable[[], None] = lambda: None
    ) -> None:
        self.error: StoreError | None = None
        self._store = store
        self._prefixes = prefixes
        self._on_change = on_change

    async def run(self) -> NoReturn:
        while True:
            before, self.error = self.error, await write_error(self._store, self._prefixes)
            if type(before) is not type(self.error):
                if self.error:
                    log.warning("Writes to the store fail: %s", self.error)
                else:
                    log.info("The store takes writes again")
                self._on_change()
            await asyncio.sleep(CHECK_PERIOD)


async def write_error(store: Store, prefixes: Sequence[str]) -> StoreError | None:
    try:
        await store.check_writes(prefixes)
    except StoreError as error:
        return error.with_traceback(None)
    return None


def writes_failing_metric(prefix: str, error: StoreError | None) -> Metric:
    gauge = GaugeMetricFamily(
        f"{prefix}store_writes_failing", "1 while writes to the store fail.", labels=["reason"]
    )
    for kind in (StoreFull, StoreDenied, StoreError):
        gauge.add_metric([kind.reason], error is not None and error.reason == kind.reason)
    return gauge
