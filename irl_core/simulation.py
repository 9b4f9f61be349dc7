"""Simulated trips: exact samples from a route model, observed with Gaussian GPS noise."""

from typing import NamedTuple

import numpy as np

from irl_core.errors import InputError
from irl_core.models.route_choice.distribution import Route, RouteDistribution
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.route_choice.snapping import SnappedLocation
from irl_core.network.components import find_main_component_segments
from irl_core.network.geometry import interpolate_points
from irl_core.network.network import Network
from irl_core.trips.traces import Fixes, TripLabels, Trips
from irl_core.utils.arrays import Array, Floats, Ints, compute_offsets

# The simulated drivers' feature weights in nats, where they differ from the prior means.
TRUE_WEIGHTS = {"left": 1.6, "right": 0.6, "signals": 0.5, "toll": 8.0, "residential": 3.0}

_FIRST_DEPARTURE = 1_704_067_200  # 1 January 2024, UTC
_SECONDS_PER_WEEK = 7 * 86_400
_HUB_COUNT = 8
_HUB_TRIP_FRACTION = 0.6
_HUB_RADIUS_M = 120.0
_ORIGINS_PER_ROUND = 40
_MAX_ORIGIN_ROUNDS = 40
_SPEED_RATIO_RANGE = (0.6, 1.0)  # of a segment's speed limit


class Simulation(NamedTuple):
    """Simulated traces, and the true route of each."""

    trips: Trips
    routes: list[Route]


def simulate_fleet(
    model: RouteModel,
    trip_count: int,
    rng: np.random.Generator,
    *,
    noise: float = 5.0,
    interval: float = 10.0,
    metres: tuple[float, float] = (1000.0, 6000.0),
) -> Simulation:
    """Return trips that depart within one week, most of them to a few hubs.

    Args:
        model: The drivers' route choice.
        trip_count: The number of trips.
        rng: The source of all randomness.
        noise: The standard deviation of the GPS error on each axis, in metres.
        interval: The seconds between fixes.
        metres: The approximate range of straight-line distances from origin to destination.

    Raises:
        InputError: If the map has no cycle of roads.
    """
    network = model.network
    routes = []
    for end_segments in _sample_od_segments(network, trip_count, metres, rng):
        origin, destination = (
            SnappedLocation.on_segment(segment, network.segments.length[segment] * rng.random())
            for segment in end_segments
        )
        routes += RouteDistribution(model, origin, destination).sample_routes(1, rng)
    departure_offsets = np.sort(rng.integers(_SECONDS_PER_WEEK, size=trip_count))
    departures = _FIRST_DEPARTURE + departure_offsets.astype(float)

    traces = [sample_fixes(network, route, interval, rng) for route in routes]
    fix_offsets = compute_offsets([len(trace) for trace in traces])
    lon, lat, elapsed_s = np.concatenate(traces).T
    x, y = network.projection.project(lat, lon) + rng.normal(0, noise, (2, len(lat)))
    times = elapsed_s + np.repeat(departures, np.diff(fix_offsets))
    missing = np.full(len(lat), np.nan)
    fixes = Fixes(*network.projection.unproject(x, y), times, missing, missing)
    trip_ids = [f"simulated-{index + 1}" for index in range(trip_count)]
    labels = TripLabels(trip_ids, [""] * trip_count, departures)
    return Simulation(Trips(labels, fix_offsets, fixes), routes)


def sample_fixes(
    network: Network, route: Route, interval_s: float, rng: np.random.Generator
) -> Floats:
    """Return noise-free rows of lon, lat and elapsed seconds: each `interval_s`, and at the end."""
    segments = route.segments
    lengths_m = network.segments.length[segments]
    speeds = network.segments.speed[segments] * rng.uniform(*_SPEED_RATIO_RANGE, len(segments))
    cumulative_m = np.append(0, np.cumsum(lengths_m))
    cumulative_s = np.append(0, np.cumsum(lengths_m / speeds))
    start_s, end_s = np.interp(
        [route.start, cumulative_m[-2] + route.end], cumulative_m, cumulative_s
    )
    duration_s = np.ceil(end_s - start_s)
    elapsed_s = np.append(np.arange(0, duration_s, interval_s), duration_s)
    distances_m = np.interp(np.minimum(start_s + elapsed_s, end_s), cumulative_s, cumulative_m)
    steps = np.clip(cumulative_m.searchsorted(distances_m) - 1, 0, len(segments) - 1)
    lon_lat = interpolate_points(network, segments[steps], distances_m - cumulative_m[steps])
    return np.column_stack([lon_lat, elapsed_s])


def _sample_od_segments(
    network: Network,
    trip_count: int,
    distance_range_m: tuple[float, float],
    rng: np.random.Generator,
) -> Ints:
    """Return rows of an origin and a destination segment, in the largest connected component."""
    segments = find_main_component_segments(network)
    if len(segments) < 2:
        raise InputError("the map has no roads on which a car can drive round and come back")
    midpoints = network.complex_midpoints[segments]
    destinations = _sample_destinations(midpoints, trip_count, rng)
    map_width_m = float(np.ptp(network.midpoints[0]))
    origins = _sample_origins(midpoints, destinations, distance_range_m, map_width_m, rng)
    return np.column_stack([segments[origins], segments[destinations]]).astype(np.int64)


def _sample_destinations(midpoints: Array, trip_count: int, rng: np.random.Generator) -> Ints:
    """Return indices into `midpoints`, from a mixture of hubs and the uniform distribution."""
    destinations = rng.integers(len(midpoints), size=trip_count)
    ends_at_hub = rng.random(trip_count) < _HUB_TRIP_FRACTION
    trip_hubs = np.where(ends_at_hub, rng.integers(_HUB_COUNT, size=trip_count), -1)
    for hub, centre in enumerate(rng.choice(midpoints, _HUB_COUNT)):
        nearby = np.flatnonzero(np.abs(midpoints - centre) < _HUB_RADIUS_M)
        destinations[trip_hubs == hub] = rng.choice(nearby, (trip_hubs == hub).sum())
    return destinations


def _sample_origins(
    midpoints: Array,
    destinations: Ints,
    distance_range_m: tuple[float, float],
    map_width_m: float,
    rng: np.random.Generator,
) -> Ints:
    """Return indices into `midpoints`: the random candidate closest to a target distance."""
    trip_count = len(destinations)
    target_distances_m = rng.uniform(*distance_range_m, trip_count)
    tolerances_m = np.maximum(target_distances_m / 4, map_width_m / 50)
    origins = np.empty(trip_count, np.int64)
    min_errors_m = np.full(trip_count, np.inf)
    # On a large map few candidates are close enough, so some trips need more rounds.
    is_small_map = map_width_m < 2 * distance_range_m[1]
    pending = np.arange(trip_count)
    for _ in range(_MAX_ORIGIN_ROUNDS):
        candidates = rng.integers(len(midpoints), size=(len(pending), _ORIGINS_PER_ROUND))
        distances_m = np.abs(midpoints[candidates] - midpoints[destinations[pending], None])
        errors_m = np.abs(distances_m - target_distances_m[pending, None])
        is_better = errors_m.min(axis=1) < min_errors_m[pending]
        origins[pending[is_better]] = candidates[is_better, errors_m[is_better].argmin(axis=1)]
        min_errors_m[pending[is_better]] = errors_m[is_better].min(axis=1)
        pending = pending[min_errors_m[pending] > tolerances_m[pending]]
        if is_small_map or not len(pending):
            break
    return origins
