"""All that one process has ever learned of the policy and the keys.

The store is only how this knowledge travels. Nothing is forgotten because the store has lost it, so
a wipe, a deletion or an old backup changes nothing here. The ledger notes instead what the store
lacks, and its keeper writes that back: first the manifest, which closes the cluster to strangers,
then the revocations, the policy, and last the keys.
"""

import logging
import time
from collections.abc import Callable
from itertools import islice
from typing import NoReturn

from controlplane.store import Changes, Entry, Put, Store, keys
from controlplane.store.recovery import keep_trying
from controlplane.tasks import ChangeSignal
from controlplane.tenancy import records
from controlplane.tenancy.records import KeyRecord, Manifest, PolicyRecord, Unreadable

log = logging.getLogger(__name__)

_KEYS_PER_TRANSACTION = 100  # etcd takes 128.
_WRITE_SPACING = 0.01  # Time for the watch to bring what a rival has written.


class Ledger:
    def __init__(self) -> None:
        self.synced = False  # Whether the store has been listed.
        self.policy: PolicyRecord | None = None
        self.policy_error: str | None = None  # Why the store's policy cannot be read.
        self.keys: dict[str, KeyRecord | None] = {}  # By digest. None if it is unreadable.
        self.revoked: set[str] = set()
        self._promised = Manifest()
        self._values: dict[str, bytes] = {}  # By key in the store, but for the manifest.
        self._stored: dict[str, Entry] = {}
        self._lacking: dict[str, dict[str, None]] = {keys.REVOKED: {}, keys.API_KEYS: {}}

    @property
    def held(self) -> Manifest:
        return Manifest(self.policy.serial if self.policy else 0, len(self.keys), len(self.revoked))

    @property
    def manifest(self) -> Manifest:
        """What there should be. It is more than is held while others restore the store."""
        return self._promised.merged(self.held)

    def state_of(self, digest: str) -> str:
        if digest in self.revoked:
            return "revoked"
        key = self.keys[digest]
        return "expired" if key and key.expires and key.expires <= time.time() else "active"

    def apply(self, changes: Changes) -> bool:
        """Take a step from the store. False if it says nothing about the policy or the keys."""
        entries = {k: entry for k, entry in changes.entries.items() if k.startswith(keys.TENANCY)}
        if changes.complete:
            self.synced, entries = True, dict.fromkeys(self._stored) | entries
        for key, entry in entries.items():
            if entry is None:
                self._note_absence(key)
            elif entry != self._stored.get(key):
                self._stored[key] = entry
                self._learn(key, entry)
        return changes.complete or bool(entries)

    def repair(self) -> dict[str, tuple[bytes | None, bytes]]:
        """The next writes that the store needs: for each key, the value there and the right one."""
        if (manifest := self.manifest) != self._stored_manifest():
            return self._replacing(keys.MANIFEST, records.encode(manifest))
        if self._lacking[keys.REVOKED]:
            return self._batch(keys.REVOKED)
        if self.policy and not self.policy_error:
            value, stored = self._values[keys.POLICY], self._stored.get(keys.POLICY)
            if stored is None or stored.value != value:
                return self._replacing(keys.POLICY, value)
        return self._batch(keys.API_KEYS)

    def _stored_manifest(self) -> Manifest:
        """One that cannot be read counts as right, since it may be a later version's."""
        try:
            entry = self._stored.get(keys.MANIFEST)
            return records.decode(entry.value, Manifest) if entry else Manifest()
        except Unreadable:
            return self.manifest

    def _replacing(self, key: str, value: bytes) -> dict[str, tuple[bytes | None, bytes]]:
        stored = self._stored.get(key)
        return {key: (stored.value if stored else None, value)}

    def _batch(self, prefix: str) -> dict[str, tuple[bytes | None, bytes]]:
        batch = islice(self._lacking[prefix], _KEYS_PER_TRANSACTION)
        return {key: (None, self._values[key]) for key in batch}

    def _note_absence(self, key: str) -> None:
        self._stored.pop(key, None)
        if key == keys.POLICY:
            self.policy_error = None
        elif key in self._values:
            self._lacking[key[: key.rindex("/") + 1]][key] = None

    def _learn(self, key: str, entry: Entry) -> None:
        prefix, digest = key[: (cut := key.rindex("/") + 1)], key[cut:]
        if key == keys.MANIFEST:
            self._promised = self._promised.merged(records.manifest_in(entry))
        elif key == keys.POLICY:
            self._learn_policy(entry.value)
        elif prefix in self._lacking:
            self._lacking[prefix].pop(key, None)
            self._values[key] = entry.value
            if prefix == keys.REVOKED:
                self.revoked.add(digest)  # Whatever its value says.
            else:
                self.keys[digest] = _key_in(key, entry.value)

    def _learn_policy(self, value: bytes) -> None:
        try:
            record, self.policy_error = records.decode(value, PolicyRecord), None
        except Unreadable as error:
            self.policy_error = str(error)
            log.error("The stored policy cannot be read: %s", error)
            return
        # The bytes settle a tie, or two keepers would overwrite each other for ever.
        ours = (self.policy.serial, self._values[keys.POLICY]) if self.policy else None
        if ours is None or (record.serial, value) > ours:
            self.policy, self._values[keys.POLICY] = record, value


def _key_in(key: str, value: bytes) -> KeyRecord | None:
    try:
        return records.decode(value, KeyRecord)
    except Unreadable as error:
        log.warning("Nobody can use the key %r: %s", key, error)
        return None


class LedgerKeeper:
    """Keeps a ledger from a watch's steps, and the store from the ledger."""

    def __init__(self, store: Store, on_change: Callable[[Ledger], None] = lambda _: None) -> None:
        self.ledger = Ledger()
        self._store = store
        self._on_change = on_change
        self._changes = ChangeSignal()

    def apply(self, changes: Changes) -> None:
        if self.ledger.apply(changes):
            self._on_change(self.ledger)
            self._changes.notify()

    async def run(self) -> NoReturn:
        await self._changes.run_on_change(
            lambda: keep_trying("restore the policy and the keys", self.repair),
            spacing=_WRITE_SPACING,
        )

    async def repair(self) -> None:
        """One transaction. Its effect, or that of a rival's, is a change that starts the next."""
        if writes := self.ledger.repair():
            await self._store.commit(
                {key: Put(value) for key, (_, value) in writes.items()},
                expect={key: stored for key, (stored, _) in writes.items()},
            )


async def read_ledger(store: Store) -> Ledger:
    ledger = Ledger()
    ledger.apply(await store.read([keys.TENANCY]))
    return ledger
