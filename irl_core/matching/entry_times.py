"""The times at which matched trips enter their segments."""

import math
from typing import NamedTuple

import numpy as np

from irl_core.matching.results import Matches, Status
from irl_core.matching.u_turns import StepExtents, compute_step_extents
from irl_core.network.network import Network
from irl_core.trips.routes import Routes
from irl_core.trips.traces import Fixes
from irl_core.utils.arrays import Floats, Ints
from irl_core.utils.jit import compile_internal, compile_kernel


class _TimedFixes(NamedTuple):
    """The matched fixes that have a time, in order."""

    position_m: Floats  # along the concatenated steps
    seconds: Floats
    piece: Ints


def interpolate_entry_seconds(
    network: Network,
    fixes: Fixes,
    matches: Matches,
    pieces: Routes,
    start_times: Floats,
    extents: StepExtents | None = None,
) -> Floats:
    """Return the seconds from the start of its trip at which each step of `pieces` is entered.

    They are interpolated linearly over the distance between the fixes of each sub-matching. For one
    with under two timed fixes they are NaN. `extents` are those of `matches`, if they are known.
    """
    extents = extents or compute_step_extents(network, matches)
    times = np.array(fixes.time, float), np.array(start_times, float)
    return _interpolate_entries(matches, pieces.offsets, extents, *times)


@compile_kernel
def _interpolate_entries(
    matches: Matches, step_offsets: Ints, extents: StepExtents, times: Floats, start_times: Floats
) -> Floats:
    step_positions_m = np.zeros(len(extents.end_m) + 1)
    for step in range(len(extents.end_m)):
        length_m = extents.end_m[step] - extents.start_m[step]
        step_positions_m[step + 1] = step_positions_m[step] + length_m
    timed = _TimedFixes(np.empty(len(times)), np.empty(len(times)), np.empty(len(times), np.int64))
    count = first_fix = first_piece = piece = 0
    position_m = 0.0
    for trip in range(len(matches.trips)):
        for index in range(first_fix, first_fix + matches.trips[trip].fixes):
            fix = matches.fixes[index]
            if fix.status == Status.MATCHED.value and math.isfinite(times[index]):
                step = step_offsets[first_piece] + fix.step
                while step >= step_offsets[piece + 1]:
                    piece += 1
                offset_m = max(fix.offset_m - extents.start_m[step], 0.0)
                fix_m = min(step_positions_m[step] + offset_m, step_positions_m[step + 1])
                position_m = max(position_m, fix_m)
                timed.position_m[count] = position_m
                timed.seconds[count] = times[index] - start_times[trip]
                timed.piece[count] = piece
                count += 1
        first_fix += matches.trips[trip].fixes
        first_piece += matches.trips[trip].pieces
    entry_seconds = np.empty(len(extents.end_m))
    _fill_entry_seconds(timed, count, step_offsets, step_positions_m, entry_seconds)
    return entry_seconds


@compile_internal
def _fill_entry_seconds(
    timed: _TimedFixes, count: int, step_offsets: Ints, positions_m: Floats, entry_seconds: Floats
) -> None:
    """Interpolate among the first `count` fixes. Of several at one position, the last counts."""
    stop = 0
    for piece in range(len(step_offsets) - 1):
        fix = stop
        while stop < count and timed.piece[stop] == piece:
            stop += 1
        has_two_fixes = stop - fix > 1
        for step in range(step_offsets[piece], step_offsets[piece + 1]):
            if not has_two_fixes:
                entry_seconds[step] = math.nan
                continue
            position_m = max(positions_m[step], timed.position_m[fix])
            while fix + 1 < stop and timed.position_m[fix + 1] <= position_m:
                fix += 1
            entry_seconds[step] = timed.seconds[fix]
            if fix + 1 < stop:
                gap_m = timed.position_m[fix + 1] - timed.position_m[fix]
                fraction = (position_m - timed.position_m[fix]) / gap_m
                entry_seconds[step] += fraction * (timed.seconds[fix + 1] - timed.seconds[fix])
