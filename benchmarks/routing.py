"""Time routes and matrices on Porto through the Python API, against Valhalla and OSRM."""

import os
from statistics import fmean, median

import numpy as np
from common import measure_repeats, measure_seconds, read_peak_mb
from paths import PORTO_MAP
from porto_trips import read_cases_with_routes, read_training_fixes
from processes import run_peer
from result_tables import Row

import routecast
from irl_core.utils.arrays import Floats

PAIR_COUNT = 500
BATCH_SIZE = 10_000
MATRIX_SIZE = 100
REPEAT_COUNT = 3


def read_batch_pairs() -> Floats:
    """Return `BATCH_SIZE` distinct pairs of lon, lat points from Porto's trips, test trips last."""
    fixes, offsets = read_training_fixes()
    end_indices = np.column_stack([offsets[:-1], offsets[1:] - 1])
    training_pairs = np.stack([fixes.lon[end_indices], fixes.lat[end_indices]], axis=2)
    test_pairs = [[case["gps"][0], case["gps"][-1]] for case in read_cases_with_routes()]
    return np.concatenate([training_pairs, test_pairs])[-BATCH_SIZE:]


def time_single_routes(model: routecast.Model, pairs: Floats) -> list[float]:
    """Return the median seconds of `Model.routes` over lat, lon `pairs`, for each repeat."""
    waypoints = pairs.tolist()
    return [
        median(measure_seconds(model.routes, *pair) for pair in waypoints)
        for _ in range(REPEAT_COUNT)
    ]


def time_batch_on_one_core(model: routecast.Model, pairs: Floats) -> list[float]:
    """Return the seconds of `Model.route_pairs` on lat, lon `pairs`, for each repeat."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        model.route_pairs(pairs[:100, 0], pairs[:100, 1])  # warm-up
        return measure_repeats(REPEAT_COUNT, model.route_pairs, pairs[:, 0], pairs[:, 1])
    finally:
        os.sched_setaffinity(0, cores)


def measure_routing(store_location: str, peer_python: str) -> list[Row]:
    """Measure single routes, a batch of routes and a matrix between the ends of Porto's trips."""
    model = routecast.load(store_location)
    batch_pairs = read_batch_pairs()
    pairs = batch_pairs[-PAIR_COUNT:]
    matrix_ends = pairs[:MATRIX_SIZE].swapaxes(0, 1)  # the origins, and the destinations

    route_medians = time_single_routes(model, pairs[..., ::-1])
    model.matrix(*matrix_ends[..., ::-1])  # warm-up
    matrix_seconds = measure_repeats(REPEAT_COUNT, model.matrix, *matrix_ends[..., ::-1])
    peak_mb = read_peak_mb()
    batch_seconds = time_batch_on_one_core(model, batch_pairs[..., ::-1])
    batch_peak_mb = read_peak_mb()

    job = {"map": str(PORTO_MAP), "costing": "taxi", "pairs": pairs.tolist(), "thread_count": 2}
    valhalla = run_peer(peer_python, "valhalla", job | {"matrix": matrix_ends.tolist()})
    osrm = run_peer(peer_python, "osrm", job | {"batch_pairs": batch_pairs.tolist()})
    matrix_row = Row(
        task=f"Matrix, {MATRIX_SIZE} by {MATRIX_SIZE}",
        baseline="Valhalla",
        seconds=matrix_seconds,
        baseline_seconds=valhalla["matrix_seconds"],
        peak_mb=peak_mb,
        baseline_peak_mb=valhalla["peak_mb"],
    )
    rows = [matrix_row]
    task = "`Model.routes`: one route with its probability, median"
    for name, result in {"Valhalla": valhalla, "OSRM": osrm}.items():
        peer_median = median(result["route_seconds"])
        rows.append(Row(task, name, route_medians, peer_median, peak_mb, result["peak_mb"]))
    batch_row = Row(
        task=f"`Model.route_pairs`: {len(batch_pairs):,} routes, one core",
        baseline="OSRM, one call for each",
        seconds=batch_seconds,
        baseline_seconds=fmean(osrm["batch_route_seconds"]) * len(batch_pairs),
        peak_mb=batch_peak_mb,
        baseline_peak_mb=osrm["peak_mb"],
    )
    return [*rows, batch_row]
