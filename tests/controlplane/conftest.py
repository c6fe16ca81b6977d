import asyncio
import contextlib

import pytest

from controlplane.health.rules import Timing
from controlplane.monitor import Monitor, MonitorSettings
from controlplane.registry.membership import Membership
from controlplane.store import EtcdSettings, connect
from tests.controlplane.props import Engine, Follower, Link

QUICK = Timing(interval=0.05, timeout=0.4)


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def background(stack):
    """Run a coroutine until the test ends. If it raises, the test fails."""

    async def stop(task):
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    def start(coroutine):
        task = asyncio.create_task(coroutine)
        stack.push_async_callback(stop, task)
        return task

    return start


@pytest.fixture
def client(stack):
    def open_client(urls, **credentials):
        store = connect(EtcdSettings.parse(urls, **credentials))
        stack.push_async_callback(store.close)
        return store

    return open_client


@pytest.fixture
async def store(etcd, client):
    return client(etcd.url)


@pytest.fixture
def listen(stack):
    async def start(listener):
        stack.callback(listener.kill)
        return await listener.start()

    return start


@pytest.fixture
async def engine(listen):
    return await listen(Engine())


@pytest.fixture
async def link(etcd, listen):
    return await listen(Link(etcd.url))


@pytest.fixture
def follow(background):
    async def start(store, **options):
        follower = Follower()
        follower.membership = Membership(store, follower, **options)
        background(follower.membership.run())
        await follower.membership.synced.wait()
        return follower

    return start


@pytest.fixture
def start_monitor(background):
    def start(store, **settings):
        monitor = Monitor(
            store, "http://monitor:1", MonitorSettings(**{"timing": QUICK} | settings)
        )
        monitor.task = background(monitor.run())
        return monitor

    return start
