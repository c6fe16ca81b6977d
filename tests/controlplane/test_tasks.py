import asyncio

import pytest

from controlplane.tasks import ChangeSignal, alongside, race


async def fail():
    raise LookupError


async def test_a_race_gives_the_first_result_once_the_losers_have_cleaned_up():
    cleaned = []

    async def loser():
        try:
            await asyncio.Future()
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    assert await race(loser(), asyncio.sleep(0, "first")) == "first"
    assert cleaned


async def test_a_job_that_fails_ends_the_block_with_its_own_exception():
    with pytest.raises(LookupError):
        async with alongside(fail()):
            await asyncio.Future()


@pytest.mark.parametrize("turns", range(4))
async def test_a_loop_that_is_cancelled_just_as_it_is_woken_ends(turns):
    signal = ChangeSignal()
    loop = asyncio.create_task(signal.run_on_change(lambda: asyncio.sleep(0), spacing=0, period=60))
    for _ in range(5):
        await asyncio.sleep(0)
    signal.notify()
    for _ in range(turns):
        await asyncio.sleep(0)

    loop.cancel()

    await asyncio.wait([loop], timeout=5)
    assert loop.cancelled()
