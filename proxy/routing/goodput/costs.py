"""How long a rank takes for a step, a prefill and a hand-off. Engines report none of this.

Each is a sum of costs, fitted to the times that this replica and its peers see:

    step     = a + d x streams + c x KV tokens + b x prompt tokens prefilled in it
    prefill  = f + (p + q x context) x uncached tokens
    chunks   = (g + h x uncached tokens) x step
    hand-off = f + t x prompt tokens + g x step

The second is a prefill on a rank with no streams. Beside streams it takes its `b` for each token,
which is also what it holds them up by, and their step for each of its chunks. So `h` is the inverse
of a chunk size that nobody has to tell. A rank that has no samples of a kind uses another rank's.
"""

from functools import cache
from math import inf

from controlplane.feeds.load import Learned
from proxy.routing.goodput.fits import Fit
from proxy.routing.goodput.tuning import (
    EAGER_SAMPLES,
    FEW_PREFILLS,
    REST_SECONDS,
    SETTLED_SAMPLES,
    STALE_SAMPLES,
    THROUGHPUT_KEPT,
)
from proxy.routing.tuning import ASSUMED_SECONDS_PER_TOKEN

# How much of a sample each term may explain. A step is mostly its fixed cost, or engines would not
# batch, and a prefill is mostly its tokens.
_BLANK = {
    "steps": Fit((1.0, 0.4, 0.4, 1.0)),
    "prefills": Fit((0.5, 1.0, 0.1)),
    "chunks": Fit((1.0, 0.5)),
    "handoffs": Fit((1.0, 0.5, 1.0)),
}
_SURE = 0.25  # A cost is relied on once its doubt is less than this share of it.


class Costs:
    __slots__ = (*_BLANK, "_resting", "_reviewed_at", "_idle_since", "fastest_step", "unshared")

    def __init__(self) -> None:
        self.steps, self.prefills, self.chunks, self.handoffs = _BLANK.values()
        self.fastest_step = inf  # That this replica has seen.
        self.unshared = False  # Whether this replica has learned something since its last report.
        self._resting: dict[str, float] = {}  # Until when each kind takes no sample.
        self._reviewed_at = 0.0
        # Its count of samples, and the model's when it reached that or last borrowed.
        self._idle_since = 0, 0

    @property
    def knows_steps(self) -> bool:
        return self.steps.is_known

    @property
    def knows_prefills(self) -> bool:
        return self.prefills.is_known

    def step(self, streams: float, kv_tokens: float) -> float:
        fixed, per_stream, per_kv_token, _ = self.steps.costs
        return fixed + per_stream * streams + per_kv_token * kv_tokens

    def doubt_of_step(self, streams: float, kv_tokens: float) -> float:
        return self.steps.doubt((1.0, streams, kv_tokens, 0.0))

    def stall(self, tokens: float, prompt: int = 0) -> float:
        """The seconds by which prefilling a prompt's last `tokens` holds up a rank's streams."""
        per_token = self.steps.costs[3]
        if self.steps.is_sure_of(3, _SURE):
            return tokens * per_token
        if self.knows_prefills:
            return self.prefill(tokens, prompt, 0.0) - self.prefills.costs[0]
        # Aggregated workers show no prefill's end without a stream. A guess that is too high would
        # keep requests apart, so that no sample could ever correct it.
        return tokens * min(per_token or inf, ASSUMED_SECONDS_PER_TOKEN)

    def prefill(self, tokens: float, prompt: int, step: float) -> float:
        """The seconds to the first token, beside streams with this `step` and no other prefill."""
        # Aggregated ranks are seldom without streams, so their few such samples may be warm-ups.
        if not step and self.prefills.samples < EAGER_SAMPLES and self.steps.is_sure_of(3, _SURE):
            step = self.steps.costs[0]
        if step or not self.knows_prefills:
            waited, per_token = self.chunks.costs
            return self.stall(tokens, prompt) + (max(1.0, waited) + per_token * tokens) * step
        fixed, per_token, per_attended = self.prefills.costs
        return fixed + tokens * (per_token + per_attended * _context(tokens, prompt))

    def handoff(self, tokens: int, step: float) -> float:
        return self.handoffs.predict((1.0, tokens, step))

    def learn_step(
        self, seconds: float, streams: float, kv_tokens: float, prefilled: float, error: float
    ) -> None:
        self.fastest_step = min(self.fastest_step, seconds)
        self._learn("steps", (1.0, streams, kv_tokens, prefilled), seconds, error)

    def learn_prefill(
        self, seconds: float, tokens: int, prompt: int, step: float, waited: float
    ) -> None:
        """`waited` is how long the work ahead was expected to take, which counts as more tokens."""
        own = self.prefill(tokens, prompt, step) - self.prefill(0, 0, step)
        scale = 1 + waited / own if own > 0 else 1.0
        if step:
            stall = scale * self.stall(tokens, prompt)
            error = waited / 2 + _SURE * stall
            self._learn("chunks", (step, scale * tokens * step), max(step, seconds - stall), error)
        else:
            features = 1.0, scale * tokens, scale * tokens * _context(tokens, prompt)
            self._learn("prefills", features, seconds, waited / 2)

    def learn_handoff(self, seconds: float, tokens: int, step: float) -> None:
        self._learn("handoffs", (1.0, tokens, step), seconds, 0.0)

    def _learn(self, kind: str, features: tuple[float, ...], seconds: float, error: float) -> None:
        """Solving takes a while, here and in every peer. So a fit that is right rests a little."""
        fit: Fit = getattr(self, kind)
        if fit.samples < EAGER_SAMPLES or kind not in self._resting:
            setattr(self, kind, fit := fit.after(features, seconds, error))
            is_settled = fit.samples > SETTLED_SAMPLES and fit.is_unbiased
            self._resting[kind] = self._reviewed_at + (REST_SECONDS if is_settled else 0.0)
            self.unshared = True

    def review(self, now: float) -> None:
        self._reviewed_at = now
        self._resting = {kind: until for kind, until in self._resting.items() if until > now}

    def as_learned(self) -> Learned:
        return Learned(**{kind: getattr(self, kind).moments for kind in _BLANK})

    def adopt(self, theirs: Learned) -> None:
        """Every replica builds on the fit with the most samples, so together they keep one."""
        for kind in _BLANK:
            setattr(self, kind, getattr(self, kind).or_fuller(getattr(theirs, kind)))

    @property
    def _samples(self) -> int:
        return self.steps.samples + self.prefills.samples

    def _is_stale(self, is_idle: bool, most_samples: int) -> bool:
        own, most = self._idle_since
        if is_idle and own == self._samples and most_samples - most <= STALE_SAMPLES:
            return False
        self._idle_since = self._samples, most_samples
        return is_idle and own == self._samples


def _context(tokens: float, prompt: int) -> float:
    """What a prompt's last `tokens` attend to, on average."""
    return max(0.0, prompt - tokens / 2)


class Throughput:
    """The time for which each token of all replicas' prefills has lately kept a rank busy.

    The fits predict one request's latency, and cannot tell how much of that a batch would share.
    This needs no model, and so it is what the cluster's size is planned by.
    """

    __slots__ = ("_ends", "_noted_at", "_seconds", "_tokens")

    def __init__(self) -> None:
        self._ends = self._tokens = self._seconds = self._noted_at = 0.0

    @property
    def seconds_per_token(self) -> float | None:
        return self._seconds / self._tokens if self._ends >= FEW_PREFILLS else None

    def note(self, was_busy: bool, ended_tokens: int, now: float) -> None:
        self._seconds += was_busy * (now - self._noted_at)
        self._noted_at = now
        if ended_tokens > 0:
            self._ends += 1
            self._tokens = THROUGHPUT_KEPT * (self._tokens + ended_tokens)
            self._seconds *= THROUGHPUT_KEPT


def lend(ranks: dict[Costs, bool]) -> None:
    """Give the costs of the rank with the most samples to those that have none, or only stale ones.

    `ranks` says of each whether it is idle. One that was once slow, as while it warmed up, would
    otherwise never get the request that shows it to be fast.
    """
    most = max((costs._samples for costs in ranks), default=0)
    stale = {costs for costs, is_idle in ranks.items() if costs._is_stale(is_idle, most)}
    for kind, blank in _BLANK.items():
        fits: dict[Costs, Fit] = {costs: getattr(costs, kind) for costs in ranks}
        current = [fit for costs, fit in fits.items() if fit.samples and costs not in stale]
        borrowed = cache(max(current, key=lambda fit: fit.samples, default=blank).borrowed)
        for costs, fit in fits.items():
            if costs in stale or (current and not fit.samples):
                setattr(costs, kind, borrowed(fit.samples))
