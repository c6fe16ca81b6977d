"""The prefill leg and the decode leg of a request, in LightLLM's paged flow.

The prefill worker tokenizes the prompt. The decode bridge fetches those ids from the room, and
gives them to its worker, which allocates KV pages and says where they are. The decode bridge posts
that to the room, and the prefill worker computes the KV and sends it there. The decode worker then
generates the answer.

A worker says nothing of a request that fails inside it, so every wait has a deadline.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

import httpx
import msgspec

from controlplane.tasks import alongside
from worker_agent.lightllm.completions import Completion, ModelInfo
from worker_agent.lightllm.failures import within
from worker_agent.lightllm.master import WorkerSession
from worker_agent.lightllm.messages import Token
from worker_agent.lightllm.output import Json, OutputFormatter, StopTrimmer
from worker_agent.lightllm.pending import PendingRequest
from worker_agent.lightllm.rooms import PrefillBridges

# Prompt ids come within milliseconds, or never if the prompt is too long.
SUSPICIOUS_SILENCE = 1.0
TOKENIZING_TIMEOUT = 30.0  # Unlike the other steps, it never waits its turn for the GPU.

Stream = Callable[[list[Json]], Awaitable[None]]


class _Count(msgspec.Struct):
    ntokens: int


@dataclass(frozen=True)
class LegRunner:
    session: WorkerSession
    model: ModelInfo
    prefill_bridges: PrefillBridges
    client: httpx.AsyncClient  # For the worker's own HTTP routes,
    url: str  # which are here.
    timeout: float

    async def prefill(self, completion: Completion, request: PendingRequest) -> Json:
        """The first token. Decode repeats it, so a proxy reads only the cache hit and errors."""
        prompt = completion.prompt(self.model)
        await self.session.start(
            request, prompt, completion.sampling.with_scalars(max_new_tokens=1)
        )
        async with (
            within(
                min(self.timeout, TOKENIZING_TIMEOUT),
                "The prefill worker did not tokenize the prompt",
            ),
            alongside(self._explain_silence(completion, prompt)),
        ):
            prompt_ids = await request.prompt_ids.get()
        async with within(self.timeout, "No decode worker made room for the prompt"):
            node = await request.decode_node.get()
        await self.session.direct(request, node)

        tokens: list[Token] = []
        if node.ready_kv_len == len(prompt_ids) - 1:  # Decode has it all: prefill ends silently.
            request.running, cached_tokens = False, node.ready_kv_len
        else:
            async with within(self.timeout, "The prefill worker sent no token"):
                tokens = await request.tokens()
            cached_tokens = tokens[0].metadata.prompt_cache_len
        request.cached_tokens.put(cached_tokens)
        return OutputFormatter(completion, self.model.name, prompt_ids, cached_tokens).whole(tokens)

    async def decode(
        self, completion: Completion, request: PendingRequest, stream: Stream
    ) -> Json | None:
        """The whole answer: as chunks to `stream` if the request asks for that, else returned."""
        formatter = await self._receive_prefill(completion, request)
        trimmer = StopTrimmer(completion.sampling.stop, completion.sampling.stop_ids)
        gathered: list[Token] = []
        finished = False
        while not finished:
            async with within(self.timeout, "The decode worker sent no token"):
                tokens = trimmer.feed(await request.tokens())
            finished = bool(tokens and tokens[-1].finish)
            if not completion.body.stream:
                gathered += tokens
            elif tokens:
                await stream([chunk for token in tokens for chunk in formatter.chunks(token)])
        return None if completion.body.stream else formatter.whole(gathered)

    async def _receive_prefill(
        self, completion: Completion, request: PendingRequest
    ) -> OutputFormatter:
        body = completion.body
        async with self.prefill_bridges.open_room(
            body.bootstrap_host, body.bootstrap_port, request.group
        ) as room:
            async with within(self.timeout, "The context bridge did not send the prompt"):
                prompt_ids = await room.prompt_ids()
            limit = completion.output_limit(len(prompt_ids), self.model)
            sampling = completion.sampling.with_scalars(max_new_tokens=limit)
            await self.session.start(request, prompt_ids, sampling)
            async with within(self.timeout, "The decode worker made no room for the prompt"):
                node = await request.decode_node.get()
            async with within(self.timeout, "The context bridge did not finish the prefill"):
                cached_tokens = await room.prefill(node)
        return OutputFormatter(completion, self.model.name, prompt_ids, cached_tokens)

    async def _explain_silence(self, completion: Completion, prompt: str | list[int]) -> None:
        """Raises if the prompt is too long, which the worker tells only when it is asked."""
        if isinstance(prompt, str):
            await asyncio.sleep(SUSPICIOUS_SILENCE)
            with suppress(httpx.HTTPError, ValueError):
                reply = await self.client.post(self.url + "/tokens", json={"text": prompt})
                count = msgspec.json.decode(reply.content, type=_Count).ntokens
                completion.output_limit(count, self.model)
