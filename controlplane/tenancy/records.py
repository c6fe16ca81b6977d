"""The policy and the keys, as the store has them.

Any process may write back what it knew before a wipe, however stale that is. So the records are
made such that this can do no harm. A key's record never changes. Revoking it adds a second record,
which nobody deletes. The policy has a serial number, and the higher one wins. The manifest says how
much of each there should be, and its numbers only rise.
"""

import hashlib
import logging
from typing import Self, TypeVar

import msgspec
from msgspec import Struct, structs

from controlplane.store import Entry
from controlplane.tenancy.policy import Policy

T = TypeVar("T")

log = logging.getLogger(__name__)

SCHEMA = 1  # It rises only for a change that an older reader would misread.

# An `apply` sends the old policy and the new in one request, of which etcd takes 1.5 MiB.
MAX_POLICY_BYTES = 700_000
MAX_KEYS = 100_000  # Revoked ones included. Each takes about 1 KB in every proxy and monitor.
ID_CHARACTERS = 12  # Of a key's digest, by which people name the key.


class Unreadable(ValueError):
    """A record that is malformed, or of a later version."""


class PolicyRecord(Struct, frozen=True, kw_only=True):
    serial: int  # Milliseconds since 1970, or more if the policy before it had as many.
    salt_secret: str  # Tenants' cache salts are made from it, so that nobody can guess one.
    policy: Policy


class KeyRecord(Struct, frozen=True, kw_only=True, gc=False):
    tenant: str
    created: float  # Seconds since 1970, like the expiry.
    expires: float | None = None


class Revocation(Struct, frozen=True):
    time: float


class Manifest(Struct, frozen=True):
    """By this a proxy that starts during a restore knows that it has not seen everything yet."""

    policy: int = 0  # Its serial.
    keys: int = 0
    revocations: int = 0

    def merged(self, other: Self) -> Self:
        return type(self)(*map(max, structs.astuple(self), structs.astuple(other)))


class _Version(Struct):
    schema: int


def digest_of(key: bytes) -> str:
    """Keys are 256 random bits, so a fast hash is as safe as a slow one."""
    return hashlib.sha256(key).hexdigest()


def encode(record: Struct) -> bytes:
    return msgspec.json.encode({"schema": SCHEMA} | msgspec.to_builtins(record))


def decode(value: bytes, kind: type[T]) -> T:
    try:
        if (schema := msgspec.json.decode(value, type=_Version).schema) == SCHEMA:
            return msgspec.json.decode(value, type=kind)
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"it is malformed: {error}") from None
    raise Unreadable(f"its schema is {schema}, and this version reads {SCHEMA}")


def manifest_in(entry: Entry | None) -> Manifest:
    try:
        return decode(entry.value, Manifest) if entry else Manifest()
    except Unreadable as error:
        log.warning("Skipping the manifest of the policy and the keys: %s", error)
        return Manifest()
