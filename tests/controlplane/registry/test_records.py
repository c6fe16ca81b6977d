import json
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controlplane.capabilities import Engine
from controlplane.registry.records import Malformed, decode_worker, encode_worker
from controlplane.workers import Role, Source, State, Worker
from tests.controlplane.props import cluster_record, stock_record

URL = "http://10.0.0.5:8001"
OURS = Worker(
    id="w",
    url=URL,
    role=Role.DECODE,
    model="Llama",
    engine=Engine.SGLANG,
    state=State.DRAINING,
    labels={"zone": "é"},
)


def ours(**fields):
    return json.dumps(json.loads(encode_worker(OURS)) | fields).encode()


def test_our_record_reads_back_and_has_what_a_stock_proxy_reads():
    assert decode_worker("trtllm/w", ours(from_a_later_version=[1])) == OURS
    stock_fields = {"url": URL, "server_role": "GENERATION", "model": "Llama"}
    assert stock_fields.items() <= json.loads(encode_worker(OURS)).items()


def test_a_stock_record_is_read():
    assert decode_worker("trtllm/gpu-1-2", stock_record(URL, signature="sha256=0")) == Worker(
        id="gpu-1-2", url=URL, role=Role.PREFILL, model="Llama", version="1.2.0", source="stock"
    )


def test_server_type_is_preferred_to_server_role_as_upstream_does():
    record = stock_record(URL, server_type="generation")
    assert decode_worker("trtllm/w", record).role is Role.DECODE


@pytest.mark.parametrize(
    ("key", "url", "expected"),
    [
        ("w", "10.0.0.5:8001/", URL),
        ("w", "http://[::1]:8001", "http://[::1]:8001"),
        ("gpu-7-4711-1772360130123", "http://0.0.0.0:8001", "http://gpu-7:8001"),
        (f"{socket.gethostname()}-1-2", "http://0.0.0.0:8001", "http://127.0.0.1:8001"),
    ],
)
def test_a_stock_url_is_made_one_that_can_be_reached(key, url, expected):
    assert decode_worker(f"trtllm/{key}", stock_record(url)).url == expected


def test_a_disagg_cluster_record_is_read():
    worker = decode_worker("/trtllm-disagg//workers/GEN-::1:80-1", cluster_record("::1", 80, 1))
    assert worker == Worker(
        id="GEN-::1:80-1", url="http://[::1]:80", role=Role.DECODE, source=Source.CLUSTER
    )


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("trtllm/w", b"\xff", "not a JSON object"),
        ("trtllm/w", b'{"a":' + b"[" * 30_000, "not a JSON object"),
        ("trtllm/w", b" " * 70_000, "longer than"),
        ("trtllm/w", stock_record(None), "no url"),
        ("trtllm/w", stock_record("http://host:99999"), "not a URL"),
        ("trtllm/w", stock_record("http://user:word@host"), "must not hold"),
        ("trtllm/w", stock_record(URL, "MM_ENCODER"), "role"),
        ("trtllm/w", ours(schema=2), "schema is 2"),
        ("trtllm/w", ours(engine="unheard-of"), "engine"),
        ("trtllm/w", ours(dp_ranks=10**9), "dp_ranks"),
        ("trtllm/w\r\nx-forged: 1", ours(), "an id is"),
        ("/trtllm-disagg//workers/w", cluster_record("", 0), "no usable host"),
        ("/trtllm-disagg//workers/w", cluster_record("host", 80, role=2), "role of 0 or 1"),
    ],
    ids=lambda parameter: repr(parameter)[:24],
)
def test_a_malformed_record_is_refused_with_the_cause(key, value, cause):
    with pytest.raises(Malformed, match=cause):
        decode_worker(key, value)


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from(["trtllm/w", "/trtllm-disagg//workers/w"]),
    st.sampled_from([ours(), stock_record(URL), cluster_record("host", 80)]),
    st.dictionaries(
        st.sampled_from(["schema", "url", "server_role", "model", "labels", "host", "port"]),
        st.recursive(st.none() | st.integers() | st.text("a:[]/%0 \n"), st.lists, max_leaves=3),
    ),
)
def test_any_damage_gives_a_worker_that_can_be_written_again_or_a_refusal(key, value, damage):
    try:
        worker = decode_worker(key, json.dumps(json.loads(value) | damage).encode())
    except Malformed:
        return
    assert decode_worker("trtllm/w", encode_worker(worker)) == worker
