"""python -m benchmarks.costmodel {vllm,mocker}"""

import click

from benchmarks.costmodel import comparison
from tests.harness.process import clean_up_on_sigterm
from tests.real import engines


@click.group()
def main():
    clean_up_on_sigterm()


@main.command()
def vllm():
    """Against real vLLM on one CPU core."""
    if not engines.BIN.exists():
        raise click.ClickException("vLLM is not installed: run scripts/get-vllm")
    for line in comparison.against_vllm():
        click.echo(line)


@main.command()
def mocker():
    """Against Dynamo's simulator, in a network namespace. It needs Linux."""
    for line in comparison.against_mocker():
        click.echo(line)


if __name__ == "__main__":
    main()
