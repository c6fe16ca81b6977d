"""A worker's tokens as OpenAI's replies and chunks, with stop strings cut out."""

import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from worker_agent.lightllm.completions import Completion, StreamOptions
from worker_agent.lightllm.messages import Finish, Token

Json = dict[str, Any]
Stream = Callable[[list[Json]], Awaitable[None]]

_REASONS: dict[int, str] = {Finish.STOP: "stop", Finish.LENGTH: "length"}


class OutputFormatter:
    def __init__(
        self, completion: Completion, model: str, prompt_ids: list[int], cached_tokens: int
    ) -> None:
        self._chat = completion.chat
        self._body = body = completion.body
        self._options = body.stream_options or StreamOptions()
        self._with_logprobs = bool(body.logprobs) if self._chat else body.logprobs is not None
        self._prompt_ids = prompt_ids
        self._cached_tokens = cached_tokens
        self._count = 0
        self._envelope = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{body.bootstrap_room:016x}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, tokens: Sequence[Token]) -> Json:
        choice = self._choice(tokens, "message")
        return self._message("chat.completion", [choice]) | {"usage": self._usage()}

    def chunks(self, token: Token) -> list[Json]:
        chunk = self._chunk([self._choice([token], "delta")])
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        if token.finish and self._options.include_usage:
            return [chunk, self._chunk([]) | {"usage": self._usage()}]
        return [chunk]

    def _chunk(self, choices: list[Json]) -> Json:
        return self._message("chat.completion.chunk", choices)

    def _message(self, chat_object: str, choices: list[Json]) -> Json:
        kind = chat_object if self._chat else "text_completion"
        return self._envelope | {"object": kind, "choices": choices}

    def _choice(self, tokens: Sequence[Token], chat_field: str) -> Json:
        first = self._count == 0
        self._count += len(tokens)
        text = "".join(token.text for token in tokens)
        role = {"role": "assistant"} if first else {}
        choice: Json = {
            "index": 0,
            **({chat_field: role | {"content": text}} if self._chat else {"text": text}),
            "logprobs": self._logprobs(tokens) if self._with_logprobs else None,
            # Prefill sends no token when decode has the whole prompt cached.
            "finish_reason": _REASONS.get(tokens[-1].finish) if tokens else "length",
        }
        if self._body.return_token_ids:
            choice["token_ids"] = [token.metadata.id for token in tokens]
            if first:
                choice["prompt_token_ids"] = self._prompt_ids
        return choice

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        """A worker scores only the token that it chose."""
        scored = [(token.text, token.metadata.logprob) for token in tokens]
        if self._chat:
            entries = [
                {"token": text, "logprob": score, "bytes": list(text.encode()), "top_logprobs": []}
                for text, score in scored
            ]
            return {"content": entries}
        return {
            "tokens": [text for text, _ in scored],
            "token_logprobs": [score for _, score in scored],
            "top_logprobs": [{text: score} for text, score in scored],
        }

    def _usage(self) -> Json:
        return {
            "prompt_tokens": len(self._prompt_ids),
            "completion_tokens": self._count,
            "total_tokens": len(self._prompt_ids) + self._count,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


class StopTrimmer:
    """Cuts out stop strings, since the worker stops at one but sends its text.

    It holds back whole tokens, so that an event's text is always that of its token.
    """

    def __init__(self, stops: Sequence[str], stop_ids: Sequence[int]) -> None:
        self._stops = stops
        self._stop_ids = stop_ids
        self._beginnings = {""} | {stop[:end] for stop in stops for end in range(len(stop))}
        self._held: list[Token] = []

    def feed(self, tokens: Iterable[Token]) -> list[Token]:
        """The tokens that these set free. If the last has a `finish`, the answer is over."""
        free: list[Token] = []
        for token in tokens:
            free += self._take(token)
            if free and free[-1].finish:
                break
        return free

    def _take(self, token: Token) -> list[Token]:
        if token.finish == Finish.STOP and token.metadata.id in self._stop_ids:
            token = replace(token, text="")
        self._held.append(token)
        text = "".join(held.text for held in self._held)
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            return self._cut(min(starts))
        doubtful = 0 if token.finish else max(map(len, filter(text.endswith, self._beginnings)))
        return self._release(len(text) - doubtful)

    def _release(self, length: int) -> list[Token]:
        free = []
        while self._held and (length := length - len(self._held[0].text)) >= 0:
            free.append(self._held.pop(0))
        return free

    def _cut(self, length: int) -> list[Token]:
        tokens = []
        for token in self._held:
            tokens.append(replace(token, text=token.text[:length]))
            length = max(0, length - len(token.text))
        return [*tokens[:-1], replace(tokens[-1], finish=Finish.STOP)]


class Answer:
    """Takes an answer's tokens as they come, and streams them or keeps them for one reply."""

    def __init__(self, completion: Completion, formatter: OutputFormatter, stream: Stream) -> None:
        self.finished = False
        self._formatter = formatter
        self._stream = stream if completion.body.stream else None
        self._trimmer = StopTrimmer(completion.sampling.stop, completion.sampling.stop_ids)
        self._kept: list[Token] = []

    async def add(self, tokens: Iterable[Token]) -> None:
        if not (free := self._trimmer.feed(tokens)):
            return
        self.finished = bool(free[-1].finish)
        if self._stream is None:
            self._kept += free
        else:
            await self._stream([chunk for token in free for chunk in self._formatter.chunks(token)])

    def whole(self) -> Json | None:
        """None if it has been streamed."""
        return None if self._stream else self._formatter.whole(self._kept)
