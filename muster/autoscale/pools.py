"""Pools, and the bounds that the operator gives them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from msgspec.structs import replace

from controlplane.workers import ANY_ROLE, Role, Worker

DEFAULT_MIN = 1
DEFAULT_MAX = 8  # Workers cost money, so more than one host's GPUs has to be asked for.
ROLES = (*map(str, Role), ANY_ROLE)


class Pool(NamedTuple):
    """The workers of one model and role. In a flag, an empty part stands for all."""

    model: str
    role: str  # As `Worker.role_name` gives it.

    def has(self, worker: Worker) -> bool:
        return worker.role_name == self.role and worker.model in ("", self.model)

    def with_one_name(self, workers: Collection[Worker]) -> list[Worker]:
        """The workers, with the pool's name for its model on those that call it something else.

        As for the proxies, two serve one model if either lists the other's first name.
        """
        ours = (worker for worker in workers if worker.model and worker.serves(self.model))
        names = {name for worker in ours for name in (worker.model, *worker.aliases)}
        return [replace(w, model=self.model) if w.model in names else w for w in workers]

    def __str__(self) -> str:
        return f"{self.model}:{self.role}"


class Bounds(NamedTuple):
    least: int
    most: int


def parse_role(name: str) -> str:
    if name.strip().lower() == ANY_ROLE:
        return ANY_ROLE
    try:
        return Role.parse(name).value
    except ValueError:
        known = "context (prefill), generation (decode), aggregated or any"
        raise ValueError(f"{name!r} is not {known}") from None


def parse_bound(text: str) -> tuple[Pool, int]:
    """Reads N, ROLE=N, MODEL:ROLE=N or MODEL:*=N. A model's name may hold `:` and `=` itself."""
    selector, equals, number = text.rpartition("=")
    if not number.strip().isdecimal():
        raise ValueError(f"{text!r} is not N, ROLE=N, MODEL:ROLE=N or MODEL:*=N")
    model, _, role = selector.rpartition(":")
    return Pool(model, parse_role(role) if equals and role != "*" else ""), int(number)


@dataclass(frozen=True)
class Scope:
    """Which pools an autoscaler looks after, and how large each may be."""

    models: tuple[str, ...] = ()  # If empty, the cluster's only model.
    roles: tuple[str, ...] = ()  # If empty, those that a model has, and those that a bound names.
    least: Mapping[Pool, int] = field(default_factory=dict)
    most: Mapping[Pool, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if 0 in self.most.values():
            raise ValueError("--max must be at least 1, since a role's last worker is kept")
        for model, role in (*self.least, *self.most):
            if model and model not in self.models:
                raise ValueError(f"a bound names the model {model!r}, but no --model does")
            if role and self.roles and role not in self.roles:
                raise ValueError(f"a bound names the role {role}, but no --role does")
        for model, role in product(self.models or [""], self.roles or ROLES):
            least, most = self.bounds(Pool(model, role))
            if least > most:
                raise ValueError(f"--min is {least} for {role} workers, above --max of {most}")

    def bounds(self, pool: Pool) -> Bounds:
        """The narrowest selector counts, and a role's is narrower than a model's."""
        selectors = (pool, Pool("", pool.role), Pool(pool.model, ""), Pool("", ""))
        return Bounds(
            next((self.least[each] for each in selectors if each in self.least), DEFAULT_MIN),
            next((self.most[each] for each in selectors if each in self.most), DEFAULT_MAX),
        )

    def pools(self, model: str, existing: Iterable[Pool]) -> set[Pool]:
        named = (pool.role for pool in self.least if pool.role and pool.model in ("", model))
        found = (pool.role for pool in existing if pool.model in ("", model))
        return {Pool(model, role) for role in self.roles or (*named, *found)}
