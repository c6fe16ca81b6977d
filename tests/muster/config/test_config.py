"""From files and flags to settings, without starting anything."""

import os
from pathlib import Path

import click
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from controlplane.capabilities import Engine
from controlplane.store import BuiltinSettings, EtcdSettings
from controlplane.workers import Role
from muster.commands import proxy
from proxy.app.static import StaticWorker
from proxy.routing.settings import PolicyName, PolicySettings

WORKERS = """\
context_servers:
  urls: [localhost:8001]
generation_servers:
  urls: [localhost:8002]
"""

FULL = """\
hostname: localhost
port: 9000
model: TinyLlama/TinyLlama-1.1B-Chat-v1.0
max_retries: 2
perf_metrics_max_requests: 50
internal_request_auth_key: 0123
schedule_style: context_first
node_id: 7
conditional_disagg_config:
  max_local_prefill_length: 100
kv_cache_config:
  tokens_per_block: 64
  free_gpu_memory_fraction: 0.2
context_servers:
  num_instances: 2
  max_batch_size: 16
  router:
    type: kv_cache_aware
    max_batch_size: 8
    load_weight: 0.25
    load_cap: .inf
    use_harmony: false
  urls:
    - localhost:8001
    - localhost:8002
generation_servers:
  router: {type: load_balancing, use_tokens: true, tokenizer_dir: /models/tiny}
  urls:
    - "[::1]:8003"
"""


@pytest.fixture
def parse(tmp_path, monkeypatch):
    """The settings of `muster proxy FLAGS`, with `c` and `m` as the contents of its files."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("MUSTER_", "TRTLLM_"))]:
        monkeypatch.delenv(name)
    started = []
    monkeypatch.setattr(proxy, "run_one", started.append)
    monkeypatch.setattr("muster.logs.configure", lambda *_: None)

    def parse(flags="", **files):
        words = flags.split()
        for flag, content in files.items():
            path = Path(f"{flag}.yaml")
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
            words += [f"-{flag}", str(path)]
        proxy.command.main(words, standalone_mode=False)
        return started.pop()

    return parse


def test_each_key_is_acted_on_or_listed_once(parse, caplog):
    found = parse(c=FULL)
    assert (found.host, found.port, found.store) == ("127.0.0.1", 9000, None)
    assert (found.retries.max_retries, found.perf_metrics_max_requests) == (2, 50)
    assert found.upstream.handoff_key == "0123"
    assert found.monitor is not None
    assert (found.static.engine, found.static.start_timeout) == (Engine.TRTLLM, 180)
    assert found.static.workers == (
        StaticWorker("http://localhost:8001", Role.PREFILL),
        StaticWorker("http://localhost:8002", Role.PREFILL),
        StaticWorker("http://[::1]:8003", Role.DECODE),
    )
    routing = found.routing
    assert (routing.max_local_prefill_length, routing.tokenizer) == (100, "/models/tiny")
    assert routing.context == PolicySettings(
        PolicyName.KV_CACHE_AWARE, 64, max_batch_size=16, load_weight=0.25, load_cap=float("inf")
    )
    assert routing.generation == PolicySettings(PolicyName.LOAD_BALANCING, 64, use_tokens=True)
    assert caplog.messages == [
        "c.yaml: these keys are ignored: model, node_id, "
        "kv_cache_config.free_gpu_memory_fraction, context_servers.router.use_harmony"
    ]


AS_SAVED = {
    "utf-8 with a mark": FULL.encode("utf-8-sig"),
    "utf-16": FULL.encode("utf-16"),
    "windows-1252": f"# café\n{FULL}".encode("cp1252"),
    "utf-16, big-endian": f"\ufeff{FULL}".encode("utf-16-be"),
    "utf-32": FULL.encode("utf-32"),
    "a comment in shift-jis": f"# 設定、ポート。\n{FULL}".encode("shift-jis"),
    "a comment in windows-1250": f"# síť\n{FULL}".encode("cp1250"),
    "a comment of every high byte": b"# %b\n%b" % (bytes(range(128, 256)), FULL.encode()),
    "a comment that names an encoding": f"# <?xml encoding='cp037'?> é\n{FULL}".encode("cp1252"),
    "no-break spaces in windows-1252": FULL.replace(": ", ":\u00a0").encode("cp1252"),
    "an end-of-file character": f"{FULL}\x1a",
    "crlf": FULL.replace("\n", "\r\n"),
    "no-break spaces": FULL.replace(": ", ":\u00a0"),
    "upper case": FULL.upper().replace("/MODELS/TINY", "/models/tiny"),
    "schemes": FULL.replace("- localhost:8001", "- HTTP://localhost:8001/"),
    "hostname as a URL": FULL.replace("hostname: localhost", "hostname: http://localhost:9000"),
    "quoted numbers": FULL.replace("9000", '"9000"').replace("true", "Yes"),
    "document marks": f"---\n{FULL}---\n",
    "anchors": "x: &x {max_retries: 2}\n" + FULL.replace("max_retries: 2", "<<: *x"),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_files_read_the_same_however_they_were_saved(parse, form):
    assert parse(c=AS_SAVED[form]) == parse(c=FULL)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_value_keeps_its_accents(parse, encoding):
    text = f"internal_request_auth_key: clé€ñ\n{WORKERS}"
    assert parse(c=text.encode(encoding)).upstream.handoff_key == "clé€ñ"


def test_a_value_keeps_its_accents_beside_a_comment_in_another_encoding(parse):
    text = "# “key”\n".encode() + f"internal_request_auth_key: Àñé\n{WORKERS}".encode("cp1252")
    assert parse(c=text).upstream.handoff_key == "Àñé"


def test_flags_and_variables_win_over_files(parse, monkeypatch):
    monkeypatch.setenv("MUSTER_MAX_RETRIES", "5")
    found = parse(
        "--port 8000 --context-router predictive --max-batch-size 64 --no-monitor", c=FULL
    )
    assert (found.port, found.retries.max_retries, found.monitor) == (8000, 5, None)
    prefill, decode = found.routing.context, found.routing.generation
    assert (prefill.name, prefill.max_batch_size) == (PolicyName.PREDICTIVE, 64)
    assert (decode.name, prefill.load_weight) == (PolicyName.LOAD_BALANCING, 0.25)
    assert parse("-s context_first", c=f"schedule_style: generation_first\n{WORKERS}")
    assert parse("--store a:1", m="server_type: etcd").store == BuiltinSettings("http://a:1")


def test_the_metadata_file_and_the_environment_make_one_login(parse, monkeypatch):
    monkeypatch.setenv("MUSTER_ETCD_PASSWORD", "secret")
    found = parse(
        c=WORKERS, m="server_type: ETCD\nhostname: ::1\nuser: me\nhealth_check_timeout: 7"
    )
    assert found.store == EtcdSettings(("http://[::1]:2379",), user="me", password="secret")
    assert (found.static, found.monitor.timeout) == (None, 7)


@pytest.mark.parametrize(
    ("uri", "store", "serves"),
    [
        ("etcd://a:1,etcd://b:2", EtcdSettings(("http://a:1", "http://b:2")), False),
        ("a:2379", EtcdSettings(("http://a:2379",)), False),
        ("http://any-name:8000", None, True),
        ("any-name:8000", None, True),
        ("http://a:2479", BuiltinSettings("http://a:2479"), False),
    ],
)
def test_a_cluster_uri_outranks_the_metadata_server_and_the_urls(parse, caplog, uri, store, serves):
    found = parse(c=f"disagg_cluster:\n  cluster_uri: {uri}\n{WORKERS}", m="server_type: etcd")
    assert (found.store, found.serve_cluster_storage) == (store, serves)
    assert (found.static, found.cluster_name) == (None, "")
    assert caplog.messages == [
        "c.yaml: these keys are ignored: context_servers.urls, generation_servers.urls",
        "m.yaml: these keys are ignored: server_type",
    ]


def test_a_worker_in_both_lists_serves_whole_requests(parse):
    found = parse(c=WORKERS.replace("8002", "8001"))
    assert found.static.workers == (StaticWorker("http://localhost:8001", Role.AGGREGATED),)


def test_a_worker_in_both_lists_takes_either_leg_beside_one_that_is_not(parse):
    found = parse(c="context_servers: {urls: [a:1, b:1]}\ngeneration_servers: {urls: [b:1, c:1]}")
    assert found.static.workers == (
        StaticWorker("http://a:1", Role.PREFILL),
        StaticWorker("http://b:1", Role.PREFILL, also_decodes=True),
        StaticWorker("http://c:1", Role.DECODE),
    )


def test_upstreams_variables(parse, monkeypatch):
    monkeypatch.setenv("TRTLLM_DISAGG_NO_RETRY", "1")
    assert parse(c=FULL).retries.max_retries == 0
    monkeypatch.setenv("TRTLLM_DISAGG_BENCHMARK_GEN_ONLY", "1")
    with pytest.raises(click.ClickException, match="generation-only benchmark mode is not"):
        parse(c=FULL)


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"c": f"port: eighty\n{WORKERS}"}, "c.yaml, line 1: port: 'eighty' is not a valid"),
        ({"c": f"max_retries: [1]\n{WORKERS}"}, "line 1: max_retries: expected a single value"),
        ({"c": f"hostname: a:1\nport: 2\n{WORKERS}"}, "line 2: port: 2 is not the port in"),
        ({"c": f"{WORKERS}  router: round_robin"}, "line 5: generation_servers.router: expected a"),
        ({"c": f"{WORKERS}  router: {{type: x}}"}, "generation_servers.router.type: 'x' is not"),
        ({"c": f"{WORKERS}  router: {{load_cap: nan}}"}, "router.load_cap: expected a number"),
        ({"c": f"{WORKERS}  num_instances: 2"}, "urls: it lists 1, but `num_instances` is 2"),
        ({"c": f"max_batch_size: 1\n{WORKERS}  max_batch_size: 2"}, "at the top level is 1"),
        (
            {"c": WORKERS.replace("8002", "80o2")},
            "line 4: generation_servers.urls: 'localhost:80o2'",
        ),
        ({"c": f"schedule_style: generation_first\n{WORKERS}"}, "schedule_style: generation-first"),
        ({"c": "generation_servers: {urls: [a:1]}"}, "generation-only benchmark"),
        ({"c": "otlp_config: {otlp_traces_endpoint: a:hunter2@b}"}, "otlp_traces_endpoint: give"),
        ({"c": "port: 1"}, "c.yaml: generation_servers.urls: none is listed"),
        ({"c": "disagg_cluster: {cluster_name: a}"}, "disagg_cluster.cluster_uri: it is missing"),
        ({"c": "a:\n\tb: 1"}, "indent with spaces"),
        ({"c": ""}, "c.yaml: the file is empty"),
        ({"c": "".encode("utf-8-sig")}, "c.yaml: the file is empty"),
        ({"c": bytes(range(256))}, "c.yaml: this is not a YAML file"),
        ({"c": "- a"}, "c.yaml: expected one YAML document"),
        ({"m": "server_type: consul"}, "m.yaml, line 1: server_type: 'consul' is not"),
        ({"m": "server_type: etcd\nca_cert: none.pem"}, "m.yaml, line 2: ca_cert: File 'none.pem'"),
        ({"m": "server_type: etcd\npassword: hunter2"}, "`user` and `password` go together"),
        (
            {"m": "server_type: etcd\npassword: hunter2: x"},
            "m.yaml, line 2: this is not valid YAML",
        ),
    ],
)
def test_a_wrong_value_names_the_file_and_the_key(parse, files, complaint):
    with pytest.raises(click.ClickException) as refusal:
        parse(**files)
    assert complaint in refusal.value.format_message()
    assert "hunter2" not in refusal.value.format_message()


SCRAPS = [
    "",
    "~",
    "[]",
    "{}",
    "[[1]]",
    "-1",
    "1e999",
    "*a",
    "&a [*a]",
    "!!set {a}",
    "[",
    "é",
    "a:0",
]


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, FULL.count("\n") - 1), st.sampled_from(SCRAPS) | st.text(max_size=8))
def test_any_value_is_read_or_refused_by_the_files_name(parse, number, scrap):
    lines = FULL.splitlines()
    lines[number] = f"{lines[number].partition(':')[0]}: {scrap}"
    try:
        parse(c="\n".join(lines))
    except click.ClickException as refusal:
        assert refusal.format_message().startswith("c.yaml")


def test_sglang_routers_command_line(parse, caplog):
    found = parse(
        "--pd-disaggregation --prefill http://a:1 9001 --prefill=b:1 None --decode c:1 "
        "--worker-urls d:1 e:1 --policy=cache_aware --decode-policy power_of_two "
        "--cache-threshold 0.5 --disable-retries --request-id-headers x y --host 0.0.0.0"
    )
    assert found.static.workers == (
        StaticWorker("http://a:1", Role.PREFILL, 9001),
        StaticWorker("http://b:1", Role.PREFILL),
        StaticWorker("http://c:1", Role.DECODE),
        StaticWorker("http://d:1", Role.AGGREGATED),
        StaticWorker("http://e:1", Role.AGGREGATED),
    )
    assert (found.static.engine, found.static.start_timeout) == (None, 1800)
    assert found.routing.context == PolicySettings(PolicyName.CACHE_AWARE, cache_threshold=0.5)
    assert found.routing.generation.name is PolicyName.POWER_OF_TWO
    assert (found.store, found.retries.max_retries, found.admin_host) == (None, 0, "127.0.0.1")
    assert caplog.messages[0] == "These flags are ignored: --request-id-headers"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("-s generation_first", "generation-first scheduling is not supported"),
        ("--prefill a:1 b:2", "only --prefill takes a bootstrap port"),
        ("--prefill a:1 70000", "70000 is not in the range"),
        ("--prefill a:1 --decode a:1", "listed twice"),
        ("--serve-cluster-storage --etcd a:1", "cannot be combined with etcd"),
    ],
)
def test_wrong_flags_are_explained(parse, flags, complaint):
    with pytest.raises(click.UsageError) as refusal:
        parse(flags)
    assert complaint in refusal.value.format_message()


def test_without_files_or_lists_the_proxy_is_one_member_of_a_cluster(parse):
    found = parse("--host 0.0.0.0")
    assert found.store == EtcdSettings((EtcdSettings.LOCAL,))
    assert (found.monitor, found.static, found.admin_host) == (None, None, "0.0.0.0")


@pytest.mark.parametrize(
    ("flags", "key"),
    [
        ("--cors-origins https://a.test,http://[::1]:3000", "https://overruled.test"),
        ("--cors-origins HTTPS://A.test:443/ --cors-origins=http://[::1]:3000", ""),
        ("--cors-allowed-origins https://a.test http://[::1]:3000", ""),
        ("", "[https://a.test, 'http://[::1]:3000']"),
        ("", "https://a.test, http://[::1]:3000"),
    ],
)
def test_origins_are_spelled_as_a_browser_sends_them(parse, flags, key):
    settings = parse(flags, c=f"{WORKERS}cors_origins: {key}")
    assert settings.cors_origins == ("https://a.test", "http://[::1]:3000")


@pytest.mark.parametrize(
    ("origin", "problem"),
    [
        ("a.test", "is not an origin"),
        ("localhost:3000", "is not an origin"),
        ("null", "is not an origin"),
        ("http://a.test:99999", "is not an origin"),
        ("http://a.test:port", "is not an origin"),
        ("https://a.test/app", "write https://a.test"),
        ("https://me:secret@a.test", "write https://a.test"),
        ("https://*.a.test", "has a wildcard"),
    ],
)
def test_what_no_browser_sends_as_an_origin_is_refused(parse, origin, problem):
    with pytest.raises(click.BadParameter, match=problem):
        parse(f"--cors-origins {origin}")
    with pytest.raises(click.ClickException, match=f"line 5: cors_origins: .*{problem}"):
        parse(c=f"{WORKERS}cors_origins: {origin!r}")
