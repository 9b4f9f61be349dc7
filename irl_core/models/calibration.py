"""Conditional quantiles, estimated in equal-frequency bins of a covariate."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from irl_core.utils.arrays import Floats


class BinnedQuantiles(NamedTuple):
    """The quantiles of some values in each bin of a covariate."""

    bin_medians: Floats  # of the covariate, ascending
    quantiles: Floats  # shape (bins, levels)


def fit_binned_quantiles(
    covariate: Floats,
    values: Floats,
    levels: Sequence[float] | Floats,
    *,
    samples_per_bin: int,
    max_bin_count: int,
) -> BinnedQuantiles:
    """Return the quantiles of `values` at `levels`, in bins of `covariate`.

    There must be at least one sample. A bin has at least `samples_per_bin`, unless it is the only
    one.
    """
    bin_count = np.clip(len(covariate) // samples_per_bin, 1, max_bin_count)
    bins = np.array_split(np.argsort(covariate), bin_count)
    return BinnedQuantiles(
        np.array([np.median(covariate[indices]) for indices in bins]),
        np.array([np.quantile(values[indices], levels) for indices in bins]),
    )
