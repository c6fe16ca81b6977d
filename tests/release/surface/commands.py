"""Surveys the command line. A script: JSON candidates on stdin, the entries found on stdout.

Command lines are only parsed, so nothing starts.
"""

import contextlib
import copy
import json
import shlex
import sys
import tempfile
from pathlib import Path

import click
import yaml

from muster.cli import main

# The least that each kind of file must say. A key is tried by adding it to one of these.
FILES = {
    "-c": {"context_servers": {"urls": ["a:1"]}, "generation_servers": {"urls": ["b:1"]}},
    "-c with disagg_cluster": {"disagg_cluster": {"cluster_uri": "etcd://a:1"}},
    "-m": {"server_type": "etcd"},
}


def survey(candidates: dict) -> dict[str, list[str]]:
    context = click.Context(main)
    commands = {name: main.get_command(context, name) for name in main.list_commands(context)}
    proxy = commands["proxy"]
    flags = {
        f"{name} {entry}"
        for name, command in ({"muster": main} | commands).items()
        for parameter in command.get_params(click.Context(command, **main.context_settings))
        for entry in _uses(parameter)
    }
    variables = {
        f"{name} {variable} for {spelling}"
        for name, command in commands.items()
        for parameter in command.params
        for variable in _variables(parameter)
        for spelling in parameter.opts
    }
    found = {
        "flags": flags,
        "flag variables": variables,
        "other routers' flags": {e for e in candidates["other routers' flags"] if _alike(proxy, e)},
        "config keys": {entry for entry in candidates["config keys"] if _is_read(proxy, entry)},
    }
    return {kind: sorted(entries) for kind, entries in found.items()}


def _uses(parameter: click.Parameter):
    """Each way to give it."""
    if isinstance(parameter, click.Argument):
        yield "ARGUMENT..." if parameter.nargs == -1 else "ARGUMENT"
        return
    for spelling in (*parameter.opts, *parameter.secondary_opts):
        use = spelling if parameter.is_flag else f"{spelling} VALUE"
        yield use
        if parameter.multiple:
            yield f"{use} (repeated)"
    if isinstance(parameter.type, click.Choice):
        spelling = next(name for name in parameter.opts if name.startswith("--"))
        choices = (getattr(choice, "value", choice) for choice in parameter.type.choices)
        yield from (f"{spelling}={choice}" for choice in choices)


def _variables(parameter: click.Parameter) -> list[str]:
    return [parameter.envvar] if isinstance(parameter.envvar, str) else list(parameter.envvar or ())


def _alike(proxy: click.Command, entry: str) -> bool:
    """Whether both command lines of `THEIRS means OURS` parse, to the same settings.

    `THEIRS is accepted` is a flag that changes nothing.
    """
    theirs, _, ours = entry.removesuffix(" is accepted").partition(" means ")
    Path("FILE").touch()
    try:
        one, other = (_parse(proxy, shlex.split(line)) for line in (theirs, ours))
        plain = _parse(proxy, [])
    except click.ClickException:
        return False
    return one == other and (one != plain if ours else True)


def _is_read(proxy: click.Command, entry: str) -> bool:
    """A key that is read refuses a list of lists by name. Any other key is ignored."""
    kind, _, key = entry.partition(": ")
    *sections, name = key.split(".")
    section = content = copy.deepcopy(FILES[kind])
    for each in sections:
        section = section.setdefault(each, {})
    section[name] = [["wrong"]]
    Path("file.yaml").write_text(yaml.safe_dump(content))
    try:
        _parse(proxy, [kind.split()[0], "file.yaml"])
    except click.ClickException as error:
        return f" {key}: " in error.format_message()
    return False


def _parse(command: click.Command, words: list[str]) -> dict:
    return command.make_context(command.name, words).params


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        json.dump(survey(json.load(sys.stdin)), sys.stdout)
