"""An engine under the contract suite: how it is set up, and how a test talks to it.

The suite runs against the devengine from here, and against real vLLM and SGLang from
`tests/real/test_contract.py`. A test may ask which engine it has, and cannot tell if that is real.
Both have the simulated model's tokenizer. They differ in the words that their models choose.
A real engine with parsers has the reciter instead, whose tokenizer and template are its own.
"""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import sentinel

import httpx
import pytest

from devengine.simulated import WORDS, prompt_ids
from tests.harness import http

MODEL = "smol"
ALIAS = "alias"  # vLLM's second name for it.
ADAPTER = "poet"  # Loaded at the start.
SPARE_ADAPTER = "spare"  # There to be loaded.
CONTEXT = 1024
BLOCK = 32
VLLM_CACHE = 2048  # In tokens.
SGLANG_POOL = 896  # Less than the context, to tell the two limits apart.
ADMIN_KEY = "sesame"
TEMPLATE = Path(__file__).parent / "model/template.jinja"
TEMPLATE_DEFAULTS = {"greeting": "Hello."}
GENERATION_CONFIG = TEMPLATE.with_name("generation_config.json")  # It asks for greedy sampling.
LAST_WORD = "<|endoftext|>"  # After it, every model soon ends its answer.

HI = [{"role": "user", "content": "Hi"}]
ADMIN = {"authorization": f"Bearer {ADMIN_KEY}"}
ABSENT = sentinel.ABSENT  # As a field's value, it leaves the field out.


@dataclass(frozen=True)
class Engine:
    name: str
    url: str
    adapters: Path  # The folder that holds them.

    def pick(self, **by_engine):
        return by_engine[self.name]

    def get(self, path: str) -> httpx.Response:
        return http().get(self.url + path)

    def post(self, path: str, body=None, **options) -> httpx.Response:
        if isinstance(body, dict):
            body = {field: value for field, value in body.items() if value is not ABSENT}
        return http().post(self.url + path, json=body, **options)

    def ask(self, headers=None, **fields) -> httpx.Response:
        """A chat if there are `messages`, and otherwise a completion."""
        chat = "messages" in fields
        body = {"model": MODEL, "max_tokens": 4, "temperature": 0}
        body |= {} if chat else {"prompt": "Hi"}
        path = "/v1/chat/completions" if chat else "/v1/completions"
        return self.post(path, body | fields, headers=headers)

    def generate(self, sampling=None, **fields) -> httpx.Response:
        sampling = {"max_new_tokens": 4, "temperature": 0} | (sampling or {})
        sampling = {field: value for field, value in sampling.items() if value is not ABSENT}
        return self.post("/generate", {"text": "Hi", "sampling_params": sampling} | fields)

    def output_ids(self, **fields) -> list[int]:
        answer = choice(self.ask(return_token_ids=True, **fields))
        return answer.get("token_ids") or answer["response_token_ids"]

    @property
    def adapter_name(self) -> str:
        """What a request's `model` must be to get the adapter."""
        return self.pick(vllm=ADAPTER, sglang=f"{MODEL}:{ADAPTER}")


def reply(response: httpx.Response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "application/json"
    return response.json()


def events(response: httpx.Response) -> list[dict]:
    """Of a stream, which must be well framed and end properly."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    *blocks, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(block.startswith("data: ") for block in blocks)
    return [json.loads(block.removeprefix("data: ")) for block in blocks]


def choice(response: httpx.Response) -> dict:
    [only] = reply(response)["choices"]
    return only


def choices(response: httpx.Response) -> list[dict]:
    """Of a whole reply, or of all the chunks of a stream."""
    streamed = response.headers["content-type"].startswith("text/event-stream")
    return [c for r in (events(response) if streamed else [reply(response)]) for c in r["choices"]]


def text(response: httpx.Response) -> str:
    parts = [each.get("message") or each.get("delta") or each for each in choices(response)]
    return "".join(part.get("content") or part.get("text") or "" for part in parts)


def usage(response: httpx.Response) -> dict:
    return reply(response)["usage"]


def cached_tokens(response: httpx.Response) -> int:
    return usage(response)["prompt_tokens_details"]["cached_tokens"]


def fresh_ids(count: int) -> list[int]:
    """Words that no cache holds."""
    return prompt_ids("".join(f" {word}" for word in random.SystemRandom().choices(WORDS, k=count)))


# The fixtures rest on `start_engine(name, role)`, which whoever runs the suite provides.


@pytest.fixture(params=["vllm", "sglang"])
def engine(request) -> Engine:
    return request.getfixturevalue(request.param)


@pytest.fixture
def vllm(start_engine) -> Engine:
    """vLLM enforces no role, so its decode worker serves the tests that need only one."""
    return start_engine("vllm", "generation")


@pytest.fixture
def sglang(start_engine) -> Engine:
    return start_engine("sglang", "aggregated")


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def parsing(request, start_engine) -> Engine:
    """One with a reasoning parser and a tool parser, whose model reasons and calls tools."""
    return start_engine(request.param, "aggregated", parsers=True)


@pytest.fixture(params=[{"prompt": "Hi"}, {"messages": HI}], ids=["completion", "chat"])
def route(request) -> dict:
    """The field that picks one of OpenAI's two routes."""
    return request.param
