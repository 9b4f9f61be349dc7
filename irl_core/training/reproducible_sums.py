"""Rounding that makes a floating-point sum independent of how its terms are partitioned.

Such sums otherwise differ in their last bits, and the optimisers amplify that into other models.
"""

import numpy as np

from irl_core.utils.arrays import Floats

_TERM_SCALE = 2.0**18
# A solver's counts differ by up to 10⁻¹² of their size, and a fit needs far less than these bits.
_COUNT_BITS = 14
_COUNT_OFFSET = 2.0**-10  # smaller counts are rounded as coarsely as this one
_LOSS_BITS = 28


def round_terms(values: Floats) -> Floats:
    """Return `values` rounded to multiples of 2⁻¹⁸, whose sums below 2³⁵ are exact."""
    rounded = values * _TERM_SCALE
    np.rint(rounded, out=rounded)
    rounded /= _TERM_SCALE
    return rounded


def round_counts(counts: Floats) -> Floats:
    """Return the sums `counts` with 14 significant bits, and as multiples of 2⁻²³.

    This is for sums whose terms are out of reach, such as a solver's. Two that differ in their last
    bits are then equal, unless they straddle a rounding boundary.
    """
    return _round_significand(counts + _COUNT_OFFSET, _COUNT_BITS) - _COUNT_OFFSET


def round_loss(value: float) -> float:
    """Return `value` with 28 significant bits, for the same purpose as `round_counts`."""
    return float(_round_significand(np.array(value), _LOSS_BITS))


def _round_significand(values: Floats, bit_count: int) -> Floats:
    """Return the high part of Veltkamp's splitting of finite `values`."""
    scaled = values * (2.0 ** (53 - bit_count) + 1)
    return scaled - (scaled - values)
