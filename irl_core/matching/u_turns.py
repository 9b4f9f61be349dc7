"""U-turns in mid-block.

The MDP turns only at the end of a segment, so such a U-turn is matched as a segment followed by its
reverse. The fixes on those two steps show how much of them was driven.
"""

import math
from typing import NamedTuple

import numpy as np

from irl_core.matching.results import Matches, Status
from irl_core.network.geometry import build_route_lines
from irl_core.network.network import Network, Turns
from irl_core.trips.routes import Routes, find_turns
from irl_core.utils.arrays import Array, Floats, Indices, Ints
from irl_core.utils.jit import compile_allocating, compile_kernel

JUNCTION_TOLERANCE_M = 20.0  # a U-turn this close to a segment's end is at that end


class StepExtents(NamedTuple):
    """The driven part of each step's segment, as offsets in metres; shape (step_count,)."""

    start_m: Floats
    end_m: Floats


def build_matched_routes(network: Network, matches: Matches) -> tuple[Routes, StepExtents]:
    """Return the pieces of `matches` as routes, and their `compute_step_extents`."""
    offsets, segments, turns, start_m, end_m = _trace_pieces(
        network.turns, network.segments.length, network.segments.reverse_segment, *matches[:4]
    )
    return Routes(offsets, segments, turns), StepExtents(start_m, end_m)


def compute_step_extents(network: Network, matches: Matches) -> StepExtents:
    """Return whole segments, except at the ends of pieces and at U-turns in mid-block."""
    return build_matched_routes(network, matches)[1]


@compile_kernel
def _trace_pieces(
    turns: Turns,
    lengths_m: Floats,
    reverse_segment: Indices,
    trips: Array,
    fixes: Array,
    pieces: Array,
    states: Indices,
) -> tuple[Ints, Indices, Indices, Floats, Floats]:
    """Return the fields of `Routes` and of `StepExtents`, for those of `Matches`."""
    offsets = np.zeros(len(pieces) + 1, np.int64)
    for index in range(len(pieces)):
        offsets[index + 1] = offsets[index] + pieces[index].steps
    min_offsets_m, max_offsets_m = _compute_fix_ranges(trips, fixes, offsets)
    segments = np.empty(len(states), np.int32)
    start_m = np.zeros(len(states))
    end_m = np.empty(len(states))
    for step, state in enumerate(states):
        segments[step] = turns.state_segment[state]
        end_m[step] = lengths_m[segments[step]]
    for index in range(len(pieces)):
        first = offsets[index]
        last = offsets[index + 1] - 1
        start_m[first] = pieces[index].start
        end_m[last] = pieces[index].end
        for step in range(first, last):
            if reverse_segment[segments[step]] != segments[step + 1]:
                continue
            # The apex is the farthest point that a fix shows, or an end of the piece.
            inbound_m = lengths_m[segments[step + 1]]
            apex_m = max(max_offsets_m[step], inbound_m - min_offsets_m[step + 1])
            if apex_m == -math.inf:
                continue
            apex_m = max(apex_m, start_m[first] if step == first else 0.0)
            apex_m = max(apex_m, inbound_m - end_m[step + 1])
            if apex_m < lengths_m[segments[step]] - JUNCTION_TOLERANCE_M:
                end_m[step] = apex_m
                start_m[step + 1] = inbound_m - apex_m
    for step in range(len(states)):
        end_m[step] = max(start_m[step], end_m[step])
    return offsets, segments, find_turns(turns, offsets, segments), start_m, end_m


@compile_allocating
def _compute_fix_ranges(trips: Array, fixes: Array, state_offsets: Ints) -> tuple[Floats, Floats]:
    """Return the minimum and maximum offset of the fixes on each step; infinite if it has none."""
    min_offsets_m = np.full(state_offsets[-1], math.inf)
    max_offsets_m = np.full(state_offsets[-1], -math.inf)
    first_fix = first_piece = 0
    for trip_index in range(len(trips)):
        for fix_index in range(first_fix, first_fix + trips[trip_index].fixes):
            fix = fixes[fix_index]
            if fix.status == Status.MATCHED.value:
                step = state_offsets[first_piece] + fix.step
                min_offsets_m[step] = min(min_offsets_m[step], fix.offset_m)
                max_offsets_m[step] = max(max_offsets_m[step], fix.offset_m)
        first_fix += trips[trip_index].fixes
        first_piece += trips[trip_index].pieces
    return min_offsets_m, max_offsets_m


def build_piece_lines(
    network: Network, piece_offsets: Ints, segments: Array, extents: StepExtents
) -> tuple[Ints, Floats]:
    """Return the driven polyline of each piece, in the form of `build_route_lines`.

    Piece `i` has the steps `piece_offsets[i]:piece_offsets[i + 1]` of `segments` and `extents`.
    """
    run_offsets = np.union1d(piece_offsets, np.flatnonzero(extents.start_m))
    point_offsets, points = build_route_lines(
        network,
        run_offsets,
        segments,
        extents.start_m[run_offsets[:-1]],
        extents.end_m[run_offsets[1:] - 1],
    )
    return point_offsets[run_offsets.searchsorted(piece_offsets)], points


def split_at_u_turns(network: Network, matches: Matches, min_undriven_m: float) -> Matches:
    """Return `matches` with a new piece after each U-turn that is far from its segment's end.

    The parts of a piece inherit its `break_reason`, `confidence`, `first_fix` and `last_fix`.
    """
    extents = compute_step_extents(network, matches)
    result = matches.split_pieces(np.flatnonzero(extents.start_m >= min_undriven_m))
    result.pieces["start"] = extents.start_m[result.state_offsets[:-1]]
    result.pieces["end"] = extents.end_m[result.state_offsets[1:] - 1]
    return result
