"""Requests on a worker that answers no canary. It may be wedged, or its batch may be full."""

import threading
from contextlib import ExitStack

import pytest

from tests.harness import wait_until
from tests.proxy.lifecycle.test_judgement import IMPATIENT, is_canary
from tests.proxy.scripted import DONE, FOR_EVER, Scripted, Status, answer, token
from tests.proxy.streams import open_request, read_all


def requests_at(worker):
    return sum(b'"long"' in body for body in worker.received)


def assert_nothing_is_held(proxy):
    def held():
        state = proxy.state()
        booked = sum(worker["requests"] for worker in state["routing"]["workers"].values())
        return state["requests"], state["buffered_bytes"], booked

    wait_until(lambda: held() == (0, 0, 0))


@pytest.mark.parametrize("refuses", [False, True], ids=["queues", "refuses"])
@pytest.mark.parametrize("elsewhere", [False, True], ids=["alone", "beside a slower one"])
def test_a_worker_whose_batch_is_full_loses_no_answer(cluster, refuses, elsewhere):
    """Two long answers take both of its slots, so that no canary gets through."""
    proxy, finish = cluster.add_proxy(*IMPATIENT), threading.Event()

    def script(body):
        if is_canary(body) and refuses:
            return [Status(429), "full"]
        return [finish, answer("first")]

    with Scripted(script) as full, Scripted(lambda _: [FOR_EVER]) as other:
        full.join(cluster)
        sockets = [open_request(proxy, "long", max_tokens=1000) for _ in "ab"]
        wait_until(lambda: len(full.received) >= 2)
        if elsewhere:
            other.join(cluster)
            wait_until(lambda: len(other.received) >= 2, "copies to start")
        else:
            wait_until(lambda: len(full.received) >= 2 + 3, "canaries to go unanswered")
        finish.set()
        assert all('"first"' in read_all(sock) for sock in sockets)
        assert requests_at(full) == 2
        assert_nothing_is_held(proxy)


@pytest.mark.parametrize(
    "record", [{"server_role": "CONTEXT"}, {"server_role": "GENERATION"}], ids=str
)
def test_a_worker_that_could_not_serve_a_request_is_no_reason_to_move_it(cluster, record):
    proxy, finish = cluster.add_proxy(*IMPATIENT), threading.Event()

    def script(body):
        whole = [token("first", "stop"), DONE] if body.get("stream") else [answer("first")]
        return [Status(429), "full"] if is_canary(body) else [finish, *whole]

    with Scripted(script) as full, Scripted(script) as without_partner:
        full.join(cluster)
        without_partner.join(cluster, **record)
        sockets = [open_request(proxy, "long", max_tokens=30, stream=s) for s in (False, True)]
        wait_until(lambda: len(full.received) >= 2 + 24, "three rounds of canaries")
        finish.set()
        assert all('"first"' in read_all(sock) for sock in sockets)
        assert requests_at(full) == 2


def test_a_copy_that_is_turned_away_is_tried_again(cluster):
    proxy, refusals = cluster.add_proxy(*IMPATIENT), [[Status(429), "busy"]] * 4
    with (
        Scripted(lambda _: [FOR_EVER]) as wedged,
        Scripted(lambda _: refusals.pop() if refusals else [answer("elsewhere")]) as other,
    ):
        wedged.join(cluster)
        sock = open_request(proxy, "long", max_tokens=1000)
        wait_until(lambda: requests_at(wedged))
        other.join(cluster)
        wait_until(lambda: requests_at(other) == 5, timeout=20)  # Sooner than it is overdue.
        assert '"elsewhere"' in read_all(sock)


def test_a_stream_keeps_its_place_when_the_other_worker_has_refused_it(cluster):
    proxy, finish = cluster.add_proxy(*IMPATIENT), threading.Event()
    busy = [Status(429), "busy"]
    with (
        Scripted(lambda b: busy if is_canary(b) else [finish, token("a", "stop"), DONE]) as full,
        Scripted(lambda _: busy) as other,
    ):
        full.join(cluster)
        other.join(cluster)
        sockets = []
        while not requests_at(other):  # Routing takes turns.
            sockets.append(open_request(proxy, "long", stream=True))
            wait_until(lambda: requests_at(full) == len(sockets))
        wait_until(lambda: len(full.received) >= 24, "three rounds of canaries")
        finish.set()
        assert "[DONE]" in read_all(sockets[-1])
        assert requests_at(other) <= len(sockets)


@pytest.mark.parametrize("retries", [0, 3], ids=["no retry is left", "the other has failed it"])
def test_a_stream_keeps_its_place_when_a_move_would_lose_it(cluster, retries):
    proxy = cluster.add_proxy(*IMPATIENT, "--max-retries", retries)
    fail, finish, busy = threading.Event(), threading.Event(), [Status(429), "busy"]
    with (
        Scripted(lambda b: busy if is_canary(b) else [finish, token("a", "stop"), DONE]) as full,
        Scripted(lambda _: [fail, Status(500), "oops"]) as broken,
    ):
        first, second = (broken, full) if retries else (full, broken)
        first.join(cluster)
        sock = open_request(proxy, "long", stream=True)
        wait_until(lambda: requests_at(first))
        second.join(cluster)
        fail.set()
        wait_until(lambda: len(full.received) >= 24, "three rounds of canaries")
        finish.set()
        assert '"a"' in read_all(sock)


def test_a_stuck_stream_returns_to_a_worker_that_failed_it_once_its_first_token_is_late(cluster):
    proxy, fail = cluster.add_proxy(*IMPATIENT, "--first-token-timeout", 3), threading.Event()
    errors = [[fail, Status(500), "oops"]]
    with (
        Scripted(lambda _: [FOR_EVER]) as wedged,
        Scripted(lambda _: errors.pop() if errors else [token("fine", "stop"), DONE]) as other,
    ):
        other.join(cluster)
        sock = open_request(proxy, "long", stream=True)
        wait_until(lambda: requests_at(other))
        wedged.join(cluster)
        fail.set()
        assert '"fine"' in read_all(sock)
        assert requests_at(wedged) == 1


def test_a_copy_that_fails_before_it_is_turned_away_counts_as_a_retry(cluster):
    proxy = cluster.add_proxy(*IMPATIENT)
    with (
        Scripted(lambda _: [FOR_EVER]) as wedged,
        Scripted(lambda _: [Status(500), "oops"]) as failing,
        Scripted(lambda _: [Status(429), "busy"]) as busy,
    ):
        wedged.join(cluster)
        with open_request(proxy, "long", max_tokens=1000):
            wait_until(lambda: requests_at(wedged))
            failing.join(cluster)
            busy.join(cluster)
            wait_until(lambda: len(wedged.received) >= 7, "six rounds of canaries", timeout=30)
            assert 1 <= requests_at(failing) <= 3


def test_copies_that_are_turned_away_leave_other_requests_their_retries(cluster):
    proxy, refused = cluster.add_proxy(*IMPATIENT), set()

    def refuse_copies_and_first_tries(body):
        if body["prompt"] != "long" and body["prompt"] in refused:
            return [answer("fine")]
        refused.add(body["prompt"])
        return [Status(429), "busy"]

    with ExitStack() as stack:
        wedged = stack.enter_context(Scripted(lambda _: [FOR_EVER]))
        others = [stack.enter_context(Scripted(refuse_copies_and_first_tries)) for _ in range(2)]
        wedged.join(cluster)
        for _ in range(60):
            stack.enter_context(open_request(proxy, "long", max_tokens=1000))
        wait_until(lambda: requests_at(wedged) == 60)
        for other in others:
            other.join(cluster)
        wait_until(lambda: sum(map(requests_at, others)) > 360, "the reserve to go", timeout=30)
        sockets = [open_request(proxy, f"short {n}", max_tokens=5) for n in range(20)]
        assert all('"fine"' in read_all(sock) for sock in sockets)


def test_no_copy_goes_to_the_decode_worker_that_is_stuck(cluster):
    proxy = cluster.add_proxy(*IMPATIENT)
    with ExitStack() as stack:
        *prefills, stuck = (stack.enter_context(Scripted(lambda _: [FOR_EVER])) for _ in range(3))
        for worker in (*prefills, stuck):
            role = "GENERATION" if worker is stuck else "CONTEXT"
            worker.join(cluster, engine="sglang", server_role=role)
        for _ in prefills:
            stack.enter_context(open_request(proxy, "long", max_tokens=1000))
        wait_until(lambda: proxy.state()["routing"]["workers"][stuck.id]["breaker"] == "open")
        assert requests_at(stuck) == 2


def test_a_copy_runs_on_when_the_first_worker_dies(cluster):
    proxy, die, finish = cluster.add_proxy(*IMPATIENT), threading.Event(), threading.Event()
    with (
        Scripted(lambda _: [die]) as wedged,
        Scripted(lambda body: [answer("a")] if is_canary(body) else [finish, answer("b")]) as other,
    ):
        wedged.join(cluster)
        sock = open_request(proxy, "long", max_tokens=1000)
        wait_until(lambda: requests_at(wedged))
        other.join(cluster)
        wait_until(lambda: requests_at(other))
        die.set()
        wait_until(lambda: not proxy.state()["routing"]["workers"][wedged.id]["requests"])
        finish.set()
        assert other.id in read_all(sock).partition("x-muster-route")[2]
        assert requests_at(other) == 1
        assert_nothing_is_held(proxy)


@pytest.mark.parametrize("first_dies", [False, True])
def test_a_client_that_leaves_ends_the_copy_too(cluster, first_dies):
    proxy, die = cluster.add_proxy(*IMPATIENT), threading.Event()
    with (
        Scripted(lambda _: [die]) as wedged,
        Scripted(lambda body: [answer("a")] if is_canary(body) else [FOR_EVER]) as other,
    ):
        wedged.join(cluster)
        with open_request(proxy, "long", max_tokens=1000):
            wait_until(lambda: requests_at(wedged))
            other.join(cluster)
            wait_until(lambda: requests_at(other))
            if first_dies:
                die.set()
                wait_until(lambda: not proxy.state()["routing"]["workers"][wedged.id]["requests"])
        assert_nothing_is_held(proxy)
        die.set()


def test_stuck_requests_that_fill_the_proxy_are_rescued_too(cluster):
    proxy = cluster.add_proxy(*IMPATIENT, under=("prlimit", "--nofile=256"))
    with (
        Scripted(lambda _: [FOR_EVER]) as wedged,
        Scripted(lambda _: [answer("elsewhere")]) as other,
        ExitStack() as sockets,
    ):
        wedged.join(cluster)
        sent = []
        while not proxy.state()["troubles"]:
            sent.append(sockets.enter_context(open_request(proxy, "long", max_tokens=1000)))
        stuck = proxy.state()["requests"]
        other.join(cluster)
        # Being cut as overdue would take longer than this waits.
        wait_until(lambda: not proxy.state()["requests"], timeout=20)
        assert sum('"elsewhere"' in read_all(sock) for sock in sent) >= stuck > 60
        assert_nothing_is_held(proxy)
