"""Output tokens as text, cut at the first stop string."""

from collections.abc import Callable, Sequence

from devengine.core.tokenizer import Tokenizer

Holdback = Callable[[str, Sequence[str]], int]
"""How many of a text's last characters to keep back, in case they begin a stop string."""


def hold_whole_tokens(text: str, stops: Sequence[str]) -> int:
    """All or nothing, so that what is given out ends where a token ends."""
    beginnings = (stop[:end] for stop in stops for end in range(1, min(len(stop), len(text) + 1)))
    return len(text) if any(map(text.endswith, beginnings)) else 0


def hold_characters(text: str, stops: Sequence[str]) -> int:
    """A fixed number, whatever they are and wherever the tokens end."""
    return min(max(map(len, stops), default=1) - 1, len(text))


class Detokenizer:
    """Text lags behind tokens: it waits for a character to be whole, and for the holdback."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        holdback: Holdback = hold_whole_tokens,
    ) -> None:
        self._decoder = tokenizer.decoder_after(prompt)
        self._stops = stops
        self._holdback = holdback
        self._held = ""
        self.matched_stop: str | None = None

    def add(self, token: int, *, may_stop: bool = True) -> str:
        """The text that this token sets free."""
        text = self._held + (self._decoder.step(token) or "")
        if not self._stops:
            return text
        found = [(text.find(stop), stop) for stop in self._stops if stop in text]
        if found and may_stop:
            position, self.matched_stop = min(found)
            self._held = ""
            return text[:position]
        free = len(text) - self._holdback(text, self._stops)
        self._held = text[free:]
        return text[:free]

    def rest(self) -> str:
        """What is still held back when the answer ends."""
        return self._held
