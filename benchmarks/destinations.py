"""The calibration of the horizon, and what sampling the cells changes, on real test trips."""

import argparse
import gzip
import json
import time
from itertools import pairwise, starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
from paths import DATA_DIRECTORY, PORTO_CASES
from porto_trips import build_trace_points

import routecast
from irl_core.matching.results import Status
from irl_core.models.destination.batch import forecast_batch
from irl_core.models.destination.model import CELL_BUDGET, compute_progress
from irl_core.models.destination.prefix_summary import summarize_trips
from irl_core.models.fleet_model import FleetModel
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.trips.context import TripContext
from irl_core.utils.arrays import Array, Bools, Floats
from routecast.serving.predictor import Predictor
from routecast.serving.queries.destination import DestinationRequest
from routecast.serving.requests import Trace

PREFIX_PERCENTAGES = 25, 50, 75
EXACT_STRIDE = 4  # one prefix in this many is also evaluated on all cells
HORIZONS_M = 500, 2000
PROBABILITY_EDGES = 0, 0.1, 0.3, 0.5, 0.7, 0.9, 1


class TestPrefixes(NamedTuple):
    """The matched first fixes of test trips, and the rest of each trip."""

    prefixes: Array
    contexts: list[TripContext]
    route_models: list[RouteModel]
    later_segments: list[Array]  # of the whole trace's match, from the prefix's last but one fix
    end_positions: Array
    remaining_s: Floats


def match_prefixes(model: FleetModel, cases_path: Path) -> TestPrefixes:
    """Return the prefixes of the cases, but for those that are off the map or have no match."""
    predictor = Predictor(model, "")
    with gzip.open(cases_path) as lines:
        cases = [json.loads(line) for line in lines]
    rows = []
    for case in cases:
        points = build_trace_points(case)
        try:
            fixes = predictor.parse_trace(Trace.model_validate({"points": points}))
            matches = predictor.match_fixes(fixes)
        except routecast.RoutecastError:
            continue
        for percentage in PREFIX_PERCENTAGES:
            fix_count = max(2, len(points) * percentage // 100)
            request = DestinationRequest.model_validate({"trace": {"points": points[:fix_count]}})
            try:
                trip, conditions = predictor.resolve_trip(request)
            except routecast.RoutecastError:
                continue
            if trip.is_off_map:
                continue
            is_matched = matches.fixes["status"][: fix_count - 1] == Status.MATCHED
            first_step = matches.compute_fix_steps()[: fix_count - 1][is_matched].max(initial=0)
            segments = model.network.turns.state_segment[matches.states[first_step:]]
            end = complex(*model.network.projection.project_point(fixes.lat[-1], fixes.lon[-1]))
            remaining_s = fixes.time[-1] - fixes.time[fix_count - 1]
            rows.append(
                (trip, conditions.context, conditions.route_model, segments, end, remaining_s)
            )
    trips, contexts, route_models, later_segments, ends, seconds = map(
        list, zip(*rows, strict=True)
    )
    prefixes = summarize_trips(model.travel_times, trips, contexts, route_models)
    return TestPrefixes(
        prefixes, contexts, route_models, later_segments, np.array(ends), np.array(seconds)
    )


def mark_driven_paths(tree: Array, segments: Array) -> Bools:
    """Return whether all segments from below the root to each node of `tree` are in `segments`."""
    is_driven = np.isin(tree["segment"], segments)
    for node, parent in enumerate(tree["parent"].tolist()):
        if parent > 0:
            is_driven[node] &= is_driven[parent]
    return is_driven


def print_horizon_calibration(model: FleetModel, test_set: TestPrefixes) -> None:
    """Print how often the segments ahead were driven, by their stated probability."""
    for horizon_m in HORIZONS_M:
        start_s = time.process_time()
        forecasts = forecast_batch(model, *test_set[:3], horizon_m=horizon_m)
        cpu_ms = 1000 * (time.process_time() - start_s) / len(test_set.prefixes)
        trees = np.split(forecasts.horizon, forecasts.horizon_offsets[1:-1])
        pairs = list(zip(trees, test_set.later_segments, strict=True))
        is_driven = np.concatenate([np.isin(tree["segment"], segments) for tree, segments in pairs])
        is_path_driven = np.concatenate(list(starmap(mark_driven_paths, pairs)))
        stated = forecasts.horizon["probability"]
        print(f"Horizon of {horizon_m} m: {len(stated) / len(trees):.0f} segments, {cpu_ms:.2f} ms")
        for lower, upper in pairwise(PROBABILITY_EDGES):
            in_bin = (lower < stated) & (stated <= upper) & (forecasts.horizon["parent"] >= 0)
            if in_bin.any():
                print(
                    f"  {in_bin.sum():7,} at {lower:.0%} to {upper:.0%}: "
                    f"{stated[in_bin].mean():.1%} stated, {is_driven[in_bin].mean():.1%} driven, "
                    f"{is_path_driven[in_bin].mean():.1%} by that very path"
                )


def print_sampling_effect(model: FleetModel, test_set: TestPrefixes) -> None:
    """Print the errors with sampled cells and with all cells, and the posteriors' distance."""
    destination_model = model.destination_model
    budgets = CELL_BUDGET, len(destination_model.prior.cell_positions)
    rows = range(0, len(test_set.prefixes), EXACT_STRIDE)
    scores = np.empty((len(rows), len(budgets), 4))
    distances = np.empty(len(scores))
    for position, row in enumerate(rows):
        route_model = test_set.route_models[row]
        prefix = test_set.prefixes[row : row + 1]
        progress = compute_progress(prefix)
        cell_probabilities = []
        for index, budget in enumerate(budgets):
            contexts = [test_set.contexts[row]]
            posterior = destination_model.compute_posterior(route_model, prefix, contexts, budget)
            probabilities = posterior.probabilities
            [estimate], [radius_m] = destination_model.compute_circles(
                posterior.positions, probabilities, progress
            )
            error_m = abs(estimate - test_set.end_positions[row])
            [median_s] = destination_model.predict_remaining_times(posterior, progress)[1]
            error_s = abs(median_s - test_set.remaining_s[row])
            scores[position, index] = probabilities.size, error_m, error_m <= radius_m, error_s
            cell_probabilities.append(posterior.sample.spread_probabilities(probabilities))
        distances[position] = np.abs(np.subtract(*cell_probabilities)).sum() / 2
    for cell_count, error_m, in_radius, error_s in scores.mean(axis=0):
        print(
            f"{cell_count:,.0f} cells: error {error_m:,.1f} m, {in_radius:.1%} in the radius, "
            f"time error {error_s:.1f} s"
        )
    print(f"Mean total variation distance over {len(scores):,} prefixes: {distances.mean():.3f}")
    start_s = time.process_time()
    forecast_batch(model, *test_set[:3])
    cpu_ms = 1000 * (time.process_time() - start_s) / len(test_set.prefixes)
    print(f"{cpu_ms:.2f} ms of CPU time for each of {len(test_set.prefixes):,} prefixes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="a store with a model of the data set's training trips")
    parser.add_argument("--dataset", default="porto", help="the data set's directory name")
    arguments = parser.parse_args()
    _, model = routecast.Store.at(arguments.store).load_live()
    test_set = match_prefixes(model, DATA_DIRECTORY / arguments.dataset / PORTO_CASES.name)
    print_sampling_effect(model, test_set)
    print_horizon_calibration(model, test_set)


if __name__ == "__main__":
    main()
