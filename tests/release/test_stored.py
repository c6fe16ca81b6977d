"""This tree opens, whole, what each release stored and sent."""

import asyncio
import json
import subprocess
from contextlib import closing

import msgspec
import pytest

from controlplane.feeds import follow
from controlplane.feeds.cache import CacheChanges
from controlplane.feeds.load import LoadReport
from tests.harness import Cluster, eventually, muster, wait_until
from tests.harness.scrapes import Scrape
from tests.release.pinned import releases
from tests.release.stored.replay import Replay
from tests.release.stored.sample import Sample, bodies


@pytest.fixture(scope="module", params=releases(), ids=lambda folder: folder.name)
def replay(request):
    """The release's living workers, their agents and its proxy answer as they did."""
    with closing(Replay(Sample.load(request.param))) as replay:
        for key, value in replay.sample.records.items():
            if key.startswith(("trtllm/", "muster/proxies/")):
                record = json.loads(value)
                for url in filter(None, map(record.get, ("url", "agent_url", "admin_url"))):
                    replay.serve(url)
        yield replay


@pytest.fixture
def restored(replay, tmp_path):
    """An etcd with the release's records, and no process yet."""
    with Cluster(tmp_path) as cluster:
        for key, value in replay.sample.records.items():
            cluster.etcd.put(key, value)
        yield cluster


def released_part(current, released):
    """`current`, without the keys and the trailing fields that were added after `released`."""
    if isinstance(current, dict) and isinstance(released, dict):
        return {k: released_part(v, released[k]) for k, v in current.items() if k in released}
    if isinstance(current, list) and isinstance(released, list):
        return [released_part(*pair) for pair in zip(current, released, strict=False)]
    return current


def test_status_says_what_the_release_said(replay, restored):
    command = muster("status", "--json", "--etcd", restored.etcd.url)
    shown = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (shown.returncode, shown.stderr) == (0, "")
    status, released = json.loads(shown.stdout), replay.sample.status
    assert released_part(status, released) == released
    assert [len(status[rows]) for rows in ("workers", "proxies", "evictions")] == [
        len(released[rows]) for rows in ("workers", "proxies", "evictions")
    ]


def test_a_proxy_learns_the_workers_caches_and_load_that_the_release_knew(replay, restored):
    proxy = restored.add_proxy()
    released = replay.sample.state["routing"]["workers"]

    def summary(workers):
        counts = ("cached_blocks", "active_requests", "active_tokens")
        return {
            worker_id: [worker["model"], worker["role"], worker["feed"]]
            + [[rank[count] for count in counts] for rank in worker["ranks"]]
            for worker_id, worker in workers.items()
        }

    def agrees():
        routing = proxy.state()["routing"]
        assert summary(routing["workers"]) == summary(released)
        assert routing["peers"] == [replay.sample.state["id"]]
        return routing["models"]["simulated"]["tokenizer"]

    assert wait_until(agrees) == replay.sample.state["routing"]["models"]["simulated"]["tokenizer"]
    serving = {row["id"] for row in replay.sample.status["workers"] if row["state"] == "serving"}
    assert proxy.worker_ids() == serving
    assert "Skipping" not in proxy.process.log


def test_a_monitor_takes_over_and_restores_a_worker_that_the_release_evicted(replay, restored):
    etcd, records = restored.etcd, replay.sample.records
    monitor = restored.add_monitor("--probe-interval", 0.1)
    wait_until(lambda: Scrape(monitor).total("muster_monitor_load_feeds") == 1)
    joined = {event["worker"] for event in monitor.get("/events").json()["events"]}
    assert joined == {row["id"] for row in replay.sample.status["workers"]}
    assert not monitor.get("/health").json()["leading"]

    notices = etcd.records("muster/evicted/").values()
    (notice,) = (each for each in notices if json.loads(each["record"])["source"] == "static")
    replay.serve(json.loads(notice["record"])["url"])
    etcd.delete("muster/leader")
    assert wait_until(lambda: etcd.get(notice["key"])) == notice["record"].encode()

    untouched = ("trtllm/", "muster/states/", "muster/epoch")
    kept = {key: value.encode() for key, value in records.items() if key.startswith(untouched)}
    assert kept.items() <= etcd.items().items()
    assert "Skipping" not in monitor.process.log


class Collector(list):
    """A feed's reader that keeps each body, as plain lists and maps."""

    def apply(self, body):
        self.append(msgspec.msgpack.decode(msgspec.msgpack.encode(body)))

    reset = apply

    def lost(self):
        self.append("lost")


@pytest.mark.parametrize(("name", "kind"), [("cache", CacheChanges), ("load", LoadReport)])
async def test_a_follower_gets_every_field_of_every_frame(replay, name, kind):
    released, read = bodies(replay.sample.feeds[name]), Collector()
    url = f"{replay.sample.status['proxies'][0]['admin_url']}/feeds/{name}"
    following = asyncio.create_task(follow(url, kind, read, secret=None))
    try:
        await eventually(lambda: len(read) >= len(released))
    finally:
        following.cancel()
        await asyncio.gather(following, return_exceptions=True)
    assert released_part(read, released) == released
