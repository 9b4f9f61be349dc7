"""The state of route choice training between fits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from irl_core.models.route_choice.context_classes import find_class_index
from irl_core.training.fitter import TrialClass
from irl_core.trips.context import TripContext
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Floats


@dataclass(frozen=True)
class TrialMixture:
    """The learned fields of a `RouteChoice`, with trial classes."""

    classes: tuple[TrialClass, ...]
    outlier_classes: tuple[TrialClass, ...]
    outlier_weight: float
    feature_only_weights: Floats
    offset_precision: float

    def compute_main_log_probabilities(
        self, routes: Routes, contexts: Sequence[TripContext]
    ) -> Floats:
        """Return log P(route) under the main component's class for each route's context."""
        route_class = np.array([find_class_index(self.classes, context) for context in contexts])
        log_probabilities = np.empty(routes.route_count)
        for class_index in np.unique(route_class):
            indices = np.flatnonzero(route_class == class_index)
            trial_class = self.classes[class_index]
            log_probabilities[indices] = trial_class.compute_log_probabilities(routes.take(indices))
        return log_probabilities

    def compute_log_probabilities(self, routes: Routes, contexts: Sequence[TripContext]) -> Floats:
        """Return log P(route) under the mixture, given a context for each route."""
        main = self.compute_main_log_probabilities(routes, contexts)
        if not self.outlier_classes:
            return main
        outlier = self.outlier_classes[0].compute_log_probabilities(routes)
        return mix_log_probabilities(main, outlier, self.outlier_weight)


def mix_log_probabilities(main: Floats, outlier: Floats, outlier_weight: Floats | float) -> Floats:
    """Return log((1 - outlier_weight) exp(main) + outlier_weight exp(outlier))."""
    return np.asarray(
        np.logaddexp(np.log1p(-outlier_weight) + main, np.log(outlier_weight) + outlier)
    )
