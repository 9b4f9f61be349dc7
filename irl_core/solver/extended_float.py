"""Extended-range floating point, since `exp(−cost)` underflows float64 past a cost of about 700.

A *weight* is a non-negative number stored in an int64 with the layout of a float64, but with 21
exponent bits and 42 fraction bits. That covers costs of ±360,000 at a relative precision of 1e-13,
and weights compare as integers. Any integer below `MIN_NONZERO` represents zero, so zeroed memory
holds zeros.

The flag `max_product` selects the semiring: (+, ×) if false, and (max, ×) if true. The latter is
the tropical semiring (min, +) on costs. It never adds two weights, so its 42 fraction bits hold
the fraction of log₂ instead of the mantissa, and a product is an integer sum. Zero and the powers
of 2 are the same in both encodings. A function without the flag takes sum-product weights.

The row functions are BLAS level 1 operations. They take an array and a start index, and process
whole SIMD vectors, so each row must be padded with zeros to a multiple of `VECTOR_WIDTH`.
"""

import math
from typing import Any

from irl_core.solver.simd import (
    VECTOR_WIDTH,
    bit_cast_to_float,
    bit_cast_to_int,
    broadcast,
    load_vector,
    maximum,
    maximum_of_halves,
    reduce_max,
    reduce_sum,
    store_vector,
)
from irl_core.utils.arrays import Floats, Ints
from irl_core.utils.jit import compile_inline, compile_internal

_FRACTION_BITS = 42
_DROPPED_BITS = 52 - _FRACTION_BITS  # of a float64's fraction
_HALF_ULP = 1 << (_DROPPED_BITS - 1)
_FRACTION_MASK = (1 << _FRACTION_BITS) - 1
_EXPONENT_MASK = ~_FRACTION_MASK
_FLOAT64_BIAS = 1023 << _FRACTION_BITS
# The smallest normal float64's exponent, and a lower half that loses in `maximum_of_halves`
_MIN_TERM = (1 << _FRACTION_BITS) + (1 << 31)
_LN2 = math.log(2)
_NATS_PER_ULP = _LN2 / (1 << _FRACTION_BITS)  # of a max-product weight

ONE = 1 << 62
MIN_NONZERO = 1 << 61
MAX_COST = ((ONE - MIN_NONZERO) >> _FRACTION_BITS) * _LN2


@compile_internal
def _decode_relative(weight: Any, unit: Any) -> Any:
    """Return `weight / unit` as a float64, flushed to zero on underflow. `unit` is a power of 2."""
    underflow_limit = unit - _FLOAT64_BIAS
    return bit_cast_to_float((maximum(weight, underflow_limit) - underflow_limit) << _DROPPED_BITS)


@compile_internal
def _decode_term(weight: Any, unit: Any) -> Any:
    """A faster `_decode_relative` for the terms of a sum, in which an underflow gives 2e-308."""
    underflow_limit = unit - _FLOAT64_BIAS
    clamped = maximum_of_halves(weight, underflow_limit + _MIN_TERM)
    return bit_cast_to_float((clamped - underflow_limit) << _DROPPED_BITS)


@compile_internal
def _encode_relative(value: Any, unit: Any) -> Any:
    """Return the float64 `value` times `unit`, rounded to a weight. `unit` is a power of 2."""
    return ((bit_cast_to_int(value) + _HALF_ULP) >> _DROPPED_BITS) + (unit - _FLOAT64_BIAS)


@compile_internal
def _get_mantissa(weight: Any) -> Any:
    """Return the mantissa as a float64 in [1, 2)."""
    return bit_cast_to_float(((weight & _FRACTION_MASK) + _FLOAT64_BIAS) << _DROPPED_BITS)


@compile_internal
def _get_exponent(weight: Any) -> Any:
    """Return the unbiased exponent `e`, unshifted: adding it to a weight multiplies that by 2ᵉ."""
    return (weight & _EXPONENT_MASK) - ONE


@compile_internal
def from_log(log_value: float, max_product: bool = False) -> int:
    """Return the weight `exp(log_value)`, which is zero for NaN or below the range."""
    if not log_value > -MAX_COST:
        return 0
    if max_product:
        return ONE + math.floor(log_value / _NATS_PER_ULP + 0.5)
    exponent = math.floor(log_value / _LN2)
    mantissa = math.exp(log_value - exponent * _LN2)
    return int(_encode_relative(mantissa, ONE + (exponent << _FRACTION_BITS)))


@compile_internal
def to_log(weight: int, max_product: bool = False) -> float:
    """Return the natural logarithm of `weight`, which is −inf for zero."""
    if weight < MIN_NONZERO:
        return -math.inf
    if max_product:
        return (weight - ONE) * _NATS_PER_ULP
    exponent = _get_exponent(weight) >> _FRACTION_BITS
    return float(exponent * _LN2 + math.log(_get_mantissa(weight)))


@compile_internal
def to_float(weight: int) -> float:
    """Return `weight`, which must not exceed 1e308, as a float64."""
    return float(_decode_relative(weight, ONE))


@compile_internal
def multiply(left: int, right: int) -> int:
    """Return the product of two weights."""
    unit = (left & _EXPONENT_MASK) + _get_exponent(right)
    product = _encode_relative(_get_mantissa(left) * _get_mantissa(right), unit)
    return int(maximum(product, 0))


@compile_internal
def divide(numerator: float, weight: int) -> int:
    """Return a float64 divided by a weight, as a weight. It is zero if either operand is."""
    if numerator < 1e-300 or weight < MIN_NONZERO:
        return 0
    return int(_encode_relative(numerator / _get_mantissa(weight), ONE - _get_exponent(weight)))


@compile_internal
def multiply_by_float(weight: int, value: float) -> int:
    """Return a weight times a positive float64, as a weight."""
    return int(_encode_relative(_get_mantissa(weight) * value, weight & _EXPONENT_MASK))


@compile_internal
def multiply_add(total: Any, term: Any, multiplier: int, max_product: bool) -> Any:
    """Return `total + term · multiplier` in the semiring, for scalars or SIMD vectors."""
    if max_product:
        return maximum(total, term + (multiplier - ONE))
    term = term + _get_exponent(multiplier)
    unit = maximum_of_halves(total, term) & _EXPONENT_MASK
    left = _decode_term(total, unit)
    right = _decode_term(term, unit) * _get_mantissa(multiplier)
    return _encode_relative(left + right, unit)


@compile_internal
def add(left: int, right: int, max_product: bool) -> int:
    """Return the semiring sum of two weights."""
    return int(multiply_add(left, right, ONE, max_product))


@compile_inline
def add_scaled_row(
    y: Ints, y_start: int, x: Ints, x_start: int, length: int, multiplier: int, max_product: bool
) -> None:
    """AXPY in the semiring: `y[y_start + i] += x[x_start + i] · multiplier` for `i < length`.

    It runs backwards, as elimination does, so that consecutive rows are one stream of memory.
    """
    for i in range((length - 1) & -VECTOR_WIDTH, -1, -VECTOR_WIDTH):
        total = load_vector(y, y_start + i)
        term = load_vector(x, x_start + i)
        store_vector(y, y_start + i, multiply_add(total, term, multiplier, max_product))


@compile_inline
def compute_dot_product(
    x: Ints, x_start: int, y: Ints, y_start: int, length: int, max_product: bool
) -> int:
    """Return `Σ x[x_start + i] · y[y_start + i]` over `i < length`, in the semiring.

    A sum takes two passes, as log-sum-exp does: the first finds the largest exponent.
    """
    max_term = broadcast(0)
    if max_product:
        for i in range(0, length, VECTOR_WIDTH):
            product = load_vector(x, x_start + i) + (load_vector(y, y_start + i) - ONE)
            max_term = maximum(max_term, product)
        return int(reduce_max(max_term))
    for i in range(0, length, VECTOR_WIDTH):
        estimate = load_vector(x, x_start + i) + (load_vector(y, y_start + i) - ONE)
        max_term = maximum_of_halves(max_term, estimate)
    unit = reduce_max(max_term) & _EXPONENT_MASK
    if unit < MIN_NONZERO:
        return 0
    total = broadcast(0.0)
    for i in range(0, length, VECTOR_WIDTH):
        y_vector = load_vector(y, y_start + i)
        shifted = load_vector(x, x_start + i) + _get_exponent(y_vector)
        total = total + _decode_term(shifted, unit) * _get_mantissa(y_vector)
    return int(_encode_relative(reduce_sum(total), unit))


@compile_inline
def accumulate_products(
    output: Floats, x: Ints, x_start: int, length: int, multiplier: int, y: Ints, y_start: int
) -> float:
    """Add `multiplier · x[x_start + i] · y[y_start + i]` to `output[x_start + i]`, `i < length`.

    The products must be in the range of float64, as expected counts are.

    Returns:
        The sum of the products.
    """
    total = broadcast(0.0)
    unit = ONE - _get_exponent(multiplier)
    mantissa = _get_mantissa(multiplier)
    for i in range(0, length, VECTOR_WIDTH):
        x_vector = load_vector(x, x_start + i)
        shifted = load_vector(y, y_start + i) + _get_exponent(x_vector)
        product = _decode_relative(shifted, unit) * _get_mantissa(x_vector) * mantissa
        store_vector(output, x_start + i, load_vector(output, x_start + i) + product)
        total = total + product
    return float(reduce_sum(total))
