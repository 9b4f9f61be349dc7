"""The corridor of an origin-destination pair: the states that its walks are likely to visit.

A state's expected number of visits is `Z[o, s] · Z[s, d] / Z[o, d]`. Both solutions are lazy, so a
corridor costs time in proportion to its own size, and not to that of the graph.
"""

from typing import NamedTuple

import numpy as np

from irl_core.solver.backward_solve import LazySolution, read_log_weight
from irl_core.solver.paths import Graph
from irl_core.utils.arrays import Bools, Floats, Indices
from irl_core.utils.jit import compile_kernel


class Corridor(NamedTuple):
    """A set of states, with the origin first.

    Attributes:
        states: (corridor states,)
        log_forward: (corridor states,) `log Z[o, s]`.
        log_backward: (corridor states,) `log Z[s, d]`.
    """

    states: Indices
    log_forward: Floats
    log_backward: Floats


def find_corridor(
    graph: Graph, origin: int, forward: LazySolution, backward: LazySolution, min_visits: float
) -> Corridor:
    """Return the states that `origin` reaches through states with at least `min_visits` visits.

    Args:
        graph: The graph. Its costs are not read.
        origin: The state at which the walks start. It must reach the destination.
        forward: The result of `solve_from_origins` for `origin`.
        backward: The result of `solve_to_destinations`.
        min_visits: The threshold on the expected number of visits.
    """
    state_count = len(graph.first_out) - 1
    buffers = Corridor(np.empty(state_count, np.int32), *np.empty((2, state_count)))
    buffers.states[0] = origin
    is_seen = np.zeros(state_count, bool)
    size = _flood_fill(graph, forward, backward, np.log(min_visits), is_seen, buffers)
    return Corridor(
        buffers.states[:size].copy(),
        buffers.log_forward[:size].copy(),
        buffers.log_backward[:size].copy(),
    )


@compile_kernel
def _flood_fill(
    graph: Graph,
    forward: LazySolution,
    backward: LazySolution,
    min_log_visits: float,
    is_seen: Bools,
    corridor: Corridor,
) -> int:
    """Breadth-first search from `corridor.states[0]`, with `corridor` as its queue.

    Returns:
        The number of states written.
    """
    origin = corridor.states[0]
    is_seen[origin] = True
    corridor.log_forward[0] = read_log_weight(forward, origin)
    corridor.log_backward[0] = read_log_weight(backward, origin)
    min_log_product = min_log_visits + corridor.log_backward[0]
    size = 1
    cursor = 0
    while cursor < size:
        state = corridor.states[cursor]
        cursor += 1
        for arc in range(graph.first_out[state], graph.first_out[state + 1]):
            head = graph.head[arc]
            if is_seen[head]:
                continue
            is_seen[head] = True
            log_forward = read_log_weight(forward, head)
            log_backward = read_log_weight(backward, head)
            if log_forward + log_backward >= min_log_product:
                corridor.states[size] = head
                corridor.log_forward[size] = log_forward
                corridor.log_backward[size] = log_backward
                size += 1
    return size
