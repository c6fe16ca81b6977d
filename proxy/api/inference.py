"""From a client's request to its jobs, and from their answers back to one reply."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct, field

from controlplane.capabilities import Engine
from proxy.budget import SEQUENCE_BYTES, Account
from proxy.engines.transcript import MALFORMED, OpenAiTranscript, Transcript
from proxy.http.reply import JSON, Reply, StreamFormat
from proxy.http.request import Request
from proxy.lifecycle.dispatcher import Relay
from proxy.lifecycle.refusals import api_error
from proxy.lifecycle.relays import StreamRelay
from proxy.placement import Model, Placer, RoutingRequest
from proxy.prompts.bodies import prompt_field
from proxy.protocol import outline
from proxy.protocol.errors import ApiError, detach
from proxy.protocol.fields import SMALL_BYTES, Fields, raw
from proxy.protocol.sse import DONE, frame
from proxy.relay.outlet import Outlet
from proxy.relay.whole import WholeRelay
from proxy.request import Job
from proxy.routing.errors import NotReady, Refusal
from proxy.timeline import Timeline

# An allow-list, because engines obey headers that say where to connect, and because a client's
# credentials are for us alone.
FORWARDED_HEADERS = (b"x-request-id", b"x-correlation-id", b"traceparent", b"tracestate")

# Each sequence is a connection to a worker, and a copy of the shared fields.
MAX_SEQUENCES = 256
MAX_FAN_OUT_BYTES = 256 * 1024 * 1024
FIELD_BYTES = 256  # A field's name, and its places in the few copies of a sequence's top level.
USUAL_FIELDS = 32  # These are part of `SEQUENCE_BYTES`.

Dispatch = Callable[[Job, Relay], Coroutine[Any, Any, None]]  # `Dispatcher.run`, perhaps traced.


class Presenter:
    """Shapes the sequences' answers into the client's. This one passes a single answer on."""

    rewrites_answers = False
    rewrites_events = False
    frame = staticmethod(frame)  # Makes an event of what `event` gives.
    reads_comments = True  # Whether this API's clients skip a comment, as the standard says.

    def whole(self, bodies: list[bytes]) -> bytes:
        return bodies[0]

    def event(self, sequence: int, data: bytes) -> bytes:
        """The data that the client gets for one of a sequence's events. Empty for none."""
        return data

    def held_bytes(self) -> int:
        """How much it has kept of the events, for its `ending`."""
        return 0

    def ending(self) -> bytes:
        """The last bytes of a stream that went well."""
        return frame(DONE)

    def failure(self, error: ApiError, transcript: Transcript | None) -> bytes:
        """The last bytes of one that did not. `transcript` is that of the attempt that broke."""
        return self.frame(error.body)


class Order(Struct):
    path: bytes  # The route to call on the workers.
    model: str | None
    sequences: list[Fields]
    stream: bool
    max_tokens: int | None = None
    transcript_type: type[Transcript] = OpenAiTranscript
    presenter: Presenter = field(default_factory=Presenter)
    engines: frozenset[Engine] | None = None  # If only some have the route.
    aggregated_only: bool = False
    copied_bytes: int = 0  # What it holds that is not part of the request's body.


LaterOrder = Callable[[Account], Awaitable[Order]]  # For a route that has to tokenize first.

InferenceRoutes = dict[tuple[str, str], Callable[[Fields], Order | LaterOrder]]
"""By method and path, what turns a body into an order. A large body's runs in a thread."""


def check_fan_out(sequences: int, total_bytes: int = 0, *, exact: bool = True) -> None:
    if not 1 <= sequences <= MAX_SEQUENCES:
        found = sequences if exact else "more"
        message = f"Prompts times `n` must be from 1 to {MAX_SEQUENCES}, and it is {found}."
        raise ApiError(400, message, code="fan_out")
    if total_bytes > MAX_FAN_OUT_BYTES:
        message = f"Split into its sequences, the request exceeds {MAX_FAN_OUT_BYTES} bytes."
        raise ApiError(413, message, code="request_too_large")


class Orders:
    def __init__(
        self, placer: Placer, dispatch: Dispatch, awaited: Callable[[], str | None]
    ) -> None:
        """`awaited` says what the replica still waits for at start-up, if anything."""
        self._placer = placer
        self._dispatch = dispatch
        self._awaited = awaited

    async def serve(self, order: Order, jobs: list[Job], reply: Reply) -> None:
        presenter = order.presenter
        if order.stream:
            streams = [_stream_relay(order, reply, i) for i in range(len(jobs))]
            reply.stream_format = StreamFormat(
                presenter.reads_comments,
                lambda error: presenter.failure(error, streams[0].transcript),
            )
            await self._run(jobs, streams)
            if (kept := presenter.held_bytes()) > SMALL_BYTES:
                reply.account.afford(4 * kept)  # Itself, and then quoted, encoded and framed.
            try:
                ending = presenter.ending()
            except MALFORMED:
                raise _malformed() from None
            reply.end(ending)
        else:
            relays = [WholeRelay(order.transcript_type) for _ in jobs]
            await self._run(jobs, relays)
            body = relays[0].body
            if presenter.rewrites_answers or relays[0].charged:
                body = _presented(presenter, relays, reply.account)
            reply.send(200, body, JSON + relays[0].route_header)

    def resolve(self, name: str | None) -> Model:
        try:
            return self._placer.resolve(name)
        except NotReady as refusal:
            raise api_error(NotReady(self._awaited() or str(refusal))) from None
        except Refusal as refusal:
            raise api_error(refusal) from None

    def jobs(self, order: Order, request: Request, account: Account) -> list[Job]:
        model, headers = self.resolve(order.model), _forwarded(request)
        sequences = order.sequences
        if len(sequences) > 1 or len(sequences[0]) > USUAL_FIELDS or order.copied_bytes:
            _admit(order, account)
        jobs = []
        for fields in sequences:
            if model.name and model.name != order.model:  # Engines insist on their own name.
                fields = fields | {"model": raw(model.name)}
            ask = RoutingRequest(
                fields,
                order.max_tokens,
                engines=order.engines,
                aggregated_only=order.aggregated_only,
            )
            line = Timeline(request.arrived)
            jobs.append(Job(order.path, fields, headers, order.stream, model, ask, line, account))
        return jobs

    def _run(self, jobs: list[Job], relays: Sequence[Relay]) -> Awaitable[None]:
        if len(jobs) == 1:
            return self._dispatch(jobs[0], relays[0])
        return self._run_together(jobs, relays)

    async def _run_together(self, jobs: list[Job], relays: Sequence[Relay]) -> None:
        """The first to fail cancels the rest."""
        with suppress(Refusal):  # Each job will meet it again, and be counted.
            await self._read_each_prompt_once(jobs)
        try:
            async with asyncio.TaskGroup() as group:
                for job, relay in zip(jobs, relays, strict=True):
                    group.create_task(self._dispatch(job, relay))
        except ExceptionGroup as failures:
            first, *others = failures.exceptions
            for other in others:
                detach(other)
            raise first from None

    async def _read_each_prompt_once(self, jobs: list[Job]) -> None:
        """A prompt's samples stand next to each other, and refer to the very same value."""
        for earlier, job in zip([None, *jobs], jobs, strict=False):
            if earlier and prompt_field(earlier.fields)[1] is prompt_field(job.fields)[1]:
                job.ask.prompt = earlier.ask.prompt
            else:
                await self._placer.read_prompt(job.model, job.ask, job.account)


def _admit(order: Order, account: Account) -> None:
    """Charge for more than the one ordinary sequence that every request is admitted with."""
    sequences = order.sequences
    further = len(sequences) - 1
    if further:
        check_fan_out(len(sequences), sum(map(_size, sequences)))
    unusual_fields = sum(max(0, len(fields) - USUAL_FIELDS) for fields in sequences)
    size = further * SEQUENCE_BYTES + unusual_fields * FIELD_BYTES + order.copied_bytes
    account.admit(size, further)


def _presented(presenter: Presenter, relays: list[WholeRelay], account: Account) -> bytes:
    """The client's answer. From here on it is the reply's to account for."""
    bodies = [relay.body for relay in relays]
    if presenter.rewrites_answers and sum(map(len, bodies)) > SMALL_BYTES:
        account.afford(sum(map(outline.decoded_size, bodies)))
    for relay in relays:
        if relay.charged:
            account.free(relay.charged)
    try:
        return presenter.whole(bodies)
    except MALFORMED:
        raise _malformed() from None


def _malformed() -> ApiError:
    return ApiError(502, "A worker sent a malformed answer.", code="worker_error")


def _stream_relay(order: Order, reply: Reply, sequence: int) -> StreamRelay:
    presenter = order.presenter
    present = partial(presenter.event, sequence) if presenter.rewrites_events else None
    outlet = Outlet(reply, present, presenter.frame, presenter.held_bytes)
    return StreamRelay(order.transcript_type, outlet)


def _forwarded(request: Request) -> bytes:
    lines, headers = b"", request.headers
    for name in FORWARDED_HEADERS:
        if name in headers:
            lines += b"%b: %b\r\n" % (name, headers[name])
    return lines


def _size(fields: Fields) -> int:
    return sum(len(name) + len(value) for name, value in fields.items())
