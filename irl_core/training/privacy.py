"""The privacy filter: a model learns about a location only what three contributors did there.

This module holds the only threshold. `PrivacyFilter.compute_weights` applies it to any grouping of
records, and the other methods apply that to routes and to trip ends. `PartitionedFilter` implements
them all, for records that may be on several workers. See docs/privacy.md.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from irl_core.network.network import Network
from irl_core.training.contribution_caps import compute_capped_weights
from irl_core.training.contributors import identify_contributors
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Array, Bools, Floats, Ints, compute_offsets, compute_row_indices
from irl_core.utils.executor import Partitioned

MIN_CONTRIBUTORS = 3


class SharedRoutes(NamedTuple):
    """The pieces of some routes that pass the filter."""

    routes: Routes
    source_route: Ints  # for each piece, the index of the route that it was cut from
    source_step: Ints  # for each step, its index among the steps of the whole routes


class GeneralisedRecords(NamedTuple):
    """For each record, the finest area in which it passes the filter."""

    area: Ints  # -1 if there is none
    weight: Floats  # from 0 to 1, as `PrivacyFilter.compute_weights` gives it


@dataclass(frozen=True)
class PrivacyFilter:
    """The contributors of some records, such as trips, routes or steps, and the threshold.

    A filter counts only its own records. So `take` gives the filter for a subset, such as the
    trips of one context class, in which the threshold has to be met again.
    """

    contributors: Ints  # a label for each record, negative where the trip has no driver id
    min_contributors: int = MIN_CONTRIBUTORS

    @classmethod
    def from_trips(cls, network: Network, trips: Demonstrations) -> Self:
        """Return the filter for `trips`. It is disabled if they have too few contributors."""
        contributors = identify_contributors(network, trips)
        is_personal = len(np.unique(contributors)) < MIN_CONTRIBUTORS
        return cls(contributors, 1 if is_personal else MIN_CONTRIBUTORS)

    @classmethod
    def build_disabled(cls, record_count: int) -> Self:
        """Return a filter that passes everything, for results that are not published."""
        return cls(np.zeros(record_count, np.int64), min_contributors=1)

    @property
    def is_enabled(self) -> bool:
        return self.min_contributors > 1

    @property
    def contributor_count(self) -> int:
        return len(np.unique(self.contributors))

    def take(self, indices: Array) -> Self:
        """Return the filter for the records at `indices`, which may repeat or be a mask."""
        return replace(self, contributors=self.contributors[indices])

    def compute_weights(self, groups: Array) -> Floats:
        """Return how much each record may count in its group, from 0 to 1.

        In a group, no contributor counts for more records than its third most frequent one has.
        So a group with fewer than three counts for nothing, and two passers-by do not expose a
        commuter's twenty trips. Contributors with and without an id are ranked separately, and
        the higher limit applies, because a trip without an id may be a known driver's.

        Args:
            groups: An integer for each record. Equal values form a group.
        """
        [weights] = self._as_partition().compute_weights(Partitioned.from_value(groups)).fetch()
        return weights

    def find_shared(self, groups: Array) -> Bools:
        """Return whether each record's group has enough contributors."""
        return self.compute_weights(groups) > 0

    def split_routes(self, network: Network, routes: Routes) -> SharedRoutes:
        """Cut `routes` at every turn with too few contributors. The records are the routes.

        A step remains if a shared turn enters or leaves it, so every remaining segment has enough
        contributors too. Cutting the result again changes nothing.
        """
        partitions = Partitioned.from_value(routes)
        [shared] = self._as_partition().split_routes(network, partitions).fetch()
        return shared

    def split_trips(self, network: Network, trips: Demonstrations) -> tuple[Demonstrations, Ints]:
        """Apply `split_routes` to `trips`, which are the records.

        Returns:
            The trips that have a piece left, and their indices in `trips`. None has
            `end_observed`, since a cut is not a destination: use `generalise_areas` for ends.
        """
        [split] = self._as_partition().split_trips(network, Partitioned.from_value(trips)).fetch()
        has_piece = np.diff(split.route_offsets) > 0
        return split.filter(has_piece), np.flatnonzero(has_piece)

    def generalise_areas(
        self, areas: Array, locations: Array, keys: Array | None = None
    ) -> GeneralisedRecords:
        """Assign each record to the finest area in which it has enough contributors beside it.

        A record counts at one level only, so subtracting an area's count from that of its parent
        isolates nobody.

        Args:
            areas: The area of each location, shape (levels, locations), finest level first. No
                area index occurs on two levels.
            locations: The location of each record, as a column of `areas`.
            keys: A condition for each record, such as its hour. Only records with equal keys
                count together.
        """
        key_indices = np.zeros(len(locations), np.int64)
        if keys is not None:
            key_indices = np.unique(keys, return_inverse=True)[1]
        partitions = self._as_partition().generalise_areas(
            areas, Partitioned.from_value(locations), Partitioned.from_value(key_indices)
        )
        return partitions.fetch()[0]

    def _as_partition(self) -> PartitionedFilter:
        return PartitionedFilter(Partitioned.from_value(self.contributors), self.min_contributors)


@dataclass(frozen=True)
class PartitionedFilter:
    """A `PrivacyFilter` for records that are partitioned by contributor.

    No contributor may have records in two partitions, or it would count as two. The results then
    do not depend on the partitioning. Only each group's highest counts leave a partition.
    """

    contributors: Partitioned[Ints]
    min_contributors: int

    @property
    def is_enabled(self) -> bool:
        return self.min_contributors > 1

    def take(self, indices: Partitioned[Array]) -> Self:
        """Return the filter for each partition's records at `indices`, which may be a mask."""
        return replace(self, contributors=self.contributors.get_item(indices))

    def compute_weights(self, groups: Partitioned[Array]) -> Partitioned[Floats]:
        """Return what `PrivacyFilter.compute_weights` does."""
        if not self.is_enabled:
            return groups.map(lambda partition: np.ones(len(partition)))
        return compute_capped_weights(groups, self.contributors, self.min_contributors)

    def find_shared(self, groups: Partitioned[Array]) -> Partitioned[Bools]:
        """Return whether each record's group has enough contributors."""
        return self.compute_weights(groups).map(lambda weights: weights > 0)

    def split_routes(
        self, network: Network, routes: Partitioned[Routes]
    ) -> Partitioned[SharedRoutes]:
        """Return what `PrivacyFilter.split_routes` does."""
        if not self.is_enabled:
            return routes.map(_share_whole_routes)
        turn_filter = self.take(routes.map(_list_turn_routes))
        is_shared = turn_filter.find_shared(routes.map(_compute_turn_keys, network.segment_count))
        return routes.map(_cut_routes, is_shared, network)

    def split_trips(
        self, network: Network, trips: Partitioned[Demonstrations]
    ) -> Partitioned[Demonstrations]:
        """As `PrivacyFilter.split_trips`, but a trip without a piece remains, with no route."""
        route_filter = self.take(trips.map(lambda partition: partition.route_trip))
        shared = route_filter.split_routes(network, trips.map(lambda partition: partition.routes))
        return trips.map(_replace_routes, shared)

    def generalise_areas(
        self, areas: Array, locations: Partitioned[Array], keys: Partitioned[Array]
    ) -> Partitioned[GeneralisedRecords]:
        """As `PrivacyFilter.generalise_areas`, for `keys` from 0 to 2³¹."""
        area_count = int(areas.max()) + 1
        records = locations.map(
            lambda partition: GeneralisedRecords(
                np.full(len(partition), -1), np.zeros(len(partition))
            )
        )
        for level_areas in areas:
            pending = records.map(lambda partition: np.flatnonzero(partition.area < 0))
            groups = pending.map(_compute_area_groups, locations, keys, level_areas, area_count)
            weights = self.take(pending).compute_weights(groups)
            records = records.map(_assign_areas, pending, groups, weights, area_count)
        return records


def _share_whole_routes(routes: Routes) -> SharedRoutes:
    return SharedRoutes(routes, np.arange(routes.route_count), np.arange(len(routes.segment)))


def _list_turn_routes(routes: Routes) -> Ints:
    """Return the route index of each step that a turn enters."""
    return compute_row_indices(routes.offsets)[routes.turn >= 0]


def _compute_turn_keys(routes: Routes, segment_count: int) -> Ints:
    """Return a key for the two segments of each step that a turn enters."""
    steps = np.flatnonzero(routes.turn >= 0)
    from_segments = routes.segment[steps - 1].astype(np.int64)
    return from_segments * segment_count + routes.segment[steps]


def _cut_routes(routes: Routes, is_shared_turn: Bools, network: Network) -> SharedRoutes:
    has_shared_entry = np.zeros(len(routes.turn), bool)
    has_shared_entry[routes.turn >= 0] = is_shared_turn
    steps = np.flatnonzero(has_shared_entry | np.roll(has_shared_entry, -1))
    offsets = np.flatnonzero(np.append(~has_shared_entry[steps], True))
    # Turns are looked up again, since a piece may start inside a via-way restriction.
    pieces = Routes.from_segments_unchecked(network, offsets, routes.segment[steps])
    source_routes = routes.offsets.searchsorted(steps[offsets[:-1]], "right") - 1
    return SharedRoutes(pieces, source_routes, steps)


def _replace_routes(trips: Demonstrations, shared: SharedRoutes) -> Demonstrations:
    piece_counts = np.bincount(trips.route_trip[shared.source_route], minlength=trips.trip_count)
    return replace(
        trips,
        end_observed=np.zeros(trips.trip_count, bool),
        route_offsets=compute_offsets(piece_counts),
        routes=shared.routes,
        entry_seconds=trips.entry_seconds[shared.source_step],
    )


def _compute_area_groups(
    indices: Ints, locations: Array, keys: Array, location_areas: Array, area_count: int
) -> Ints:
    groups: Ints = keys[indices].astype(np.int64) * area_count + location_areas[locations[indices]]
    return groups


def _assign_areas(
    records: GeneralisedRecords, indices: Ints, groups: Ints, weights: Floats, area_count: int
) -> GeneralisedRecords:
    """Return `records`, in which those at `indices` with a weight have their group's area."""
    result = GeneralisedRecords(records.area.copy(), records.weight.copy())
    is_shared = weights > 0
    result.area[indices[is_shared]] = groups[is_shared] % area_count
    result.weight[indices] = weights
    return result
