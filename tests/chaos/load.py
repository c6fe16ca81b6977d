"""Clients that check every answer, behind a balancer that only knows `/health`."""

import asyncio
import json
import random
import re
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial

from devengine.simulated import WORDS, expected_text
from tests.chaos import turns
from tests.proxy.streams import Stream, request_for

CHECK_INTERVAL = 0.5
PATIENCE = 90.0  # For one request. Nothing should come near it.
NOTICEABLE = 0.04  # Two tokens' time. Shorter gaps are not recorded.
PING = b": ping\n"  # Every API's ping has this. It does not end a gap.
CALL = turns.TOOL_NAMES[0].encode()  # The gap before a call is by design: calls are held back.
NO_THINKING = {"enable_thinking": False}  # A chat then gets plain text, as a completion does.


@dataclass(frozen=True)
class RightTurn:
    path: str
    streamed: bool
    worker_id: str  # Of the generation worker that the answer's header names.
    start: float
    end: float


@dataclass
class Tally:
    right: int = 0
    turns: list[RightTurn] = field(default_factory=list)  # They count in `right` as well.
    refused: int = 0  # Not admitted, by a proxy that a flood had filled.
    wrong: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    gaps: list[tuple[float, float]] = field(default_factory=list)  # Their starts and ends.

    @property
    def total(self) -> int:
        return self.right + len(self.wrong) + len(self.failed)


class Load:
    def __init__(self, ports: list[int], seed: int):
        self.tally = Tally()
        self.turn_begun: dict[str, float] = {}  # When each worker last began to stream a turn.
        self._ports = ports
        self._ready = set(ports)
        self._dice = random.Random(seed)
        self._topics = [self._words(96) for _ in range(8)]  # Shared prefixes, for the caches.

    async def run(self, users: int, until, agents: int = 0):
        """Users ask for plain text, and agents for turns. No request is ever sent twice."""

        async def client(is_agent: bool):
            while not until():
                await self._one_request(is_turn=is_agent)

        checks = [asyncio.create_task(self._check(port)) for port in self._ports]
        try:
            await asyncio.gather(*map(client, [False] * users + [True] * agents))
        finally:
            for check in checks:
                check.cancel()

    async def _check(self, port: int):
        while True:
            status = b""
            with suppress(OSError):
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
                with closing(writer):
                    writer.write(b"GET /health HTTP/1.0\r\n\r\n")
                    status = (await reader.read())[9:12]
            (self._ready.add if status == b"200" else self._ready.discard)(port)
            await asyncio.sleep(CHECK_INTERVAL)

    async def _one_request(self, *, is_turn: bool):
        question = self._dice.choice(self._topics) + self._words(self._dice.randrange(1, 40))
        path, body, read, expected = (self._turn if is_turn else self._plain_text)(question)
        start = time.monotonic()
        try:
            async with asyncio.timeout(PATIENCE):
                answer = await self._send(path, body)
            if _was_not_admitted(path, answer):
                self.tally.refused += 1
                await asyncio.sleep(CHECK_INTERVAL)
                return
            head, _, content = answer.partition("\r\n\r\n")
            assert head.startswith("HTTP/1.1 200"), answer
            seen = read(content)
        except (OSError, AssertionError, LookupError, ValueError) as error:
            self.tally.failed.append(f"{time.strftime('%X')} {path} {body}: {error!r}")
            await asyncio.sleep(CHECK_INTERVAL)
            return
        if seen != expected:
            self.tally.wrong.append(f"{path} {body}: {seen!r} is not {expected!r}")
            return
        self.tally.right += 1
        if is_turn:
            turn = RightTurn(path, body["stream"], _decoder_in(head), start, time.monotonic())
            self.tally.turns.append(turn)

    def _plain_text(self, question: str):
        """The path, the body, what reads the answer, and what that must give."""
        dice = self._dice
        prompt = question + dice.choice(["", "", " emoji"])
        fields = {
            "max_tokens": dice.randrange(1, 40),
            "stream": dice.random() < 0.8,
            "n": dice.choice([1] * 19 + [2]),
        }
        if dice.random() < 0.5:
            prompt = [{"role": "user", "content": prompt}]
            fields["chat_template_kwargs"] = NO_THINKING
        text_for = partial(expected_text, prompt, **NO_THINKING)
        if dice.random() < 0.2 and (words := text_for(30).split()[-3:]):
            fields["stop"] = [" ".join(words)]
        expected = [text_for(fields["max_tokens"], stop=fields.get("stop", ()))] * fields["n"]
        return *request_for(prompt, **fields), partial(_texts, fields=fields), expected

    def _turn(self, question: str):
        """Likewise. One in three answers a tool's result, and the others call tools."""
        dice = self._dice
        conversation = turns.Conversation(question, dice.choice([None, None, self._words(8)]))
        api, stream = dice.choice(turns.APIS), dice.random() < 0.8
        body = {"model": "simulated", "stream": stream} | api.body(conversation, stream)
        read = partial(turns.read, api, stream=stream)
        return api.path, body, read, turns.unbroken(conversation, stream)

    async def _send(self, path: str, body: dict) -> str:
        payload = json.dumps(body)
        port = self._dice.choice(sorted(self._ready))
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with closing(writer):
            head = f"POST {path} HTTP/1.0\r\ncontent-length: {len(payload)}\r\n\r\n"
            writer.write((head + payload).encode())
            answer, heard = await reader.read(1 << 16), time.monotonic()
            if (
                "tools" in body
                and body["stream"]
                and (worker_id := _decoder_in(answer.decode("latin-1")))
            ):
                self.turn_begun[worker_id] = heard
            while piece := await reader.read(1 << 16):
                answer += piece
                if PING not in piece:
                    if (now := time.monotonic()) - heard > NOTICEABLE and CALL not in piece:
                        self.tally.gaps.append((heard, now))
                    heard = now
        return answer.decode()

    def _words(self, count: int) -> str:
        return "".join(f" {word}" for word in self._dice.choices(WORDS, k=count))


def _decoder_in(head: str) -> str | None:
    found = re.search(r"generation=([^;@]+)", head)
    return found and found[1]


def _was_not_admitted(path: str, answer: str) -> bool:
    """Anthropic's errors have no code, so there the message has to do."""
    sign = "This proxy is at its limit" if path == turns.Messages.path else '"overloaded"'
    return answer.startswith("HTTP/1.1 429") and sign in answer


def _texts(body: str, fields: dict) -> list[str]:
    if fields["stream"]:
        stream = Stream.parse(body)
        assert stream.done, stream.error
        return [stream.text(index) for index in range(fields["n"])]
    choices = json.loads(body)["choices"]
    return [c["text"] if "text" in c else c["message"]["content"] or "" for c in choices]
