"""The kernel that draws exact samples of the routes of one origin-destination pair."""

import math

import numpy as np

from irl_core.models.route_choice.kernel_model import SUM_PRODUCT, KernelModel, get_values
from irl_core.models.route_choice.pair_ends import (
    PairEnds,
    build_segments,
    compute_walk_log_joints,
    flatten_routes,
    list_end_states,
    merge_walks,
)
from irl_core.solver import (
    Graph,
    ValueFunction,
    WeightedStates,
    draw_walk,
    get_stop_value,
    solve_values,
)
from irl_core.trips.routes import Routes, find_turns
from irl_core.utils.arrays import Array, Floats, Ints
from irl_core.utils.compiled import create_int_list, to_int64
from irl_core.utils.jit import compile_allocating, compile_internal, compile_kernel


@compile_kernel
def sample_component_routes(
    model: KernelModel,
    pair: PairEnds,
    log_z: Floats,
    component: int,
    route_count: int,
    rng: np.random.Generator,
) -> tuple[Array, ...]:
    """Return `route_count` samples of one component, as `flatten_routes` does."""
    turns = model.roads.turns
    ends = list_end_states(model, pair, to_int64(-1))
    values = get_values(model, component, SUM_PRODUCT, ends)
    solve_values(values)
    entry_points, entry_turns, entries = _list_first_turns(values.graph, pair, component)
    routes = []
    for _ in range(route_count):
        point = _sample_route_without_turn(values, pair, component, log_z[component], rng.random())
        walk_turns = np.empty(0, np.int64)
        if point < 0:
            entry, later_turns = draw_walk(values, entries, rng)
            point = entry_points[entry]
            walk_turns = np.empty(len(later_turns) + 1, np.int64)
            walk_turns[0] = entry_turns[entry]
            for step, turn in enumerate(later_turns):
                walk_turns[step + 1] = turn
        steps = build_segments(turns, pair.origin.segment[point], walk_turns)
        steps[0] = pair.origin.segment[point]
        offsets = np.array([0, len(steps)])
        walks = Routes(offsets, steps, find_turns(turns, offsets, steps))
        log_joints = compute_walk_log_joints(model, pair, log_z, walks)
        routes.append(merge_walks(turns, pair.origin, pair.destination, walks, log_joints))
    return flatten_routes(routes, len(log_z))


@compile_allocating
def _list_first_turns(
    graph: Graph, pair: PairEnds, component: int
) -> tuple[list[int], Ints, WeightedStates]:
    """Return for each turn out of the origin: its point, itself, and the state that it enters."""
    points = create_int_list()
    turns = create_int_list()
    for point, state in enumerate(pair.origin.segment):
        for turn in range(graph.first_out[state], graph.first_out[state + 1]):
            points.append(point)
            turns.append(turn)
    entries = WeightedStates(np.empty(len(turns), np.int32), np.empty(len(turns)))
    for entry, turn in enumerate(turns):
        entries.state[entry] = graph.head[turn]
        entries.log_weight[entry] = -pair.origin_costs[component, points[entry]] - graph.cost[turn]
    return points, np.array(turns), entries


@compile_internal
def _sample_route_without_turn(
    values: ValueFunction, pair: PairEnds, component: int, log_z: float, uniform: float
) -> int:
    """Inverse transform sampling: return such a route's origin point, or -1 for any other route."""
    for point in range(len(pair.may_stop)):
        if pair.may_stop[point]:
            log_weight = get_stop_value(values.destinations, to_int64(pair.origin.segment[point]))
            uniform -= math.exp(log_weight - pair.origin_costs[component, point] - log_z)
            if uniform < 0:
                return point
    return -1
