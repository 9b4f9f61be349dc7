"""The window of fixes that one step of the online matcher decodes.

It holds the checkpoint's observation as a fix, if there is one, the pending fixes and new fixes.
"""

import math

import numpy as np

from irl_core.matching.observations import Trace
from irl_core.matching.online.state import MAX_PENDING_FIXES, MIN_PENDING_FIXES, Tracks
from irl_core.utils.arrays import Array
from irl_core.utils.jit import compile_internal

MAX_NEW_FIXES = 64  # in one window; more are decoded in several steps
MAX_WINDOW_FIXES = 1 + MAX_PENDING_FIXES + MAX_NEW_FIXES

_MAX_LATENESS_S = 3600.0  # beyond this, the last fix's clock is more likely wrong than the new's


@compile_internal
def load_window(tracks: Tracks, vehicle: int, window: Trace) -> int:
    """Copy a vehicle's checkpoint and pending fixes to `window`, and return their count."""
    header = tracks.headers[vehicle]
    fix_count = 0
    if header.has_checkpoint:
        checkpoint = tracks.observations[vehicle, -1]
        window.x[0] = checkpoint.x
        window.y[0] = checkpoint.y
        window.time[0] = checkpoint.end_time
        window.accuracy[0] = window.heading[0] = math.nan
        fix_count = 1
    for fix in tracks.pending_fixes[vehicle, : header.pending_count]:
        _write_fix(fix, window, fix_count)
        fix_count += 1
    return fix_count


@compile_internal
def _write_fix(fix: np.record, window: Trace, index: int) -> None:
    window.x[index] = fix.x
    window.y[index] = fix.y
    window.time[index] = fix.time
    window.accuracy[index] = fix.accuracy
    window.heading[index] = fix.heading


@compile_internal
def append_fixes(new_fixes: Array, window: Trace, fix_count: int, outcome: np.record) -> int:
    """Append the `new_fixes` that are neither late nor repeated, and return the new `fix_count`.

    A last fix whose time is far ahead of the fixes on both sides is replaced. Otherwise one wrong
    timestamp would make the rest of the trip late.
    """
    for fix in new_fixes:
        if fix_count > 1:
            is_last_ahead = fix.time < window.time[fix_count - 1] - _MAX_LATENESS_S
            if is_last_ahead and fix.time > window.time[fix_count - 2]:
                fix_count -= 1
        if _is_late_or_repeated(fix, window, fix_count):
            outcome.ignored_count += 1
        else:
            _write_fix(fix, window, fix_count)
            fix_count += 1
    return fix_count


@compile_internal
def _is_late_or_repeated(fix: np.record, window: Trace, fix_count: int) -> bool:
    for index in range(fix_count):
        is_same_point = fix.x == window.x[index] and fix.y == window.y[index]
        if fix.time < window.time[index] or (is_same_point and fix.time == window.time[index]):
            return True
    return False


@compile_internal
def count_committed(observations: Array, first_index: int, fix_count: int) -> int:
    """Return how many `observations` can be committed, so that enough fixes stay pending.

    Those before `first_index` are committed already.
    """
    committed_count = first_index
    for index in range(first_index, len(observations)):
        if observations[index].first_fix <= fix_count - MIN_PENDING_FIXES:
            committed_count = index
    return committed_count


@compile_internal
def save_pending_fixes(trace: Trace, first_fix: int, tracks: Tracks, vehicle: int) -> None:
    """Save the fixes from `first_fix`. Of a long stop, only the first and the latest are kept."""
    pending_count = min(len(trace.x) - first_fix, MAX_PENDING_FIXES)
    tracks.headers[vehicle].pending_count = pending_count
    for slot in range(MAX_PENDING_FIXES):
        fix = tracks.pending_fixes[vehicle, slot]
        if slot >= pending_count:
            fix.x = fix.y = fix.time = fix.accuracy = fix.heading = 0.0
            continue
        index = len(trace.x) - pending_count + slot if slot else first_fix
        fix.x = trace.x[index]
        fix.y = trace.y[index]
        fix.time = trace.time[index]
        fix.accuracy = trace.accuracy[index]
        fix.heading = trace.heading[index]
