"""The gate: the tests that a new map and a candidate model must pass."""

from typing import Any, NamedTuple

import numpy as np

from irl_core.evaluation.destinations import compute_destination_errors
from irl_core.metrics.routes import score_routes
from irl_core.models.duration_regression import LOG_SHIFT_S
from irl_core.models.fleet_model import FleetModel
from irl_core.models.route_choice.context_classes import RouteChoice
from irl_core.network.network import Network
from irl_core.training.travel_time import predict_trip_durations
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import Floats
from routecast.storage.trip_table import TripTable

_MIN_MAP_COVERAGE = 0.8
_MAX_MAP_TEST_TRIPS = 20_000
_MAX_DESTINATION_TRIPS = 200
_PREFIX_FRACTION = 0.5  # of a trip, after which its destination is predicted
_STANDARD_ERROR_COUNT = 2
_LOG_PROBABILITY_TOLERANCE = 0.05  # nats per route
_MATCH_TOLERANCE = 1.0  # percentage points
_RELATIVE_ERROR_TOLERANCE = 0.1  # of the live model's mean destination or duration error


class GateResult(NamedTuple):
    """Both models' mean scores as JSON values, and the reason to reject the candidate, if any."""

    scores: dict[str, Any]
    rejection_reason: str | None


class _Comparison(NamedTuple):
    """One measure of both models, on the same routes or trips."""

    name: str
    live: Floats
    candidate: Floats
    tolerance: float
    is_error: bool  # lower values are better

    def find_regression(self) -> str | None:
        """Return a reason if the paired mean loss is significantly above `tolerance`."""
        losses = self.candidate - self.live if self.is_error else self.live - self.candidate
        if len(losses) < 2:
            return None
        standard_error = losses.std(ddof=1) / np.sqrt(len(losses))
        if losses.mean() - _STANDARD_ERROR_COUNT * standard_error <= self.tolerance:
            return None
        direction = "higher" if self.is_error else "lower"
        return f"on the newest trips the candidate's {self.name} is {losses.mean():.2f} {direction}"


def check_map_coverage(history: TripTable, old: Network, new: Network) -> str | None:
    """Return a reason to reject `new` if it lacks much of the driven distance that `old` has."""
    sample = history.take_sample(_MAX_MAP_TEST_TRIPS)
    old_length, new_length = (
        network.segments.length[sample.build_demonstrations(network).routes.segment].sum()
        for network in (old, new)
    )
    if new_length >= _MIN_MAP_COVERAGE * old_length:
        return None
    return (
        f"the new map holds only {new_length / old_length:.0%} of the driving that the live model "
        "learned from; if it is the right map, accept it with `force=True`"
    )


def compare_models(
    live: FleetModel, live_choice: RouteChoice, candidate: FleetModel, trips: Demonstrations
) -> GateResult:
    """Compare routes, destinations and durations on `trips`, which neither model was trained on.

    `live_choice` is the live model's route choice on the candidate's network, as `trips` are.
    """
    if not trips.trip_count:
        return GateResult({"trips": 0}, None)
    live_routes = score_routes(live_choice, trips)
    candidate_routes = score_routes(candidate.route_choice, trips)
    comparisons = [
        _Comparison(
            "log_probability",
            live_routes.log_probability,
            candidate_routes.log_probability,
            _LOG_PROBABILITY_TOLERANCE,
            is_error=False,
        ),
        _Comparison(
            "match",
            100 * live_routes.match,
            100 * candidate_routes.match,
            _MATCH_TOLERANCE,
            is_error=False,
        ),
    ]
    live_means = live_routes.compute_means()
    candidate_means = candidate_routes.compute_means()

    live_trips, candidate_trips = _select_common_trips(trips, candidate.network, live.network)
    for name, compute_errors in (
        ("destination_error_m", _compute_destination_errors),
        ("duration_log_error", compute_duration_errors),
    ):
        live_errors = compute_errors(live, live_trips)
        candidate_errors = compute_errors(candidate, candidate_trips)
        is_scored = np.isfinite(live_errors) & np.isfinite(candidate_errors)
        if is_scored.any():
            live_errors = live_errors[is_scored]
            candidate_errors = candidate_errors[is_scored]
            tolerance = _RELATIVE_ERROR_TOLERANCE * live_errors.mean()
            comparisons.append(
                _Comparison(name, live_errors, candidate_errors, tolerance, is_error=True)
            )
            live_means[name] = round(float(live_errors.mean()), 3)
            candidate_means[name] = round(float(candidate_errors.mean()), 3)

    reasons = [comparison.find_regression() for comparison in comparisons]
    scores = {"trips": trips.trip_count, "live": live_means, "candidate": candidate_means}
    return GateResult(scores, "; ".join(filter(None, reasons)) or None)


def compute_duration_errors(model: FleetModel, trips: Demonstrations) -> Floats:
    """Return each trip's |log(observed / predicted duration)|, or NaN if it was not observed."""
    errors = np.full(trips.trip_count, np.nan)
    is_timed = trips.end_observed & (trips.duration > 0)
    if is_timed.any():
        timed_trips = trips.filter(is_timed)
        _, median_s, _ = predict_trip_durations(model.travel_times, model.route_choice, timed_trips)
        ratios = (timed_trips.duration + LOG_SHIFT_S) / (median_s + LOG_SHIFT_S)
        errors[is_timed] = np.abs(np.log(ratios))
    return errors


def _compute_destination_errors(model: FleetModel, trips: Demonstrations) -> Floats:
    """Return the metres from the estimate to the true end, for the first few `trips`."""
    if not trips.trip_count:
        return np.empty(0)
    trips = trips.take(np.arange(min(trips.trip_count, _MAX_DESTINATION_TRIPS)))
    return compute_destination_errors(model, trips, _PREFIX_FRACTION)


def _select_common_trips(
    trips: Demonstrations, network: Network, live_network: Network
) -> tuple[Demonstrations, Demonstrations]:
    """Return the trips that end on both networks: on `live_network`, and then on `network`."""
    live_trips = trips
    if live_network is not network:
        live_trips = trips.transfer_to_network(network, live_network)
    live_trips = live_trips.filter(live_trips.end_observed)
    return live_trips, trips.filter(np.isin(trips.fingerprint, live_trips.fingerprint))
