"""The KV event streams of SGLang and vLLM."""

import itertools

import msgspec
import pytest
import zmq

from tests.harness import free_port, wait_until

RECEIVE_MILLISECONDS = 30_000


@pytest.fixture
def socket():
    prefill, sockets = zmq.Context(), []

    def make(kind):
        sockets.append(prefill.socket(kind))
        sockets[-1].rcvtimeo = RECEIVE_MILLISECONDS
        return sockets[-1]

    yield make
    prefill.destroy(linger=0)


def replay(socket, port, start=0):
    """Each reply's frames, without the end marker."""
    dealer = socket(zmq.DEALER)
    dealer.connect(f"tcp://127.0.0.1:{port}")
    dealer.send_multipart([b"", start.to_bytes(8)])
    replies = iter(dealer.recv_multipart, None)
    return list(itertools.takewhile(lambda frames: frames[-2] != b"\xff" * 8, replies))


def join(subscriber, worker, **body):
    """Subscribing takes a moment, so cause events until one arrives. Gives the last number."""
    subscriber.subscribe(b"")
    tokens = itertools.count(1000)

    def arrived():
        worker.complete(prompt=[next(tokens)] * 32, max_tokens=1, **body)
        return subscriber.poll(100)

    wait_until(arrived)
    last = next(tokens) - 1
    while True:
        _, number, payload = subscriber.recv_multipart()
        if last in msgspec.msgpack.decode(payload)[1][0]["token_ids"]:
            return int.from_bytes(number)


def test_vllm_connects_and_replays_a_dropped_event(devengine, socket):
    subscriber, endpoint = socket(zmq.SUB), f"tcp://127.0.0.1:{free_port()}"
    subscriber.bind(endpoint)
    worker = devengine(f"--engine vllm --kv-events-endpoint {endpoint}")
    source = worker.get("/kv_event_sources").json()["0"]
    assert source["endpoint"] == endpoint
    last = join(subscriber, worker)

    worker.inject(drop_kv_events=1)
    worker.complete(prompt=[1] * 32, max_tokens=1, cache_salt="pepper")
    worker.post("/reset_prefix_cache")
    topic, number, payload = subscriber.recv_multipart()
    assert (topic, int.from_bytes(number)) == (b"kv", last + 2)
    assert msgspec.msgpack.decode(payload)[1] == [{"type": "AllBlocksCleared"}]

    dropped, _ = replay(socket, source["replay_endpoint"].rpartition(":")[2], last + 1)
    [stored] = msgspec.msgpack.decode(dropped[3])[1]
    assert (stored["token_ids"], stored["extra_keys"]) == ([1] * 32, [["pepper"]])


def test_sglang_publishes_each_rank_on_its_own_port_and_can_restart(devengine, socket):
    worker = devengine("--engine sglang --dp-size 2")
    ports = worker.get("/server_info").json()["kv_events"]
    subscriber = socket(zmq.SUB)
    subscriber.connect(f"tcp://127.0.0.1:{ports['endpoint_port_base'] + 1}")
    join(subscriber, worker, routed_dp_rank=1)
    assert replay(socket, ports["replay_endpoint_port_base"]) == []

    worker.inject(restart_kv_events=True)
    worker.complete(prompt=[1] * 64, max_tokens=1, routed_dp_rank=1)
    _, number, payload = subscriber.recv_multipart()
    _, [stored], rank = msgspec.msgpack.decode(payload)
    assert (int.from_bytes(number), rank, len(stored["block_hashes"])) == (0, 1, 2)


def test_old_sglang_sends_a_tagged_array_for_each_page(devengine, socket):
    port = free_port()
    worker = devengine(f"--engine sglang --release 0.5.4 --block-size 1 --kv-replay-port {port}")
    worker.complete(prompt=[7, 7], max_tokens=1)
    [[_, _, payload]] = replay(socket, port)
    first, second = msgspec.msgpack.decode(payload)[1]
    assert first == ["BlockStored", first[1], None, [7], 1, None]
    assert second[1] == first[1], "the hash covers only the page's own tokens"
