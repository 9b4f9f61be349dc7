"""Saved routes under a route model that may differ from the last update's.

A new model version, context class or set of closures changes the costs of turns, but a state holds
only their sum. What is carried over is the route's surprisal: its cost plus log Z between its ends.
"""

import math
import zlib

import numpy as np

from irl_core.matching.online.state import (
    COMPONENT_COUNT,
    MAX_RECENT_STEPS,
    Tracks,
    get_last_states,
)
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.solver import ODPairs, WeightedStateSets, compute_log_partitions
from irl_core.utils.arrays import Array, Bools, Floats, Ints
from irl_core.utils.object_cache import cache_by_identity


def record_cost_scale(route_model: RouteModel, tracks: Tracks) -> None:
    """Save what `rebase_costs` needs in the next update, for routes summed under `route_model`."""
    headers = tracks.headers
    routes = tracks.routes[:, 0]
    is_open = routes["has_closed_step"] | has_closed_segment(route_model, routes)
    open_model = route_model.without_closures or route_model
    for model, mask in ((route_model, ~is_open), (open_model, is_open)):
        rows = np.flatnonzero(mask)
        headers["log_partitions"][rows] = _compute_route_partitions(model, routes[rows])
        headers["cost_checksum"][rows] = _get_cost_checksum(model)


def rebase_costs(route_model: RouteModel, tracks: Tracks) -> None:
    """Shift the costs of each beam so that its first route's surprisal holds in `route_model`."""
    rows = np.flatnonzero(tracks.headers["cost_checksum"] != _get_cost_checksum(route_model))
    routes = tracks.routes[rows]
    log_partitions = _compute_route_partitions(route_model, routes[:, 0])
    shifts = np.nan_to_num(tracks.headers["log_partitions"][rows] - log_partitions)
    route_shifts = shifts[:, None] * (routes["step_count"] > 0)[..., None]
    is_one_piece = routes["piece_costs"] == routes["costs"]
    tracks.routes["costs"][rows] += route_shifts
    tracks.routes["piece_costs"][rows] += route_shifts * is_one_piece


def has_closed_segment(route_model: RouteModel, routes: Array) -> Bools:
    """Return whether the origin or a recent step of each of `routes` is closed."""
    if route_model.closed is None:
        return np.zeros(len(routes), bool)
    state_segment = route_model.network.turns.state_segment
    is_step = np.arange(MAX_RECENT_STEPS) < routes["step_count"][:, None]
    is_closed = route_model.closed[state_segment[routes["states"]]]
    is_closed |= route_model.closed[state_segment[routes["origin_state"]], None]
    return np.asarray((is_closed & is_step).any(axis=1))


def mark_closed_steps(route_model: RouteModel, tracks: Tracks, rows: Ints) -> None:
    """Set `has_closed_step` of the beams in `rows` that contradict the closures of `route_model`.

    Older steps are not saved. One of them is closed if new closures cut a route off its origin.
    """
    flags = tracks.routes["has_closed_step"]
    if route_model.closed is None or not route_model.closed.any():
        flags[rows] = False
        return
    flags[rows[has_closed_segment(route_model, tracks.routes[rows, 0])]] = True
    headers = tracks.headers[rows]
    was_connected = ~np.isnan(headers["log_partitions"][:, 0])
    rows = rows[was_connected & (headers["cost_checksum"] != _get_cost_checksum(route_model))]
    rows = rows[(tracks.headers["beam_size"][rows] > 0) & ~flags[rows, 0]]
    log_partitions = _compute_route_partitions(route_model, tracks.routes[rows, 0])
    flags[rows[np.isnan(log_partitions[:, 0])]] = True


def _compute_route_partitions(route_model: RouteModel, routes: Array) -> Floats:
    """Return log Z between the ends of each of `routes`, shape (routes, COMPONENT_COUNT).

    It is NaN for a route without steps, or if no walk joins its ends.
    """
    log_partitions = np.full((len(routes), COMPONENT_COUNT), math.nan)
    rows = np.flatnonzero(routes["step_count"] > 0)
    if not len(rows):
        return log_partitions
    pairs = ODPairs(
        WeightedStateSets.from_states(routes["origin_state"][rows]),
        WeightedStateSets.from_states(get_last_states(routes)[rows]),
        np.arange(len(rows)),
        np.arange(len(rows)),
    )
    columns = [
        compute_log_partitions(route_model.symbolic, component.factors, pairs)
        for component in route_model.components
    ]
    log_partitions[rows] = np.column_stack(columns)
    return np.where(log_partitions > -math.inf, log_partitions, math.nan)


@cache_by_identity
def _get_cost_checksum(route_model: RouteModel) -> int:
    """Return the CRC-32 of all turn costs, which is the same in every process."""
    checksum = 0
    for component in route_model.components:
        checksum = zlib.crc32(np.ascontiguousarray(component.costs.turn).data, checksum)
    return checksum
