"""Replay Porto's training trips as seven nightly runs, with two bad deliveries and a map change."""

import gzip
import json
import shutil
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import osmium
import polars as pl
from common import measure_seconds, time_call
from paths import PORTO_MAP, PORTO_TRAINING_TRIPS
from porto_trips import match_test_trips

import routecast
from irl_core.metrics.routes import score_routes
from irl_core.models.route_choice.mixture import RouteModel, factorise_component
from irl_core.network.features import Costs
from irl_core.simulation import simulate_fleet
from routecast.export.tables import build_fix_table

# The fraction of the trips delivered before each night, and after the last, which adds a tenth.
CUMULATIVE_FRACTIONS = (0.0, 0.2, 0.35, 0.5, 0.65, 0.8, 1 / 1.1, 1.0)
BAD_DELIVERIES_AFTER_NIGHT = 3
MAP_CHANGE_NIGHT = 5
CONFIG = "map = 'map.osm.pbf'\ntrips = 'inbox'\nstore = 'models'\nkeep_versions = 2\n"


def score_live_model(store: routecast.Store) -> dict[str, float]:
    """Return the live model's mean route scores on Porto's test trips."""
    _, model = store.load_live()
    return score_routes(model.route_choice, match_test_trips(model.network)).compute_means()


def write_corrupt_files(trips: pl.DataFrame, directory: Path) -> None:
    """Write a truncated gzip file of `trips`, and a file of random bytes."""
    compressed = gzip.compress(trips.write_csv().encode())
    (directory / "truncated.csv.gz").write_bytes(compressed[:5000])
    (directory / "random.csv").write_bytes(np.random.default_rng(0).bytes(5000))


def write_anomalous_trips(store: routecast.Store, path: Path) -> None:
    """Write simulated trips for which a random 40% of turns are cheap and the rest very costly."""
    _, model = store.load_live()
    network = model.network
    symbolic = model.route_choice.symbolic
    rng = np.random.default_rng(0)
    is_cheap = rng.random(len(network.turn_segment)) < 0.4
    turn_costs = np.where(is_cheap, 1.5, 40.0)
    turn_costs[network.turns.angle == 180] += 100  # U-turns
    component = factorise_component(symbolic, Costs(np.zeros(network.segment_count), turn_costs))
    simulation = simulate_fleet(RouteModel(network, symbolic, (component,)), 200, rng)
    build_fix_table(simulation.trips).write_csv(path)


def write_changed_map(path: Path) -> None:
    """Write Porto's map without one residential street in fifty."""
    with osmium.SimpleWriter(path, overwrite=True) as writer:
        for entity in osmium.FileProcessor(PORTO_MAP):
            is_removed = entity.id % 50 == 0 and entity.tags.get("highway") == "residential"
            if not is_removed:
                writer.add(entity)


def run_retraining(label: str, config_path: Path, store: routecast.Store) -> None:
    """Retrain, and print the outcome with the test scores or the reasons for quarantine."""
    record, seconds = time_call(routecast.retrain, config_path)
    if record["outcome"] == "published":
        details = json.dumps(score_live_model(store))
    else:
        details = json.dumps(list(record.get("set_aside", {}).values()))
    if record.get("tuned_afresh"):
        label += " (tuned from scratch)"
    print(f"{label}: {record['outcome']} in {seconds:.0f} s, {details}", flush=True)


def replay_nights(directory: Path) -> None:
    """Run all nights in the empty `directory`, then time training from scratch on their trips."""
    inbox = directory / "inbox"
    inbox.mkdir()
    map_path = directory / "map.osm.pbf"
    shutil.copyfile(PORTO_MAP, map_path)
    config_path = directory / "routecast.toml"
    config_path.write_text(CONFIG)
    store = routecast.Store(directory / "models")
    trips = pl.read_csv(PORTO_TRAINING_TRIPS, infer_schema=False).sort("TIMESTAMP")
    row_offsets = [round(fraction * len(trips)) for fraction in CUMULATIVE_FRACTIONS]

    trip_paths = []
    for night, (start, stop) in enumerate(pairwise(row_offsets), 1):
        trip_path = inbox / f"{night}.csv"
        trips[start:stop].write_csv(trip_path)
        trip_paths.append(trip_path)
        label = f"night {night}"
        if night == MAP_CHANGE_NIGHT:
            write_changed_map(map_path)
            label += " (changed map)"
        run_retraining(label, config_path, store)
        if night == BAD_DELIVERIES_AFTER_NIGHT:
            write_corrupt_files(trips, inbox)
            run_retraining("corrupt files", config_path, store)
            write_anomalous_trips(store, inbox / "anomalous.csv")
            run_retraining("anomalous routes", config_path, store)
    seconds = measure_seconds(routecast.train, map_path, trip_paths)
    print(f"training from scratch takes {seconds:.0f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        replay_nights(Path(directory))


if __name__ == "__main__":
    main()
