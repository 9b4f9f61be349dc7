"""The remaining time and the detour score of tracked vehicles whose destination is booked."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from irl_core.errors import NoRouteError, NoSegmentError, RoutecastError
from irl_core.matching.online.state import get_last_states
from irl_core.models.fleet_model import FleetModel
from irl_core.models.route_choice.detours import is_round_trip_shape
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.route_choice.progress import measure_to_go, score_progress
from irl_core.models.route_choice.snap_candidates import MAX_SNAP_DISTANCE_M
from irl_core.models.route_choice.snapping import (
    SnappedLocations,
    Waypoint,
    snap_locations,
)
from irl_core.models.tracking.tracker import TrackedTrips, group_by_model
from irl_core.network.geometry import interpolate_points
from irl_core.network.network import Network
from irl_core.trips.context import TripContext
from irl_core.utils.arrays import Array, Floats
from routecast.serving.queries.detour import predict_times_to_targets
from routecast.serving.queries.likelihood import DetourStatus


class TripProgress(NamedTuple):
    """The same values as `/v1/likelihood` gives for the whole trip so far."""

    remaining_s: list[float]  # the lower, median and upper quantile
    detour_score: float | None
    detour_status: DetourStatus


def measure_progress(
    model: FleetModel,
    trips: TrackedTrips,
    contexts: Sequence[TripContext],
    destinations: Sequence[Waypoint | None],
) -> dict[int, TripProgress | RoutecastError]:
    """Return the result for each row of `trips` that has a destination."""
    waypoints = {row: item for row, item in enumerate(destinations) if item is not None}
    if not waypoints:
        return {}
    targets = snap_locations(
        model.network, list(waypoints.values()), is_end=True, use_fallback_radius=True
    )
    is_on_map = np.diff(targets.offsets) > 0
    rows = np.array(list(waypoints))
    message = f"destination: more than {MAX_SNAP_DISTANCE_M:.0f} m from any road of the map"
    results: dict[int, TripProgress | RoutecastError] = {
        row: NoSegmentError(message) for row in rows[~is_on_map].tolist()
    }
    targets = targets.take(np.flatnonzero(is_on_map))
    rows = rows[is_on_map]
    for route_model, indices in group_by_model([trips.route_models[row] for row in rows]):
        group_rows = rows[indices].tolist()
        group_results = _assess_group(
            model,
            route_model,
            trips.matches.routes[group_rows],
            [contexts[row] for row in group_rows],
            targets.take(indices),
        )
        results.update(zip(group_rows, group_results, strict=True))
    return results


def _assess_group(
    model: FleetModel,
    route_model: RouteModel,
    routes: Array,
    contexts: Sequence[TripContext],
    targets: SnappedLocations,
) -> list[TripProgress | RoutecastError]:
    """Return a result for each of `routes`, which share `route_model`."""
    network = model.network
    states = get_last_states(routes)
    origin_states = routes["origin_state"]
    times_s = predict_times_to_targets(
        model, route_model, contexts, states, routes["offset_m"].copy(), targets
    )
    from_origin, from_current = measure_to_go(route_model, origin_states, states, targets)
    origin_lengths_m = network.segments.length[network.turns.state_segment[origin_states]]
    driven_m = routes["driven_m"] + routes["length_correction_m"] - origin_lengths_m
    driven_costs = routes["costs"][:, 0] + routes["cost_correction"]
    with np.errstate(invalid="ignore"):  # an unreachable target's row is not used
        scores = score_progress(
            model.detour_calibrator, from_origin, from_current, driven_costs, driven_m
        )
        best_m = from_origin.length_m - from_current.length_m
        is_round_trip = is_round_trip_shape(
            driven_m - best_m,
            np.maximum(best_m, 0),
            routes["max_distance_m"],
            _measure_target_distances(network, routes, targets),
        )

    results: list[TripProgress | RoutecastError] = []
    is_unscorable = routes["has_gap"] | ~np.isfinite(from_origin.log_z) | ~np.isfinite(scores)
    is_reachable = np.isfinite(times_s).all(axis=1)
    for row, remaining_s in enumerate(times_s.round(1).tolist()):
        if not is_reachable[row]:
            results.append(NoRouteError("destination: no legal route leads there from the vehicle"))
        elif is_unscorable[row]:
            results.append(TripProgress(remaining_s, None, "unscorable"))
        elif is_round_trip[row]:
            results.append(TripProgress(remaining_s, None, "round_trip"))
        else:
            results.append(TripProgress(remaining_s, float(scores[row]), "scored"))
    return results


def _measure_target_distances(network: Network, routes: Array, targets: SnappedLocations) -> Floats:
    """Return the straight-line metres from each route's origin to the last point of its target."""
    indices = targets.offsets[1:] - 1
    points = interpolate_points(network, targets.segment[indices], targets.offset_m[indices])
    x, y = network.projection.project(points[:, 1].copy(), points[:, 0].copy())
    return np.asarray(np.hypot(x - routes["origin_x"], y - routes["origin_y"]))
