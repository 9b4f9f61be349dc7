"""The constraints that keep the sum over all walks finite.

The weight `w` of all cycles that leave a state and first return to it is `1 − 1 / Z[s, s]`. The
sum converges exactly if `w < 1` at every state, and `log w` is convex in the costs. The states of
one cheap loop all reach 1 together, so one constraint for each such loop is enough.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from irl_core.solver import (
    Corridor,
    Factors,
    ODPairs,
    WeightedStates,
    compute_expected_counts,
    find_corridor,
    read_log_weights,
    solve_from_origins,
    solve_to_destinations,
)
from irl_core.training.estimation.design import Design
from irl_core.utils.arrays import Array, Floats, Ints, concatenate_ranges, sum_by_group

_MIN_CYCLE_VISITS = 1e-11  # for the gradient, as a fraction of the visits to the state itself
_MIN_RETURN_WEIGHT = 1e-6  # below it, `log w` is mostly rounding error, and far from binding
_MIN_RETURN_COUNT = 4.0  # `Z[s, s] − 1` of a state that is worth a constraint
_MIN_LOOP_VISITS = 0.2  # of a state that is reported as part of a loop, as the same fraction


class CycleWeight(NamedTuple):
    """The first-return weight `w` of one state."""

    log_weight: float
    turns: Ints  # those of the cycles
    turn_counts: Floats  # their expected counts in one cycle: minus the gradient of `log_weight`


def compute_cycle_weight(
    design: Design, factors: Factors, turn_costs: Floats, state: int
) -> CycleWeight:
    """Return the first-return weight of `state`, given the `factors` of `turn_costs`."""
    corridor = _find_cycle_corridor(design, factors, state)
    log_z = corridor.log_backward[0]
    weight = -np.expm1(-log_z)
    if weight < _MIN_RETURN_WEIGHT:
        return CycleWeight(float(np.log(_MIN_RETURN_WEIGHT)), np.empty(0, np.int64), np.empty(0))
    turns, tails, heads = list_inner_turns(design, corridor.states)
    log_products = corridor.log_forward[tails] - turn_costs[turns] + corridor.log_backward[heads]
    return CycleWeight(float(np.log(weight)), turns, np.exp(log_products - 2 * log_z) / weight)


def find_cheapest_cycle(
    design: Design,
    factors: Factors,
    known_states: Sequence[int],
    min_return_count: float = _MIN_RETURN_COUNT,
) -> int | None:
    """Return the state with the most returns that avoid `known_states`, if it has enough."""
    no_states = np.empty(0, np.int32)
    no_pairs = ODPairs.from_states(no_states, no_states)
    # The barrier's gradient gives `M[a, b] · Z[b, a]`, whose sum over `b` is `Z[a, a] − 1`.
    counts = compute_expected_counts(design.symbolic, factors, no_pairs, np.empty(0), barrier=1.0)
    network = design.network
    return_counts = sum_by_group(network.turns.tail, counts.arc_counts, network.state_count)
    for state in known_states:
        corridor = _find_cycle_corridor(design, factors, state)
        return_counts[corridor.states] -= _compute_visits(corridor)
    state = int(np.argmax(return_counts))
    return state if return_counts[state] > min_return_count else None


def list_cycle_segments(design: Design, factors: Factors, state: int) -> Array:
    """Return the segments that the cycles through `state` mostly use, starting with its own."""
    corridor = _find_cycle_corridor(design, factors, state)
    visits = _compute_visits(corridor)
    states = corridor.states[visits >= _MIN_LOOP_VISITS * visits[0]]
    return np.array(list(dict.fromkeys(design.network.turns.state_segment[states])))


def list_inner_turns(design: Design, states: Array) -> tuple[Ints, Ints, Ints]:
    """Return the turns between distinct `states`, and their tails and heads as indices of those."""
    first_out = design.graph.first_out
    out_degrees = first_out[states + 1] - first_out[states]
    turns = concatenate_ranges(first_out[states], out_degrees)
    tails = np.repeat(np.arange(len(states)), out_degrees)
    state_indices = np.full(design.network.state_count, -1, np.int32)
    state_indices[states] = np.arange(len(states))
    heads = state_indices[design.graph.head[turns]].astype(np.int64)
    is_inner = heads >= 0
    return turns[is_inner], tails[is_inner], heads[is_inner]


def _find_cycle_corridor(design: Design, factors: Factors, state: int) -> Corridor:
    endpoint = WeightedStates.from_states(state)
    forward = solve_from_origins(design.symbolic, factors, endpoint)
    backward = solve_to_destinations(design.symbolic, factors, endpoint)
    z = np.exp(read_log_weights(backward, endpoint.state)[0])
    return find_corridor(design.graph, state, forward, backward, _MIN_CYCLE_VISITS * z)


def _compute_visits(corridor: Corridor) -> Floats:
    log_visits: Floats = corridor.log_forward + corridor.log_backward - corridor.log_backward[0]
    return np.exp(log_visits)
