"""Joining timings, and measuring clocks, without any I/O."""

from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.compat.clocks import ClockOffset, Reading
from proxy.compat.timings import (
    UNJOINED_SECONDS,
    ProxyTiming,
    TimingBatch,
    TimingStore,
    WorkerTiming,
)

DELAYS = st.floats(0, 0.5)


def leg(server, handoff_id, arrived, **timings):
    metrics = {"timing_metrics": {"arrival_time": arrived, **timings}}
    return WorkerTiming.parse(
        server, {"ctx_request_id": handoff_id, "perf_metrics": metrics, "new": 1}
    )


def timing(prefill, handoff_id, prefilled):
    return ProxyTiming(prefill, "gen", handoff_id, prefilled - 1, prefilled, prefilled + 1)


def test_only_times_are_shifted():
    timings = {"kv_cache_size": 4096, "kv_cache_transfer_end": 11.0, "first_token_time": None}
    shifted = leg("gen", 2**62 + 1, 10.0, last_token_time=0.0, **timings).shifted(-3)
    timings["kv_cache_transfer_end"] = 8.0
    assert shifted == leg("gen", 2**62 + 1, 7.0, last_token_time=0.0, **timings)


def test_records_without_a_hand_off_or_times_are_skipped():
    assert leg("gen", None, 1.0) is None
    assert WorkerTiming.parse("gen", {"ctx_request_id": 1, "perf_metrics": None}) is None


def test_equal_ids_from_two_old_prefill_workers_are_told_apart_by_time():
    store = TimingStore(10)
    legs = [leg("gen", 1, 20.1), leg("gen", 1, 10.1), leg("a", 1, 9.5)]
    store.add(TimingBatch([timing("b", 1, 20), timing("a", 1, 10)], legs), offset=0)
    joined = [
        (i["ctx_server"], i["ctx_perf_metrics"], i["gen_perf_metrics"]) for i in store.join(30)
    ]
    assert joined == [("a", legs[2].item, legs[1].item), ("b", None, legs[0].item)]


def test_halves_wait_for_each_other_across_replicas_but_not_for_ever():
    first, second = TimingStore(10), TimingStore(10)
    first.add(TimingBatch([timing("a", 1, 10), timing("a", 2, 10)]), offset=0)
    assert first.join(11) == []
    second.add(first.hand_over(), offset=-100)
    second.add(TimingBatch(legs=[leg("gen", 1, 110.0), leg("gen", 3, 110.0)]), offset=0)
    assert [item["disagg_server_arrival_time"] for item in second.join(111)] == [109]
    assert second.join(111 + UNJOINED_SECONDS) == []
    assert first.hand_over() == second.hand_over() == TimingBatch()


@settings(derandomize=True, deadline=None)
@given(st.floats(-1e6, 1e6), st.lists(st.tuples(DELAYS, DELAYS), min_size=1, max_size=8))
def test_a_lead_is_off_by_at_most_the_quickest_trip_each_way(truth, trips):
    lead, now = ClockOffset(), 1000.0
    for out, back in trips:
        asked, now = now, now + out + 0.2 + back
        lead = lead.narrowed(asked, Reading(asked + out + truth, now - back + truth), now)
    quickest = max(min(out for out, _ in trips), min(back for _, back in trips))
    assert abs(lead.seconds - truth) <= quickest / 2 + 0.001


def test_a_restarted_clock_replaces_what_was_known():
    lead = ClockOffset().narrowed(0, Reading(500, 500), 0).narrowed(100, Reading(1, 1), 100)
    assert lead.seconds == -99
