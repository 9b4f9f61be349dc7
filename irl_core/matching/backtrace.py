"""The backward pass of the Viterbi algorithm, and the projection of each fix onto its result."""

import math
from typing import NamedTuple

import numpy as np

from irl_core.matching.graph import SearchGraph
from irl_core.matching.lattice import NO_BREAK, Lattice
from irl_core.matching.observations import Trace
from irl_core.matching.results import BreakReason, Matches, Status
from irl_core.network.spatial_index import find_nearby
from irl_core.utils.arrays import Array, Indices
from irl_core.utils.jit import compile_internal

_CONFIDENCE_PRIOR_M = 20.0  # the length of unambiguous route that each piece is credited with


class TripWorkspace(NamedTuple):
    """Buffers with an element for each fix of the longest trip."""

    observations: Array
    best_path: Indices  # hypothesis indices, in reverse order


@compile_internal
def run_backward_pass(
    graph: SearchGraph,
    lattice: Lattice,
    workspace: TripWorkspace,
    hypothesis_index: int,
    trace: Trace,
    radius_m: float,
    output: Matches,
) -> int:
    """Write the path that ends at `hypothesis_index` to the start of each array of `output`.

    Returns the number of states written, or -1 if `output.states` is too short.
    """
    path_length = 0
    while hypothesis_index >= 0:
        workspace.best_path[path_length] = hypothesis_index
        hypothesis_index = lattice.hypotheses[hypothesis_index].backpointer
        path_length += 1
    return _write_pieces(graph, lattice, workspace, path_length, trace, radius_m, output)


@compile_internal
def _clear_positions(positions: Array) -> None:
    for position in positions:
        position.state = -1
        position.offset_m = position.probability = 0.0


@compile_internal
def rank_final_positions(lattice: Lattice, positions: Array) -> int:
    """Fill `positions` from the cheapest beam entries, by a selection sort that consumes the beam.

    Returns the index of the best hypothesis, or -1 if the beam is empty.
    """
    beam = lattice.beam[: lattice.counters[0].beam_size]
    best_index = -1
    best_cost = 0.0
    total_weight = 0.0
    _clear_positions(positions)
    for position in positions:
        min_index = -1
        min_cost = math.inf
        for beam_index in range(len(beam)):
            if beam[beam_index].cost < min_cost:
                min_index = beam_index
                min_cost = beam[beam_index].cost
        if min_index < 0:
            break
        entry = beam[min_index]
        if best_index < 0:
            best_index = entry.hypothesis_index
            best_cost = min_cost
        hypothesis = lattice.hypotheses[entry.hypothesis_index]
        if hypothesis.observation_index == lattice.hypotheses[best_index].observation_index:
            position.state = hypothesis.state
            position.offset_m = hypothesis.offset_m
            position.probability = math.exp(best_cost - min_cost)
        total_weight += position.probability
        entry.cost = math.inf
    for position in positions:
        position.probability /= max(total_weight, 1.0)
    return best_index


@compile_internal
def _write_pieces(
    graph: SearchGraph,
    lattice: Lattice,
    workspace: TripWorkspace,
    path_length: int,
    trace: Trace,
    radius_m: float,
    output: Matches,
) -> int:
    """Expand the best path to pieces and states, and return the state count or -1."""
    piece_count = state_count = 0
    unambiguous_m = total_m = 0.0
    for path_index in range(path_length - 1, -1, -1):
        hypothesis = lattice.hypotheses[workspace.best_path[path_index]]
        observation = workspace.observations[hypothesis.observation_index]
        if state_count + hypothesis.path_length + 1 > len(output.states):
            return -1
        if hypothesis.break_reason != NO_BREAK:
            piece = output.pieces[piece_count]
            piece.break_reason = hypothesis.break_reason if piece_count else BreakReason.START.value
            piece.first_fix = observation.first_fix
            piece.start = hypothesis.offset_m
            piece.steps = 1
            output.states[state_count] = hypothesis.state
            first_step = state_count
            first_pending_fix = observation.first_fix
            piece_count += 1
            state_count += 1
            unambiguous_m = total_m = _CONFIDENCE_PRIOR_M
        else:
            piece = output.pieces[piece_count - 1]
            predecessor = lattice.hypotheses[hypothesis.backpointer]
            previous = workspace.observations[predecessor.observation_index]
            first_step = state_count - 1
            # The fixes of a merged observation may lie on the transition after it.
            is_merged = previous.first_fix < previous.last_fix
            first_pending_fix = previous.first_fix if is_merged else previous.last_fix + 1
            for index in range(hypothesis.path_length - 1, -1, -1):
                output.states[state_count] = lattice.path_states[hypothesis.path_start + index]
                state_count += 1
            piece.steps += hypothesis.path_length
            transition_m = observation.trace_distance_m - previous.trace_distance_m
            unambiguous_m += transition_m / (1 + hypothesis.ambiguity)
            total_m += transition_m
        piece.last_fix = observation.last_fix
        piece.end = hypothesis.offset_m

        states = output.states[:state_count]
        for index in range(first_pending_fix, observation.last_fix + 1):
            fix = output.fixes[index]
            if observation.first_fix == observation.last_fix == index:
                fix.status = Status.MATCHED.value
                fix.step = state_count - 1
                fix.offset_m = hypothesis.offset_m
                fix.distance = hypothesis.distance_m
            elif fix.status != Status.WILD.value:
                x, y = trace.x[index], trace.y[index]
                _project_fix(graph, lattice, x, y, radius_m, states, first_step, fix)

        is_trip_end = path_index == 0
        if not is_trip_end:
            successor = lattice.hypotheses[workspace.best_path[path_index - 1]]
            if successor.break_reason == NO_BREAK:
                continue
        is_stationary = piece.steps == 1 and piece.end <= piece.start
        is_only_piece = is_trip_end and piece_count == 1
        if is_stationary and not is_only_piece:
            piece_count -= 1
            state_count -= 1
            _unmatch_fixes(output.fixes[piece.first_fix : piece.last_fix + 1])
            if is_trip_end:
                _set_position_to_piece_end(output, piece_count, state_count)
        else:
            _finalize_piece(piece, output.fixes, unambiguous_m / total_m)
    output.trips[0].pieces = piece_count
    return state_count


@compile_internal
def _project_fix(
    graph: SearchGraph,
    lattice: Lattice,
    x: float,
    y: float,
    radius_m: float,
    states: Indices,
    first_step: int,
    fix: np.record,
) -> None:
    """Match `fix` to the closest of `states[first_step:]`, unless its match is already closer."""
    nearby = lattice.nearby
    for index in range(find_nearby(graph.spatial_index, x, y, radius_m, nearby)):
        for step in range(first_step, len(states)):
            state = graph.states[states[step]]
            if state.segment == nearby.segment[index]:
                offset_m = nearby.offset_m[index]
            elif graph.reverse_segment[state.segment] == nearby.segment[index]:
                offset_m = max(state.length_m - nearby.offset_m[index], 0.0)
            else:
                continue
            if not fix.distance <= nearby.distance[index]:  # an unmatched fix's distance is NaN
                fix.status = Status.MATCHED.value
                fix.step = step
                fix.offset_m = offset_m
                fix.distance = nearby.distance[index]


@compile_internal
def _unmatch_fixes(fixes: Array) -> None:
    for fix in fixes:
        if fix.status == Status.MATCHED.value:
            fix.status = Status.OFF_ROUTE.value
            fix.step = -1
            fix.offset_m = fix.distance = math.nan


@compile_internal
def _set_position_to_piece_end(output: Matches, piece_count: int, state_count: int) -> None:
    """Make the end of the last remaining piece the trip's only current position."""
    _clear_positions(output.current[0])
    position = output.current[0, 0]
    position.state = output.states[state_count - 1]
    position.offset_m = output.pieces[piece_count - 1].end
    position.probability = 1.0


@compile_internal
def _finalize_piece(piece: np.record, fixes: Array, unambiguous_fraction: float) -> None:
    """Set the confidence: the unambiguous fraction of its length times that of matched fixes."""
    if piece.steps == 1:
        piece.end = max(piece.start, piece.end)
    matched_count = 0
    for fix in fixes[piece.first_fix : piece.last_fix + 1]:
        matched_count += fix.status == Status.MATCHED.value
    fix_count = piece.last_fix + 1 - piece.first_fix
    piece.confidence = unambiguous_fraction * matched_count / fix_count
