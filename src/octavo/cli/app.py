"""The commands, and what a user sees when one fails."""

import sys

import typer

from octavo.cli.bench import bench
from octavo.cli.chat import chat
from octavo.cli.generate import generate
from octavo.cli.info import info
from octavo.cli.terminal import printable
from octavo.errors import OctavoError

app = typer.Typer(
    help="LLM inference kernels for CPUs.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
for command in generate, chat, bench, info:
    app.command()(command)


def main() -> None:
    if sys.stdout is None:
        sys.exit("octavo: standard output is closed, so the result would be lost")
    try:
        app(prog_name="octavo")
    except (OctavoError, ValueError, OSError, MemoryError) as error:
        sys.exit(f"octavo: {printable(str(error) or type(error).__name__)}")
