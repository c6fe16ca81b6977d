"""A client's request, from its admission to its end, and the sequences that it asks for."""

from dataclasses import replace
from math import inf
from typing import Protocol, Self

from msgspec import Struct, field, structs

from controlplane.capabilities import Engine
from controlplane.workers import Role, Worker
from proxy.budget import Account
from proxy.placement import Model, RoutingRequest
from proxy.protocol.fields import Fields
from proxy.routing.requests import UNREAD
from proxy.upstream.faults import OUR_DOING, Cause, WorkerFault

CLIENT_LEFT = 499  # As nginx logs it.
MAX_FAULTS = 12  # Enough for every resume. Only a long wait for a restart meets more.


class Continues(Protocol):
    """Puts the rest of a broken stream to whichever worker routing picks."""

    def suits(self, worker: Worker) -> bool:
        """Whether it is known that the worker would go on from the right prompt."""

    async def prepare_for(self, worker: Worker, deadline: float) -> None:
        """Make it suit, or else see that another is picked. Raises `CannotResume`."""

    def request_for(self, worker: Worker) -> tuple[bytes, Fields]:
        """The route and the body."""

    def drop_way(self, why: str) -> bool:
        """Do not put it like the last request again. False if it has only that one way."""


class InferenceRequest(Struct, frozen=True):
    """What holds for the whole of a request. Its sequences, retries and resumes all share this."""

    id: bytes
    model: Model
    stream: bool
    account: Account  # Whatever the request makes the replica hold is charged here.
    arrived: float  # On the monotonic clock, like the deadline.
    deadline: float = inf  # For the whole answer.
    engines: frozenset[Engine] | None = None  # The ones that can serve it, if not all can.
    aggregated_only: bool = False  # Its route has no hand-off.
    needs_tool_parser: bool = False  # Its client would take a call in text for a final answer.

    def sequence(
        self, path: bytes, fields: Fields, headers: bytes = b"", max_tokens: int | None = None
    ) -> "Sequence":
        routing = RoutingRequest(fields, max_tokens, self.engines, self.aggregated_only)
        routing.arrived = self.arrived
        return Sequence(self, path, fields, headers, routing, Timeline(self.arrived))


class Sequence(Struct):
    """One prompt and one answer. A batch, or `n` above 1, has several, each placed by itself."""

    request: InferenceRequest
    path: bytes  # The route to call on the workers.
    fields: Fields  # The body to send them, before the engine's adapter has added to it.
    headers: bytes  # Those of the client's that workers may see.
    routing: RoutingRequest
    timeline: "Timeline"
    resumes_left: int = 0
    holds_calls: bool = False  # Whether the client gets its tool calls only when all have come.
    needs_salt: bool = False  # Whether its tenant's cache must be kept apart by its `cache_salt`.
    hides_usage: bool = False  # Whether the proxy has asked for the usage, and not the client.
    continuation: Continues | None = None  # If set, it gives `path` and `fields` for each attempt.

    def continued(self, path: bytes, fields: Fields, max_tokens: int | None) -> Self:
        """The rest of a broken stream. It keeps its arrival time, and the workers to avoid."""
        routing = replace(self.routing, fields=fields, max_tokens=max_tokens, prompt=UNREAD)
        return structs.replace(self, path=path, fields=fields, routing=routing)

    def resumed(
        self, path: bytes, fields: Fields, max_tokens: int | None, continuation: Continues
    ) -> Self:
        """The same, as one of the resumes that it is allowed."""
        self.timeline.resumes += 1
        self.resumes_left -= 1
        rest = self.continued(path, fields, max_tokens)
        rest.continuation = continuation
        return rest

    def probe(self, path: bytes, fields: Fields) -> Self:
        """A request of the proxy's own for one token, which takes this one's place in the queue."""
        probe = self.continued(path, fields, max_tokens=1)
        probe.request = structs.replace(self.request, stream=False)
        probe.timeline = Timeline(self.timeline.arrived)
        probe.routing.avoid = set(self.routing.avoid)
        return probe

    def forked(self, timeline: "Timeline") -> Self:
        """The same sequence, for a move that may come to nothing and must then leave no trace."""
        return structs.replace(self, routing=replace(self.routing), timeline=timeline)

    def hedged(self, stuck_on: set[str]) -> Self:
        """The same sequence, to run beside this one on workers other than these."""
        return structs.replace(
            self,
            routing=replace(self.routing, avoid=self.routing.avoid | stuck_on),
            timeline=structs.replace(self.timeline, prefilled=0.0, cached_tokens=None),
        )


class Timeline(Struct):
    """What happened to one sequence, and when. Metrics and traces are made from it.

    Times are on the monotonic clock, and 0.0 for what has not happened. Up to the first token they
    are those of the latest attempt, like the workers and the counts.
    """

    arrived: float
    placed: float = 0.0
    prefilled: float = 0.0  # The prefill worker answered.
    first_token: float = 0.0  # Streams only.
    last_token: float = 0.0  # The latest so far.
    ended: float = 0.0
    queued_seconds: float = 0.0
    prefill_worker: Worker | None = None  # None if one worker did both prefill and decode.
    decode_worker: Worker | None = None
    handoff_id: int | None = None  # What the engine's own records of the two legs have in common.
    prompt_tokens: int = 0  # The router's count, which may be an estimate.
    predicted_hit: int = 0
    # The engine's reports of the prompt's length and of its cache hit, where it makes them.
    counted_tokens: int | None = None
    cached_tokens: int | None = None
    output_events: int = 0  # Streams only. An event is usually one token.
    # The answer's usage, or else the sum of what engines counted in each attempt. 0 if unknown.
    output_tokens: int = 0
    retries: int = 0
    resumes: int = 0
    preemptions: int = 0
    moves: int = 0  # Off workers whose drain had a deadline.
    faults: list[WorkerFault] = field(default_factory=list)
    status: int = CLIENT_LEFT  # Until it ends with 200, or with an error's.
    error_code: str | None = None  # The error's, which tells the cause of a refusal.

    @property
    def workers_faults(self) -> list[WorkerFault]:
        """Without the preemptions and moves, which are the proxy's own doing."""
        return [fault for fault in self.faults if fault.cause not in OUR_DOING]

    def note_fault(self, fault: WorkerFault) -> None:
        self.preemptions += fault.cause is Cause.PREEMPTED
        if fault.worker.any_role and self.prefill_worker is not None:
            prefills = fault.worker.id == self.prefill_worker.id and not self.first_token
            fault.role = Role.PREFILL if prefills else Role.DECODE
        self.faults[MAX_FAULTS - 1 :] = [fault]

    def note_usage(self, prompt_tokens: int | None, cached_tokens: int | None) -> None:
        """The first report of a hit stands, since a decode worker may count the whole hand-off."""
        if not self.resumes:  # A continuation has another prompt.
            self.counted_tokens = prompt_tokens or self.counted_tokens
            if self.cached_tokens is None:
                self.cached_tokens = cached_tokens
