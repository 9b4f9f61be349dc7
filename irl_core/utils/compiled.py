"""Small building blocks of compiled functions."""

import math
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numba.extending import register_jitable

from irl_core.utils.arrays import Array, Floats
from irl_core.utils.jit import compile_allocating, compile_internal

# In compiled code, `int` keeps an integer's width, and each width compiles a callee again.
to_int64 = cast(Callable[[Any], int], np.int64)


def expand_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function only as part of its caller, into whose body Numba copies it.

    Numba optimises each function together with all that it calls. So a large helper with one
    caller compiles much faster this way.
    """
    return cast(Function, numba.njit(inline="always")(function))


def compile_on_demand[Function: Callable[..., Any]](function: Function) -> Function:
    """Leave a function as Python for Python callers, and compile it for compiled callers."""
    return cast(Function, register_jitable(function))


@compile_allocating
def create_int_list() -> list[int]:
    """Return an empty list of int64. Numba cannot infer the type of `[]` from a callee's use."""
    return [0 for _ in range(0)]


@compile_internal
def find_index(values: Array, target: int) -> int:
    """Return the first index of `target` in `values` by linear search, or -1."""
    for index in range(len(values)):
        if values[index] == target:
            return index
    return -1


@compile_internal
def bisect_left(values: Array, target: Any, start: int, stop: int) -> int:
    """Return the first index in `start:stop` of sorted `values` with at least `target`, or `stop`.

    It compiles much faster than `np.searchsorted`.
    """
    while start < stop:
        middle = (start + stop) // 2
        if values[middle] < target:
            start = middle + 1
        else:
            stop = middle
    return start


@compile_internal
def interpolate(x: float, xs: Floats, ys: Floats) -> float:
    """Return `np.interp(x, xs, ys)` for a scalar `x`. It compiles much faster."""
    if x <= xs[0]:
        return float(ys[0])
    if not x < xs[-1]:
        return float(ys[-1])
    right = bisect_left(xs, x, to_int64(0), len(xs))
    fraction = (x - xs[right - 1]) / (xs[right] - xs[right - 1])
    return float(ys[right - 1] + fraction * (ys[right] - ys[right - 1]))


@compile_internal
def add_logs(left: float, right: float) -> float:
    """Return `log(exp(left) + exp(right))`."""
    larger = max(left, right)
    smaller = min(left, right)
    return larger if smaller == -math.inf else larger + math.log1p(math.exp(smaller - larger))
