"""The HMM's transitions, as one A* search from all active hypotheses to all candidates.

A route's cost is a sum along it, so the best transition into each candidate is a multi-source
shortest path. That replaces the usual table of routes between all pairs of candidates.
"""

import math
from typing import NamedTuple

import numpy as np

from irl_core.matching.candidates import get_candidate_index
from irl_core.matching.graph import BANNED_TURN_COST, SearchGraph
from irl_core.matching.lattice import MAX_CANDIDATES, Lattice, pop_state, push_state
from irl_core.matching.observations import compute_norm, estimate_interval
from irl_core.matching.parameters import MatcherParameters
from irl_core.utils.jit import compile_internal

_SETTLE_BUDGET_PER_OBSERVATION = 500
_HEURISTIC_FACTOR = 0.7  # the A* heuristic's cost of a metre, as a fraction of the median
_MAX_ALTERNATIVE_COST = 6  # an alternative that costs this much more has negligible odds
# A U-turn in mid-block needs a position this far into its segment. Otherwise GPS noise at a
# junction would make a banned turn look like a legal turn and a U-turn.
_MIN_U_TURN_OFFSET_M = 25.0
_MIN_U_TURN_OFFSET_SIGMAS = 3.0


class SearchTarget(NamedTuple):
    """The observation that a search is directed to."""

    x: float
    y: float
    noise_m: float
    candidate_count: int  # without the via-way states that the search adds


class _PartialRoute(NamedTuple):
    """A route from a beam entry to the end of `last_state`."""

    beam_index: int
    last_state: int
    is_seed: bool  # whether it has no turn yet
    path_cost: float
    time_s: float
    length_m: float


@compile_internal
def set_transition_limits(
    parameters: MatcherParameters,
    entry: np.record,
    previous: np.record,
    observation: np.record,
    distance_m: float,
    has_skipped: bool,
) -> None:
    """Set the limits of the beam `entry`, whose observation `previous` is `distance_m` away."""
    slack_m = 2 * (previous.noise_m + observation.noise_m)
    interval_s = estimate_interval(
        (previous.start_time + previous.end_time) / 2,
        (observation.start_time + observation.end_time) / 2,
        distance_m,
    )
    entry.free_time_s = parameters.free_speed_ratio * interval_s + 2 + slack_m / 8
    entry.direct_length_m = parameters.free_circuity * distance_m + slack_m
    entry.max_length_m = math.inf
    if has_skipped:
        # A route that skips observations must not be much longer than the trace through them.
        trace_length_m = observation.trace_distance_m - previous.trace_distance_m
        entry.max_length_m = 1.3 * trace_length_m + slack_m


@compile_internal
def _compute_speed_penalty(
    parameters: MatcherParameters, entry: np.record, time_s: float, length_m: float
) -> float:
    """Return the penalty of a route from `entry` that takes `time_s` at the speed limits."""
    if length_m > entry.max_length_m:
        return math.inf
    if time_s <= entry.free_time_s:
        return 0.0
    time_ratio = time_s / entry.free_time_s
    penalty = parameters.speed_penalty_weight * (time_ratio - 1) * max(1.0, time_ratio)
    if length_m <= entry.direct_length_m:
        # A direct route that is too fast indicates lost fixes or a wrong clock.
        return float(min(penalty, parameters.max_direct_speed_penalty))
    return float(penalty)


@compile_internal
def seed_search(
    graph: SearchGraph,
    parameters: MatcherParameters,
    lattice: Lattice,
    target: SearchTarget,
    beam_index: int,
    free_cost: float,
) -> None:
    """Extend a beam entry to the candidate on its own segment, and queue its successor states.

    `free_cost` is subtracted from the cost of each route from the entry.
    """
    entry = lattice.beam[beam_index]
    hypothesis = lattice.hypotheses[entry.hypothesis_index]
    state = graph.states[hypothesis.state]
    start_cost = entry.cost - free_cost
    candidate_index = get_candidate_index(lattice, target.candidate_count, state.segment)
    if candidate_index >= 0:
        candidate = lattice.candidates[candidate_index]
        advance_m = candidate.offset_m - hypothesis.offset_m
        cost = start_cost + state.cost_per_m * advance_m + candidate.emission_cost
        if advance_m < 0:
            # Backward movement is noise, with a Huber loss.
            drift = -advance_m / (1.5 * target.noise_m)
            cost += drift * drift / 2 if drift < 3 else 3 * drift - 4.5
        else:
            time_s = state.seconds_per_m * advance_m
            cost += _compute_speed_penalty(parameters, entry, time_s, advance_m)
        if cost < candidate.cost:
            candidate.cost = cost
            candidate.state = hypothesis.state
            candidate.beam_index = beam_index
    remaining_m = max(state.length_m - hypothesis.offset_m, 0.0)
    route = _PartialRoute(
        beam_index,
        hypothesis.state,
        True,
        start_cost + state.cost_per_m * remaining_m,
        state.seconds_per_m * remaining_m,
        remaining_m,
    )
    _relax_turns(graph, parameters, lattice, target, route, state.turn_start, state.turn_stop)

    u_turn = _find_mid_block_u_turn(graph, lattice, target, hypothesis)
    if u_turn >= 0:
        # A label is at the start of its state, so it is credited with the part that is not driven.
        undriven_cost = graph.states[graph.turns[u_turn].head].cost_per_m * remaining_m
        route = _PartialRoute(
            beam_index,
            hypothesis.state,
            True,
            start_cost + parameters.mid_block_penalty - undriven_cost,
            -route.time_s,
            -remaining_m,
        )
        _relax_turns(graph, parameters, lattice, target, route, u_turn, u_turn + 1)


@compile_internal
def _find_mid_block_u_turn(
    graph: SearchGraph, lattice: Lattice, target: SearchTarget, hypothesis: np.record
) -> int:
    """Return the turn into the reverse segment if `target` is behind `hypothesis`, or else -1."""
    state = graph.states[hypothesis.state]
    reverse_segment = graph.reverse_segment[state.segment]
    min_offset_m = max(_MIN_U_TURN_OFFSET_M, _MIN_U_TURN_OFFSET_SIGMAS * target.noise_m)
    if reverse_segment < 0 or hypothesis.offset_m < min_offset_m:
        return -1
    candidate_index = get_candidate_index(lattice, target.candidate_count, state.segment)
    if candidate_index >= 0:
        is_behind = lattice.candidates[candidate_index].offset_m < hypothesis.offset_m
    else:
        reverse = graph.states[reverse_segment]
        start_distance_m = compute_norm(reverse.end_x - target.x, reverse.end_y - target.y)
        is_behind = start_distance_m < compute_norm(state.end_x - target.x, state.end_y - target.y)
    if is_behind:
        for turn in range(state.turn_start, state.turn_stop):
            if graph.states[graph.turns[turn].head].segment == reverse_segment:
                return turn
    return -1


@compile_internal
def _relax_turns(
    graph: SearchGraph,
    parameters: MatcherParameters,
    lattice: Lattice,
    target: SearchTarget,
    route: _PartialRoute,
    turn_start: int,
    turn_stop: int,
) -> None:
    """Relax a range of turns out of `route.last_state`, and sum the odds of losing routes."""
    tail = route.last_state
    state = graph.states[tail]
    search_id = lattice.counters[0].search_id
    entry = lattice.beam[route.beam_index]
    speed_penalty = _compute_speed_penalty(parameters, entry, route.time_s, route.length_m)
    if speed_penalty == math.inf:
        return
    remaining_m = compute_norm(state.end_x - target.x, state.end_y - target.y)
    heuristic = _HEURISTIC_FACTOR * graph.median_cost_per_m * remaining_m
    for turn in range(turn_start, turn_stop):
        head = graph.turns[turn].head
        path_cost = route.path_cost + graph.turns[turn].cost
        if graph.turns[turn].cost == BANNED_TURN_COST:
            # It costs more than any legal way round for which there was time.
            reach_cost = entry.free_time_s / state.seconds_per_m * state.cost_per_m
            path_cost = route.path_cost + parameters.banned_turn_penalty + reach_cost
        cost = path_cost + speed_penalty
        label = lattice.labels[head]
        if label.search_id != search_id:
            label.search_id = search_id
            label.is_settled = False
            label.alternative_odds = 0.0
        else:
            is_better = cost < label.cost and not label.is_settled
            is_alternative = tail != max(label.predecessor, ~label.predecessor)
            if is_alternative and abs(cost - label.cost) < _MAX_ALTERNATIVE_COST:
                odds = math.exp(-abs(cost - label.cost))
                if is_better:
                    label.alternative_odds = (1 + label.alternative_odds) * odds
                else:
                    label.alternative_odds += odds
            elif is_better and label.cost - cost >= _MAX_ALTERNATIVE_COST:
                label.alternative_odds = 0.0
            if not is_better:
                continue
        label.cost = cost
        label.path_cost = path_cost
        label.time_s = route.time_s
        label.length_m = route.length_m
        label.predecessor = ~tail if route.is_seed else tail
        label.beam_index = route.beam_index
        push_state(lattice, cost + heuristic, head)


@compile_internal
def run_search(
    graph: SearchGraph,
    parameters: MatcherParameters,
    lattice: Lattice,
    target: SearchTarget,
    restart_cost: float,
) -> int:
    """Settle states in A* order until no candidate can still come within the beam.

    Returns the number of candidates, including those added for via-way states.
    """
    counters = lattice.counters[0]
    counters.settle_budget += _SETTLE_BUDGET_PER_OBSERVATION
    candidates = lattice.candidates
    candidate_count = target.candidate_count
    best_cost = math.inf
    for index in range(candidate_count):
        best_cost = min(
            best_cost, candidates[index].cost, restart_cost + candidates[index].emission_cost
        )
    arrival_bound = 0.0
    is_bound_stale = True
    while counters.queue_size and counters.settle_budget > 0:
        key = lattice.queue[0].key
        if is_bound_stale:
            arrival_bound = _compute_arrival_bound(graph, lattice, target, key)
            is_bound_stale = False
        if key + arrival_bound > best_cost + parameters.beam_width:
            break
        state_index = pop_state(lattice)
        label = lattice.labels[state_index]
        if label.is_settled:
            continue
        label.is_settled = True
        counters.settle_budget -= 1
        counters.work_limit -= 1
        if counters.work_limit < 0:
            counters.has_overflowed = True
            break
        state = graph.states[state_index]
        index = get_candidate_index(lattice, target.candidate_count, state.segment)
        if index >= 0:
            if state_index != state.segment and candidate_count < MAX_CANDIDATES:
                # A via-way state has other legal turns than its segment, so it is a new candidate.
                candidates[candidate_count] = candidates[index]
                index = candidate_count
                candidates[index].cost = math.inf
                candidate_count += 1
            cost = _relax_candidate(parameters, lattice, candidates[index], state, state_index)
            best_cost = min(best_cost, cost)
            is_bound_stale = True
        route = _PartialRoute(
            label.beam_index,
            state_index,
            False,
            label.path_cost + state.cost_per_m * state.length_m,
            label.time_s + state.seconds_per_m * state.length_m,
            label.length_m + state.length_m,
        )
        _relax_turns(graph, parameters, lattice, target, route, state.turn_start, state.turn_stop)
    return candidate_count


@compile_internal
def _compute_arrival_bound(
    graph: SearchGraph, lattice: Lattice, target: SearchTarget, key: float
) -> float:
    """Return a lower bound on what a candidate that can still improve adds to the queue's `key`."""
    bound = math.inf
    for index in range(target.candidate_count):
        candidate = lattice.candidates[index]
        label = lattice.labels[candidate.segment]
        if label.search_id != lattice.counters[0].search_id or not label.is_settled:
            heuristic = _HEURISTIC_FACTOR * graph.median_cost_per_m * candidate.distance_m
            added_cost = candidate.emission_cost - heuristic
            if key + added_cost < candidate.cost:
                bound = min(bound, added_cost)
    return bound


@compile_internal
def _relax_candidate(
    parameters: MatcherParameters,
    lattice: Lattice,
    candidate: np.record,
    state: np.record,
    state_index: int,
) -> float:
    """Extend the label of a settled state to `candidate`, and return that route's cost."""
    label = lattice.labels[state_index]
    time_s = label.time_s + state.seconds_per_m * candidate.offset_m
    length_m = label.length_m + candidate.offset_m
    cost = label.path_cost + state.cost_per_m * candidate.offset_m + candidate.emission_cost
    cost += _compute_speed_penalty(parameters, lattice.beam[label.beam_index], time_s, length_m)
    if cost < candidate.cost:
        candidate.cost = cost
        candidate.state = state_index
        candidate.beam_index = label.beam_index
        candidate.has_path = True
    return float(cost)
