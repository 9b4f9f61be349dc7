"""Time every feature on one map, as a command, in Python and over HTTP, with simulated trips."""

import argparse
import json
import os
import shlex
import tempfile
from collections.abc import Callable
from contextlib import chdir, suppress
from pathlib import Path
from statistics import median

import polars as pl
from common import measure_seconds
from porto_trips import Json
from processes import measure_command
from server_process import start_server

import routecast

REPEAT_COUNT = 9  # each with other trips
MATRIX_SIZE = 100
VEHICLE_COUNT = 100
COMMANDS = (
    "build {map} -o map.npz",
    "simulate --map map.npz --count {trip_count} -o train.csv",
    "simulate --map map.npz --count 500 --seed 1 -o test.csv",
    "inspect train.csv",
    "match --map map.npz --trips train.csv -o matches.parquet",
    "train --map map.npz --trips train.csv --store store",
    "evaluate --store store --trips test.csv",
    "predict --store store --trips test.csv -o predictions.csv",
    "demand --store store --zone-size 3000 -o demand.csv",
    "assign --store store --demand demand.csv -o flows.parquet",
    "export --store store -o costs.parquet",
    "export --store store -o costs.gpkg",
    "export --store store --format osrm -o osrm",
    "estimate --map map.npz --trips test.csv",
)

type Trace = list[Json]
type Query = tuple[str, str, Json]  # a label, the path after /v1/, and the request


def read_traces(path: Path) -> list[Trace]:
    """Return the points of each trip in a file that `simulate` wrote."""
    fixes = pl.read_csv(path, try_parse_dates=True)
    fixes = fixes.with_columns(pl.col("time").dt.epoch("s"))
    trips = fixes.partition_by("trip_id")
    return [trip.select("lat", "lon", "time").to_dicts() for trip in trips]


def build_queries(model: routecast.Model, traces: list[Trace]) -> list[Query]:
    """Return a query for each feature, on the first of `traces` or on all of them."""
    points = traces[0]
    prefix = {"trace": {"points": points[: len(points) // 2 + 1]}}
    origins, midpoints, destinations = (
        [{name: trace[select(trace)][name] for name in ("lat", "lon")} for trace in traces]
        for select in (lambda _: 0, lambda trace: len(trace) // 2, lambda _: -1)
    )
    pair = {"origin": origins[0], "destination": destinations[0]}
    far_pair = pair | {"destination": destinations[1]}  # anywhere on the map
    segments = model.match(points)["pieces"][0]["segments"]
    vehicles = [{"id": i, "points": trace[:5]} for i, trace in enumerate(traces[:VEHICLE_COUNT])]
    matrix = {"origins": origins[:MATRIX_SIZE], "destinations": destinations[:MATRIX_SIZE]}
    return [
        ("", "match", {"trace": {"points": points}}),
        ("", "likelihood", {"trace": {"points": points}}),
        ("in progress", "likelihood", prefix | {"destination": destinations[0]}),
        ("", "routes", pair),
        ("across the map", "routes", far_pair),
        ("k=100, across the map", "routes", far_pair | {"k": 100}),
        ("3 alternatives", "routes", pair | {"k": 3, "max_overlap": 0.7}),
        ("3 alternatives across the map", "routes", far_pair | {"k": 3, "max_overlap": 0.7}),
        ("via", "routes", pair | {"via": midpoints[:1]}),
        ("avoid", "routes", pair | {"avoid": [segments[len(segments) // 2]]}),
        ("n=10", "samples", pair),
        ("n=1,000, across the map", "samples", far_pair | {"n": 1000}),
        ("", "flow", pair),
        ("across the map", "flow", far_pair),
        (f"{MATRIX_SIZE} by {MATRIX_SIZE}", "matrix", matrix),
        ("", "destination", prefix),
        ("100 candidates", "destination", prefix | {"candidates": destinations[:100]}),
        ("region", "destination", prefix | {"region": True}),
        ("flow", "destination", prefix | {"flow": True}),
        (f"{VEHICLE_COUNT} vehicles", "track", {"vehicles": vehicles}),
        ("with a horizon", "track", {"vehicles": vehicles, "horizon_m": 500}),
    ]


def call_model(model: routecast.Model, path: str, request: Json) -> None:
    """Make the Python call that corresponds to an HTTP request."""
    arguments = request | ({"trace": request["trace"]["points"]} if "trace" in request else {})
    with suppress(routecast.RoutecastError):  # such as a pair on two islands
        getattr(model, path)(**arguments)


def time_queries(function: Callable[[str, Json], object], rounds: list[list[Query]]) -> list[float]:
    """Return the median milliseconds of each feature, after a first round that warms up."""
    seconds = [
        [measure_seconds(function, path, request) for _, path, request in queries]
        for queries in rounds
    ]
    return [1000 * median(column[1:]) for column in zip(*seconds, strict=True)]


def report_command(command: str) -> None:
    """Run a `routecast` command, and print its time and its peak memory."""
    start_cpu_s = sum(os.times()[2:4])  # of child processes
    seconds, peak_mb = measure_command(*shlex.split(command))
    cpu_s = sum(os.times()[2:4]) - start_cpu_s
    print(f"{seconds:.1f} s, {cpu_s:.1f} CPU s, {peak_mb:,.0f} MB: {command}", flush=True)


def report_queries() -> None:
    """Print the latency of each query in Python and over HTTP."""
    model = routecast.load("store")
    traces = read_traces(Path("test.csv"))
    rounds = [build_queries(model, traces[2 * index :]) for index in range(REPEAT_COUNT + 1)]
    python_ms = time_queries(lambda path, request: call_model(model, path, request), rounds)
    with start_server("routecast", "serve", "--store", "store") as server:
        http_ms = time_queries(
            lambda path, request: server.send_request(f"/v1/{path}", json.dumps(request).encode()),
            rounds,
        )
    for (label, path, _), *milliseconds in zip(rounds[0], python_ms, http_ms, strict=True):
        print("{:.1f} ms in Python, {:.1f} over HTTP:".format(*milliseconds), path, label)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("map", type=Path)
    parser.add_argument("--trip-count", type=int, default=5000, help="of the training trips")
    parser.add_argument("--directory", type=Path, help="keep the files here, and reuse a store")
    arguments = parser.parse_args()
    map_path = shlex.quote(str(arguments.map.resolve()))
    with tempfile.TemporaryDirectory() as directory, chdir(arguments.directory or directory):
        for template in () if Path("store").exists() else COMMANDS:
            command = template.format(map=map_path, trip_count=arguments.trip_count)
            report_command(command)
        report_queries()


if __name__ == "__main__":
    main()
