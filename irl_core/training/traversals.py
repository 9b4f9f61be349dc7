"""Timed passes over whole segments, and the shrunk ratios that are estimated from them."""

from typing import NamedTuple

import numpy as np

from irl_core.network.network import Network
from irl_core.training.privacy import PartitionedFilter
from irl_core.training.reproducible_sums import round_terms
from irl_core.training.training_trips import TrainingTrips
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import Array, Bools, Floats, Ints, compute_row_indices, sum_by_group
from irl_core.utils.executor import Partitioned
from irl_core.utils.hashing import hash_rows

SECONDS_PER_DAY = 86_400
_HALF_LIFE_DAYS = 120
_MIN_RECENCY_WEIGHT = 1 / 16
_RECENT_QUANTILE = 0.95  # not the maximum, which one wrong clock could set
_MAX_WAIT_S = 90.0  # on one segment; a longer wait is a stop, not traffic
_MAX_SLOWDOWN = 3  # of the time at the speed limit, before that wait


def compute_recency_weights(departures: Floats) -> Floats:
    """Return weights with a mean of 1 that halve with every 120 days of age.

    An undated trip counts as recent.
    """
    is_dated = np.isfinite(departures)
    if not is_dated.any():
        return np.ones(len(departures))
    recent_departure = np.quantile(departures[is_dated], _RECENT_QUANTILE)
    age_days = np.fmax(recent_departure - departures, 0) / SECONDS_PER_DAY
    weights = np.maximum(0.5 ** (age_days / _HALF_LIFE_DAYS), _MIN_RECENCY_WEIGHT)
    return np.asarray(weights / weights.mean())


def number_groups(*columns: Array) -> Ints:
    """Return a dense index for each row, equal where all columns are equal."""
    keys = hash_rows(*(column.astype(np.int64) for column in columns))
    return np.unique(keys, return_inverse=True)[1]


def number_areas(network: Network, size_m: float) -> Ints:
    """Return a dense index for the square of side `size_m` that holds each segment."""
    return number_groups(*(axis // size_m for axis in network.midpoints))


class Traversals(NamedTuple):
    """Timed passes over whole segments, in the order of their trips' steps."""

    segment: Array
    seconds: Floats
    trip: Array
    hour: Array  # the trip's `TripContext.hour_of_week`, or -1 if it is undated
    weight: Floats  # a result of `compute_recency_weights`

    def select_rows(self, mask: Bools) -> Traversals:
        """Return the passes for which `mask` is true."""
        return self if mask.all() else Traversals._make(column[mask] for column in self)


class TraversalSet(NamedTuple):
    """The traversals of each partition of some trips, with the filter whose records those are."""

    partitions: Partitioned[Traversals]
    privacy: PartitionedFilter

    @classmethod
    def from_trips(cls, trips: TrainingTrips, time_zone: str) -> TraversalSet:
        """Return the passes of `trips` that have a time at both ends."""
        weights = trips.endpoints.apply(lambda trips: compute_recency_weights(trips.departure))
        partitions = trips.partitions.map(
            _list_traversals, trips.scatter_column(weights), trips.network, time_zone
        )
        return cls(partitions, trips.privacy)

    def count_rows(self) -> int:
        """Return the number of passes."""
        return self.partitions.map(lambda rows: len(rows.trip)).compute_sum()

    def select_rows(self, mask: Partitioned[Bools]) -> TraversalSet:
        """Return the passes for which `mask` is true."""
        return self._replace(partitions=self.partitions.map(Traversals.select_rows, mask))

    def select_hours(self, hours: Ints) -> TraversalSet:
        """Return the passes of the trips that depart in one of `hours`."""
        partitions = self.partitions.map(lambda rows: rows.select_rows(np.isin(rows.hour, hours)))
        return self._replace(partitions=partitions)

    def find_shared(self, groups: Partitioned[Array]) -> Partitioned[Bools]:
        """Return whether each pass's entry in `groups` has enough contributors.

        A run of one trip's passes in one group is checked once, which is several times faster for
        groups of adjacent segments.
        """
        starts_run = self.partitions.map(_find_run_starts, groups)
        run_trips = self.partitions.map(lambda rows, mask: rows.trip[mask], starts_run)
        is_shared = self.privacy.take(run_trips).find_shared(groups.get_item(starts_run))
        return is_shared.map(lambda values, mask: values[mask.cumsum() - 1], starts_run)

    def select_shared(self, segment_group: Ints) -> TraversalSet:
        """Return the passes over those groups of segments that have enough contributors."""
        groups = self.partitions.map(lambda rows: segment_group[rows.segment])
        return self.select_rows(self.find_shared(groups))

    def compute_ratios(
        self,
        groups: Partitioned[Array],
        expected_s: Partitioned[Floats],
        group_count: int,
        prior_s: float,
    ) -> Floats:
        """Return each group's observed over expected time, shrunk towards 1 by `prior_s`."""
        totals = self.partitions.map(_sum_seconds, groups, expected_s, group_count)
        return _shrink_ratios(totals, prior_s)

    def rescale_groups(self, segment_seconds: Floats, segment_group: Ints, prior_s: float) -> None:
        """Multiply `segment_seconds` in place by each group's observed over expected time."""

        def sum_seconds(rows: Traversals) -> Floats:
            groups = segment_group[rows.segment]
            return _sum_seconds(rows, groups, segment_seconds[rows.segment], len(segment_group))

        segment_seconds *= _shrink_ratios(self.partitions.map(sum_seconds), prior_s)[segment_group]


def _list_traversals(
    trips: Demonstrations, trip_weights: Floats, network: Network, time_zone: str
) -> Traversals:
    routes = trips.routes
    step_seconds = np.diff(trips.entry_seconds, append=np.nan)
    # A route's first and last segments are driven only in part.
    is_interior = (routes.turn >= 0) & (np.roll(routes.turn, -1) >= 0)
    steps = np.flatnonzero(is_interior & (step_seconds >= 0))
    segments = routes.segment[steps]
    max_seconds = _MAX_SLOWDOWN * network.travel_time[segments] + _MAX_WAIT_S
    trip_indices = compute_row_indices(trips.step_offsets)[steps].astype(np.int32)
    trip_hours = [
        -1 if context.hour is None else context.hour_of_week
        for context in trips.build_contexts(time_zone)
    ]
    return Traversals(
        segments,
        np.minimum(step_seconds[steps], max_seconds),
        trip_indices,
        np.array(trip_hours, np.int8)[trip_indices],
        trip_weights[trip_indices],
    )


def _find_run_starts(rows: Traversals, groups: Array) -> Bools:
    starts_run = np.ones(len(groups), bool)
    starts_run[1:] = (groups[1:] != groups[:-1]) | (rows.trip[1:] != rows.trip[:-1])
    return starts_run


def _sum_seconds(rows: Traversals, groups: Array, expected_s: Floats, group_count: int) -> Floats:
    """Return each group's weighted observed and expected seconds, shape (2, group_count)."""
    observed_totals = sum_by_group(groups, round_terms(rows.weight * rows.seconds), group_count)
    expected_totals = sum_by_group(groups, round_terms(rows.weight * expected_s), group_count)
    return np.stack([observed_totals, expected_totals])


def _shrink_ratios(totals: Partitioned[Floats], prior_s: float) -> Floats:
    observed_totals, expected_totals = totals.compute_sum()
    return np.asarray((observed_totals + prior_s) / (expected_totals + prior_s))
