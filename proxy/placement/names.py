"""Which model and adapter a client means.

A name is looked up in this order:

1. A name that a worker lists, for its model or for an adapter.
2. An alias in the cluster's policy.
3. A name that the cluster remembers. Its workers are away, so routing will refuse it for now.
4. SGLang's `model:adapter`, with any of the model's names.
5. Any other name goes to the cluster's only model, unless the proxy is strict.

An adapter is never taken for its base model: one that is not known is refused.

A tenant's list of models is held against what a name resolves to, so no spelling gets around it.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from random import choices
from typing import NamedTuple

from controlplane.registry.names import MAX_NAME_CHARACTERS
from proxy.placement.models import Model, ServedModels
from proxy.routing.catalog import ANY_MODEL
from proxy.routing.errors import NotReady, Refusal, UnknownModel, Unservable
from proxy.routing.router import Router

# The names in the list of the tenant whose request this task serves. Routes of every API look names
# up, each in its own way, and none of them can forget a list that comes with the task.
ALLOWED_NAMES: ContextVar[frozenset[str] | None] = ContextVar("allowed_names", default=None)


class Selection(NamedTuple):
    model: Model
    name: str = ""  # Of the model, as the workers must know it. Empty if any of them will do.
    lora: str = ""
    is_listed: bool = True  # False for an adapter that no record lists, so the engine must judge.


class ListedName(NamedTuple):
    name: str
    parent: str | None  # An adapter's model.
    max_model_len: int | None


class NameResolver:
    def __init__(self, router: Router, models: ServedModels) -> None:
        self._router = router
        self._catalog = router.catalog
        self._models = models
        self._usual: dict[str | None, Selection] = {}  # For the names that only one model has.
        self._listing: list[ListedName] | None = None  # Until the next change in membership.
        self._aliases: Mapping[str, str] = {}

    def set_aliases(self, aliases: Mapping[str, str]) -> None:
        """The policy's: a name that workers know, by each alias."""
        self._aliases, self._listing = aliases, None

    def update(self) -> None:
        self._listing = None
        self._usual = {
            name: Selection(self._models.named(models[0]), name)
            for name, models in self._catalog.models_by_name.items()
            if len(models) == 1
        }

    @property
    def names(self) -> list[str]:
        """Models and their aliases come first, since many clients take the first that is listed."""
        catalog = self._catalog
        models = sorted(catalog.usual_names.keys() - {ANY_MODEL})
        aliases, adapters = sorted(catalog.models_by_name), sorted(catalog.models_by_adapter)
        ours = sorted(alias for alias, name in self._aliases.items() if self._is_listed(name))
        usual = [catalog.usual_names[model] for model in models]
        return list(dict.fromkeys(usual + aliases + ours + adapters))

    def listing(self) -> list[ListedName]:
        if self._listing is None:
            self._listing = list(filter(None, map(self._describe, self.names)))
        if ALLOWED_NAMES.get() is None:
            return self._listing
        return [listed for listed in self._listing if self._may_use(listed.name)]

    def describe(self, name: str) -> ListedName | None:
        return self._describe(name) if self._may_use(name) else None

    def _describe(self, name: str) -> ListedName | None:
        if (meant := self._meant_by(name)) != name:
            listed = self._describe(meant) if self._is_listed(meant) else None
            return listed and listed._replace(name=name)
        catalog, routers = self._catalog, self._router.models
        if models := catalog.models_by_name.get(name):
            parent, wanted = None, (name, "")
        elif models := catalog.models_by_adapter.get(name):
            parent, wanted = catalog.usual_names[models[0]], ("", name)
        else:
            return None
        # A name that several models share may go to any of them.
        lengths = (routers[model].serving.longest_request(*wanted) for model in models)
        return ListedName(name, parent, min(filter(None, lengths), default=None))

    def select(self, name: str | None, lora_path: str = "") -> Selection:
        """`lora_path` is an adapter that the body names by itself. Raises a `Refusal`."""
        if lora_path or not (selection := self._usual.get(name)):
            name = self._meant_by(asked := name or "")
            if name == asked:
                selection = self._select(name, lora_path)
            else:
                selection = self._select_aliased(name, lora_path)
        if ALLOWED_NAMES.get() is None or self._allows(selection.model.name, selection.lora, name):
            return selection
        raise self._unknown("model")

    def _meant_by(self, name: str) -> str:
        """The name without the policy's alias, which may also stand before an adapter's name."""
        if not self._aliases or self._is_listed(name):
            return name
        if name in self._aliases:
            return self._aliases[name]
        base, colon, lora = name.rpartition(":")
        if base in self._aliases and not self._is_listed(base):
            return self._aliases[base] + colon + lora
        return name

    def _select_aliased(self, name: str, lora_path: str) -> Selection:
        """The policy has said which model is meant, so the cluster's only one does not stand in."""
        base, _ = self._split(name)
        if not base or self._is_model(base):
            return self._select(name, lora_path)
        if ANY_MODEL in self._catalog.usual_names and not lora_path:
            return Selection(self._models.named(ANY_MODEL), name)
        raise self._unknown("model")

    def _allows(self, model: str, lora: str, asked: str | None) -> bool:
        """A model in a tenant's list takes its adapters along. An adapter stands for itself."""
        if (allowed := ALLOWED_NAMES.get()) is None:
            return True
        for name in map(self._meant_by, allowed):
            if model == ANY_MODEL:  # Only the client's word says what such workers serve.
                if name == asked:
                    return True
                continue
            base, adapter = self._split(name)
            is_its_model = not base or model in self._catalog.models_by_name.get(base, (base,))
            if is_its_model and adapter in ("", lora):
                return True
        return False

    def _may_use(self, name: str) -> bool:
        catalog, name = self._catalog, self._meant_by(name)
        if models := catalog.models_by_name.get(name):
            return any(self._allows(model, "", name) for model in models)
        return any(self._allows(m, name, name) for m in catalog.models_by_adapter.get(name, ()))

    def _is_listed(self, name: str) -> bool:
        return name in self._catalog.models_by_name or name in self._catalog.models_by_adapter

    def _select(self, name: str, lora_path: str) -> Selection:
        base, lora = self._split(name)
        if lora and lora_path not in ("", lora):
            raise Unservable("`model` and `lora_path` name different adapters")
        if not (lora or lora_path):
            return self._select_model(base)
        if selection := self._select_adapter(base, lora or lora_path):
            return selection
        # The records of release 0.1.0 list no adapters, and its clients named them by this field.
        if not lora and not self._strict:
            selection = self._select_model(base)
            if self._has_lora_path(selection.model.name):
                return selection._replace(lora=lora_path, is_listed=False)
        raise self._unknown("adapter")

    @property
    def _strict(self) -> bool:
        """A name that we do not know may also be one that a record had no room for."""
        return self._router.settings.strict_model_names or bool(self._catalog.partly_listed)

    def _split(self, name: str) -> tuple[str, str]:
        """The model's name and the adapter's. Either may be empty, and either may hold colons."""
        catalog = self._catalog
        if name in catalog.models_by_adapter and name not in catalog.models_by_name:
            return "", name
        if not name or self._is_model(name):
            return name, ""
        if self._is_adapter(name):
            return "", name
        colon = MAX_NAME_CHARACTERS + 1
        while (colon := name.rfind(":", 0, colon)) >= 0:
            if self._is_model(base := name[:colon].strip()):
                return base, name[colon + 1 :].strip()
        # SGLang takes whatever follows a colon for an adapter. Others have names such as `qwen:7b`.
        base, _, lora = map(str.strip, name.partition(":"))
        if lora and (self._is_adapter(lora) or any(map(self._has_lora_path, catalog.usual_names))):
            return base, lora
        return name, ""

    def _select_model(self, name: str) -> Selection:
        catalog = self._catalog
        if models := catalog.models_by_name.get(name):
            return self._choose(models, name, "")
        has_unnamed = ANY_MODEL in catalog.usual_names
        if catalog.remembers(name):
            stands_in = has_unnamed and catalog.stand_in_for(name) == ANY_MODEL
            return Selection(self._models.named(ANY_MODEL if stands_in else name), name)
        if name and self._strict:
            raise self._unknown("model")
        named = catalog.usual_names.keys() - {ANY_MODEL}
        if len(named) == 1 and (name or not has_unnamed):
            [model] = named
            return Selection(self._models.named(model), catalog.usual_names[model])
        if has_unnamed:
            return Selection(self._models.named(ANY_MODEL))
        raise self._unknown("model")

    def _select_adapter(self, base: str, lora: str) -> Selection | None:
        """None if the cluster has never served it."""
        catalog = self._catalog
        holders = catalog.models_by_adapter.get(lora, [])
        if not self._is_model(base):
            if base and self._strict:
                raise self._unknown("model")
            if holders:
                return self._choose(holders, "", lora)
            former = catalog.former_model_of(lora)
            return None if former is None else Selection(self._model_called(former), "", lora)
        models = catalog.models_by_name.get(base, [])
        if holders := [model for model in models if model in holders]:
            return self._choose(holders, base, lora)
        names = (name for name, its in catalog.models_by_name.items() if {*its} & {*models})
        if not models or any(catalog.remembers(name, lora) for name in names):
            return Selection(self._model_called(base), base, lora)
        return None

    def _choose(self, models: list[str], name: str, lora: str) -> Selection:
        """Models that share a name get its requests in proportion to their ranks that are ready."""
        routers = self._router.models
        models = [model for model in models if self._allows(model, lora, name)] or models
        ranks = [len(routers[model].serving.having(name, lora).first_leg) for model in models]
        model = choices(models, ranks)[0] if any(ranks) else models[0]
        return Selection(self._models.named(model), name, lora)

    def _model_called(self, name: str) -> Model:
        return self._models.named(self._catalog.models_by_name.get(name, [name])[0])

    def _is_model(self, name: str) -> bool:
        return name in self._catalog.models_by_name or self._catalog.remembers(name)

    def _is_adapter(self, name: str) -> bool:
        catalog = self._catalog
        return name in catalog.models_by_adapter or catalog.former_model_of(name) is not None

    def _has_lora_path(self, model: str) -> bool:
        router = self._router.models.get(model)
        return router is not None and any(e.can.lora_path_routes for e in router.serving.engines)

    def _unknown(self, what: str) -> Refusal:
        if not self._catalog.usual_names:
            return NotReady("no worker has joined")
        return UnknownModel(list(filter(self._may_use, self.names)), what)
