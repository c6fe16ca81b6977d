"""Joining timings, and measuring clocks, without any I/O."""

from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.compat.clocks import Lead, Reading
from proxy.compat.timings import UNJOINED_SECONDS, Entries, Ledger, Leg, Passage

DELAYS = st.floats(0, 0.5)


def leg(server, handoff_id, arrived, **timings):
    metrics = {"timing_metrics": {"arrival_time": arrived, **timings}}
    return Leg.parse(server, {"ctx_request_id": handoff_id, "perf_metrics": metrics, "new": 1})


def passage(context, handoff_id, prefilled):
    return Passage(context, "gen", handoff_id, prefilled - 1, prefilled, prefilled + 1)


def test_only_times_are_shifted():
    timings = {"kv_cache_size": 4096, "kv_cache_transfer_end": 11.0, "first_token_time": None}
    shifted = leg("gen", 2**62 + 1, 10.0, last_token_time=0.0, **timings).shifted(-3)
    timings["kv_cache_transfer_end"] = 8.0
    assert shifted == leg("gen", 2**62 + 1, 7.0, last_token_time=0.0, **timings)


def test_records_without_a_hand_off_or_times_are_skipped():
    assert leg("gen", None, 1.0) is None
    assert Leg.parse("gen", {"ctx_request_id": 1, "perf_metrics": None}) is None


def test_equal_ids_from_two_old_context_workers_are_told_apart_by_time():
    ledger = Ledger(10)
    legs = [leg("gen", 1, 20.1), leg("gen", 1, 10.1), leg("a", 1, 9.5)]
    ledger.add(Entries([passage("b", 1, 20), passage("a", 1, 10)], legs), lead=0)
    joined = [
        (i["ctx_server"], i["ctx_perf_metrics"], i["gen_perf_metrics"]) for i in ledger.join(30)
    ]
    assert joined == [("a", legs[2].item, legs[1].item), ("b", None, legs[0].item)]


def test_halves_wait_for_each_other_across_replicas_but_not_for_ever():
    first, second = Ledger(10), Ledger(10)
    first.add(Entries([passage("a", 1, 10), passage("a", 2, 10)]), lead=0)
    assert first.join(11) == []
    second.add(first.surrender(), lead=-100)
    second.add(Entries(legs=[leg("gen", 1, 110.0), leg("gen", 3, 110.0)]), lead=0)
    assert [item["disagg_server_arrival_time"] for item in second.join(111)] == [109]
    assert second.join(111 + UNJOINED_SECONDS) == []
    assert first.surrender() == second.surrender() == Entries()


@settings(derandomize=True, deadline=None)
@given(st.floats(-1e6, 1e6), st.lists(st.tuples(DELAYS, DELAYS), min_size=1, max_size=8))
def test_a_lead_is_off_by_at_most_the_quickest_trip_each_way(truth, trips):
    lead, now = Lead(), 1000.0
    for out, back in trips:
        asked, now = now, now + out + 0.2 + back
        lead = lead.narrowed(asked, Reading(asked + out + truth, now - back + truth), now)
    quickest = max(min(out for out, _ in trips), min(back for _, back in trips))
    assert abs(lead.seconds - truth) <= quickest / 2 + 0.001


def test_a_restarted_clock_replaces_what_was_known():
    lead = Lead().narrowed(0, Reading(500, 500), 0).narrowed(100, Reading(1, 1), 100)
    assert lead.seconds == -99
