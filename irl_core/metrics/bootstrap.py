"""Confidence intervals by the Bayesian bootstrap, clustered by driver."""

from typing import NamedTuple

import numpy as np

from irl_core.utils.arrays import Array, Ints

_RESAMPLE_COUNT = 300
_MIN_CLUSTER_COUNT = 20  # with fewer drivers, trips are resampled individually


class Estimate(NamedTuple):
    """A point estimate with its 95% interval. The field names are JSON keys."""

    value: float
    low: float
    high: float


def compute_bootstrap_interval(values: Array, drivers: Ints, *, median: bool = False) -> Estimate:
    """Return the mean, or the `median`, of one value a trip. The result is deterministic.

    One driver's trips are correlated, so they are resampled together. Driver 0 is unknown.
    """
    trip_indices = np.arange(len(drivers))
    cluster_keys = np.where(drivers == 0, trip_indices, drivers)
    clusters = np.unique(cluster_keys, return_inverse=True)[1]
    if clusters.max() + 1 < _MIN_CLUSTER_COUNT:
        clusters = trip_indices
    rng = np.random.default_rng(0)
    cluster_weights = rng.exponential(size=(_RESAMPLE_COUNT + 1, clusters.max() + 1))
    cluster_weights[0] = 1  # the point estimate

    def compute_statistic(weights: Array) -> float:
        if median:
            return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
        return float(np.average(values, weights=weights))

    value, *replicates = (compute_statistic(weights[clusters]) for weights in cluster_weights)
    return Estimate(value, *np.quantile(replicates, [0.025, 0.975]).tolist())
