"""Recognizes a worker's refusal of a request that does not fit the model's context.

Agents shorten their history when they get this error in their own API's words. Most engines give
it no code, so it is known by their words.
"""

import re
from typing import NamedTuple

from proxy.protocol.errors import ApiError

OVERFLOW = "context_length_exceeded"  # OpenAI's code for it.

_OVERFLOW = re.compile(
    r"context (?:length|size|window)|maximum (?:model|allowed) length"
    r"|should not exceed max_(?:num_tokens|seq_len|input_len)|max_req_total_len",
    re.IGNORECASE,
)
_LIMIT = re.compile(
    r"(?:(?:context|model|allowed) length|context holds|exceed max_\w+)(?: is | of | \(| )(\d{1,9})"
)
# A count after "at least" is only where the engine stopped counting, so it is not taken.
_PROMPT = re.compile(
    r"(?:prompt (?:contains|has) |request has |prompt \(length |(?:[Ii]nput|prompt)(?: length)? \()"
    r"(\d{1,9})(?!\d| characters)|(\d{1,9}) (?:tokens from the input|in the messages)"
)


class Overflow(NamedTuple):
    """In tokens, as far as the engine has told."""

    prompt: int | None
    limit: int | None


def overflow_in(error: ApiError) -> Overflow | None:
    if error.status != 400 or not (error.code == OVERFLOW or _OVERFLOW.search(error.message)):
        return None
    prompt, limit = _PROMPT.search(error.message), _LIMIT.search(error.message)
    return Overflow(
        int(prompt[1] or prompt[2]) if prompt else None, int(limit[1]) if limit else None
    )
