"""The `assign` and `demand` commands."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

import routecast
from irl_core.errors import InputError
from irl_core.utils.progress import ProgressEvent
from routecast.cli.ingest_summary import format_ingest_summary
from routecast.cli.options import (
    TABLE_SUFFIXES,
    Json,
    Output,
    StoreLocation,
    check_output,
    parse_named_values,
)
from routecast.cli.printing import print_result
from routecast.cli.progress import open_progress_bars
from routecast.cli.read_options import TRIPS_HELP, add_read_options
from routecast.storage import layout

app = Typer()


@app.command()
def assign(
    store: StoreLocation,
    demand: Annotated[Path, Option(metavar="FILE", help="Origins, destinations and trips.")],
    output: Output,
    scenario: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Closures, speeds, features or new links. May repeat."),
    ] = None,
    select_link: Annotated[
        list[str] | None,
        Option(metavar="ID", help="Trace the trips that use this segment or way. May repeat."),
    ] = None,
    closures: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            envvar="ROUTECAST_CLOSURES",
            help="The closures of the base. By default, the store's closures.csv.",
        ),
    ] = None,
    no_closures: Annotated[
        bool, Option("--no-closures", help="Open all roads in the base.")
    ] = False,
    logsums: Annotated[
        Path | None, Option(metavar="FILE", help="By default, beside the output.")
    ] = None,
    context: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Such as departure=2024-01-31T08:00.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Load an origin–destination table. Gives each segment's flow, and each pair's logsum.

    Example: routecast assign --store models --demand od.csv --scenario bridge.csv -o flows.gpkg
    """
    logsums = logsums or output.with_name(f"{output.stem}-logsums.csv")
    input_paths = [demand, closures, Path(store) / layout.CLOSURES, *(scenario or ())]
    check_output(output, input_paths, *TABLE_SUFFIXES)
    check_output(logsums, [*input_paths, output], ".csv", ".parquet")
    values = parse_named_values("--context", "NAME=VALUE, such as weather=rain", context)
    with open_progress_bars() as on_progress:
        on_progress(ProgressEvent("Assigning trips"))
        model = routecast.load(store)
        if not no_closures:
            _apply_closures(model, closures)
        flows, pairs = model.assign(
            demand, scenario=scenario, select_link=select_link or (), context=values
        )
        flows.save(output)
        pairs.save(logsums)
    document = flows.summary | {"output": str(output), "logsums": str(logsums)}
    lines = [*format_assignment(flows.summary), f"Wrote {logsums}", f"Wrote {output}"]
    print_result(document, lines, as_json=as_json)


@app.command("demand")
@add_read_options
def count_demand(
    store: StoreLocation,
    output: Output,
    reading: dict[str, Any],
    trips: Annotated[
        list[str],
        Option(metavar="PATH", help=f"{TRIPS_HELP} May repeat. By default, the training trips."),
    ] = [],  # noqa: B006
    zones: Annotated[
        Path | None, Option(metavar="FILE", help="A `zone` for each `node`, or polygons.")
    ] = None,
    zone_size: Annotated[
        float | None, Option(metavar="METRES", help="The side of square zones; 1000 by default.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Count trips from zone to zone, under the privacy filter, as a table for `assign`.

    Example: routecast demand --store models --zone-size 500 -o od.csv
    """
    check_output(output, [zones, Path(store) / layout.CLOSURES], ".csv", ".parquet")
    with open_progress_bars() as on_progress:
        table = routecast.load(store).count_demand(
            trips or None, zones=zones, zone_size=zone_size, progress=on_progress, **reading
        )
        table.save(output)
    lines = [*_format_demand(table.summary), f"Wrote {output}"]
    print_result(table.summary | {"output": str(output)}, lines, as_json=as_json)


def _apply_closures(model: routecast.Model, path: Path | None) -> None:
    """Apply the file `path`, or else the store's. As in the service, an empty file has none."""
    if path is None:
        path = model.store.fetch_file(layout.CLOSURES)
        if not path.exists():
            return
    try:
        if not path.is_file() or path.read_bytes().strip():
            model.close(path)
    except (InputError, OSError) as error:
        raise InputError(f"{error}. Correct the closures, or use --no-closures") from error


def format_assignment(summary: dict[str, Any]) -> Iterator[str]:
    """Yield the text for the summary of `Model.assign`."""
    yield from format_ingest_summary(summary["data"])
    if "base_closures" in summary:
        yield "Closures in force: {closed:,} segments closed, {penalised:,} penalised".format_map(
            summary["base_closures"]
        )
    if "scenario" in summary:
        yield from _format_changes(summary["closures"], summary["scenario"])
    totals = summary["assignment"]
    yield (
        f"Assigned {totals['trips']:,.0f} trips: {totals['km']:,.1f} vehicle-km, "
        f"{totals['hours']:,.1f} vehicle-hours"
    )
    if "scenario_km" in totals:
        yield (
            f"In the scenario: {totals['scenario_km']:,.1f} vehicle-km, "
            f"{totals['scenario_hours']:,.1f} vehicle-hours; {totals['cut_off_trips']:,.0f} trips "
            f"are cut off, and {totals['connected_trips']:,.0f} gain a route"
        )
        yield (
            f"Change for the trips with a route in both: {totals['km_change']:+,.1f} vehicle-km, "
            f"{totals['hours_change']:+,.1f} vehicle-hours, logsum {totals['logsum_change']:+,.1f} "
            "nats"
        )
    if "select_link_trips" in totals:
        line = f"Select link: {totals['select_link_trips']:,.1f} trips"
        if "scenario_select_link_trips" in totals:
            line += f", and {totals['scenario_select_link_trips']:,.1f} in the scenario"
        yield line


def _format_changes(closures: dict[str, Any], changes: dict[str, Any]) -> Iterator[str]:
    yield f"Scenario: {closures['closed']:,} segments closed, {closures['penalised']:,} penalised"
    counts = {"segments have a new speed": changes["speeds"]}
    for name, count in changes["features"].items():
        counts[f"values of `{name}` changed"] = count
    counts["rows do not apply at this time"] = changes["inactive_rows"]
    examples = ", ".join(closures["unknown_examples"])
    counts[f"rows name nothing on this map ({examples})"] = closures["unknown"]
    for description, count in counts.items():
        if count:
            yield f"  {count:>9,}  {description}"
    for segment in changes["new_segments"]:
        yield (
            "  New segment {segment}: {length_m:,.0f} m, {speed_kmh:g} km/h, {road_class}, "
            "lanes: {lanes:g}"
        ).format_map(segment)
    for note in changes["notes"]:
        yield f"  Note: {note}"


def _format_demand(summary: dict[str, Any]) -> Iterator[str]:
    if "data" in summary:
        yield from format_ingest_summary(summary["data"])
    counts = summary["demand"]
    yield "Counted {trips:,} trips in {pairs:,} pairs of {zones:,} zones".format_map(counts)
    for key, description in (
        ("intrazonal_trips", "of them stay in one zone, and will not be assigned"),
        ("withheld_trips", "trips withheld by the privacy filter"),
        ("incomplete_trips", "trips left out: the end was not matched"),
        ("outside_trips", "trips left out: an end is in no zone"),
    ):
        if counts[key]:
            yield f"  {counts[key]:>9,}  {description}"
    if counts["privacy_filter"] == "personal":
        yield "Not filtered: with fewer than three contributors, the table shows where they go."
