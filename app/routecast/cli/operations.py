"""The commands that maintain a store: its nightly job, its trips and its versions."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import routecast
from irl_core.errors import InputError, NoModelError
from irl_core.utils.memory import configure_allocator
from routecast.cli import store_summaries
from routecast.cli.model_summary import format_model_record
from routecast.cli.options import CONFIG_HELP, Json, Scheduler, StoreLocation
from routecast.cli.printing import print_result
from routecast.cli.progress import open_progress_bars

app = Typer()
models_app = Typer(help="The store's versions.", no_args_is_help=True)
trips_app = Typer(help="The store's trips.", no_args_is_help=True)
app.add_typer(models_app, name="models")
app.add_typer(trips_app, name="trips")


@app.command()
def retrain(
    config: Annotated[Path, Option(metavar="FILE", help=CONFIG_HELP)],
    cron: Annotated[
        str | None, Option(metavar="EXPR", help="Keep running, on this schedule.")
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Publish the candidate even if it fails its tests.")
    ] = False,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Add new trip files to the store, and publish a new model if it passes its tests.

    Exit status: 0 published, 1 failed, 3 rejected, 4 nothing new.

    Example: routecast retrain --config routecast.toml --cron '0 3 * * *'
    """
    from routecast.settings import Settings

    configure_allocator()
    settings = Settings.load(config)
    for name in ("store", "map", "trips"):
        settings.get_required(name)
    if cron is not None:
        from routecast.workflows.retrain.schedule import run_on_schedule

        if force:
            raise InputError("--force applies to one run, so it can't be used with --cron")
        command = [sys.executable, "-m", "routecast", "retrain", "--config", str(config)]
        if as_json:
            command.append("--json")
        if scheduler:
            command += ["--scheduler", scheduler]
        has_model = _has_live_model(settings.get_required("store"))
        run_on_schedule(command, cron, settings.cron_time_zone, run_immediately=not has_model)
        return
    from routecast.workflows.retrain.run import EXIT_STATUS

    with open_progress_bars() as show_progress:
        record = routecast.retrain(config, force=force, scheduler=scheduler, progress=show_progress)
    print_result(record, store_summaries.format_run_record(record), as_json=as_json)
    raise Exit(EXIT_STATUS[record["outcome"]])


@app.command()
def erase(
    store: StoreLocation,
    driver: Annotated[str, Option(metavar="ID", help="As in the trip files.")],
    as_json: Json = False,
) -> None:
    """Delete a driver's trips from the store, retrain, and delete the older versions.

    It fails if the store holds nothing of that driver.

    Example: routecast erase --store models --driver 20000589
    """
    with open_progress_bars() as show_progress:
        summary = routecast.erase(store, driver, progress=show_progress)
    lines = [
        f"Erased {summary['erased_trips']:,} trips. Any that a file brings later will be left out.",
        store_summaries.format_new_version(summary),
    ]
    print_result(summary, lines, as_json=as_json)


@trips_app.command("list")
def list_trips(store: StoreLocation, as_json: Json = False) -> None:
    """Count the stored trips by source file and day.

    Example: routecast trips list --store models
    """
    summary = routecast.list_trips(store)
    print_result(summary, store_summaries.format_trip_counts(summary), as_json=as_json)


@trips_app.command("remove")
def remove_trips(
    store: StoreLocation,
    source: Annotated[
        str | None, Option(metavar="FILE", help="The file, directory or URL that delivered them.")
    ] = None,
    from_day: Annotated[
        str | None, Option("--from", metavar="DAY", help="The first day, such as 2024-03-01.")
    ] = None,
    to_day: Annotated[
        str | None, Option("--to", metavar="DAY", help="The last day, inclusive.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Withdraw the trips that meet all the given options, and retrain without them.

    Example: routecast trips remove --store models --source inbox/test-drive.csv
    """
    with open_progress_bars() as show_progress:
        summary = routecast.remove_trips(
            store, source=source, from_day=from_day, to_day=to_day, progress=show_progress
        )
    lines = [
        f"Removed {summary['removed_trips']:,} trips.",
        store_summaries.format_new_version(summary),
    ]
    print_result(summary, lines, as_json=as_json)


@models_app.command("list")
def list_models(store: StoreLocation, as_json: Json = False) -> None:
    """List each version with its date and scores, and the drift over the nights.

    Example: routecast models list --store models
    """
    from routecast.storage.drift import read_drift_history

    model_store = routecast.Store.at(store)
    model_store.check_exists()
    live_version = None
    with suppress(NoModelError):
        live_version = model_store.get_live_version()
    rows = []
    for version in model_store.versions():
        row: dict[str, Any] = {"version": version, "live": version == live_version}
        try:
            record = model_store.describe(version)
        except InputError as error:
            row["error"] = str(error)
        else:
            row |= {name: record[name] for name in ("created", "method", "checksum", "held_out")}
            row["trips"] = record["data"]["trips"]["used"]
        rows.append(row)
    drift = read_drift_history(model_store)
    lines = [*store_summaries.format_versions(rows), *store_summaries.format_drift(drift)]
    print_result({"versions": rows, "drift": drift}, lines, as_json=as_json)


@models_app.command("show")
def show_model(
    store: StoreLocation,
    version: Annotated[str | None, Argument(help="Such as v3; by default the live one.")] = None,
    as_json: Json = False,
) -> None:
    """Verify a version's checksums, and print its record.

    Example: routecast models show --store models v3
    """
    model_store = routecast.Store.at(store)
    version = version or model_store.get_live_version()
    model_store.load(version)
    record = model_store.describe(version)
    heading = f"Model {version}, made {record['created']}, checksum {record['checksum']}"
    print_result(record, [heading, *format_model_record(record)], as_json=as_json)


@models_app.command("rollback")
def roll_back(
    store: StoreLocation,
    version: Annotated[str | None, Argument(help="By default the one before the live one.")] = None,
    as_json: Json = False,
) -> None:
    """Make another version live. A running service follows within seconds.

    Example: routecast models rollback --store models
    """
    live_version = routecast.Store.at(store).roll_back(version)
    print_result({"live": live_version}, [f"Model {live_version} is live."], as_json=as_json)


def _has_live_model(location: str) -> bool:
    from routecast.storage.layout import LIVE_POINTER

    store = routecast.Store.at(location)
    try:
        return bool(store.read_json(LIVE_POINTER))
    finally:
        store.close()
