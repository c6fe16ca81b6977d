"""Tells a chat of text from one that has images or audio, which token ids cannot carry."""

import msgspec

from proxy.prompts.tokenizer import MAX_TOKENIZED_BYTES
from proxy.protocol.fields import NULL, is_list


class _Message(msgspec.Struct, gc=False):
    content: msgspec.Raw = NULL


class _Part(msgspec.Struct, gc=False):
    type: str = ""


def is_all_text(messages: msgspec.Raw) -> bool:
    """False also for a chat that is malformed, or too long to read."""
    if len(messages) > MAX_TOKENIZED_BYTES:
        return False
    try:
        contents = (each.content for each in msgspec.json.decode(messages, type=list[_Message]))
        lists = filter(is_list, contents)
        parts = (p for each in lists for p in msgspec.json.decode(each, type=list[_Part | str]))
        return all(isinstance(part, str) or part.type == "text" for part in parts)
    except ValueError:
        return False
