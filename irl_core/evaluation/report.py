"""All metrics of a model on held-out trips, as JSON values."""

from typing import Any, Literal

import numpy as np

from irl_core.errors import InputError
from irl_core.evaluation.destinations import PREDICTOR_NAMES, score_destinations
from irl_core.evaluation.synthetic_detours import compute_auc, simulate_detour_trips
from irl_core.metrics.baselines import NearestTrips
from irl_core.metrics.bootstrap import compute_bootstrap_interval
from irl_core.metrics.routes import (
    MATCH90_THRESHOLD,
    compute_baseline_matches,
    compute_calibration_bins,
    is_point_to_point,
    score_routes,
)
from irl_core.models.fleet_model import FleetModel
from irl_core.training.travel_time import predict_trip_durations
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import Array, Bools, Floats, Ints
from irl_core.utils.hashing import hash_rows
from irl_core.utils.progress import ProgressCallback, ProgressEvent

Split = Literal["random", "time", "driver"]

# A model does not know the fraction, so it should be calibrated only at a random one ("any").
_PREFIX_FRACTIONS = {25: 0.25, 50: 0.5, 75: 0.75, "any": None}
_MAX_DETOUR_COUNT = 500
_SPLIT_UNITS = {"random": "trips", "time": "departure times", "driver": "drivers"}


def split_trips(trips: Demonstrations, split: Split, test_fraction: float, seed: int) -> Bools:
    """Return the mask of the test set: about `test_fraction` of `trips`, and neither none nor all.

    Raises InputError if the trips lack the times or drivers that `split` needs.
    """
    if split == "time":
        if np.isnan(trips.departure).any():
            raise InputError('`split="time"` needs a time for every trip')
        keys: Array = trips.departure
    else:
        keys = hash_rows(seed, trips.driver if split == "driver" else trips.fingerprint)
    distinct_keys, counts = np.unique(keys, return_counts=True)
    if len(distinct_keys) < 2:
        raise InputError(f'`split="{split}"` needs at least two {_SPLIT_UNITS[split]}')
    test_sizes = trips.trip_count - np.cumsum(counts)[:-1]
    threshold = distinct_keys[np.argmin(np.abs(test_sizes - test_fraction * trips.trip_count))]
    return np.asarray(keys > threshold)


def evaluate_model(
    model: FleetModel,
    train_set: Demonstrations,
    test_set: Demonstrations,
    progress: ProgressCallback,
) -> dict[str, Any]:
    """Return the metrics on `test_set`, with those of baselines that are fitted on `train_set`.

    The keys `routes` and `destinations` are omitted if no test trip qualifies for them.
    """
    report: dict[str, Any] = {"past_trips": train_set.trip_count, "test_trips": test_set.trip_count}
    route_trips = test_set.filter(is_point_to_point(model.network, test_set))
    if route_trips.trip_count:
        progress(ProgressEvent("Scoring routes"))
        report["routes"] = _evaluate_routes(model, train_set, route_trips)
    destination_trips = test_set.filter(test_set.end_observed | test_set.leaves_map)
    if destination_trips.trip_count:
        progress(ProgressEvent("Scoring destinations"))
        baseline = NearestTrips(model.network, train_set)
        report["destinations"] = {
            "trips": destination_trips.trip_count,
            "by_percent_seen": {
                label: _evaluate_destinations(model, baseline, destination_trips, fraction)
                for label, fraction in _PREFIX_FRACTIONS.items()
            },
        }
    return report


def _evaluate_routes(
    model: FleetModel, train_set: Demonstrations, trips: Demonstrations
) -> dict[str, Any]:
    drivers = trips.driver
    scores = score_routes(model.route_choice, trips)
    matches = {"routecast": scores.match}
    turn_counts = train_set.routes.count_turns(model.network)
    matches |= compute_baseline_matches(model.route_choice, turn_counts, trips.routes)
    detour_scores = model.detour_calibrator.compute_scores(
        scores.anomaly_score, scores.best_length_m
    )
    return {
        "trips": trips.trip_count,
        "match": {name: _estimate_mean(100 * match, drivers) for name, match in matches.items()},
        "match90": {
            name: _estimate_mean(100 * (match >= MATCH90_THRESHOLD), drivers)
            for name, match in matches.items()
        },
        "log_probability": {"routecast": _estimate_mean(scores.log_probability, drivers)},
        "detour_score_over_0.9": {
            "routecast": _estimate_mean(100 * (detour_scores > 0.9), drivers)
        },
        "calibration": compute_calibration_bins(scores.best_probability, scores.is_best),
        **_evaluate_detours(model, trips, detour_scores),
        **_evaluate_durations(model, trips),
    }


def _evaluate_durations(model: FleetModel, trips: Demonstrations) -> dict[str, Any]:
    """Score the durations that are predicted from only a trip's ends and its departure."""
    trips = trips.filter(trips.end_observed & (trips.duration > 0))
    if not trips.trip_count:
        return {}
    lower_s, median_s, upper_s = predict_trip_durations(
        model.travel_times, model.route_choice, trips
    )
    errors_s = np.abs(median_s - trips.duration)
    is_covered = (lower_s <= trips.duration) & (trips.duration <= upper_s)
    return {
        "duration_error_s": {"routecast": _estimate_mean(errors_s, trips.driver)},
        "in_80_interval": {"routecast": _estimate_mean(100 * is_covered, trips.driver)},
    }


def _evaluate_detours(
    model: FleetModel, trips: Demonstrations, real_scores: Floats
) -> dict[str, Any]:
    """Score how well synthetic detours are separated from `trips`, which have `real_scores`."""
    sample = trips.take(np.arange(min(trips.trip_count, _MAX_DETOUR_COUNT)))
    detours = simulate_detour_trips(model.route_choice, sample)
    if not detours.trip_count:
        return {}
    scores = score_routes(model.route_choice, detours)
    synthetic_scores = model.detour_calibrator.compute_scores(
        scores.anomaly_score, scores.best_length_m
    )
    return {
        "detours": detours.trip_count,
        "detour_auc": {"routecast": compute_auc(real_scores, synthetic_scores)._asdict()},
    }


def _evaluate_destinations(
    model: FleetModel, baseline: NearestTrips, trips: Demonstrations, prefix_fraction: float | None
) -> dict[str, Any]:
    drivers = trips.driver
    scores = score_destinations(model, baseline, trips, prefix_fraction)

    def estimate_by_predictor(values: Array) -> dict[str, Any]:
        columns = zip(PREDICTOR_NAMES, values.T, strict=True)
        return {name: _estimate_mean(column, drivers) for name, column in columns}

    median_rank = compute_bootstrap_interval(scores.rank, drivers, median=True)
    measures = {
        "error_m": estimate_by_predictor(scores.error_m),
        "among_five": estimate_by_predictor(100 * scores.among_five),
        "median_rank": {"routecast": median_rank._asdict()},
        "in_80_region": {"routecast": _estimate_mean(100 * scores.in_region, drivers)},
        "in_80_radius": {"routecast": _estimate_mean(100 * scores.in_radius, drivers)},
        "calibration": compute_calibration_bins(scores.top_probability, scores.in_top_mode),
    }
    is_timed = np.isfinite(scores.remaining_error_s)
    if is_timed.any():
        for name, values in (
            ("remaining_error_s", scores.remaining_error_s),
            ("in_80_interval", 100 * scores.in_interval),
        ):
            measures[name] = {"routecast": _estimate_mean(values[is_timed], drivers[is_timed])}
    if trips.leaves_map.any():
        measures["leaves_map"] = {
            "routecast": _estimate_mean(100 * scores.leaves_map_probability, drivers),
            "observed": _estimate_mean(100 * trips.leaves_map, drivers),
        }
    return measures


def _estimate_mean(values: Array, drivers: Ints) -> dict[str, float]:
    estimate = compute_bootstrap_interval(values, drivers)
    return {key: round(value, 2) for key, value in estimate._asdict().items()}
