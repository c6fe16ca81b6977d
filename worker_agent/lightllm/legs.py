"""The paged flow, as each bridge of a pair plays it.

A worker says nothing of a request that fails inside it, so every wait has a deadline.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

import httpx
import msgspec

from controlplane.tasks import alongside
from worker_agent.lightllm.completions import Completion, Model
from worker_agent.lightllm.failures import within
from worker_agent.lightllm.master import Session
from worker_agent.lightllm.messages import Token
from worker_agent.lightllm.output import Answer, Json, StopTrimmer
from worker_agent.lightllm.pending import Call
from worker_agent.lightllm.rooms import Partners

# Prompt ids come within milliseconds, or never if the prompt is too long.
SUSPICIOUS_SILENCE = 1.0
TOKENIZING_TIMEOUT = 30.0  # Unlike the other steps, it never waits its turn for the GPU.

Stream = Callable[[list[Json]], Awaitable[None]]


class _Count(msgspec.Struct):
    ntokens: int


@dataclass(frozen=True)
class Legs:
    session: Session
    model: Model
    partners: Partners
    client: httpx.AsyncClient  # For the worker's own HTTP routes,
    url: str  # which are here.
    timeout: float

    async def prefill(self, completion: Completion, call: Call) -> Json:
        """The first token. Decode repeats it, so a proxy reads only the cache hit and errors."""
        prompt = completion.prompt(self.model)
        await self.session.start(call, prompt, completion.sampling.with_scalars(max_new_tokens=1))
        async with (
            within(
                min(self.timeout, TOKENIZING_TIMEOUT),
                "The prefill worker did not tokenize the prompt",
            ),
            alongside(self._explain_silence(completion, prompt)),
        ):
            prompt_ids = await call.prompt_ids.get()
        async with within(self.timeout, "No decode worker made room for the prompt"):
            node = await call.decode_node.get()
        await self.session.direct(call, node)

        tokens: list[Token] = []
        if node.ready_kv_len == len(prompt_ids) - 1:  # Decode has it all: prefill ends silently.
            call.running, cached_tokens = False, node.ready_kv_len
        else:
            async with within(self.timeout, "The prefill worker sent no token"):
                tokens = await call.tokens()
            cached_tokens = tokens[0].metadata.prompt_cache_len
        call.cached_tokens.put(cached_tokens)
        return Answer(completion, self.model.name, prompt_ids, cached_tokens).whole(tokens)

    async def decode(self, completion: Completion, call: Call, stream: Stream) -> Json | None:
        """The whole answer: as chunks to `stream` if the request asks for that, else returned."""
        answer = await self._take_over(completion, call)
        trimmer = StopTrimmer(completion.sampling.stop, completion.sampling.stop_ids)
        gathered: list[Token] = []
        finished = False
        while not finished:
            async with within(self.timeout, "The decode worker sent no token"):
                tokens = trimmer.feed(await call.tokens())
            finished = bool(tokens and tokens[-1].finish)
            if not completion.body.stream:
                gathered += tokens
            elif tokens:
                await stream([chunk for token in tokens for chunk in answer.chunks(token)])
        return None if completion.body.stream else answer.whole(gathered)

    async def _take_over(self, completion: Completion, call: Call) -> Answer:
        body = completion.body
        async with self.partners.visit(
            body.bootstrap_host, body.bootstrap_port, call.group
        ) as room:
            async with within(self.timeout, "The context bridge did not send the prompt"):
                prompt_ids = await room.prompt_ids()
            limit = completion.output_limit(len(prompt_ids), self.model)
            sampling = completion.sampling.with_scalars(max_new_tokens=limit)
            await self.session.start(call, prompt_ids, sampling)
            async with within(self.timeout, "The decode worker made no room for the prompt"):
                node = await call.decode_node.get()
            async with within(self.timeout, "The context bridge did not finish the prefill"):
                cached_tokens = await room.prefill(node)
        return Answer(completion, self.model.name, prompt_ids, cached_tokens)

    async def _explain_silence(self, completion: Completion, prompt: str | list[int]) -> None:
        """Raises if the prompt is too long, which the worker tells only when it is asked."""
        if isinstance(prompt, str):
            await asyncio.sleep(SUSPICIOUS_SILENCE)
            with suppress(httpx.HTTPError, ValueError):
                reply = await self.client.post(self.url + "/tokens", json={"text": prompt})
                count = msgspec.json.decode(reply.content, type=_Count).ntokens
                completion.output_limit(count, self.model)
