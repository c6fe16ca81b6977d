"""Requests leave a worker whose drain has a deadline, and none is put at risk for that."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from random import Random

import pytest

from devengine.simulated import expected_text
from tests.harness import Route, wait_until
from tests.proxy.cutter import Cutter
from tests.proxy.leaving import Notice, requests_on, set_state, total
from tests.proxy.lifecycle.test_turns import CALLING, PARSERS, QUESTIONS
from tests.proxy.sdk_turns import by_chat, by_messages, by_responses
from tests.proxy.streams import HELLO, PROMPTS, Stream, ask, stream, text_of

PAIRS = {"context": 1, "generation": 2}
WHOLE = {"aggregated": 2}


@pytest.fixture
def cast(stage):
    with ExitStack() as cutters:

        def cast(engine="vllm", counts=WHOLE, flags=()):
            record = {"reasoning_logprobs": engine == "sglang" and bool(flags)}
            *_, other, leaving = stage.cast(engine, flags=flags, record=record, **counts)
            cutter = cutters.enter_context(Cutter(leaving.url))
            stage.move(leaving, cutter.url)
            return Notice(stage.cluster, stage.proxy, cutter, leaving, other)

        yield cast


@pytest.fixture
def since(proxy):
    """How much a counter has grown during the test."""
    before = {name: total(proxy, name) for name in ("moves", "worker_faults", "retries")}
    return lambda name: total(proxy, name) - before[name]


def obstacles(proxy):
    return proxy.process.log.count("stays on a worker that is leaving")


def until_it_stays(proxy):
    before = obstacles(proxy)
    return lambda: wait_until(lambda: obstacles(proxy) > before)


@pytest.mark.parametrize("engine", ["trtllm", "sglang", "vllm"])
def test_a_stream_moves_and_nobody_is_at_fault(cast, proxy, since, engine):
    notice = cast(engine, PAIRS)
    for prompt in PROMPTS:
        unbroken = stream(proxy, prompt, stop=["never said"])
        notice.after(5)
        moved = stream(proxy, prompt, stop=["never said"])
        assert (moved.text(), moved.done) == (expected_text(prompt, 12), True)
        assert (moved.usage(), moved.finish_reasons()) == (unbroken.usage(), ["length"])
        assert len({chunk["id"] for chunk in moved.chunks}) == 1
    assert (since("moves"), since("worker_faults"), since("retries")) == (2, 0, 0)
    assert proxy.state()["routing"]["workers"][notice.leaving.id]["breaker"] == "closed"


@pytest.mark.parametrize(
    ("engine", "read"), [("vllm", by_messages), ("sglang", by_responses), ("trtllm", by_chat)]
)
def test_a_turn_moves_in_its_reasoning_its_text_and_its_calls(cast, proxy, since, engine, read):
    notice = cast(engine, flags=PARSERS)
    notice.after(None)
    unbroken = read(proxy, CALLING)
    events = notice.cutter.streams[0]
    in_text = max(i for i, event in enumerate(events) if '"content":"' in event.replace(" ", ""))
    for place in (5, in_text - 1, len(events) - 6):
        notice.after(place)
        assert read(proxy, CALLING) == unbroken
    assert (since("moves"), since("worker_faults")) == (3, 0)


def test_a_turn_whose_calls_are_still_being_made_again_lets_go_at_the_deadline(cast, proxy, stage):
    notice = cast(flags=PARSERS)
    notice.after(None)
    unbroken, held_up = by_chat(proxy, CALLING), []
    with Cutter(notice.other.url) as second:
        stage.move(notice.other, second.url)
        second.cut_after(20, instead=lambda: held_up.append(notice.until_moved()))
        notice.after(len(notice.cutter.streams[0]) - 6)
        assert by_chat(proxy, CALLING) == unbroken
    assert held_up
    assert any('"tool_calls":[' in event for event in second.streams[0][:20])


def test_a_stream_moves_more_often_than_it_may_resume(cast, proxy, stage, since):
    notice = cast()
    with Cutter(notice.other.url) as second:
        stage.move(notice.other, second.url)
        back = Notice(stage.cluster, proxy, second, notice.other, notice.leaving)

        def send_away(each):
            begun = len(each.cutter.streams)
            each.give()
            wait_until(lambda: len(each.cutter.streams) > begun or not proxy.state()["requests"])

        notice.after(None)
        for each in (notice, back):
            each.cutter.cut_after(*[3] * 5, instead=partial(send_away, each))
        assert stream(proxy, "Hello", max_tokens=40).text() == expected_text("Hello", 40)
    assert since("moves") == 10


@pytest.mark.parametrize("fault", [{"status": 429}, {"status": 400}, {"error_after": 0}])
def test_a_stream_that_nobody_takes_goes_on_where_it_is(cast, proxy, since, fault):
    notice = cast()
    notice.other.inject(**fault)
    notice.after(5, then=until_it_stays(proxy))
    stayed = stream(proxy, HELLO)
    assert (stayed.text(), stayed.done, stayed.usage()[1]) == (expected_text(HELLO, 12), True, 12)
    assert notice.other.since("received") > 0
    assert since("moves") == 0


def test_so_does_a_turn_that_comes_out_differently_elsewhere(cast, proxy, since):
    notice = cast("openai", flags=PARSERS)
    notice.after(12, then=until_it_stays(proxy))
    turn = by_chat(proxy, replace(QUESTIONS["reasoning and text"], temperature=1))
    assert (turn.ending, since("moves")) == ("stop", 0)
    assert "came out differently" in proxy.process.log.splitlines()[-1]


def test_and_one_that_cannot_be_resumed_or_has_nowhere_to_go(cast, proxy, since):
    notice = cast()
    notice.after(5, then=until_it_stays(proxy))
    assert stream(proxy, "Hello", echo=True).done
    assert "it echoes the prompt" in proxy.process.log.splitlines()[-1]
    notice.give = lambda within: notice.set_state(notice.leaving, "draining", within)
    notice.after(5, then=until_it_stays(proxy))
    assert stream(proxy, "Hello").text() == expected_text("Hello", 12)
    assert "no other worker" in proxy.process.log.splitlines()[-1]
    assert since("moves") == notice.other.since("received") == 0


@pytest.mark.parametrize(("engine", "flags"), [("vllm", ()), ("sglang", PARSERS)])
def test_a_move_that_fails_gives_its_memory_back(cast, proxy, engine, flags):
    notice, freed = cast(engine, flags=flags), []
    notice.other.inject(status=429)

    def held():
        return proxy.state()["buffered_bytes"]

    def give_notice():
        before, it_stays = held(), until_it_stays(proxy)
        notice.give()
        it_stays()
        with suppress(TimeoutError):
            freed.append(wait_until(lambda: held() <= before, timeout=5))

    notice.after(None)
    notice.cutter.cut_after(5, instead=give_notice)
    by_chat(proxy, CALLING if flags else replace(CALLING, tools=[], max_tokens=12))
    assert freed == [True]


def test_a_stream_that_ends_while_its_move_waits_is_served_from_the_old_worker(cast, proxy, since):
    notice = cast()
    notice.other.inject(hold_until_open=99)
    notice.after(5, then=lambda: wait_until(lambda: notice.other.stats()["open"]))
    stayed = stream(proxy, HELLO)
    assert (stayed.text(), stayed.done, stayed.usage()[1]) == (expected_text(HELLO, 12), True, 12)
    assert (notice.other.since("received"), since("moves")) == (1, 0)


def test_a_move_goes_on_if_the_old_worker_dies_first(cast, proxy):
    notice = cast()
    notice.other.inject(hold_until_open=99)

    def die():
        wait_until(lambda: notice.other.stats()["open"])
        raise ConnectionAbortedError

    notice.after(5, then=die)
    with ThreadPoolExecutor() as client:
        answer = client.submit(stream, proxy, HELLO)
        wait_until(lambda: notice.cutter.made and not requests_on(proxy, notice.leaving))
        notice.other.inject()
        assert answer.result().text() == expected_text(HELLO, 12)
    assert notice.other.since("received") == 1


def test_an_undrain_calls_a_move_off(cast, proxy, since):
    notice = cast()
    notice.other.inject(hold_until_open=99)

    def undrain():
        wait_until(lambda: notice.other.stats()["open"])
        notice.set_state(notice.leaving, "serving")
        wait_until(lambda: not notice.other.stats()["open"])
        called_off.append(True)

    called_off = []
    notice.after(5, then=undrain)
    assert stream(proxy, HELLO).text() == expected_text(HELLO, 12)
    assert (called_off, since("moves")) == ([True], 0)


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(
    ("engine", "stuck", "leaves"),
    [("vllm", 0, 0), ("vllm", 0, 2), ("trtllm", 2, 0), ("sglang", 2, 2)],
    ids=["in prefill", "booked for decode", "blocks not yet pulled", "in a dual dispatch"],
)
def test_a_request_without_a_token_moves(stage, proxy, since, engine, stuck, leaves, streamed):
    workers = stage.cast(engine, context=2, generation=2)
    for spare in workers[1::2]:
        set_state(stage.cluster, proxy, spare, "parked")
    workers[stuck].inject(hold_until_open=99)
    with ThreadPoolExecutor() as client:
        answer = client.submit(ask, proxy, HELLO, stream=streamed)
        wait_until(lambda: workers[stuck].stats()["open"])
        for first, spare in (workers[:2], workers[2:]):
            set_state(stage.cluster, proxy, spare, "serving")
            set_state(stage.cluster, proxy, first, "draining")
        set_state(stage.cluster, proxy, workers[leaves], "draining", within=0)
        response = answer.result()
    text = Stream.of(response).text() if streamed else text_of(response)
    assert text == expected_text(HELLO, 12)
    assert Route.of(response).generation == workers[3].id
    assert (since("moves"), since("worker_faults"), since("retries")) == (1, 0, 0)


def test_a_long_answer_that_is_not_streamed_lets_go_once_another_worker_has_it(cast, proxy):
    notice = cast()
    notice.after(None)
    for worker in (notice.leaving, notice.other):
        worker.inject(hold_until_open=99)
    with ThreadPoolExecutor() as client:
        answer = client.submit(ask, proxy, HELLO)
        wait_until(lambda: notice.leaving.stats()["open"])
        notice.give()
        notice.until_moved()
        for worker in (notice.leaving, notice.other):
            worker.inject()
        assert text_of(answer.result()) == expected_text(HELLO, 12)
    assert Route.of(answer.result()).aggregated == notice.other.id


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_no_answer_changes_whenever_notices_and_undrains_come(stage, proxy, since, engine):
    """The legs race, since a move takes about as long as a few tokens do."""
    flags = ("--decode-seconds-per-token", 0.004)
    workers, random = stage.cast(engine, flags=flags, context=2, generation=2), Random(1)

    def check(prompt, length, streamed, stop):
        response = ask(proxy, prompt, max_tokens=length, stream=streamed, stop=stop)
        text = Stream.of(response).text() if streamed else text_of(response)
        assert text == expected_text(prompt, length)

    choices = (PROMPTS, range(1, 80), [True, True, False], [None, ["never said"]])
    with ThreadPoolExecutor(8) as clients:
        answers = [clients.submit(check, *map(random.choice, choices)) for _ in range(60)]
        for answer in answers[::3]:
            worker = random.choice(workers)
            set_state(stage.cluster, proxy, worker, "draining", random.choice([0, 0.1]))
            answer.result()
            set_state(stage.cluster, proxy, worker, "serving")
    assert [answer.result() for answer in answers] == [None] * 60
    assert (since("moves") > 0, since("worker_faults")) == (True, 0)
    wait_until(lambda: proxy.state()["buffered_bytes"] == 0)
