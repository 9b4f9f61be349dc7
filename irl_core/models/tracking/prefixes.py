"""Conversion of tracked trips to the destination model's input."""

import math

import numpy as np

from irl_core.matching.online.state import MAX_RECENT_STEPS, get_last_states
from irl_core.matching.results import Status
from irl_core.matching.trace_ends import classify_trace_end
from irl_core.models.destination.prefix_summary import allocate_prefixes, fill_recent_motion
from irl_core.models.tracking.tracker import TrackedTrips
from irl_core.network.network import Network
from irl_core.utils.arrays import Array, Floats, Indices
from irl_core.utils.jit import compile_kernel


def build_prefixes(network: Network, trips: TrackedTrips) -> Array:
    """Return a `PREFIX_DTYPE` record for each of `trips`, which must all have a route."""
    routes, positions, _ = trips.matches
    state_segment = network.turns.state_segment
    prefixes: Array = allocate_prefixes(len(routes))
    prefixes["origin_segment"] = state_segment[routes["origin_state"]]
    prefixes["piece_segment"] = state_segment[routes["piece_state"]]
    prefixes["current_segment"] = state_segment[get_last_states(routes)]
    prefixes["route_costs"] = routes["costs"]
    for name in ("offset_m", "piece_costs", "driven_m", "free_flow_s", "driving_s"):
        prefixes[name] = routes[name]

    order = np.argsort(positions["probability"] <= 0, axis=1, kind="stable")
    positions = np.take_along_axis(positions, order, axis=1)
    is_possible = positions["probability"] > 0
    prefixes["current_states"] = np.where(is_possible, positions["state"], -1)
    prefixes["current_log_probabilities"] = np.log(
        np.where(is_possible, positions["probability"], 1)
    )

    last_fixes = trips.tracks.get_recent_fixes()
    prefixes["elapsed_s"] = last_fixes["time"] - trips.tracks.headers["start_time"]
    routes = routes.copy()
    routes["entry_seconds"][prefixes["elapsed_s"] == 0] = math.nan  # one fix shows no motion
    _fill_recent_motions(prefixes, routes, state_segment, network.segments.length)
    _classify_positions(network, trips, prefixes)
    return prefixes


def _classify_positions(network: Network, trips: TrackedTrips, prefixes: Array) -> None:
    """Set `is_off_map` and `off_map_position` of the vehicles whose last fix is not matched."""
    outcomes = trips.matches.outcomes
    last_fixes = trips.tracks.get_recent_fixes()
    previous_fixes = trips.tracks.get_recent_fixes(1)
    for row in np.flatnonzero(outcomes["last_status"] != Status.MATCHED).tolist():
        outcome, previous, last = outcomes[row], previous_fixes[row], last_fixes[row]
        positions = np.array(
            [
                complex(outcome["matched_x"], outcome["matched_y"]),
                complex(previous["x"], previous["y"]),
                complex(last["x"], last["y"]),
            ]
        )
        _, is_off_map, has_left_map = classify_trace_end(
            network, positions, last["time"] - previous["time"], outcome["last_status"]
        )
        prefixes["is_off_map"][row] = is_off_map
        if has_left_map:
            prefixes["off_map_position"][row] = positions[-1]


@compile_kernel
def _fill_recent_motions(
    prefixes: Array, routes: Array, state_segment: Indices, lengths_m: Floats
) -> None:
    """Apply `fill_recent_motion` to each route's recent steps.

    An untimed copy of the oldest one comes first, and stands for the rest of the trip.
    """
    segments = np.empty(MAX_RECENT_STEPS + 1, np.int32)
    end_m = np.empty(MAX_RECENT_STEPS + 1)
    entry_seconds = np.full(MAX_RECENT_STEPS + 1, math.nan)
    for row in range(len(routes)):
        route = routes[row]
        prefix = prefixes[row]
        count = route.step_count + 1
        end_m[count - 1] = route.driven_m
        for step in range(count - 1, 0, -1):
            segments[step] = state_segment[route.states[step - 1]]
            end_m[step - 1] = end_m[step] - lengths_m[segments[step]]
            # Entry times are rounded, possibly to after the last fix.
            entry_seconds[step] = np.minimum(route.entry_seconds[step - 1], prefix.elapsed_s)
        segments[0] = segments[1]
        fill_recent_motion(prefix, segments[:count], end_m[:count], entry_seconds[:count])
