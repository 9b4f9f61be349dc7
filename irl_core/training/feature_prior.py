"""What whole routes say about the map-wide feature weights, which name no location.

The privacy filter removes most steps of a small fleet, and above all those on minor roads. Weights
fitted on the remainder alone would be biased against such roads.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from irl_core.models.route_choice.linear_costs import LinearCosts
from irl_core.network.network import Network
from irl_core.optimization.preconditioner import estimate_hessian_diagonal
from irl_core.training.fitter import Fitter
from irl_core.training.loss import build_turn_count_matrix, sum_turn_counts
from irl_core.training.route_sample import RouteSample
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Array, Bools, Floats

# The remaining steps are the popular ones, so they make drivers look more alike than they are. The
# removed steps count this many times to offset that. On held-out Porto routes, 300 gives a higher
# likelihood than 10, for 400 and for 6,000 training trips.
_REMOVED_STEP_WEIGHT = 300.0


class FeaturePrior(NamedTuple):
    """A Gaussian approximation of the likelihood of the steps that the filter removed."""

    mean: Floats
    precision: Floats

    def multiply_into(self, linear_costs: LinearCosts) -> None:
        """Multiply the feature weights' prior in `linear_costs` by this Gaussian, in place."""
        mean = linear_costs.unpack_parameters(linear_costs.prior_mean).feature_weights
        precision = linear_costs.unpack_parameters(linear_costs.prior_precision).feature_weights
        precision += self.precision
        mean += (self.mean - mean) * self.precision / precision


def exclude_rare_features(fitter: Fitter, sample: RouteSample) -> RouteSample:
    """Give a weight of 0 to each route with a feature that too few contributors drove.

    Such a feature, for example the map's only toll road, does name a location.
    """
    design_matrix = fitter.build_feature_costs().build_design_matrix()
    turn_features = sample.routes.executor.store_value(abs(design_matrix))
    records = sample.routes.map(_list_route_features, fitter.network, turn_features)
    route_indices = records.get_item(0)
    is_shared = sample.privacy.take(route_indices).find_shared(records.get_item(1))
    return sample._replace(weights=sample.weights.map(_zero_weights, route_indices, is_shared))


def _list_route_features(
    routes: Routes, network: Network, turn_features: sparse.csr_array
) -> tuple[Array, Array]:
    """Return the route and the feature of each pair of a route and a feature that it has."""
    route_indices, feature_indices = (
        build_turn_count_matrix(network, routes) @ turn_features
    ).nonzero()
    return route_indices, feature_indices


def _zero_weights(weights: Floats, route_indices: Array, is_shared: Bools) -> Floats:
    weights = weights.copy()
    weights[route_indices[~is_shared]] = 0
    return weights


def build_feature_prior(
    fitter: Fitter, sample: RouteSample, feature_only_weights: Floats
) -> FeaturePrior:
    """Return the Gaussian for `sample`, centred on weights that were fitted on whole routes."""
    sample = exclude_rare_features(fitter, sample)
    whole_counts = sum_turn_counts(fitter.network, sample.routes, sample.weights)
    shared_counts = sum_turn_counts(fitter.network, sample.shared_routes, sample.shared_weights)
    removed_counts = _REMOVED_STEP_WEIGHT * np.maximum(whole_counts - shared_counts, 0)
    squared_totals = fitter.build_feature_costs().compute_feature_totals(removed_counts, power=2)
    return FeaturePrior(feature_only_weights, estimate_hessian_diagonal(squared_totals))
