"""A local copy of the registry's keys, which tells what each step from the store changed.

After a broken watch the store sends a whole listing, and comparing it with the copy gives the real
differences. A change of the epoch key shows that the store was wiped. Keys without a lease have no
owner to write them again, so they are kept in `lost` for a monitor to restore.
"""

from enum import Enum, auto

from controlplane.store import Changes, Entry, keys


class Absence(Enum):
    """How a key came to be gone."""

    DELETED = auto()  # We saw it go and it had no lease, so someone meant it.
    UNEXPLAINED = auto()  # Its lease may have run out, or we were not watching.


class StoreCopy:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        # Unleased keys that a wipe took, until they are back or no longer wanted.
        self.lost: dict[str, Entry] = {}

    def with_lost(self) -> dict[str, Entry]:
        """The keys as they will be once what a wipe took has been written back."""
        return self.lost | self.entries

    def apply(self, changes: Changes) -> dict[str, Entry | Absence]:
        """The keys that differ from before."""
        # The policy and the keys have rules of their own for a wipe, in `tenancy/ledger.py`.
        entries = {k: e for k, e in changes.entries.items() if not k.startswith(keys.TENANCY)}
        if changes.complete:
            entries = dict.fromkeys(self.entries) | entries
        epoch = self.entries.get(keys.EPOCH)
        wiped = epoch is not None and entries.get(keys.EPOCH, epoch) != epoch
        watched = not (changes.complete or wiped)

        differences: dict[str, Entry | Absence] = {}
        for key, entry in entries.items():
            old = self.entries.get(key)
            if entry and entry != old:
                differences[key] = self.entries[key] = entry
                self.lost.pop(key, None)
            elif old and not entry:
                del self.entries[key]
                differences[key] = (
                    Absence.DELETED if watched and not old.lease else Absence.UNEXPLAINED
                )
                if wiped and not old.lease and key != keys.EPOCH:
                    self.lost[key] = old
        return differences
