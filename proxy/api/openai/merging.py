"""Merges the answers to a batch, or to `n` samples, into one OpenAI answer."""

from proxy.api.front_end import ResponseWriter
from proxy.protocol.chunks import Json, envelope_of
from proxy.protocol.fields import encode, parse_answer
from proxy.protocol.sse import frame


class MergingWriter(ResponseWriter):
    """Sequences come prompt by prompt, `samples` of each, which is also how choices are indexed."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._envelope: Json = {}
        self._usages: dict[int, Json] = {}

    def whole(self, bodies: list[bytes]) -> bytes:
        replies = [parse_answer(body) for body in bodies]
        choices = [c for i, reply in enumerate(replies) for c in self._take(i, reply)]
        usage = {"usage": self._total_usage()} if self._usages else {}
        return encode(replies[0] | {"choices": choices} | usage)

    def event(self, index: int, data: bytes) -> bytes:
        chunk = parse_answer(data)
        self._envelope = self._envelope or envelope_of(chunk)
        return frame(encode(chunk | self._envelope)) if self._take(index, chunk) else b""

    def ending(self) -> bytes:
        if not self._usages:
            return super().ending()
        chunk = self._envelope | {"choices": [], "usage": self._total_usage()}
        return frame(encode(chunk)) + super().ending()

    def _take(self, index: int, message: Json) -> list[Json]:
        """Move the message's usage to the total, and renumber its choices."""
        if message.get("usage"):
            self._usages[index] = message.pop("usage")
        choices: list[Json] = message.get("choices") or []
        for choice in choices:
            choice["index"] = index
        return choices

    def _total_usage(self) -> Json:
        total: Json = {}
        for index, usage in self._usages.items():
            if index % self._samples:  # A prompt counts once, however many samples it has.
                usage = {name: n for name, n in usage.items() if not name.startswith("prompt_")}
            _add(total, usage)
        total["total_tokens"] = total.get("prompt_tokens", 0) + total.get("completion_tokens", 0)
        return total


def _add(total: Json, counts: Json) -> None:
    for name, count in counts.items():
        if isinstance(count, dict):
            _add(total.setdefault(name, {}), count)
        elif isinstance(count, int):
            total[name] = total.get(name, 0) + count
