import json
from collections import Counter

from benchmarks.routing import workloads
from benchmarks.routing.__main__ import FINALISTS
from benchmarks.routing.contestants import CONTESTANTS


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
