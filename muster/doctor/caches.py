"""Checks a worker's KV events, and that the cache hit which a proxy predicts is the real one.

A proxy credits a worker with a prompt's blocks when it sends the prompt there, and drops that
credit as KV events name the same blocks. The private proxy sends only our prompts. So its credit
going shows that our own blocks were announced, whatever else the worker is serving. The same prompt
is then sent again with another last word, and the prediction is compared with the engine's report.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from controlplane.workers import Worker
from muster.doctor.client import RouteClient
from muster.doctor.findings import Finding, Problem, advice, fault, ok, skipped
from muster.doctor.fixes import fix_for
from muster.doctor.private_proxy import POLL_SECONDS, Access
from muster.doctor.scrapes import scrape
from muster.doctor.survey import WorkerState

BLOCKS = 6  # Well above the one block by which a prediction may be off.
USUAL_TOKENS = 320  # The block size may be only a guess, and few are above 256.
LONG_TOKENS = 2400  # Models with state-space layers have blocks of up to some 2,000 tokens.
MAX_TOKENS = 8192  # Four of those, and a fraction of a second on a GPU.
# One may be too short to fill a block, and one may teach the proxy the block size. A busy worker
# may also evict a prompt at once.
MAX_TRIALS = 3
MAX_HIDDEN_RANKS = 8  # A worker that picks its own rank may need so many tries to pick one twice.
EVENT_SECONDS = 5.0  # An idle worker that is polled is polled each second.

_POLLED_LATE = "An older release is polled only after the cluster's own requests."


@dataclass(frozen=True)
class _Trial:
    feed: str
    block_tokens: int
    has_blocks: bool  # The prompt was long enough to tell anything at that block size.
    is_announced: bool
    predicted: int
    reported: int | None

    @property
    def agrees(self) -> bool:
        """Some engines also reuse part of a block."""
        if not self.reported:
            return False
        return abs(self.predicted - self.reported) <= self.block_tokens

    @property
    def passes(self) -> bool:
        return self.is_announced and (self.agrees or self.reported is None)

    @property
    def may_be_too_short(self) -> bool:
        return self.reported == 0 or (self.feed == "silent" and self.reported is None)


async def check_cache(
    client: RouteClient, access: Access, *, knows_tokens: bool
) -> tuple[Finding, Finding]:
    """The findings on KV events and on predicted hits, of the worker that prefills."""
    worker = client.workers[0]
    tokens = _length((await client.proxy.worker(worker.id)).block_tokens)
    for _ in range(MAX_TRIALS):
        trial = await _try(client, tokens, knows_tokens)
        if trial.feed == "live" and knows_tokens and not trial.passes:
            tokens = _length(trial.block_tokens)
        elif trial.may_be_too_short and tokens < LONG_TOKENS:
            tokens = LONG_TOKENS
        else:
            break
    if not trial.has_blocks:
        too_short = skipped(f"Its context is too short for blocks of {trial.block_tokens} tokens.")
        return too_short, too_short
    return await _events(worker, trial, access, knows_tokens), _hits(trial, knows_tokens)


def _length(block_tokens: int) -> int:
    return min(max(USUAL_TOKENS, BLOCKS * block_tokens), MAX_TOKENS)


async def _try(client: RouteClient, tokens: int, knows_tokens: bool) -> _Trial:
    worker_id = client.workers[0].id
    before = await client.proxy.worker(worker_id)
    prompt, first = await client.ask_long(tokens, max_tokens=1)

    def is_resized(state: WorkerState) -> bool:
        return state.block_tokens != before.block_tokens  # This also drops the credit.

    def is_announced(state: WorkerState) -> bool:
        return not is_resized(state) and state.routed_blocks <= before.routed_blocks + 1

    def is_settled(state: WorkerState) -> bool:
        has_news = is_announced(state) or is_resized(state) or not knows_tokens
        return state.feed == "none" or (state.feed == "live" and has_news)

    after = before
    with suppress(TimeoutError):
        async with asyncio.timeout(EVENT_SECONDS):
            while not is_settled(after := await client.proxy.worker(worker_id)):  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
    # An engine always computes the last token. This one is no longer, and so it fits too.
    may_miss = after.feed == "live" and client.workers[0].engine.can.choose_rank
    for _ in range(MAX_HIDDEN_RANKS if may_miss else 1):
        again = await client.ask(prompt.rpartition(" ")[0] + " I", max_tokens=1)
        if again.cached_tokens != 0:
            break
    return _Trial(
        after.feed,
        after.block_tokens,
        has_blocks=after.feed != "live" or first.counted_tokens >= 2 * after.block_tokens,
        is_announced=is_announced(after),
        predicted=again.predicted_hit,
        reported=again.cached_tokens,
    )


async def _events(worker: Worker, trial: _Trial, access: Access, knows_tokens: bool) -> Finding:
    if trial.feed == "none":
        if fix_for(Problem.EVENTS_OFF, worker.engine) is None:
            return skipped("This engine has no KV events.")
        return advice(Problem.EVENTS_OFF, "None are read, so routing goes by its own history.")
    if trial.feed == "down":
        return fault(Problem.FEED_DOWN, f"Its cache feed at {worker.feed_url} cannot be read.")
    if trial.feed == "silent":
        return await _silence(worker, trial, access)
    if not knows_tokens:
        return skipped("Events come, but it takes the engine's tokens to match them to a prompt.")
    if trial.is_announced:
        return ok(f"A new prompt's blocks of {trial.block_tokens} tokens were announced.")
    detail = f"Events have come, but none named a new prompt's blocks in {EVENT_SECONDS:g} s."
    if worker.engine.can.poll_kv_events:
        return skipped(f"{detail} {_POLLED_LATE}")
    return fault(Problem.EVENTS_LOST, detail)


async def _silence(worker: Worker, trial: _Trial, access: Access) -> Finding:
    detail = f"No usable event came in {EVENT_SECONDS:g} s, so routing goes by its own history."
    can = worker.engine.can
    if trial.reported == 0:
        return advice(Problem.CACHE_OFF, detail)
    if can.send_unchained_hashes and worker.version.startswith("0."):
        return advice(Problem.EVENTS_UNUSABLE, detail)
    orphans = "muster_agent_kv_event_orphans_total"
    if worker.agent_url and await scrape(worker.agent_url, access.cluster_secret, orphans):
        return advice(Problem.EVENTS_UNUSABLE, f"{detail} Its agent has missed earlier events.")
    if can.poll_kv_events:  # Such an engine does not say whether they are on.
        return advice(Problem.EVENTS_OFF, f"{detail} {_POLLED_LATE}")
    return fault(Problem.EVENTS_LOST, f"The engine is set up to send events. {detail}")


def _hits(trial: _Trial, knows_tokens: bool) -> Finding:
    if trial.reported is None:
        detail = "It reports no cached tokens for a repeated prompt, so predictions go unchecked."
        return advice(Problem.NO_CACHE_REPORT, detail)
    by_events = trial.feed == "live" and trial.is_announced
    if not (trial.reported or by_events):
        return advice(Problem.CACHE_OFF, "It had cached nothing of a repeated prompt.")
    if not knows_tokens:
        return skipped("It takes the engine's tokens to predict a hit.")
    detail = f"{trial.predicted} cached tokens were predicted, and it reported {trial.reported}."
    if trial.agrees:
        return ok(detail)
    if by_events:
        return fault(Problem.EVENTS_WRONG, detail)
    return advice(Problem.HITS_DIFFER, detail)
