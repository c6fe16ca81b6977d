"""Compares routing's tokens with the engine's, and gets the engine's where ours will not do.

Most answers report how long their prompt was, so the comparison is free. A stream may not. For
such a one the worker is asked to tokenize the prompt afterwards, but only now and then.
"""

import logging
from collections.abc import Mapping
from time import monotonic

from msgspec import Raw

from controlplane.workers import Worker
from proxy.budget import MIB, Account
from proxy.engines.tokenizer import EngineTokenizer
from proxy.placement import Model
from proxy.prompts.bodies import prompt_field
from proxy.prompts.media import is_all_text
from proxy.prompts.tokenizer import DECODING_BYTES
from proxy.protocol.chunks import CHAT, COMPLETIONS
from proxy.protocol.errors import NoRoom, detach
from proxy.protocol.fields import Fields, is_text, only
from proxy.request import Sequence
from proxy.upstream.pools import WorkerPools

log = logging.getLogger(__name__)

MAX_ASKED_BYTES = 2 * MIB  # Half a million tokens. The engine would be busy for seconds.
SAMPLE_SECONDS = 10.0  # For each model.
MAX_SAMPLED_BYTES = MIB  # A sampled body outlives its request, and so its account.

# With these, the engine's prompt is not meant to be the one that we have read.
_PROMPT_EDITS = frozenset(
    {"truncate_prompt_tokens", "prompt_embeds", "suffix", "input_ids", "session_params"}
)


class TokenAudit:
    def __init__(self, pools: WorkerPools) -> None:
        self._pools = pools
        self._tokenizer = EngineTokenizer(pools)

    async def engine_tokens(
        self, workers: list[Worker], fields: Mapping[str, Raw], account: Account
    ) -> list[int] | None:
        """A prompt's tokens, for routing. None if no worker tells them."""
        name, prompt = prompt_field(fields)
        if not 0 < len(prompt) <= MAX_ASKED_BYTES:
            return None
        workers = [worker for worker in workers if worker.engine.can.tokenize]
        fields = dict(fields)
        if name != "messages":
            fields = only(fields, "add_special_tokens") | {"prompt": prompt}
        try:
            account.afford(len(prompt) * DECODING_BYTES)
            if workers and (is_all_text(prompt) if name == "messages" else is_text(prompt)):
                return await self._tokenizer.encode(workers, fields, account)
        except NoRoom as shortage:
            detach(shortage)
        return None

    def note(self, sequence: Sequence) -> None:
        """Take in a sequence that has been answered."""
        timeline, check = sequence.timeline, sequence.request.model.count_check
        ours, theirs = sequence.routing.own_tokens, timeline.counted_tokens
        if not ours or (ours == theirs and check.mismatch is None):
            return
        if sequence.path not in (CHAT, COMPLETIONS) or _PROMPT_EDITS & sequence.fields.keys():
            return
        worker = timeline.prefill_worker or timeline.decode_worker
        assert worker is not None
        model, fields = sequence.request.model, sequence.fields
        if theirs:
            _compare(model, worker, ours, theirs, is_chat=sequence.path == CHAT)
        elif monotonic() >= check.sample_after and _can_sample(worker, fields):
            check.sample_after = monotonic() + SAMPLE_SECONDS
            self._pools.run_in_background(self._sample(model, worker, ours, fields))

    async def _sample(self, model: Model, worker: Worker, ours: int, fields: Fields) -> None:
        if ids := await self._tokenizer.encode([worker], fields, Account.uncounted()):
            _compare(model, worker, ours, len(ids), is_chat="messages" in fields)


def _can_sample(worker: Worker, fields: Fields) -> bool:
    return worker.engine.can.tokenize and sum(map(len, fields.values())) <= MAX_SAMPLED_BYTES


def _compare(model: Model, worker: Worker, ours: int, theirs: int, *, is_chat: bool) -> None:
    if ours != theirs and model.count_check.mismatch is None:
        log.warning(
            "Worker %s counts %d tokens in a prompt for %r, and this proxy %d. See `muster status`",
            *(worker.id, theirs, model.name, ours),
        )
    model.count_check.note(worker.id, ours, theirs, is_chat=is_chat)
