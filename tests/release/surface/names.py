"""Describes importable names. A script: JSON names on stdin, their descriptions on stdout.

A class is described with its public members. A name that cannot be found is left out.
"""

import enum
import inspect
import json
import pkgutil
import sys

PROTOCOLS = {"__aenter__", "__aexit__", "__enter__", "__exit__", "__call__", "__iter__", "__len__"}


class _Default:
    def __repr__(self):
        return "..."


def describe(name: str) -> dict[str, str]:
    try:
        thing = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return {}
    if not inspect.isclass(thing):
        return {name: _signature(thing) if inspect.isfunction(thing) else "value"}
    members = {f"{name}.{member}": _member(thing, member) for member in _public_members(thing)}
    return {name: "(value)" if issubclass(thing, enum.Enum) else _signature(thing)} | members


def _public_members(cls: type) -> set[str]:
    """Its fields and methods, less what it inherits from the standard library or from msgspec."""
    foreign = {*sys.stdlib_module_names, "msgspec"}
    ours = [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in foreign]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return {name for name in names if not name.startswith("_") or name in PROTOCOLS}


def _member(cls: type, name: str) -> str:
    declared = inspect.getattr_static(cls, name, None)
    if isinstance(declared, classmethod | staticmethod):
        return _signature(getattr(cls, name))
    if inspect.isfunction(declared):
        return _signature(declared.__get__(object()))  # Bound, so without `self`.
    return "value"


def _signature(function) -> str:
    """Such as `async (url, *, secret=...)`: no types, and no values of defaults."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Built in: an exception's constructor, or a clock.
        return "(*args)" if inspect.isclass(function) else "()"
    bare = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else _Default()
        )
        for each in parameters
        if each.default is each.empty or not each.name.startswith("_")
    ]
    return "async " * inspect.iscoroutinefunction(function) + str(inspect.Signature(bare))


if __name__ == "__main__":
    # `module:Class.member` is described with `module:Class`.
    wanted = (name.partition(":") for name in json.load(sys.stdin))
    names = {f"{module}:{path.partition('.')[0]}" for module, _, path in wanted}
    json.dump({k: v for name in sorted(names) for k, v in describe(name).items()}, sys.stdout)
