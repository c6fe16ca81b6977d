"""SGLang's replies on OpenAI's routes. A chat's finish reason comes in a chunk of its own."""

from collections.abc import Sequence

from devengine.contracts.call import Call
from devengine.contracts.contract import Json
from devengine.contracts.reply import CompletionJson, token_ids
from devengine.core.sequence import SequenceState, Step
from devengine.core.tokenizer import Tokenizer

WEIGHT_VERSION = "default"


def weight_versions(job: SequenceState) -> Json:
    return {"weight_versions": [{"version": WEIGHT_VERSION, "start": 0, "end": len(job.output)}]}


def matched_stop(job: SequenceState, step: Step) -> str | int | None:
    """The end of the sequence counts as a stop token."""
    return (step.matched_stop or job.output[-1]) if step.finish_reason == "stop" else None


class SgLangJson(CompletionJson):
    def __init__(self, call: Call, tokenizer: Tokenizer, *, gives_ids: bool) -> None:
        super().__init__(call, tokenizer)
        asked_for_prompt = call.chat and call.fields.get("return_prompt_token_ids")
        self._with_ids = gives_ids and bool(call.fields.get("return_token_ids"))
        self._with_prompt_ids = self._with_ids or (gives_ids and bool(asked_for_prompt))

    def whole(self, choices: list[Json]) -> Json:
        metadata = {"weight_version": WEIGHT_VERSION} | weight_versions(self.call.jobs[0])
        return super().whole(choices) | {"metadata": metadata}

    def choice(self, index: int, steps: Sequence[Step]) -> Json:
        choice = super().choice(index, steps) | self._additions(index, steps, first=True)
        if self.call.chat:
            choice["message"]["reasoning_content"] = None
        return choice

    def opening(self, index: int) -> Json:
        return self._bare_chunk(index, {"role": "assistant", "content": ""})

    def chunks(self, index: int, step: Step, *, first: bool) -> list[Json]:
        if not self.call.chat:
            choice = self.delta(index, step, first=first)
            return [
                {"usage": None} | self.chunk(choice | self._additions(index, [step], first=first))
            ]
        return self.chat_chunks(index, step, {"content": step.text} if step.text else {})

    def chat_chunks(self, index: int, step: Step, delta: Json) -> list[Json]:
        chunks = []
        if delta or (step.token and self.with_logprobs):
            delta = {"reasoning_content": None} | delta
            chunks = super().chat_chunks(index, step._replace(finish_reason=None), delta)
            [choice] = chunks[0]["choices"]
            choice |= {"logprobs": step.token and choice["logprobs"], "matched_stop": None}
        if step.finish_reason:
            chunks.append(self._bare_chunk(index, {}, step))
        return chunks

    def spelling(self, index: int, token: int) -> Json:
        return super().spelling(index, token) | {"bytes": list(self._tokenizer.bytes_of(token))}

    def running_usage(self) -> Json:
        return self.usage() if self.call.chat else self.usage() | {"prompt_tokens_details": None}

    def usage(self) -> Json:
        reasoning = {"reasoning_tokens": self.reasoning_tokens() or 0}
        return super().usage() | reasoning | {"completion_tokens_details": reasoning}

    def completion_logprobs(self, index: int, scored: list[tuple[str, float | None]]) -> Json:
        logprobs = super().completion_logprobs(index, scored) | {"text_offset": [-1] * len(scored)}
        return logprobs if self.call.body.logprobs else logprobs | {"top_logprobs": []}

    def _bare_chunk(self, index: int, delta: Json, last: Step | None = None) -> Json:
        """One of a chat that carries no token, and so no running usage either."""
        choice = {
            "index": index,
            "delta": {"reasoning_content": None} | delta,
            "logprobs": None,
            "finish_reason": last and last.finish_reason,
            "matched_stop": last and matched_stop(self.call.jobs[index], last),
        }
        chunk = self.chunk(choice)
        chunk.pop("usage", None)
        return chunk

    def _additions(self, index: int, steps: Sequence[Step], *, first: bool) -> Json:
        job = self.call.jobs[index]
        fields: Json = {"matched_stop": matched_stop(job, steps[-1])}
        if self._with_ids:
            fields["response_token_ids" if self.call.chat else "token_ids"] = token_ids(steps)
        if self._with_prompt_ids and first:
            fields["prompt_token_ids"] = job.prompt.tolist()
        return fields
