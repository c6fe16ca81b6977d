"""A copy of the registry's keys, which tells what each step from the store really changed."""

from enum import Enum, auto

from controlplane.store import Changes, Entry, keys


class Absence(Enum):
    """How a key came to be gone."""

    DELETED = auto()  # We saw it go and it had no lease, so someone meant it.
    UNEXPLAINED = auto()  # Its lease may have run out, or we were not watching.


class StoreCopy:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        # What a wipe took that has no owner to write it again, until it is back or given up on.
        self.lost: dict[str, Entry] = {}

    def apply(self, changes: Changes) -> dict[str, Entry | Absence]:
        """The keys that differ from before."""
        entries = changes.entries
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
