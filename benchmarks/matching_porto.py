"""Measure the matcher on Porto's real trips: accuracy, usable routes and scaling."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
from matching_scores import build_matched_lines, compute_mean_f1, load_scorer
from paths import PORTO_CASES, PORTO_MAP, PORTO_TRAINING_TRIPS
from porto_trips import Json, read_training_batches
from processes import measure_command

from irl_core.matching.batch import MatchedBatch, match_fleet
from irl_core.matching.matcher import Matcher
from irl_core.matching.to_demonstrations import collect_demonstrations
from irl_core.network.network import Network
from irl_core.network.readers.load import load_network
from irl_core.tables.ingest_stats import IngestStats
from irl_core.trips.traces import Fixes
from irl_core.utils.arrays import Ints, compute_offsets

MIN_FIX_COUNT = 8  # shorter trips are left out of the fraction of usable routes


def print_scaling() -> None:
    """Print the time and memory of `routecast match` on the training trips, and on ten copies."""
    trips = pl.read_csv(PORTO_TRAINING_TRIPS, infer_schema=False)
    durations_s = []
    with tempfile.TemporaryDirectory() as directory:
        trip_path = Path(directory, "trips.csv")
        output_path = Path(directory, "routes.parquet")
        for copy_count in (1, 10):
            copies = [
                trips.with_columns(pl.col("TRIP_ID") + f"-{index}") for index in range(copy_count)
            ]
            pl.concat(copies).write_csv(trip_path)
            seconds, peak_mb = measure_command(
                "match", "--map", PORTO_MAP, "--trips", trip_path, "-o", output_path
            )
            durations_s.append(seconds)
            print(f"{copy_count * len(trips):7,} trips: {seconds:5.1f} s, peak {peak_mb:.0f} MB")
    ratio = durations_s[1] / durations_s[0]
    print(f"ten times the trips take {ratio:.1f} times as long (target 11)")


def downsample_cases(cases: list[Json], stride: int) -> tuple[Fixes, Ints]:
    """Return every `stride`th fix and the last of each case, as the scorer does, with offsets."""
    trips = []
    for case in cases:
        rows = np.column_stack([case["gps"], case["times"]])
        trips.append(np.vstack([rows[:-1:stride], rows[-1]]))
    lon, lat, timestamps = np.vstack(trips).T.copy()
    missing = np.full(len(lat), np.nan)
    fixes = Fixes(lat, lon, timestamps, accuracy=missing, heading=missing)
    return fixes, compute_offsets([len(rows) for rows in trips])


def print_usable_fraction(network: Network, batches: list[MatchedBatch]) -> None:
    """Print how many of the matched trips give a route that training accepts."""
    dropped_ids: set[str] = set()

    def record_dropped_ids(unit: object, reason: str, names: Sequence[str]) -> None:
        dropped_ids.update(names)

    collect_demonstrations(network, batches, IngestStats(on_drop=record_dropped_ids))
    trips = np.concatenate([batch.matches.trips for batch in batches])
    is_long = trips["fixes"] >= MIN_FIX_COUNT
    is_usable = is_long & np.concatenate([batch.has_route for batch in batches])
    is_usable &= [trip_id not in dropped_ids for batch in batches for trip_id in batch.labels.ids]
    long_count = is_long.sum()
    usable_count = is_usable.sum()
    unbroken_count = (is_usable & (trips["pieces"] == 1)).sum()
    print(f"{long_count:,} training trips have {MIN_FIX_COUNT} or more fixes")
    print(f"{usable_count:,} of those give a usable route ({usable_count / long_count:.1%})")
    print(f"{unbroken_count:,} of those are in one piece ({unbroken_count / usable_count:.1%})")


def print_porto_accuracy() -> None:
    """Print F1 on the test cases, and the fraction of training trips that give a route."""
    network = load_network(PORTO_MAP)
    matcher = Matcher(network)
    stats = IngestStats()
    batches = read_training_batches(stats)
    noise_m = matcher.estimate_noise(batches[0].fixes, batches[0].fix_offsets)
    cases = [case for case in load_scorer()["read_cases"](PORTO_CASES) if case["route"]]
    true_lines = [case["route"] for case in cases]
    for stride in (1, 4):
        fixes, fix_offsets = downsample_cases(cases, stride)
        matches = matcher.match(fixes, fix_offsets, noise_m)
        score = compute_mean_f1(true_lines, build_matched_lines(network, matches))
        print(f"F1 on {len(cases):,} test trips, from one fix in {stride}: {score:.2f}")
    print_usable_fraction(network, list(match_fleet(matcher, batches, stats)))
