"""The least-cost routes of the main component, for pairs that share destinations."""

import math

import numpy as np

from irl_core.models.route_choice.kernel_model import (
    MAIN_COMPONENT,
    MAX_PRODUCT,
    KernelModel,
    get_values,
)
from irl_core.models.route_choice.pair_ends import (
    PairEnds,
    build_pair_ends,
    get_location,
    list_end_states,
)
from irl_core.models.route_choice.snapping import SnappedLocations
from irl_core.network.geometry import Paths
from irl_core.solver import (
    STOP,
    ValueFunction,
    get_stop_value,
    read_arc_value,
    select_best_action,
    solve_values,
)
from irl_core.utils.arrays import Array, Ints
from irl_core.utils.compiled import (
    bisect_left,
    create_int_list,
    expand_inline,
    find_index,
    to_int64,
)
from irl_core.utils.jit import compile_inline, compile_kernel


def find_shortest_paths(
    model: KernelModel,
    origins: SnappedLocations,
    destinations: SnappedLocations,
    origin_indices: Ints,
    destination_indices: Ints,
) -> tuple[Ints, Paths]:
    """Return the indices of the connected pairs, and the least-cost route of each.

    Pair `i` joins the locations `origin_indices[i]` and `destination_indices[i]`. Consecutive pairs
    with one destination share its solve.
    """
    pairs = np.array([origin_indices, destination_indices], np.int64)
    connected, *columns = _trace_paths(model, origins, destinations, pairs)
    return connected, Paths(*columns)


@compile_kernel
def _trace_paths(
    model: KernelModel, origins: SnappedLocations, destinations: SnappedLocations, pairs: Ints
) -> tuple[Array, ...]:
    """Take each pair's best first action, and then follow the greedy policy.

    Returns the indices of the connected pairs, and the fields of their `Paths`.
    """
    state_segment = model.roads.turns.state_segment
    connected = np.empty(pairs.shape[1], np.int64)
    start_m = np.empty(len(connected))
    end_m = np.empty(len(connected))
    offsets = np.zeros(len(connected) + 1, np.int64)
    states = create_int_list()
    path_count = first_path = 0  # the paths from `first_path` on lead to the current destination
    for index in range(len(connected)):
        origin = get_location(origins, pairs[0, index])
        destination = get_location(destinations, pairs[1, index])
        pair = build_pair_ends(model, origin, destination)
        values = get_values(
            model, MAIN_COMPONENT, MAX_PRODUCT, list_end_states(model, pair, to_int64(-1))
        )
        if index == 0 or pairs[1, index] != pairs[1, index - 1]:
            solve_values(values)
            first_path = path_count
        point, action = _select_first_action(values, pair)
        if point < 0:
            continue
        states.append(origin.segment[point])
        earlier_offsets = offsets[first_path : path_count + 1]
        _append_states(values, action, states, earlier_offsets, model.buffers[1].values)
        end_point = find_index(destination.segment, state_segment[states[-1]])
        start_m[path_count] = origin.offset_m[point]
        end_m[path_count] = destination.offset_m[end_point]
        if action == STOP:
            end_m[path_count] = max(start_m[path_count], end_m[path_count])
        connected[path_count] = index
        path_count += 1
        offsets[path_count] = len(states)
    segments = np.empty(len(states), np.int32)
    for step, state in enumerate(states):
        segments[step] = state_segment[state]
    paths = offsets[: path_count + 1], segments, start_m[:path_count], end_m[:path_count]
    return (connected[:path_count], *paths)


@expand_inline
def _append_states(
    values: ValueFunction, action: int, states: list[int], offsets: Ints, state_steps: Ints
) -> None:
    """Append the states that `action` and then the greedy policy enter.

    Paths to one destination form a tree. So on meeting an earlier one, the rest is copied from it.

    Args:
        offsets: The ranges in `states` of the earlier paths to the same destination.
        state_steps: (states,) A sparse set: an index of each state in `states`, or any other value.
    """
    while action != STOP:
        state = to_int64(values.graph.head[action])
        step = state_steps[state]
        if offsets[0] < step < offsets[-1] and states[step] == state:
            next_path = bisect_left(offsets, step, to_int64(0), len(offsets))
            if offsets[next_path] > step:  # a path's first state may not have been free to stop
                for shared_step in range(step, offsets[next_path]):
                    states.append(states[shared_step])
                return
        state_steps[state] = len(states)
        states.append(state)
        action = select_best_action(values, state)


@compile_inline
def _select_first_action(values: ValueFunction, pair: PairEnds) -> tuple[int, int]:
    """Return the origin point and the first action of the least-cost route, or -1 for the point."""
    first_out = values.graph.first_out
    best_point = -1
    best_action = STOP
    best_value = -math.inf
    for point in range(len(pair.may_stop)):
        state = to_int64(pair.origin.segment[point])
        cost = pair.origin_costs[0, point]
        if pair.may_stop[point] and get_stop_value(values.destinations, state) - cost > best_value:
            best_point = point
            best_action = STOP
            best_value = get_stop_value(values.destinations, state) - cost
        for turn in range(first_out[state], first_out[state + 1]):
            value = read_arc_value(values, to_int64(turn)) - cost
            if value > best_value:
                best_point = point
                best_action = turn
                best_value = value
    return best_point, best_action
