"""A* search under per-query costs, with the exact cost-to-go under the base costs as potential.

This is the CH-potentials technique: one factorisation serves queries whose costs all differ.
"""

import heapq
import math

import numpy as np

from irl_core.solver.backward_solve import LazySolution, read_log_weight
from irl_core.solver.paths import Graph
from irl_core.utils.arrays import Floats, Indices, Ints
from irl_core.utils.jit import compile_internal, compile_kernel


@compile_kernel
def find_shortest_walk(
    potential: LazySolution,
    graph: Graph,
    origin: int,
    destinations: Indices,
    extra_costs: Floats,
    normalize_locally: bool,
) -> Ints:
    """A* search, as Dijkstra's algorithm on reduced costs.

    Args:
        potential: The max-product solution to `destinations` under `graph.cost`.
        graph: The graph, with the base costs.
        origin: The state in which the walk starts.
        destinations: The states in which it may end.
        extra_costs: (arcs,) A non-negative addition to each arc's cost.
        normalize_locally: Use `−log P(arc)` as the base cost, for the policy that takes the arcs
            of a state with `P(arc) ∝ exp(−reduced cost)`.

    Returns:
        The arcs of the shortest walk, which are none if no destination is reachable.
    """
    no_arc = np.int64(-1)
    predecessor_arc = {no_arc: no_arc}  # by settled state; Numba infers the type from this entry
    queue = [(0.0, np.int64(origin), no_arc)]
    while queue:
        distance, state, incoming_arc = heapq.heappop(queue)
        if state in predecessor_arc:
            continue
        predecessor_arc[state] = incoming_arc
        if state in destinations:
            reversed_arcs = []
            while predecessor_arc[state] >= 0:
                reversed_arcs.append(predecessor_arc[state])
                state = np.searchsorted(graph.first_out, predecessor_arc[state], "right") - 1
            return np.array(reversed_arcs[::-1], np.int64)
        outgoing_arcs = range(graph.first_out[state], graph.first_out[state + 1])
        log_normalizer = 0.0
        if normalize_locally:
            normalizer = 0.0
            for arc in outgoing_arcs:
                normalizer += math.exp(-_compute_reduced_cost(potential, graph, state, arc))
            log_normalizer = math.log(normalizer)
        for arc in outgoing_arcs:
            reduced_cost = _compute_reduced_cost(potential, graph, state, arc)
            cost = reduced_cost + extra_costs[arc] + log_normalizer
            if cost < math.inf:
                heapq.heappush(queue, (distance + cost, np.int64(graph.head[arc]), np.int64(arc)))
    return np.empty(0, np.int64)


@compile_internal
def _compute_reduced_cost(potential: LazySolution, graph: Graph, tail: np.int64, arc: int) -> float:
    """Return `cost(arc) + cost_to_go(head) − cost_to_go(tail)`, which is 0 on a shortest walk."""
    tail_value = read_log_weight(potential, int(tail))
    return float(graph.cost[arc] + tail_value - read_log_weight(potential, graph.head[arc]))
