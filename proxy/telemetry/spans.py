"""A span for each sequence, with a child for each phase of its timeline. None holds a prompt."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue

from controlplane.workers import Worker
from proxy.lifecycle.dispatcher import Dispatch
from proxy.lifecycle.relays import Relay
from proxy.request import Sequence, Timeline

_W3C = TraceContextTextMapPropagator()


@dataclass(frozen=True)
class TracedDispatch:
    dispatch: Dispatch
    tracer: Tracer
    replica_id: str

    async def __call__(self, sequence: Sequence, relay: Relay) -> None:
        epoch = time.time() - time.monotonic()  # Once, so that the phases meet exactly.
        span = self._begin(sequence, epoch)
        try:
            await self.dispatch(sequence, relay)
        finally:
            if span.is_recording():
                self._end(span, sequence.timeline, epoch)

    def _begin(self, sequence: Sequence, epoch: float) -> Span:
        """Continues the client's trace, and takes the client's place as the workers' parent."""
        lines = sequence.headers.decode("latin-1").split("\r\n")[:-1]
        headers = dict(line.split(": ", 1) for line in lines)
        span = self.tracer.start_span(
            f"POST {sequence.path.decode()}",
            _W3C.extract({"traceparent": headers.get("traceparent", "")}),
            SpanKind.SERVER,
            {
                "gen_ai.request.model": sequence.request.model.name,
                "muster.request_id": sequence.request.id.decode("latin-1"),
                "muster.replica": self.replica_id,
                "muster.stream": sequence.request.stream,
            },
            start_time=_nanoseconds(epoch + sequence.timeline.arrived),
        )
        _W3C.inject(headers, set_span_in_context(span))
        lines = [f"{name}: {value}\r\n" for name, value in headers.items()]
        sequence.headers = "".join(lines).encode("latin-1")
        return span

    def _end(self, span: Span, timeline: Timeline, epoch: float) -> None:
        parent = set_span_in_context(span)
        for name, start, end, worker in _phases(timeline):
            self.tracer.start_span(
                name,
                parent,
                SpanKind.CLIENT if worker else SpanKind.INTERNAL,
                {"muster.worker": worker.id, "server.address": worker.host} if worker else None,
                start_time=_nanoseconds(epoch + start),
            ).end(_nanoseconds(epoch + end))
        span.set_attributes(_outcome(timeline))
        if timeline.status >= 500:
            span.set_status(StatusCode.ERROR)
        span.end(_nanoseconds(epoch + timeline.ended))


def _phases(timeline: Timeline) -> Iterator[tuple[str, float, float, Worker | None]]:
    """Attempts that failed before the first token fall within `queue`."""
    placed, prefilled, ended = timeline.placed, timeline.prefilled, timeline.ended
    yield "queue", timeline.arrived, placed or ended, None
    if not placed:
        return
    if prefilled >= placed:
        yield "prefill", placed, prefilled, timeline.prefill_worker or timeline.decode_worker
        yield "decode", prefilled, ended, timeline.decode_worker
    elif timeline.prefill_worker is not None and timeline.status != 200:
        yield "prefill", placed, ended, timeline.prefill_worker
    else:  # Nothing told where the one phase ended and the other began.
        yield "prefill and decode", placed, ended, timeline.decode_worker


def _outcome(timeline: Timeline) -> dict[str, AttributeValue]:
    attributes: dict[str, AttributeValue] = {
        "http.response.status_code": timeline.status,
        "gen_ai.usage.input_tokens": timeline.prompt_tokens,
        "muster.predicted_cached_tokens": timeline.predicted_hit,
        "muster.retries": timeline.retries,
        "muster.resumes": timeline.resumes,
    }
    if timeline.cached_tokens is not None:
        attributes["muster.reported_cached_tokens"] = timeline.cached_tokens
    if timeline.first_token:
        attributes["muster.ttft_seconds"] = timeline.first_token - timeline.arrived
        attributes["muster.output_events"] = timeline.output_events
    if faults := timeline.workers_faults:
        attributes["muster.faults"] = [f"{f.worker.id}: {f.cause}" for f in faults]
    if timeline.preemptions:
        attributes["muster.preemptions"] = timeline.preemptions
    if timeline.moves:
        attributes["muster.moves"] = timeline.moves
    return attributes


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
