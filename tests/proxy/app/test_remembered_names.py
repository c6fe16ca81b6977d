"""Names over the life of a cluster, as its proxies and its operator see them."""

import asyncio

from click.testing import CliRunner

from controlplane.net.serving import control_client
from controlplane.overview import gather
from controlplane.registry.roster import read_roster
from controlplane.store import EtcdSettings, connect
from devengine.simulated import expected_text
from muster.commands import forget
from muster.status import render
from tests.harness import Route, wait_until
from tests.proxy.streams import ask, text_of


def overview(cluster):
    async def look():
        async with (
            connect(EtcdSettings.parse(cluster.etcd.url)) as store,
            control_client(None) as client,
        ):
            return await gather(client, await read_roster(store))

    return asyncio.run(look())


def test_a_new_replica_refuses_a_model_that_is_away_until_it_is_forgotten(cluster):
    def run_forget(name):
        return CliRunner().invoke(forget.command, [name, "--etcd", cluster.etcd.url])

    def statuses(proxy):
        return [proxy.complete(model=name).status_code for name in ("b", "b2", "sql", "never")]

    old = cluster.add_proxy("--strict-model-names")
    cluster.add_worker("aggregated")
    away = {"model": "b", "aliases": ["b2"], "adapters": ["sql"], "url": "http://127.0.0.1:1"}
    cluster.etcd.put("trtllm/b", away | {"schema": 1, "server_role": "AGGREGATED"})
    wait_until(lambda: len(cluster.etcd.items("muster/names/")) == 4)
    assert "worker b still serves" in run_forget("sql").output
    rows = [(row.name, row.kind, row.workers) for row in overview(cluster).names]
    assert rows[:3] == [("b", "model", 1), ("b:sql", "adapter", 1), ("b2", "alias", 1)]

    cluster.etcd.delete("trtllm/b")
    new = cluster.add_proxy()
    assert statuses(new) == [503, 503, 503, 200]
    assert statuses(old) == [503, 503, 503, 404]
    assert "503 until `muster forget`" in render(overview(cluster))

    assert run_forget("b").output == "Forgot b\nForgot b:sql\n"
    wait_until(lambda: statuses(new) == [200, 503, 200, 200])
    wait_until(lambda: statuses(old) == [404, 503, 404, 404])
    assert "does not remember" in run_forget("b").output


def test_listed_workers_are_kept_current_and_their_failures_shown(cluster):
    def warning(words):
        return next((line for line in overview(cluster).warnings if words in line), None)

    def hit(model):
        return Route.of(ask(proxy, list(range(10, 110)), model=model)).predicted_hit

    prefill, decode = cluster.add_pair("vllm", register=False)
    proxy = cluster.add_proxy("--prefill", prefill.url, "--decode", decode.url)
    for worker in (prefill, decode):
        worker.post("/v1/load_lora_adapter", {"lora_name": "sql", "lora_path": "sql"})
    wait_until(lambda: sum("sql" in row.adapters for row in overview(cluster).workers) == 2)
    wait_until(lambda: ask(proxy, "Hello", model="sql").is_success)
    assert text_of(ask(proxy, "Hello", model="sql")) == expected_text("Hello", 12, adapter="sql")
    assert [hit("sql"), hit("simulated"), hit("simulated:sql")] == [0, 0, 96]

    decode.inject(transfer_fails_from=prefill.port)
    assert [ask(proxy, f"Hello {number}").status_code for number in range(3)] == [502] * 3
    assert "3 have failed in a row" in warning("Requests for model simulated keep failing")
    decode.inject()
    assert ask(proxy, "Hello").is_success
    assert not warning("keep failing, although")

    prefill.post("/v1/unload_lora_adapter", {"lora_name": "sql"})
    wait_until(lambda: ask(proxy, "Hello", model="sql").status_code == 503)

    moved = decode.record | {"url": "http://127.0.0.1:1", "pairing": "older"}
    cluster.etcd.put("trtllm/moved", moved)
    assert "pairing is 'older' here" in warning(
        "Worker moved: no context worker can be its partner"
    )
