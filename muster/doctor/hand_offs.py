"""Checks that a pair transfers KV blocks, and that they are the right ones."""

import asyncio
from time import monotonic

from controlplane.workers import Worker
from muster.doctor.client import ANSWER_TOKENS, CONFIRMATIONS, RouteClient
from muster.doctor.findings import Finding, Problem, fault, ok
from muster.doctor.fixes import TRANSFER_COUNTERS
from muster.doctor.private_proxy import Access
from muster.doctor.prompts import story
from muster.doctor.scrapes import scrape

TRANSFER_TOKENS = 160  # Several blocks of the usual sizes, and part of another.
STEPPED_TOKENS = 8  # Each costs a request, where a prefill worker cannot answer alone.
COUNTER_SECONDS = 3.0  # An engine counts a request a moment after it has answered.


async def check_hand_off(pair: RouteClient, access: Access) -> Finding:
    """Raises `Failure`."""
    decode = pair.workers[1]
    pulled = await _pulled_tokens(decode, access)
    await pair.ask(story())
    deadline = monotonic() + COUNTER_SECONDS
    while pulled is not None and await _pulled_tokens(decode, access) == pulled:
        if monotonic() > deadline:
            detail = "The answer came, but the decode worker counts no transferred tokens."
            return fault(Problem.TRANSFER_FAILS, detail)
        await asyncio.sleep(COUNTER_SECONDS / 10)
    await pair.ask(story(), stream=True)
    return ok("A whole and a streamed answer came through.")


async def _pulled_tokens(decode: Worker, access: Access) -> float | None:
    counter = TRANSFER_COUNTERS.get(decode.engine)
    return await scrape(decode.url, access.worker_api_key, *counter) if counter else None


async def check_transferred_text(pair: RouteClient, prefill_alone: RouteClient | None) -> Finding:
    """Compares a pair's answer with the one that its prefill worker would give by itself.

    The pair is asked first, so that the blocks are in no cache and have to be transferred.
    """
    for _ in range(CONFIRMATIONS):
        if prefill_alone is None:
            prompt, answer = await pair.ask_long(TRANSFER_TOKENS, STEPPED_TOKENS)
            own = await _step_through(pair, prompt, answer.text)
        else:
            prompt, answer = await pair.ask_long(TRANSFER_TOKENS, ANSWER_TOKENS)
            own = (await prefill_alone.ask(prompt)).text
        if answer.text == own:
            return ok("The pair's text equals its prefill worker's own.")
    return fault(
        Problem.OTHER_WEIGHTS,
        f"On {CONFIRMATIONS} prompts in a row the pair's text was not its prefill worker's own, "
        f"such as {answer.text!r:.80} in place of {own!r:.80}.",
    )


async def _step_through(pair: RouteClient, prompt: str, text: str) -> str:
    """The prefill worker's own answer, as far as it follows `text` and one token more.

    In a dual dispatch the first token is always the prefill worker's, so it is asked for each.
    """
    own = ""
    for _ in range(STEPPED_TOKENS):
        if own == text or not text.startswith(own):
            break
        token = (await pair.ask(prompt + own, max_tokens=1)).text
        # Some tokenizers drop the space before an answer's first word.
        own += f" {token}" if token.strip() and text.startswith(f"{own} {token}") else token
    return own
