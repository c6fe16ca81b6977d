"""The JSON of OpenAI's completions and their chunks. Engines' subclasses add what they add."""

import time
from collections.abc import Sequence

from devengine.contracts.call import Call, StreamOptions
from devengine.contracts.contract import Json
from devengine.core.sequence import SequenceState, Step
from devengine.core.tokenizer import Tokenizer


def prompt_logprob(token: int) -> float:
    """A stand-in, for tests of how lists are joined: neither model scores its prompt."""
    return -(token % 1000 + 1) / 1000


def token_ids(steps: Sequence[Step]) -> list[int]:
    return [step.token.id for step in steps if step.token]


class CompletionJson:
    def __init__(self, call: Call, tokenizer: Tokenizer) -> None:
        self.call = call
        self.options = call.body.stream_options or StreamOptions()
        self.echoes = bool(call.body.echo) and not call.chat
        self._tokenizer = tokenizer
        self._created = int(time.time())
        logprobs = call.body.logprobs
        self.with_logprobs = bool(logprobs) if call.chat else logprobs is not None

    def whole(self, choices: list[Json]) -> Json:
        return self._envelope("chat.completion", choices) | {"usage": self.usage()}

    def choice(self, index: int, steps: Sequence[Step]) -> Json:
        text = self._text(index, steps, first=True)
        content = {"role": "assistant", "content": text}
        fields = {"message": content} if self.call.chat else {"text": text}
        return self._choice(index, fields, steps, first=True)

    def opening(self, index: int) -> Json:
        """The chunk that comes before a chat's first token."""
        delta = {"role": "assistant", "content": ""}
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        return self.chunk(choice)

    def chunks(self, index: int, step: Step, *, first: bool) -> list[Json]:
        return [self.chunk(self.delta(index, step, first=first))]

    def chat_chunks(self, index: int, step: Step, delta: Json) -> list[Json]:
        """For a step of a chat, and what the parsers have made of it, which may be nothing."""
        return [self.chunk(self._choice(index, {"delta": delta}, [step], first=False))]

    def delta(self, index: int, step: Step, *, first: bool) -> Json:
        text = self._text(index, [step], first=first)
        fields = {"delta": {"content": text}} if self.call.chat else {"text": text}
        return self._choice(index, fields, [step], first=first)

    def chunk(self, choice: Json) -> Json:
        chunk = self._envelope("chat.completion.chunk", [choice])
        if self.options.continuous_usage_stats:
            chunk["usage"] = self.running_usage()
        return chunk

    def usage_chunk(self) -> Json:
        return self._envelope("chat.completion.chunk", []) | {"usage": self.usage()}

    def running_usage(self) -> Json:
        return self.usage()

    def usage(self) -> Json:
        jobs = self.call.jobs
        prompts: list[SequenceState] = jobs[:: self.call.body.n or 1]  # Each counts once.
        prompt_tokens = sum(len(job.prompt) for job in prompts)
        completion_tokens = sum(len(job.output) for job in jobs)
        return {
            "prompt_tokens": prompt_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "completion_tokens": completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(job.cached_tokens for job in prompts)},
        }

    def reasoning_tokens(self) -> int | None:
        counts = [job.reasoning_tokens for job in self.call.jobs]
        return None if None in counts else sum(filter(None, counts))

    def spelling(self, index: int, token: int) -> Json:
        """How a chat's logprobs name the next token of a choice."""
        text = self._tokenizer.decode([token])
        return {"token": text, "bytes": list(text.encode())}

    def completion_logprobs(self, index: int, scored: list[tuple[str, float | None]]) -> Json:
        """The chosen token is the only candidate listed."""
        return {
            "tokens": [text for text, _ in scored],
            "token_logprobs": [logprob for _, logprob in scored],
            "top_logprobs": [None if score is None else {text: score} for text, score in scored],
        }

    def scored_prompt(self, index: int) -> list[tuple[str, float | None]]:
        return [
            (self._tokenizer.decode([token]), prompt_logprob(token) if position else None)
            for position, token in enumerate(self.call.jobs[index].prompt)
        ]

    def _envelope(self, chat_object: str, choices: list[Json]) -> Json:
        return {
            "id": self.call.id,
            "object": chat_object if self.call.chat else "text_completion",
            "created": self._created,
            "model": self.call.model_name,
            "choices": choices,
        }

    def _choice(self, index: int, fields: Json, steps: Sequence[Step], *, first: bool) -> Json:
        logprobs = self._logprobs(index, steps, first=first) if self.with_logprobs else None
        finish_reason = steps[-1].finish_reason
        return {"index": index, **fields, "logprobs": logprobs, "finish_reason": finish_reason}

    def _text(self, index: int, steps: Sequence[Step], *, first: bool) -> str:
        echo = self._tokenizer.decode(self.call.jobs[index].prompt) if first and self.echoes else ""
        return echo + "".join(step.text for step in steps)

    def _logprobs(self, index: int, steps: Sequence[Step], *, first: bool) -> Json:
        tokens = [step.token for step in steps if step.token]
        if not self.call.chat:
            scored = [(self._tokenizer.decode([token.id]), token.logprob) for token in tokens]
            echoed = self.scored_prompt(index) if first and self.echoes else []
            return self.completion_logprobs(index, [*echoed, *scored])
        entries = [self.spelling(index, token.id) | {"logprob": token.logprob} for token in tokens]
        tops = self.call.body.top_logprobs
        return {"content": [each | {"top_logprobs": [each] if tops else []} for each in entries]}
