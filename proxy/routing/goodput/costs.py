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

from msgspec.structs import replace

from controlplane.feeds.load import Fit, Fits
from proxy.routing.goodput import fits
from proxy.routing.tuning import ASSUMED_SECONDS_PER_TOKEN

# How much of a first sample each term may explain. A step is mostly its fixed cost, or engines
# would not batch, and a prefill is mostly its tokens.
_STEP_SHARES = (1.0, 0.3, 0.3, 1.0)
_PREFILL_SHARES = (0.5, 1.0, 0.03)
_CHUNK_SHARES = (1.0, 0.5)
_HANDOFF_SHARES = (1.0, 0.5, 1.0)
_SIZES = map(len, (_STEP_SHARES, _PREFILL_SHARES, _CHUNK_SHARES, _HANDOFF_SHARES))
_BLANK = Fits(*map(fits.blank, _SIZES))
# Another rank's costs may all be off by this share, since its GPU may be another.
_BORROWED_SCALE = 0.3
_SURE = 0.25  # A cost is relied on once its doubt is less than this share of it.


class Costs:
    __slots__ = (*Fits.__struct_fields__, "unshared")

    def __init__(self) -> None:
        self.steps, self.prefills = _BLANK.steps, _BLANK.prefills
        self.chunks, self.handoffs = _BLANK.chunks, _BLANK.handoffs
        self.unshared = False  # Whether this replica has learned something since its last report.

    @property
    def knows_steps(self) -> bool:
        return self.steps is not _BLANK.steps

    @property
    def knows_prefills(self) -> bool:
        return self.prefills is not _BLANK.prefills

    def step(self, streams: float, kv_tokens: float) -> float:
        fixed, per_stream, per_kv_token, _ = self.steps.costs
        return fixed + per_stream * streams + per_kv_token * kv_tokens

    def doubt_of_step(self, streams: float, kv_tokens: float) -> float:
        return fits.doubt(self.steps, (1.0, streams, kv_tokens, 0.0))

    def stall(self, tokens: float, context: float = 0.0) -> float:
        """The seconds by which prefilling these tokens holds up a rank's streams."""
        per_token = self.steps.costs[3]
        if self.steps.covariance[3][3] < (_SURE * per_token) ** 2:
            return tokens * per_token
        if self.knows_prefills:
            return self.prefill(tokens, context, 0.0) - self.prefills.costs[0]
        # Aggregated workers show no prefill's end without a stream.
        return tokens * (per_token or ASSUMED_SECONDS_PER_TOKEN)

    def prefill(self, tokens: float, context: float, step: float) -> float:
        """The seconds to the first token, beside streams with this `step` and no other prefill."""
        if step or not self.knows_prefills:
            waited, per_token = self.chunks.costs
            return self.stall(tokens, context) + (max(1.0, waited) + per_token * tokens) * step
        fixed, per_token, per_attended = self.prefills.costs
        return fixed + tokens * (per_token + per_attended * context)

    def handoff(self, tokens: int, step: float) -> float:
        return fits.predict(self.handoffs, (1.0, tokens, step))

    def learn_step(
        self, seconds: float, streams: float, kv_tokens: float, prefilled: float, error: float
    ) -> None:
        features = 1.0, streams, kv_tokens, prefilled
        self.steps = fits.learn(self.steps, features, seconds, _STEP_SHARES, error)
        self.unshared = True

    def learn_prefill(
        self, seconds: float, tokens: int, context: float, step: float, waited: float
    ) -> None:
        """`waited` is how long the work ahead was expected to take, which counts as more tokens."""
        own = self.prefill(tokens, context, step) - self.prefill(0, 0, step)
        scale = 1 + waited / own if own > 0 else 1.0
        if step:
            stall = scale * self.stall(tokens, context)
            features, error = (step, scale * tokens * step), waited / 2 + _SURE * stall
            rest = max(step, seconds - stall)
            self.chunks = fits.learn(self.chunks, features, rest, _CHUNK_SHARES, error)
        else:
            terms = 1.0, scale * tokens, scale * tokens * context
            self.prefills = fits.learn(self.prefills, terms, seconds, _PREFILL_SHARES, waited / 2)
        self.unshared = True

    def learn_handoff(self, seconds: float, tokens: int, step: float) -> None:
        self.handoffs = fits.learn(self.handoffs, (1.0, tokens, step), seconds, _HANDOFF_SHARES)
        self.unshared = True

    def as_fits(self) -> Fits:
        return Fits(self.steps, self.prefills, self.chunks, self.handoffs)

    def adopt(self, theirs: Fits) -> None:
        """Every replica builds on the fit with the most samples, so together they keep one."""
        self.steps = _fuller(self.steps, theirs.steps)
        self.prefills = _fuller(self.prefills, theirs.prefills)
        self.chunks = _fuller(self.chunks, theirs.chunks)
        self.handoffs = _fuller(self.handoffs, theirs.handoffs)


def lend(ranks: list[Costs]) -> None:
    """Give each rank that has no samples of a kind the costs of the rank that has the most."""
    for kind in Fits.__struct_fields__:
        known = [getattr(costs, kind) for costs in ranks]
        if all(fit.samples for fit in known):
            continue
        if (best := max(known, key=lambda fit: fit.samples)).samples:
            borrowed = _borrowed(best)
            for costs, fit in zip(ranks, known, strict=True):
                if not fit.samples:
                    setattr(costs, kind, borrowed)


def _borrowed(fit: Fit) -> Fit:
    covariance = [
        [
            entry + _BORROWED_SCALE**2 * (cost * other)
            for entry, other in zip(row, fit.costs, strict=True)
        ]
        for row, cost in zip(fit.covariance, fit.costs, strict=True)
    ]
    return replace(fit, samples=0, covariance=covariance)


def _fuller(ours: Fit, theirs: Fit) -> Fit:
    """A later release may fit other terms, and then each keeps its own."""
    size = len(ours.costs)
    alike = len(theirs.costs) == size and [*map(len, theirs.covariance)] == [size] * size
    return theirs if theirs.samples > ours.samples and alike else ours
