"""The built-in store's bounds."""

import pytest

from controlplane.store import Put, StoreError
from controlplane.store.memory import MAX_BACKLOG, MAX_BYTES, MemoryStore


async def test_a_full_store_refuses_a_whole_transaction_and_has_room_again_after_a_delete():
    store, half = MemoryStore(), Put(bytes(MAX_BYTES // 2))
    await store.commit({"first": half})

    with pytest.raises(StoreError, match="full"):
        await store.commit({"small": Put(b""), "second": half})

    assert set((await store.read([""])).entries) == {"first"}
    assert await store.commit({"first": None, "second": half})


async def test_a_watcher_that_falls_far_behind_gets_an_error_and_never_a_gap():
    store = MemoryStore()
    steps = store.watch(["k"])
    await anext(steps)
    for _ in range(MAX_BACKLOG + 1):
        await store.commit({"k": Put(b"")})

    with pytest.raises(StoreError, match="behind"):
        await anext(steps)
