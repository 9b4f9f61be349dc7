"""The comparison of a driven trip with the main component's least-cost routes."""

from typing import NamedTuple

import numpy as np

from irl_core.models.route_choice.kernel_model import (
    MAIN_COMPONENT,
    MAX_PRODUCT,
    EndStates,
    KernelModel,
    Roads,
    build_end_states,
    get_values,
)
from irl_core.network.features import Costs
from irl_core.solver import ValueFunction, append_shortest_walk, solve_values
from irl_core.utils.arrays import Floats, Indices
from irl_core.utils.compiled import create_int_list, expand_inline, to_int64
from irl_core.utils.jit import compile_allocating, compile_internal

# Turning round after a pick-up and looking for the door are no detour, so the core of a complete
# route choice omits this much at each end.
_MAX_MARGIN_M = 600.0
_MAX_MARGIN_FRACTION = 0.15
_COST_TOLERANCE = 1e-6  # in nats
_MIN_LENGTH_M = 1e-9


class DrivenSteps(NamedTuple):
    """The steps of one or more `DrivenRoute`s. All arrays have shape (step_count,)."""

    segment: Indices
    turn: Indices  # into the step, or -1 at the start of a piece
    start_m: Floats
    end_m: Floats
    bridge_m: Floats  # the length of any bridge before the step


class Totals(NamedTuple):
    """The cost, in the main component, and the length of some steps."""

    cost: float
    length_m: float


class StepValues(NamedTuple):
    """The steps of one trip. A correction is what a step adds to a sum over whole segments.

    It is the value of any bridge before the step, less the undriven parts of both segments.
    """

    state: Indices
    turn: Indices
    cost: Floats  # of the turn and the whole segment
    length_m: Floats
    cost_correction: Floats
    length_correction_m: Floats


class Comparison(NamedTuple):
    """A range of steps beside the least-cost route that makes the same progress."""

    best_turns: list[int]  # from the first step to the destination
    best: Totals
    excess: Totals  # of the driven steps over `best`


@compile_allocating
def build_step_values(
    roads: Roads, costs: Costs, steps: DrivenSteps, start: int, stop: int
) -> StepValues:
    """Return the values of the steps `start:stop`. A bridge has their mean cost per metre."""
    count = stop - start
    columns = np.zeros((4, count))
    states = np.empty(count, np.int32)
    values = StepValues(
        states, steps.turn[start:stop], columns[0], columns[1], columns[2], columns[3]
    )
    total_cost = total_length_m = 0.0
    for segment in steps.segment[start:stop]:
        total_cost += costs.segment[segment]
        total_length_m += roads.length_m[segment]
    bridge_cost_per_m = total_cost / max(total_length_m, _MIN_LENGTH_M)
    for index in range(count):
        step = start + index
        segment = steps.segment[step]
        turn = steps.turn[step]
        length_m = roads.length_m[segment]
        states[index] = roads.turns.head[turn] if turn >= 0 else segment
        values.cost[index] = costs.turn[turn] if turn >= 0 else costs.segment[segment]
        values.length_m[index] = length_m
        cost_per_m = costs.segment[segment] / max(length_m, _MIN_LENGTH_M)
        if index > 0:
            values.length_correction_m[index] += steps.bridge_m[step] - steps.start_m[step]
            values.cost_correction[index] += bridge_cost_per_m * steps.bridge_m[step]
            values.cost_correction[index] -= cost_per_m * steps.start_m[step]
        if index + 1 < count:
            values.length_correction_m[index + 1] -= length_m - steps.end_m[step]
            values.cost_correction[index + 1] -= cost_per_m * (length_m - steps.end_m[step])
    return values


@compile_allocating
def build_segment_ends(model: KernelModel, state: int) -> EndStates:
    """Return all states of the segment of `state`, each with weight 1."""
    segments = model.roads.turns.state_segment[state : state + 1]
    return build_end_states(model, segments, np.zeros((len(model.mixture.log_weights), 1)))


@compile_allocating
def measure_shortest_walk(
    roads: Roads, values: ValueFunction, state: int
) -> tuple[list[int], Totals]:
    """Return the turns of the shortest walk from `state`, and its totals after that state."""
    turns = create_int_list()
    append_shortest_walk(values, state, turns)
    cost = length_m = 0.0
    for turn in turns:
        cost += values.graph.cost[turn]
        length_m += roads.length_m[roads.successors.segment[turn]]
    return turns, Totals(cost, length_m)


@compile_allocating
def compare_steps(
    model: KernelModel, steps: StepValues, first: int, last: int, ends: EndStates
) -> Comparison:
    """Compare the steps after `first` up to `last` by their progress to `ends`."""
    values = get_values(model, MAIN_COMPONENT, MAX_PRODUCT, ends)
    solve_values(values)
    best_turns, whole = measure_shortest_walk(model.roads, values, to_int64(steps.state[first]))
    _, remaining = measure_shortest_walk(model.roads, values, to_int64(steps.state[last]))
    best = Totals(whole.cost - remaining.cost, whole.length_m - remaining.length_m)
    cost = length_m = 0.0
    for step in range(first + 1, last + 1):
        cost += steps.cost[step]
        length_m += steps.length_m[step]
        is_corrected = steps.cost_correction[step] != 0 or steps.length_correction_m[step] != 0
        # A U-turn that the least-cost route makes too would be as short on that route.
        if is_corrected and to_int64(steps.turn[step]) not in best_turns:
            cost += steps.cost_correction[step]
            length_m += steps.length_correction_m[step]
    return Comparison(best_turns, best, Totals(cost - best.cost, length_m - best.length_m))


@expand_inline
def measure_core_excess(
    model: KernelModel, steps: StepValues, first: int, last: int, excess: Totals
) -> Totals:
    """Return the excess of a complete route choice without its margins.

    It is the whole `excess` if that is negligible, or if no legal route joins what is left.
    """
    if excess.cost <= _COST_TOLERANCE:
        return excess
    core_first, core_last = _find_core_steps(steps, first, last)
    ends = build_segment_ends(model, to_int64(steps.state[core_last]))
    core = compare_steps(model, steps, core_first, core_last, ends)
    first_segment = model.roads.turns.state_segment[steps.state[core_first]]
    return core.excess if core.best_turns or first_segment == ends.state[0] else excess


@compile_internal
def _find_core_steps(steps: StepValues, first: int, last: int) -> tuple[int, int]:
    """Return the steps in which the first margin ends and the last margin starts."""
    total_m = 0.0
    for step in range(first, last + 1):
        total_m += max(steps.length_m[step] + steps.length_correction_m[step], 0.0)
    margin_m = min(_MAX_MARGIN_M, _MAX_MARGIN_FRACTION * total_m)
    core_first = core_last = first
    cumulative_m = 0.0
    for step in range(first, last):
        cumulative_m += max(steps.length_m[step] + steps.length_correction_m[step], 0.0)
        core_first += cumulative_m < margin_m
        core_last += cumulative_m < total_m - margin_m
    return core_first, core_last
