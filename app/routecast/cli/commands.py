"""The `routecast` application, and the commands that are thin calls to the Python API."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

import routecast
from routecast.cli import assign, export, inspect, operations, research, serve, train
from routecast.cli.ingest_summary import format_ingest_summary
from routecast.cli.model_summary import format_map_summary
from routecast.cli.options import (
    MAP_HELP,
    TABLE_SUFFIXES,
    Features,
    Json,
    Map,
    Output,
    Port,
    Scheduler,
    Seed,
    StoreLocation,
    check_output,
)
from routecast.cli.printing import print_result
from routecast.cli.progress import open_progress_bars
from routecast.cli.read_options import add_read_options
from routecast.cli.result_tables import format_evaluation

# A crash's local variables could hold GPS traces, so they are never printed.
app = Typer(
    help="Learn how a fleet drives from its GPS traces, and predict routes and destinations.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help appears twice as fast
)


@app.command()
def demo(
    map_source: Annotated[str | None, Option("--map", metavar="MAP", help=MAP_HELP)] = None,
    port: Port = None,
) -> None:
    """Train on simulated trips, then serve. The default map is a made-up town.

    Example: routecast demo --port 8000
    """
    from routecast.cli.demo import run_demo

    run_demo(map_source, port)


@app.command()
def build(
    map_source: Annotated[str, Argument(metavar="MAP", help=MAP_HELP)],
    output: Output,
    features: Features = None,
    as_json: Json = False,
) -> None:
    """Build a map's network once, for --map to open at once.

    Example: routecast build porto.osm.pbf -o porto.network
    """
    check_output(output, [map_source, *(features or ())])
    with open_progress_bars() as on_progress:
        network = routecast.build(map_source, output, features=features or (), progress=on_progress)
    _print_written({"map": network.summary}, format_map_summary(network.summary), output, as_json)


@app.command()
def simulate(
    map_source: Map,
    count: Annotated[int, Option(min=1, max=10_000_000, help="The number of trips.")],
    output: Output,
    seed: Seed = 0,
    noise: Annotated[float, Option(min=0, max=1000, help="The GPS error, in metres.")] = 5.0,
    interval: Annotated[int, Option(min=1, help="Seconds between fixes.")] = 10,
    min_km: Annotated[float, Option(min=0, help="The minimum distance to aim for.")] = 1.0,
    max_km: Annotated[float, Option(min=0, help="The maximum distance to aim for.")] = 6.0,
    as_json: Json = False,
) -> None:
    """Make noisy GPS trips from known costs. Writes one row a fix to .csv or .parquet.

    Example: routecast simulate --map porto.osm.pbf --count 1000 -o trips.csv
    """
    check_output(output, [map_source], ".csv", ".parquet")
    with open_progress_bars() as on_progress:
        trips = routecast.simulate(
            map_source,
            count,
            seed=seed,
            noise=noise,
            interval=interval,
            km=(min_km, max_km),
            progress=on_progress,
        )
        trips.save(output)
    _print_written(trips.summary, [], output, as_json)


@app.command()
@add_read_options
def match(
    map_source: Map,
    output: Output,
    reading: dict[str, Any],
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Match trips to the map. Writes their pieces to .parquet, .geojson or .gpkg.

    Example: routecast match --map porto.osm.pbf --trips trips.csv -o routes.geojson
    """
    check_output(output, [], ".parquet", ".geojson", ".gpkg")
    with open_progress_bars() as on_progress:
        pieces = routecast.match(
            map_source, scheduler=scheduler, lazy=True, progress=on_progress, **reading
        )
        pieces.save(output)
    _print_written(pieces.summary, format_ingest_summary(pieces.summary["data"]), output, as_json)


@app.command()
@add_read_options
def evaluate(
    store: StoreLocation,
    reading: dict[str, Any],
    split: Annotated[
        Literal["random", "time", "driver"] | None,
        Option(help="Learn a model like the live one from some trips, and test it on the rest."),
    ] = None,
    test_share: Annotated[
        float, Option(min=0.01, max=0.99, help="The fraction of trips that a split tests on.")
    ] = 0.2,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Measure accuracy beside the baselines. Trips that the model learned from are left out.

    Example: routecast evaluate --store models --trips last-week.csv
    """
    with open_progress_bars() as on_progress:
        model = routecast.load(store)
        result = model.evaluate(
            split=split, test_share=test_share, seed=seed, progress=on_progress, **reading
        )
    print_result(result, format_evaluation(result), as_json=as_json)


@app.command()
@add_read_options
def predict(
    store: StoreLocation, output: Output, reading: dict[str, Any], as_json: Json = False
) -> None:
    """Give each trip's likelihood, detour score and destination.

    Writes .parquet, .csv, .geojson or .gpkg.

    Example: routecast predict --store models --trips today.csv -o scores.csv
    """
    check_output(output, [], *TABLE_SUFFIXES)
    with open_progress_bars() as on_progress:
        rows = routecast.load(store).predict(lazy=True, progress=on_progress, **reading)
        rows.save(output)
    _print_written(rows.summary, format_ingest_summary(rows.summary["data"]), output, as_json)


def _print_written(
    summary: dict[str, Any], lines: Iterable[str], output: Path, as_json: bool
) -> None:
    """Print the summary of a command that wrote the file `output`."""
    print_result(summary | {"output": str(output)}, [*lines, f"Wrote {output}"], as_json=as_json)


app.add_typer(inspect.app)
app.add_typer(train.app)
app.add_typer(research.app)
app.add_typer(assign.app)
app.add_typer(export.app)
app.add_typer(serve.app)
app.add_typer(operations.app)
