"""Keys, lists of models, aliases, tiers and salts, through real replicas."""

import json

import pytest

from proxy.lifecycle.resume.authority import SAMPLE
from tests.harness import Route, wait_until
from tests.proxy.scripted import Scripted, answer
from tests.proxy.streams import HELLO, ask, stream
from tests.proxy.tenants.teams import await_status, command, new_key, with_key

LONG = [{"role": "user", "content": "A secret that fills several blocks. " * 40}]


def bodies(model):
    """One for each route that names a model."""
    named = {"model": model}
    return {
        "/v1/chat/completions": named | {"messages": HELLO, "max_tokens": 2},
        "/v1/completions": named | {"prompt": "Hi", "max_tokens": 2},
        "/v1/responses": named | {"input": "Hi", "max_output_tokens": 2},
        "/v1/messages": named | {"messages": HELLO, "max_tokens": 2},
        "/v1/messages/count_tokens": named | {"messages": HELLO},
        "/tokenize": named | {"prompt": "Hi"},
        "/generate": named | {"text": "Hi", "sampling_params": {"max_new_tokens": 2}},
        "/generate_stream": named | {"inputs": "Hi", "parameters": {"max_new_tokens": 2}},
        "/tokens": named | {"text": "Hi"},
    }


def statuses(proxy, model, **options):
    return {proxy.post(path, body, **options).status_code for path, body in bodies(model).items()}


def last_body(worker):
    seen = worker.stats()["requests"]
    return [each for each in seen if each["path"].endswith("completions")][-1]["body"]


def test_a_key_works_on_every_route_until_it_is_revoked(teams):
    proxy, other = teams.tenant()
    key = proxy.headers["authorization"].split()[1]
    assert statuses(proxy, "sglang") == {200}
    assert statuses(proxy, "sglang", headers={"x-api-key": key}) == {200}
    assert statuses(proxy, "sglang", headers={}) == {401}
    assert statuses(teams.proxies[0], "sglang") == {200}
    assert key[7:] not in repr(teams.cluster.etcd.items())

    [listed] = json.loads(command(teams.cluster, "keys", "list", teams.latest, "--json").stdout)[
        "keys"
    ]
    command(teams.cluster, "keys", "revoke", listed["id"])
    for each in (proxy, other):
        await_status(each, 401)
    assert "revoked" in ask(proxy, "Hi").json()["error"]["message"]
    assert "revoked" in command(teams.cluster, "keys", "list", teams.latest).stdout


def test_only_the_operator_learns_of_workers_and_of_others_requests(teams):
    proxy, _ = teams.tenant()
    for path in ("/cluster_info", "/perf_metrics", "/cluster%5Finfo"):
        assert (proxy.get(path).status_code, teams.proxies[0].get(path).status_code) == (403, 200)


def test_a_key_expires(teams):
    proxy = with_key(teams.proxies[0], new_key(teams.cluster, "visitor", "--expires", "1s"))
    wait_until(lambda: "expired" in proxy.get("/v1/models").text)
    assert "expired" in command(teams.cluster, "keys", "list", "visitor").stdout


@pytest.mark.parametrize(
    "arguments",
    [("create", "a b"), ("create", ""), ("create", "a", "--expires", "2001-01-01")],
)
def test_a_bad_tenant_or_expiry_makes_no_key(teams, arguments):
    before = teams.cluster.etcd.items("muster/tenancy/")
    command(teams.cluster, "keys", *arguments, status=2)
    assert teams.cluster.etcd.items("muster/tenancy/") == before


def test_a_proxy_without_tenants_is_warned_of(teams):
    record = {"schema": 1, "url": teams.proxies[0].url, "admin_url": teams.proxies[0].admin.url}
    assert "0.1.0" not in command(teams.cluster, "keys", "create", "default").stderr
    teams.apply()
    teams.cluster.etcd.put("muster/proxies/old", record)
    try:
        for arguments in [("keys", "create", "a"), ("apply", teams.cluster.logs / "policy.yaml")]:
            assert "proxy old" in command(teams.cluster, *arguments).stderr
    finally:
        teams.cluster.etcd.delete("muster/proxies/old")


def test_apply_warns_that_a_removed_tenant_keeps_its_keys(teams):
    proxy, _ = teams.tenant(models=[])
    name = teams.latest
    rest = {other: its for other, its in teams.policy["tenants"].items() if other != name}
    (path := teams.cluster.logs / "less.yaml").write_text(json.dumps({"tenants": rest}))
    assert f"the keys of {name} go on" in command(teams.cluster, "apply", path, "--dry-run").stderr
    command(teams.cluster, "keys", "revoke", proxy.headers["authorization"].split()[1])
    assert "keys" not in command(teams.cluster, "apply", path, "--dry-run").stderr


def test_an_alias_and_a_list_of_models_hold_on_every_route(teams):
    teams.policy["models"] = {"sglang": {"aliases": ["fast"], "ttft_target": 7}}
    allowed, _ = teams.tenant(models=["fast"])
    barred, _ = teams.tenant(models=["vllm"])
    for name in ("fast", "sglang"):
        assert statuses(allowed, name) == {200}
        assert statuses(barred, name) == {404}
    assert ask(allowed, "Hi", model="fast").is_success
    assert last_body(teams.workers["sglang"])["model"] == "sglang"
    assert "sglang" not in ask(barred, "Hi", model="sglang").text
    assert barred.get("/get_model_info").status_code == 404
    assert barred.get("/v1/models/fast").status_code == 404
    for proxy, names in [(allowed, ["sglang", "fast"]), (barred, ["vllm"])]:
        for dialect in ({}, {"anthropic-version": "2023-06-01"}):
            cards = proxy.get("/v1/models", headers=proxy.headers | dialect).json()["data"]
            assert [card["id"] for card in cards] == names
    assert 'target_seconds{model="sglang",target="ttft"} 7.0' in allowed.admin.get("/metrics").text


def test_an_alias_may_not_hide_a_model_that_is_served(teams, tmp_path):
    (path := tmp_path / "p.yaml").write_text("models:\n  vllm:\n    aliases: [sglang]\n")
    assert "line 3: models.vllm.aliases" in command(teams.cluster, "apply", path, status=1).stderr


@pytest.mark.parametrize(
    ("settings", "tiers"),
    [
        ({}, {"auto": "default", "flex": "flex", "priority": "default"}),
        ({"allow_priority": True}, {"priority": "priority", None: "default"}),
        ({"default_tier": "flex"}, {None: "flex", "priority": "flex", "standard_only": "default"}),
    ],
)
def test_service_tier_sets_the_tier_and_never_reaches_an_engine(teams, settings, tiers):
    proxy, _ = teams.tenant(**settings)
    expected = []
    for asked, tier in tiers.items():
        for path, body in list(bodies("trtllm").items())[:4]:
            assert proxy.post(path, body | {"service_tier": asked}).is_success
            assert "service_tier" not in last_body(teams.workers["trtllm"])
            expected.append(tier)
    wait_until(lambda: [line["tier"] for line in teams.lines()] == expected)
    assert ask(proxy, "Hi", service_tier="gold").json()["error"]["param"] == "service_tier"


@pytest.mark.parametrize("is_allowed", [False, True])
def test_an_engines_own_priority_needs_the_same_leave(teams, is_allowed):
    proxy, _ = teams.tenant(allow_priority=is_allowed)
    for path, body in list(bodies("sglang").items())[:4]:
        assert proxy.post(path, body | {"priority": 9}).is_success
        assert ("priority" in last_body(teams.workers["sglang"])) == is_allowed


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_a_tenant_with_its_own_cache_shares_no_block(teams, engine):
    (private, again), (other, _) = teams.tenant(own_cache=True), teams.tenant()
    worker = teams.workers[engine]

    def cached(proxy, **fields):
        answer = ask(proxy, LONG, model=engine, **fields)
        details = answer.json()["usage"].get("prompt_tokens_details") or {}
        return details.get("cached_tokens") or 0, Route.of(answer).predicted_hit

    assert cached(private) == (0, 0)
    salt = last_body(worker)["cache_salt"]
    assert cached(again)[0] > 0
    assert cached(other, cache_salt=salt) == cached(other) == (0, 0)
    assert cached(private, cache_salt="a user's") == (0, 0)

    worker.inject(cut_after=3, times=1)
    assert stream(private, LONG, model=engine).done
    assert last_body(worker)["cache_salt"] == salt


def test_no_probe_of_a_resume_puts_its_answer_in_the_common_cache(teams, tmp_path):
    """The proxy lacks the engine's template, so it probes to compare their vocabularies."""
    (template := tmp_path / "t.jinja").write_text("{{ messages[0].content }} Well:")
    settings = {"engine": "trtllm", "model": "probed", "flags": ("--chat-template", template)}
    prefill, decode = (teams.cluster.add_worker(r, **settings) for r in ("context", "generation"))
    proxy, _ = teams.tenant(own_cache=True)
    wait_until(lambda: proxy.state()["routing"]["models"]["probed"]["tokenizer"])
    decode.inject(cut_after=3, times=1)
    assert stream(proxy, HELLO, model="probed").done
    bodies = [each["body"] for each in prefill.stats()["requests"]]
    assert [body["prompt"] for body in bodies if "cache_salt" not in body] == [SAMPLE]


@pytest.mark.parametrize(("engine", "prompt"), [("openai", HELLO), ("trtllm", "Hi")])
def test_an_engine_without_a_salt_refuses_such_a_tenant(teams, engine, prompt):
    proxy, _ = teams.tenant(own_cache=True)
    assert ask(proxy, prompt, model=engine).json()["error"]["code"] == "no_cache_salt"


def test_so_does_a_release_of_sglang_that_might_ignore_it(teams):
    proxy, _ = teams.tenant(own_cache=True)
    with Scripted(lambda _: [answer("Hi")]) as worker:
        worker.join(teams.cluster, model="old", engine="sglang", version="0.4.6")
        try:
            assert ask(proxy, "Hi", model="old").json()["error"]["code"] == "no_cache_salt"
            assert ask(teams.proxies[0], "Hi", model="old").is_success
        finally:
            worker.leave(teams.cluster)
