"""Fit segment times, regress trip durations on them, and calibrate the durations' intervals."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import batched

import numpy as np

from irl_core.models.calibration import fit_binned_quantiles
from irl_core.models.duration_regression import LOG_SHIFT_S, DepartureIndices
from irl_core.models.route_choice.context_classes import RouteChoice
from irl_core.models.travel_time import QUANTILE_LEVELS, TravelTimes
from irl_core.network.geometry import Paths
from irl_core.network.network import Network
from irl_core.solver import WeightedStates
from irl_core.training.duration_regression import RouteTotals, fit_duration_regression
from irl_core.training.privacy import PrivacyFilter
from irl_core.training.segment_times import SegmentTimeFitter
from irl_core.training.training_trips import TrainingTrips
from irl_core.training.traversals import TraversalSet
from irl_core.trips.context import TripContext
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import Array, Bools, Floats, Ints, compute_row_indices, sum_by_group

_DEFAULT_RATIOS = 1.0, 1.5, 2.5  # duration over the time at the speed limits, without timed trips
_MIN_TRIPS = 20  # for the regression, and for the calibration
_MAX_REGRESSION_TRIPS = 50_000
_ROUTES_PER_CHUNK = 5000  # bounds the temporary arrays, which have an entry per step
_TRIPS_PER_BIN = 400
_MAX_BINS = 5
_MIN_DRIVING_S = 20.0
# A round trip ends this close to its start, after a drive this many times the expected length.
_MAX_ROUND_TRIP_DISTANCE_M = 500.0
_MIN_ROUND_TRIP_RATIO = 3.0


def train_travel_times(choice: RouteChoice, train_set: TrainingTrips) -> TravelTimes:
    """Return segment times and, given enough timed trips, the regression. Uncalibrated."""
    return add_duration_regression(fit_travel_times(train_set, choice.time_zone), choice, train_set)


def add_duration_regression(
    times: TravelTimes, choice: RouteChoice, train_set: TrainingTrips
) -> TravelTimes:
    """Return the result of `fit_travel_times` with the regression, if enough trips are timed."""
    indices = train_set.endpoints.compute(_find_regression_trips)
    if len(indices) < _MIN_TRIPS:
        return times
    trips = train_set.endpoints.compute(Demonstrations.take, indices)
    privacy = train_set.endpoint_privacy.compute(PrivacyFilter.take, indices)
    lengths_m = train_set.partitions.map(_compute_driven_lengths, choice.network)
    driven_m = train_set.gather_column(lengths_m).compute(np.take, indices)
    contexts = trips.build_contexts(choice.time_zone)
    totals = _compute_route_totals(times, choice, trips, contexts)
    is_usable = _find_usable_trips(choice.network, trips, driven_m, totals)
    if is_usable.sum() < _MIN_TRIPS:
        return times
    regression = fit_duration_regression(
        choice.network,
        trips.filter(is_usable),
        DepartureIndices._make(
            column[is_usable] for column in DepartureIndices.from_contexts(contexts)
        ),
        RouteTotals._make(column[is_usable] for column in totals),
        privacy.take(is_usable),
    )
    return times._replace(
        regression=regression, band_ratios=_build_default_ratios(is_median_fitted=True)
    )


def fit_travel_times(trips: TrainingTrips, time_zone: str) -> TravelTimes:
    """Return only the segment times, with default intervals."""
    traversals = TraversalSet.from_trips(trips, time_zone)
    fitter = SegmentTimeFitter(trips.network, traversals)
    period_seconds = fitter.fit_period_seconds()
    hourly_factors = fitter.fit_hourly_factors(period_seconds)
    return TravelTimes(
        segment_seconds=period_seconds.astype(np.float32),
        hourly_factors=hourly_factors,
        band_log_seconds=np.zeros(1),
        band_ratios=_build_default_ratios(is_median_fitted=traversals.count_rows() > 0),
        profiles=fitter.fit_profiles(period_seconds, hourly_factors),
    )


def calibrate_times(times: TravelTimes, choice: RouteChoice, trips: Demonstrations) -> TravelTimes:
    """Return `times` with intervals from held-out `trips`, unless those are too few.

    The median stays as it is: in a bin of a few hundred trips, a correction is mostly noise.
    """
    trips = trips.take(_find_timed_trips(trips))
    if trips.trip_count < _MIN_TRIPS:
        return times
    contexts = trips.build_contexts(choice.time_zone)
    totals = _compute_route_totals(times, choice, trips, contexts)
    driven_m = _compute_driven_lengths(trips, choice.network)
    is_usable = _find_usable_trips(choice.network, trips, driven_m, totals)
    if is_usable.sum() < _MIN_TRIPS:
        return times
    _, medians_s, _ = times.predict_durations(
        choice.network, contexts, *totals, trips.first_segments, trips.last_segments
    )
    # A new value is below the k-th smallest of n with probability k / (n + 1). Plain sample
    # quantiles of 20 trips would cover only 72% of new trips.
    bin_size = min(int(is_usable.sum()), _TRIPS_PER_BIN)
    levels = (np.array(QUANTILE_LEVELS) * (bin_size + 1) - 1) / (bin_size - 1)
    bin_medians, quantiles = fit_binned_quantiles(
        medians_s[is_usable],
        trips.duration[is_usable] / medians_s[is_usable],
        levels,
        samples_per_bin=_TRIPS_PER_BIN,
        max_bin_count=_MAX_BINS,
    )
    lower, _, upper = quantiles.T
    return times._replace(
        band_log_seconds=np.log(bin_medians + LOG_SHIFT_S),
        band_ratios=np.array([np.minimum(lower, 1), np.ones_like(lower), np.maximum(upper, 1)]),
    )


def copy_calibration(source: TravelTimes, target: TravelTimes) -> TravelTimes:
    """Return `target` with the intervals of `source`, if those were measured around a like fit."""
    if not source.is_calibrated or (source.regression is None) != (target.regression is None):
        return target
    return target._replace(band_log_seconds=source.band_log_seconds, band_ratios=source.band_ratios)


def predict_trip_durations(
    times: TravelTimes, choice: RouteChoice, trips: Demonstrations
) -> Floats:
    """Return the served duration quantiles, from only each trip's ends and its context.

    The shape is (QUANTILE_LEVELS, trips), with NaN for a trip whose ends are not connected.
    """
    contexts = trips.build_contexts(choice.time_zone)
    totals = _compute_route_totals(times, choice, trips, contexts)
    return times.predict_durations(
        choice.network, contexts, *totals, trips.first_segments, trips.last_segments
    )


def _build_default_ratios(*, is_median_fitted: bool) -> Floats:
    ratios = np.array(_DEFAULT_RATIOS)[:, None]
    return ratios / _DEFAULT_RATIOS[1] if is_median_fitted else ratios


def _find_timed_trips(trips: Demonstrations) -> Ints:
    return np.flatnonzero(trips.end_observed & (trips.duration > 0))


def _find_regression_trips(trips: Demonstrations) -> Ints:
    """Return the indices of the newest timed trips."""
    indices = _find_timed_trips(trips)
    return indices[np.argsort(-trips.departure[indices], kind="stable")[:_MAX_REGRESSION_TRIPS]]


def _compute_driven_lengths(trips: Demonstrations, network: Network) -> Floats:
    step_lengths_m = network.segments.length[trips.routes.segment]
    return sum_by_group(compute_row_indices(trips.step_offsets), step_lengths_m, trips.trip_count)


def _find_usable_trips(
    network: Network, trips: Demonstrations, driven_m: Floats, totals: RouteTotals
) -> Bools:
    """Return which trips' durations say something about a drive between their ends."""
    midpoints = network.complex_midpoints
    distances_m = np.abs(midpoints[trips.first_segments] - midpoints[trips.last_segments])
    is_round_trip = (distances_m < _MAX_ROUND_TRIP_DISTANCE_M) & (
        driven_m > _MIN_ROUND_TRIP_RATIO * totals.length_m
    )
    return np.asarray((totals.driving_s > _MIN_DRIVING_S) & ~is_round_trip)


def _compute_route_totals(
    times: TravelTimes, choice: RouteChoice, trips: Demonstrations, contexts: Sequence[TripContext]
) -> RouteTotals:
    """Sum along the cheapest route between the midpoints of each trip's end segments."""
    lengths_m = choice.network.segments.length
    routes = _find_cheapest_routes(choice, trips, contexts)
    totals = RouteTotals(np.full(trips.trip_count, np.nan), np.full(trips.trip_count, np.nan))
    for indices in batched(routes, _ROUTES_PER_CHUNK, strict=False):
        extents = [
            (routes[index], lengths_m[routes[index][0]] / 2, lengths_m[routes[index][-1]] / 2)
            for index in indices
        ]
        measures = times.measure_paths(
            choice.network, [contexts[index] for index in indices], Paths.from_extents(extents)
        )
        totals.driving_s[list(indices)] = measures.driving_s
        totals.length_m[list(indices)] = measures.length_m
    return totals


def _find_cheapest_routes(
    choice: RouteChoice, trips: Demonstrations, contexts: Sequence[TripContext]
) -> dict[int, Array]:
    """Return the segments of each connected trip's cheapest route, by the trip's index."""
    network = choice.network
    batches = defaultdict(list)  # the trips of a batch share one backward solve
    for index, destination in enumerate(trips.last_segments.tolist()):
        batches[choice.find_class(contexts[index]), destination].append(index)

    routes = {}
    for (class_index, destination), indices in batches.items():
        states, _ = network.get_states(np.array([destination]))
        sampler = choice.models[class_index].build_path_sampler(
            0, WeightedStates.from_states(*states), max_product=True
        )
        origins = trips.first_segments[indices]
        offsets, arcs = sampler.find_shortest_walks(origins)
        walks = np.split(network.turn_segment[arcs], offsets[1:-1])
        for index, origin, walk in zip(indices, origins, walks, strict=True):
            if len(walk) or origin == destination:
                routes[index] = np.concatenate([[origin], walk])
    return routes
