import re

import click
import pytest
from click.testing import CliRunner

from muster.cli import COMMANDS, main
from muster.flags.groups import MAIN, REST, GroupedCommand

FEW = 8


def sections(command, *words):
    """The first long name of each flag in the help, by the title that it stands under."""
    shown = CliRunner().invoke(command, [*words, "--help"], catch_exceptions=False).output
    found = re.findall(r"^(\S.*):\n((?:  .*\n)+)", shown, re.MULTILINE)
    return {title: re.findall(r"^  (?:-\w, )?(--[\w-]+)", rows, re.M) for title, rows in found}


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "keys"])
def test_help_shows_every_flag_once(name):
    command = main.get_command(click.Context(main), name)
    options = [each for each in command.params if isinstance(each, click.Option)]
    flags = [next(n for n in o.opts if n.startswith("--")) for o in options if not o.hidden]
    shown = [flag for flags in sections(main, name).values() for flag in flags]
    assert sorted(shown) == sorted([*flags, "--help"])


@pytest.mark.parametrize("name", ["proxy", "agent", "monitor", "devengine"])
def test_a_long_help_begins_with_a_few_flags(name):
    title, flags = next(iter(sections(main, name).items()))
    assert title == MAIN
    assert len(flags) <= FEW


def test_groups_set_the_order_and_hide_no_flag_that_they_forget():
    options = [click.Option([name]) for name in ("--a", "--b", "--new")]
    command = GroupedCommand("try", params=options, groups={MAIN: "--b --a"})
    assert sections(command) == {MAIN: ["--b", "--a"], REST: ["--new", "--help"]}
