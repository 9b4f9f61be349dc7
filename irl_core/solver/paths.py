"""Single walks from a solution of the linear system: exact samples, and shortest walks."""

import math
from typing import NamedTuple

import numpy as np

from irl_core.solver.backward_solve import (
    LazySolution,
    SolveBuffers,
    build_solution,
    read_log_weight,
    read_log_weights,
    restart_solution,
    solve_to_destinations,
)
from irl_core.solver.forward_solve import WeightedStates
from irl_core.solver.numeric import Factors
from irl_core.solver.symbolic import SymbolicFactorization
from irl_core.utils.arrays import Floats, Indices, Ints
from irl_core.utils.compiled import create_int_list, expand_inline, to_int64
from irl_core.utils.jit import compile_allocating, compile_inline, compile_internal, compile_kernel

STOP = -1  # the action that ends a walk; any other action is an arc index
_UNIFORMS_PER_DRAW = 256  # part of the random stream, so changing it changes seeded samples


class Graph(NamedTuple):
    """A directed graph in forward-star (CSR) format.

    Attributes:
        first_out: (states + 1,) The arcs `first_out[a] : first_out[a + 1]` leave state `a`.
        head: (arcs,) The state that each arc enters.
        cost: (arcs,) The cost of each arc, in nats.
    """

    first_out: Indices
    head: Indices
    cost: Floats


class Walk(NamedTuple):
    """A walk from one of some origins to one of some destinations.

    Attributes:
        origin: The index of its entry in the origins.
        arcs: (steps,) Its arcs, in order.
        destination: The index of its entry in the destinations.
        log_weight: The log weights of both entries, minus the cost of `arcs`.
    """

    origin: int
    arcs: Ints
    destination: int
    log_weight: float


class ValueFunction(NamedTuple):
    """The log weight of all walks, or of the shortest, from each state to some destinations.

    Attributes:
        solution: The column `Σ Z[·, d] · weight[d]`. Reading mutates it.
        graph: The graph, with the costs that were factorised.
        destinations: Distinct states, each with the weight of stopping there.
    """

    solution: LazySolution
    graph: Graph
    destinations: WeightedStates


class PathSampler:
    """Samples and traces the walks to `destinations`, whose states must be distinct.

    Attributes:
        solution: The weight of all walks from each state to `destinations`.
        values: `solution` with the graph and `destinations`, for compiled code.
    """

    def __init__(
        self,
        graph: Graph,
        symbolic: SymbolicFactorization,
        factors: Factors,
        destinations: WeightedStates,
    ) -> None:
        self.solution = solve_to_destinations(symbolic, factors, destinations)
        self.values = ValueFunction(self.solution, graph, destinations)

    def compute_origin_log_weights(self, origins: WeightedStates) -> Floats:
        """Return the logarithm of each origin entry's term of Z, shape (entries,)."""
        return origins.log_weight + read_log_weights(self.solution, origins.state)

    def find_shortest_walks(self, states: Indices) -> tuple[Ints, Ints]:
        """Find the shortest walk from each of `states`. The factors must be max-product.

        Returns:
            The walks as a ragged array: offsets, shape (len(states) + 1,), and arcs. The row of a
            state that reaches no destination is empty.
        """
        assert self.solution.factors.max_product
        return _trace_shortest_walks(self.values, states.astype(np.int32))

    def sample_walk(self, origins: WeightedStates, rng: np.random.Generator) -> Walk:
        """Return a walk drawn with probability `weight / Z`. Z must not be zero."""
        _, graph, destinations = self.values
        origin, arcs = draw_walk(self.values, origins, rng)
        last_state = graph.head[arcs[-1]] if len(arcs) else origins.state[origin]
        destination = int(np.argmax(destinations.state == last_state))
        log_weight = origins.log_weight[origin] + destinations.log_weight[destination]
        return Walk(origin, arcs, destination, float(log_weight - graph.cost[arcs].sum()))


@expand_inline
def build_values(
    symbolic: SymbolicFactorization,
    factors: Factors,
    graph: Graph,
    destinations: WeightedStates,
    buffers: SolveBuffers,
) -> ValueFunction:
    """Return a view of `buffers`, which is valid once `solve_values` has run on an equal view."""
    return ValueFunction(build_solution(symbolic, factors, buffers, False), graph, destinations)


@compile_internal
def solve_values(values: ValueFunction) -> None:
    """Run the forward substitution of the destinations. Back substitution follows on demand."""
    restart_solution(values.solution, values.destinations, len(values.destinations.state))


@compile_inline
def read_state_value(values: ValueFunction, state: int) -> float:
    """Return `log Σ Z[state, d] · weight[d]`, which is −inf if no destination is reachable."""
    return read_log_weight(values.solution, state)


@compile_inline
def read_arc_value(values: ValueFunction, arc: int) -> float:
    """Return the log weight of the walks that start with `arc`."""
    return float(
        read_state_value(values, to_int64(values.graph.head[arc])) - values.graph.cost[arc]
    )


@compile_internal
def get_stop_value(destinations: WeightedStates, state: int) -> float:
    """Return the log weight of stopping at `state`, which is −inf unless it is a destination."""
    for entry in range(len(destinations.state)):
        if destinations.state[entry] == state:
            return float(destinations.log_weight[entry])
    return -math.inf


@compile_inline
def select_best_action(values: ValueFunction, state: int) -> int:
    """Return the action with the highest log weight. Stopping wins a tie."""
    best_action = STOP
    best_value = get_stop_value(values.destinations, state)
    for arc in range(values.graph.first_out[state], values.graph.first_out[state + 1]):
        value = read_arc_value(values, to_int64(arc))
        if value > best_value:
            best_action = arc
            best_value = value
    return best_action


@compile_allocating
def append_shortest_walk(values: ValueFunction, state: int, arcs: list[int]) -> None:
    """Follow the greedy policy of max-product `values` from `state`, and append its arcs."""
    heads = values.graph.head
    while True:
        action = select_best_action(values, state)
        if action == STOP:
            return
        arcs.append(action)
        state = to_int64(heads[action])


@compile_kernel
def _trace_shortest_walks(values: ValueFunction, states: Indices) -> tuple[Ints, Ints]:
    """Return the shortest walk from each of `states`, as offsets and arcs."""
    offsets = np.zeros(len(states) + 1, np.int64)
    arcs = create_int_list()
    for i in range(len(states)):
        append_shortest_walk(values, to_int64(states[i]), arcs)
        offsets[i + 1] = len(arcs)
    return offsets, np.array(arcs)


@compile_kernel
def draw_walk(
    values: ValueFunction, origins: WeightedStates, rng: np.random.Generator
) -> tuple[int, Ints]:
    """Draw an origin entry by the Gumbel-max trick, and then its arcs by ancestral sampling."""
    origin = 0
    max_key = -math.inf
    for entry in range(len(origins.state)):
        key = origins.log_weight[entry] + read_state_value(values, to_int64(origins.state[entry]))
        key -= math.log(-math.log(1.0 - rng.random()))
        if key > max_key:
            origin = entry
            max_key = key
    heads = values.graph.head
    state = to_int64(origins.state[origin])
    arcs = create_int_list()
    uniforms = np.empty(_UNIFORMS_PER_DRAW)
    while True:
        for i in range(_UNIFORMS_PER_DRAW):
            uniforms[i] = rng.random()
        for uniform in uniforms:
            action = _sample_action(values, state, uniform)
            if action == STOP:
                return origin, np.array(arcs)
            arcs.append(action)
            state = to_int64(heads[action])


@compile_inline
def _sample_action(values: ValueFunction, state: int, uniform: float) -> int:
    """Return an arc or `STOP` by inverse transform sampling.

    For the solution `x`, `P(a→b) = M[a, b] · x[b] / x[a]` and `P(stop at a) = weight[a] / x[a]`.
    If rounding leaves their sum below `uniform`, the likeliest action is taken.
    """
    log_normalizer = read_state_value(values, state)
    best_action = STOP
    best_probability = math.exp(get_stop_value(values.destinations, state) - log_normalizer)
    uniform -= best_probability
    if uniform < 0:
        return STOP
    for arc in range(values.graph.first_out[state], values.graph.first_out[state + 1]):
        probability = math.exp(read_arc_value(values, to_int64(arc)) - log_normalizer)
        uniform -= probability
        if uniform < 0:
            return arc
        if probability > best_probability:
            best_action = arc
            best_probability = probability
    return best_action
