"""Whether a trace ends on its matched route, off the roads, or beyond the map."""

from typing import NamedTuple

import numpy as np

from irl_core.matching.matcher import project_fixes
from irl_core.matching.results import Matches, Status
from irl_core.network.network import Network
from irl_core.network.spatial_index import query_nearby
from irl_core.trips.traces import Fixes
from irl_core.utils.arrays import Array, Bools

_NEAR_DISTANCE_M = 200.0
# A last fix that exceeds one of these limits is a GPS fault, such as a fix at 0,0.
_MAX_SPEED_M_PER_S = 70.0  # since the previous fix
_MAX_EXCURSION_M = 500_000.0  # from the last matched fix
_ASSUMED_INTERVAL_S = 120.0  # between fixes without times


class TraceEnds(NamedTuple):
    """The classes of each trip's last fix. All are false for a trip without a piece."""

    is_near_match: Bools  # it is within 200 m of the last matched fix
    is_off_map: Bools  # it is not, and the matcher found no road for it
    has_left_map: Bools  # moreover no road is within 200 m, and a vehicle could have got there


def classify_trace_ends(network: Network, fixes: Fixes, matches: Matches) -> TraceEnds:
    """Return the classes of the last fix of each trip in `matches`."""
    trip_count = len(matches.trips)
    has_piece = matches.trips["pieces"] > 0
    ends = TraceEnds(has_piece, np.zeros(trip_count, bool), np.zeros(trip_count, bool))
    status = matches.fixes["status"]
    if trip_count == 1 and status[-1:].tolist() == [Status.MATCHED]:  # most requests
        return ends
    fix_offsets = matches.fix_offsets
    piece_offsets = matches.piece_offsets
    trips = np.flatnonzero(has_piece)
    for trip in trips[status[fix_offsets[trips + 1] - 1] != Status.MATCHED].tolist():
        last_fix = fix_offsets[trip + 1] - 1
        matched_fix = fix_offsets[trip] + matches.pieces["last_fix"][piece_offsets[trip + 1] - 1]
        indices = [matched_fix, last_fix - 1, last_fix]
        x, y = project_fixes(network, fixes.lat[indices], fixes.lon[indices])
        interval_s = fixes.time[last_fix] - fixes.time[last_fix - 1]
        ends.is_near_match[trip], ends.is_off_map[trip], ends.has_left_map[trip] = (
            classify_trace_end(network, x + 1j * y, interval_s, status[last_fix])
        )
    return ends


def classify_trace_end(
    network: Network, positions: Array, interval_s: float, status: int
) -> tuple[bool, bool, bool]:
    """Return the fields of `TraceEnds` for one trace, whose last fix is not matched.

    Args:
        network: The map.
        positions: The last matched fix and the last two fixes, as projected `x + iy`.
        interval_s: Between the last two fixes, or NaN.
        status: The `Status` of the last fix.
    """
    position = positions[2]
    excursion_m, step_m = np.abs(positions[:2] - position)
    if excursion_m < _NEAR_DISTANCE_M:
        return True, False, False
    if status == Status.OFF_ROUTE:
        return False, False, False
    if np.isnan(interval_s):
        interval_s = _ASSUMED_INTERVAL_S
    max_step_m = _NEAR_DISTANCE_M + _MAX_SPEED_M_PER_S * interval_s
    if step_m > max_step_m or excursion_m > _MAX_EXCURSION_M:
        return False, True, False
    nearby = query_nearby(
        network.spatial_index, position.real, position.imag, _NEAR_DISTANCE_M, max_count=1
    )
    return False, True, not len(nearby.segment)
