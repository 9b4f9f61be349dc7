"""Prequential evaluation: the live model is scored on new trips before any model learns them."""

import numpy as np

from irl_core.evaluation.destinations import compute_destination_errors
from irl_core.metrics.routes import score_routes
from irl_core.models.fleet_model import FleetModel
from irl_core.training.travel_time import predict_trip_durations
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import Floats
from routecast.storage.drift import DriftEntry
from routecast.storage.trip_table import TripTable

_MIN_TRIPS = 10  # the mean of fewer is mostly noise, and describes individual trips
_MAX_TRIPS = 300
_PREFIX_FRACTION = 0.5


def measure_drift(
    live: FleetModel, version: str, started: str, new_trips: TripTable
) -> DriftEntry | None:
    """Return the scores of `live` on a random sample of `new_trips`, or None for too few."""
    sample = new_trips.take_sample(_MAX_TRIPS)
    if sample.trip_count < _MIN_TRIPS:
        return None
    trips = sample.build_demonstrations(live.network)
    if trips.trip_count < _MIN_TRIPS:
        return None
    complete_trips = trips.filter(trips.end_observed)
    return {
        "started": started,
        "version": version,
        "trips": trips.trip_count,
        "match": _compute_mean(100 * score_routes(live.route_choice, trips).match),
        "destination_error_m": _compute_mean(_compute_destination_errors(live, complete_trips)),
        "duration_error_s": _compute_mean(_compute_duration_errors(live, complete_trips)),
    }


def _compute_destination_errors(model: FleetModel, trips: Demonstrations) -> Floats:
    if not trips.trip_count:
        return np.empty(0)
    return compute_destination_errors(model, trips, _PREFIX_FRACTION)


def _compute_duration_errors(model: FleetModel, trips: Demonstrations) -> Floats:
    trips = trips.filter(trips.duration > 0)
    if not trips.trip_count:
        return np.empty(0)
    _, median_s, _ = predict_trip_durations(model.travel_times, model.route_choice, trips)
    return np.asarray(np.abs(median_s - trips.duration))


def _compute_mean(values: Floats) -> float | None:
    finite_values = values[np.isfinite(values)]
    return round(float(finite_values.mean()), 1) if len(finite_values) else None
