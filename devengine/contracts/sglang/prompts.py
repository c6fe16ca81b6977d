"""How SGLang turns chats into tokens, and its routes that do only that."""

from array import array
from typing import Any

import msgspec

from devengine.contracts import chats
from devengine.contracts.call import Body, is_batch, read_ids
from devengine.contracts.contract import Json, convert, decode
from devengine.core.errors import Refused
from devengine.core.worker import Worker
from devengine.server import Exchange, Response, json_response

ROLES = ("system", "developer", "user", "assistant", "tool", "function")


class _Detokenize(msgspec.Struct):
    tokens: list[Any]
    skip_special_tokens: bool = True


def check(body: Body) -> None:
    chats.check(body)
    for message in body.messages or ():
        if message["role"] not in ROLES:
            raise Refused(f"The role must be one of {', '.join(ROLES)}")
        if message["role"] == "user" and message.get("content") is None:
            raise Refused("A user's message needs `content`")


def chat_prompt(worker: Worker, body: Body, *, as_given: bool = False) -> "array[int]":
    """The assistant always gets a new turn, unless the messages are wanted `as_given`.

    So a last message from the assistant becomes the user's. If it is to be continued, it is
    tokenized by itself, and follows the opening of that turn.
    """
    check(body)
    messages = [_as_read(chats.with_parsed_calls(each)) for each in body.messages or ()]
    begun = ""
    last = messages[-1]
    if last.get("role") == "assistant" and isinstance(last.get("content"), str):
        if body.continue_final_message:
            begun = messages.pop()["content"]
        elif not as_given and last.get("reasoning_content") is None:
            messages[-1] = {"role": "user", "content": last["content"]}
    opens_turn = body.add_generation_prompt or not as_given
    if body.continue_final_message and not opens_turn:
        raise Refused("`continue_final_message` needs `add_generation_prompt`")
    arguments = chats.template_arguments(body, _offered_tools(body), opens_turn=opens_turn)
    text = worker.chat_template.render(messages, arguments, separator=" ")
    return worker.model.tokenizer.encode(text) + worker.model.tokenizer.encode(begun)


def _offered_tools(body: Body) -> list[Json]:
    if body.tool_choice == "none":
        return []
    functions, chosen = [tool["function"] for tool in body.tools or ()], chats.chosen_tool(body)
    return [chats.as_tool(each) for each in functions if chosen in (None, each["name"])]


def _as_read(message: Json) -> Json:
    match message:
        case {"role": "tool", "content": list(parts)}:
            # A tool's result is joined even for a template that would loop over its parts.
            return message | {"content": " ".join(str(part.get("text", "")) for part in parts)}
        case {"role": "assistant", "reasoning": str(reasoning), **rest}:
            # Templates see it only under its other name, which wins if both are given.
            if rest.get("reasoning_content") is None:
                rest["reasoning_content"] = reasoning
            return {"role": "assistant", **rest}
    return message


async def tokenize(worker: Worker, exchange: Exchange, *, takes_messages: bool) -> Response:
    fields = decode(exchange.body, Json)
    body, tokenizer = convert(fields, Body), worker.model.tokenizer
    if body.prompt is None and not takes_messages:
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
