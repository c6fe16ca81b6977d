import asyncio

import httpx
import pytest

from controlplane.feeds import Feed, follow, publisher, wire
from controlplane.tasks import alongside
from tests.controlplane.feeds.readers import serving
from tests.harness import eventually, free_port


class Diary(list):
    def reset(self, snapshot):
        self.append(("reset", snapshot))

    def apply(self, delta):
        self.append(("apply", delta))

    def lost(self):
        self.append("lost")


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
async def test_a_reader_gets_the_snapshot_and_then_every_delta(host):
    feed, diary = Feed(lambda: -1), Diary()
    async with serving(feed, host=host, secret="sésame") as url:
        async with alongside(follow(url, int, diary, secret="sésame")):
            await eventually(lambda: feed.has_readers)
            for number in range(1000):
                feed.publish(number)
            await eventually(lambda: len(diary) == 1001)
        await eventually(lambda: not feed.has_readers)
    assert diary == [("reset", -1), *(("apply", number) for number in range(1000))]


async def test_a_reader_starts_again_when_the_listener_does():
    port, diary = free_port(), Diary()
    async with alongside(follow(f"http://127.0.0.1:{port}/feed", str, diary, secret=None)):
        async with serving(Feed(lambda: "first"), port=port):
            await eventually(lambda: diary)
        async with serving(Feed(lambda: "second"), port=port):
            await eventually(lambda: len(diary) == 3)
            assert diary == [("reset", "first"), "lost", ("reset", "second")]


async def test_a_reader_that_falls_behind_starts_again_from_a_snapshot(monkeypatch):
    monkeypatch.setattr(publisher, "MAX_BACKLOG_BYTES", 1000)
    state, diary = [0], Diary()
    feed = Feed(lambda: state[0])
    async with serving(feed) as url, alongside(follow(url, int, diary, secret=None)):
        await eventually(lambda: diary)
        for state[0] in range(1, 500):
            feed.publish(state[0])
        await eventually(lambda: len(diary) == 3)
        assert diary == [("reset", 0), "lost", ("reset", 499)]


async def test_an_idle_feed_sends_heartbeats(monkeypatch):
    monkeypatch.setattr(wire, "HEARTBEAT_PERIOD", 0.01)
    received = b""
    async with (
        serving(Feed(lambda: 0)) as url,
        httpx.AsyncClient(trust_env=False) as client,
        client.stream("GET", url) as response,
    ):
        async for chunk in response.aiter_bytes():
            received += chunk
            if received.count(b"heartbeat") >= 3:
                break
    assert list(wire.FeedDecoder(int).decode(received)) == [0]


async def test_a_silent_feed_is_given_up(monkeypatch):
    monkeypatch.setattr(wire, "HEARTBEAT_PERIOD", 600)
    monkeypatch.setattr(wire, "SILENCE_LIMIT", 0.2)
    diary = Diary()
    async with serving(Feed(lambda: 0)) as url, alongside(follow(url, int, diary, secret=None)):
        await eventually(lambda: diary[:3] == [("reset", 0), "lost", ("reset", 0)])


async def test_a_wrong_secret_is_named_in_the_log(caplog):
    diary = Diary()
    async with (
        serving(Feed(lambda: 0), secret="right") as url,
        alongside(follow(url, int, diary, secret="wrong")),
    ):
        await eventually(lambda: "check --cluster-secret" in caplog.text)
    assert not diary


async def test_a_reader_that_raises_is_given_a_new_snapshot(caplog):
    class Fragile(Diary):
        def apply(self, delta):
            raise KeyError(delta)

    feed, diary = Feed(lambda: 0), Fragile()
    async with serving(feed) as url, alongside(follow(url, int, diary, secret=None)):
        await eventually(lambda: diary)
        feed.publish(1)
        await eventually(lambda: diary == [("reset", 0), "lost", ("reset", 0)])
    assert "KeyError" in caplog.text


@pytest.mark.parametrize("url", ["nonsense", "http://[::1", "http://127.0.0.1:99999/feed"])
async def test_a_malformed_url_does_not_end_its_follower(url):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(follow(url, int, Diary(), secret=None), 0.05)
