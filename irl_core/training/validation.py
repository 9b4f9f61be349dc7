"""The validation set of route choice, and the test of whether a change helps on it."""

from typing import NamedTuple

import numpy as np

from irl_core.network.network import Network
from irl_core.training.driver_weights import compute_trip_weights
from irl_core.training.trial_mixture import TrialMixture
from irl_core.trips.context import TripContext
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Bools, Floats

MIN_VALIDATION_ROUTES = 15  # fewer decide nothing


class ValidationRoutes(NamedTuple):
    """Whole routes with a weight and a context each."""

    routes: Routes
    weights: Floats
    contexts: list[TripContext]

    @classmethod
    def from_trips(
        cls, network: Network, trips: Demonstrations, time_zone: str
    ) -> ValidationRoutes:
        """Return the routes of `trips`, with each driver's weight capped."""
        route_trip = trips.route_trip
        trip_contexts = trips.build_contexts(time_zone)
        return cls(
            trips.routes,
            compute_trip_weights(network, trips)[route_trip],
            [trip_contexts[trip] for trip in route_trip.tolist()],
        )

    @property
    def can_validate(self) -> bool:
        return bool(self.weights.sum() >= MIN_VALIDATION_ROUTES)

    def select_routes(self, mask: Bools) -> ValidationRoutes:
        """Return the routes in `mask`."""
        indices = np.flatnonzero(mask)
        contexts = [self.contexts[index] for index in indices.tolist()]
        return ValidationRoutes(self.routes.take(indices), self.weights[indices], contexts)

    def is_improvement(
        self,
        candidate: TrialMixture,
        current: TrialMixture,
        min_standard_errors: float,
        min_gain: float = 0.0,
    ) -> bool:
        """Return whether the mean gain in log-probability exceeds both bounds.

        `min_gain` is in nats per route. With too few routes, nothing is an improvement.
        """
        if not self.can_validate:
            return False
        gains = candidate.compute_log_probabilities(self.routes, self.contexts)
        gains -= current.compute_log_probabilities(self.routes, self.contexts)
        mean_gain = float(np.average(gains, weights=self.weights))
        deviations = self.weights * (gains - mean_gain)
        standard_error = float(np.sqrt((deviations**2).sum()) / self.weights.sum())
        return mean_gain > max(min_standard_errors * standard_error, min_gain)
