"""The one agent that the development tools include. `tests/real` runs the others."""

from tests.clients.isolation import require_namespaces
from tests.clients.tasks import anthropic_loop, run_through_a_kill

# At this pace the first turn lasts over a second, which is ample time to kill its worker.
FLAGS = (
    *("--reasoning-parser", "qwen3", "--tool-call-parser", "hermes"),
    *("--decode-seconds-per-token", 0.01),
)


def test_the_tool_runner_finishes_as_if_no_worker_had_died(cluster, tmp_path):
    require_namespaces()
    cluster.add_worker("context", engine="vllm", flags=FLAGS)
    decoders = [cluster.add_worker("generation", engine="vllm", flags=FLAGS) for _ in range(2)]
    proxy = cluster.add_proxy()
    outcome = run_through_a_kill(anthropic_loop, "simulated", tmp_path, proxy, decoders)
    assert [name for name, _ in outcome.calls] == ["get_weather", "get_time"]
    assert len(outcome.reasoning) == len(outcome.texts) == 2
