"""Tokens are counted as the client would be told them, in the log, the metrics and status."""

import asyncio
import json
import os
from pathlib import Path

import pytest

from proxy.telemetry import access_log
from proxy.telemetry.access_log import AccessLog
from proxy.tenants.usage import Ending
from tests.harness import eventually, wait_until
from tests.harness.scrapes import Scrape
from tests.proxy.scripted import DONE, Scripted, token
from tests.proxy.streams import HELLO, Stream, ask
from tests.proxy.tenants.teams import command


def counts(line):
    return line["prompt_tokens"], line["output_tokens"]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm", "openai"])
def test_streams_that_ask_for_no_usage_are_counted_and_get_none(teams, engine):
    proxy, _ = teams.tenant()
    expected = []
    for prompt, fields, cut in [
        *((HELLO, {}, False), ("Hi there", {}, False), (HELLO, {"n": 3}, False)),
        *((["a", "b c"], {}, False), ("Hi there", {}, True), (HELLO, {}, engine != "openai")),
        (HELLO, {"stream_options": {"include_usage": False}}, False),
    ]:
        whole = {name: value for name, value in fields.items() if name != "stream_options"}
        usage = ask(proxy, prompt, model=engine, **whole).json()["usage"]
        expected += [(usage["prompt_tokens"], usage["completion_tokens"])] * 2
        if cut:
            teams.workers[engine].inject(cut_after=4, times=1)
        streamed = Stream.of(ask(proxy, prompt, model=engine, stream=True, **fields))
        assert streamed.done
        assert all(chunk["choices"] and not chunk.get("usage") for chunk in streamed.chunks)
    wait_until(lambda: len(teams.lines()) == len(expected))
    assert list(map(counts, teams.lines())) == expected
    assert any(line["resumes"] for line in teams.lines())


def test_an_event_may_hold_many_tokens_and_the_usage(teams):
    last = {"choices": [{"index": 0, "text": "c", "finish_reason": "stop"}]}
    usage = {"usage": {"prompt_tokens": 7, "completion_tokens": 30}}
    script = [token('many "prompt_tokens"'), f"data: {json.dumps(last | usage)}\n\n", DONE]
    proxy, _ = teams.tenant()
    with Scripted(lambda _: script) as worker:
        worker.join(teams.cluster, model="scripted")
        try:
            streamed = Stream.of(ask(proxy, "Hi", model="scripted", stream=True))
        finally:
            worker.leave(teams.cluster)
    assert streamed.chunks[-1] == last
    assert counts(wait_until(teams.lines)[0]) == (7, 30)


def test_metrics_status_and_the_log_agree_and_hold_no_prompt_or_key(teams):
    proxies, prompt = teams.tenant(tokens_per_minute=1000), "confidential " * 30
    usages = [ask(proxy, prompt, model="vllm").json()["usage"] for proxy in proxies]
    sent = 2
    while (answer := ask(proxies[0], prompt, model="vllm")).is_success:
        usages.append(answer.json()["usage"])
        sent += 1
    assert proxies[0].post("/v1/completions", {}, headers={"x-api-key": "wrong"}).status_code == 401
    tokens = {
        "prompt": sum(usage["prompt_tokens"] for usage in usages),
        "cached": sum(
            (u.get("prompt_tokens_details") or {}).get("cached_tokens", 0) for u in usages
        ),
        "output": sum(usage["completion_tokens"] for usage in usages),
    }
    assert all(tokens.values())

    scrapes, labels = [Scrape(p.admin) for p in proxies], {"tenant": teams.latest, "model": "vllm"}
    rows = json.loads(command(teams.cluster, "status", "--json").stdout)["usage"]
    [row] = [row for row in rows if labels.items() <= row.items()]
    wait_until(lambda: len(teams.lines()) == sent + 1 and '"status":401' in teams.log.read_text())
    for kind, count in tokens.items():
        name = "muster_proxy_tenant_tokens_total"
        assert sum(scrape.total(name, kind=kind, **labels) for scrape in scrapes) == count
        assert row[f"{kind}_tokens"] == count == sum(n[f"{kind}_tokens"] for n in teams.lines())
    assert (row["requests"], row["refusals"]) == (sent + 1, {"tenant_rate": 1})
    assert row["good_share"] == sent / (sent + 1)
    assert scrapes[0].total("muster_proxy_tenant_refusals_total", **labels) == 1
    assert teams.latest in command(teams.cluster, "status").stdout
    assert {line["outcome"] for line in teams.lines()} == {"good", "refused"}
    assert [teams.workers["vllm"].id] in [line["decode_workers"] for line in teams.lines()]
    for secret in ("confidential", proxies[0].headers["authorization"][-20:], "wrong"):
        assert secret not in teams.log.read_text()


def test_an_adapter_that_only_a_client_names_is_cut_short_in_the_log(teams):
    proxy, _ = teams.tenant()
    ask(proxy, "Hi", model="sglang", lora_path="a" * 5000)
    assert wait_until(teams.lines)[0]["adapter"] == "a" * access_log.MAX_CLIENTS_TEXT


async def test_the_log_follows_a_rotation_and_outlasts_a_full_disk(tmp_path):
    path = tmp_path / "log"
    log = AccessLog(path, "r")
    running = asyncio.create_task(log.run())
    log.note(None, Ending(400), None)
    await eventually(lambda: path.exists() and path.read_text())
    path.rename(tmp_path / "log.1")
    path.symlink_to(Path("/dev/full"))
    log.note(None, Ending(401), None)
    await eventually(lambda: log.dropped == 1)
    path.unlink()
    log.note(None, Ending(402), None)
    await asyncio.sleep(0)
    running.cancel()
    await asyncio.wait([running])
    assert json.loads(path.read_text())["status"] == 402


async def test_a_log_that_hangs_keeps_a_bounded_number_of_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(access_log, "MAX_WAITING_LINES", 5)
    monkeypatch.setattr(access_log, "LAST_WRITE_SECONDS", 0.01)
    os.mkfifo(tmp_path / "unread")
    log = AccessLog(tmp_path / "unread", "r")
    running = asyncio.create_task(log.run())

    def overflows():
        log.note(None, Ending(400), None)
        return log.dropped > 2

    await eventually(overflows)
    running.cancel()
    await asyncio.wait([running])
    assert (
        1 <= len((tmp_path / "unread").read_text().splitlines()) <= 2 * 5
    )  # In hand, and waiting.
