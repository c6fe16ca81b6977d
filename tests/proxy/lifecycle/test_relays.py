"""A stream's text stays charged to its request only while something will be resumed from it."""

from unittest.mock import AsyncMock, MagicMock

import pytest

from proxy.budget import Account
from proxy.engines.openai_transcript import OpenAiTranscript
from proxy.lifecycle.relays import StreamRelay
from proxy.lifecycle.resume.safety import WentAstray
from proxy.lifecycle.states import DECODING
from tests.proxy.scripted import token

TEXT_BYTES = 20_000


async def relay_that_ended_with(error):
    account = Account.uncounted()
    attempt = MagicMock(state=DECODING, has_output=True)
    attempt.sequence.request.account = account
    sink = MagicMock(reply=MagicMock(account=account, congested=False))
    sink.writer.rewrites_events, sink.writer.held_bytes.return_value = False, 0
    exchange = MagicMock(wait=AsyncMock(side_effect=error))
    exchange.stream_to = lambda feed: feed(token("a" * TEXT_BYTES).encode())
    relay = StreamRelay(OpenAiTranscript, sink)
    with pytest.raises(type(error)):
        await relay.carry(attempt, MagicMock(exchange=exchange, rewrite=None))
    return relay, account


async def test_a_continuation_that_went_astray_gives_its_memory_back():
    relay, account = await relay_that_ended_with(WentAstray("it came out differently"))
    assert account.held == 0
    relay.discard()
    assert account.held == 0


async def test_one_that_broke_keeps_it_until_its_move_is_given_up():
    relay, account = await relay_that_ended_with(ConnectionError())
    assert account.held >= TEXT_BYTES
    relay.discard()
    assert account.held == 0
