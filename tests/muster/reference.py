"""Writes the generated half of docs/configuration.md from the command line itself: `make docs`."""

from collections import defaultdict
from pathlib import Path

import click

from muster.cli import COMMANDS, main
from muster.config import spellings
from muster.flags.groups import MAIN, GroupedCommand

PAGE = Path(__file__).parents[2] / "docs" / "configuration.md"
MARK = "<!-- `make docs` writes all that follows. -->\n"
COLUMNS = ("Flag", "Default", "Meaning")


def current_page() -> str:
    written = PAGE.read_text().partition(MARK)[0]
    return "\n".join([written + MARK, *_flag_tables(), *_other_spellings()])


def _flag_tables():
    commands = {}
    for name in COMMANDS:
        command = main.get_command(click.Context(main), name)
        parts = getattr(command, "commands", {"": command})
        commands |= {f"{name} {part}".strip(): each for part, each in parts.items()}
    takers = defaultdict(list)
    for name, command in commands.items():
        for option in command.params:
            if isinstance(option, click.Option) and not option.hidden:
                takers[_row(option)].append(name)

    yield "## Flags of several commands\n"
    shared = [(*row, ", ".join(names)) for row, names in takers.items() if len(names) > 1]
    yield _table(("Flag", "Default", "Meaning", "Commands"), shared)
    for name, command in commands.items():
        usage = " ".join(command.collect_usage_pieces(click.Context(command)))
        yield f"## muster {name}\n\n`muster {name} {usage}`: {command.get_short_help_str(200)}\n"
        own = [row for row, names in takers.items() if names == [name]]
        if isinstance(command, GroupedCommand):
            yield from _groups(command, own)
        elif own:
            yield _table(COLUMNS, own)


def _groups(command: GroupedCommand, own):
    """As in `--help`. Beyond the main group, a flag of several commands is only named."""
    context = click.Context(command, help_option_names=[])
    for title, options in command.grouped_options(context).items():
        rows = {option: _row(option) for option in options if not option.hidden}
        shared = [option for option, row in rows.items() if row not in own and title != MAIN]
        if rows:
            yield f"### {title}\n"
        if described := [row for option, row in rows.items() if option not in shared]:
            yield _table(COLUMNS, described)
        if shared:
            names = _quoted(max(option.opts, key=len) for option in shared)
            yield f"See [the flags of several commands](#flags-of-several-commands) for {names}.\n"


def _other_spellings():
    yield "## Other routers' flags\n\n`muster proxy` accepts these too. They have no variables.\n"
    rows = [(f"`{theirs}`", f"`{ours}`") for theirs, ours in spellings.SYNONYMS.items()]
    rows += [(f"`-l {theirs}`", f"`-l {ours}`") for theirs, ours in spellings.LOG_LEVELS.items()]
    rows.append((_quoted(spellings.IMPLIED), "Always on"))
    rows.append((_quoted(spellings.IGNORED), "Ignored, and listed once in the log"))
    yield _table(("Flag", "Read as"), rows)


def _row(option: click.Option) -> tuple[str, str, str]:
    names = _quoted([*option.opts, *option.secondary_opts])
    meaning = option.help or ""
    if option.metavar:
        names += f" `{option.metavar}`"
    elif isinstance(option.type, click.Choice):
        meaning += f" One of {_quoted(option.type.to_info_dict()['choices'])}."
    return names, _default(option), meaning


def _default(option: click.Option) -> str:
    default = option.to_info_dict()["default"]
    if option.required:
        return "required"
    if isinstance(option.show_default, str):
        return option.show_default
    if option.is_flag:
        return "on" if default is True else "off"
    return "" if default in (None, (), "") else f"`{default}`"


def _quoted(words) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _table(head, rows) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "".join(f"| {' | '.join(c.replace('|', '&#124;') for c in line)} |\n" for line in lines)


if __name__ == "__main__":
    PAGE.write_text(current_page())
