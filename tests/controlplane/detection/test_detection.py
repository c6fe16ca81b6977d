import pytest

from controlplane import detection
from controlplane.capabilities import Engine
from controlplane.detection import (
    DetectionError,
    Detector,
    EngineInfo,
    EventSource,
    Hints,
    NoAnswer,
    detect,
    override,
    refresh,
)
from controlplane.detection.info import sources_by_rank
from controlplane.net.serving import control_client
from controlplane.registry.records import encode_worker
from controlplane.workers import Role
from tests.controlplane.detection.servers import (
    OLD_SGLANG,
    PLAIN_VLLM,
    VLLM,
    Server,
    info_from,
    listing,
    sglang,
)
from tests.harness import free_port


async def test_a_real_vllm_with_a_connector_is_described_but_for_its_role():
    info = await info_from(VLLM)
    assert info == EngineInfo(
        Engine.VLLM,
        role=None,
        model="smol",
        version="0.32.0",
        pairing="0.32.0",
        tokenizer="model",
        max_model_len=2048,
        cache_tokens=5760,
        event_sources=(EventSource(0, "tcp://127.0.0.1:18121", "tcp://127.0.0.1:18131"),),
        kv_traits={"weights": "model", "cache_dtype": "auto"},
    )
    assert info.worker(id="w", url="http://h:1", role=Role.PREFILL).role is Role.PREFILL
    with pytest.raises(DetectionError, match="--role"):
        info.worker(id="w", url="http://h:1")


async def test_a_vllm_without_a_connector_is_aggregated():
    assert (await info_from(PLAIN_VLLM)).role is Role.AGGREGATED


async def test_an_old_sglang_is_described_without_its_api_key():
    info = await info_from({"/get_server_info": OLD_SGLANG})
    assert info == EngineInfo(
        Engine.SGLANG,
        Role.PREFILL,
        model="m",
        version="0.5.4",
        pairing="0.5/nixl/1",
        bootstrap_port=8998,
        dp_ranks=2,
        tokenizer="/models/m",
        cache_tokens=9000,
        kv_traits={"weights": "/models/m"},
        event_sources=(
            EventSource(0, "tcp://*:5557", "tcp://*:5600"),
            EventSource(1, "tcp://*:5558", "tcp://*:5601"),
        ),
    )
    assert b"sk-private" not in encode_worker(info.worker(id="w", url="http://h:1"))


async def test_a_new_sglang_has_its_switched_role_and_its_attention_ranks():
    publisher = {"endpoint_host": "::", "endpoint_port_base": 7000}
    server_info = OLD_SGLANG | {"attn_dp_size": 2, "kv_events": publisher}
    switched = {"disaggregation_mode": "decode"}
    info = await info_from({"/server_info": server_info, "/model_info": switched})
    assert (info.role, info.bootstrap_port, info.dp_ranks) == (Role.DECODE, None, 4)
    assert info.event_sources[3] == EventSource(3, "tcp://[::]:7003")


@pytest.mark.parametrize(
    ("routes", "engine", "role"),
    [
        ({"/v1/models": listing("tensorrt_llm", "m")}, "trtllm", "aggregated"),
        ({"/server_info": {"disaggregated_params": {"ctx_dp_rank": 0}}}, "trtllm", None),
        ({"/get_server_info": {"disaggregation_mode": "null"}}, "sglang", "aggregated"),
        ({"/get_model_name": {"model_name": "m"}}, "lightllm", "aggregated"),
        ({"/v1/models": {"data": []}}, "openai", "aggregated"),
        ({"/server_info": "<html>", "/get_server_info": {"a": 1}}, "openai", "aggregated"),
        (VLLM | {"/v1/models": listing("an-imitator", "m")}, "openai", "aggregated"),
        ({}, "openai", "aggregated"),
    ],
)
async def test_engines_are_told_apart(routes, engine, role):
    info = await info_from(routes)
    assert (info.engine, info.role) == (engine, role)


async def test_a_lightllm_master_is_one_aggregated_worker_once_it_has_workers():
    arguments = {"run_mode": "pd_master", "model_dir": "/models/m", "max_req_total_len": 4096}
    master = {"/get_model_name": {"model_name": "m"}, "/get_server_info": arguments}
    assert await info_from(master) == EngineInfo(
        Engine.LIGHTLLM, Role.AGGREGATED, model="m", tokenizer="/models/m", max_model_len=4096
    )
    with pytest.raises(NoAnswer):
        await info_from(master | {"/readiness": 503})


@pytest.mark.parametrize(
    ("routes", "engine", "advice"),
    [
        ({"/v1/models": 401}, None, "--worker-api-key"),
        ({}, Engine.SGLANG, "--engine"),
        ({"/get_server_info": {"run_mode": "decode"}}, Engine.LIGHTLLM, "bridge"),
    ],
)
async def test_a_server_that_cannot_be_used_is_refused_with_advice(routes, engine, advice):
    with pytest.raises(DetectionError, match=advice) as caught:
        await info_from(routes, engine)
    assert not isinstance(caught.value, NoAnswer)


async def test_a_busy_or_absent_server_is_not_mistaken_for_a_plain_one():
    with pytest.raises(NoAnswer):
        await info_from({"/get_server_info": 503})
    async with control_client(None) as client:
        with pytest.raises(NoAnswer):
            await detect(client, f"http://127.0.0.1:{free_port()}")


WHOLE_ENGINES = {
    "vllm": VLLM,
    "sglang": sglang(),
    "trtllm": {
        "/v1/models": listing("tensorrt_llm", "m"),
        "/server_info": {"disaggregated_params": None},
        "/version": {"version": "1.2.0"},
    },
    "lightllm": {"/v1/models": listing("lightllm", "m"), "/get_model_name": {"model_name": "m"}},
}


@pytest.mark.parametrize("engine", WHOLE_ENGINES)
async def test_no_failure_of_any_route_is_taken_for_an_answer(engine):
    async with control_client(None) as client:
        with Server(WHOLE_ENGINES[engine]) as server:
            assert (await detect(client, server.url)).engine == engine
            for path, good in WHOLE_ENGINES[engine].items():
                for failure in (500, 408, 429, "", "<html>", '{"data": [{"id"', "null", "[]"):
                    server.routes[path] = failure
                    with pytest.raises(NoAnswer, match=path):
                        await detect(client, server.url)
                server.routes[path] = good


@pytest.mark.parametrize(
    "routes",
    [
        VLLM | {"/v1/models": {"data": []}},
        VLLM | {"/v1/models": 404},
        sglang() | {"/v1/models": {"data": []}},
        sglang() | {"/model_info": {}},
        {"/v1/models": 403},
        {"/server_info": '{"disaggregation_mode": "pre'},
    ],
)
async def test_an_engine_that_has_not_named_itself_is_asked_again(routes):
    with pytest.raises(NoAnswer):
        await info_from(routes)


@pytest.mark.parametrize("path", ["/server_info", "/tokenizer_info"])
async def test_a_failure_of_vllms_optional_routes_is_left_as_an_open_question(path):
    assert (await info_from(VLLM)).open_question is None
    assert path in (await info_from(VLLM | {path: 500}, role=Role.PREFILL)).open_question
    with pytest.raises(NoAnswer, match="--kv-connector"):
        await info_from(PLAIN_VLLM | {path: 500}, role=Role.PREFILL)


async def test_asking_again_fills_a_gap_and_loses_nothing_that_was_known(monkeypatch):
    monkeypatch.setattr(detection, "QUESTION_PAUSES", (0.0, 0.0))
    told = {"tokenizer_class": "T", "chat_template": "{{ own }}"}
    async with control_client(None) as client:
        with Server(VLLM | {"/server_info": 500, "/tokenizer_info": 503}) as server:
            detector = Detector(client, server.url, None, Hints(role=Role.PREFILL))
            info = await detector.detect()
            for answer in (told, 503):
                server.routes["/tokenizer_info"] = answer
                info = await detector.refresh(info)
                assert info.chat_template == "{{ own }}"
            server.routes["/version"] = 401
            with pytest.raises(NoAnswer):
                await detector.refresh(info)


@pytest.mark.parametrize("status", [422, 500])
async def test_a_plain_server_may_fail_on_routes_that_it_lacks(status):
    routes = {"/v1/models": listing("someone", "m"), "/server_info": status}
    assert (await info_from(routes)).engine is Engine.OPENAI


@pytest.mark.parametrize(
    ("command", "traits"),
    [
        (["vllm", "serve", "m"], {"revision": "main"}),
        (["sh", "-c", "vllm serve m --revision v2 $MORE"], {"revision": "v2"}),
        (["sh", "-c", 'vllm serve m --dtype $DTYPE --revision="$REV"'], {}),
        (["./start.sh"], {}),
    ],
)
async def test_a_command_tells_only_what_it_spells_out(command, traits):
    info = await info_from(VLLM, command=command)
    assert info.kv_traits == {"weights": "model", "cache_dtype": "auto"} | traits


async def test_sglangs_events_are_not_read_if_its_ranks_are_on_several_nodes():
    events = {"dp_size": 4, "kv_events_config": OLD_SGLANG["kv_events_config"]}
    assert len((await info_from(sglang(nnodes=1, **events))).event_sources) == 4
    assert (await info_from(sglang(nnodes=2, **events))).event_sources == ()


async def test_sglangs_other_templates_have_their_stops(tmp_path):
    (own := tmp_path / "own.json").write_text('{"name": "own", "stop_str": "END"}')
    for name, stops in ((str(own), ("END",)), ("gemma-it", ("<end_of_turn>",)), ("gemma", ())):
        assert (await info_from(sglang(chat_template=name))).template_stops == stops


async def test_only_a_plain_server_that_the_user_has_named_needs_no_list():
    named = {"overrides": {"model": "m"}}
    assert (await info_from({"/v1/models": 500}, **named)).engine is Engine.OPENAI
    with pytest.raises(NoAnswer):
        await info_from(VLLM | {"/v1/models": 500}, **named)


@pytest.mark.parametrize(
    ("owner", "model", "names"),
    [
        ("vllm", None, ("a", ("b", "c"))),
        ("vllm", "b", ("b", ("a", "c"))),
        ("vllm", "mine", ("mine", ())),
        ("someone", None, ("a", ("b", "c"))),
        ("someone", "b", ("b", ())),
    ],
)
async def test_every_listed_name_is_recorded_unless_the_user_names_the_model(owner, model, names):
    routes = {"/v1/models": listing(owner, "a", "b", "c", "b", adapters=["sql", "x:y"])}
    info = override(await info_from(routes), {"model": model} if model else {})
    assert (info.model, info.aliases, info.adapters) == (*names, ("sql", "x:y"))


async def test_a_refresh_follows_sglangs_adapters_and_weights_and_keeps_its_name():
    async with control_client(None) as client:
        with Server(sglang()) as server:
            before = await detect(client, server.url)
            server.routes["/v1/models"] = listing("sglang", "/models/new", adapters=["sql"])
            server.routes["/model_info"] |= {"model_path": "/models/new", "weight_version": "2"}
            after = await refresh(client, server.url, before)
            assert (after.model, after.aliases, after.adapters) == ("m", ("/models/new",), ("sql",))
            assert after.kv_traits == {"weights": "/models/new", "weight_version": "2"}
            assert server.asked["/server_info"] == 1
            for no_news in (404, {"data": []}):
                server.routes |= {"/v1/models": no_news, "/model_info": 404}
                assert await refresh(client, server.url, after) == after


async def test_a_plain_server_keeps_its_model_when_its_list_is_reordered():
    async with control_client(None) as client:
        with Server({"/v1/models": listing("someone", "a", "b")}) as server:
            info = await detect(client, server.url)
            server.routes["/v1/models"] = listing("someone", "b", "a")
            assert await refresh(client, server.url, info) == info


@pytest.fixture
def template(tmp_path):
    (path := tmp_path / "own.jinja").write_text("{{ x }}\\n!\n")
    return path


async def test_sglangs_template_is_read_from_the_file_that_it_names(template):
    defaults = {"enable_thinking": False}
    routes = sglang(chat_template=str(template), default_chat_template_kwargs=defaults)
    info = await info_from(routes)
    assert (info.chat_template, info.template_defaults) == (template.read_text(), defaults)
    for unknowable in ("chatml", "/elsewhere/own.jinja", __file__):
        assert (await info_from(sglang(chat_template=unknowable))).chat_template is None


async def test_vllms_template_comes_from_its_route_or_from_its_command(template, tmp_path):
    text, defaults = template.read_text(), {"a": 1}
    config = tmp_path / "vllm.yaml"
    config.write_text(f"chat_template: {template}\ndefault-chat-template-kwargs:\n  a: 1")
    for command in (
        ["--chat-template", str(template), "--default-chat-template-kwargs", '{"a": 1}'],
        [f"--chat_template={text}", "--default-chat-template-kwargs.a", "1"],
        [
            "sh",
            "-c",
            f"vllm --chat-template {template} --default-chat-template-kwargs '{{\"a\":1}}'",
        ],
        ["--config", str(config)],
    ):
        info = await info_from(PLAIN_VLLM, command=command)
        assert (info.chat_template, info.template_defaults) == (text, defaults), command
    unknowable = ["--chat-template", "chatml.jinja", "--default-chat-template-kwargs", "$X"]
    info = await info_from(PLAIN_VLLM, command=unknowable)
    assert (info.chat_template, info.template_defaults) == (None, {})
    told = {"/tokenizer_info": {"tokenizer_class": "T", "chat_template": "{{ told }}"}}
    assert (await info_from(PLAIN_VLLM | told, command=unknowable)).chat_template == "{{ told }}"


def vllm_with(**labels):
    metrics = VLLM["/metrics"]
    for name, (old, new) in labels.items():
        metrics = metrics.replace(f',{name}="{old}"', f',{name}="{new}"')
    return VLLM | {"/metrics": metrics}


@pytest.mark.parametrize(
    ("one", "other", "pairs"),
    [
        (VLLM, VLLM | {"/v1/models": listing("vllm", "smol", root="other")}, False),
        (VLLM, vllm_with(cache_dtype=("auto", "fp8")), False),
        (VLLM, vllm_with(num_gpu_blocks=(45, 90)), True),
        (VLLM, VLLM | {"/metrics": 404}, True),
        (sglang(), sglang(model_path="/models/other"), False),
        (sglang(), sglang() | {"/model_info": {"weight_version": "2"}}, False),
        (sglang(kv_cache_dtype="auto"), sglang(kv_cache_dtype="fp8_e4m3"), False),
        (sglang(dtype="half"), sglang(dtype="bfloat16"), False),
        (sglang(dtype="half"), sglang(dtype="float16"), True),
        (sglang(dtype="auto"), sglang(dtype="float16"), False),
        (sglang(revision=None), sglang(revision="v2"), False),
        (sglang(revision=None), sglang(revision="main"), True),
        (sglang(quantization=None), sglang(quantization="fp8"), False),
        (sglang(tp_size=1), sglang(tp_size=4, model_path="/models/m/"), True),
    ],
)
async def test_workers_pair_unless_their_weights_or_cache_formats_differ(one, other, pairs):
    def worker(info, **fields):
        return info.worker(id="w", url="http://h:1", role=Role.PREFILL, **fields)

    infos = [await info_from(routes) for routes in (one, other)]
    first, second = map(worker, infos)
    assert first.pairs_with(second) == second.pairs_with(first) == pairs
    assert worker(infos[0], kv_traits={}).pairs_with(second)  # As release 0.1.0 writes it.
    first, second = (worker(override(info, {"pairing": "mine"})) for info in infos)
    assert first.pairs_with(second)


@pytest.mark.parametrize("ranks", [(2, 3), (3,)])
async def test_a_second_vllm_nodes_ranks_are_counted_from_zero(ranks):
    publishers = {rank: {"endpoint": f"tcp://*:{5557 + rank}"} for rank in ranks}
    metrics = "".join(f'vllm:cache_config_info{{engine="{rank}"}} 1.0\n' for rank in ranks)
    expected = tuple(EventSource(n, f"tcp://*:{5557 + rank}") for n, rank in enumerate(ranks))
    info = await info_from(VLLM | {"/kv_event_sources": publishers, "/metrics": metrics})
    assert (info.dp_ranks, info.event_sources) == (len(ranks), expected)
    older = await info_from(VLLM | {"/kv_event_sources": 404, "/metrics": metrics})
    assert sources_by_rank("tcp://*:5557", None, older.dp_ranks, older.first_rank) == expected
