import pytest
from starlette.responses import PlainTextResponse

from controlplane.net import serving
from controlplane.tasks import alongside


async def status_of(path, headers, *, secret):
    sock = serving.bind("127.0.0.1", 0)
    port = sock.getsockname()[1]
    headers = {name: value.format(port=port) for name, value in headers.items()}
    async with (
        alongside(serving.serve(PlainTextResponse("ok"), sock, secret=secret)),
        serving.control_client(None) as client,
    ):
        return (await client.post(f"http://127.0.0.1:{port}{path}", headers=headers)).status_code


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/health", {}, 200),
        ("/drain", {}, 401),
        ("/drain", {"authorization": "Bearer wrong"}, 401),
        ("/drain", {"authorization": "Bearer right"}, 200),
    ],
)
async def test_a_secret_guards_all_but_health(path, headers, status):
    assert await status_of(path, headers, secret="right") == status


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"origin": "http://127.0.0.1:{port}"}, 200),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://["}, 403),
        ({"origin": "http://site.example:{port}", "host": "site.example:{port}"}, 403),
    ],
)
async def test_without_a_secret_only_its_own_pages_may_call_a_listener(headers, status):
    assert await status_of("/drain", headers, secret=None) == status


def test_a_port_that_is_taken_is_named():
    with serving.bind("::1", 0) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(serving.ListenError, match=rf"\[::1\]:{port}.*in use"):
            serving.bind("::1", port)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "10.1.2.3", "gpu-7"])
def test_a_listener_beyond_loopback_needs_a_secret(host):
    serving.require_secret(host, "secret")
    with pytest.raises(serving.ListenError, match="--cluster-secret"):
        serving.require_secret(host, None)


def test_what_is_bound_is_advertised_unless_a_flag_says_otherwise():
    assert serving.advertised_host("::1", None) == "::1"
    assert serving.advertised_host("0.0.0.0", "gpu-7") == "gpu-7"
