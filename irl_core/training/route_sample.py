"""The routes on which route choice is fitted, in the partitions of their trips."""

from typing import NamedTuple

import numpy as np

from irl_core.network.network import Network
from irl_core.training.driver_weights import compute_trip_weights
from irl_core.training.privacy import PartitionedFilter, SharedRoutes
from irl_core.training.reproducible_sums import round_terms
from irl_core.training.training_trips import TrainingTrips
from irl_core.trips.context import TripContext
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Bools, Floats, Ints, compute_offsets, concatenate_ranges
from irl_core.utils.executor import Partitioned


class RouteLabels(NamedTuple):
    """What is known of each route of a partition, apart from its steps."""

    rank: Ints  # its index among the routes of all partitions, in their trips' order
    context_index: Ints  # into `contexts`
    contexts: list[TripContext]  # one for each distinct `TripContext.context_values`

    def take(self, indices: Ints) -> RouteLabels:
        """Return the labels of the routes at `indices`."""
        return self._replace(rank=self.rank[indices], context_index=self.context_index[indices])


class RouteSample(NamedTuple):
    """Routes with a weight, a context and a contributor each.

    Offsets name locations, so they are fitted on `shared_routes` alone. The whole `routes` serve
    for map-wide feature weights.
    """

    network: Network
    routes: Partitioned[Routes]
    weights: Partitioned[Floats]
    labels: Partitioned[RouteLabels]
    privacy: PartitionedFilter
    shared_routes: Partitioned[Routes]
    source_routes: Partitioned[Ints]  # as in `SharedRoutes`

    @classmethod
    def from_trips(cls, trips: TrainingTrips, time_zone: str) -> RouteSample:
        """Return the routes of `trips`, with each driver's weight capped."""
        network = trips.network
        route_trip = trips.partitions.map(lambda trips: trips.route_trip)
        trip_weights = trips.endpoints.apply(lambda trips: compute_trip_weights(network, trips))
        route_counts = trips.partitions.map(lambda trips: np.diff(trips.route_offsets))
        first_ranks = trips.scatter_column(trips.gather_column(route_counts).apply(compute_offsets))
        return cls._apply_filter(
            network,
            trips.partitions.map(lambda trips: trips.routes),
            trips.scatter_column(trip_weights.apply(round_terms)).map(np.take, route_trip),
            trips.partitions.map(_label_routes, first_ranks, time_zone),
            trips.privacy.take(route_trip),
        )

    @property
    def shared_weights(self) -> Partitioned[Floats]:
        """The weight of each of `shared_routes`."""
        return self.weights.map(np.take, self.source_routes)

    def count_shared_routes(self) -> int:
        """Return the number of `shared_routes`."""
        return self.source_routes.map(len).compute_sum()

    def select_routes(self, mask: Partitioned[Bools]) -> RouteSample:
        """Return the routes in `mask`, with the privacy filter applied to them alone."""
        indices: Partitioned[Ints] = mask.map(np.flatnonzero)
        return self._apply_filter(
            self.network,
            self.routes.map(Routes.take, indices),
            self.weights.map(np.take, indices),
            self.labels.map(RouteLabels.take, indices),
            self.privacy.take(indices),
        )

    def scale_weights(self, factors: Partitioned[Floats]) -> RouteSample:
        """Return the same routes, with each weight multiplied by its factor."""
        weights = self.weights.map(lambda weights, factors: round_terms(weights * factors), factors)
        return self._replace(weights=weights)

    @classmethod
    def _apply_filter(
        cls,
        network: Network,
        routes: Partitioned[Routes],
        weights: Partitioned[Floats],
        labels: Partitioned[RouteLabels],
        privacy: PartitionedFilter,
    ) -> RouteSample:
        shared: Partitioned[SharedRoutes] = privacy.split_routes(network, routes)
        shared_routes = shared.map(lambda shared: shared.routes)
        source_routes = shared.map(lambda shared: shared.source_route)
        return cls(network, routes, weights, labels, privacy, shared_routes, source_routes)


def _label_routes(trips: Demonstrations, first_ranks: Ints, time_zone: str) -> RouteLabels:
    """`first_ranks` has the rank of each trip's first route."""
    indices_by_values: dict[tuple[tuple[str, str], ...], int] = {}
    contexts: list[TripContext] = []
    trip_indices = []
    for context in trips.build_contexts(time_zone):
        index = indices_by_values.setdefault(tuple(context.context_values.items()), len(contexts))
        if index == len(contexts):
            contexts.append(context)
        trip_indices.append(index)
    ranks = concatenate_ranges(first_ranks, np.diff(trips.route_offsets))
    return RouteLabels(ranks, np.array(trip_indices, np.int64)[trips.route_trip], contexts)
