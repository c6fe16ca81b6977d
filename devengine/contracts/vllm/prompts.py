"""How vLLM turns chats into tokens, and its routes that do only that."""

from array import array

import msgspec

from devengine.contracts import chats
from devengine.contracts.call import Body, read_ids
from devengine.contracts.contract import Json, decode
from devengine.contracts.vllm.models import Models
from devengine.core.errors import Refused
from devengine.core.worker import Worker
from devengine.server import Exchange, Response, json_response


class _Detokenize(msgspec.Struct):
    tokens: list[int]
    model: str | None = None


def chat_prompt(worker: Worker, body: Body) -> "array[int]":
    chats.check(body)
    if body.continue_final_message and body.add_generation_prompt:
        raise Refused("Cannot set both `continue_final_message` and `add_generation_prompt`")
    template = worker.chat_template
    messages = [
        _with_reasoning(chats.with_parsed_calls(each, forgiving=True))
        for each in body.messages or ()
    ]
    if any(each["role"] == "developer" for each in messages) and not template.quotes("developer"):
        messages = _with_one_system_message(messages)
    tools = chats.as_declared(body.tools or [])
    arguments = chats.template_arguments(body, tools, opens_turn=body.add_generation_prompt)
    text = template.render(messages, arguments, continue_final_message=body.continue_final_message)
    return worker.model.tokenizer.encode(text)


def has_media(body: Body) -> bool:
    return any(part.get("type") != "text" for each in body.messages or () for part in _parts(each))


def _parts(message: Json) -> list[Json]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _with_reasoning(message: Json) -> Json:
    """Templates read it under either name."""
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    return (
        message | {"reasoning": reasoning, "reasoning_content": reasoning} if reasoning else message
    )


def _with_one_system_message(messages: list[Json]) -> list[Json]:
    """The developer's messages and the system's become one, which goes first."""
    roles = ("developer", "system")
    texts = [
        "\n".join(str(part.get("text", "")) for part in _parts(each))
        for each in messages
        if each["role"] in roles
    ]
    system = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [system, *(each for each in messages if each["role"] not in roles)]


async def tokenize(worker: Worker, models: Models, exchange: Exchange) -> Response:
    body = decode(exchange.body, Body)
    models.adapter_for(body.model)
    if body.messages is not None:
        body.tool_choice = body.reasoning_effort = None  # This route has neither field.
        for message in body.messages:
            message.pop("reasoning_content", None)  # Only the chat route knows this older name.
        ids = chat_prompt(worker, body)
    elif isinstance(body.prompt, str):
        ids = worker.model.tokenizer.encode(body.prompt)
    else:
        raise Refused("Either `messages` or a text `prompt` is required")
    sizes = {"count": len(ids), "max_model_len": worker.max_length}
    return json_response(sizes | {"tokens": ids.tolist(), "token_strs": None})


async def detokenize(worker: Worker, models: Models, exchange: Exchange) -> Response:
    body, model = decode(exchange.body, _Detokenize), worker.model
    models.adapter_for(body.model)
    return json_response({"prompt": model.tokenizer.decode(read_ids(model, body.tokens))})
