"""A real model's KV cache travels between workers, and the answer is none the worse."""

import pytest

from devengine import DEFAULT_MODEL
from devengine.download import DownloadFailed, download
from tests.harness import Route, Service, free_port, muster
from tests.muster.up.local import START_TIMEOUT, Up

pytestmark = pytest.mark.timeout(900)  # The first run downloads 270 MB.

GREEDY = {"model": DEFAULT_MODEL, "temperature": 0, "max_tokens": 10}
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
MAX_CONNECTIONS = 40  # The kernel picks a replica for each; all going to one is 2 in a trillion.


@pytest.fixture
def model():
    try:
        return download(DEFAULT_MODEL)
    except DownloadFailed as error:
        pytest.skip(str(error))


def chat(client):
    response = client.chat.completions.with_raw_response.create(messages=MESSAGES, **GREEDY)
    return response, response.parse().choices[0].message.content


def completion(client):
    response = client.completions.with_raw_response.create(prompt="Once upon a", **GREEDY)
    return response, response.parse().choices[0].text


def streamed_chat(client):
    stream = client.chat.completions.create(messages=MESSAGES, stream=True, **GREEDY)
    return stream.response, "".join(c.delta.content or "" for part in stream for c in part.choices)


def streamed_completion(client):
    stream = client.completions.create(prompt="Once upon a", stream=True, **GREEDY)
    return stream.response, "".join(c.text for part in stream for c in part.choices)


def from_both_replicas(up, ask):
    """Yields the answers on new connections, until each replica has given one."""
    replicas = set()
    for _ in range(MAX_CONNECTIONS):
        response, text = ask(up.openai())
        yield response, text
        replicas.add(response.headers["x-muster-replica"])
        if len(replicas) == 2:
            return
    pytest.fail("only one replica answers on the shared port")


@pytest.mark.usefixtures("model")
def test_both_replicas_give_the_text_of_one_worker_alone(tmp_path, spawn):
    port = free_port()
    alone = Service(f"http://127.0.0.1:{port}", spawn(muster("devengine", "--port", port)))
    alone.wait_healthy(START_TIMEOUT)
    asks = (chat, completion, streamed_chat, streamed_completion)
    expected = {ask: ask(alone.openai())[1] for ask in asks}
    alone.process.close()
    assert "Paris" in expected[chat]

    with Up(tmp_path) as up:
        for ask in asks:
            for response, text in from_both_replicas(up, ask):
                assert text == expected[ask]
                assert Route.of(response).context
        decode = Service(up.member_url("generation-1"), up.process)
        stats = decode.get("/dev/stats").json()
        assert stats["tokens_received"] > 0
        assert stats["tokens_computed"] == 0
