"""How long a prompt and its answer may be."""

from dataclasses import dataclass

from devengine.core.errors import Refused


@dataclass(slots=True)
class Lengths:
    """In tokens. An engine's contract sets whatever that engine does otherwise."""

    request: int  # The prompt and the answer together.
    prompt_margin: int = 1  # The least that a prompt must leave of that.
    clips: bool = False  # Whether a limit that does not fit is lowered, and not refused.
    pool: int | None = None  # The tokens that the KV memory holds, if that limits an answer.
    page: int = 1

    def output_limit(self, prompt: int, max_tokens: int | None) -> int:
        """How many tokens may follow a prompt. Refuses a request that does not fit."""
        if not prompt:
            raise Refused("The prompt is empty")
        room = self.request - prompt
        too_many = (max_tokens or 0) > (self.request if self.clips else room)
        if too_many or room < self.prompt_margin:
            raise Refused(
                f"This model's maximum context length is {self.request} tokens, but the prompt"
                f" has {prompt} and {max(max_tokens or 0, self.prompt_margin)} more are needed"
            )
        return room if max_tokens is None else min(max_tokens, room)

    def within_pool(self, prompt: int, limit: int) -> int:
        """A prompt takes whole pages, and one more page is kept free. Nobody is told."""
        if self.pool is None:
            return limit
        pages = -(-prompt // self.page) + 1
        return max(0, min(limit, self.pool - pages * self.page - 1))
