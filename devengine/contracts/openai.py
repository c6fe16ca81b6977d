"""A plain OpenAI server. The other engines' contracts add their hand-offs to it."""

import secrets
import time
from array import array
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from devengine.contracts.call import Body, Call
from devengine.contracts.contract import EngineApi, Json, answering, convert, decode
from devengine.contracts.reply import CompletionJson
from devengine.contracts.sse import EventStream
from devengine.contracts.turns import TurnJson
from devengine.core.errors import EngineFailed, Refused
from devengine.core.faults import Faults
from devengine.core.sequence import Emit, Run, Step, collect
from devengine.core.worker import Worker
from devengine.server import Exchange, Response, json_response

ChoiceWriter = CompletionJson | TurnJson


def error_fields(message: str, status: int) -> Json:
    kinds = {400: "BadRequestError", 404: "NotFoundError"}
    kind = kinds.get(status, "InternalServerError")
    return {"message": message, "type": kind, "param": None, "code": status}


class OpenAI(EngineApi):
    owner: ClassVar[str] = "devengine"
    default_completion_tokens: ClassVar[int | None] = 16
    turn_json: ClassVar[type[TurnJson]] = TurnJson

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.holds_headers = False  # Whether a stream's headers wait for its first event.
        self.routes |= {
            "POST /v1/completions": self.inference(partial(self.complete, chat=False)),
            "POST /v1/chat/completions": self.inference(partial(self.complete, chat=True)),
            "GET /v1/models": answering(lambda: {"object": "list", "data": self.model_cards()}),
        }

    async def complete(self, exchange: Exchange, faults: Faults, *, chat: bool) -> Response | None:
        call = self._read(exchange, chat=chat)
        self.check(call)
        self.settle(call)
        call.jobs = call.body.jobs(self.worker, self.prompts(call), faults, call.adapter)
        reply = self.reply(call)
        is_parsed = chat and (self.settings.reasoning_parser or self.settings.tool_call_parser)
        writer = self.turn_json(call, reply, self.settings) if is_parsed else reply
        runs = self.plan(call)
        if call.body.stream:
            await self._stream(call, runs, reply, writer, EventStream(exchange, faults))
            return None
        return json_response(await self._collect(call, runs, reply, writer))

    # What differs between engines.

    def error_body(self, message: str, status: int) -> Json:
        return {"error": error_fields(message, status)}

    def error_event(self, error: EngineFailed) -> Json:
        return {"error": error_fields(str(error), 500)}

    def model_cards(self) -> list[Json]:
        return [self.model_card()]

    def model_card(self) -> Json:
        name = self.settings.served_model_name
        return {"id": name, "object": "model", "created": int(time.time()), "owned_by": self.owner}

    def check(self, call: Call) -> None:
        """Refuse what this engine refuses."""
        if call.fields.get("stream_options") and not call.body.stream:
            raise Refused("Stream options can only be defined when `stream` is true")
        if call.body.max_tokens == 0:
            raise Refused("max_tokens must be at least 1")

    def settle(self, call: Call) -> None:
        """Choose the adapter and the name to answer under, and fill in the model's defaults."""

    def prompts(self, call: Call) -> list["array[int]"]:
        return call.body.prompts(self.worker, chat=call.chat)

    def plan(self, call: Call) -> list[Run]:
        """How each of the call's jobs is to run. They run one after another."""
        return [partial(self.worker.engines[self.worker.rank()].generate, j) for j in call.jobs]

    def reply(self, call: Call) -> CompletionJson:
        return CompletionJson(call, self.worker.model.tokenizer)

    def choice_fields(self, call: Call, index: int, steps: Sequence[Step]) -> Json:
        """This engine's additions to a choice, whole or streamed."""
        return {}

    def open_stream(self, call: Call, index: int, chunk: Json) -> None:
        """Add to the first chunk of a choice."""

    # The two ways to answer.

    def _read(self, exchange: Exchange, *, chat: bool) -> Call:
        fields = decode(exchange.body, Json)
        body = convert(fields, Body, strict=False)
        if chat and body.max_completion_tokens is not None:
            body.max_tokens = body.max_completion_tokens
        elif not chat and "max_tokens" not in fields:
            body.max_tokens = self.default_completion_tokens
        response_id = ("chatcmpl-" if chat else "cmpl-") + secrets.token_hex(8)
        return Call(exchange, fields, body, chat, response_id, self.settings.served_model_name)

    async def _collect(
        self, call: Call, runs: list[Run], reply: CompletionJson, writer: ChoiceWriter
    ) -> Json:
        choices = []
        for index, run in enumerate(runs):
            steps = await collect(run)
            extras = self.choice_fields(call, index, steps) | call.choice_extras
            choices.append(writer.choice(index, steps) | extras)
        return reply.whole(choices) | call.reply_extras

    async def _stream(
        self,
        call: Call,
        runs: list[Run],
        reply: CompletionJson,
        writer: ChoiceWriter,
        stream: EventStream,
    ) -> None:
        if not self.holds_headers:
            stream.start()
        try:
            for index, run in enumerate(runs):
                await run(self._chunk_writer(call, index, reply, writer, stream))
        except EngineFailed as error:
            await stream.send(self.error_event(error))
        except Refused as error:
            await stream.send(self.error_body(str(error), error.status))
        else:
            if reply.options.include_usage:
                await stream.send(reply.usage_chunk())
        await stream.done()

    def _chunk_writer(
        self,
        call: Call,
        index: int,
        reply: CompletionJson,
        writer: ChoiceWriter,
        stream: EventStream,
    ) -> Emit:
        first = True

        async def emit(step: Step) -> None:
            nonlocal first
            opening = [reply.opening(index)] if first and call.chat else []
            chunks = writer.chunks(index, step, first=first)
            for chunk in chunks:
                chunk["choices"][0] |= self.choice_fields(call, index, [step])
            for chunk in opening + chunks:
                if first:
                    self.open_stream(call, index, chunk)
                first = False
                await stream.send(chunk)
            first = False

        return emit
