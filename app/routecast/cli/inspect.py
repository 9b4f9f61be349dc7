"""The `inspect` command."""

from typing import Annotated, Any

from typer import Argument, Typer

from routecast.cli.ingest_summary import format_ingest_summary
from routecast.cli.options import Json
from routecast.cli.printing import print_result
from routecast.cli.read_options import TRIPS_HELP, add_read_options

app = Typer()


@app.command("inspect")
@add_read_options
def inspect_trips(
    trips: Annotated[list[str], Argument(metavar="PATH...", help=TRIPS_HELP)],
    reading: dict[str, Any],
    as_json: Json = False,
) -> None:
    """Show how trip files would be read, without a map or training.

    Example: routecast inspect 'exports/*.csv'
    """
    from routecast.api.inspection import inspect

    summary = inspect(trips, **reading)
    print_result(summary, format_ingest_summary(summary["data"]), as_json=as_json)
