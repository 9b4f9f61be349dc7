"""The input of training: a `TripSet` with its privacy filter, partitioned by contributor."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from irl_core.network.network import Network
from irl_core.training.privacy import PartitionedFilter, PrivacyFilter
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.trip_set import TripSet
from irl_core.utils.arrays import Ints
from irl_core.utils.executor import Handle

_STEPS_PER_PARTITION = 5_000_000  # bounds a task's temporary arrays
_MAX_PARTITIONS_PER_WORKER = 8  # bounds the number of tasks


@dataclass(frozen=True)
class TrainingTrips(TripSet):
    """Trips whose partitions are sorted and, unless the filter is disabled, share no contributor.

    Attributes:
        endpoint_privacy: The filter whose records are the trips of `endpoints`.
        min_contributors: Its threshold.
    """

    network: Network
    endpoint_privacy: Handle[PrivacyFilter]
    min_contributors: int

    @classmethod
    def build(
        cls, network: Network, trips: Demonstrations | TripSet, *, is_filtered: bool = True
    ) -> Self:
        """Return `trips` in their order, which must be on `network`.

        Without `is_filtered`, the filter passes everything, so no result may be published.
        """
        trips = TripSet.from_trips(trips)
        privacy = trips.endpoints.apply(_build_filter, network, is_filtered)
        partition_count = _choose_partition_count(trips)
        trips = trips.repartition(
            privacy.apply(_assign_partitions, partition_count), partition_count
        )
        min_contributors = privacy.compute(lambda privacy: privacy.min_contributors)
        return cls(
            trips.partitions,
            trips.indices,
            trips.endpoints,
            trips.trip_count,
            network,
            privacy,
            min_contributors,
        )

    @cached_property
    def privacy(self) -> PartitionedFilter:
        """The filter whose records are the trips of `partitions`."""
        contributors = self.endpoint_privacy.apply(lambda privacy: privacy.contributors)
        return PartitionedFilter(self.scatter_column(contributors), self.min_contributors)

    def take(self, indices: Handle[Ints]) -> Self:
        """Return the trips at `indices`, in whose filter the threshold has to be met again."""
        privacy = self.endpoint_privacy.apply(PrivacyFilter.take, indices)
        return replace(super().take(indices), endpoint_privacy=privacy)

    def split_shared(self) -> Self:
        """Return each trip with only its pieces that pass the filter, which may be none.

        `endpoints` are still those of the whole trips.
        """
        return replace(self, partitions=self.privacy.split_trips(self.network, self.partitions))


def _build_filter(trips: Demonstrations, network: Network, is_filtered: bool) -> PrivacyFilter:
    if is_filtered:
        return PrivacyFilter.from_trips(network, trips)
    return PrivacyFilter.build_disabled(trips.trip_count)


def _choose_partition_count(trips: TripSet) -> int:
    worker_count = trips.executor.get_worker_count()
    partitions_per_worker = math.ceil(trips.count_steps() / (worker_count * _STEPS_PER_PARTITION))
    return worker_count * min(max(partitions_per_worker, 1), _MAX_PARTITIONS_PER_WORKER)


def _assign_partitions(privacy: PrivacyFilter, partition_count: int) -> Ints:
    """Return each trip's partition: contributors in round-robin order, the largest first."""
    trip_count = len(privacy.contributors)
    if not privacy.is_enabled:  # nothing is counted by contributor
        return np.arange(trip_count) % partition_count
    _, trip_contributor, trip_counts = np.unique(
        privacy.contributors, return_inverse=True, return_counts=True
    )
    ranks = np.argsort(-trip_counts, kind="stable").argsort()
    return ranks[trip_contributor] % partition_count
