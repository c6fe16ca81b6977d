import sys

import pytest
from click.testing import CliRunner

from muster.cli import main
from proxy.telemetry.otlp import Endpoint
from tests.harness import free_port
from tests.proxy.telemetry.receiver import Receiver, attributes

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
CLIENT_SPAN = "00f067aa0ba902b7"
BODY = {"model": "simulated", "prompt": "a confidential prompt", "max_tokens": 5, "stream": True}
ERROR = 2  # OTLP's status code.


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def pair(module_cluster):
    return module_cluster.add_pair()


@pytest.fixture(scope="module")
def proxy(module_cluster, pair, receiver):
    prompt_exports = {"OTEL_BSP_SCHEDULE_DELAY": "50"}
    return module_cluster.add_proxy("--otlp-endpoint", receiver.http_url, env=prompt_exports)


def headers_at(worker) -> dict:
    return [r for r in worker.stats()["requests"] if r["path"] == "/v1/completions"][-1]["headers"]


def test_the_phases_of_a_request_join_the_clients_trace_and_so_do_workers(proxy, pair, receiver):
    sent = {
        "traceparent": f"00-{TRACE_ID}-{CLIENT_SPAN}-01",
        "tracestate": "vendor=1",
        "x-request-id": "order: 17",
    }
    root, phases = receiver.trace_of(proxy.post("/v1/completions", BODY, headers=sent))

    assert (root.trace_id.hex(), root.parent_span_id.hex()) == (TRACE_ID, CLIENT_SPAN)
    assert list(phases) == ["queue", "prefill", "decode"]
    starts = [span.start_time_unix_nano for span in phases.values()]
    ends = [span.end_time_unix_nano for span in phases.values()]
    assert [*starts, root.end_time_unix_nano] == [root.start_time_unix_nano, *ends]
    assert all(start < end for start, end in zip(starts, ends, strict=True))
    assert attributes(root)["muster.output_events"] == 5

    passed_on = sent | {"traceparent": f"00-{TRACE_ID}-{root.span_id.hex()}-01"}
    for worker, phase in zip(pair, ("prefill", "decode"), strict=True):
        assert attributes(phases[phase])["muster.worker"] == worker.id
        assert passed_on.items() <= headers_at(worker).items()
    assert "confidential" not in str(receiver.exports)


def test_a_malformed_parent_starts_a_new_trace(proxy, pair, receiver):
    answer = proxy.post("/v1/completions", BODY, headers={"traceparent": b"caf\xe9"})
    root, _ = receiver.trace_of(answer)
    assert root.parent_span_id == b""
    assert headers_at(pair[1])["traceparent"].startswith(f"00-{root.trace_id.hex()}-")


def test_a_trace_that_the_client_does_not_sample_is_passed_on_but_not_sent(proxy, pair, receiver):
    unsampled = "1" * 32
    proxy.post("/v1/completions", BODY, headers={"traceparent": f"00-{unsampled}-{CLIENT_SPAN}-00"})
    _, trace_id, _, flags = headers_at(pair[1])["traceparent"].split("-")
    assert (trace_id, flags) == (unsampled, "00")

    receiver.trace_of(proxy.complete())  # Spans are sent in order.
    assert unsampled not in {span.trace_id.hex() for span in receiver.spans()}


def test_a_failed_request_is_marked_and_names_its_faults(proxy, pair, receiver):
    pair[0].inject(status=500)
    answer = proxy.complete()
    pair[0].inject()

    root, phases = receiver.trace_of(answer)
    assert root.status.code == ERROR
    assert attributes(root)["http.response.status_code"] == answer.status_code
    assert f"{pair[0].id}: error" in attributes(root)["muster.faults"]
    assert list(phases) == ["queue", "prefill"]


def test_the_last_spans_are_sent_at_shutdown_here_by_grpc(module_cluster, pair, receiver):
    flags = ("--otlp-endpoint", receiver.grpc_url, "--shutdown-delay", 0)
    proxy = module_cluster.add_proxy(*flags, env={"OTEL_BSP_SCHEDULE_DELAY": "600000"})
    answer = proxy.complete()
    assert proxy.process.terminate() == 0
    assert list(receiver.trace_of(answer)[1]) == ["queue", "prefill", "decode"]


def test_a_dead_collector_fails_neither_requests_nor_shutdown(module_cluster, pair):
    flags = ("--otlp-endpoint", f"127.0.0.1:{free_port()}", "--shutdown-delay", 0)
    proxy = module_cluster.add_proxy(*flags, env={"OTEL_EXPORTER_OTLP_TIMEOUT": "600"})
    assert proxy.complete().is_success
    assert proxy.process.terminate() == 0


@pytest.mark.parametrize(
    ("text", "url", "grpc"),
    [
        ("collector", "http://collector:4318/v1/traces", False),
        ("http://[::1]:4318/", "http://[::1]:4318/v1/traces", False),
        ("https://collector/otlp/traces", "https://collector/otlp/traces", False),
        ("grpc://collector", "http://collector:4317", True),
        ("collector:4317", "http://collector:4317", True),
        ("https://collector:4317", "https://collector:4317", True),
    ],
)
def test_an_endpoints_url_chooses_its_protocol(text, url, grpc):
    assert Endpoint.parse(text) == Endpoint(url, grpc)


def test_opentelemetrys_variable_overrules_the_port(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc")
    assert Endpoint.parse("https://collector:443") == Endpoint("https://collector:443", True)


@pytest.mark.parametrize("text", ["", "ftp://collector", "collector:port", "http://me:key@host"])
def test_an_unusable_endpoint_is_refused(text):
    with pytest.raises(ValueError, match=r"OTLP|Port"):
        Endpoint.parse(text)


def test_a_missing_extra_is_named(monkeypatch, receiver):
    monkeypatch.setitem(sys.modules, "proxy.telemetry.export", None)
    monkeypatch.setattr("muster.logs.configure", lambda *_: None)
    result = CliRunner().invoke(main, ["proxy", "--otlp-endpoint", receiver.http_url])
    assert result.exit_code == 2
    assert "pip install '.[otlp]'" in result.output
