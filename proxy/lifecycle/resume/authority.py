"""Gets a broken stream's token ids from its engine, or checks ours against it.

Our own ids can be wrong in two ways, and either would make the answer go on from another prompt.
The engine may render a chat otherwise than we do, and we may have loaded another model's
vocabulary. So a prompt's ids are, in this order:

1. those that the engine told along with its answer, or that the client gave;
2. those that a worker's `/tokenize` gives;
3. our own, if our vocabulary is the engine's and the engine counts as many.

Every engine reports a count, so one without `/tokenize` is asked for a single token of the same
request. That costs a prefill, which the continuation then finds in the cache.

In a rollout, one name may stand for two vocabularies. So a worker whose record names other
weights is neither asked for ids nor given any, until it has made the same ids of the prompt.
"""

from array import array
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from controlplane.workers import Worker
from proxy.engines.adapter import unstreamed
from proxy.engines.tokenizer import EngineTokenizer
from proxy.placement import Placer
from proxy.prompts import ChatStyle, ChatTokenizer, Untokenizable
from proxy.protocol.chunks import CHAT, COMPLETIONS
from proxy.protocol.errors import NoRoom, detach
from proxy.protocol.fields import NULL, Fields, is_list, only, parse_answer, raw, without
from proxy.request import Sequence

# Vocabularies cut ordinary English much alike. Of this, hardly two make as many tokens.
SAMPLE = (
    "Zwölf Boxkämpfer, 1234567890 овец, 東京の天気\n\n\tdef __init__(self):  # 🙂 "
    "नमस्ते 안녕하세요 0x7fffffff    antidisestablishmentarianism"
)
SAMPLED_OUTPUT_CHARACTERS = 200  # With these it still fits a context of 512 tokens.
# A tokenizer may mark the start of a text, so output is tokenized after one of these. The second
# is for output whose first character would join the first.
RUN_UPS = ("\n", "x")


@dataclass(frozen=True, slots=True)
class Witnesses:
    """A replica's ways to ask workers about tokens."""

    placer: Placer
    tokenizer: EngineTokenizer
    # Runs a sequence of the proxy's own, and waits for workers as a broken stream does.
    probe: Callable[[Sequence], Awaitable[None]]


class Authority:
    """Answers for one sequence, whose stream `worker` began."""

    def __init__(self, witnesses: Witnesses, sequence: Sequence, worker: Worker) -> None:
        self._witnesses = witnesses
        self._sequence = sequence
        self._worker = worker
        self._counted = sequence.timeline.counted_tokens  # By the workers that began the stream.
        self._prompt_ids: array[int] | None = None
        self._trusted = [worker]  # One for each set of weights to which its ids mean the same.
        self.vocabulary_agrees: bool | None = None  # None until it has been checked.

    async def prompt_ids(self, told: list[int] | None) -> "array[int] | None":
        """None if they cannot be known. `told` came with the answer. Raises `NoRoom`."""
        ids = await self._find_prompt_ids(told)
        with suppress(TypeError, OverflowError):
            self._prompt_ids = None if ids is None else array("I", ids)
        return self._prompt_ids

    async def shares_vocabulary(self, worker: Worker) -> bool:
        """Whether the stream's ids mean the same to this worker."""
        if not self._is_trusted(worker):
            sequence, ids = self._sequence, self._prompt_ids
            encode = self._witnesses.tokenizer.encode
            if ids is None:  # The stream has no ids yet, so they can be this worker's.
                self._trusted = [worker]
            elif await encode([worker], sequence.fields, sequence.request.account) == ids.tolist():
                self._trusted.append(worker)
        return self._is_trusted(worker)

    def workers_with_other_weights(self) -> set[str]:
        workers = self._witnesses.placer.workers_of(self._sequence.request.model)
        return {worker.id for worker in workers if not worker.has_weights_of(self._worker)}

    async def prompt_tokens(self, told: list[int] | None) -> int | None:
        """A count that is good enough for usage. It waits for no worker."""
        if told or self._counted:
            return len(told) if told else self._counted
        fields = self._sequence.fields
        ids = None if self._prompt_is_ids else await self._tokenize(fields)
        if ids is None and not self._sequence.request.model.count_check.mismatch:
            ids = await self._our_ids(fields)
        return None if ids is None else len(ids)

    async def tokenizer(self, output: str) -> ChatTokenizer | None:
        """Ours, if it has the engine's vocabulary. If the prompt's ids show it, none is probed."""
        tokenizer = self._sequence.request.model.tokenizer
        if tokenizer is not None and self.vocabulary_agrees is None:
            shown = not self._worker.engine.can.tokenize and await self._agrees_on_prompt()
            self.vocabulary_agrees = shown or await self._agrees_on_sample(output)
        return tokenizer if self.vocabulary_agrees else None

    async def output_ids(self, text: str) -> list[int] | None:
        """The engine's ids for a text that goes on from another."""
        for run_up in RUN_UPS:
            before = await self._tokenize({"prompt": raw(run_up)})
            ids = before and await self._tokenize({"prompt": raw(run_up + text)})
            if before and ids and ids[: len(before)] == before:
                return ids[len(before) :]
        return None

    @property
    def _prompt_is_ids(self) -> bool:
        return self._sequence.path != CHAT and is_list(self._sequence.fields.get("prompt", NULL))

    async def _find_prompt_ids(self, told: list[int] | None) -> list[int] | None:
        path, fields = self._sequence.path, self._sequence.fields
        if told or self._prompt_is_ids:
            return told or parse_answer(bytes(fields["prompt"]))
        if (ids := await self._tokenize(fields)) is None:
            can_tokenize, ours = self._worker.engine.can.tokenize, await self._our_ids(fields)
            if ours is None and not can_tokenize:
                return None
            count = (not can_tokenize and self._counted) or await self._count(path, fields)
            if (ids := await self._tokenize(fields)) is None:  # Workers may have come meanwhile.
                agree = ours is not None and len(ours) == count and await self.tokenizer("")
                return ours if agree else None
        return ids if self._counted in (None, len(ids)) else None

    async def _agrees_on_prompt(self) -> bool:
        if self._prompt_ids is None or self._prompt_is_ids:
            return False
        try:
            return await self._our_ids(self._sequence.fields) == self._prompt_ids.tolist()
        except NoRoom as shortage:
            detach(shortage)
            return False

    async def _agrees_on_sample(self, output: str) -> bool:
        sample = raw(SAMPLE + output[:SAMPLED_OUTPUT_CHARACTERS])
        fields = only(self._sequence.fields, "model") | {"prompt": sample}
        ours = await self._our_ids(fields)
        if (theirs := await self._tokenize(fields)) is not None:
            return ours == theirs
        return ours is not None and len(ours) == await self._count(COMPLETIONS, fields)

    async def _our_ids(self, fields: Fields) -> list[int] | None:
        request = self._sequence.request
        if (tokenizer := request.model.tokenizer) is None:
            return None
        try:
            styled = _in_style(tokenizer, ChatStyle.of(self._worker))
            return await styled.encode_prompt(fields, request.account)
        except Untokenizable as error:
            detach(error)
            return None

    async def _tokenize(self, fields: Fields) -> list[int] | None:
        request, failed = self._sequence.request, self._sequence.routing.avoid
        workers = self._witnesses.placer.workers_of(request.model)
        alike = [worker for worker in workers if self._reads_alike(worker, fields)]
        alike = [worker for worker in alike if worker.id not in failed] or alike
        if alike and not any(map(self._is_trusted, alike)):
            await self.shares_vocabulary(alike[0])
        trusted = filter(self._is_trusted, alike)
        return await self._witnesses.tokenizer.encode(trusted, fields, request.account)

    async def _count(self, path: bytes, fields: Fields) -> int | None:
        """How many tokens the engine makes of a prompt."""
        fields = unstreamed(without(fields, "max_completion_tokens", "min_tokens"))
        probe = self._sequence.probe(path, fields | {"max_tokens": raw(1)})
        workers = self._witnesses.placer.workers_of(probe.request.model)
        probe.routing.avoid.update(w.id for w in workers if not self._is_witness(w, fields))
        await self._witnesses.probe(probe)
        reader = probe.timeline.prefill_worker or probe.timeline.decode_worker
        is_witness = reader is not None and self._is_witness(reader, fields)
        return probe.timeline.counted_tokens if is_witness else None

    def _is_witness(self, worker: Worker, fields: Fields) -> bool:
        return self._is_trusted(worker) and self._reads_alike(worker, fields)

    def _is_trusted(self, worker: Worker) -> bool:
        """A client that gives ids vouches for them on every worker of the name."""
        return any(map(worker.has_weights_of, self._trusted)) or self._prompt_is_ids

    def _reads_alike(self, worker: Worker, fields: Fields) -> bool:
        return "messages" not in fields or ChatStyle.of(worker) == ChatStyle.of(self._worker)


@lru_cache(maxsize=4)  # It compiles a template, and a worker's streams all break at once.
def _in_style(tokenizer: ChatTokenizer, style: ChatStyle) -> ChatTokenizer:
    return tokenizer.with_style(style)
