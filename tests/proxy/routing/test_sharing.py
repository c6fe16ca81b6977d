from proxy.routing import sharing
from proxy.routing.tuning import MAX_YIELD, REVIEW_PERIOD
from tests.proxy.routing.rig import Rig, first, fresh, replicas, worker


def test_a_peers_bookings_count_until_it_releases_them_or_lapses():
    ours, theirs = replicas("a0 a1", policy="load_balancing")
    held = [theirs.place(avoid={"a1"}) for _ in range(3)]
    theirs.report_to(ours)
    assert {first(ours.serve()) for _ in range(4)} == {"a1"}
    held[0].release()
    theirs.report_to(ours)
    assert ours.rank("a0").active_requests == 2
    sharing.drop_peer(ours.router, "peer")
    ours.assert_idle()


def test_a_replica_reports_only_its_own_load_and_only_what_changed():
    ours, theirs = replicas("a0 a1")
    theirs.place(avoid={"a1"})
    theirs.report_to(ours)
    ours.place(avoid={"a1"})
    [(name, load)] = sharing.delta(ours.router).workers.items()
    assert (name, load.requests, load.ranks[0].active) == ("a0", 1, 1)
    assert not sharing.delta(ours.router).workers


def test_a_worker_that_has_left_is_reported_until_its_last_booking_ends():
    rig = Rig("a0")
    placement = rig.place()
    rig.leave("a0")
    assert sharing.snapshot(rig.router).workers["a0"].requests == 1
    placement.release()
    rig.join(worker("a1"))
    assert sharing.delta(rig.router).gone == ["a0"]


def test_what_a_peer_has_routed_is_credited_even_by_a_replica_that_starts_late():
    (ours, theirs), late, tokens = replicas("a0 a1 a2"), Rig("a0 a1 a2"), fresh(100)
    chosen = first(theirs.serve(tokens, avoid={"a0", "a1"}))
    theirs.report_to(ours)
    sharing.apply_report(late.router, "peer", sharing.snapshot(theirs.router))
    for rig in (ours, late):
        booking = rig.place(tokens).decode
        assert (booking.worker.id, booking.predicted_hit) == (chosen, 96)


def contending():
    """The peer has a short request waiting, and we a long one, when our running one ends."""
    ours, theirs = replicas("c0 g0")
    ours.teach("c0")
    running = ours.send(fresh(1000))
    ours.report_to(theirs)
    long, short = ours.place(fresh(500)), theirs.place(fresh(50))
    theirs.report_to(ours)
    for rig in (ours, theirs):
        rig.advance(0.9)
    ours.finish(running)
    return ours, theirs, long, short


def test_replicas_take_turns_as_one_queue_would():
    ours, theirs, long, short = contending()
    ours.report_to(theirs)
    assert (bool(short.outcome), bool(long.outcome)) == (True, False)


def test_room_that_a_peer_does_not_take_is_not_kept_for_it():
    ours, _, long, _ = contending()
    ours.advance(MAX_YIELD + 2 * REVIEW_PERIOD)
    assert long.outcome
