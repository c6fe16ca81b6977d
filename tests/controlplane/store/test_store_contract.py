"""What every store must do: etcd, the built-in one in process, and the built-in one over HTTP."""

import asyncio
from contextlib import aclosing

import pytest

from controlplane.net import serving
from controlplane.store import BuiltinSettings, LeaseLost, Put, connect
from controlplane.store.etcd import PAGE_SIZE
from controlplane.store.memory import MemoryStore
from controlplane.store.remote import store_app


@pytest.fixture(params=["etcd", "memory", "http"])
async def store(request, stack, client, background):
    if request.param == "etcd":
        return client(request.getfixturevalue("etcd").url)
    memory = await stack.enter_async_context(MemoryStore())
    if request.param == "memory":
        return memory
    sock = serving.bind("::1", 0)
    background(serving.serve(store_app(memory), sock, secret="hush"))
    url = serving.http_url("::1", sock.getsockname()[1])
    return await stack.enter_async_context(connect(BuiltinSettings(url, "hush")))


def values(changes):
    return {key: entry and entry.value for key, entry in changes.entries.items()}


async def test_a_listing_has_the_keys_under_its_prefixes_and_no_others(store):
    stored = {"a/1": b"\xff\n\x00", "a/é\u2028": b"", "a0": b"x", "b/1": b"x", "c/1": b"y"}
    revision = await store.commit({key: Put(value) for key, value in stored.items()})

    listing = await store.read(["a/", "c/"])

    assert values(listing) == {"a/1": b"\xff\n\x00", "a/é\u2028": b"", "c/1": b"y"}
    assert (listing.revision, listing.complete) == (revision, True)
    assert await store.get("a/") is None


async def test_a_listing_of_many_pages_and_megabytes_is_whole(store):
    keys = [f"k/{number}" for number in range(2 * PAGE_SIZE + 100)]
    for start in range(0, len(keys), 100):
        await store.commit({key: Put(b"v" * 5000) for key in keys[start : start + 100]})

    async with aclosing(store.watch(["k/"])) as steps:
        assert set((await anext(steps)).entries) == set(keys)


async def test_a_key_keeps_the_revision_at_which_it_was_created(store):
    first = await store.commit({"k": Put(b"1")})
    await store.commit({"k": Put(b"2")})
    assert (await store.get("k")).created == first

    await store.commit({"k": None})
    again = await store.commit({"k": Put(b"3")})
    assert (await store.get("k")).created == again > first


@pytest.mark.parametrize("expect", [{"k": b"other"}, {"k": None}, {"k": b"1", "absent": b""}])
async def test_a_transaction_whose_expectation_fails_writes_nothing(store, expect):
    await store.commit({"k": Put(b"1")})

    assert await store.commit({"k": None, "new": Put(b"2")}, expect) is None
    assert values(await store.read(["k", "new"])) == {"k": b"1"}


async def test_one_of_many_racing_creators_wins(store):
    attempts = [store.commit({"k": Put(b"%d" % n)}, {"k": None}) for n in range(10)]

    winners = [n for n, won in enumerate(await asyncio.gather(*attempts)) if won]

    assert winners == [int((await store.get("k")).value)]


async def test_a_watch_is_a_listing_and_then_each_transaction_as_one_step(store):
    await store.commit({"a/1": Put(b"1")})
    async with aclosing(store.watch(["a/", "b/"])) as steps:
        assert values(await anext(steps)) == {"a/1": b"1"}
        await store.commit({"elsewhere": Put(b"x")})
        revision = await store.commit({"a/1": None, "a/2": Put(b"2")}, {"a/1": b"1", "a/2": None})

        step = await anext(steps)

        assert values(step) == {"a/1": None, "a/2": b"2"}
        assert (step.revision, step.complete) == (revision, False)


async def test_a_lease_that_is_not_renewed_takes_its_keys_and_a_renewed_one_does_not(
    store, background
):
    async def keep_alive(lease):
        while await store.renew(lease):  # noqa: ASYNC110
            await asyncio.sleep(0.1)

    kept, dropped = await store.grant(2), await store.grant(2)
    background(keep_alive(kept))
    await store.commit({"k/kept": Put(b"", kept), "k/dropped": Put(b"", dropped)})
    async with aclosing(store.watch(["k/"])) as steps:
        assert (await anext(steps)).entries["k/kept"].lease == kept
        assert values(await anext(steps)) == {"k/dropped": None}
    assert not await store.renew(dropped)
    assert await store.get("k/kept")


async def test_a_revoked_lease_takes_only_the_keys_that_are_still_on_it(store):
    lease = await store.grant(60)
    await store.commit({"k/on": Put(b"1", lease), "k/moved": Put(b"1", lease)})
    await store.commit({"k/moved": Put(b"2")})

    await store.revoke(lease)
    await store.revoke(lease)

    with pytest.raises(LeaseLost):
        await store.commit({"k/free": Put(b""), "k/late": Put(b"", lease)})
    assert values(await store.read(["k/"])) == {"k/moved": b"2"}
