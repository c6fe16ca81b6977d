"""How SGLang turns chats into tokens, and its routes that do only that."""

from array import array
from typing import Any

import msgspec

from devengine.contracts.call import Body, is_batch, read_ids
from devengine.contracts.contract import Json, convert, decode
from devengine.core.errors import Refused
from devengine.core.worker import Worker
from devengine.server import Exchange, Response, json_response


class _Detokenize(msgspec.Struct):
    tokens: list[Any]
    skip_special_tokens: bool = True


def chat_prompt(worker: Worker, body: Body, *, as_given: bool = False) -> "array[int]":
    """The assistant always gets a new turn, unless the messages are wanted `as_given`.

    So a last message from the assistant becomes the user's. If it is to be continued, it is
    tokenized by itself, and follows the opening of that turn.
    """
    if not body.messages:
        raise Refused("Messages cannot be empty.")
    messages, begun = list(body.messages), ""
    last = messages[-1]
    if last.get("role") == "assistant" and isinstance(last.get("content"), str):
        if body.continue_final_message:
            begun = messages.pop()["content"]
        elif not as_given:
            messages[-1] = {"role": "user", "content": last["content"]}
    arguments = {
        "tools": _offered_tools(body),
        "add_generation_prompt": body.add_generation_prompt or not as_given,
    }
    text = worker.chat_template.render(
        messages, arguments | (body.chat_template_kwargs or {}), separator=" "
    )
    return worker.model.tokenizer.encode(text) + worker.model.tokenizer.encode(begun)


def _offered_tools(body: Body) -> list[Json] | None:
    tools = body.tools
    if body.tool_choice == "none" or not tools:
        return None
    if isinstance(body.tool_choice, dict):
        tools = [tool for tool in tools if _name(tool) == _name(body.tool_choice)]
    return tools


def _name(tool: Json) -> Any:
    return convert(tool.get("function"), Json).get("name")


async def tokenize(worker: Worker, exchange: Exchange, *, chats: bool) -> Response:
    fields = decode(exchange.body, Json)
    body, tokenizer = convert(fields, Body), worker.model.tokenizer
    if body.prompt is None and not chats:
        raise Refused("`prompt` is required")
    if (body.prompt is None) == (body.messages is None):
        raise Refused("Exactly one of 'prompt' or 'messages' must be provided.")
    tokens: list[Any]
    if body.messages is not None:
        tokens = chat_prompt(worker, body, as_given="add_generation_prompt" in fields).tolist()
    elif isinstance(body.prompt, str):
        tokens = tokenizer.encode(body.prompt).tolist()
    else:
        tokens = [tokenizer.encode(text).tolist() for text in convert(body.prompt, list[str])]
    count = _count(tokens)
    # The length is the tokenizer's own, whatever the server was started with.
    return json_response({"tokens": tokens, "count": count, "max_model_len": tokenizer.max_length})


def _count(tokens: list[Any]) -> int | list[int]:
    return [len(ids) for ids in tokens] if is_batch(tokens) else len(tokens)


async def detokenize(worker: Worker, exchange: Exchange) -> Response:
    body, model = decode(exchange.body, _Detokenize), worker.model

    def text(ids: Any) -> str:
        return model.tokenizer.decode(read_ids(model, ids), skip_special=body.skip_special_tokens)

    batch = is_batch(body.tokens)
    return json_response({"text": list(map(text, body.tokens)) if batch else text(body.tokens)})
