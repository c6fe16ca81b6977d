"""What each tenant has used of each model, since this replica started."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from controlplane.overview.reports import UsageReport
from proxy.http.parser import HttpRequest
from proxy.placement import Placer
from proxy.telemetry.access_log import AccessLog
from proxy.telemetry.goodput import Outcome, Verdict, judge, judge_error
from proxy.telemetry.metrics import PREFIX
from proxy.telemetry.stats import NO_MODEL, outcomes_of
from proxy.tenants.usage import Ending

# Names come from the policy, the keys and workers' records, and never from clients.
MAX_ROWS = 4096
OTHERS = ("(other)", "(other)")  # No tenant can have that name.
NO_TENANT = ""  # The request had no good key.

_OUTCOME_COUNTERS = (
    ("outcomes", "outcomes", "outcome", "Requests, less clients' mistakes and departures."),
    ("target_met", "met", "target", "Answers that met a latency target."),
    ("target_missed", "missed", "target", "Answers that missed a latency target."),
    ("refusals", "refusals", "cause", "Requests that got a 429 or a 503."),
)


@dataclass(slots=True)
class _Row:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    verdicts: defaultdict[Verdict | None, int] = field(default_factory=lambda: defaultdict(int))


class TenantUsage(Collector):
    def __init__(self, placer: Placer, access_log: AccessLog | None) -> None:
        self._targets_of = placer.targets_of
        self._access_log = access_log
        self._rows: dict[tuple[str, str], _Row] = {}

    def note(self, http: HttpRequest | None, ending: Ending) -> None:
        """`http` is None for a request whose head could not be read."""
        tenant = http.caller.name if http and http.caller else NO_TENANT
        sequences, error = ending.sequences, ending.error
        model = sequences[0].request.model.name if sequences else NO_MODEL
        if ending.status == 200 and len(sequences) == 1:
            verdict = judge(sequences[0], self._targets_of(model))
        else:
            verdict = self._verdict(ending, model)
        if sequences or error:  # Listing the models, for one, is no use of them.
            row = self._rows.get((tenant, model)) or self._new_row(tenant, model)
            row.verdicts[verdict] += 1
            row.prompt_tokens += ending.prompt_tokens
            row.cached_tokens += ending.cached_tokens
            row.output_tokens += ending.output_tokens
        if self._access_log:
            self._access_log.note(http, ending, verdict)

    def reports(self) -> list[UsageReport]:
        return [
            UsageReport(
                *key,
                requests=sum(row.verdicts.values()),
                prompt_tokens=row.prompt_tokens,
                cached_tokens=row.cached_tokens,
                output_tokens=row.output_tokens,
                counts=outcomes_of((v, n) for v, n in row.verdicts.items() if v),
            )
            for key, row in self._rows.items()
        ]

    def collect(self) -> Iterator[Metric]:
        reports = [([each.tenant, each.model], each) for each in self.reports()]
        requests = _family("requests", "Requests that have ended, however they did.")
        tokens = _family("tokens", "Tokens. Those that were cached are part of `prompt`.", "kind")
        for labels, report in reports:
            requests.add_metric(labels, report.requests)
            for kind in ("prompt", "cached", "output"):
                tokens.add_metric([*labels, kind], getattr(report, f"{kind}_tokens"))
        yield from (requests, tokens)
        for name, attribute, label, meaning in _OUTCOME_COUNTERS:
            family = _family(name, meaning, label)
            for labels, report in reports:
                for value, count in getattr(report.counts, attribute).items():
                    family.add_metric([*labels, value], count)
            yield family
        dropped = self._access_log.dropped if self._access_log else 0
        meaning = "Lines that the access log could not write."
        yield CounterMetricFamily(PREFIX + "access_log_dropped", meaning, dropped)

    def _verdict(self, ending: Ending, model: str) -> Verdict | None:
        """A request with several sequences is as good as the worst of them."""
        targets = self._targets_of(model)
        verdicts = [v for each in ending.sequences if (v := judge(each, targets))]
        if ending.error is None and ending.status != 200:  # Its client left.
            return next((each for each in verdicts if each.ttft is False), None)
        worst = max(verdicts, key=lambda verdict: _BADNESS.index(verdict.outcome), default=None)
        if worst and (ending.error is None or worst.outcome in (Outcome.REFUSED, Outcome.FAILED)):
            return worst
        return judge_error(ending.error) if ending.error else None

    def _new_row(self, tenant: str, model: str) -> _Row:
        key = (tenant, model) if len(self._rows) < MAX_ROWS else OTHERS
        return self._rows.setdefault(key, _Row())


_BADNESS = (Outcome.GOOD, Outcome.UNMEASURED, Outcome.LATE, Outcome.REFUSED, Outcome.FAILED)


def _family(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(
        f"{PREFIX}tenant_{name}", meaning, labels=["tenant", "model", *labels]
    )
