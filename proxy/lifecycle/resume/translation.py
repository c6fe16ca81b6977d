"""Makes a continuation's choices and counts look like those of the original stream."""

from proxy.engines import ANY_DIALECT
from proxy.lifecycle.resume.safety import CannotResume
from proxy.protocol.chunks import Json

_CHAT_CHOICE_FIELDS = ("finish_reason", *sorted(ANY_DIALECT.choice))


def only_opens(choice: Json) -> bool:
    """Whether it is the role with which a chat begins. The client has had that."""
    delta = choice.get("delta") or {}
    return bool(delta.get("role")) and not (delta.get("content") or choice.get("finish_reason"))


def text_of(choice: Json) -> str:
    """Raises if the new worker's parser has taken the text for something else."""
    if "delta" not in choice:
        return choice.get("text") or ""
    delta = choice["delta"]
    if delta.get("reasoning") or delta.get("reasoning_content") or delta.get("tool_calls"):
        raise CannotResume("the next worker took its text for reasoning or a tool call")
    return delta.get("content") or ""


def chat_choice(choice: Json, text: str) -> Json:
    """A chat's choice, from a chat's or a completion's."""
    if "delta" in choice:
        return choice | {"delta": {"content": text}}
    logprobs = choice.get("logprobs")
    return {
        "index": 0,
        "delta": {"content": text},
        "logprobs": _chat_logprobs(logprobs) if logprobs else None,
        **{name: choice[name] for name in _CHAT_CHOICE_FIELDS if name in choice},
    }


def completion_choice(choice: Json, text: str, characters_before: int) -> Json:
    choice["text"] = text
    choice.pop("prompt_token_ids", None)
    if (logprobs := choice.get("logprobs")) and logprobs.get("text_offset"):
        logprobs["text_offset"] = [start + characters_before for start in logprobs["text_offset"]]
    return choice


def corrected_usage(usage: Json, carried_tokens: int) -> Json:
    """The new worker took the tokens that were carried over for a part of the prompt."""
    prompt = usage.get("prompt_tokens", carried_tokens) - carried_tokens
    completion = (usage.get("completion_tokens") or 0) + carried_tokens
    if (details := usage.get("prompt_tokens_details")) and details.get("cached_tokens"):
        details["cached_tokens"] = min(details["cached_tokens"], prompt)
    return usage | usage_of(prompt, completion)


def correct_reasoning_usage(usage: Json, carried_tokens: int, *, has_ended: bool) -> None:
    """A worker that never sees the reasoning end may take all of its own tokens for reasoning."""
    for counts in (usage, usage.get("completion_tokens_details") or {}):
        if (counted := counts.get("reasoning_tokens")) is not None:
            counts["reasoning_tokens"] = carried_tokens + (0 if has_ended else counted)


def usage_of(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def _chat_logprobs(logprobs: Json) -> Json:
    def entry(token: str, logprob: float) -> Json:
        return {"token": token, "logprob": logprob, "bytes": list(token.encode())}

    tokens = logprobs.get("tokens") or []
    rivals = logprobs.get("top_logprobs") or [None] * len(tokens)
    rows = zip(tokens, logprobs.get("token_logprobs") or [], rivals, strict=False)
    return {
        "content": [
            entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in (top or {}).items()]}
            for token, logprob, top in rows
        ]
    }
