"""The kernel that computes the likelihood and the detour statistics of driven trips."""

import math
from typing import NamedTuple

import numpy as np

from irl_core.models.route_choice.anomaly import compute_anomaly_score
from irl_core.models.route_choice.kernel_model import EndStates, KernelModel, build_end_states
from irl_core.models.route_choice.likelihood import Leg, Likelihood, compute_likelihood
from irl_core.models.route_choice.pair_ends import compute_point_costs, get_location
from irl_core.models.route_choice.route_comparison import (
    DrivenSteps,
    StepValues,
    Totals,
    build_segment_ends,
    build_step_values,
    compare_steps,
    measure_core_excess,
)
from irl_core.models.route_choice.snapping import SnappedLocation, SnappedLocations
from irl_core.utils.arrays import Floats, Indices, Ints
from irl_core.utils.compiled import create_int_list, expand_inline, to_int64
from irl_core.utils.jit import compile_allocating, compile_kernel


class TripQueries(NamedTuple):
    """Driven trips. Trip `i` has the steps `step_offsets[i]:step_offsets[i + 1]`."""

    step_offsets: Ints
    steps: DrivenSteps
    stop_counts: Ints  # the number of stops that each step visits
    targets: SnappedLocations  # of each trip's last leg; a complete trip's has no points


class _Choice(NamedTuple):
    """One route choice, from the origin or a stop to the next stop, the end or the target."""

    best_surprisal: float  # of the least-cost route, for the same progress
    best_length_m: float
    excess: Totals
    core_excess: Totals


@compile_kernel
def score_trip_batch(
    model: KernelModel, queries: TripQueries
) -> tuple[Floats, Floats, Ints, Indices]:
    """Score each trip.

    Returns:
        A row for each trip with the first five fields of `DetourStatistics`; the surprisal of each
        step; and the trips' expected segments, as offsets and values.
    """
    trip_count = len(queries.step_offsets) - 1
    totals = np.zeros((trip_count, 5))
    surprisals = np.zeros(len(queries.stop_counts))
    expected_offsets = np.zeros(trip_count + 1, np.int64)
    expected = create_int_list()
    for trip in range(trip_count):
        start = queries.step_offsets[trip]
        stop = queries.step_offsets[trip + 1]
        steps = build_step_values(model.roads, model.mixture.costs[0], queries.steps, start, stop)
        target = get_location(queries.targets, trip)
        scored_legs = []
        for leg in _split_into_legs(steps.turn, queries.stop_counts[start:stop], target):
            if leg.is_complete:
                ends = build_segment_ends(model, to_int64(steps.state[leg.last_step]))
            else:
                ends = build_target_ends(model, target)
            likelihood = compute_likelihood(
                model, steps.state, steps.turn, leg, ends, surprisals[start:stop]
            )
            totals[trip, 0] += likelihood.log_probability
            totals[trip, 1] += likelihood.stop_surprisal
            scored_legs.append((leg, ends, likelihood))
        choices = _compare_choices(model, steps, scored_legs, expected)
        totals[trip, 2], totals[trip, 3], totals[trip, 4] = _combine_choices(choices)
        expected_offsets[trip + 1] = len(expected)
    expected_segments = np.empty(len(expected), np.int32)
    for step, segment in enumerate(expected):
        expected_segments[step] = segment
    return totals, surprisals, expected_offsets, expected_segments


@compile_allocating
def build_target_ends(model: KernelModel, target: SnappedLocation) -> EndStates:
    """Return the states on which a trip to `target` may end."""
    is_end = len(target.segment) >= 0  # a literal would compile the callee again
    costs = compute_point_costs(model, target, is_end)
    return build_end_states(model, target.segment, costs)


@compile_allocating
def _split_into_legs(turns: Indices, stop_counts: Ints, target: SnappedLocation) -> list[Leg]:
    """Split one trip between its pieces and at its stops."""
    legs = []
    first_step = choice_step = to_int64(0)
    for step in range(len(turns)):
        is_last = step == len(turns) - 1
        ends_piece = is_last or turns[step + 1] < 0
        for index in range(stop_counts[step] + ends_piece):
            is_stop = index < stop_counts[step]
            is_complete = is_stop or not is_last or len(target.segment) == 0
            legs.append(Leg(first_step, step, choice_step, is_complete))
            first_step = step if is_stop else step + 1
            choice_step = step if is_stop else choice_step
    return legs


@expand_inline
def _compare_choices(
    model: KernelModel,
    steps: StepValues,
    legs: list[tuple[Leg, EndStates, Likelihood]],
    expected: list[int],
) -> list[_Choice]:
    """Compare each route choice of a trip, and append its least-cost route to `expected`.

    Legs that a bridge joins are one choice, so a gap hides no detour. If no legal route joins them,
    each is a choice of its own.
    """
    state_segment = model.roads.turns.state_segment
    turn_segment = model.roads.successors.segment
    choices: list[_Choice] = []
    first_index = 0
    for last_index in range(len(legs)):
        if last_index + 1 < len(legs):
            next_leg = legs[last_index + 1][0]
            if next_leg.first_step != next_leg.choice_step:  # it follows a gap
                continue
        is_joined = legs[last_index][2].choice_log_z > -math.inf
        for leg, ends, likelihood in legs[
            last_index if is_joined else first_index : last_index + 1
        ]:
            first_step = leg.choice_step if is_joined else leg.first_step
            log_z = likelihood.choice_log_z if is_joined else likelihood.first_log_z
            best_turns, best, excess = compare_steps(model, steps, first_step, leg.last_step, ends)
            core_excess = excess
            if leg.is_complete:
                core_excess = measure_core_excess(model, steps, first_step, leg.last_step, excess)
            else:
                log_z -= likelihood.last_log_z
            first_segment = state_segment[steps.state[first_step]]
            if not choices or expected[-1] != first_segment:  # legs share a stop's segment
                expected.append(first_segment)
            for turn in best_turns:
                expected.append(turn_segment[turn])
            choices.append(_Choice(best.cost + log_z, best.length_m, excess, core_excess))
        first_index = last_index + 1
    return choices


@compile_allocating
def _combine_choices(choices: list[_Choice]) -> tuple[float, float, float]:
    """Return the highest anomaly score of the choices' cores, and the best and the extra length."""
    best_length_m = extra_length_m = core_extra_length_m = 0.0
    for choice in choices:
        best_length_m += choice.best_length_m
        extra_length_m += choice.excess.length_m
        core_extra_length_m += choice.core_excess.length_m
    best_length_m = max(best_length_m, 0.0)
    max_score = 0.0
    for choice in choices:
        score = compute_anomaly_score(
            choice.best_surprisal + choice.core_excess.cost,
            choice.best_surprisal,
            min(extra_length_m, core_extra_length_m),
            best_length_m,
        )
        max_score = max(max_score, score)
    return max_score, best_length_m, extra_length_m
