"""The `export` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option, Typer

import routecast
from irl_core.errors import InputError
from routecast.cli.options import (
    TABLE_SUFFIXES,
    Json,
    StoreLocation,
    check_output,
    parse_named_values,
)
from routecast.cli.printing import print_result

app = Typer()


@app.command()
def export(
    store: StoreLocation,
    output: Annotated[
        Path,
        Option("--output", "-o", metavar="PATH", help="The file, or for OSRM the directory."),
    ],
    output_format: Annotated[
        Literal["table", "osrm"],
        Option("--format", help="A row for each segment, or OSRM's speed and turn penalty files."),
    ] = "table",
    departure: Annotated[
        str | None,
        Option(metavar="TIME", help="For OSRM, such as 2024-01-31T08:00. By default, any time."),
    ] = None,
    context: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="For OSRM, such as weather=rain.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write each segment's learned cost and time. To .gpkg, .parquet, .geojson, .csv, or for OSRM.

    Example: routecast export --store models -o costs.gpkg
    """
    if output_format == "osrm":
        values = parse_named_values("--context", "NAME=VALUE, such as weather=rain", context)
        summary = routecast.export_osrm(store, output, departure=departure, context=values)
        lines = [
            f"The model does not use the context key {key}"
            for key in summary.get("ignored_context", ())
        ]
        lines.append(f"Wrote {summary['segment_speed_file']} ({summary['segment_speeds']:,} rows)")
        lines.append(f"Wrote {summary['turn_penalty_file']} ({summary['turn_penalties']:,} rows)")
        print_result(summary, lines, as_json=as_json)
        return
    if departure is not None or context:
        raise InputError("--departure and --context need --format osrm")
    check_output(output, [], *TABLE_SUFFIXES)
    routecast.load(store).costs().save(output)
    print_result({"output": str(output)}, [f"Wrote {output}"], as_json=as_json)
