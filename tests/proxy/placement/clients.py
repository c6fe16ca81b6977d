"""Clients and probes for the tests that route through real processes."""

import asyncio
from itertools import count
from random import Random

import httpx

from devengine.simulated import WORDS, expected_text
from tests.harness import Route, wait_until

_seeds = count()


def words(length: int) -> str:
    """Text that no other prompt begins with. Each word is one token."""
    return "".join(f" {word}" for word in Random(next(_seeds)).choices(WORDS, k=length))


def client() -> httpx.AsyncClient:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=8)
    return httpx.AsyncClient(trust_env=False, verify=False, timeout=60, limits=limits)


def routing(proxy) -> dict:
    return proxy.state()["routing"]


def status(proxy, worker) -> dict:
    """What the proxy knows of the worker and of its first rank."""
    known = routing(proxy)["workers"][worker.id]
    return known | known["ranks"][0]


def informed(proxy, peers=0):
    """Wait until the proxy has its tokenizer, its cache feeds and its peers' load."""

    def check():
        state = routing(proxy)
        assert state["models"]["simulated"]["tokenizer"]
        assert all(worker["feed"] != "down" for worker in state["workers"].values())
        return len(state["peers"]) >= peers

    wait_until(check)
    return proxy


def assert_nothing_booked(cluster):
    def check():
        for proxy in (proxy for proxy in cluster.proxies if proxy.process.running):
            state = routing(proxy)
            assert state["queued"] == 0
            for worker in state["workers"].values():
                rank = worker["ranks"][0]
                assert worker["requests"] == rank["active_requests"] == rank["backlog_tokens"] == 0
        return True

    cluster.assert_idle()
    wait_until(check)


async def complete(http, proxy, prompt: str, **fields) -> Route:
    body = {"model": "simulated", "prompt": prompt, "max_tokens": 2, "stream": True} | fields
    return Route.of((await http.post(f"{proxy.url}/v1/completions", json=body)).raise_for_status())


async def all_at_once(http, proxies, prompts) -> list[Route]:
    sending = (complete(http, proxies[n % len(proxies)], each) for n, each in enumerate(prompts))
    return await asyncio.gather(*sending)


class Conversation:
    """Checks every answer, and keeps each turn's route and reported cached tokens."""

    def __init__(self, opening=200, system: str | None = None, parts=False, **arguments):
        self.messages = [{"role": "system", "content": system}] if system else []
        self.routes: list[Route] = []
        self.cached: list[int] = []
        self._opening = opening
        self._parts = parts
        self._tools = arguments.pop("tools", None)
        self._arguments = arguments

    async def turn(self, http, proxy, length=20) -> Route:
        text = words(length if self.routes else self._opening)
        content = [{"type": "text", "text": text}] * 2 if self._parts else text
        self.messages.append({"role": "user", "content": content})
        body = {"model": "simulated", "messages": self.messages, "max_tokens": 4}
        body |= {"tools": self._tools, "chat_template_kwargs": self._arguments}
        response = await http.post(f"{proxy.url}/v1/chat/completions", json=body)
        reply = response.raise_for_status().json()
        answer = reply["choices"][0]["message"]["content"]
        assert answer == expected_text(self.messages, 4, tools=self._tools, **self._arguments)
        self.messages.append({"role": "assistant", "content": answer})
        self.routes.append(Route.of(response))
        details = reply["usage"].get("prompt_tokens_details") or {}
        self.cached.append(details.get("cached_tokens", 0))
        return self.routes[-1]

    async def rounds(self, http, proxies, turns: int):
        for number in range(turns):
            await self.turn(http, proxies[number % len(proxies)])
