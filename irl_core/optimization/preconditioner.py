"""A diagonal preconditioner for the likelihood of linear costs with a Gaussian prior."""

import numpy as np

from irl_core.utils.arrays import Floats

# The Hessian is the features' covariance given a route's ends. The ends fix most of a route, so
# a feature's variance is only about this fraction of its sum of squares.
_VARIANCE_FRACTION = 0.1


def estimate_hessian_diagonal(squared_feature_totals: Floats) -> Floats:
    """Return the likelihood's approximate Hessian diagonal, from each feature's sum of squares."""
    return _VARIANCE_FRACTION * squared_feature_totals


def compute_diagonal_scale(
    squared_feature_totals: Floats, prior_precision: Floats | float
) -> Floats:
    """Return the step in each parameter over which the loss has a curvature of about 1."""
    hessian_diagonal = estimate_hessian_diagonal(squared_feature_totals) + prior_precision
    return np.asarray(1 / np.sqrt(hessian_diagonal))
