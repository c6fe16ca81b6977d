"""What an operator does to the policy and the keys. Each change is one transaction."""

import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from controlplane.store import Put, Store, keys
from controlplane.tenancy import records
from controlplane.tenancy.policy import Policy
from controlplane.tenancy.records import (
    KeyRecord,
    Manifest,
    PolicyRecord,
    Revocation,
    Unreadable,
)

KEY_PREFIX = "muster-"  # So that people, and scanners for leaked secrets, can tell what it is.


class Refused(Exception):
    """The message says why, for an operator."""


async def apply_policy(store: Store, policy: Policy, *, dry_run: bool = False) -> Policy | None:
    """Store `policy`, and return the one that it has replaced. None if that was unreadable."""
    while True:
        # The manifest outlasts a policy that is lost or unreadable, and has its serial.
        found = (await store.read([keys.POLICY, keys.MANIFEST])).entries
        stored, serial = (
            found.get(keys.POLICY),
            records.manifest_in(found.get(keys.MANIFEST)).policy,
        )
        old = None
        with suppress(Unreadable):
            old = records.decode(stored.value, PolicyRecord) if stored else None
        new = PolicyRecord(
            serial=max(time.time_ns() // 10**6, serial + 1, old.serial + 1 if old else 0),
            salt_secret=old.salt_secret if old else secrets.token_hex(32),
            policy=policy,
        )
        if len(value := records.encode(new)) > records.MAX_POLICY_BYTES:
            limit = records.MAX_POLICY_BYTES
            raise Refused(f"the policy takes {len(value):,} bytes, and may take {limit:,}")
        replaced = old.policy if old else None if stored else Policy()
        if dry_run or (old and old.policy == policy and old.serial >= serial):
            return replaced
        expect = {keys.POLICY: stored.value if stored else None}
        raised = Manifest(policy=new.serial)
        if await _commit(store, {keys.POLICY: value}, expect, raised.merged):
            return replaced


async def create_key(store: Store, tenant: str, expires: float | None = None) -> str:
    """Returns the key, which cannot be found out again."""

    def counted(manifest: Manifest) -> Manifest:
        if manifest.keys >= records.MAX_KEYS:
            raise Refused(f"the cluster has made {records.MAX_KEYS:,} keys, which is its limit")
        return replace(manifest, keys=manifest.keys + 1)

    key = KEY_PREFIX + secrets.token_hex(32)
    value = records.encode(KeyRecord(tenant=tenant, created=time.time(), expires=expires))
    name = keys.API_KEYS + records.digest_of(key.encode())
    await _create(store, name, value, counted)
    return key


async def revoke_key(store: Store, digest: str) -> None:
    value = records.encode(Revocation(time.time()))
    await _create(
        store, keys.REVOKED + digest, value, lambda m: replace(m, revocations=m.revocations + 1)
    )


async def _create(
    store: Store, key: str, value: bytes, count: Callable[[Manifest], Manifest]
) -> None:
    while not await _commit(store, {key: value}, {key: None}, count):
        if await store.get(key):
            return


async def _commit(
    store: Store,
    writes: Mapping[str, bytes],
    expect: Mapping[str, bytes | None],
    update: Callable[[Manifest], Manifest],
) -> bool:
    """Write with the manifest. False if someone else has come between."""
    stored = await store.get(keys.MANIFEST)
    writes = {**writes, keys.MANIFEST: records.encode(update(records.manifest_in(stored)))}
    expect = {**expect, keys.MANIFEST: stored.value if stored else None}
    return await store.commit({key: Put(v) for key, v in writes.items()}, expect) is not None
