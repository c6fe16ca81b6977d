from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controlplane.feeds import wire
from controlplane.feeds.wire import Delta, FeedBroken, FeedDecoder, Heartbeat, Snapshot

seeded = settings(derandomize=True, deadline=None, database=None)
body_lists = st.lists(st.text(max_size=20), min_size=1, max_size=8)


def frames_for(bodies, start=0, heartbeats=False):
    frames = [Snapshot(wire.VERSION, start, wire.encode_body(bodies[0]))]
    for sequence, body in enumerate(bodies[1:], start + 1):
        frames += [Heartbeat(sequence - 1)] * heartbeats
        frames.append(Delta(sequence, wire.encode_body(body)))
    return [wire.encode_frame(frame) for frame in frames]


def test_the_format_of_version_1_stands():
    sent = b"".join(frames_for(["a", "b"], start=7, heartbeats=True))
    assert sent == (
        b"\0\0\0\x0e\x94\xa8snapshot\x01\x07\xa1a"
        b"\0\0\0\x0c\x92\xa9heartbeat\x07"
        b"\0\0\0\x0a\x93\xa5delta\x08\xa1b"
    )


@seeded
@given(body_lists, st.integers(0, 2**40), st.booleans(), st.lists(st.integers(0, 400)))
def test_bodies_arrive_however_the_bytes_are_cut(bodies, start, heartbeats, cuts):
    stream, decoder = b"".join(frames_for(bodies, start, heartbeats)), FeedDecoder(str)
    pieces = [stream[begin:end] for begin, end in pairwise([0, *sorted(cuts), None])]
    assert [body for piece in pieces for body in decoder.decode(piece)] == bodies


@seeded
@given(body_lists, st.data())
def test_nothing_after_a_missing_frame_is_delivered(bodies, data):
    frames = [*frames_for(bodies), wire.encode_frame(Heartbeat(len(bodies) - 1))]
    missing = data.draw(st.integers(0, len(bodies) - 1))
    del frames[missing]
    delivered = []
    with pytest.raises(FeedBroken):
        delivered.extend(FeedDecoder(str).decode(b"".join(frames)))
    assert delivered == bodies[:missing]


@seeded
@given(body_lists, st.integers(0, 200), st.binary(min_size=1, max_size=8))
def test_damage_yields_bodies_of_the_right_type_or_a_broken_feed(bodies, position, junk):
    stream = bytearray(b"".join(frames_for(bodies)))
    position %= len(stream)
    stream[position : position + len(junk)] = junk
    with suppress(FeedBroken):
        assert all(isinstance(body, str) for body in FeedDecoder(str).decode(bytes(stream)))


@pytest.mark.parametrize(
    ("stream", "complaint"),
    [
        (wire.encode_frame(Snapshot(2, 0, wire.encode_body({"new": 1}))), "version 2"),
        (b"".join(frames_for(["a"]) * 2), "Snapshot 0 cannot follow 0"),
        (b"".join(frames_for([5])), "malformed"),
        (b"<html>", "over the limit"),
    ],
)
def test_a_broken_feed_says_why(stream, complaint):
    with pytest.raises(FeedBroken, match=complaint):
        list(FeedDecoder(str).decode(stream))
