"""Makes the checks on one route. Which of a pair's workers a fault belongs to is decided later."""

import os
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from controlplane.capabilities import Handoff
from controlplane.overview.reports import TokenMismatch
from controlplane.workers import Role, Worker
from muster.doctor.answers import Answer, Failure
from muster.doctor.caches import check_cache
from muster.doctor.client import CONFIRMATIONS, RouteClient
from muster.doctor.findings import (
    Check,
    Finding,
    Problem,
    Result,
    advice,
    fault,
    ok,
    skipped,
    together,
)
from muster.doctor.hand_offs import check_hand_off, check_transferred_text
from muster.doctor.private_proxy import Access, private_proxy
from muster.doctor.prompts import story
from muster.doctor.resumes import check_resume
from muster.doctor.survey import ModelState, Survey
from proxy.routing.settings import PolicySettings, RoutingSettings

NO_TOKENIZER = os.devnull  # A name that cannot be loaded.


@dataclass(frozen=True)
class Questions:
    """What every route is asked in one run, so that their answers can be compared."""

    stories: tuple[str, ...]
    chat: str

    @classmethod
    def fresh(cls) -> "Questions":
        return cls(tuple(story() for _ in range(CONFIRMATIONS + 1)), story())


@dataclass(eq=False)
class Examination:
    workers: tuple[Worker, ...]  # One, or prefill and decode.
    findings: dict[Check, Finding] = field(default_factory=dict)  # Of the route as a whole.
    cache_findings: dict[Check, Finding] = field(default_factory=dict)  # Of its first worker.
    culprit: Worker | None = None  # If a failed request shows for certain whose fault it was.
    texts: tuple[str, ...] = ()  # Its answers to the stories of the `Questions`.
    chat_tokens: int | None = None  # The engine's count of their chat.

    @property
    def is_pair(self) -> bool:
        return len(self.workers) > 1


def answers_alone(worker: Worker) -> bool:
    return worker.role is Role.AGGREGATED or worker.engine.can.handoff is not Handoff.DUAL_DISPATCH


@dataclass
class Examiner:
    survey: Survey
    access: Access
    questions: Questions = field(default_factory=Questions.fresh)

    async def examine(self, workers: Sequence[Worker]) -> Examination:
        """It ends at the first request that fails, since each may leave blocks pinned."""
        exam = Examination(tuple(workers))
        if exam.is_pair and answers_alone(workers[0]):  # Their caches have been checked already.
            workers = [replace(worker, feed_url=None) for worker in workers]
        async with private_proxy(workers, self.access, self._routing(workers[0])) as proxy:
            client = RouteClient(proxy, workers)
            try:
                await (self._examine_pair if exam.is_pair else self._examine_alone)(exam, client)
            except Failure as failure:
                self._note_failure(exam, failure)
        return exam

    async def _examine_alone(self, exam: Examination, client: RouteClient) -> None:
        if not await _find_form(client):
            exam.findings = dict.fromkeys(Check, skipped("It serves embeddings, and no text."))
            exam.findings[Check.ANSWERS] = ok("It answered a request for an embedding.")
            return
        await client.ask(story(), stream=True)
        exam.findings[Check.ANSWERS] = ok("It answered alone, whole and streamed.")
        await self._check_prompts(exam, client)
        if exam.workers[0].role is Role.AGGREGATED:
            await self._check_resume(exam, client)

    async def _examine_pair(self, exam: Examination, client: RouteClient) -> None:
        prefill = exam.workers[0]
        exam.findings[Check.HAND_OFF] = await check_hand_off(client, self.access)
        if exam.findings[Check.HAND_OFF].result is not Result.OK:
            return
        if answers_alone(prefill):
            routing = self._routing(prefill)
            async with private_proxy(client.workers[:1], self.access, routing) as proxy:
                text = await check_transferred_text(client, RouteClient(proxy, [prefill]))
        else:
            exam.findings[Check.ANSWERS] = ok("It answered as one of a pair.")
            await self._check_prompts(exam, client)
            text = await check_transferred_text(client, None)
        exam.findings[Check.GREEDY_TEXT] = text
        await self._check_resume(exam, client)

    async def _check_prompts(self, exam: Examination, client: RouteClient) -> None:
        """The checks that need no pair, unless the engine answers only in pairs."""
        first = exam.workers[0]
        answers = [await client.ask(prompt) for prompt in self.questions.stories]
        if not any(answer.is_parsed for answer in answers):
            exam.texts = tuple(answer.text for answer in answers)
        exam.findings[Check.TOKEN_COUNTS] = await self._check_counts(exam, client)
        knows_tokens = all(answer.counted_tokens == answer.prompt_tokens for answer in answers)
        events, hits = await check_cache(client, self.access, knows_tokens=knows_tokens)
        if first.id in self.survey.unread_feeds:
            events = skipped("The proxies' routing policy reads no caches.")
        exam.cache_findings = {Check.KV_EVENTS: events, Check.PREDICTED_HITS: hits}

    async def _check_counts(self, exam: Examination, client: RouteClient) -> Finding:
        others = []
        try:
            chat = await client.ask(self.questions.chat, max_tokens=1, chat=True)
            exam.chat_tokens = chat.prompt_tokens
        except Failure as failure:
            if not failure.is_refusal:
                raise
            others.append(advice(Problem.NO_TEMPLATE, f"It refuses a chat: {failure}"))
        if untold := self._without_tokenizer(exam.workers[0], await client.proxy.model()):
            return untold
        mismatches = map(self.survey.mismatches.get, (worker.id for worker in exam.workers))
        others += map(_seen_by_proxies, filter(None, mismatches))
        counts = (_counts(answer, chat=chat) for chat, answer in client.first_answers.items())
        return together(*counts, *others)

    async def _check_resume(self, exam: Examination, client: RouteClient) -> None:
        first = exam.workers[0]
        if self._proxies_model(first).tokenizer and not (await client.proxy.model()).tokenizer:
            finding = skipped("The proxies' tokenizer cannot be loaded here.")
        else:
            finding = await check_resume(client, self.access, self._routing(first))
        exam.findings[Check.RESUME] = finding

    def _without_tokenizer(self, worker: Worker, loaded: ModelState) -> Finding | None:
        if loaded.tokenizer:
            return None
        theirs = self._proxies_model(worker)
        error = theirs.tokenizer_error or loaded.tokenizer_error or "it is still loading"
        if theirs.is_loading and not (worker.tokenizer or worker.model):
            error = "the worker's record names none"
        if theirs.tokenizer:
            return skipped(f"Run this where the proxies' tokenizer can be loaded ({error}).")
        return advice(Problem.NO_TOKENIZER, f"The proxies have no tokenizer ({error}).")

    def _proxies_model(self, worker: Worker) -> ModelState:
        return self.survey.models.get(worker.model, ModelState())

    def _routing(self, worker: Worker) -> RoutingSettings:
        """The default policy, with the tokenizer and the block size of the cluster's proxies."""
        theirs = self._proxies_model(worker)
        tokenizer = theirs.tokenizer
        if theirs.is_loading:
            tokenizer = worker.tokenizer or worker.model
        policy = PolicySettings()
        if block_tokens := self.survey.block_tokens.get(worker.id):
            policy = PolicySettings(tokens_per_block=block_tokens)
        return RoutingSettings(policy, policy, policy, tokenizer=tokenizer or NO_TOKENIZER)

    def _note_failure(self, exam: Examination, failure: Failure) -> None:
        said, first = str(failure), exam.workers[0]
        if failure.code == "total_timeout":
            said = f"No whole answer came in {self.access.timeout:g} s."
        said = said.replace(f"The {Role.AGGREGATED} worker", "It")  # Its role may be another.
        is_locked = "--worker-api-key" in said
        problem = Problem.TRANSFER_FAILS if exam.is_pair else Problem.DOWN
        check = Check.HAND_OFF if exam.is_pair else Check.ANSWERS
        exam.findings[check] = fault(Problem.KEY_REFUSED if is_locked else problem, said)
        for worker in exam.workers:
            # Any other error of a leg may come of its partner's.
            is_certain = is_locked or (worker is first and answers_alone(first))
            if is_certain and said.startswith(f"The {worker.role} worker"):
                exam.culprit = worker


async def _find_form(client: RouteClient) -> bool:
    """Whether the worker generates text. Raises its refusal of a completion if it takes nothing."""
    try:
        await client.ask(story())
    except Failure as refusal:
        if not refusal.is_refusal:
            raise
        client.chats_only = await _succeeds(client.ask(story(), chat=True))
        if not (client.chats_only or await _succeeds(client.embed(story()))):
            raise
        return client.chats_only
    return True


async def _succeeds(request: Awaitable[object]) -> bool:
    try:
        await request
    except Failure:
        return False
    return True


def _counts(answer: Answer, *, chat: bool) -> Finding:
    kind = "chat" if chat else "prompt"
    problem = Problem.OTHER_TEMPLATE if chat else Problem.OTHER_TOKENIZER
    ours, theirs = answer.counted_tokens, answer.prompt_tokens
    if theirs is None:
        return skipped("It reports no usage.")
    if ours == theirs:
        return ok(f"Both count {ours} in a {kind}.")
    return fault(problem, f"Muster counts {ours} tokens in a {kind}, and the engine {theirs}.")


def _seen_by_proxies(mismatch: TokenMismatch) -> Finding:
    """Clients' chats have tools and parts that ours lack."""
    problem = Problem.OTHER_TEMPLATE if mismatch.is_chat else Problem.OTHER_TOKENIZER
    counts = f"{mismatch.our_tokens} tokens, and the engine {mismatch.engine_tokens}"
    return advice(problem, f"In a client's request a proxy has counted {counts}.")
