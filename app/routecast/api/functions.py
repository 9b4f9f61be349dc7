"""The functions of the Python API that do not write to a store. See docs/python.md.

A `map` is a file, `place:NAME`, `bbox:…`, a networkx graph or a built `Network`. `trips` are a
path, a glob, a URL or a data frame, or a list of those, and `reading` holds the options for reading
them. `progress` receives a `ProgressEvent` for each step. Bad input raises `RoutecastError`.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Unpack

import polars as pl

from irl_core.cluster import connect_cluster
from irl_core.matching.matcher import Matcher
from irl_core.methods.registry import METHODS, get_method_spec
from irl_core.network.network import Network
from irl_core.network.schema import save_network
from irl_core.trips.context import find_time_zone
from irl_core.utils.progress import ProgressCallback, ProgressEvent, ignore_progress
from routecast.api.model import Model
from routecast.api.results import Table
from routecast.export.tables import build_fix_table, build_piece_table
from routecast.serving.predictor import Predictor
from routecast.storage.model_store import Store
from routecast.workflows.map_source import load_map
from routecast.workflows.trip_source import (
    ReadKeywords,
    build_demonstrations,
    match_trips,
    open_trips,
)

_COMPARISON_SCHEMA = {
    "method": pl.String,
    "match": pl.Float64,
    "match90": pl.Float64,
    "log_probability": pl.Float64,
    "seconds": pl.Float64,
    "error": pl.String,
}


def build(
    map: Any,
    output: str | Path | None = None,
    *,
    features: Sequence[Any] = (),
    progress: ProgressCallback = ignore_progress,
) -> Network:
    """Return the road network of `map`.

    Args:
        output: A file in which to save the network. It can be passed as a `map` later.
        features: Tables of custom features, keyed by segment or way id.
    """
    network = load_map(map, features, progress)
    if output:
        save_network(network, Path(output))
    return network


def simulate(
    map: Any,
    count: int,
    *,
    seed: int = 0,
    noise: float = 5.0,
    interval: float = 10.0,
    km: tuple[float, float] = (1.0, 6.0),
    progress: ProgressCallback = ignore_progress,
) -> Table:
    """Return `count` simulated GPS trips, drawn from known costs, with a row for each fix.

    Args:
        noise: The standard deviation of the GPS error, in metres.
        interval: The seconds between two fixes.
        km: The minimum and maximum distance between a trip's ends to aim for.
    """
    from routecast.workflows.simulate import simulate_trips

    network = build(map, progress=progress)
    progress(ProgressEvent("Simulating trips"))
    distance_range_m = 1000 * km[0], 1000 * max(km)
    trips = simulate_trips(
        network, count, seed, noise=noise, interval=interval, metres=distance_range_m
    ).trips
    summary = {"simulated_trips": count, "fixes": len(trips.fixes.lat)}
    return Table([build_fix_table(trips)], summary.copy)


def match(
    map: Any,
    trips: Any,
    *,
    scheduler: str | None = None,
    lazy: bool = False,
    progress: ProgressCallback = ignore_progress,
    **reading: Unpack[ReadKeywords],
) -> Table:
    """Match `trips` to `map`, and return a row for each connected piece of each trip.

    Args:
        scheduler: The address of a Dask scheduler that distributes the matching.
        lazy: Match batch by batch as the table is saved, in flat memory.
    """
    source, stats = open_trips(trips, reading)

    def iterate_piece_tables() -> Iterator[pl.DataFrame]:
        with connect_cluster(scheduler) as executor:
            network = build(map, progress=progress)
            batches = source.read(network, stats)
            for batch in match_trips(Matcher(network), batches, stats, progress, executor=executor):
                yield build_piece_table(network, batch)

    return Table(iterate_piece_tables(), lambda: {"data": stats.build_summary()}, lazy=lazy)


def load(store: str | Path | Store, version: str | None = None) -> Model:
    """Return a `version` of the model in `store`, by default the live one."""
    store = Store.at(store)
    if version:
        model = store.load(version)
    else:
        version, model = store.load_live()
    return Model(store, Predictor(model, version))


def compare(
    map: Any,
    trips: Any,
    *,
    methods: Sequence[str] = (),
    features: Sequence[Any] = (),
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
    **reading: Unpack[ReadKeywords],
) -> Table:
    """Return a row of scores for each of `methods`, by default for all.

    Each is trained on four fifths of `trips`, and scored on the rest.
    """
    from irl_core.evaluation.comparison import MethodComparison
    from irl_core.training.fitter import Fitter

    for name in methods:
        get_method_spec(name)
    source, stats = open_trips(trips, reading)
    network = build(map, features=features, progress=progress)
    demonstrations = build_demonstrations(network, source.read(network, stats), stats, progress)
    fitter = Fitter.from_network(network, progress)
    comparison = MethodComparison(fitter, demonstrations, find_time_zone(network), seed)
    rows = list(comparison.iterate_rows(methods or list(METHODS)))
    summary = {
        "data": stats.build_summary(),
        "training_trips": comparison.train_set.trip_count,
        "test_trips": comparison.test_set.trip_count,
    }
    return Table([pl.DataFrame(rows, _COMPARISON_SCHEMA)], summary.copy)


def serve(
    store: str | Path | None = None, *, config: str | Path | None = None, **settings: Any
) -> None:
    """Answer queries over HTTP until interrupted. docs/service.md lists the `settings`."""
    from routecast.service import server
    from routecast.settings import Settings

    config_path = Path(config) if config else None
    server.serve(Settings.load(config_path, store=str(store) if store else None, **settings))
