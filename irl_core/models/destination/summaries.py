"""Summaries of a posterior over positions, which are complex: metres east + i · metres north."""

import math
from collections.abc import Sequence

import numpy as np

from irl_core.utils.arrays import Array, Floats, Indices, Ints
from irl_core.utils.compiled import to_int64
from irl_core.utils.jit import compile_inline, compile_internal, compile_kernel

CREDIBLE_LEVEL = 0.8
MODE_SEPARATION_M = 300.0
_MAX_MEDIAN_ITERATIONS = 100
_MEDIAN_TOLERANCE_M = 2


@compile_inline
def compute_length(vector: complex) -> float:
    """Several times faster than `abs`, which guards against overflow."""
    return math.sqrt(vector.real * vector.real + vector.imag * vector.imag)


def compute_geometric_median(positions: Array, probability: Floats) -> complex:
    """Return the point with the smallest expected distance to `positions`."""
    medians, _ = compute_credible_circles(np.array([positions]), np.array([probability]))
    return complex(medians[0])


@compile_kernel
def compute_credible_circles(positions: Array, probabilities: Floats) -> tuple[Array, Floats]:
    """Return each row's geometric median, and the radius around it that holds `CREDIBLE_LEVEL`.

    The median is found by Weiszfeld's iteration from the mean.
    """
    medians = np.empty(len(positions), np.complex128)
    radii_m = np.empty(len(positions))
    distances_m = np.empty(positions.shape[1])
    for row in range(len(positions)):
        median = 0j
        for i in range(positions.shape[1]):
            median += probabilities[row, i] * positions[row, i]
        for _ in range(_MAX_MEDIAN_ITERATIONS):
            step = _compute_weiszfeld_step(positions[row], probabilities[row], median)
            median += step
            if compute_length(step) < _MEDIAN_TOLERANCE_M:
                break
        for i in range(len(distances_m)):
            distances_m[i] = compute_length(positions[row, i] - median)
        medians[row] = median
        radii_m[row] = select_quantile(distances_m, probabilities[row], CREDIBLE_LEVEL)
    return medians, radii_m


@compile_internal
def _compute_weiszfeld_step(positions: Array, probability: Floats, median: complex) -> complex:
    total_weight = 0.0
    east = 0.0
    north = 0.0
    for i in range(len(positions)):
        offset = positions[i] - median
        weight = probability[i] / max(compute_length(offset), 1.0)
        total_weight += weight
        east += weight * offset.real
        north += weight * offset.imag
    return complex(east / total_weight, north / total_weight)


def find_credible_cells(size_m: Floats, probability: Floats) -> Ints:
    """Return the cells of the highest-density region that holds about `CREDIBLE_LEVEL`."""
    order = np.argsort(-probability / size_m**2)
    cumulative_midpoints = np.cumsum(probability[order]) - probability[order] / 2
    return order[: max(int(cumulative_midpoints.searchsorted(CREDIBLE_LEVEL)), 1)]


@compile_kernel
def find_modes(
    positions: Array, probability: Floats, peaks: Indices, max_count: int
) -> tuple[Ints, Floats]:
    """Return the index and the probability of each mode, the most probable first.

    This is non-maximum suppression: a mode is one of `peaks`, which may be padded with -1, and
    takes the probability within `MODE_SEPARATION_M` that no earlier mode has taken.
    """
    remaining = probability.copy()
    indices = np.empty(max_count, np.int64)
    probabilities = np.empty(max_count)
    for count in range(max_count):
        peak = peaks[0]
        peak_probability = 0.0
        for index in peaks:
            if index >= 0 and remaining[index] > peak_probability:
                peak = index
                peak_probability = remaining[index]
        if peak_probability == 0:
            return indices[:count], probabilities[:count]
        total = min(_take_neighbourhood(positions, remaining, positions[peak]), 1.0)
        rank = count
        while rank > 0 and probabilities[rank - 1] < total:  # insertion sort
            indices[rank] = indices[rank - 1]
            probabilities[rank] = probabilities[rank - 1]
            rank -= 1
        indices[rank] = peak
        probabilities[rank] = total
    return indices, probabilities


@compile_internal
def _take_neighbourhood(positions: Array, remaining: Floats, centre: complex) -> float:
    """Return the sum of `remaining` within `MODE_SEPARATION_M` of `centre`, and set it to 0."""
    total = 0.0
    for i in range(len(positions)):
        offset = positions[i] - centre
        is_near = offset.real * offset.real + offset.imag * offset.imag <= MODE_SEPARATION_M**2
        taken = remaining[i] * is_near  # without a branch, the loop is vectorised
        total += taken
        remaining[i] -= taken
    return total


def compute_weighted_quantiles(
    values: Array, probabilities: Floats, levels: Sequence[float]
) -> Floats:
    """Return each row's inverse distribution function at `levels`, shape (levels, rows).

    `values` and `probabilities` have the shape (rows, columns).
    """
    rows = list(
        zip(
            np.array(values, float, order="C"),
            np.array(probabilities, float, order="C"),
            strict=True,
        )
    )
    return np.array([[select_quantile(*row, float(level)) for row in rows] for level in levels])


@compile_kernel
def select_quantile(values: Floats, weights: Floats, level: float) -> float:
    """Return the smallest of `values` up to which `weights` sum to `level` of their total.

    This is quickselect. Each round keeps the candidates on one side of a pivot, with no branch.
    """
    values = values.copy()
    weights = weights.copy()
    count = len(values)
    target = level * _sum_weights(values, weights, count, math.inf)[1]
    while True:
        pivot = values[count // 2]
        weight_below, weight_up_to = _sum_weights(values, weights, count, pivot)
        if weight_below < target <= weight_up_to:
            return float(pivot)
        is_below = target <= weight_below
        if not is_below:
            target -= weight_up_to
        kept_count = np.uint64(0)
        for i in range(count):
            value = values[i]
            values[kept_count] = value
            weights[kept_count] = weights[i]
            kept_count += np.uint64(value < pivot if is_below else value > pivot)
        count = to_int64(kept_count)
        if not count:  # rounding has left the target just beyond the candidates
            return float(pivot)


@compile_internal
def _sum_weights(values: Floats, weights: Floats, count: int, pivot: float) -> tuple[float, float]:
    """Return the weight of the first `count` values that are below `pivot`, and up to it."""
    weight_below = 0.0
    weight_up_to = 0.0
    for i in range(count):
        weight_below += weights[i] * (values[i] < pivot)
        weight_up_to += weights[i] * (values[i] <= pivot)
    return weight_below, weight_up_to
