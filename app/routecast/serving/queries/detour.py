"""The parts of `/v1/likelihood` that compare a trip with the expected route, in metres and time."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NotRequired

import numpy as np

from irl_core.errors import NoRouteError
from irl_core.matching.comparison import Divergence, find_divergence
from irl_core.matching.driven_route import DrivenRoute
from irl_core.matching.u_turns import StepExtents, build_piece_lines
from irl_core.models.fleet_model import FleetModel
from irl_core.models.route_choice.detours import DetourStatistics
from irl_core.models.route_choice.distribution import RouteDistribution
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.route_choice.snapping import SnappedLocation, SnappedLocations, Waypoint
from irl_core.models.route_choice.top_routes import find_top_routes
from irl_core.models.travel_time import Contexts
from irl_core.network.geometry import Paths
from irl_core.network.network import Network, get_street_names
from irl_core.trips.context import TripContext
from irl_core.utils.arrays import Array, Floats, compute_row_indices
from routecast.serving.closures import compute_delays
from routecast.serving.resolver import Conditions
from routecast.serving.responses import LatLon, Path

_ARRIVAL_TOLERANCE_M = 30.0  # a vehicle this close to its target, on the same road, has arrived


class Detour(LatLon):
    """`segment`, `lat` and `lon` locate the most surprising turn."""

    extra_m: float
    driven_m: float
    expected_m: float
    driven_s: float | None
    expected_s: float
    street: str | None
    start: LatLon
    segment: str
    expected_route: NotRequired[Path]


def describe_detour(
    model: FleetModel,
    conditions: Conditions,
    route: DrivenRoute,
    segment_ids: Sequence[str],
    statistics: DetourStatistics,
    target_s: float,
    *,
    with_geometry: bool,
) -> Detour:
    """Return the comparison of a connected trip with its expected route.

    `segment_ids` are those of `route`.
    A trip in progress is `target_s` seconds from its target. Its expected length and time are those
    of the same progress, and its expected route leads to the target.
    """
    network = model.network
    expected_segments = statistics.expected_segments
    end_m = route.extents.end_m.item(-1)
    if statistics.target is not None:
        point = np.argmax(statistics.target.segment == expected_segments[-1])
        end_m = statistics.target.offset_m.item(point)
    divergence = Divergence._make(
        find_divergence(
            network.segments.length,
            route.pieces,
            route.extents,
            statistics.surprisals,
            expected_segments,
            end_m,
        )
    )
    offsets = np.array([0, len(expected_segments)])
    measures = model.travel_times.measure_steps(
        network,
        conditions.context,
        (offsets, expected_segments, divergence.fractions),
        compute_delays(model, conditions.route_model),
    )
    expected_s = measures.quantiles_s.item(1, 0) - target_s

    diverging_segments = route.pieces.segment[
        divergence.first_step : divergence.surprising_step + 1
    ]
    turn_point = _get_start_point(network, diverging_segments.item(-1))
    extra_m = round(statistics.extra_length_m, 1)
    driven_m = round(route.length_m, 1)
    detour: Detour = {
        "extra_m": extra_m,
        "driven_m": driven_m,
        "expected_m": max(round(driven_m - extra_m, 1), 0.0),
        "driven_s": None if math.isnan(route.elapsed_s) else round(route.elapsed_s, 1),
        "expected_s": max(round(expected_s, 1), 0.0),
        "street": find_street_name(network, diverging_segments),
        "start": _get_start_point(network, diverging_segments.item(0)),
        "segment": segment_ids[divergence.surprising_step],
        "lat": turn_point["lat"],
        "lon": turn_point["lon"],
    }
    if with_geometry:
        extents = StepExtents(divergence.start_m, divergence.end_m)
        _, points = build_piece_lines(network, offsets, expected_segments, extents)
        detour["expected_route"] = {
            "segments": network.format_segment_ids(expected_segments),
            "geometry": {"type": "LineString", "coordinates": points.tolist()},
            "length_m": round(float((extents.end_m - extents.start_m).sum()), 2),
        }
    return detour


def predict_remaining_times(
    model: FleetModel,
    conditions: Conditions,
    route: DrivenRoute,
    target: SnappedLocation,
    waypoints: Sequence[Waypoint],
) -> Floats:
    """Return the lower, median and upper seconds to each of `waypoints` from the one before.

    The first is snapped as `target`, and is reached from the end of `route`. The result has shape
    (len(waypoints), 3). Raises NoRouteError if a waypoint is unreachable.
    """
    network = model.network
    context, route_model = conditions
    states = route.pieces.compute_states(network)
    targets = SnappedLocations.from_locations([target])
    times_s = predict_times_to_targets(
        model, route_model, context, states[-1:], route.extents.end_m[-1:], targets
    )
    if math.isnan(times_s[0, 0]):
        raise NoRouteError("no legal route leads from the origin to the destination")
    if len(waypoints) == 1:
        return times_s
    legs = [
        RouteDistribution.from_waypoints(route_model, *ends).find_top_routes(1)[0][:3]
        for ends in pairwise(waypoints)
    ]
    delays_s = compute_delays(model, route_model)
    measures = model.travel_times.measure_paths(
        network, context, Paths.from_extents(legs), delays_s
    )
    return np.vstack([times_s, measures.quantiles_s.T])


def predict_times_to_targets(
    model: FleetModel,
    route_model: RouteModel,
    contexts: Contexts,
    states: Array,
    offsets_m: Floats,
    targets: SnappedLocations,
) -> Floats:
    """Return the lower, median and upper seconds from each vehicle to its target.

    Vehicle `i` is `offsets_m[i]` into the segment of `states[i]`. The result has shape
    (vehicles, 3). It is 0 for a vehicle that has arrived, and NaN if the target is unreachable.
    """
    network = model.network
    batch = find_top_routes(route_model, SnappedLocations.on_states(states, offsets_m), targets)
    if not isinstance(contexts, TripContext):
        contexts = [contexts[index] for index in batch.pair.tolist()]
    delays_s = compute_delays(model, route_model)
    measures = model.travel_times.measure_paths(network, contexts, batch.paths, delays_s)
    times_s = np.full((len(states), 3), np.nan)
    times_s[batch.pair] = measures.quantiles_s.T

    vehicles = compute_row_indices(targets.offsets)
    points = slice(targets.offsets[0], targets.offsets[-1])
    is_on_segment = targets.segment[points] == network.turns.state_segment[states[vehicles]]
    distances_m = np.abs(targets.offset_m[points] - offsets_m[vehicles]) + targets.snap_cost[points]
    times_s[vehicles[is_on_segment & (distances_m <= _ARRIVAL_TOLERANCE_M)]] = 0
    return times_s


def find_street_name(network: Network, segments: Array) -> str | None:
    """Return the name of the first of `segments` that has one."""
    return next(filter(None, get_street_names(network, segments)), None)


def _get_start_point(network: Network, segment: int) -> LatLon:
    shapes = network.shapes
    point_index = shapes.offsets.item(segment)
    return {"lat": shapes.lat.item(point_index), "lon": shapes.lon.item(point_index)}
