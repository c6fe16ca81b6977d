"""The workers of one model, as far as they decide how a request is put to them."""

from dataclasses import dataclass
from typing import Self

from controlplane.capabilities import Engine
from controlplane.workers import Role, State, Worker
from proxy.budget import Account
from proxy.lifecycle.dispatcher import client_error_for
from proxy.placement import Model, Placer
from proxy.prompts import Untokenizable
from proxy.protocol.errors import NoRoom, detach
from proxy.protocol.fields import Fields
from proxy.routing import lengths
from proxy.routing.errors import Refusal

NATIVE_ENGINES = Engine.which(lambda can: can.native_api == "lightllm")


@dataclass(frozen=True, slots=True)
class ModelWorkers:
    model: Model
    all: list[Worker]  # Those in service.

    @classmethod
    def of(cls, placer: Placer, name: str | None) -> Self:
        try:
            model, name, *_ = placer.select(name)
        except Refusal as refusal:
            raise client_error_for(refusal) from None
        workers = placer.workers_of(model, name)
        return cls(model, [worker for worker in workers if worker.state is State.SERVING])

    @property
    def engines(self) -> frozenset[Engine]:
        """Any at all if there is no worker, so that it is placement that refuses the request."""
        return frozenset(worker.engine for worker in self.all) or frozenset(Engine)

    @property
    def native(self) -> list[Worker]:
        return [worker for worker in self.all if worker.engine in NATIVE_ENGINES]

    @property
    def servers(self) -> list[Worker]:
        """Whole LightLLM servers, which have its own routes. The others are bridges."""
        return [worker for worker in self.native if worker.role is Role.AGGREGATED]

    @property
    def max_model_len(self) -> int | None:
        return lengths.longest_request(self.all)

    def room_after(self, prompt_tokens: int, *, ignores_eos: bool) -> int | None:
        """The longest answer that the longest workers all take, if that is known."""
        longest = (w for w in self.all if lengths.assumed(w) >= (self.max_model_len or 0))
        rooms = [
            lengths.room_for_answer(w, prompt_tokens, ignores_eos=ignores_eos) for w in longest
        ]
        room = min((room for room in rooms if room is not None), default=0)
        return room if room > 0 else None

    async def tokenize(self, fields: Fields, account: Account) -> list[int] | None:
        """None if that cannot be done here, for want of a tokenizer or of memory."""
        tokenizer = self.model.tokenizer
        if tokenizer is not None and len(fields["prompt"]) <= tokenizer.max_optional_text:
            try:
                return await tokenizer.encode_prompt(fields, account)
            except (Untokenizable, NoRoom) as error:
                if isinstance(error, NoRoom) and not error.final:
                    raise
                detach(error)
        return None
