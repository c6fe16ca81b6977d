"""Which names the workers serve, which of those are one model, and which were served before.

A worker gives its model a first name, and perhaps aliases. Two workers serve one model if either
lists the other's first name. They then share a queue and a tokenizer, and may be paired. An alias
alone does not make two models one, since an operator may give the same alias to an old model and to
its successor. So an alias, like an adapter, can belong to several models.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import islice

from controlplane.registry.view import ServedName, Update, names_of
from controlplane.workers import Worker

ANY_MODEL = ""  # A worker whose record names no model serves every one.
MAX_REMEMBERED = 16_384  # Four times what the store keeps, which is all that a new replica learns.

Listing = tuple[str, tuple[str, ...], tuple[str, ...]]  # A record's model, aliases and adapters.


class Catalog:
    def __init__(self) -> None:
        self.models_by_name: dict[str, list[str]] = {}
        self.models_by_adapter: dict[str, list[str]] = {}
        self.usual_names: dict[str, str] = {}  # For each model, the name that most workers list.
        self.partly_listed: set[str] = set()  # The ids of workers with more names than they list.
        self._model_of: dict[str, str] = {}  # By a record's first name.
        self._workers: dict[str, Worker] = {}
        self._listings: Counter[Listing] = Counter()
        self._remembered: dict[ServedName, None] = {}  # The oldest first.
        self._former_models: dict[str, str] = {}  # By each adapter that is remembered.

    def apply(self, update: Update) -> bool:
        """Returns whether some first name now belongs to another model than before."""
        # The store may be full, or slow to tell, so what workers listed before is remembered too.
        before, remembered = set(self._listings), list(update.remembered)
        for worker_id in (*update.departures, *(worker.id for worker in update.workers)):
            if old := self._workers.pop(worker_id, None):
                self._listings[_listing(old)] -= 1
                self.partly_listed.discard(worker_id)
                remembered += names_of(old)
        for worker in update.workers:
            self._workers[worker.id] = worker
            self._listings[_listing(worker)] += 1
            if worker.omitted_names:
                self.partly_listed.add(worker.id)
        if remembered or update.forgotten:
            self._remember(remembered, update.forgotten)
        self._listings = +self._listings
        return self._listings.keys() != before and self._rebuild()

    def model_of(self, worker: Worker) -> str:
        return self._model_of[worker.model]

    def remembers(self, model: str, adapter: str = "") -> bool:
        return ServedName(model, adapter) in self._remembered

    def former_model_of(self, adapter: str) -> str | None:
        return self._former_models.get(adapter)

    def stand_in_for(self, model: str) -> str | None:
        """The model to serve a name that is no model's own, if any may.

        Workers that name no model may be serving anything. So they stand in for a model that is
        away only if the cluster has known no other.
        """
        if model in self.models_by_name:
            return self.models_by_name[model][0]
        if not self.remembers(model):
            return ANY_MODEL
        others = (name for name in self._remembered if not name.adapter and name.model != model)
        return None if self.models_by_name or any(others) else ANY_MODEL

    def _remember(self, names: Iterable[ServedName], forgotten: Iterable[ServedName]) -> None:
        self._remembered.update(dict.fromkeys(names))
        for name in forgotten:
            self._remembered.pop(name, None)
        if (excess := len(self._remembered) - MAX_REMEMBERED) > 0:
            adapters_first = sorted(self._remembered, key=lambda name: not name.adapter)
            for name in islice(adapters_first, excess):
                del self._remembered[name]
        self._former_models = {lora: model for model, lora in self._remembered if lora}

    def _rebuild(self) -> bool:
        before, self._model_of = self._model_of, {}
        listed: dict[str, Counter[str]] = defaultdict(Counter)  # By first name.
        for (first, aliases, _), workers in self._listings.items():
            listed[first].update(dict.fromkeys((first, *aliases) if first else (), workers))
        self.usual_names, by_name, in_use = {}, defaultdict(list), set(before.values())
        for firsts in _groups(listed):
            names = sum((listed[first] for first in firsts), Counter[str]())
            # A model keeps its name while workers come and go, and with it its queue.
            kept = sorted(in_use & names.keys(), key=lambda name: (name not in firsts, name))
            model = kept[0] if kept else firsts[0]
            in_use.discard(model)
            self._model_of |= dict.fromkeys(firsts, model)
            self.usual_names[model] = max([model, *names], key=names.__getitem__)
            for name in names:
                by_name[name].append(model)
        by_adapter = defaultdict(set)
        for first, _, adapters in self._listings:
            for adapter in adapters:
                by_adapter[adapter].add(self._model_of[first])
        self.models_by_name = dict(by_name)
        self.models_by_adapter = {name: sorted(models) for name, models in by_adapter.items()}
        return any(before.get(first, model) != model for first, model in self._model_of.items())


def _listing(worker: Worker) -> Listing:
    return worker.model, worker.aliases, worker.adapters


def _groups(listed: dict[str, Counter[str]]) -> list[list[str]]:
    """The first names of each model, in order."""
    group_of = {first: {first} for first in listed}
    for first, names in listed.items():
        for other in (names.keys() & listed.keys()) - {ANY_MODEL}:
            merged = group_of[first] | group_of[other]
            group_of |= dict.fromkeys(merged, merged)
    return sorted(sorted(group) for first, group in group_of.items() if first == min(group))
