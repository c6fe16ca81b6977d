"""The `muster` command."""

from importlib import import_module

import click

COMMANDS = (
    *("up", "proxy", "agent", "monitor", "status", "doctor", "plan"),
    *("apply", "policy", "keys"),
    *("autoscale", "drain", "undrain", "forget", "store", "devengine"),
)


class _LazyGroup(click.Group):
    """Imports only the subcommand that runs, so that an agent never loads NumPy."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"muster.commands.{cmd_name}").command
        return command


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="muster")
def main() -> None:
    """A control plane for LLM clusters that run prefill and decode on separate workers."""
