"""Compact weights: the upper 32 bits of an extended-range float, for stored hub labels.

They have the same range, and 10 fraction bits, so rounding changes a weight by at most 0.05%. A
vector of them takes half the memory, and half the SIMD instructions.
"""

import math
from typing import NamedTuple

import numpy as np

from irl_core.solver import extended_float
from irl_core.solver.simd import (
    VECTOR_WIDTH,
    bit_cast_to_float,
    broadcast,
    load_vector,
    maximum,
    reduce_max,
    reduce_sum,
    store_vector,
    widen_to_int64,
)
from irl_core.utils.arrays import Array, Indices, Ints
from irl_core.utils.jit import compile_inline

_DROPPED_BITS = 32
_FRACTION_BITS = 10
_EXPONENT_MASK = -1 << _FRACTION_BITS
_ONE = extended_float.ONE >> _DROPPED_BITS
_MIN_NONZERO = extended_float.MIN_NONZERO >> _DROPPED_BITS
_FLOAT32_BIAS = 127 << _FRACTION_BITS
_FLOAT32_SHIFT = 23 - _FRACTION_BITS
# A term counts as at least 2⁻¹⁰⁰ of the unit, since subnormal floats are slow on some CPUs.
_MAX_EXPONENT_SPREAD = 100 << _FRACTION_BITS
_MAX_UNIT_ERROR = 60 << _FRACTION_BITS
_EXTENDED_UNIT = 1 << (_DROPPED_BITS + _FRACTION_BITS)  # of an extended-range float's exponent


class SplitWeights(NamedTuple):
    """The other operand of a dot product with compact weights, in single precision.

    Attributes:
        exponents: Unbiased and unshifted: adding one to a compact weight multiplies that by 2ᵉ.
        mantissas: Float32 values in [1, 2].
    """

    exponents: Indices
    mantissas: Array


@compile_inline
def compress_weight(weight: int) -> int:
    """Return the compact weight that is closest to an extended-range float."""
    if weight < extended_float.MIN_NONZERO:
        return 0
    return (weight + (1 << (_DROPPED_BITS - 1))) >> _DROPPED_BITS


@compile_inline
def expand_row(x: Indices, x_start: int, length: int, output: Ints) -> None:
    """Write `x[x_start + i]` to `output[i]` as extended-range floats, in whole SIMD vectors."""
    for i in range(0, length, VECTOR_WIDTH):
        store_vector(output, i, widen_to_int64(load_vector(x, x_start + i)) << _DROPPED_BITS)


@compile_inline
def store_split_weight(weights: SplitWeights, index: int, weight: int) -> None:
    """Write an extended-range float to `weights` at `index`."""
    weights.exponents[index] = compress_weight(weight & -_EXTENDED_UNIT) - _ONE
    weights.mantissas[index] = 1 + (weight & (_EXTENDED_UNIT - 1)) / _EXTENDED_UNIT


@compile_inline
def compute_log_dot_product(
    x: SplitWeights, x_start: int, y: Indices, y_start: int, length: int, unit: int
) -> tuple[float, int]:
    """Return `log Σ x[x_start + i] · y[y_start + i]` over `i < length`, for compact weights `y`.

    As in log-sum-exp, the terms are summed relative to a power of 2 near the largest. `unit` is a
    guess of it, and a poor guess costs a second pass. `length` is a multiple of `VECTOR_WIDTH`.

    Returns:
        The logarithm, and the `unit` for a similar product.
    """
    while True:
        max_term = broadcast(np.int32(0))
        total = other_total = broadcast(np.float32(0))  # they alternate, to hide an add's latency
        for i in range(0, length, VECTOR_WIDTH):
            shifted = load_vector(y, y_start + i) + load_vector(x.exponents, x_start + i)
            max_term = maximum(max_term, shifted)
            relative = maximum(shifted, unit - _MAX_EXPONENT_SPREAD) - (unit - _FLOAT32_BIAS)
            term = bit_cast_to_float(relative << _FLOAT32_SHIFT)
            total, other_total = other_total, total + term * load_vector(x.mantissas, x_start + i)
        max_unit = reduce_max(max_term) & _EXPONENT_MASK
        if max_unit < _MIN_NONZERO:
            return -math.inf, unit
        if abs(max_unit - unit) <= _MAX_UNIT_ERROR:
            exponent = (unit - _ONE) >> _FRACTION_BITS
            return exponent * math.log(2) + math.log(
                np.float64(reduce_sum(total + other_total))
            ), unit
        unit = max_unit
