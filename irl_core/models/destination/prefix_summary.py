"""Summaries of trips so far: one record each, whose size does not grow with the trip."""

import math
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np

from irl_core.matching.results import MAX_CURRENT_POSITIONS
from irl_core.models.destination.prefix_posterior import PartialTrip
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.travel_time import TravelTimes
from irl_core.trips.context import TripContext
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Array, Floats, Indices, Ints
from irl_core.utils.jit import compile_internal, compile_kernel

LOOKBACK_DISTANCES_M = 200.0, 500.0, 1000.0, 1500.0
LOOKBACK_DURATIONS_S = 30.0, 60.0, 180.0
MAX_COMPONENTS = 2  # of a route model: the main one, and one for outliers
_MIN_DURATION_S = 5.0

# Lengths and times count the whole of the first and the current segment.
PREFIX_DTYPE = np.dtype(
    [
        ("origin_segment", np.int32),
        ("piece_segment", np.int32),  # the first segment of the last sub-matching
        ("current_segment", np.int32),
        ("offset_m", np.float64),  # along `current_segment`
        ("current_states", np.int32, (MAX_CURRENT_POSITIONS,)),  # best first, padded with -1
        ("current_log_probabilities", np.float64, (MAX_CURRENT_POSITIONS,)),
        ("route_costs", np.float64, (MAX_COMPONENTS,)),  # of all turns, under each component
        ("piece_costs", np.float64, (MAX_COMPONENTS,)),  # of the last sub-matching's turns
        ("driven_m", np.float64),
        ("free_flow_s", np.float64),  # at the speed limits
        ("driving_s", np.float64),  # at the fleet's learned times
        ("elapsed_s", np.float64),  # NaN without times
        ("lookback_segments", np.int32, (len(LOOKBACK_DISTANCES_M),)),  # or the origin
        ("segment_elapsed_s", np.float64),  # since the current segment was entered, or NaN
        ("recent_speeds", np.float64, (len(LOOKBACK_DURATIONS_S),)),  # in m/s, or NaN
        ("is_off_map", np.bool_),  # as in `PartialTrip`
        ("off_map_position", np.complex128),  # NaN unless the vehicle has left the map
    ],
    align=True,
)
_DEFAULT_PREFIX = np.zeros(1, PREFIX_DTYPE)
_DEFAULT_PREFIX["current_states"] = -1
for _name in ("elapsed_s", "segment_elapsed_s", "recent_speeds", "off_map_position"):
    _DEFAULT_PREFIX[_name] = np.nan


class PrefixSteps(NamedTuple):
    """The route steps of some prefixes. Prefix `i` has those at `offsets[i]:offsets[i + 1]`."""

    offsets: Ints
    segment: Indices
    turn: Indices  # into each step, or -1 at the start of a sub-matching
    entry_seconds: Floats  # since departure, or NaN
    elapsed_s: Floats  # for each prefix; NaN without times

    def get_pieces(self, index: int) -> Routes:
        """Return the sub-matchings of one prefix."""
        steps = slice(self.offsets[index], self.offsets[index + 1])
        turns = self.turn[steps]
        return Routes(np.append(np.flatnonzero(turns < 0), len(turns)), self.segment[steps], turns)


class _StepValues(NamedTuple):
    length_m: Floats
    free_flow_s: Floats
    driving_s: Floats
    turn_costs: Floats  # shape (MAX_COMPONENTS, steps); unspecified where the turn is -1


def allocate_prefixes(count: int) -> Array:
    """Return `count` records of untimed trips on the map, with no current states."""
    return _DEFAULT_PREFIX.repeat(count)


def summarize_trips(
    travel_times: TravelTimes,
    trips: Sequence[PartialTrip],
    contexts: Sequence[TripContext],
    route_models: Sequence[RouteModel],
) -> Array:
    """Return a `PREFIX_DTYPE` record for each of `trips`, of which there must be at least one."""
    entry_seconds = [
        np.full(len(trip.pieces.turn), np.nan) if trip.entry_seconds is None else trip.entry_seconds
        for trip in trips
    ]
    steps = PrefixSteps(
        offsets=np.array([0, *accumulate(map(len, entry_seconds))]),
        segment=np.concatenate([trip.pieces.segment for trip in trips]),
        turn=np.concatenate([trip.pieces.turn for trip in trips]),
        entry_seconds=np.concatenate(entry_seconds, dtype=float),
        elapsed_s=np.array([trip.elapsed_s for trip in trips], float),
    )
    prefixes = summarize_steps(travel_times, steps, contexts, route_models)
    states = prefixes["current_states"]
    log_probabilities = prefixes["current_log_probabilities"]
    for row, trip in enumerate(trips):
        state_count = len(trip.current.state)
        states[row, :state_count] = trip.current.state
        log_probabilities[row, :state_count] = trip.current.log_weight
        if trip.off_map_position is not None:
            prefixes["off_map_position"][row] = trip.off_map_position
    prefixes["offset_m"] = [trip.offset_m for trip in trips]
    prefixes["is_off_map"] = [trip.is_off_map for trip in trips]
    return prefixes


def summarize_steps(
    travel_times: TravelTimes,
    steps: PrefixSteps,
    contexts: Sequence[TripContext],
    route_models: Sequence[RouteModel],
) -> Array:
    """Return the records of at least one vehicle, each certainly halfway along its last segment."""
    network = route_models[0].network
    values = _StepValues(
        length_m=network.segments.length.take(steps.segment),
        free_flow_s=network.travel_time.take(steps.segment),
        driving_s=travel_times.compute_step_seconds(contexts, steps.offsets, steps.segment),
        turn_costs=np.zeros((MAX_COMPONENTS, len(steps.segment))),
    )
    stop_row = 0
    for _, group in groupby(route_models, id):
        [model, *others] = group
        start = steps.offsets[stop_row]
        stop_row += 1 + len(others)
        stop = steps.offsets[stop_row]
        for index, component in enumerate(model.components):
            values.turn_costs[index, start:stop] = component.costs.turn.take(steps.turn[start:stop])
    prefixes = allocate_prefixes(len(contexts))
    _fill_prefixes(prefixes, steps, values, network.turns.head)
    return prefixes


@compile_internal
def fill_recent_motion(
    prefix: Any, segments: Indices, end_m: Floats, entry_seconds: Floats
) -> None:
    """Write the lookback segments, the recent speeds and `segment_elapsed_s` of one record.

    Its `driven_m` and `elapsed_s` must be set. The arrays describe the last steps of the trip,
    which must be all steps, or else cover the longest lookback distance and duration without
    the first one, whose start counts as 0 m.

    Args:
        end_m: The distance driven at the end of each step.
        entry_seconds: The time since departure at the start of each step, or NaN.
    """
    last_step = len(segments) - 1
    step = last_step
    for i in range(len(LOOKBACK_DISTANCES_M)):
        while step > 0 and end_m[step - 1] >= prefix.driven_m - LOOKBACK_DISTANCES_M[i]:
            step -= 1
        prefix.lookback_segments[i] = segments[step]

    prefix.segment_elapsed_s = prefix.elapsed_s - entry_seconds[last_step]
    # Stored trips have no fixes, so the vehicle counts as halfway along its segment.
    position_m = (prefix.driven_m + (end_m[last_step - 1] if last_step else 0.0)) / 2
    for i in range(len(LOOKBACK_DURATIONS_S)):
        duration_s = min(LOOKBACK_DURATIONS_S[i], max(prefix.elapsed_s, _MIN_DURATION_S))
        target_s = prefix.elapsed_s - duration_s
        known_s = prefix.elapsed_s
        known_m = position_m
        for step in range(last_step, -1, -1):  # linear interpolation between the timed entries
            entry_s = entry_seconds[step]
            if not entry_s <= prefix.elapsed_s:
                continue
            entry_m = end_m[step - 1] if step else 0.0
            if entry_s <= target_s:
                known_m += (entry_m - known_m) * (known_s - target_s) / (known_s - entry_s)
                break
            known_s = entry_s
            known_m = entry_m
        is_timed = prefix.elapsed_s >= 0
        prefix.recent_speeds[i] = (position_m - known_m) / duration_s if is_timed else math.nan


@compile_kernel
def _fill_prefixes(
    prefixes: Array, steps: PrefixSteps, values: _StepValues, turn_head: Indices
) -> None:
    """Accumulate each prefix's steps in its record, which starts as `allocate_prefixes` made it."""
    end_m = np.empty(len(steps.segment))
    for row in range(len(prefixes)):
        prefix = prefixes[row]
        start = steps.offsets[row]
        stop = steps.offsets[row + 1]
        for step in range(start, stop):
            prefix.driven_m += values.length_m[step]
            prefix.free_flow_s += values.free_flow_s[step]
            prefix.driving_s += values.driving_s[step]
            end_m[step] = prefix.driven_m
            if steps.turn[step] < 0:
                prefix.piece_segment = steps.segment[step]
            for component in range(MAX_COMPONENTS):
                if steps.turn[step] < 0:
                    prefix.piece_costs[component] = 0
                else:
                    prefix.piece_costs[component] += values.turn_costs[component, step]
                    prefix.route_costs[component] += values.turn_costs[component, step]
        last_turn = steps.turn[stop - 1]
        prefix.origin_segment = steps.segment[start]
        prefix.current_segment = steps.segment[stop - 1]
        prefix.current_states[0] = (
            turn_head[last_turn] if last_turn >= 0 else prefix.current_segment
        )
        prefix.offset_m = values.length_m[stop - 1] / 2
        prefix.elapsed_s = steps.elapsed_s[row]
        fill_recent_motion(
            prefix, steps.segment[start:stop], end_m[start:stop], steps.entry_seconds[start:stop]
        )
