"""Our reading of HTTP requests against h11's, however the bytes are cut."""

from contextlib import suppress
from urllib.parse import unquote, urlsplit

import h11
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.http.parser import RequestParser
from proxy.protocol.errors import ApiError
from tests.proxy.protocol.test_parsers import cut

quick = settings(derandomize=True, max_examples=300, deadline=None, database=None)

METHODS = st.sampled_from([b"GET", b"POST", b"PUT", b"HEAD", b"OPTIONS"])
TARGETS = st.sampled_from(
    [b"/", b"/v1/models?a=b?c", b"/a%2Fb%20", b"http://h:80/v1?q", b"http://h"]
)
BLANKS = st.sampled_from([b"", b" ", b" \t"])
VALUES = st.text("ab,; \t\xe9", max_size=8).map(lambda text: text.encode("latin-1"))
OPTIONS = st.sampled_from(
    [
        [],
        [b"Connection: close"],
        [b"Connection: Upgrade", b"Upgrade: h2c"],
        [b"connection: a, CLOSE"],
    ]
)
DAMAGE = st.sampled_from([b"", b"\r", b"\n", b"\r\n", b" ", b"\t", b":", b"\0", b"1", b"-", b";"])


@st.composite
def requests(draw) -> bytes:
    lines = [b"%b %b HTTP/1.1" % (draw(METHODS), draw(TARGETS)), b"Host: h", *draw(OPTIONS)]
    for name in draw(st.sets(st.sampled_from([b"X-A", b"x-b", b"Authorization"]))):
        lines.append(b"%b:%b%b%b" % (name, draw(BLANKS), draw(VALUES), draw(BLANKS)))
    pieces = draw(st.lists(st.binary(min_size=1, max_size=20), max_size=3))
    if draw(st.booleans()):
        lines.append(
            draw(st.sampled_from([b"Transfer-Encoding: chunked", b"transfer-encoding:Chunked"]))
        )
        size = draw(st.sampled_from([b"%x", b"%X", b"00%x", b"%x;name=value"]))
        body = b"".join(size % len(piece) + b"\r\n%b\r\n" % piece for piece in pieces)
        body += b"0\r\n%b\r\n" % draw(st.sampled_from([b"", b"Authorization: trailer\r\n"]))
    else:
        body = b"".join(pieces)
        lines += [b"Content-Length: %d" % len(body)] * bool(body or draw(st.booleans()))
    return b"\r\n".join([*lines, b"", body])


class Received:
    """Each request as (method, path, query, headers, body)."""

    def __init__(self):
        self.requests = []

    def request_began(self):
        self._body = b""

    def head_received(self, request):
        self._head = request

    def body_received(self, piece):
        self._body += piece

    def request_received(self):
        head = self._head
        self.requests.append((head.method, head.path, head.query, kept(head.headers), self._body))
        if not head.keep_alive:
            raise ApiError(400, "The connection is closed after this.")


def kept(headers):
    return {name: v for name, v in headers.items() if name in (b"x-a", b"x-b", b"authorization")}


def ours(pieces):
    parser = RequestParser(received := Received())
    with suppress(ApiError):
        for piece in filter(None, pieces):
            parser.feed(piece)
    return received.requests


def theirs(wire):
    found, connection = [], h11.Connection(h11.SERVER)
    connection.receive_data(wire)
    with suppress(h11.ProtocolError, ValueError):
        while (event := connection.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
            if isinstance(event, h11.Request):
                head, body = event, b""
            elif isinstance(event, h11.Data):
                body += event.data
            else:
                path, _, query = head.target.partition(b"?")
                path = path if path.startswith(b"/") else urlsplit(path).path or b"/"
                headers = kept(dict(head.headers))
                found.append((head.method.decode(), unquote(path), query, headers, body))
                connection.send(h11.Response(status_code=204, headers=[]))
                connection.send(h11.EndOfMessage())
                connection.start_next_cycle()
    return found


@quick
@given(st.lists(requests(), min_size=1, max_size=3).map(b"".join), st.data())
def test_valid_requests_are_read_as_h11_reads_them(wire, data):
    assert ours(cut(wire, data)) == theirs(wire) != []


@quick
@given(st.lists(requests(), min_size=1, max_size=2).map(b"".join), st.data())
def test_damaged_ones_may_be_refused_by_either_but_are_never_read_differently(wire, data):
    at = data.draw(st.integers(0, len(wire)))
    wire = wire[:at] + data.draw(DAMAGE) + wire[at + data.draw(st.integers(0, 2)) :]
    read = ours(cut(wire, data))
    assert read == ours([wire])
    assert all(one == other for one, other in zip(read, theirs(wire), strict=False))
