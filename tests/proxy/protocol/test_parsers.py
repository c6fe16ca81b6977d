"""Properties of the pure parts of the data path."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.lifecycle.resume.stops import StopStrings
from proxy.protocol import outline, sse
from proxy.protocol.errors import ApiError
from proxy.protocol.fields import MAX_NESTING, SMALL_BYTES, encode, parse_body, serialize

quick = settings(derandomize=True, max_examples=200, deadline=None, database=None)
documents = st.recursive(
    st.none() | st.integers(-(2**63), 2**64 - 1) | st.text('[]{}"\\\r\né🙂 a'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab"), inner, max_size=3),
    max_leaves=8,
)


def cut(whole, data):
    points = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=12)))
    return [whole[a:b] for a, b in zip([0, *points], [*points, len(whole)], strict=True)]


@quick
@given(st.lists(documents), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["", " "]), st.data())
def test_the_scanner_finds_the_same_events_however_the_bytes_are_cut(sent, end, space, data):
    events = (f"data:{space}{json.dumps(d, ensure_ascii=False)}{end}{end}" for d in sent)
    wire = f": ping{end}{end}".join(events) + "data: half an ev"
    scanner = sse.EventScanner()
    found = [sse.data_of(e) for piece in cut(wire.encode(), data) for e in scanner.feed(piece)]
    assert [json.loads(payload) for payload in found if payload] == sent


def test_data_may_span_lines_and_follow_other_fields():
    assert sse.data_of(b"event: delta\nid: 1\ndata: [1,\ndata: 2]") == b"[1,\n2]"


def test_an_endless_event_is_refused(monkeypatch):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 10)
    scanner = sse.EventScanner()
    scanner.feed(b"data: 1")
    with pytest.raises(sse.EventTooLarge):
        scanner.feed(b"23456")


@quick
@given(st.dictionaries(st.text("abc"), documents))
def test_a_body_passes_untouched(body):
    wire = json.dumps(body, separators=(",", ":")).encode()
    assert encode(parse_body(wire)) == wire


@quick
@given(st.text('[]{}"\\a'), st.integers(MAX_NESTING - 2, MAX_NESTING + 2))
def test_nesting_is_measured_exactly_whatever_the_text_holds(text, depth):
    value = text
    for level in range(depth - 1):
        value = [text, value] if level % 2 else {text: value}
    body = json.dumps({"a": value}).encode()
    if depth <= MAX_NESTING:
        assert parse_body(body).keys() == {"a"}
    else:
        with pytest.raises(ApiError, match="levels deep"):
            parse_body(body)


@quick
@given(st.lists(documents, min_size=1), st.integers(1, 9))
def test_members_are_counted_exactly_wherever_a_slice_ends(members, slice_bytes):
    text = json.dumps(members).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outline, "_SLICE", slice_bytes)
        assert not outline.has_more_items(text, len(members))
        assert len(members) == 1 or outline.has_more_items(text, len(members) - 1)


def depth_of(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, inner), default=0) if isinstance(value, list | dict) else 0


@quick
@given(st.lists(documents), st.integers(1, 9))
def test_a_slice_that_was_seen_elsewhere_does_not_mislead_about_the_depth(members, slice_bytes):
    text, depth = json.dumps(members).encode(), depth_of(members)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outline, "_SLICE", slice_bytes)
        assert outline.nests_deeper(text, depth - 1) and not outline.nests_deeper(text, depth)


@quick
@given(st.dictionaries(st.text('a"é'), documents))
def test_a_large_body_is_sent_in_pieces_that_add_up_to_it(body):
    fields = parse_body(json.dumps(body | {"long": "a" * SMALL_BYTES}).encode())
    assert b"".join(serialize(fields)) == encode(fields)


@quick
@given(st.text("abc"), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3), st.data())
def test_stop_strings_end_the_text_where_an_unbroken_run_would(text, stops, data):
    ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    end, start = min(ends, default=(len(text) + 1, len(text)))
    sent = data.draw(st.integers(0, end - 1))  # The old worker had not reached the stop.
    matcher, received = StopStrings(stops, text[:sent]), text[:sent]
    for piece in cut(text[sent:], data):
        received += "" if matcher.stopped else matcher.feed(piece)
    assert received + matcher.flush() == text[: max(start, sent)]
    assert matcher.stopped == bool(ends)
