"""Detection of a constant offset between fixes and the map, as a wrong datum causes.

In a city, shifted fixes still lie near some road, so they match, to the wrong routes. The test has
three stages, and data that fits the map leaves after the first, which is cheap:

1. Find the sampled trips whose fixes lie poorly on the roads.
2. Find the translation that puts most of their fixes on roads, by cross-correlation.
3. Match those trips with and without it. A chance alignment does not give connected routes.
"""

import math
from typing import NamedTuple

import numpy as np

from irl_core.matching.matcher import Matcher, project_fixes
from irl_core.matching.registration import (
    MAX_SHIFT_M,
    compute_road_proximity,
    estimate_shift,
    is_mean_positive,
)
from irl_core.matching.results import Status
from irl_core.network.network import Network
from irl_core.trips.traces import Fixes
from irl_core.utils.arrays import (
    Floats,
    Ints,
    compute_offsets,
    compute_row_indices,
    sum_by_group,
)

_MAX_SAMPLED_TRIPS = 200
_TARGET_SAMPLE_FIXES = 1500
_MIN_FIXES_PER_TRIP = 8  # that are sampled, if the trip has that many
_MIN_GOOD_PROXIMITY = 0.65  # a trip's mean; noise of 6 m gives 0.86, and 12 m gives 0.64
_MIN_AFFECTED_FRACTION = 0.25  # of the sampled trips
_DEDUPLICATION_CELL_M = 30.0  # so that a taxi rank or a depot counts once
_MIN_DISTINCT_FIXES = 40  # too few cannot give a significant peak
_MIN_SINGLE_TRIP_FIXES = 100  # one trip's fixes are correlated, so more are needed
_MAX_REGISTRATION_FIXES = 500
_MIN_SHIFT_M = 15.0  # a smaller offset is within the GPS noise and the width of a road
_MIN_SUBSET_TRIPS = 20  # with fewer affected trips, the shift must improve the whole sample
_MIN_GAIN_Z_SCORE = 4.0

_MAX_VERIFIED_TRIPS = 40
_TARGET_VERIFIED_FIXES = 2000
_MAX_RESIDUAL_M = 50.0  # also the residual of an unmatched fix
_MAX_RESIDUAL_RATIO = 0.8  # of the mean residual with the correction to that without
_MIN_MATCHED_FRACTION = 0.75  # of the fixes, with the correction

_CHINA_BOUNDS = (73.0, 18.0, 135.0, 54.0)  # west, south, east, north
_COMPASS_POINTS = (
    "north", "north-east", "east", "south-east", "south", "south-west", "west", "north-west",
)  # fmt: skip


class DatumShift(NamedTuple):
    """The displacement of fixes from their true positions."""

    east_m: float
    north_m: float
    affected_trip_count: int
    sampled_trip_count: int
    is_in_china: bool

    def format_message(self) -> str:
        """Return an error message with the offset, its likely cause and the remedy."""
        distance_m = math.hypot(self.east_m, self.north_m)
        bearing = math.degrees(math.atan2(self.east_m, self.north_m))
        direction = _COMPASS_POINTS[round(bearing / 45) % len(_COMPASS_POINTS)]
        east = f"{abs(self.east_m):,.0f} m {'east' if self.east_m >= 0 else 'west'}"
        north = f"{abs(self.north_m):,.0f} m {'north' if self.north_m >= 0 else 'south'}"
        if self.is_in_china:
            remedy = "in China usually GCJ-02 or BD-09; convert the coordinates to WGS 84"
        else:
            remedy = (
                "such as ED50, NAD27 or GCJ-02 in place of WGS 84; pass the trips' coordinate "
                "reference system as `crs=...`, or convert them"
            )
        return (
            f"the fixes have a constant offset of about {distance_m:,.0f} m to the {direction} of "
            f"the map's roads ({east}, {north}), in "
            f"{self.affected_trip_count} of {self.sampled_trip_count} sampled trips. "
            f"The likely cause is a wrong datum, {remedy}"
        )


class _SampledTrip(NamedTuple):
    """The fixes of a trip that lie within `MAX_SHIFT_M` of the map's extent."""

    indices: Ints  # in the batch's fixes
    points: Floats  # shape (fix_count, 2), in projected metres


def detect_datum_shift(matcher: Matcher, fixes: Fixes, fix_offsets: Ints) -> DatumShift | None:
    """Return the constant offset that a substantial part of the trips has, or None.

    It finds offsets from 15 m to 2 km along each axis. The result is deterministic.
    """
    network = matcher.network
    trips = _sample_trips(network, fixes, fix_offsets)
    if not trips:
        return None
    points, point_trips = _sample_points(trips)
    proximity = compute_road_proximity(network, points)
    fits_poorly = _average_by_trip(proximity, point_trips) < _MIN_GOOD_PROXIMITY
    if fits_poorly.mean() < _MIN_AFFECTED_FRACTION:
        return None

    distinct_points = _deduplicate_points(points[fits_poorly[point_trips]])
    min_point_count = _MIN_DISTINCT_FIXES if fits_poorly.sum() > 1 else _MIN_SINGLE_TRIP_FIXES
    if len(distinct_points) < min_point_count:
        return None
    shift = estimate_shift(
        network, distinct_points[_select_evenly(len(distinct_points), _MAX_REGISTRATION_FIXES)]
    )
    if shift is None or np.hypot(*shift) < _MIN_SHIFT_M:
        return None

    gains = compute_road_proximity(network, points - shift) - proximity
    is_affected = fits_poorly & (_average_by_trip(gains, point_trips) > 0)
    affected_trips = [trips[index] for index in np.flatnonzero(is_affected)]
    if is_affected.mean() < _MIN_AFFECTED_FRACTION:
        return None
    # A few of the worst trips often share an error by chance, which the other trips contradict.
    if len(affected_trips) < _MIN_SUBSET_TRIPS and not is_mean_positive(gains, _MIN_GAIN_Z_SCORE):
        return None
    if not _verify_shift(matcher, fixes, affected_trips, shift):
        return None
    west, south, east, north = _CHINA_BOUNDS
    is_in_china = west < network.projection.lon < east and south < network.projection.lat < north
    east_m, north_m = shift.tolist()
    return DatumShift(east_m, north_m, len(affected_trips), len(trips), is_in_china)


def _select_evenly(item_count: int, max_count: int) -> Ints:
    """Return at most `max_count` evenly spaced indices below `item_count`."""
    count = min(item_count, max_count)
    return np.arange(count) * item_count // count


def _sample_trips(network: Network, fixes: Fixes, fix_offsets: Ints) -> list[_SampledTrip]:
    """Return trips from all over the batch that have at least two fixes near the map."""
    margin_m = MAX_SHIFT_M + network.segments.length.max() / 2
    lower = np.array([axis.min() for axis in network.midpoints]) - margin_m
    upper = np.array([axis.max() for axis in network.midpoints]) + margin_m
    trips = []
    for trip_index in _select_evenly(len(fix_offsets) - 1, _MAX_SAMPLED_TRIPS):
        indices = np.arange(fix_offsets[trip_index], fix_offsets[trip_index + 1])
        points = np.column_stack(project_fixes(network, fixes.lat[indices], fixes.lon[indices]))
        is_near = ((lower < points) & (points < upper)).all(axis=1)
        if is_near.sum() >= 2:
            trips.append(_SampledTrip(indices[is_near], points[is_near]))
    return trips


def _sample_points(trips: list[_SampledTrip]) -> tuple[Floats, Ints]:
    """Return evenly spaced points of each trip, and the trip index of each point."""
    max_count = max(_TARGET_SAMPLE_FIXES // len(trips), _MIN_FIXES_PER_TRIP)
    samples = [trip.points[_select_evenly(len(trip.points), max_count)] for trip in trips]
    return np.concatenate(samples), compute_row_indices(compute_offsets(list(map(len, samples))))


def _average_by_trip(values: Floats, point_trips: Ints) -> Floats:
    point_counts = np.bincount(point_trips)
    return sum_by_group(point_trips, values, len(point_counts)) / point_counts


def _deduplicate_points(points: Floats) -> Floats:
    first_indices = np.unique(points // _DEDUPLICATION_CELL_M, axis=0, return_index=True)[1]
    return points[np.sort(first_indices)]


def _verify_shift(matcher: Matcher, fixes: Fixes, trips: list[_SampledTrip], shift: Floats) -> bool:
    """Return whether `trips` match well once `shift` is subtracted, and clearly better than now."""
    trips = [trips[index] for index in _select_evenly(len(trips), _MAX_VERIFIED_TRIPS)]
    max_count = _TARGET_VERIFIED_FIXES // len(trips)
    selections = [_select_evenly(len(trip.indices), max_count) for trip in trips]
    pairs = list(zip(trips, selections, strict=True))
    indices = np.concatenate([trip.indices[selection] for trip, selection in pairs])
    points = np.concatenate([trip.points[selection] for trip, selection in pairs])
    fix_offsets = compute_offsets(list(map(len, selections)))

    original = Fixes._make(column[indices] for column in fixes)
    lat, lon = matcher.network.projection.unproject(*(points - shift).T.copy())
    residuals = _compute_residuals(matcher, original._replace(lat=lat, lon=lon), fix_offsets)
    if (residuals < _MAX_RESIDUAL_M).mean() < _MIN_MATCHED_FRACTION:
        return False
    original_residuals = _compute_residuals(matcher, original, fix_offsets)
    return bool(residuals.mean() < _MAX_RESIDUAL_RATIO * original_residuals.mean())


def _compute_residuals(matcher: Matcher, fixes: Fixes, fix_offsets: Ints) -> Floats:
    """Return each fix's distance from its matched route, at most `_MAX_RESIDUAL_M`."""
    records = matcher.match(fixes, fix_offsets).fixes
    distances_m = np.where(records["status"] == Status.MATCHED, records["distance"], np.inf)
    return np.minimum(distances_m, _MAX_RESIDUAL_M)
