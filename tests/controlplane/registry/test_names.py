"""The names that the store remembers, with two keepers as in two proxies."""

import asyncio

import pytest

from controlplane.registry import names
from controlplane.registry.membership import Membership
from controlplane.registry.names import NameKeeper, key_for, name_in
from controlplane.registry.registration import announce, register_agentless
from controlplane.registry.view import ServedName
from controlplane.store import keys
from controlplane.workers import Replica, Role, Worker
from tests.harness import eventually

ODD = ServedName("org/m é%2F", "a/b:c")


@pytest.fixture
async def store(etcd, client, background):
    for number in range(2):
        keep_names(client(etcd.url), background, number)
    return client(etcd.url)


def keep_names(store, background, number):
    membership = Membership(store, lambda update: keeper.apply(update))
    keeper = NameKeeper(store, membership.roster.store_copy.entries)
    replica = Replica(id=f"p{number}", url="http://127.0.0.1:1", admin_url="http://127.0.0.1:1")
    for job in (membership.run(), keeper.run(), announce(store, replica)):
        background(job)


async def serve(store, model, *adapters):
    """The one worker now has these names."""
    fields = {"url": "http://127.0.0.1:1", "role": Role.AGGREGATED, "adapters": adapters}
    await register_agentless(store, Worker(id="w", model=model, **fields))


async def remembers(etcd, *expected):
    def stored():
        assert sorted(map(str, names.stored_in(etcd.items(keys.NAMES)))) == sorted(expected)
        return True

    await eventually(stored)


def test_a_key_holds_any_name():
    assert name_in(key_for(ODD)) == ODD
    assert key_for(ODD).isascii()


async def test_names_outlast_their_workers_and_a_wipe_but_not_a_deletion(etcd, store):
    await serve(store, "old", "sql")
    await remembers(etcd, "old", "old:sql")
    await serve(store, "new")
    await remembers(etcd, "old", "old:sql", "new")
    assert etcd.records(keys.NAMES)["old/sql"] == {"schema": 1}
    await eventually(lambda: len(etcd.items(keys.REPLICAS)) == 2)
    etcd.delete_prefix(keys.OURS)
    await remembers(etcd, "old", "old:sql", "new")
    await names.forget(store, [ServedName("old", "sql"), ServedName("new")])
    await remembers(etcd, "old", "new")  # One that is still served comes back.


async def test_the_oldest_adapters_make_room_and_the_keepers_come_to_rest(etcd, store, monkeypatch):
    monkeypatch.setattr(names, "MAX_NAMES", 4)
    await serve(store, "old", "z")
    await remembers(etcd, "old", "old:z")
    await serve(store, "m", "a")
    await remembers(etcd, "old", "old:z", "m", "m:a")
    await serve(store, "m", "b", "x" * 1000)
    await remembers(etcd, "old", "m", "m:a", "m:b")
    await serve(store, "m", *"bcdefgh")
    await remembers(etcd, "m", "m:b", "m:g", "m:h")
    revision = etcd.revision()
    await asyncio.sleep(0.3)  # Only time can show that nothing more is written.
    assert etcd.revision() == revision
