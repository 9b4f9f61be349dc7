"""The rules by which a matched trip has no usable route."""

import numpy as np

from irl_core.matching.matcher import project_fixes
from irl_core.matching.results import Matches, Status
from irl_core.matching.u_turns import compute_step_extents
from irl_core.network.network import Network
from irl_core.trips.traces import Fixes
from irl_core.utils.arrays import (
    Array,
    Bools,
    Floats,
    compute_offsets,
    compute_row_indices,
    sum_by_group,
)

OFF_MAP_REASON = "it misses the map"

_MIN_ROUTE_LENGTH_M = 20.0
_MIN_APPROACH_LENGTH_M = 100.0  # of the pieces before and after a crossing
_MIN_EXIT_LENGTH_M = 500.0  # of the last piece of a trip that leaves the map
_MAX_DRIFT_M = 100.0  # the extent of a stationary vehicle's fixes,
_MAX_DRIFT_SIGMAS = 6.0  # or this multiple of its GPS noise, if that is larger


def compute_piece_lengths(network: Network, matches: Matches) -> Floats:
    """Return the driven length of each piece in metres, shape (piece_count,)."""
    extents = compute_step_extents(network, matches)
    step_pieces = compute_row_indices(matches.state_offsets)
    return sum_by_group(step_pieces, extents.end_m - extents.start_m, len(matches.pieces))


def find_drop_reasons(
    network: Network, fixes: Fixes, matches: Matches, piece_lengths: Floats
) -> Array:
    """Return why each trip has no usable route, or "" if it has one; shape (trip_count,)."""
    trips = matches.trips
    fix_trips = compute_row_indices(matches.fix_offsets)
    status = matches.fixes["status"]
    crossing_counts = _count_crossing_fixes(matches, piece_lengths)
    crossing_counts += _count_exit_fixes(matches, piece_lengths)
    half_counts = (trips["fixes"] - crossing_counts) / 2
    no_road_counts = sum_by_group(fix_trips, status == Status.NO_ROAD, len(trips)) - crossing_counts
    matched_counts = sum_by_group(fix_trips, status == Status.MATCHED, len(trips))
    lengths = sum_by_group(compute_row_indices(matches.piece_offsets), piece_lengths, len(trips))
    is_short = lengths < _MIN_ROUTE_LENGTH_M
    conditions = {
        OFF_MAP_REASON: (trips["pieces"] == 0) | (no_road_counts > half_counts),
        "it has only one fix": trips["fixes"] == 1,
        "most of its fixes fit no route": matched_counts < half_counts,
        "no plausible route joins its fixes": _find_moved_trips(network, fixes, matches, is_short),
        "the vehicle hardly moved": is_short,
    }
    return np.select(list(conditions.values()), list(conditions), "")


def _count_crossing_fixes(matches: Matches, piece_lengths: Floats) -> Floats:
    """Return each trip's number of NO_ROAD fixes between two road parts, as on a ferry.

    They do not count against the trip, however long the crossing takes.
    """
    trip_count = len(matches.trips)
    if not len(matches.fixes):
        return np.zeros(trip_count)
    is_approach = piece_lengths >= _MIN_APPROACH_LENGTH_M
    pieces = matches.pieces[is_approach]
    piece_trips = compute_row_indices(matches.piece_offsets)[is_approach]
    before = np.flatnonzero(piece_trips[:-1] == piece_trips[1:])
    trip_starts = matches.fix_offsets[piece_trips[before]]
    cumulative_counts = compute_offsets(matches.fixes["status"] == Status.NO_ROAD)
    counts = (
        cumulative_counts[trip_starts + pieces["first_fix"][before + 1]]
        - cumulative_counts[trip_starts + pieces["last_fix"][before]]
    )
    return sum_by_group(piece_trips[before], counts, trip_count)


def _count_exit_fixes(matches: Matches, piece_lengths: Floats) -> Floats:
    """Return each trip's number of NO_ROAD fixes after its last piece, if that piece is long.

    They do not count against the trip either: it left the map.
    """
    counts = np.zeros(len(matches.trips))
    trips = np.flatnonzero((matches.trips["pieces"] > 0) & (matches.trips["fixes"] > 0))
    last_pieces = matches.piece_offsets[trips + 1] - 1
    cumulative_counts = compute_offsets(matches.fixes["status"] == Status.NO_ROAD)
    last_fixes = matches.fix_offsets[trips] + matches.pieces["last_fix"][last_pieces]
    exit_counts = cumulative_counts[matches.fix_offsets[trips + 1]] - cumulative_counts[last_fixes]
    counts[trips] = np.where(piece_lengths[last_pieces] >= _MIN_EXIT_LENGTH_M, exit_counts, 0)
    return counts


def _find_moved_trips(network: Network, fixes: Fixes, matches: Matches, mask: Bools) -> Bools:
    """Return which of the trips in `mask` have inlier fixes too far apart for a parked vehicle."""
    has_moved = np.zeros(len(mask), bool)
    fix_trips = compute_row_indices(matches.fix_offsets)
    indices = np.flatnonzero(mask[fix_trips] & (matches.fixes["status"] != Status.WILD))
    if not len(indices):
        return has_moved
    x, y = project_fixes(network, fixes.lat[indices], fixes.lon[indices])
    trips, starts = np.unique(fix_trips[indices], return_index=True)
    width, height = (
        np.maximum.reduceat(axis, starts) - np.minimum.reduceat(axis, starts) for axis in (x, y)
    )
    max_drift_m = np.maximum(_MAX_DRIFT_M, _MAX_DRIFT_SIGMAS * matches.trips["noise"][trips])
    has_moved[trips] = np.hypot(width, height) > max_drift_m
    return has_moved
