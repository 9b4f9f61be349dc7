"""Stay-point detection: where a vehicle was stationary.

`positions` has shape (fix_count, 2), as (lat, lon) in degrees, and `times` has shape (fix_count,),
in seconds. Run `i`, a sequence of fixes without a gap, is `run_offsets[i]:run_offsets[i + 1]`.
"""

from typing import NamedTuple

import numpy as np

from irl_core.ingest.options import ReadOptions
from irl_core.utils.arrays import (
    Bools,
    Floats,
    Ints,
    compute_offsets,
    compute_row_indices,
    concatenate_ranges,
)

MEDIAN_RADIUS = 2  # fixes on either side of the centre of the median filter's window
METRES_PER_DEGREE = 111_195.0
_MAX_STOP_SECONDS = 1e12  # replaces infinity, which would make a complex search key NaN


class Stops(NamedTuple):
    """At stop `i`, a trip ends at fix `arrivals[i]` and the next starts at fix `departures[i]`."""

    arrivals: Ints
    departures: Ints
    window_ends: Ints  # for each fix, the last fix of the stationary window that it starts, or -1


def compute_box_sizes(extents: Floats, positions: Floats) -> Floats:
    """Return the longer side, in metres, of boxes of `extents` degrees located at `positions`."""
    widths = np.abs(extents[:, 1]) * np.cos(np.radians(positions[:, 0]))
    sizes: Floats = np.maximum(np.abs(extents[:, 0]), widths) * METRES_PER_DEGREE
    return sizes


def apply_median_filter(
    positions: Floats, times: Floats, run_offsets: Ints, options: ReadOptions
) -> Floats:
    """Return running medians of `positions`, which up to two consecutive outliers do not move."""
    run_indices = compute_row_indices(run_offsets)
    run_first = run_offsets[run_indices, None]
    run_last = run_offsets[run_indices + 1, None] - 1
    run_span = run_last - run_first
    windows = np.arange(len(positions))[:, None] + np.arange(-MEDIAN_RADIUS, MEDIAN_RADIUS + 1)
    reflected = run_last - np.abs(run_span - np.abs(windows - run_first))
    medians = np.sort(positions[np.clip(reflected, run_first, run_last)], axis=1)[:, MEDIAN_RADIUS]

    # A tracker that sleeps while parked records only two fixes there. The median would erase
    # them, so two nearby fixes that are far apart in time are both left unfiltered.
    step_sizes = compute_box_sizes(np.diff(positions, axis=0), positions[1:])
    is_parked_step = (
        (step_sizes <= options.stop_metres)
        & (np.diff(times) >= options.stop_seconds / 2)
        & (np.diff(run_indices) == 0)
    )
    is_parked = np.append(is_parked_step, False) | np.append(False, is_parked_step)
    is_in_short_run = run_span[:, 0] <= MEDIAN_RADIUS
    return np.where((is_parked | is_in_short_run)[:, None], positions, medians)


def is_stationary(positions: Floats, starts: Ints, ends: Ints, options: ReadOptions) -> Bools:
    """Return whether each `positions[start:end + 1]` lies within `stop_metres` of one point.

    This is a range minimum and maximum query on a sparse table: two overlapping blocks of 2^k
    fixes cover a range. Only one level of the table is in memory at a time.
    """
    levels = np.log2(ends - starts + 1).astype(np.int64)
    extents = np.empty((len(starts), 2))
    minima = maxima = positions
    for level in range(levels.max(initial=-1) + 1):
        width = 2**level
        queries = np.flatnonzero(levels == level)
        left = starts[queries]
        right = ends[queries] + 1 - width
        upper_corners = np.maximum(maxima[left], maxima[right])
        extents[queries] = upper_corners - np.minimum(minima[left], minima[right])
        minima = np.minimum(minima[:-width], minima[width:])
        maxima = np.maximum(maxima[:-width], maxima[width:])
    # The comparison is negated so that a range without a known position (NaN) is stationary.
    return ~(compute_box_sizes(extents, positions[starts]) > 2 * options.stop_metres)


def find_stops(positions: Floats, times: Floats, run_offsets: Ints, options: ReadOptions) -> Stops:
    """Return the stops: maximal chains of overlapping stationary windows of `stop_seconds`."""
    run_indices = compute_row_indices(run_offsets)
    # Complex numbers sort by their real part first, so one binary search serves all runs.
    keys = run_indices + 1j * np.nan_to_num(times)
    ends = np.searchsorted(keys, keys + 1j * min(options.stop_seconds, _MAX_STOP_SECONDS))
    starts = np.flatnonzero((ends < run_offsets[run_indices + 1]) & (ends > np.arange(len(ends))))
    starts = starts[is_stationary(positions, starts, ends[starts], options)]
    ends = ends[starts]
    window_ends = np.full(len(positions), -1)
    window_ends[starts] = ends
    if not len(starts):
        return Stops(starts, starts, window_ends)

    is_disjoint = starts[1:] > ends[:-1]
    opens_stop = np.append(True, is_disjoint)
    closes_stop = np.append(is_disjoint, True)
    # A stop's outer windows include the last and first metres of driving, which belong to trips.
    midpoints = (starts[opens_stop] + ends[opens_stop]) // 2
    arrivals = _find_first_nearby_fixes(positions, starts[opens_stop], midpoints, options)
    last_fix = len(positions) - 1
    midpoints = (starts[closes_stop] + ends[closes_stop] + 1) // 2
    departures = last_fix - _find_first_nearby_fixes(
        positions[::-1], last_fix - ends[closes_stop], last_fix - midpoints, options
    )
    return Stops(arrivals, np.maximum(departures, arrivals + 1), window_ends)


def _find_first_nearby_fixes(
    positions: Floats, starts: Ints, targets: Ints, options: ReadOptions
) -> Ints:
    """Return the first fix in each `start:target + 1` within `stop_metres / 2` of fix `target`."""
    fix_counts = targets - starts + 1
    fixes = concatenate_ranges(starts, fix_counts)
    fix_targets = np.repeat(targets, fix_counts)
    distances = compute_box_sizes(positions[fixes] - positions[fix_targets], positions[fix_targets])
    candidates = np.where(distances > options.stop_metres / 2, fix_targets, fixes)
    first_fixes: Ints = np.minimum.reduceat(candidates, compute_offsets(fix_counts)[:-1])
    return first_fixes
