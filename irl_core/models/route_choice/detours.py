"""Detour scores: a route's anomaly score, as a quantile among held-out routes of its length."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from irl_core.errors import NoRouteError
from irl_core.matching.driven_route import DrivenRoute
from irl_core.models.calibration import fit_binned_quantiles
from irl_core.models.route_choice.anomaly import LENGTH_OFFSET_M, LENGTH_TOLERANCE_M
from irl_core.models.route_choice.kernel_model import get_kernel_model
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.route_choice.route_comparison import DrivenSteps
from irl_core.models.route_choice.snapping import (
    NO_LOCATION,
    SnappedLocation,
    SnappedLocations,
    Waypoint,
    snap_waypoint,
)
from irl_core.models.route_choice.stops import find_stop_steps
from irl_core.models.route_choice.trip_scoring import TripQueries, score_trip_batch
from irl_core.network.geometry import interpolate_points
from irl_core.network.network import Network
from irl_core.utils.arrays import Array, Floats
from irl_core.utils.cancellation import check_cancellation, declare_long_step
from irl_core.utils.compiled import interpolate
from irl_core.utils.jit import compile_kernel

_TRIPS_PER_CHUNK = 16  # a few milliseconds of work
_MAX_SHORT_STEP_COUNT = 400  # with more steps, or more legs, a call may take milliseconds
_MAX_SHORT_LEG_COUNT = 4

_QUANTILE_LEVELS = np.linspace(0, 0.99, 100)
_ROUTES_PER_BIN = 200
_MAX_BIN_COUNT = 8
_MAX_SCORE_WITHOUT_EXTRA_LENGTH = 0.75  # where many routes tie, even the best one is surprising

# A round trip's farthest point from its origin is this many times as far as its end.
_NEAR_EXCURSION_RATIO = 2.0  # if it ends within `_ROUND_TRIP_RADIUS_M`
_FAR_EXCURSION_RATIO = 3.0
_ROUND_TRIP_RADIUS_M = 500.0
_MIN_ROUND_TRIP_EXTRA_M = 200.0


class DetourCalibrator(NamedTuple):
    """The empirical CDF of held-out routes' anomaly scores, conditional on their length."""

    log_length_m: Floats  # of each bin's median, after adding `LENGTH_OFFSET_M`
    quantiles: Floats  # shape (bin_count, level_count)

    @classmethod
    def fit(cls, anomaly_scores: Floats, lengths_m: Floats) -> DetourCalibrator:
        """Return the calibrator of at least one route, given each one's expected length."""
        median_lengths_m, quantiles = fit_binned_quantiles(
            lengths_m,
            anomaly_scores,
            _QUANTILE_LEVELS,
            samples_per_bin=_ROUTES_PER_BIN,
            max_bin_count=_MAX_BIN_COUNT,
        )
        # Interpolation needs strictly increasing quantiles.
        return cls(np.log(median_lengths_m + LENGTH_OFFSET_M), quantiles + 1e-9 * _QUANTILE_LEVELS)

    def compute_score(self, anomaly_score: float, length_m: float) -> float:
        """Return the fraction of routes of similar length that have a lower anomaly score.

        Above the highest quantile, the score approaches 1 asymptotically.
        """
        return float(self.compute_scores(np.array([anomaly_score]), np.array([length_m]))[0])

    def compute_scores(self, anomaly_scores: Floats, lengths_m: Floats) -> Floats:
        """Return `compute_score` for each route."""
        return self.compute_detour_scores(
            anomaly_scores, lengths_m, np.full(len(lengths_m), np.inf)
        )

    def compute_detour_scores(
        self, anomaly_scores: ArrayLike, best_lengths_m: ArrayLike, extra_lengths_m: ArrayLike
    ) -> Floats:
        """Return `compute_scores`, capped for each trip that is no longer than expected."""
        routes = np.array([anomaly_scores, best_lengths_m, extra_lengths_m], float)
        return _interpolate_cdf(self, routes)


@compile_kernel
def _interpolate_cdf(calibrator: DetourCalibrator, routes: Floats) -> Floats:
    """Evaluate the CDF between adjacent bins. `routes` has the rows of `compute_detour_scores`."""
    bins = np.arange(len(calibrator.log_length_m)).astype(np.float64)
    quantiles = np.empty(len(_QUANTILE_LEVELS))
    levels = _QUANTILE_LEVELS.copy()
    scores = np.empty(routes.shape[1])
    for i in range(len(scores)):
        position = interpolate(
            math.log(routes[1, i] + LENGTH_OFFSET_M), calibrator.log_length_m, bins
        )
        lower = int(position)
        upper = min(lower + 1, len(bins) - 1)
        for level in range(len(quantiles)):
            quantiles[level] = calibrator.quantiles[lower, level] * (lower + 1 - position)
            quantiles[level] += calibrator.quantiles[upper, level] * (position - lower)
        excess = max(routes[0, i] - quantiles[-1], 0.0)
        tail_score = (1 - levels[-1]) * excess / (excess + 1)
        scores[i] = interpolate(routes[0, i], quantiles, levels) + tail_score
        if routes[2, i] <= LENGTH_TOLERANCE_M:
            scores[i] = min(scores[i], _MAX_SCORE_WITHOUT_EXTRA_LENGTH)
    return scores


class DetourStatistics(NamedTuple):
    """A trip's likelihood, and its comparison with the main component's least-cost route.

    The comparison is meaningful only if the trip is connected.
    """

    log_probability: float  # summed over legs; minus the sum of all surprisals, in nats
    stop_surprisal: float  # of ending each complete leg where it ends
    anomaly_score: float
    best_length_m: float  # that the least-cost routes need for the same progress
    extra_length_m: float  # driven beyond that
    surprisals: Floats  # for each step, −log P(its turn | the route before it, the destination)
    expected_segments: Array  # through the visited stops, to the trip's end or its target
    target: SnappedLocation | None  # where a trip in progress is heading
    visited_stop_count: int


class DrivenTrip(NamedTuple):
    """The input of `score_trips`."""

    route: DrivenRoute
    stop_steps: Sequence[int] = ()  # ascending
    target: SnappedLocation | None = None  # of the last leg, if the trip is in progress


def score_detour(
    model: RouteModel,
    route: DrivenRoute,
    via: Sequence[Waypoint] = (),
    known_destination: Waypoint | None = None,
) -> DetourStatistics:
    """Return the statistics of a trip, whose most surprising route choice counts.

    Raises:
        InputError: A complete trip misses one of the stops `via`.
        NoRouteError: The target of a trip in progress is unreachable.
    """
    network = model.network
    is_complete = known_destination is None
    stop_steps = find_stop_steps(network, route.pieces.segment, via, is_complete=is_complete)
    target = None
    if known_destination is not None:
        waypoint = [*via, known_destination][len(stop_steps)]
        target = snap_waypoint(network, waypoint, is_end=True, use_fallback_radius=True)
    [statistics] = score_trips(model, [DrivenTrip(route, stop_steps, target)])
    if statistics.log_probability == -math.inf:
        raise NoRouteError("no legal route leads from the vehicle to its next stop or destination")
    return statistics


def score_trips(model: RouteModel, trips: Sequence[DrivenTrip]) -> list[DetourStatistics]:
    """Return the statistics of each trip. With an unreachable target, `log_probability` is −inf."""
    kernel_model = get_kernel_model(model)
    results = []
    for start in range(0, len(trips), _TRIPS_PER_CHUNK):
        check_cancellation()
        chunk = trips[start : start + _TRIPS_PER_CHUNK]
        queries = _build_queries(chunk)
        totals, surprisals, expected_offsets, expected = score_trip_batch(kernel_model, queries)
        step_ranges = pairwise(queries.step_offsets.tolist())
        expected_ranges = pairwise(expected_offsets.tolist())
        for trip, row, step_range, expected_range in zip(
            chunk, totals.tolist(), step_ranges, expected_ranges, strict=True
        ):
            arrays = surprisals[slice(*step_range)], expected[slice(*expected_range)]
            results.append(
                DetourStatistics._make([*row, *arrays, trip.target, len(trip.stop_steps)])
            )
    return results


def _build_queries(trips: Sequence[DrivenTrip]) -> TripQueries:
    routes = [trip.route for trip in trips]
    step_offsets = [0, *accumulate(len(route.pieces.segment) for route in routes)]
    bridges_m = np.zeros(step_offsets[-1])
    stop_counts = np.zeros(step_offsets[-1], np.int64)
    leg_count = 0
    for (route, stop_steps, _), first_step in zip(trips, step_offsets, strict=False):
        for index, bridge in enumerate(route.bridges, 1):
            bridges_m[first_step + route.pieces.offsets[index]] = bridge.length_m
        for step in stop_steps:
            stop_counts[first_step + step] += 1
        leg_count += route.pieces.route_count + len(stop_steps)
    if leg_count > _MAX_SHORT_LEG_COUNT or step_offsets[-1] > _MAX_SHORT_STEP_COUNT:
        declare_long_step()
    steps = DrivenSteps(
        np.concatenate([route.pieces.segment for route in routes], dtype=np.int32),
        np.concatenate([route.pieces.turn for route in routes], dtype=np.int32),
        np.concatenate([route.extents.start_m for route in routes]),
        np.concatenate([route.extents.end_m for route in routes]),
        bridges_m,
    )
    targets = SnappedLocations.from_locations([trip.target or NO_LOCATION for trip in trips])
    return TripQueries(np.array(step_offsets), steps, stop_counts, targets)


def compute_detour_score(calibrator: DetourCalibrator, statistics: DetourStatistics) -> float:
    """Return a trip's calibrated score, capped if the trip is no longer than expected."""
    scores = calibrator.compute_detour_scores(
        [statistics.anomaly_score], [statistics.best_length_m], [statistics.extra_length_m]
    )
    return float(scores.item())


def is_round_trip(network: Network, route: DrivenRoute, statistics: DetourStatistics) -> bool:
    """Return whether a trip ends, or is booked to end, near its origin after going well beyond.

    Its turning point was then its purpose, and the route between its ends says nothing.
    """
    lengths_m = statistics.extra_length_m, statistics.best_length_m
    if not is_round_trip_shape(*lengths_m, max_distance_m=math.inf, end_distance_m=0.0):
        return False
    points = np.vstack(route.build_lines(network))
    if statistics.target is not None:
        target = statistics.target
        points = np.vstack([points, interpolate_points(network, target.segment, target.offset_m)])
    x, y = network.projection.project(points[:, 1], points[:, 0])
    distances_m = np.hypot(x - x[0], y - y[0])
    return bool(is_round_trip_shape(*lengths_m, distances_m.max(), distances_m[-1]))


def is_round_trip_shape(
    extra_length_m: Any, best_length_m: Any, max_distance_m: Any, end_distance_m: Any
) -> Any:
    """The rule of `is_round_trip`, on numbers or arrays. Distances are from the trip's origin."""
    is_long = (extra_length_m > best_length_m) & (extra_length_m > _MIN_ROUND_TRIP_EXTRA_M)
    is_near = end_distance_m <= _ROUND_TRIP_RADIUS_M
    is_near_return = is_near & (max_distance_m >= _NEAR_EXCURSION_RATIO * end_distance_m)
    return is_long & (is_near_return | (max_distance_m >= _FAR_EXCURSION_RATIO * end_distance_m))
