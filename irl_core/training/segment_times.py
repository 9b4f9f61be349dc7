"""Driving times by segment: the speed limits', rescaled by ever finer groups of roads and hours."""

import numpy as np

from irl_core.models.travel_time import MAX_SPEED, HourlyProfiles, get_period_index
from irl_core.network.network import Network
from irl_core.training.traversals import Traversals, TraversalSet, number_areas, number_groups
from irl_core.trips.context import HOURS_OF_WEEK, PERIODS, TripContext
from irl_core.utils.arrays import Array, Bools, Floats, Ints
from irl_core.utils.executor import Partitioned

_LARGE_AREA_M = 3200
_HOURLY_AREA_M = 1600
_SMALL_AREA_M = 800
_PRIOR_S = 100.0  # each group counts as also driven for this long at its expected pace
_TIME_OF_DAY_PRIOR_S = 2000.0  # the same within a time of day, whose trips share a day's traffic
_WAY_TIME_OF_DAY_PRIOR_S = 500.0
_MAX_SPEEDING = 30 / 3.6  # in m/s above the speed limit
_BASE_SECONDS = 1e-3  # added, so that a segment without length has a time to rescale
_HOURS = np.arange(HOURS_OF_WEEK)
_HOUR_PERIOD = np.array(
    [get_period_index(TripContext(hour % 24, weekend=hour >= 24)) for hour in range(HOURS_OF_WEEK)]
)
_HOUR_BLOCK = (_HOURS + 1) // 3  # three hours, aligned so that 8:00 to 10:59 is one block


class SegmentTimeFitter:
    """Fits each level of the hierarchy from the traversals that pass the privacy filter there."""

    def __init__(self, network: Network, traversals: TraversalSet) -> None:
        self._network = network
        self._traversals = traversals
        segments = network.segments
        self._each_segment = np.arange(network.segment_count)
        self._whole_map = np.zeros_like(self._each_segment)
        self._large_areas = number_areas(network, _LARGE_AREA_M)
        self._directed_ways = number_groups(segments.way, segments.from_node < segments.to_node)
        self._shared = traversals.select_shared(self._each_segment)
        # Matching moves time between neighbouring segments, so a mean can be impossibly short.
        max_speeds = np.minimum(segments.speed + _MAX_SPEEDING, MAX_SPEED)
        self._min_seconds = np.minimum(segments.length / max_speeds, network.travel_time)

    def fit_period_seconds(self) -> Floats:
        """Return `TravelTimes.segment_seconds`."""
        seconds = np.tile(self._fit_all_day_seconds(), (len(PERIODS) + 1, 1))
        for period, period_seconds in enumerate(seconds[:-1]):
            in_period = self._traversals.select_hours(_HOURS[period == _HOUR_PERIOD])
            in_period.select_shared(self._whole_map).rescale_groups(
                period_seconds, self._whole_map, _TIME_OF_DAY_PRIOR_S
            )
            shared = in_period.select_shared(self._each_segment)
            shared.rescale_groups(period_seconds, self._large_areas, _TIME_OF_DAY_PRIOR_S)
            shared.rescale_groups(period_seconds, self._directed_ways, _WAY_TIME_OF_DAY_PRIOR_S)
        return np.maximum(seconds, self._min_seconds)

    def fit_hourly_factors(self, period_seconds: Floats) -> Floats:
        """Return `TravelTimes.hourly_factors`."""
        dated = self._traversals.select_hours(_HOURS)
        dated = dated.select_rows(dated.find_shared(dated.partitions.map(lambda rows: rows.hour)))
        hours = dated.partitions.map(lambda rows: rows.hour)
        expected_s = dated.partitions.map(_look_up_seconds, period_seconds, np.ones(HOURS_OF_WEEK))
        return dated.compute_ratios(hours, expected_s, HOURS_OF_WEEK, _TIME_OF_DAY_PRIOR_S)

    def fit_profiles(self, period_seconds: Floats, hourly_factors: Floats) -> HourlyProfiles:
        """Return the hourly factors of slowness classes, areas and directed ways, multiplied."""
        dated = self._shared.select_hours(_HOURS)
        expected_s = dated.partitions.map(_look_up_seconds, period_seconds, hourly_factors)
        slowdowns = period_seconds[-1] / (self._network.travel_time + _BASE_SECONDS)
        slowness_classes = number_groups(np.clip(2 * np.log2(slowdowns) // 1, -2, 7))

        levels = []
        for segment_group, hour_block, prior_s in (
            (slowness_classes, _HOURS, _TIME_OF_DAY_PRIOR_S),
            (number_areas(self._network, _HOURLY_AREA_M), _HOURS, _TIME_OF_DAY_PRIOR_S),
            (self._directed_ways, _HOUR_BLOCK, _WAY_TIME_OF_DAY_PRIOR_S),
        ):
            level = _fit_hourly_level(dated, expected_s, segment_group, hour_block, prior_s)
            expected_s = dated.partitions.map(_apply_profiles, expected_s, level)
            levels.append(level)

        # The speed limit is part of the key, because a profile's segments share one speed bound.
        segment_profile = number_groups(
            self._network.segments.speed, *(level.segment_profile for level in levels)
        )
        representatives = np.unique(segment_profile, return_index=True)[1]
        factors = np.ones((HOURS_OF_WEEK, len(representatives)))
        for level in levels:
            factors *= level.factors[:, level.segment_profile[representatives]]
        min_factors = np.zeros((len(PERIODS), len(representatives)))
        for period_min_factors, seconds in zip(min_factors, period_seconds[:-1], strict=True):
            np.maximum.at(period_min_factors, segment_profile, self._min_seconds / seconds)
        factors = np.maximum(factors, min_factors[_HOUR_PERIOD] / hourly_factors[:, None])
        return HourlyProfiles(segment_profile.astype(np.int32), factors.astype(np.float32))

    def _fit_all_day_seconds(self) -> Floats:
        segments = self._network.segments
        road_kinds = number_groups(segments.road_class, segments.speed // 3)
        junction_kinds = number_groups(
            segments.signals > 0, segments.node_degree > 2, np.log2(segments.length + 10) // 1
        )
        seconds = self._network.travel_time + _BASE_SECONDS
        # These groups name no location, so they may learn from segments that are not shared.
        for groups in (self._whole_map, road_kinds, junction_kinds):
            shared = self._traversals.select_shared(groups)
            shared.rescale_groups(seconds, groups, _PRIOR_S)
        small_areas = number_areas(self._network, _SMALL_AREA_M)
        for groups in (self._large_areas, small_areas, self._directed_ways, self._each_segment):
            self._shared.rescale_groups(seconds, groups, _PRIOR_S)
        return seconds


def _look_up_seconds(rows: Traversals, period_seconds: Floats, hourly_factors: Floats) -> Floats:
    return np.asarray(
        period_seconds[_HOUR_PERIOD[rows.hour], rows.segment] * hourly_factors[rows.hour]
    )


def _apply_profiles(rows: Traversals, seconds: Floats, profiles: HourlyProfiles) -> Floats:
    return np.asarray(seconds * profiles.factors[rows.hour, profiles.segment_profile[rows.segment]])


def _fit_hourly_level(
    dated: TraversalSet,
    expected_s: Partitioned[Floats],
    segment_group: Ints,
    hour_block: Array,
    prior_s: float,
) -> HourlyProfiles:
    """Return a ratio for each group of segments in each block of hours.

    All groups without a shared traversal get profile 0, whose factors are 1.
    """

    def compute_keys(rows: Traversals) -> Array:
        return np.asarray(segment_group[rows.segment] * HOURS_OF_WEEK + hour_block[rows.hour])

    def count_shared_rows(rows: Traversals, mask: Bools) -> Ints:
        return np.bincount(segment_group[rows.segment[mask]], minlength=len(segment_group))

    is_shared = dated.find_shared(dated.partitions.map(compute_keys))
    is_fitted = dated.partitions.map(count_shared_rows, is_shared).compute_sum() > 0
    segment_profile = np.where(is_fitted, is_fitted.cumsum(), 0)[segment_group]
    profile_count = int(is_fitted.sum()) + 1
    weighted = dated.partitions.map(
        lambda rows, mask: rows._replace(weight=np.where(mask, rows.weight, 0)), is_shared
    )
    entries = dated.partitions.map(
        lambda rows: hour_block[rows.hour] * profile_count + segment_profile[rows.segment]
    )
    ratios = dated._replace(partitions=weighted).compute_ratios(
        entries, expected_s, HOURS_OF_WEEK * profile_count, prior_s
    )
    return HourlyProfiles(segment_profile, ratios.reshape(HOURS_OF_WEEK, -1)[hour_block])
