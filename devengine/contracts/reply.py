"""The JSON of OpenAI's completions and their chunks."""

import time
from collections.abc import Sequence

from devengine.contracts.call import Call
from devengine.contracts.contract import Json
from devengine.core.model import Token
from devengine.core.sequence import SequenceState, Step
from devengine.core.tokenizer import Tokenizer


def prompt_logprob(token: int) -> float:
    """A stand-in, for tests of how lists are joined: neither model scores its prompt."""
    return -(token % 1000 + 1) / 1000


class CompletionJson:
    def __init__(self, call: Call, tokenizer: Tokenizer) -> None:
        self._call = call
        self._tokenizer = tokenizer
        self._created = int(time.time())
        logprobs = call.body.logprobs
        self._with_logprobs = bool(logprobs) if call.chat else logprobs is not None

    def whole(self, choices: list[Json]) -> Json:
        return self._envelope("chat.completion", choices) | {"usage": self.usage()}

    def chunk(self, choices: list[Json]) -> Json:
        return self._envelope("chat.completion.chunk", choices)

    def choice(self, index: int, steps: Sequence[Step]) -> Json:
        text = self._echo(index) + "".join(step.text for step in steps)
        message = {"role": "assistant", "content": text}
        return self._choice(
            index, {"message": message} if self._call.chat else {"text": text}, steps
        )

    def role_delta(self, index: int) -> Json:
        delta = {"role": "assistant", "content": ""}
        return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}

    def delta(self, index: int, step: Step, *, first: bool) -> Json:
        text = self._echo(index) + step.text if first else step.text
        content = {"delta": {"content": text}} if self._call.chat else {"text": text}
        return self._choice(index, content, [step])

    def usage(self) -> Json:
        jobs = self._call.jobs
        prompts: list[SequenceState] = jobs[:: self._call.body.n or 1]  # Each counts once.
        prompt_tokens = sum(len(job.prompt) for job in prompts)
        completion_tokens = sum(len(job.output) for job in jobs)
        return {
            "prompt_tokens": prompt_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "completion_tokens": completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(job.cached_tokens for job in prompts)},
        }

    def _envelope(self, chat_object: str, choices: list[Json]) -> Json:
        return {
            "id": self._call.id,
            "object": chat_object if self._call.chat else "text_completion",
            "created": self._created,
            "model": self._call.model_name,
            "choices": choices,
        }

    def _choice(self, index: int, content: Json, steps: Sequence[Step]) -> Json:
        logprobs = None
        if self._with_logprobs:
            logprobs = self._logprobs([step.token for step in steps if step.token])
        finish_reason = steps[-1].finish_reason
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}

    def _echo(self, index: int) -> str:
        call = self._call
        if call.body.echo and not call.chat:
            return self._tokenizer.decode(call.jobs[index].prompt)
        return ""

    def _logprobs(self, tokens: list[Token]) -> Json:
        """The chosen token is the only candidate listed."""
        scored = [(self._tokenizer.decode([token.id]), token.logprob) for token in tokens]
        if self._call.chat:
            entries = [
                {"token": text, "logprob": logprob, "bytes": list(text.encode())}
                for text, logprob in scored
            ]
            return {"content": [entry | {"top_logprobs": [entry]} for entry in entries]}
        return {
            "tokens": [text for text, _ in scored],
            "token_logprobs": [logprob for _, logprob in scored],
            "top_logprobs": [{text: logprob} for text, logprob in scored],
        }
