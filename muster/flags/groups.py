"""Long help in groups of flags, with those that most people need first."""

from collections.abc import Mapping
from typing import Any

import click

MAIN = "Main options"
REST = "Other options"  # Whatever no group names, so that a new flag is never hidden.

ETCD_ACCESS = {
    "A protected etcd": "--etcd-ca-cert --etcd-cert --etcd-key --etcd-user --etcd-password"
}
LOGS = {"Logs": "--log-level --log-format"}


class GroupedCommand(click.Command):
    """Groups are only for reading. They are apart from the decorators, which follow settings."""

    def __init__(self, *args: Any, groups: Mapping[str, str], **kwargs: Any) -> None:
        """`groups` has the flags under each title, in order and apart by spaces."""
        super().__init__(*args, **kwargs)
        self.groups = groups

    def grouped_options(self, ctx: click.Context) -> dict[str, list[click.Option]]:
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        by_name = {name: option for option in options for name in option.opts}
        grouped = {
            title: [by_name[name] for name in names.split()] for title, names in self.groups.items()
        }
        named = {option for group in grouped.values() for option in group}
        return grouped | {REST: [option for option in options if option not in named]}

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, options in self.grouped_options(ctx).items():
            if rows := [row for option in options if (row := option.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(rows)
