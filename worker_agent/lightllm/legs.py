"""The prefill leg and the decode leg of a request, in LightLLM's paged flow.

The prefill worker tokenizes the prompt. The decode bridge fetches those ids from the room, and
gives them to its worker, which allocates KV pages and says where they are. The decode bridge posts
that to the room, and the prefill worker computes the KV and sends it there. The decode worker then
generates the answer. If that is long, the decode bridge starts further rounds by itself.

A worker says nothing of a request that fails inside it, so every wait has a deadline.
"""

import asyncio
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import dataclass

import httpx
import msgspec

from controlplane.tasks import alongside
from worker_agent.lightllm.completions import Body, Completion, ModelInfo
from worker_agent.lightllm.failures import BridgeError, bad_field, within
from worker_agent.lightllm.master import WorkerSession
from worker_agent.lightllm.messages import DecodeNode, Token, group_of, new_group
from worker_agent.lightllm.output import Answer, Json, OutputFormatter, Stream
from worker_agent.lightllm.pending import PendingRequest, PendingRequests, unless_interrupted
from worker_agent.lightllm.rooms import Prefill, PrefillBridges, RoomClient, Round
from worker_agent.lightllm.rounds import Rounds
from worker_agent.lightllm.sampling import Sampling, SamplingFields

# Prompt ids come within milliseconds, or never if the prompt is too long.
SUSPICIOUS_SILENCE = 1.0
TOKENIZING_TIMEOUT = 30.0  # Unlike the other steps, it never waits its turn for the GPU.


class _Count(msgspec.Struct):
    ntokens: int


@dataclass(frozen=True)
class LegRunner:
    session: WorkerSession
    model: ModelInfo
    requests: PendingRequests
    prefill_bridges: PrefillBridges
    client: httpx.AsyncClient  # For the worker's own HTTP routes,
    url: str  # which are here.
    timeout: float

    @contextmanager
    def claim(self, room: int) -> Iterator[PendingRequest]:
        """A request for one leg to run. However that ends, the worker is left without it."""
        with self.requests.hold(group_of(room)) as request:
            if request.claimed:
                raise bad_field("bootstrap_room", "is in use")
            request.claimed = True
            try:
                yield request
            except BridgeError as failure:
                request.failure.put(failure)  # For the other bridge to find.
                raise
            finally:
                self.session.stop(request)

    async def prefill(self, completion: Completion, request: PendingRequest) -> Json:
        """The first token. Decode repeats it, so a proxy reads only the cache hit and errors."""
        prompt = completion.prompt(self.model)
        async with alongside(self._explain_silence(completion, prompt)):
            prompt_ids = await self._start_prefill(request, prompt, completion.sampling)
        async with within(self.timeout, "No decode worker made room for the prompt"):
            node = await request.decode_node.get()
        tokens, cached_tokens = await self._send_kv(request, prompt_ids, node)
        request.cached_tokens.put(cached_tokens)
        return OutputFormatter(completion, self.model.name, prompt_ids, cached_tokens).whole(tokens)

    async def prefill_round(self, round_: Round, request: PendingRequest) -> Prefill:
        await self._start_prefill(request, round_.prompt_ids, round_.fields.sampling())
        _, cached_tokens = await self._send_kv(request, round_.prompt_ids, round_.node)
        return Prefill(cached_tokens)

    async def decode(
        self, completion: Completion, request: PendingRequest, stream: Stream
    ) -> Json | None:
        """The whole answer: as chunks to `stream` if the request asks for that, else returned."""
        body = completion.body
        async with self._room(body, request) as room:
            async with within(self.timeout, "The context bridge did not send the prompt"):
                prompt_ids = await room.prompt_ids()
            rounds = Rounds(body, prompt_ids, completion.output_limit(len(prompt_ids), self.model))
            node = await self._start_decode(request, prompt_ids, rounds.begin())
            async with within(self.timeout, "The context bridge did not finish the prefill"):
                cached_tokens = await room.prefill(node)
        formatter = OutputFormatter(completion, self.model.name, prompt_ids, cached_tokens)
        answer = Answer(completion, formatter, stream)
        await self._relay(request, rounds, answer)
        while not answer.finished:
            with self.claim(new_group()) as further:
                work = self._decode_round(body, further, rounds, answer)
                await unless_interrupted(work, further, request.failure.get())
        return answer.whole()

    async def _start_prefill(
        self, request: PendingRequest, prompt: str | list[int], sampling: Sampling
    ) -> list[int]:
        await self.session.start(request, prompt, sampling.with_scalars(max_new_tokens=1))
        patience = min(self.timeout, TOKENIZING_TIMEOUT)
        async with within(patience, "The prefill worker did not tokenize the prompt"):
            return await request.prompt_ids.get()

    async def _send_kv(
        self, request: PendingRequest, prompt_ids: list[int], node: DecodeNode
    ) -> tuple[list[Token], int]:
        """Returns prefill's token, if it makes one, and how much of the prompt was cached."""
        await self.session.direct(request, node)
        if node.has_all_of(prompt_ids):  # Then prefill ends silently.
            request.running = False
            return [], node.ready_kv_len
        async with within(self.timeout, "The prefill worker sent no token"):
            tokens = await request.tokens()
        return tokens, tokens[0].metadata.prompt_cache_len

    async def _start_decode(
        self, request: PendingRequest, prompt_ids: list[int], fields: SamplingFields
    ) -> DecodeNode:
        sampling = fields.sampling().with_scalars(max_new_tokens=fields.token_limit)
        await self.session.start(request, prompt_ids, sampling)
        async with within(self.timeout, "The decode worker made no room for the prompt"):
            return await request.decode_node.get()

    async def _decode_round(
        self, body: Body, request: PendingRequest, rounds: Rounds, answer: Answer
    ) -> None:
        """A round after the first. Decode usually still has its prompt, and needs no prefill."""
        fields = rounds.begin()
        node = await self._start_decode(request, rounds.context, fields)
        if not node.has_all_of(rounds.context):
            async with (
                self._room(body, request) as room,
                within(self.timeout, "The context bridge did not finish the prefill"),
            ):
                await room.prefill_round(Round(rounds.context, fields, node))
        await self._relay(request, rounds, answer)

    async def _relay(self, request: PendingRequest, rounds: Rounds, answer: Answer) -> None:
        while rounds.in_round and not answer.finished:
            async with within(self.timeout, "The decode worker sent no token"):
                tokens = await request.tokens()
            await answer.add(rounds.feed(tokens))

    def _room(self, body: Body, request: PendingRequest) -> AbstractAsyncContextManager[RoomClient]:
        host, port = body.bootstrap_host, body.bootstrap_port
        return self.prefill_bridges.open_room(host, port, request.group)

    async def _explain_silence(self, completion: Completion, prompt: str | list[int]) -> None:
        """Raises if the prompt is too long, which the worker tells only when it is asked."""
        if isinstance(prompt, str):
            await asyncio.sleep(SUSPICIOUS_SILENCE)
            with suppress(httpx.HTTPError, ValueError):
                reply = await self.client.post(self.url + "/tokens", json={"text": prompt})
                count = msgspec.json.decode(reply.content, type=_Count).ntokens
                completion.output_limit(count, self.model)
