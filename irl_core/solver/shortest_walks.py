"""All walks by increasing cost, cycles included: a deviation algorithm for the k shortest walks.

Every walk shares a prefix with a shorter one, or with its origin's empty walk, takes another
action, and then continues optimally. So each walk that leaves the queue adds its deviations to it.
"""

import heapq
import math
from typing import NamedTuple

import numpy as np

from irl_core.solver.forward_solve import WeightedStates
from irl_core.solver.paths import (
    STOP,
    ValueFunction,
    append_shortest_walk,
    get_stop_value,
    read_arc_value,
    read_state_value,
)
from irl_core.utils.arrays import Bools, Ints
from irl_core.utils.compiled import create_int_list, expand_inline, to_int64
from irl_core.utils.jit import compile_allocating

_NO_ACTION = -2


class WalkQueue(NamedTuple):
    """The state of an enumeration. It exists only in compiled code.

    Attributes:
        candidates: A binary heap of queued walks. Each is its cost, the index of its parent in
            `walks`, the length of their common prefix, and the deviating action.
        walks: The origin entry and the arcs of each origin's empty walk, and of each popped walk.
    """

    candidates: list[tuple[float, int, int, int]]
    walks: list[tuple[int, Ints]]


@compile_allocating
def create_walk_queue(values: ValueFunction, origins: WeightedStates, may_stop: Bools) -> WalkQueue:
    """Return the queue of all walks from `origins`. `values` must be max-product.

    Where `may_stop`, of shape (entries,), is false, an origin's walks have at least one arc.
    """
    no_arcs = np.empty(0, np.int64)
    candidates = [(0.0, 0, 0, 0) for _ in range(0)]
    walks = [(origin, no_arcs) for origin in range(len(origins.state))]
    queue = WalkQueue(candidates, walks)
    for origin in range(len(origins.state)):
        prefix = -origins.log_weight[origin], to_int64(0), to_int64(origins.state[origin])
        _push_deviations(values, queue, origin, prefix, _NO_ACTION if may_stop[origin] else STOP)
    return queue


@expand_inline
def peek_log_weight(queue: WalkQueue) -> float:
    """Return the log weight of the next walk, or −inf if there is none."""
    return -queue.candidates[0][0] if queue.candidates else -math.inf


@compile_allocating
def pop_walk(values: ValueFunction, queue: WalkQueue) -> tuple[int, Ints]:
    """Remove the shortest walk from `queue`, and return its origin entry and its arcs."""
    cost, parent, prefix_length, action = heapq.heappop(queue.candidates)
    origin, parent_arcs = queue.walks[parent]
    if action == STOP:
        return origin, parent_arcs[:prefix_length]
    arcs = create_int_list()
    for step in range(prefix_length):
        arcs.append(parent_arcs[step])
    arcs.append(action)
    state = to_int64(values.graph.head[action])
    append_shortest_walk(values, state, arcs)
    queue.walks.append((origin, np.array(arcs)))
    prefix = cost + read_state_value(values, state), prefix_length + 1, state
    _push_deviations(values, queue, len(queue.walks) - 1, prefix, to_int64(STOP))
    return queue.walks[-1]


@compile_allocating
def _push_deviations(
    values: ValueFunction,
    queue: WalkQueue,
    walk: int,
    prefix: tuple[float, int, int],
    last_action: int,
) -> None:
    """Queue each feasible action that `queue.walks[walk]` does not take after `prefix`.

    `prefix` is its cost, its number of arcs and its last state. At the walk's end, `last_action`
    counts as taken.
    """
    _, (first_out, heads, arc_costs), destinations = values
    _, arcs = queue.walks[walk]
    prefix_cost, prefix_length, state = prefix
    for step in range(prefix_length, len(arcs) + 1):
        taken_action = arcs[step] if step < len(arcs) else last_action
        end_arc = to_int64(first_out[state + 1])
        for arc in range(to_int64(first_out[state]), end_arc + 1):  # `end_arc` stands for stopping
            action = arc if arc < end_arc else STOP
            if action == taken_action:
                continue
            value = (
                get_stop_value(destinations, state)
                if action == STOP
                else read_arc_value(values, arc)
            )
            if prefix_cost - value < math.inf:
                heapq.heappush(queue.candidates, (prefix_cost - value, walk, step, action))
        if step < len(arcs):
            prefix_cost += arc_costs[taken_action]
            state = to_int64(heads[taken_action])
