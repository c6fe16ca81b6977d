"""A long answer, as the rounds in which the decode worker is asked for it.

Decode admits a request by its prompt plus its limit, so a few open-ended ones would fill it. Like
LightLLM's own master, the bridge therefore asks for `ROUND_TOKENS` at a time. Each further round is
a new request, whose prompt is the tokens so far. `Rounds` keeps that count, and hides the joins.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from worker_agent.lightllm.failures import BridgeError
from worker_agent.lightllm.messages import Finish, Token
from worker_agent.lightllm.sampling import SamplingFields

ROUND_TOKENS = 2048  # As LightLLM's master has it.
# A token without text may begin a character that the next one ends, and a worker spells only what
# begins in its own round. So up to this many at a round's end are left for the next to generate.
MAX_TOKENS_REDONE = 8


class Rounds:
    def __init__(self, fields: SamplingFields, prompt_ids: list[int], limit: int) -> None:
        self.context = list(prompt_ids)  # The prompt, and the answer so far.
        self.in_round = False
        self._fields = SamplingFields(
            **{name: getattr(fields, name) for name in SamplingFields.__struct_fields__}
        )
        self._end = len(prompt_ids) + limit  # These three are lengths of the context.
        self._earliest_end = len(prompt_ids) + (fields.min_tokens or 0)
        self._round_end = 0
        self._held: list[Token] = []

    def begin(self) -> SamplingFields:
        """The fields of the next round, whose prompt is `context`."""
        length = len(self.context)
        limit = min(self._end - length, ROUND_TOKENS)
        least = min(max(0, self._earliest_end - length), limit)
        self.in_round, self._round_end = True, length + limit
        return replace(self._fields, max_tokens=limit, max_completion_tokens=None, min_tokens=least)

    def feed(self, tokens: Iterable[Token]) -> list[Token]:
        """The tokens that these set free. Only the answer's last has a `finish`."""
        free: list[Token] = []
        for token in tokens:
            goes_on = self._round_end < self._end and token.finish != Finish.STOP
            if token.finish:
                self.in_round = False
            self._held.append(replace(token, finish=Finish.RUNNING) if goes_on else token)
            near_the_end = len(self.context) >= self._round_end - MAX_TOKENS_REDONE
            if token.text or not (goes_on and near_the_end):
                free += self._release()
            elif token.finish:
                self._held.clear()
        return free

    def _release(self) -> list[Token]:
        tokens, self._held = self._held, []
        for token in tokens:
            if token.metadata.id is None:
                raise BridgeError(502, "The LightLLM worker sent a token without an id.")
            self.context.append(token.metadata.id)
        return tokens
