"""Gets a broken stream's token ids from its engine, or checks ours against it.

Our own ids can be wrong in two ways, and either would make the answer go on from another prompt.
The engine may render a chat otherwise than we do, and we may have loaded another model's
vocabulary. So a prompt's ids are, in this order:

1. those that the engine told along with its answer, or that the client gave;
2. those that a worker's `/tokenize` gives;
3. our own, if our vocabulary is the engine's and the engine counts as many.

In a rollout, one name may stand for two vocabularies. So only workers with the weights that began
the stream are trusted at first. Any other is vetted before it is asked for ids or given any.
"""

from array import array
from contextlib import suppress
from functools import lru_cache

from controlplane.workers import State, Worker
from proxy.lifecycle.resume.safety import needs_token_ids
from proxy.lifecycle.resume.witnesses import IsWitness, Witnesses
from proxy.prompts import ChatStyle, ChatTokenizer, Untokenizable
from proxy.protocol.chunks import CHAT, COMPLETIONS
from proxy.protocol.errors import NoRoom, detach
from proxy.protocol.fields import NULL, Fields, is_list, only, parse_answer, raw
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
# What each of the prompt's ids takes: kept in an array and in the continuation, and in a list.
KEPT_BYTES_PER_ID = 12
LISTED_BYTES_PER_ID = 48


class Authority:
    """Answers for one sequence, whose stream `worker` began."""

    def __init__(self, witnesses: Witnesses, sequence: Sequence, worker: Worker) -> None:
        self._witnesses = witnesses
        self._sequence = sequence
        self._worker = worker
        self._counted = sequence.timeline.counted_tokens  # By the workers that began the stream.
        self._prompt_ids: array[int] | None = None
        # These two have one worker for each set of weights that the stream has met.
        self._trusted = [worker]
        self._distrusted: list[Worker] = []
        self._checked: ChatTokenizer | None = None  # The model may load another meanwhile.
        self.vocabulary_agrees: bool | None = None  # None until it has been checked.

    async def prompt_ids(self, told: list[int] | None) -> "array[int] | None":
        """None if they cannot be known. `told` came with the answer. Raises `NoRoom`."""
        if told or self._prompt_is_ids:
            ids = told or parse_answer(bytes(self._sequence.fields["prompt"]))
        else:
            ids = await self._tokenize(self._sequence.fields) or await self._confirmed_ids()
            if ids and self._counted not in (None, len(ids)):
                ids = None
        with suppress(TypeError, OverflowError):
            self._prompt_ids = None if ids is None else array("I", ids)
        return self._prompt_ids

    async def prompt_tokens(self, told: list[int] | None) -> int | None:
        """A count that is good enough for usage. It waits for no worker."""
        if told or self._counted:
            return len(told) if told else self._counted
        sequence, fields = self._sequence, self._sequence.fields
        ids = None
        if not self._prompt_is_ids:
            ids = await self._witnesses.ids(sequence, fields, self._witnesses_for(fields))
        if ids is None and not sequence.request.model.count_check.mismatch:
            ids = await self._our_ids(fields)
        return None if ids is None else len(ids)

    async def tokenizer(self, output: str) -> ChatTokenizer | None:
        """Ours, if it has the engine's vocabulary. If the prompt's ids show it, none is probed."""
        tokenizer = self._checked = self._ours
        if tokenizer is not None and self.vocabulary_agrees is None:
            if not self._worker.engine.can.tokenize and await self._agrees_on_prompt():
                self.vocabulary_agrees = True
            else:
                await self._find_witness()
                self.vocabulary_agrees = await self._agrees_on_sample(output, self.trusts)
        return tokenizer if self.vocabulary_agrees else None

    async def output_ids(self, text: str) -> list[int] | None:
        """The engine's ids for a text that goes on from another."""
        await self._find_witness()
        for run_up in RUN_UPS:
            before = await self._tokenize({"prompt": raw(run_up)})
            ids = before and await self._tokenize({"prompt": raw(run_up + text)})
            if before and ids and ids[: len(before)] == before:
                return ids[len(before) :]
        return None

    def reasoning_tags(self) -> tuple[str, str] | None:
        """By the chat template with which the stream began."""
        if (tokenizer := self._ours) is None:
            return None
        styled = _in_style(tokenizer, ChatStyle.of(self._worker))
        return styled.reasoning_tags(self._sequence.fields)

    # Which workers may be asked for ids, and given them

    def trusts(self, worker: Worker) -> bool:
        """A client that gives ids vouches for them on every worker of the name."""
        is_alike = worker.id == self._worker.id or any(map(worker.has_weights_of, self._trusted))
        return is_alike or self._prompt_is_ids

    async def vet(self, worker: Worker) -> bool:
        """Find out whether the stream's ids mean the same to this worker, and trust it if so."""
        if not (self.trusts(worker) or any(map(worker.has_weights_of, self._distrusted))):
            is_same = await self._has_same_vocabulary(worker)
            (self._trusted if is_same else self._distrusted).append(worker)
        return self.trusts(worker)

    def trusted_workers(self) -> list[Worker]:
        workers = self._witnesses.workers_for(self._sequence)
        return [each for each in workers if each.state is State.SERVING and self.trusts(each)]

    def workers_with_other_weights(self) -> set[str]:
        workers = self._witnesses.workers_for(self._sequence)
        return {worker.id for worker in workers if not worker.has_weights_of(self._worker)}

    async def _has_same_vocabulary(self, worker: Worker) -> bool:
        """The first worker may be dead, so the prompt's ids or our tokenizer must speak for it."""
        sequence, is_alike = self._sequence, worker.has_weights_of
        if self._prompt_ids is None:
            ours_is_the_streams = self._ours_is_the_first_workers
        else:
            theirs = await self._witnesses.ids(sequence, sequence.fields, is_alike)
            if theirs == self._prompt_ids.tolist():
                return True
            ours_is_the_streams = await self._agrees_on_prompt()
        return ours_is_the_streams and await self._agrees_on_sample("", is_alike)

    async def _find_witness(self) -> None:
        """Vet other workers, if those that are trusted have all failed the stream."""
        for worker in sorted(self._sound_workers(), key=self.trusts, reverse=True):
            if await self.vet(worker):
                return

    def _sound_workers(self) -> list[Worker]:
        workers = self._witnesses.workers_for(self._sequence)
        return [worker for worker in workers if worker.id not in self._sequence.routing.avoid]

    def _witnesses_for(self, fields: Fields, *, any_weights: bool = False) -> IsWitness:
        """Of a chat, only a worker with the same template is one."""
        style = ChatStyle.of(self._worker)

        def is_witness(worker: Worker) -> bool:
            reads_alike = "messages" not in fields or ChatStyle.of(worker) == style
            return reads_alike and (any_weights or self.trusts(worker))

        return is_witness

    # The engine's tokens and ours

    @property
    def _prompt_is_ids(self) -> bool:
        return self._sequence.path != CHAT and is_list(self._sequence.fields.get("prompt", NULL))

    @property
    def _ours(self) -> ChatTokenizer | None:
        model = self._sequence.request.model
        return self._checked or model.tokenizer_of(self._worker) or model.tokenizer

    @property
    def _ours_is_the_first_workers(self) -> bool:
        """By its name, and by the counts so far."""
        model = self._sequence.request.model
        return model.tokenizer_of(self._worker) is not None and not model.count_check.mismatch

    async def _tokenize(self, fields: Fields) -> list[int] | None:
        return await self._witnesses.ids(self._sequence, fields, self._witnesses_for(fields))

    async def _confirmed_ids(self) -> list[int] | None:
        """For a prompt that no trusted worker has tokenized: our ids, if the engine agrees."""
        sequence, fields = self._sequence, self._sequence.fields
        only_counts = not self._worker.engine.can.tokenize
        if not (only_counts or needs_token_ids(sequence)):
            return None  # Its text will do, and that is not worth a request.
        if (ours := await self._our_ids(fields)) is None and only_counts:
            return None
        if only_counts and self._counted:
            agrees = len(ours or ()) == self._counted
        elif not (agrees := await self._others_make(ours)):
            is_witness = self._witnesses_for(fields, any_weights=only_counts and self._needs_others)
            count = await self._witnesses.count(sequence, sequence.path, fields, is_witness)
            if theirs := await self._tokenize(fields):  # The count has waited for workers to come.
                return theirs
            agrees = len(ours or ()) == count or await self._others_make(ours)
        return ours if agrees and await self.tokenizer("") else None

    @property
    def _needs_others(self) -> bool:
        """Other weights may have another template. So they give no ids, but may confirm ours."""
        return self._ours_is_the_first_workers and not any(map(self.trusts, self._sound_workers()))

    async def _others_make(self, ours: list[int] | None) -> bool:
        if not (ours and self._needs_others):
            return False
        fields = self._sequence.fields
        anyone = self._witnesses_for(fields, any_weights=True)
        return await self._witnesses.ids(self._sequence, fields, anyone) == ours

    async def _agrees_on_prompt(self) -> bool:
        if self._prompt_ids is None or self._prompt_is_ids:
            return False
        try:
            return await self._our_ids(self._sequence.fields) == self._prompt_ids.tolist()
        except NoRoom as shortage:
            detach(shortage)
            return False

    async def _agrees_on_sample(self, output: str, is_witness: IsWitness) -> bool:
        sequence = self._sequence
        if sequence.needs_salt:  # A probe is a completion, which not every engine can salt.
            output = ""
        sample = raw(SAMPLE + output[:SAMPLED_OUTPUT_CHARACTERS])
        fields = only(sequence.fields, "model") | {"prompt": sample}
        if (ours := await self._our_ids(fields)) is None:
            return False
        if (theirs := await self._witnesses.ids(sequence, fields, is_witness)) is not None:
            return ours == theirs
        return len(ours) == await self._witnesses.count(sequence, COMPLETIONS, fields, is_witness)

    async def _our_ids(self, fields: Fields) -> list[int] | None:
        request = self._sequence.request
        if (tokenizer := self._ours) is None:
            return None
        try:
            styled = _in_style(tokenizer, ChatStyle.of(self._worker))
            return await styled.encode_prompt(fields, request.account)
        except Untokenizable as error:
            detach(error)
            return None


@lru_cache(maxsize=4)  # It compiles a template, and a worker's streams all break at once.
def _in_style(tokenizer: ChatTokenizer, style: ChatStyle) -> ChatTokenizer:
    return tokenizer.with_style(style)
