"""Which model and adapter a client means.

A name is looked up in this order:

1. A name that a worker lists, for its model or for an adapter.
2. A name that the cluster remembers. Its workers are away, so routing will refuse it for now.
3. SGLang's `model:adapter`, with any of the model's names.
4. Any other name goes to the cluster's only model, unless the proxy is strict.

An adapter is never taken for its base model: one that is not known is refused.
"""

from random import choices
from typing import NamedTuple

from controlplane.registry.names import MAX_NAME_CHARACTERS
from proxy.placement.models import Model, ServedModels
from proxy.routing.catalog import ANY_MODEL
from proxy.routing.errors import NotReady, Refusal, UnknownModel, Unservable
from proxy.routing.router import Router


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
        return list(dict.fromkeys([catalog.usual_names[m] for m in models] + aliases + adapters))

    def listing(self) -> list[ListedName]:
        if self._listing is None:
            self._listing = list(filter(None, map(self.describe, self.names)))
        return self._listing

    def describe(self, name: str) -> ListedName | None:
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
        if not lora_path and (usual := self._usual.get(name)):
            return usual
        base, lora = self._split(name or "")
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
        return UnknownModel(self.names, what)
