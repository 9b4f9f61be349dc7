"""An ordered set of trips whose routes are partitioned, so that no process needs to hold all."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from irl_core.network.network import Network
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Array, Bools, Ints, compute_offsets
from irl_core.utils.executor import LOCAL_EXECUTOR, Executor, Handle, Partitioned

_Piece = tuple[Demonstrations, Ints]  # some trips, and their indices in the set


@dataclass(frozen=True)
class TripSet:
    """Trips on an executor. The caller holds only `trip_count`.

    A computation on the routes is a map over `partitions`. One that needs every trip at once but no
    route, such as a sort or a quantile, is a task on `endpoints`.

    Attributes:
        partitions: The whole trips. A partition may be empty.
        indices: The index in the set of each trip of `partitions`.
        endpoints: All trips in the set's order, after `Demonstrations.drop_interior_steps`.
    """

    partitions: Partitioned[Demonstrations]
    indices: Partitioned[Ints]
    endpoints: Handle[Demonstrations]
    trip_count: int

    @staticmethod
    def from_partitions(partitions: Partitioned[Demonstrations]) -> TripSet:
        """Return the trips of `partitions`, in that order."""
        trip_counts = partitions.map(lambda trips: trips.trip_count).fetch()
        offsets = compute_offsets(trip_counts).tolist()
        indices = [
            handle.apply(lambda trips, start: start + np.arange(trips.trip_count), start)
            for handle, start in zip(partitions.handles, offsets, strict=False)
        ]
        endpoints = partitions.map(Demonstrations.drop_interior_steps).reduce(_concatenate_trips)
        return TripSet(partitions, Partitioned(indices), endpoints, offsets[-1])

    @staticmethod
    def from_trips(trips: Demonstrations | TripSet, executor: Executor = LOCAL_EXECUTOR) -> TripSet:
        """Return `trips` as one partition on `executor`. A `TripSet` is returned as it is."""
        if isinstance(trips, TripSet):
            return trips
        return TripSet.from_partitions(Partitioned.from_value(trips, executor))

    @property
    def executor(self) -> Executor:
        return self.partitions.executor

    def take(self, indices: Handle[Ints]) -> Self:
        """Return the trips at the distinct `indices`, in that order and in their partitions."""
        new_indices = self.scatter_column(indices.apply(_invert_indices, self.trip_count))
        return replace(
            self,
            partitions=self.partitions.map(lambda trips, new: trips.filter(new >= 0), new_indices),
            indices=new_indices.map(lambda new: new[new >= 0]),
            endpoints=self.endpoints.apply(Demonstrations.take, indices),
            trip_count=indices.compute(len),
        )

    def filter(self, mask: Handle[Bools]) -> Self:
        """Return the trips for which `mask` is true."""
        return self.take(mask.apply(np.flatnonzero))

    def shuffle_unique(self, seed: int = 0) -> Self:
        """Return what `Demonstrations.shuffle_unique` does."""
        return self.take(self.endpoints.apply(Demonstrations.compute_shuffle_indices, seed))

    def repartition(self, trip_partition: Handle[Ints], partition_count: int) -> Self:
        """Move each trip to the partition that `trip_partition` names, and sort the partitions."""
        targets = self.scatter_column(trip_partition)
        partitions = []
        indices = []
        for target in range(partition_count):
            pieces = self.partitions.map(_select_piece, self.indices, targets, target)
            merged = pieces.reduce(_merge_pieces, worker_index=target)
            partitions.append(merged.get_item(0))
            indices.append(merged.get_item(1))
        return replace(self, partitions=Partitioned(partitions), indices=Partitioned(indices))

    def scatter_column(self, column: Handle[Array]) -> Partitioned[Array]:
        """Return each partition's items of `column`, which has one for each trip of the set."""
        return self.indices.map(lambda indices, values: values[indices], column)

    def gather_column(self, column: Partitioned[Array]) -> Handle[Array]:
        """Return the inverse of `scatter_column`."""
        return column.reduce(_sort_values, self.indices)

    def count_steps(self) -> int:
        """Return the number of steps of all routes."""
        return self.partitions.map(lambda trips: len(trips.routes.segment)).compute_sum()

    def count_turns(self, network: Network) -> Ints:
        """Return how often the routes take each turn of `network`."""
        routes = self.partitions.map(lambda trips: trips.routes)
        return routes.map(Routes.count_turns, network).compute_sum()

    def fetch_trips(self) -> Demonstrations:
        """Return the whole trips in this process, in the set's order."""
        return self.partitions.reduce(_sort_trips, self.indices).fetch()


def _concatenate_trips(parts: list[Demonstrations]) -> Demonstrations:
    return parts[0] if len(parts) == 1 else Demonstrations.concatenate(parts)


def _invert_indices(indices: Ints, trip_count: int) -> Ints:
    """Return the position in `indices` of each index below `trip_count`, or -1."""
    positions = np.full(trip_count, -1)
    positions[indices] = np.arange(len(indices))
    return positions


def _sort_values(parts: list[Array], indices: list[Ints]) -> Array:
    return np.concatenate(parts)[np.concatenate(indices).argsort()]


def _sort_trips(parts: list[Demonstrations], indices: list[Ints]) -> Demonstrations:
    trips = _concatenate_trips(parts)
    all_indices = np.concatenate(indices)
    return trips if (np.diff(all_indices) > 0).all() else trips.take(all_indices.argsort())


def _select_piece(trips: Demonstrations, indices: Ints, targets: Ints, target: int) -> _Piece:
    mask = targets == target
    return trips.filter(mask), indices[mask]


def _merge_pieces(pieces: list[_Piece]) -> _Piece:
    indices = [piece_indices for _, piece_indices in pieces]
    return _sort_trips([trips for trips, _ in pieces], indices), np.sort(np.concatenate(indices))
