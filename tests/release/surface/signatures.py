"""Whether calls that were written for one signature still fit another. `names.py` writes both."""

from inspect import Parameter, Signature, signature

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def breaks(released: str, current: str) -> list[str]:
    """Each way in which a use of `released` would fail on `current`."""
    if _manner(released) != _manner(current):
        return [f"it was {_manner(released)}, and is {_manner(current)}"]
    if released == "value":
        return []
    old, new = _parse(released), _parse(current)
    kept = {each.name: _counterpart(each, old, new) for each in old.parameters.values()}
    problems = [f"`{name}` is gone or has moved" for name, found in kept.items() if found is None]
    given = {
        found.name for name, found in kept.items() if found and _required(old.parameters[name])
    }
    required = (each.name for each in new.parameters.values() if _required(each))
    return problems + [f"`{name}` is now required" for name in required if name not in given]


def _manner(description: str) -> str:
    if description == "value":
        return "a value"
    return "awaited" if description.startswith("async") else "called"


def _parse(description: str) -> Signature:
    return signature(eval(f"lambda {description.removeprefix('async ')[1:-1]}: None"))


def _counterpart(parameter: Parameter, old: Signature, new: Signature) -> Parameter | None:
    """The new parameter that takes what was passed for an old one, by position and by name."""
    current = list(new.parameters.values())
    if parameter.kind in VARIADIC:
        return next((each for each in current if each.kind is parameter.kind), None)
    if parameter.kind in POSITIONAL:
        index = list(old.parameters).index(parameter.name)
        current = [each for each in current[index : index + 1] if each.kind in POSITIONAL]
    if parameter.kind in NAMED:
        current = [each for each in current if each.name == parameter.name and each.kind in NAMED]
    return next(iter(current), None)


def _required(parameter: Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind not in VARIADIC
