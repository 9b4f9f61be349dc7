"""The running summary of a hypothesis's route: sums over all its steps, and the most recent ones.

`route` is a `ROUTE_DTYPE` record throughout.
"""

import math
from typing import NamedTuple

import numpy as np

from irl_core.matching.driven_route import MAX_BRIDGE_M
from irl_core.matching.graph import SearchGraph
from irl_core.matching.lattice import NO_BREAK, Lattice
from irl_core.matching.observations import compute_norm
from irl_core.matching.online.state import COMPONENT_COUNT, MAX_RECENT_STEPS
from irl_core.matching.results import BreakReason
from irl_core.matching.u_turns import JUNCTION_TOLERANCE_M
from irl_core.network.network import Turns
from irl_core.utils.arrays import Array, Floats, Indices
from irl_core.utils.jit import compile_internal

_TICKS_PER_SECOND = 8  # entry times are rounded to this, so that they compress well


class RouteMeasures(NamedTuple):
    """What a route's summary sums, and how much of its end is kept step by step."""

    turns: Turns
    turn_costs: tuple[Floats, Floats]  # of each component; infinite into a closed segment
    open_turn_costs: tuple[Floats, Floats]  # without closures
    segment_costs: Floats  # of the main component
    # A step takes `segment_seconds[period, segment] * profile_factors[hour, its profile]`.
    segment_seconds: Array
    segment_profile: Indices
    profile_factors: Floats
    history_m: float
    history_s: float


@compile_internal
def extend_route(
    graph: SearchGraph,
    measures: RouteMeasures,
    lattice: Lattice,
    observations: Array,
    hypothesis: np.record,
    start_time: float,
    route: np.record,
) -> None:
    """Extend `route` from the predecessor of `hypothesis`. Without one, `route` must be zero."""
    observation = observations[hypothesis.observation_index]
    arrival_s = observation.start_time - start_time
    if hypothesis.backpointer < 0:
        _start_route(graph, measures, hypothesis, observation, arrival_s, route)
    else:
        previous = observations[lattice.hypotheses[hypothesis.backpointer].observation_index]
        if hypothesis.break_reason == NO_BREAK:
            departure_s = previous.end_time - start_time
            _append_path(graph, measures, lattice, hypothesis, departure_s, arrival_s, route)
        elif _is_stationary(route):  # the vehicle was parked, and its trip starts here
            _start_route(graph, measures, hypothesis, observation, arrival_s, route)
        else:
            bridge_m = observation.trace_distance_m - previous.trace_distance_m
            _append_bridge(graph, measures, hypothesis, bridge_m, arrival_s, route)
    route.offset_m = hypothesis.offset_m
    if _is_stationary(route):  # the first segment counts as entered when the vehicle moves off
        route.entry_seconds[0] = observation.end_time - start_time
    distance_m = compute_norm(observation.x - route.origin_x, observation.y - route.origin_y)
    route.max_distance_m = max(route.max_distance_m, distance_m)


@compile_internal
def _is_stationary(route: np.record) -> bool:
    is_on_origin = route.step_count == 1 and route.states[0] == route.origin_state
    return bool(is_on_origin and route.offset_m <= route.origin_offset_m)


@compile_internal
def _start_route(
    graph: SearchGraph,
    measures: RouteMeasures,
    hypothesis: np.record,
    observation: np.record,
    entry_s: float,
    route: np.record,
) -> None:
    """Make the segment of `hypothesis` the only step of a route that has no turn."""
    route.origin_state = route.piece_state = hypothesis.state
    route.origin_x = observation.x
    route.origin_y = observation.y
    route.origin_offset_m = hypothesis.offset_m
    route.max_distance_m = route.driven_m = route.free_flow_s = route.driving_s = 0.0
    route.step_count = 0
    _append_step(graph, measures, hypothesis.state, entry_s, route)


@compile_internal
def _append_path(
    graph: SearchGraph,
    measures: RouteMeasures,
    lattice: Lattice,
    hypothesis: np.record,
    departure_s: float,
    arrival_s: float,
    route: np.record,
) -> None:
    """Append the transition into `hypothesis`, with entry times interpolated by distance."""
    start = hypothesis.path_start
    path = lattice.path_states[start : start + hypothesis.path_length]  # in reverse order
    tail = route.states[route.step_count - 1]
    position_m = max(graph.states[tail].length_m - route.offset_m, 0.0)
    total_m = position_m + hypothesis.offset_m
    for index in range(1, len(path)):
        total_m += graph.states[path[index]].length_m
    for index in range(len(path) - 1, -1, -1):
        head = path[index]
        length_m = graph.states[head].length_m
        _add_turn_costs(graph, measures, tail, head, route)
        is_u_turn = graph.reverse_segment[graph.states[tail].segment] == graph.states[head].segment
        if is_u_turn and (index == 0 or index == len(path) - 1):
            # As in `u_turns.compute_step_extents`, the apex is the farthest observed point.
            outbound_m = route.offset_m if index == len(path) - 1 else 0.0
            inbound_m = length_m - hypothesis.offset_m if index == 0 else 0.0
            undriven_m = length_m - max(outbound_m, inbound_m)
            if undriven_m > JUNCTION_TOLERANCE_M:
                _subtract_undriven(graph, measures, tail, undriven_m, route)
                _subtract_undriven(graph, measures, head, undriven_m, route)
        fraction = position_m / total_m if total_m > 0 else 1.0
        entry_s = departure_s + fraction * (arrival_s - departure_s)
        _append_step(graph, measures, head, entry_s, route)
        position_m += length_m
        tail = head


@compile_internal
def _append_bridge(
    graph: SearchGraph,
    measures: RouteMeasures,
    hypothesis: np.record,
    bridge_m: float,
    entry_s: float,
    route: np.record,
) -> None:
    """Start a new piece at `hypothesis`, `bridge_m` along the trace from the end of `route`."""
    tail = route.states[route.step_count - 1]
    _subtract_undriven(graph, measures, tail, graph.states[tail].length_m - route.offset_m, route)
    _subtract_undriven(graph, measures, hypothesis.state, hypothesis.offset_m, route)
    route.length_correction_m += bridge_m
    route.cost_correction += graph.median_cost_per_m * bridge_m
    if hypothesis.break_reason == BreakReason.GAP.value or bridge_m > MAX_BRIDGE_M:
        route.has_gap = True
    _start_piece(graph, measures, hypothesis.state, route)
    _append_step(graph, measures, hypothesis.state, entry_s, route)


@compile_internal
def _add_turn_costs(
    graph: SearchGraph, measures: RouteMeasures, tail: int, head: int, route: np.record
) -> None:
    """Add the costs of the turn between two states. A banned turn starts a new piece instead."""
    for turn in range(measures.turns.first_out[tail], measures.turns.first_out[tail + 1]):
        if measures.turns.head[turn] == head:
            is_closed = measures.turn_costs[0][turn] == math.inf
            turn_costs = measures.open_turn_costs if is_closed else measures.turn_costs
            route.has_closed_step |= is_closed
            for component in range(COMPONENT_COUNT):
                route.costs[component] += turn_costs[component][turn]
                route.piece_costs[component] += turn_costs[component][turn]
            return
    _start_piece(graph, measures, head, route)


@compile_internal
def _start_piece(graph: SearchGraph, measures: RouteMeasures, state: int, route: np.record) -> None:
    route.piece_state = state
    for component in range(COMPONENT_COUNT):
        route.piece_costs[component] = 0.0
    route.cost_correction += measures.segment_costs[graph.states[state].segment]


@compile_internal
def _subtract_undriven(
    graph: SearchGraph, measures: RouteMeasures, state: int, undriven_m: float, route: np.record
) -> None:
    fraction = undriven_m / graph.states[state].length_m
    route.length_correction_m -= undriven_m
    route.cost_correction -= fraction * measures.segment_costs[graph.states[state].segment]


@compile_internal
def _append_step(
    graph: SearchGraph, measures: RouteMeasures, state: int, entry_s: float, route: np.record
) -> None:
    if route.step_count == MAX_RECENT_STEPS:
        _drop_oldest_step(route)
    route.states[route.step_count] = state
    route.entry_seconds[route.step_count] = np.rint(entry_s * _TICKS_PER_SECOND) / _TICKS_PER_SECOND
    route.step_count += 1
    length_m = graph.states[state].length_m
    route.driven_m += length_m
    route.free_flow_s += length_m * graph.states[state].seconds_per_m
    segment = graph.states[state].segment
    factor = measures.profile_factors[route.hour_index, measures.segment_profile[segment]]
    route.driving_s += factor * measures.segment_seconds[route.period_index, segment]


@compile_internal
def _drop_oldest_step(route: np.record) -> None:
    route.step_count -= 1
    for step in range(route.step_count):
        route.states[step] = route.states[step + 1]
        route.entry_seconds[step] = route.entry_seconds[step + 1]
    route.states[route.step_count] = 0
    route.entry_seconds[route.step_count] = 0.0


@compile_internal
def trim_route(graph: SearchGraph, min_end_m: float, min_entry_s: float, route: np.record) -> None:
    """Drop the oldest steps, and the entry times, that precede both limits.

    `min_end_m` is on the scale of `driven_m`. The last entry before `min_entry_s` is kept.
    """
    end_m = route.driven_m
    for step in range(1, route.step_count):
        end_m -= graph.states[route.states[step]].length_m
        if route.entry_seconds[step] <= min_entry_s:
            route.entry_seconds[step - 1] = math.nan
    while route.step_count > 1 and end_m < min_end_m and math.isnan(route.entry_seconds[0]):
        end_m += graph.states[route.states[1]].length_m
        _drop_oldest_step(route)
