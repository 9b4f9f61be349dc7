"""The forward pass of the Viterbi algorithm, with beam pruning.

For a candidate `c` of observation `t`, over the active hypotheses `h`:

    cost[t, c] = emission(c) + min(min_h(cost[h] + transition(h, c)), restart_cost)

`restart_cost` starts a new piece. A hypothesis may also skip observation `t`, at a penalty, and
stay active.
"""

import math
from typing import NamedTuple

import numpy as np

from irl_core.matching.candidates import find_candidates
from irl_core.matching.graph import SearchGraph
from irl_core.matching.lattice import MAX_CANDIDATES, NO_BREAK, Lattice
from irl_core.matching.observations import compute_norm, estimate_interval
from irl_core.matching.parameters import MatcherParameters
from irl_core.matching.results import BreakReason, Status
from irl_core.matching.transitions import (
    SearchTarget,
    run_search,
    seed_search,
    set_transition_limits,
)
from irl_core.utils.arrays import Array
from irl_core.utils.jit import compile_internal

SETTLE_BUDGET_PER_TRIP = 2e6  # states, in addition to the budget of each observation
_MAX_TRANSITION_M = 20_000.0
_MAX_OFF_ROAD_M = 1000.0  # within a long interval; more is a ferry or an unmapped road
_LONG_INTERVAL_S = 300.0
_LONG_TWO_FIX_INTERVAL_S = 60.0
_MIN_GAP_DISTANCE_M = 200.0  # below this, a long interval is a stop and not a gap
_MAX_GAP_SPEED_MPS = 2.0  # above this mean speed, a long interval is uninterrupted driving
_TYPICAL_SPEED_MPS = 15.0


class _Restart(NamedTuple):
    """The cheapest way to start a new piece at the current observation."""

    cost: float
    backpointer: int  # the last hypothesis of the previous piece, or -1
    break_reason: int


@compile_internal
def reset_lattice(lattice: Lattice) -> None:
    """Empty the lattice and the beam, for the first observation of a trip."""
    counters = lattice.counters[0]
    counters.beam_size = counters.hypothesis_count = counters.path_state_count = 0
    counters.has_overflowed = False
    counters.skip_all_cost = 0.0


@compile_internal
def run_forward_pass(
    graph: SearchGraph,
    parameters: MatcherParameters,
    lattice: Lattice,
    observations: Array,
    index_range: tuple[int, int],
    fixes: Array,
) -> bool:
    """Advance the beam over a range of `observations`, and add its hypotheses to the lattice.

    The `fixes` that have candidates are marked as OFF_ROUTE. Returns False on overflow.
    """
    counters = lattice.counters[0]
    for index in range(index_range[0], index_range[1]):
        observation = observations[index]
        candidate_count = find_candidates(graph, parameters, lattice, observation)
        observation.has_candidates = candidate_count > 0
        if index:
            _accumulate_off_road_distance(observations[index - 1], observation)
        if not candidate_count:
            continue
        skip_cost, break_cost = _compute_penalties(
            graph, parameters, observations, index, len(fixes)
        )
        target = SearchTarget(observation.x, observation.y, observation.noise_m, candidate_count)
        restart = _seed_from_beam(
            graph, parameters, lattice, observations, index, target, break_cost
        )
        candidate_count = run_search(graph, parameters, lattice, target, restart.cost)
        _update_beam(parameters, lattice, index, candidate_count, restart, skip_cost)
        if counters.has_overflowed:
            return False
        counters.skip_all_cost += skip_cost
        for fix in fixes[observation.first_fix : observation.last_fix + 1]:
            if fix.status == Status.NO_ROAD.value:
                fix.status = Status.OFF_ROUTE.value
    return True


@compile_internal
def _accumulate_off_road_distance(previous: np.record, observation: np.record) -> None:
    observation.off_road_distance_m = previous.off_road_distance_m
    if not (previous.has_candidates or observation.has_candidates):
        observation.off_road_distance_m += observation.trace_distance_m - previous.trace_distance_m


@compile_internal
def _compute_penalties(
    graph: SearchGraph,
    parameters: MatcherParameters,
    observations: Array,
    index: int,
    fix_count: int,
) -> tuple[float, float]:
    """Return the costs of skipping observation `index`, and of a break before it.

    Both avoid the cost of a transition, so both grow with its length.
    """
    start = observations[max(index - 1, 0)]
    end = observations[index]
    if index == 0 and _starts_with_long_interval(observations, fix_count):
        # Otherwise dropping the origin would be cheaper than any long route from it.
        end = observations[1]
    distance_m = compute_norm(end.x - start.x, end.y - start.y)
    interval_s = min(
        estimate_interval(start.end_time, end.start_time, distance_m), _LONG_INTERVAL_S
    )
    transition_cost = graph.median_cost_per_m * min(distance_m, _TYPICAL_SPEED_MPS * interval_s)
    skip_cost = parameters.skip_penalty + transition_cost
    break_cost = (
        parameters.break_penalty + 2 * transition_cost + 4 * graph.median_cost_per_m * interval_s
    )
    return skip_cost, break_cost


@compile_internal
def _starts_with_long_interval(observations: Array, fix_count: int) -> bool:
    if len(observations) < 2:
        return False
    first, second = observations[0], observations[1]
    if fix_count > 2:
        return bool(second.start_time - first.end_time > _LONG_INTERVAL_S)
    interval_s = estimate_interval(first.end_time, second.start_time, second.trace_distance_m)
    return interval_s > _LONG_TWO_FIX_INTERVAL_S


@compile_internal
def _find_forced_break(previous: np.record, observation: np.record, distance_m: float) -> int:
    """Return the reason why no route may join two observations, or NO_BREAK if one may."""
    interval_s = estimate_interval(previous.end_time, observation.start_time, distance_m)
    is_slow = _MIN_GAP_DISTANCE_M < distance_m < _MAX_GAP_SPEED_MPS * interval_s
    is_long = interval_s > _LONG_INTERVAL_S
    if distance_m > _MAX_TRANSITION_M or (is_long and is_slow):
        return BreakReason.GAP.value
    off_road_m = observation.off_road_distance_m - previous.off_road_distance_m
    if is_long and off_road_m > _MAX_OFF_ROAD_M:
        return BreakReason.NO_ROUTE.value
    return NO_BREAK


@compile_internal
def _seed_from_beam(
    graph: SearchGraph,
    parameters: MatcherParameters,
    lattice: Lattice,
    observations: Array,
    index: int,
    target: SearchTarget,
    break_cost: float,
) -> _Restart:
    """Start a search from each beam entry to observation `index`, and return the best restart."""
    counters = lattice.counters[0]
    counters.search_id += 1
    counters.queue_size = 0
    observation = observations[index]
    restart_cost = counters.skip_all_cost
    backpointer = -1
    break_reason = BreakReason.START.value
    for beam_index in range(counters.beam_size):
        entry = lattice.beam[beam_index]
        previous_index = lattice.hypotheses[entry.hypothesis_index].observation_index
        previous = observations[previous_index]
        distance_m = compute_norm(observation.x - previous.x, observation.y - previous.y)
        forced_reason = _find_forced_break(previous, observation, distance_m)
        is_forced = forced_reason != NO_BREAK
        cost = entry.cost + (0.0 if forced_reason == BreakReason.GAP.value else break_cost)
        if cost < restart_cost:
            restart_cost = cost
            backpointer = entry.hypothesis_index
            break_reason = forced_reason if is_forced else BreakReason.NO_ROUTE.value
        if not is_forced:
            has_skipped = previous_index < index - 1
            set_transition_limits(parameters, entry, previous, observation, distance_m, has_skipped)
            # The observations prove that this distance was driven, so it has no cost.
            free_cost = parameters.free_circuity * graph.median_cost_per_m * distance_m
            seed_search(graph, parameters, lattice, target, beam_index, free_cost)
    return _Restart(restart_cost, backpointer, break_reason)


@compile_internal
def _update_beam(
    parameters: MatcherParameters,
    lattice: Lattice,
    observation_index: int,
    candidate_count: int,
    restart: _Restart,
    skip_cost: float,
) -> None:
    """Replace the beam by the best candidates, and the entries that can afford `skip_cost`."""
    counters = lattice.counters[0]
    candidates = lattice.candidates[:candidate_count]
    best_cost = math.inf
    for candidate in candidates:
        if restart.cost + candidate.emission_cost < candidate.cost:
            candidate.cost = restart.cost + candidate.emission_cost
            candidate.beam_index = -1
            candidate.state = candidate.segment
            candidate.has_path = False
        best_cost = min(best_cost, candidate.cost)
    if counters.hypothesis_count + candidate_count > len(lattice.hypotheses):
        counters.has_overflowed = True
        return

    # Candidates refer to the old beam, so record them before it is overwritten.
    max_cost = best_cost + parameters.beam_width
    hypothesis_index = counters.hypothesis_count
    for candidate in candidates:
        if candidate.cost <= max_cost:
            _append_hypothesis(lattice, candidate, observation_index, restart)
    beam_size = _prune_skipping_entries(parameters, lattice, best_cost, skip_cost)
    for candidate in candidates:
        if candidate.cost <= max_cost:
            lattice.beam[beam_size].hypothesis_index = hypothesis_index
            lattice.beam[beam_size].cost = candidate.cost
            beam_size += 1
            hypothesis_index += 1
    counters.beam_size = beam_size


@compile_internal
def _prune_skipping_entries(
    parameters: MatcherParameters, lattice: Lattice, best_cost: float, skip_cost: float
) -> int:
    """Add `skip_cost` to each entry, move the survivors to the front, and return their count."""
    beam = lattice.beam[: lattice.counters[0].beam_size]
    for entry in beam:
        best_cost = min(best_cost, entry.cost + skip_cost)
    survivor_count = 0
    for entry in beam:
        cost = entry.cost + skip_cost
        if cost <= best_cost + parameters.beam_width and survivor_count < MAX_CANDIDATES:
            beam[survivor_count].hypothesis_index = entry.hypothesis_index
            beam[survivor_count].cost = cost
            survivor_count += 1
    return survivor_count


@compile_internal
def _append_hypothesis(
    lattice: Lattice, candidate: np.record, observation_index: int, restart: _Restart
) -> None:
    """Add `candidate` to the lattice, copying its path from the labels, which are reused."""
    counters = lattice.counters[0]
    hypothesis = lattice.hypotheses[counters.hypothesis_count]
    counters.hypothesis_count += 1
    hypothesis.state = candidate.state
    hypothesis.observation_index = observation_index
    hypothesis.offset_m = candidate.offset_m
    hypothesis.distance_m = candidate.distance_m
    if candidate.beam_index >= 0:
        hypothesis.backpointer = lattice.beam[candidate.beam_index].hypothesis_index
        hypothesis.break_reason = NO_BREAK
    else:
        hypothesis.backpointer = restart.backpointer
        hypothesis.break_reason = restart.break_reason
    hypothesis.path_start = counters.path_state_count
    hypothesis.ambiguity = 0.0
    state = candidate.state if candidate.has_path else -1
    while state >= 0:
        if counters.path_state_count == len(lattice.path_states):
            counters.has_overflowed = True
            break
        lattice.path_states[counters.path_state_count] = state
        counters.path_state_count += 1
        hypothesis.ambiguity += lattice.labels[state].alternative_odds * (1 + hypothesis.ambiguity)
        state = lattice.labels[state].predecessor
    hypothesis.path_length = counters.path_state_count - hypothesis.path_start
