"""The policy and the keys in a store: changes that race, keepers that are stale, and the format."""

import asyncio
import json
import random
from pathlib import Path

import pytest

from controlplane.store import EtcdSettings, Put, connect, keys
from controlplane.store.memory import MemoryStore
from controlplane.tenancy import changes, records
from controlplane.tenancy.ledger import LedgerKeeper, read_ledger
from controlplane.tenancy.policy import ModelPolicy, Policy, TenantPolicy

SAMPLE_KEY = b"muster-" + b"0123456789abcdef" * 4


def policy_of(*names, **settings):
    return Policy(tenants={str(name): TenantPolicy(**settings) for name in names})


async def look(keeper, store):
    keeper.apply(await store.read([keys.OURS]))


async def test_changes_at_the_same_time_happen_one_after_another(etcd):
    policies = [policy_of(*range(n, n + 1000), weight=n + 2.0, max_concurrent=9) for n in range(4)]
    async with connect(EtcdSettings.parse(etcd.url)) as store:
        making = asyncio.gather(*(changes.create_key(store, "a") for _ in range(5)))
        replaced = await asyncio.gather(*(changes.apply_policy(store, p) for p in policies))
        made, ledger = await making, await read_ledger(store)
    history = [*replaced, ledger.policy.policy]
    assert all(history.count(each) == 1 for each in [Policy(), *policies])
    assert ledger.keys.keys() == {records.digest_of(key.encode()) for key in made}
    assert (ledger.manifest, ledger.repair()) == (ledger.held, {})


async def test_a_policy_that_is_too_large_is_refused():
    with pytest.raises(changes.Refused, match="may take 700,000"):
        await changes.apply_policy(MemoryStore(), policy_of(*range(30_000), max_concurrent=10**9))


@pytest.mark.parametrize("seed", range(20))
async def test_stale_keepers_wipes_and_backups_end_in_the_newest_of_everything(seed):
    chance, store = random.Random(seed), MemoryStore()
    keepers = [LedgerKeeper(store) for _ in range(3)]
    made, revoked, backups, latest = [], set(), [{}], None

    for step in range(60):
        stored = (await store.read([keys.TENANCY])).entries
        match chance.choice(["create", "revoke", "apply", "restore", "look", "repair", "repair"]):
            case "create":
                made.append(records.digest_of((await changes.create_key(store, "a")).encode()))
            case "revoke" if made:
                revoked.add(digest := chance.choice(made))
                await changes.revoke_key(store, digest)
            case "apply":
                await asyncio.sleep(0.002)  # After a wipe, only the clock orders policies.
                await changes.apply_policy(store, latest := policy_of(step))
            case "restore":
                await store.commit(dict.fromkeys(stored) | chance.choice(backups))
                backups.append({key: Put(entry.value) for key, entry in stored.items()})
            case "look":
                await look(chance.choice(keepers), store)
            case "repair":
                await chance.choice(keepers).repair()
        await look(keepers[0], store)  # One of them misses nothing.
        assert keepers[0].ledger.revoked == revoked
    for keeper in keepers * 8:
        await look(keeper, store)
        await keeper.repair()
    for ledger in [await read_ledger(store), *(keeper.ledger for keeper in keepers)]:
        assert (set(ledger.keys), ledger.revoked, ledger.repair()) == (set(made), revoked, {})
        assert (ledger.policy and ledger.policy.policy) == latest


async def test_records_that_were_captured_in_schema_1_are_still_read():
    store = MemoryStore()
    captured = json.loads(Path(__file__).with_name("schema-1.json").read_text())
    await store.commit({key: Put(value.encode()) for key, value in captured.items()})
    ledger = await read_ledger(store)
    research = TenantPolicy(
        tokens_per_minute=200_000,
        max_concurrent=64,
        models=("Qwen/Qwen3-8B",),
        default_tier="flex",
        own_cache=True,
    )
    assert ledger.policy.policy == Policy(
        tenants={"search": TenantPolicy(weight=3, allow_priority=True), "research": research},
        models={"Qwen/Qwen3-8B": ModelPolicy(aliases=("default",), ttft_target=2, itl_target=0.05)},
    )
    digest = records.digest_of(SAMPLE_KEY)
    assert (ledger.keys[digest].tenant, ledger.keys[digest].expires) == ("search", 4102444800)
    assert ledger.revoked == ledger.keys.keys() - {digest} != set()
    assert (ledger.manifest, ledger.repair()) == (ledger.held, {})
