"""What happened to one sequence, and when."""

from msgspec import Struct, field

from controlplane.workers import Worker
from proxy.upstream.faults import WorkerFault

MAX_FAULTS = 12  # Enough for every resume. Only a long wait for a restart meets more.


class Timeline(Struct):
    """Times are on the monotonic clock, and 0.0 for what has not happened.

    Up to the first token they are those of the latest attempt, like the workers and the counts.
    """

    arrived: float
    placed: float = 0.0
    prefilled: float = 0.0  # The context worker answered.
    first_token: float = 0.0  # Streams only.
    ended: float = 0.0
    queued_seconds: float = 0.0
    context: Worker | None = None
    generation: Worker | None = None
    handoff_id: int | None = None  # What TensorRT-LLM's records of the two legs have in common.
    prompt_tokens: int = 0  # The router's count, which may be an estimate.
    predicted_hit: int = 0
    cached_tokens: int | None = None  # The engine's report, where it makes one.
    output_events: int = 0  # Streams only. An event is usually one token.
    retries: int = 0
    resumes: int = 0
    faults: list[WorkerFault] = field(default_factory=list)
    status: int = 499  # 200, or the error's. It stays at 499 if the client leaves first.

    def note_fault(self, fault: WorkerFault) -> None:
        self.faults[MAX_FAULTS - 1 :] = [fault]
