"""The names that a cluster has served, which outlast the workers that served them.

A proxy gives a name that it does not know to the cluster's only model. So it must be able to tell
such a name from that of a model whose workers are all away, even if it has only just started.
Each name therefore has a key without a lease. Every proxy and monitor writes the keys that are
missing, so none of them is needed in particular. A name is forgotten when someone deletes its key.
"""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NoReturn
from urllib.parse import quote, unquote

import msgspec

from controlplane.registry import records
from controlplane.registry.view import ServedName, Update, names_of
from controlplane.store import Entry, Put, Store, keys
from controlplane.store.recovery import keep_trying
from controlplane.tasks import ChangeSignal
from controlplane.workers import Worker

MAX_NAMES = 4096  # Some 500 KB of keys, which every proxy lists when it starts.
MAX_NAME_CHARACTERS = 512  # Enough for a model that is named by its folder.

_KEYS_PER_TRANSACTION = 64  # etcd takes 128.
_WRITE_SPACING = 0.05  # Workers that join together share one write.


class NameRecord(msgspec.Struct, frozen=True):
    """It holds only the schema's number, for the key says all."""


_RECORD = Put(records.encode(NameRecord()))


def key_for(name: ServedName) -> str:
    parts = name if name.adapter else [name.model]
    return keys.NAMES + "/".join(quote(part, safe="") for part in parts)


def name_in(key: str) -> ServedName:
    model, _, adapter = key.removeprefix(keys.NAMES).partition("/")
    return ServedName(unquote(model), unquote(adapter))


def stored_in(stored: Mapping[str, Entry]) -> list[ServedName]:
    return [name_in(key) for key in stored if key.startswith(keys.NAMES)]


class NameKeeper:
    """Writes the names that the store lacks, as after a wipe, and deletes those over the limit."""

    def __init__(self, store: Store, stored: Mapping[str, Entry]) -> None:
        """`stored` is a copy of the store's keys, which is current whenever `apply` is called."""
        self._store = store
        self._stored = stored
        self._keys: dict[ServedName, str] = {}  # Of the names that the store should have.
        self._workers: dict[str, Worker] = {}
        self._changes = ChangeSignal()

    def apply(self, update: Update) -> None:
        for worker_id in update.departures:
            self._workers.pop(worker_id, None)
        self._workers.update((worker.id, worker) for worker in update.workers)
        for name in update.forgotten:
            self._keys.pop(name, None)
        # A name that is still served cannot be forgotten.
        workers = self._workers.values() if update.forgotten else update.workers
        for name in (*update.remembered, *(n for worker in workers for n in _keepable(worker))):
            if name not in self._keys:
                self._keys[name] = key_for(name)
        for name in self._surplus():
            if self._keys[name] not in self._stored:
                del self._keys[name]
        self._changes.notify()

    async def run(self) -> NoReturn:
        await self._changes.run_on_change(
            lambda: keep_trying("remember the models' names", self._write), spacing=_WRITE_SPACING
        )

    async def _write(self) -> None:
        """One transaction. Its effect, or that of a rival's, is an update that starts the next."""
        if surplus := [self._keys[name] for name in self._surplus()]:
            await self._store.commit(dict.fromkeys(surplus[:_KEYS_PER_TRANSACTION]))
        elif missing := [key for key in self._keys.values() if key not in self._stored]:
            batch = missing[:_KEYS_PER_TRANSACTION]
            await self._store.commit(dict.fromkeys(batch, _RECORD), expect=dict.fromkeys(batch))

    def _surplus(self) -> list[ServedName]:
        """Names that nobody serves go first: adapters before models, and the oldest first."""
        if (excess := len(self._keys) - MAX_NAMES) <= 0:
            return []
        served = {name for worker in self._workers.values() for name in names_of(worker)}

        def worth(name: ServedName) -> tuple[bool, bool, float]:
            entry = self._stored.get(self._keys[name])
            written = entry.created if entry else inf
            # Served names keep the keys that they have, or they would displace each other for ever.
            return name in served, not name.adapter, -written if name in served else written

        return sorted(sorted(self._keys), key=worth)[:excess]


async def forget(store: Store, names: Sequence[ServedName]) -> None:
    for start in range(0, len(names), _KEYS_PER_TRANSACTION):
        batch = names[start : start + _KEYS_PER_TRANSACTION]
        await store.commit(dict.fromkeys(map(key_for, batch)))


def _keepable(worker: Worker) -> list[ServedName]:
    return [name for name in names_of(worker) if max(map(len, name)) <= MAX_NAME_CHARACTERS]
