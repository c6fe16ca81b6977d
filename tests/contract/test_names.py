"""The names of a model, and its LoRA adapters."""

import pytest

from tests.contract.engines import (
    ADAPTER,
    ADMIN,
    ALIAS,
    CONTEXT,
    MODEL,
    SPARE_ADAPTER,
    events,
    reply,
    text,
)
from tests.contract.shapes import INT, STR, error, including, list_of


def card(engine, name, **fields):
    own = engine.pick(vllm={"permission": list_of(including({"allow_view": True}))}, sglang={})
    return {"id": name, "object": "model", "created": INT, "owned_by": engine.name} | own | fields


def listed(engine):
    return [each["id"] for each in reply(engine.get("/v1/models"))["data"]]


def change(engine, verb):
    path = engine.pick(vllm="/v1", sglang="") + f"/{verb}_lora_adapter"
    body = {"lora_name": SPARE_ADAPTER}
    body |= {"lora_path": str(engine.adapters / SPARE_ADAPTER)} if verb == "load" else {}
    return engine.post(path, body, headers=ADMIN)


@pytest.fixture
def spare(engine):
    """The name that selects an adapter which has just been loaded."""
    change(engine, "load").raise_for_status()
    yield engine.adapter_name.replace(ADAPTER, SPARE_ADAPTER)
    change(engine, "unload")


def test_the_models_names_are_listed_before_its_adapters(engine):
    base = {"root": engine.pick(vllm=STR, sglang=MODEL), "parent": None, "max_model_len": CONTEXT}
    adapter = {"root": str(engine.adapters / ADAPTER), "parent": MODEL, "max_model_len": None}
    names = engine.pick(vllm=[MODEL, ALIAS], sglang=[MODEL])
    cards = [*(card(engine, name, **base) for name in names), card(engine, ADAPTER, **adapter)]
    assert reply(engine.get("/v1/models")) == {"object": "list", "data": cards}


def test_vllm_answers_an_alias_under_its_first_name(vllm):
    response = vllm.ask(model=ALIAS)
    assert (reply(response)["model"], text(response)) == (MODEL, text(vllm.ask()))


def test_an_adapter_gives_another_answer_under_its_own_name(engine, route):
    name = engine.adapter_name
    response = engine.ask(**route, model=name)
    assert text(response) != text(engine.ask(**route))
    chunks = events(engine.ask(**route, model=name, stream=True))
    assert {each["model"] for each in (reply(response), *chunks)} == {name}


@pytest.mark.parametrize("name", ["unknown", f"{MODEL}:{ADAPTER}"])
@pytest.mark.parametrize("path", ["/v1/completions", "/tokenize", "/detokenize"])
def test_vllm_has_a_404_for_any_other_name(vllm, name, path):
    response = vllm.post(path, {"model": name, "prompt": "Hi", "tokens": [5]})
    assert (response.status_code, response.json()) == (404, error(vllm, 404))
    assert response.json()["error"]["param"] == "model"


@pytest.mark.parametrize("name", ["unknown", ADAPTER])
def test_sglang_answers_any_name_without_a_colon_from_the_base_model(sglang, route, name):
    response = sglang.ask(**route, model=name)
    assert (reply(response)["model"], text(response)) == (name, text(sglang.ask(**route)))


@pytest.mark.parametrize("fields", [{"model": f"unknown:{ADAPTER}"}, {"lora_path": ADAPTER}])
def test_sglang_has_other_ways_to_ask_for_an_adapter(sglang, fields):
    assert text(sglang.ask(**fields)) == text(sglang.ask(model=sglang.adapter_name))


def test_sglang_refuses_an_unknown_adapter(sglang):
    response = sglang.ask(model=f"{MODEL}:unknown")
    assert (response.status_code, response.json()) == (400, error(sglang, 400))


def test_an_adapter_is_listed_and_served_once_it_is_loaded(engine, spare):
    assert listed(engine)[-1] == SPARE_ADAPTER
    answers = {text(engine.ask(model=name)) for name in (MODEL, engine.adapter_name, spare)}
    assert len(answers) == 3
    assert change(engine, "load").status_code == 400


def test_an_unloaded_adapter_is_gone_from_vllm_and_comes_back_to_sglang(engine, spare):
    change(engine, "unload").raise_for_status()
    assert SPARE_ADAPTER not in listed(engine)
    assert change(engine, "unload").status_code == engine.pick(vllm=404, sglang=400)
    assert engine.ask(model=spare).status_code == engine.pick(vllm=404, sglang=200)
    assert (SPARE_ADAPTER in listed(engine)) == engine.pick(vllm=False, sglang=True)
