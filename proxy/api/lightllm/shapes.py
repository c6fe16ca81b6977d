"""OpenAI completions, in the shapes of LightLLM's `/generate` and of its TGI variant."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from itertools import zip_longest

import msgspec

from proxy.api.front_end import ResponseWriter
from proxy.engines.transcript import Transcript
from proxy.prompts import ChatTokenizer
from proxy.protocol.chunks import Json
from proxy.protocol.errors import ApiError
from proxy.protocol.fields import encode

MAX_TOKEN_CHARACTERS = 1024  # A longer text is no single token, and is costly to tokenize.


class Variant(StrEnum):
    NATIVE = "native"
    TGI = "tgi"  # LightLLM's --use_tgi_api.
    TGI_LIST = "tgi-list"  # The same with RETURN_LIST: a reply is wrapped in a list.


@dataclass(frozen=True, slots=True, kw_only=True)
class Style:
    variant: Variant
    details: bool
    prefix: str  # TGI's `return_full_text` puts the prompt before the answer.
    prompt_tokens: int  # For an engine that does not count them. Zero if we have not either.
    tokenizer: ChatTokenizer | None

    def guess_id(self, text: str) -> int | None:
        """For engines that tell no token ids."""
        if self.tokenizer is None or len(text) > MAX_TOKEN_CHARACTERS:
            return None
        ids = self.tokenizer.encode(text)
        return ids[0] if len(ids) == 1 else None


class _Logprobs(msgspec.Struct):
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    token_ids: list[int | None] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None

    @property
    def scores(self) -> list[float | None]:
        return (self.logprobs and self.logprobs.token_logprobs) or []

    @property
    def logprob(self) -> float | None:
        return sum(filter(None, self.scores)) if self.scores else None

    @property
    def token_count(self) -> int:
        return len(self.token_ids or self.scores) or bool(self.text)


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None


def _decode(data: bytes) -> _Completion:
    try:
        return msgspec.json.decode(data, type=_Completion)
    except msgspec.ValidationError:
        raise ApiError(502, "The worker's answer is no completion.", code="worker_error") from None


class _Sample:
    def __init__(self, body: bytes, style: Style) -> None:
        completion = _decode(body)
        choice, usage = (completion.choices or [_Choice()])[0], completion.usage or _Usage()
        self.text = style.prefix + (choice.text or "")
        self.finish_reason = choice.finish_reason
        self.logprob = choice.logprob or 0.0
        self.count = usage.completion_tokens or choice.token_count
        self.prompt_tokens = usage.prompt_tokens or style.prompt_tokens
        listed = style.details or (style.variant is Variant.NATIVE and choice.scores)
        self.tokens = self._tokens(choice, style) if listed else []

    def _tokens(self, choice: _Choice, style: Style) -> list[Json]:
        texts = (choice.logprobs and choice.logprobs.tokens) or []
        rows = zip_longest(choice.token_ids or [], texts, choice.scores)
        guess_id = cache(style.guess_id)  # A long answer repeats most of its tokens.
        tokens, total = [], 0.0
        for count, (token_id, text, logprob) in enumerate(rows, 1):
            total += logprob or 0.0
            token_id = guess_id(text or "") if token_id is None else token_id
            token = _token(token_id, text or "", logprob, count, self.prompt_tokens)
            tokens.append(token | {"cumlogprob": total})
        return tokens


class WholeWriter(ResponseWriter):
    def __init__(self, style: Style) -> None:
        self._style = style

    def whole(self, bodies: list[bytes]) -> bytes:
        samples = [_Sample(body, self._style) for body in bodies]
        if self._style.variant is Variant.NATIVE:
            return encode(self._native(samples))
        reply = self._tgi(samples)
        return encode([reply] if self._style.variant is Variant.TGI_LIST else reply)

    def _native(self, samples: list[_Sample]) -> Json:
        columns: dict[str, list[object]] = {
            "count_output_tokens": [sample.count for sample in samples],
            "finish_reason": [sample.finish_reason for sample in samples],
            "logprobs": [list(map(_logprobs, sample.tokens)) or None for sample in samples],
        }
        if self._style.details:
            columns["tokens"] = [sample.tokens for sample in samples]
        return {
            "generated_text": [sample.text for sample in samples],
            **{name: column if len(samples) > 1 else column[0] for name, column in columns.items()},
            "prompt_tokens": samples[0].prompt_tokens,
            "input_usage": _input_usage(samples[0].prompt_tokens),
        }

    def _tgi(self, samples: list[_Sample]) -> Json:
        best = max(samples, key=lambda sample: sample.logprob)
        if not self._style.details:
            return {"generated_text": best.text}
        beams = [
            _details(sample.count, sample.finish_reason, sample.prompt_tokens)
            | {"generated_text": sample.text, "logprob": sample.logprob}
            for sample in samples
        ]
        details = _details(best.count, best.finish_reason, best.prompt_tokens)
        details |= {"tokens": best.tokens, "beam_sequences": beams}
        return {"generated_text": best.text, "details": details}


class StreamWriter(ResponseWriter):
    """The last event waits for the end of the stream, since the exact counts come after it."""

    reads_comments = False  # LightLLM's own clients take every line that is not empty for JSON.

    def __init__(self, style: Style) -> None:
        self._style = style
        self._text = bytearray()  # TGI's last event repeats all of it.
        if style.variant is not Variant.NATIVE:
            self._text += _escaped(style.prefix)
        self._count = 0
        self._prompt_tokens = style.prompt_tokens
        self._last: _Choice | None = None

    def event(self, index: int, data: bytes) -> bytes:
        chunk = _decode(data)
        choice, usage = (chunk.choices or [_Choice()])[0], chunk.usage or _Usage()
        self._count = usage.completion_tokens or self._count + choice.token_count
        self._prompt_tokens = usage.prompt_tokens or self._prompt_tokens
        if self._style.variant is not Variant.NATIVE:
            self._text += _escaped(choice.text or "")
        if choice.finish_reason:
            self._last = choice
        return _frame(encode(self._event(choice))) if choice.token_count and not self._last else b""

    def held_bytes(self) -> int:
        return len(self._text)

    def ending(self) -> bytes:
        last = self._last or _Choice(finish_reason="stop")
        event = self._event(last)
        if self._style.variant is not Variant.NATIVE:
            event["generated_text"] = msgspec.Raw(b'"' + self._text + b'"')
            if self._style.details:
                event["details"] = _details(self._count, last.finish_reason, self._prompt_tokens)
        return _frame(encode(event))

    def failure(self, error: ApiError, transcript: Transcript | None) -> bytes:
        if self._style.variant is Variant.NATIVE:
            return _frame(error.body)
        return _frame(encode({"error": error.message, "error_type": "generation"}))

    def _event(self, choice: _Choice) -> Json:
        text = choice.text or ""
        token_id = choice.token_ids[-1] if choice.token_ids else self._style.guess_id(text)
        token = _token(token_id, text, choice.logprob, self._count, self._prompt_tokens)
        return {
            "token": token | {"logprobs": _logprobs(token)},
            "generated_text": None,
            "finished": choice.finish_reason is not None,
            "finish_reason": choice.finish_reason,
            "details": None,
            "input_usage": _input_usage(self._prompt_tokens),
        }


class PassThroughWriter(ResponseWriter):
    """For what a LightLLM server answers on its own routes, whose streams have no `[DONE]`."""

    reads_comments = False

    def ending(self) -> bytes:
        return b""

    def failure(self, error: ApiError, transcript: Transcript | None) -> bytes:
        return _frame(error.body)


def _frame(data: bytes) -> bytes:
    """With no space, which some of LightLLM's clients count on."""
    return b"data:%b\n\n" % data


def _escaped(text: str) -> bytes:
    """The text as JSON has it between the quotes. A `str` can take four times the memory."""
    return encode(text)[1:-1]


def _token(token_id: int | None, text: str, logprob: float | None, count: int, prompt: int) -> Json:
    return {
        "id": token_id,
        "text": text,
        "logprob": logprob,
        "special": False,
        "count_output_tokens": count,
        "prompt_tokens": prompt,
    }


def _logprobs(token: Json) -> Json | None:
    """A token's score, by its id. Completions do not tell its rank."""
    if token["id"] is None or token["logprob"] is None:
        return None
    score = {"logprob": token["logprob"], "rank": None, "decoded_token": token["text"]}
    return {str(token["id"]): score}


def _input_usage(prompt_tokens: int) -> Json:
    """It is all text, since a request with images or audio is not translated."""
    return {"input_text_tokens": prompt_tokens, "input_audio_tokens": 0, "input_image_tokens": 0}


def _details(count: int, finish_reason: str | None, prompt_tokens: int) -> Json:
    return {
        "generated_tokens": count,
        "finish_reason": finish_reason,
        "prompt_tokens": prompt_tokens,
    }
