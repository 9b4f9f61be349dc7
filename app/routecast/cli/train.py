"""The `train` command."""

from typing import Annotated, Any

from typer import Option, Typer

import routecast
from irl_core.methods.registry import METHODS
from irl_core.utils.memory import configure_allocator
from routecast.cli.model_summary import format_model_record
from routecast.cli.options import Features, Json, Map, Scheduler, Seed, StoreLocation
from routecast.cli.printing import print_result
from routecast.cli.progress import open_progress_bars
from routecast.cli.read_options import add_read_options

app = Typer()

_FORCE_HELP = "Take withdrawn trips back, and publish even on under half of the live model's trips."


@app.command()
@add_read_options
def train(
    map_source: Map,
    store: StoreLocation,
    reading: dict[str, Any],
    method: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(METHODS)}.")] = "maxent",
    features: Features = None,
    driver_history: Annotated[
        bool, Option("--driver-history", help="Also learn where each driver tends to go.")
    ] = False,
    seed: Seed = 0,
    keep: Annotated[int | None, Option(min=1, help="Delete all versions but this many.")] = None,
    force: Annotated[bool, Option("--force", help=_FORCE_HELP)] = False,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Add trips to a store, and publish a model of all its trips, with a report.

    Example: routecast train --map porto.osm.pbf --trips 'exports/*.csv' --store models
    """
    configure_allocator()
    with open_progress_bars() as show_progress:
        model = routecast.train(
            map_source,
            store=store,
            method=method,
            features=features or (),
            driver_history=driver_history,
            seed=seed,
            keep=keep,
            force=force,
            scheduler=scheduler,
            progress=show_progress,
            **reading,
        )
    record = model.store.describe(model.version)
    trained_count = record["data"]["trips"]["used"]
    # Unlike the stored record, this summary has examples of what was dropped.
    record["data"] |= model.summary["data"]
    lines = list(format_model_record(record))
    if trained_count != record["data"]["trips"]["used"]:
        lines.append(f"Merged with the store's history, {trained_count:,} trips were trained on.")
    record["data"]["trips"]["used"] = trained_count
    record["report"] = f"{model.store.name.rstrip('/')}/{model.version}.html"
    lines += [f"Published model {model.version}.", f"Its report is {record['report']}"]
    print_result(record, lines, as_json=as_json)
