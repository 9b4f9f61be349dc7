"""Route match and duration error of a real OSRM, with and without routecast's exported files.

    python benchmarks/osrm_export.py STORE MAP [--cases FILE] [--weights 0.5 1 2]

STORE holds a model trained on MAP. With `--cases`, the trips are test cases, scored by the scorer
beside the data. Otherwise they are the latest of the store's training trips, which is where
constants are chosen. OSRM comes from osrm-bindings, with its car profile and MLD.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np
import osrm
from paths import SCORER_SCRIPT

from irl_core.metrics.routes import is_point_to_point
from irl_core.network.geometry import build_route_line
from irl_core.trips.context import TripContext
from routecast.api.functions import load
from routecast.export.osrm import build_osrm_tables, write_osrm_tables
from routecast.storage.model_store import Store
from routecast.storage.trip_store import TripStore

sys.path.append(str(SCORER_SCRIPT.parent))
scorer = import_module("score")

TRAINING_CASE_COUNT = 1000
BEARING_RANGE_DEGREES = 45


def run_osrm_tool(*arguments):
    command = [sys.executable, "-m", "osrm", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)


def prepare_dataset(map_path, directory):
    """Extract and partition the map into `directory`, unless an earlier run has."""
    if (directory / "map.osrm.partition").exists():
        return
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(map_path, directory / "map.osm.pbf")
    profile_path = next(Path(osrm.__path__[0]).rglob("car.lua"))
    run_osrm_tool("extract", "-p", profile_path, directory / "map.osm.pbf")
    run_osrm_tool("partition", directory / "map.osrm")


def build_training_cases(store, model):
    """Return the latest point-to-point training trips, in the form of the scorer's cases."""
    network = model.network
    trips = TripStore(store).load_training_trips(model.sources)
    trips = trips.filter(is_point_to_point(network, trips))
    trips = trips.take(np.argsort(trips.departure)[-TRAINING_CASE_COUNT:])
    cases = []
    for index, departure in enumerate(trips.departure.tolist()):
        segments = trips.routes.get_segments(index)
        first_length_m, last_length_m = network.segments.length[segments[[0, -1]]]
        line = build_route_line(network, segments, first_length_m / 2, last_length_m / 2).tolist()
        times = [departure, departure + float(trips.duration[index])]
        cases.append({"gps": line, "route": line, "times": times})
    return cases


def query_osrm(engine, body):
    """Return OSRM's route for a /v1/routes body, with the fields that the scorer reads."""
    waypoints = body["origin"], body["destination"]
    parameters = osrm.RouteParameters(
        coordinates=[(point["lon"], point["lat"]) for point in waypoints],
        bearings=[(point["heading"], BEARING_RANGE_DEGREES) for point in waypoints],
        overview="full",
        geometries="geojson",
    )
    try:
        route = engine.Route(parameters)["routes"][0]
    except RuntimeError:
        return None
    coordinates = [list(point) for point in route["geometry"]["coordinates"]]
    duration_s = route["duration"]
    return {
        "routes": [
            {
                "geometry": {"coordinates": coordinates},
                "duration_s": duration_s,
                "duration_interval_s": [duration_s, duration_s],
            }
        ]
    }


def print_scores(name, query, cases):
    """Score `query`, which takes a /v1/routes body. It is called once for each case."""
    responses = {}

    def post(_path, body):
        key = repr(body)
        if key not in responses:
            responses[key] = query(body)
        return responses[key]

    routes = scorer.score_routes(post, cases)
    error_s = scorer.score_durations(post, cases)["error_s"]
    print(f"| {name} | {routes['match']} | {error_s} s | {routes['failed']} |", flush=True)


def score_osrm(name, dataset_directory, tables, cases):
    """Customise a copy of the dataset, since OSRM writes the updates into its files."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(shutil.copytree(dataset_directory, Path(temporary_directory, "osrm")))
        flags = []
        if tables is not None:
            speed_path, penalty_path = write_osrm_tables(tables, directory)
            flags = ["--segment-speed-file", speed_path, "--turn-penalty-file", penalty_path]
        run_osrm_tool("customize", directory / "map.osrm", *flags)
        engine = osrm.OSRM(
            storage_config=str(directory / "map.osrm"), algorithm="MLD", use_shared_memory=False
        )
        print_scores(name, lambda body: query_osrm(engine, body), cases)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store")
    parser.add_argument("map", type=Path)
    parser.add_argument("--cases", help="test-cases.jsonl.gz; by default, training trips")
    parser.add_argument("--weights", type=float, nargs="+", default=[1.0], help="per second")
    parser.add_argument("--dataset", type=Path, help="a directory that keeps the extracted map")
    parser.add_argument("--no-baselines", action="store_true")
    arguments = parser.parse_args()

    store = Store.at(arguments.store)
    _, model = store.load_live()
    if arguments.cases:
        cases = [case for case in scorer.read_cases(arguments.cases) if case["route"]]
    else:
        cases = build_training_cases(store, model)

    print("| Router | Route match | Duration error | Failed |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        dataset_directory = arguments.dataset or Path(temporary_directory)
        prepare_dataset(arguments.map, dataset_directory)
        if not arguments.no_baselines:
            api_model = load(store)
            print_scores("routecast", lambda body: api_model.routes(**body), cases)
            score_osrm("OSRM", dataset_directory, None, cases)
        for weight_per_second in arguments.weights:
            tables = build_osrm_tables(model, TripContext(), weight_per_second)
            name = f"OSRM with the all-day export, weight {weight_per_second:g} per second"
            score_osrm(name, dataset_directory, tables, cases)


if __name__ == "__main__":
    main()
