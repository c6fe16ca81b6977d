"""Asks one route for greedy answers, in the form and at the length that its workers take."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from controlplane.workers import Worker
from muster.doctor.answers import Answer, Failure
from muster.doctor.private_proxy import PrivateProxy
from muster.doctor.prompts import SHORT_CHARACTERS, story

# At 16 bits, rounding changes about one greedy token in a hundred. So of answers this long, one in
# ten differs by chance, while other weights or other KV blocks change nearly all.
ANSWER_TOKENS = 12
# A difference is a fault once it has come with this many prompts.
CONFIRMATIONS = 4
# Left free in a context: for the answer, and because a story's length in tokens is a guess.
USABLE_SHARE = 0.7
MAX_CHARACTERS_PER_TOKEN = 6.0  # English has about 4. A wrong count must not make a huge prompt.


@dataclass
class RouteClient:
    proxy: PrivateProxy
    workers: Sequence[Worker]
    chats_only: bool = False
    # Of a completion and of a chat. Once a proxy has miscounted, it lets the engine count.
    first_answers: dict[bool, Answer] = field(default_factory=dict, init=False)
    _characters_per_token: float = field(default=1.0, init=False)

    async def ask(
        self,
        prompt: str,
        max_tokens: int = ANSWER_TOKENS,
        *,
        chat: bool = False,
        stream: bool = False,
    ) -> Answer:
        """Raises `Failure`."""
        body = {"model": self._model, "max_tokens": max_tokens, "temperature": 0}
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if chat := chat or self.chats_only:
            messages = [{"role": "user", "content": prompt}]
            answer = await self.proxy.post("/v1/chat/completions", body | {"messages": messages})
        else:
            answer = await self.proxy.post("/v1/completions", body | {"prompt": prompt})
            if answer.prompt_tokens and answer.prompt_tokens > 0:
                ratio = len(prompt) / answer.prompt_tokens
                self._characters_per_token = min(ratio, MAX_CHARACTERS_PER_TOKEN)
        self.first_answers.setdefault(chat, answer)
        return answer

    async def embed(self, text: str) -> None:
        """Raises `Failure`."""
        await self.proxy.post("/v1/embeddings", {"model": self._model, "input": text})

    async def ask_long(self, prompt_tokens: int, max_tokens: int) -> tuple[str, Answer]:
        """A new story of about that length, or as long as fits, and its answer."""
        contexts = (w.max_model_len * USABLE_SHARE for w in self.workers if w.max_model_len)
        characters = int(min([prompt_tokens, *contexts]) * self._characters_per_token)
        while True:
            prompt = story(characters)
            try:
                return prompt, await self.ask(prompt, max_tokens)
            except Failure as failure:  # Not every engine says how long its context is.
                if not failure.is_refusal or characters <= SHORT_CHARACTERS:
                    raise
            characters //= 2

    @property
    def _model(self) -> str:
        return self.workers[0].model or "default"
