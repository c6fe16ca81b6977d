from contextlib import contextmanager

import pytest

from controlplane.capabilities import Engine
from controlplane.registry.view import ServedName, Update
from proxy.placement import NotReady, UnknownModel, Unservable
from proxy.placement.models import ServedModels
from proxy.placement.names import ALLOWED_NAMES, NameResolver
from proxy.routing import catalog
from tests.proxy.routing.rig import Rig, first, worker


class Names(Rig):
    def __init__(self, *workers, **settings):
        super().__init__(policy="round_robin", **settings)
        self.models = ServedModels()
        self.resolver = NameResolver(self.router, self.models)
        self.join(*workers)

    def select(self, name, lora_path=""):
        self.models.update(self.router.models)
        self.resolver.update()
        return self.resolver.select(name, lora_path)

    def answer(self, name, lora_path="") -> tuple[str, str]:
        """The worker and the adapter that would answer."""
        model, known_as, lora, is_listed = self.select(name, lora_path)
        needs = {"name": known_as, "lora": lora, "lora_is_listed": is_listed}
        return first(self.serve(model=model.name, **needs)), lora

    def answers(self, name) -> set[tuple[str, str]]:
        return {self.answer(name) for _ in range(60)}


@pytest.mark.parametrize(
    ("name", "lora_path"),
    [
        *(("sql:v2", ""), ("m:sql:v2", ""), ("s3://m:sql:v2", ""), ("m: sql:v2 ", "")),
        *(("default:sql:v2", ""), ("m", "sql:v2"), (None, "sql:v2"), ("gpt-4", "sql:v2")),
        ("m:sql:v2", "sql:v2"),
    ],
)
def test_every_spelling_of_an_adapter_finds_it_and_none_falls_to_the_base(name, lora_path):
    names = Names(worker("a0"), worker("a1", aliases=("s3://m",), adapters=("sql:v2",)))
    assert names.answer(name, lora_path) == ("a1", "sql:v2")
    names.join(worker("a1", aliases=("s3://m",)))
    with pytest.raises(NotReady):
        names.answer(name, lora_path)


def test_an_adapter_that_was_never_served_is_refused():
    vllm, sglang = (Names(worker("a0", engine=engine)) for engine in (Engine.VLLM, Engine.SGLANG))
    for names, *spelling in [(vllm, "m:no"), (vllm, "m", "no"), (sglang, "m:no"), (sglang, "x:no")]:
        with pytest.raises(UnknownModel, match="no such adapter"):
            names.answer(*spelling)
    assert vllm.answer("qwen:7b") == vllm.answer("m:") == ("a0", "")
    assert sglang.answer("m", "no") == ("a0", "no")  # For the engine to judge.
    with pytest.raises(Unservable, match="different adapters"):
        vllm.answer("m:one", "other")


def test_two_models_may_share_an_adapters_name_or_an_alias():
    shared = {"aliases": ("prod",), "adapters": ("sql",)}
    names = Names(worker("a0", **shared), worker("a1", model="n", **shared))
    assert names.answers("m:sql") == {("a0", "sql")}
    assert names.answers("n:sql") == {("a1", "sql")}
    assert names.answers("sql") == {("a0", "sql"), ("a1", "sql")}
    assert names.answers("prod") == {("a0", ""), ("a1", "")}
    assert names.resolver.names == ["m", "n", "prod", "sql"]
    names.leave("a0")
    assert names.answers("prod") == {("a1", "")}
    with pytest.raises(NotReady):
        names.answer("m:sql")


def test_a_shared_alias_does_not_pair_two_models():
    names = Names(worker("c0", aliases=("prod",)), worker("g0", model="n", aliases=("prod",)))
    with pytest.raises(NotReady):
        names.answer("prod")


def test_workers_that_list_the_same_names_in_another_order_are_one_model():
    names = Names(worker("c0", model="x", aliases=("m",)))
    model = names.select("m").model
    names.join(worker("g0", aliases=("x",)))
    assert names.answer("m") == names.answer("x") == names.answer("gpt-4") == ("c0", "")
    assert names.select("m").model is model


def test_models_merge_and_part_with_the_worker_that_has_both_names():
    names = Names(worker("a0"), worker("a1", model="n"))
    names.join(worker("a2", model="n", aliases=("m",)))
    assert list(names.router.models) == ["m"]
    assert names.answers("n") == {("a1", ""), ("a2", "")}
    assert first(names.serve(model="n", name="n")) != "a0"  # A retry from before the merge.
    names.leave("a2")
    assert (names.answers("m"), names.answers("n")) == ({("a0", "")}, {("a1", "")})
    assert sorted(names.router.models) == ["m", "n"]


@pytest.mark.parametrize("name", ["n", "alias", "sql", "n:sql", "n:never"])
def test_a_name_that_only_the_store_remembers_is_not_ready_until_forgotten(name):
    names = Names(worker("a0"))
    kept = (ServedName("n"), ServedName("alias"), ServedName("n", "sql"))
    names.router.apply(Update(revision=2, remembered=kept))
    with pytest.raises(NotReady):
        names.answer(name)
    names.router.apply(Update(revision=3, forgotten=kept))
    assert names.answer(name) == ("a0", "")


def test_a_worker_that_names_no_model_stands_in_only_for_the_one_model_ever_served():
    names = Names(worker("a0"), worker("a1", model=""))
    names.leave("a0")
    assert names.answer("m") == names.answer("gpt-4") == ("a1", "")
    names.join(worker("a2", model="n"))
    with pytest.raises(NotReady):
        names.answer("m")


@pytest.mark.parametrize(
    ("settings", "record"), [({"strict_model_names": True}, {}), ({}, {"omitted_names": 1})]
)
def test_an_unknown_name_is_refused_if_strict_or_if_it_may_have_been_omitted(settings, record):
    names = Names(worker("a0", adapters=("sql",), engine=Engine.SGLANG, **record), **settings)
    for spelling in [("gpt-4",), ("gpt-4:sql",), ("gpt-4", "sql"), ("m", "never")]:
        with pytest.raises(UnknownModel):
            names.answer(*spelling)
    assert names.answer(None) == names.answer("m") == ("a0", "")


def test_a_replica_forgets_adapters_before_models(monkeypatch):
    monkeypatch.setattr(catalog, "MAX_REMEMBERED", 3)
    names = Names(worker("a0"), worker("a1", model="n", adapters=("1", "2", "3", "4")))
    names.leave("a1")
    remembers = names.router.catalog.remembers
    assert [each for each in ("", *"1234") if remembers("n", each)] == ["", "3", "4"]


@contextmanager
def allowing(*names):
    token = ALLOWED_NAMES.set(frozenset(names))
    try:
        yield
    finally:
        ALLOWED_NAMES.reset(token)


def test_the_policys_aliases_lead_to_models_and_adapters_but_never_to_a_stand_in():
    names = Names(worker("a0", adapters=("sql",)))
    names.resolver.set_aliases({"chat": "m", "query": "sql", "next": "unborn", "m": "other"})
    assert names.answer("chat") == names.answer("m") == ("a0", "")
    assert names.answer("query") == names.answer("chat:sql") == ("a0", "sql")
    assert [listed.name for listed in names.resolver.listing()] == ["m", "chat", "query", "sql"]
    with pytest.raises(UnknownModel):
        names.answer("next")


@pytest.mark.parametrize("spelling", [("m",), ("gpt-4",), (None,), ("chat",), ("x", "two")])
def test_no_spelling_gets_around_a_tenants_list(spelling):
    names = Names(worker("a0", aliases=("also",), adapters=("one", "two")))
    names.resolver.set_aliases({"chat": "m"})
    for allowed in ("m", "also", "chat"):
        with allowing(allowed):
            assert names.answer(*spelling)[0] == "a0"
    for others in [(), ("gpt-4",), ("one",), ("m:one",)]:
        with allowing(*others), pytest.raises(UnknownModel):
            names.answer(*spelling)
    with allowing("one"):
        assert names.answer("m:one") == ("a0", "one")
        assert [listed.name for listed in names.resolver.listing()] == ["one"]


def test_a_name_that_two_models_share_goes_only_to_the_one_that_is_allowed():
    names = Names(worker("a0", aliases=("both",)), worker("a1", model="n", aliases=("both",)))
    with allowing("n"):
        assert names.answers("both") == {("a1", "")}
