"""The `routecast` command. Commands import what they need when they run, so `--help` is quick."""

import sys

from irl_core.errors import RoutecastError
from routecast.cli.advice import convert_keywords_to_flags
from routecast.cli.commands import app
from routecast.cli.interpreter import configure_interpreter
from routecast.storage.temporary import exit_on_sigterm


def main() -> None:
    """Run the command line. A `RoutecastError` becomes a message and the exit status 1."""
    exit_on_sigterm()
    configure_interpreter()
    try:
        app()
    except RoutecastError as error:
        sys.exit(f"routecast: {convert_keywords_to_flags(str(error))}")
