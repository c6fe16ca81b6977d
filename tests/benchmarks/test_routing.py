import json
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest

from benchmarks.routing import workloads
from benchmarks.routing.__main__ import FINALISTS
from benchmarks.routing.contestants import CONTESTANTS
from benchmarks.virtual_time import HOP, CacheFeed, Timeline
from controlplane.kv_events.delta_timer import BATCH_DELAY, delta_period


def test_copies_of_an_agents_conversation_share_only_the_common_prefix(tmp_path):
    turns = [(0, 2048, [[1, 32]]), (9000, 3072, [[1, 24], [33, 56]]), (9001, 300_000, [[1, 4687]])]
    requests = [{"t": t, "think": None, "in": n, "out": 1, "blocks": ids} for t, n, ids in turns]
    trace = tmp_path / "sessions.jsonl"
    trace.write_text(json.dumps({"shared_tokens": 1100, "requests": requests}))
    made = workloads.coding_agents(trace).requests
    first, other = made[:2]
    [second] = [each for each in made[1:] if each.blocks[2] == first.blocks[2]]
    assert other.blocks[:2] == first.blocks[:2]
    assert second.at == first.at + workloads.AGENT_PAUSE
    assert (second.tokens, second.blocks[3] == first.blocks[3]) == (96, False)


def test_requests_reach_replicas_evenly_but_not_in_turn():
    replicas = workloads.mixed().balanced(4)
    assert min(Counter(replicas).values()) > len(replicas) / 5
    assert replicas[:-4] != replicas[4:]


def test_every_workload_has_finalists_that_exist():
    for name in workloads.NAMES:
        assert set(FINALISTS[name]) <= {contestant.setting for contestant in CONTESTANTS}


@pytest.mark.parametrize("readers", [1, 4])
def test_a_simulated_feed_is_paced_by_its_readers_unless_most_of_the_cache_changes(readers):
    timeline, heard = Timeline(0), []

    def apply(_worker, changes, _snapshot):
        heard.append((timeline.now - HOP - BATCH_DELAY, len(changes.ranks)))

    replica = SimpleNamespace(router=SimpleNamespace(apply_cache_changes=apply))
    feed, period = CacheFeed("w", 16, [replica] * readers, timeline), delta_period(readers)
    late = 1.02 + period
    for at, blocks in [(1, range(10)), (1.01, [10]), (1.02, [11]), (late, range(12, 40))]:
        timeline.at(at, partial(feed.announce, list(blocks), []))
    timeline.run()
    assert heard[::readers] == [pytest.approx(x) for x in [(1, 1), (1 + period, 2), (late, 1)]]
