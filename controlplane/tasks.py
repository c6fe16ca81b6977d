"""Helpers for asyncio tasks, so that each has an owner that cancels it and sees its errors."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Set
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, NoReturn, TypeVar

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
Coro = Coroutine[Any, Any, object]


@asynccontextmanager
async def alongside(*jobs: Coro) -> AsyncIterator[None]:
    """Run `jobs` for as long as the block does. If one raises, so does the block."""
    async with _task_group() as group:
        tasks = [group.create_task(job) for job in jobs]
        yield
        for task in tasks:
            task.cancel()


async def race(*jobs: Coroutine[Any, Any, T]) -> T:
    """The result of the job that ends first, once the others have been cancelled."""
    async with _task_group() as group:
        tasks = [group.create_task(job) for job in jobs]
        done, others = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in others:
            task.cancel()
    return min(done, key=tasks.index).result()


@asynccontextmanager
async def _task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Raises a lone exception as itself, so that a plain `except` catches it."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        first, *others = failures.exceptions
        if others:
            raise
        raise first from first.__cause__


class TaskPerKey(Generic[K]):
    """One task for each key in a set that changes."""

    def __init__(self, group: asyncio.TaskGroup, job: Callable[[K], Coro]) -> None:
        self._group = group
        self._job = job
        self._tasks: dict[K, asyncio.Task[object]] = {}

    def match(self, keys: Set[K]) -> None:
        """Start a task for each new key, and cancel those whose key is no longer in `keys`."""
        for key in self._tasks.keys() - keys:
            self._tasks.pop(key).cancel()
        for key in keys - self._tasks.keys():
            self._tasks[key] = self._group.create_task(self._job(key))


class ChangeSignal:
    """Tells any number of loops that something has changed."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def notify(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    def wait(self) -> Coro:
        """Wait for the first `notify` after this call, even one that comes before the await."""
        return self._next.wait()

    async def run_on_change(
        self, job: Callable[[], Coro], *, spacing: float, period: float | None = None
    ) -> NoReturn:
        """Run `job` now, `spacing` seconds after each burst of changes, and every `period`."""
        while True:
            changed = self._next
            await job()
            # Not `wait_for`, which in Python 3.11 drops a cancellation that comes with a change.
            with suppress(TimeoutError):
                async with asyncio.timeout(period):
                    await changed.wait()
            await asyncio.sleep(spacing)
