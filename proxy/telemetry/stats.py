"""Everything that a replica counts. `note_sequence` is on the request path, so it only adds."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from time import monotonic

from controlplane.feeds.figures import Figures, Outcomes
from controlplane.overview.reports import RecentReport
from controlplane.registry.view import Departure, Update
from controlplane.workers import Role
from proxy.placement import Placer
from proxy.protocol.errors import ApiError
from proxy.request import Sequence, Timeline
from proxy.telemetry.goodput import Verdict, judge, judge_error
from proxy.telemetry.histogram import BOUNDS, Histogram
from proxy.telemetry.tally import Tally
from proxy.upstream.faults import Cause

# Names come from workers' records, never from clients, but a long-lived replica may see many.
MAX_MODELS = 64
OTHER_MODELS = "(other)"
NO_MODEL = ""  # Also what a model is called when its workers give no name.

LEGS = PREFILL, DECODE, WHOLE = "prefill", "decode", "whole"

# fmt: off
LEG_BOUNDS = (  # TensorRT-LLM's, for the whole of a leg.
    0.1, 0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 120.0,
    240.0, 480.0, 960.0, 1920.0,
)
# fmt: on


@dataclass(slots=True)
class ModelStats:
    verdicts: Tally[Verdict]
    statuses: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))
    retries: int = 0
    resumes: int = 0
    preemptions: int = 0
    moves: int = 0
    output_events: int = 0
    prompt_tokens: int = 0
    predicted_tokens: int = 0
    # Many answers do not say what was cached. These three count only the requests whose did.
    compared_prompt_tokens: int = 0
    compared_predicted_tokens: int = 0
    reported_tokens: int = 0
    queue_wait: Histogram = field(default_factory=Histogram)
    ttft: Histogram = field(default_factory=Histogram)
    inter_token: Histogram = field(default_factory=Histogram)
    duration: Histogram = field(default_factory=Histogram)


class ProxyStats:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self._started = monotonic()  # Every tally begins then, so that all cover the same time.
        self.models = {NO_MODEL: ModelStats(Tally(self._started))}
        self.legs: Tally[tuple[str, str]] = Tally(self._started)  # By worker id and kind of leg.
        self.faults: Counter[tuple[Role, Cause]] = Counter()
        self.retried_faults: Counter[Role] = Counter()
        self.departures: Counter[Departure] = Counter()
        self.streams = 0
        self.prefill_legs = Histogram(LEG_BOUNDS)  # Those that were completed.
        self.decode_legs = Histogram(LEG_BOUNDS)
        self.decode_first_tokens = Histogram()

    def note_sequence(self, sequence: Sequence) -> None:
        timeline, name = sequence.timeline, sequence.request.model.name
        model = self.models.get(name) or self._new_model(name)
        model.statuses[timeline.status] += 1
        self.streams += sequence.request.stream
        if verdict := judge(sequence, self._placer.targets_of(name)):
            model.verdicts.add(verdict, timeline.ended)
        if timeline.faults:
            self._note_faults(model, timeline)
        if timeline.placed:
            _note_tokens(model, timeline)
            self._note_legs(timeline)
            self._note_times(model, timeline, sequence.request.stream)

    def note_refusal(self, error: ApiError) -> None:
        """For a request that never became a sequence."""
        self.models[NO_MODEL].statuses[error.status] += 1
        if verdict := judge_error(error):
            self.models[NO_MODEL].verdicts.add(verdict, monotonic())

    def note_update(self, update: Update) -> None:
        self.departures.update(update.departures.values())
        if update.departures:  # Legs that end after their worker has left go with the next one.
            workers = self._placer.workers
            self.legs.keep(lambda key: key[0] in workers)

    def statuses(self) -> Counter[int]:
        """Over all models."""
        return sum((Counter(model.statuses) for model in self.models.values()), Counter())

    def figures(self) -> Figures:
        models, statuses = self.models.values(), self.statuses()
        *within, beyond = Histogram.merged(model.ttft for model in models).counts
        within[-1] += beyond  # JSON has no infinity.
        return Figures(
            requests=statuses.total(),
            errors=sum(n for status, n in statuses.items() if status >= 500 or status == 429),
            prompt_tokens=sum(model.prompt_tokens for model in models),
            predicted_tokens=sum(model.predicted_tokens for model in models),
            compared_prompt_tokens=sum(model.compared_prompt_tokens for model in models),
            reported_tokens=sum(model.reported_tokens for model in models),
            ttft=list(zip(BOUNDS, within, strict=True)),
            goodput=outcomes_of(
                each for model in models for each in model.verdicts.total().items()
            ),
        )

    def recent(self) -> RecentReport:
        now = monotonic()
        counts, seconds = self.legs.recent(now)
        legs: dict[str, dict[str, int]] = {}
        for (worker_id, leg), count in counts.items():
            legs.setdefault(worker_id, {})[leg] = count
        models = {
            name: outcomes_of(verdicts.items())
            for name, model in self.models.items()
            if (verdicts := model.verdicts.recent(now)[0])
        }
        targets = {name: self._placer.targets_of(name) for name in models}
        pairs = {name: (each.ttft, each.itl) for name, each in targets.items()}
        return RecentReport(seconds, models, pairs, legs)

    def _new_model(self, name: str) -> ModelStats:
        name = name if len(self.models) < MAX_MODELS else OTHER_MODELS
        return self.models.setdefault(name, ModelStats(Tally(self._started)))

    def _note_faults(self, model: ModelStats, timeline: Timeline) -> None:
        model.retries += timeline.retries
        model.resumes += timeline.resumes
        model.preemptions += timeline.preemptions
        model.moves += timeline.moves
        faults = timeline.workers_faults
        self.faults.update((fault.role, fault.cause) for fault in faults)
        retried = faults if timeline.status < 500 else faults[:-1]
        self.retried_faults.update(fault.role for fault in retried)

    def _note_legs(self, timeline: Timeline) -> None:
        prefill, decode, now = timeline.prefill_worker, timeline.decode_worker, timeline.ended
        if prefill is not None:
            self.legs.add((prefill.id, PREFILL), now)
        if decode is None:
            return
        if prefill is None:
            self.legs.add((decode.id, WHOLE), now)
        elif timeline.prefilled or timeline.status == 200:
            self.legs.add((decode.id, DECODE), now)

    def _note_times(self, model: ModelStats, timeline: Timeline, stream: bool) -> None:
        model.queue_wait.observe(timeline.queued_seconds)
        handed_over = timeline.placed
        if timeline.prefill_worker is not None and timeline.prefilled >= timeline.placed:
            handed_over = timeline.prefilled
            self.prefill_legs.observe(handed_over - timeline.placed)
            if not stream:  # The prefill worker made the first token, though nobody saw it yet.
                model.ttft.observe(handed_over - timeline.arrived)
        if first_token := timeline.first_token:
            model.ttft.observe(first_token - timeline.arrived)
            self.decode_first_tokens.observe(first_token - handed_over)
        if timeline.status == 200:
            model.duration.observe(timeline.ended - timeline.arrived)
            self.decode_legs.observe(timeline.ended - handed_over)
            if (gaps := timeline.output_events - 1) > 0:
                model.inter_token.observe_spread(timeline.ended - first_token, gaps)


def outcomes_of(verdicts: Iterable[tuple[Verdict, int]]) -> Outcomes:
    counts = Outcomes(Counter(), Counter(), Counter(), Counter(), Counter())
    for verdict, count in verdicts:
        counts.outcomes[verdict.outcome] += count
        for target, is_met in (("ttft", verdict.ttft), ("itl", verdict.itl)):
            if is_met is not None:
                (counts.met if is_met else counts.missed)[target] += count
        if verdict.cause:
            counts.refusals[verdict.cause] += count
            if verdict.wasted_prefill:
                counts.wasted_prefills[verdict.cause] += count
    return counts


def _note_tokens(model: ModelStats, timeline: Timeline) -> None:
    model.output_events += timeline.output_events
    model.prompt_tokens += timeline.prompt_tokens
    model.predicted_tokens += timeline.predicted_hit
    # After a fault, the report may be about another worker than the prediction is.
    if timeline.cached_tokens is not None and not timeline.faults:
        model.compared_prompt_tokens += timeline.prompt_tokens
        model.compared_predicted_tokens += timeline.predicted_hit
        model.reported_tokens += timeline.cached_tokens
