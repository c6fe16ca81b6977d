"""vLLM's replies. A whole one has every field, if only as null; a chunk leaves most out."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from devengine.contracts.call import Call
from devengine.contracts.contract import Json
from devengine.contracts.reply import CompletionJson, token_ids
from devengine.core.sequence import Step
from devengine.core.tokenizer import Tokenizer

VERSION = "0.32.0"
FINGERPRINT: Json = {"system_fingerprint": f"vllm-{VERSION}-devengine"}
LONGEST_CHARACTER = 4  # In bytes, and so in tokens.


def _nulls(names: str) -> Json:
    return dict.fromkeys(names.split())


class VllmJson(CompletionJson):
    def __init__(self, call: Call, tokenizer: Tokenizer, block_size: int) -> None:
        super().__init__(call, tokenizer)
        self._block_size = block_size
        self._with_ids = bool(call.fields.get("return_token_ids"))
        self._offsets: Counter[int] = Counter()  # How far each choice's logprobs have come.
        self._unspelled: defaultdict[int, list[int]] = defaultdict(list)  # By choice.
        self.options.continuous_usage_stats = (
            self.options.include_usage and self.options.continuous_usage_stats
        )

    def whole(self, choices: list[Json]) -> Json:
        reply = super().whole(choices) | FINGERPRINT
        reply |= _nulls("service_tier kv_transfer_params ec_transfer_params metrics")
        usage, details = reply["usage"], "prompt_tokens_details"
        usage[details] = _nulls("created_cache_tokens multimodal_tokens") | usage[details]
        usage.setdefault("completion_tokens_details", None)
        if self.call.chat:
            reply |= _nulls("prompt_logprobs prompt_text") | self._prompt_ids(0)
        return reply

    def choice(self, index: int, steps: Sequence[Step]) -> Json:
        choice = super().choice(index, self._shown(steps)) | self._ending(steps)
        choice["routed_experts"] = None
        if self.call.chat:
            choice["message"] |= _nulls("refusal annotations audio function_call reasoning")
            return choice
        scores = self._prompt_logprobs(index) if self.echoes and self.with_logprobs else None
        return choice | self._prompt_ids(index) | {"prompt_logprobs": scores}

    def opening(self, index: int) -> Json:
        chunk = super().opening(index) | {"prompt_text": None}
        if usage := chunk.get("usage"):  # The first token exists by now, and is not yet counted.
            usage |= {"completion_tokens": 0, "total_tokens": usage["prompt_tokens"]}
        return chunk

    def chunks(self, index: int, step: Step, *, first: bool) -> list[Json]:
        if self.call.chat:
            return self.chat_chunks(index, step, {"content": step.text} if step.text else {})
        [shown] = self._shown([step])
        choice = self.delta(index, shown, first=first) | self._ending([step])
        return [self.chunk(choice | {"prompt_token_ids": None}) | self._fingerprint(step)]

    def chat_chunks(self, index: int, step: Step, delta: Json) -> list[Json]:
        if not (delta or step.finish_reason or self._with_ids or self.with_logprobs):
            return []
        [chunk] = super().chat_chunks(index, step, delta)
        [choice] = chunk["choices"]
        choice |= self._ending([step])
        if not step.finish_reason:
            del choice["stop_reason"]
        return [chunk | self._fingerprint(step)]

    def spelling(self, index: int, token: int) -> Json:
        """A character of several tokens is put down to the last of them."""
        tokens = self._unspelled[index]
        tokens.append(token)
        text = self._tokenizer.decode(tokens)
        if text.endswith("\ufffd") and len(tokens) < LONGEST_CHARACTER:
            text = ""
        else:
            tokens.clear()
        return {"token": text, "bytes": list(text.encode())}

    def usage_chunk(self) -> Json:
        return super().usage_chunk() | FINGERPRINT

    def running_usage(self) -> Json:
        usage = super().usage()
        del usage["prompt_tokens_details"]
        return {"completion_tokens_details": None} | usage if self.call.chat else usage

    def usage(self) -> Json:
        usage = super().usage()
        if self.call.chat:
            details, length = usage["prompt_tokens_details"], usage["prompt_tokens"]
            in_blocks = length - length % self._block_size
            details["created_cache_tokens"] = max(0, in_blocks - details["cached_tokens"])
        if (reasoning := self.reasoning_tokens()) is not None:
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage

    def completion_logprobs(self, index: int, scored: list[tuple[str, float | None]]) -> Json:
        offsets = []
        for text, _ in scored:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(text)
        return super().completion_logprobs(index, scored) | {"text_offset": offsets}

    def _shown(self, steps: Sequence[Step]) -> Sequence[Step]:
        """A request for the echo alone still generates a token, which is only counted."""
        if self.echoes and self.call.fields.get("max_tokens") == 0:
            return [Step(None, finish_reason="length")]
        return steps

    def _fingerprint(self, step: Step) -> Json:
        """Only a stream's last chunk has it."""
        return FINGERPRINT if step.finish_reason and not self.options.include_usage else {}

    def _ending(self, steps: Sequence[Step]) -> Json:
        ids = token_ids(steps) if self._with_ids else None
        return {"stop_reason": steps[-1].matched_stop, "token_ids": ids}

    def _prompt_ids(self, index: int) -> Json:
        ids = self.call.jobs[index].prompt.tolist() if self._with_ids else None
        return {"prompt_token_ids": ids}

    def _prompt_logprobs(self, index: int) -> list[Json | None]:
        scored = zip(self.call.jobs[index].prompt, self.scored_prompt(index), strict=True)
        return [
            None
            if score is None
            else {str(token): {"logprob": score, "rank": 1, "decoded_token": text}}
            for token, (text, score) in scored
        ]
