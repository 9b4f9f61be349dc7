"""Hub labels: stored forward substitutions, between which an entry of Z is one dense dot product.

A state's *label* is its forward substitution at the pivots of the fronts from the root of the
elimination tree down to its own, with each front padded to whole SIMD vectors. The common ancestors
of two states are a common prefix of their labels, and `Z[o, d] = Σ f[k] · D⁻¹[k] · b[k]` over it.
That replaces back substitution where many queries share a fixed set of destinations. Labels are
for the sum-product semiring.
"""

import math
from typing import NamedTuple

import numpy as np

from irl_core.solver import compact_float, extended_float
from irl_core.solver.backward_solve import (
    LazySolution,
    allocate_buffers,
    build_solution,
    clear_solution,
    record_mark,
    restart_solution,
)
from irl_core.solver.compact_float import SplitWeights
from irl_core.solver.forward_solve import WeightedStates
from irl_core.solver.numeric import Factors
from irl_core.solver.simd import VECTOR_WIDTH, prefetch
from irl_core.solver.symbolic import SymbolicFactorization
from irl_core.utils.arrays import Array, Floats, Indices, Ints, compute_offsets
from irl_core.utils.compiled import to_int64
from irl_core.utils.jit import compile_allocating, compile_inline, compile_internal, compile_kernel

_PREFETCH_DISTANCE = 3  # labels
_CACHE_LINE_VALUES = 16


class LabelLayout(NamedTuple):
    """The position of each front in a label.

    Attributes:
        state_front: (states,) The front in which each state is a pivot.
        front_parent: (fronts,) As in `SymbolicFactorization`.
        label_stops: (fronts,) The length of a label, up to and including each front.
        subtree_stops: (fronts,) The subtree of front `f` is `range(f, subtree_stops[f])`.
        max_length: The length of the longest label.
    """

    state_front: Indices
    front_parent: Indices
    label_stops: Indices
    subtree_stops: Indices
    max_length: int


class Labels(NamedTuple):
    """The labels of some destinations, with one row for each.

    Attributes:
        states: (rows,) The destinations.
        fronts: (rows,) The front of each.
        starts: (rows,) The start of each label in `values`.
        values: Compact weights.
    """

    states: Indices
    fronts: Indices
    starts: Ints
    values: Indices


class OriginLabels(NamedTuple):
    """The forward substitution of one weighted set of origins, times D⁻¹, along each one's path.

    Attributes:
        paths: (origins, depths) The number of fronts from each origin's to the root, and then
            those fronts. The number is 0 in an unused row.
        weights: The label of origin `i` starts at `i · max_length`.
    """

    paths: Indices
    weights: SplitWeights


def build_label_layout(symbolic: SymbolicFactorization) -> LabelLayout:
    """Return the layout of all labels on the graph of `symbolic`."""
    padded_counts = (np.diff(symbolic.pivot_offsets) + VECTOR_WIDTH - 1) & -VECTOR_WIDTH
    label_stops = padded_counts.astype(np.int32)
    subtree_stops = np.arange(1, len(label_stops) + 1, dtype=np.int32)
    _accumulate_over_tree(symbolic.front_parent, label_stops, subtree_stops)
    return LabelLayout(
        state_front=symbolic.front_of_rank[symbolic.rank],
        front_parent=symbolic.front_parent,
        label_stops=label_stops,
        subtree_stops=subtree_stops,
        max_length=int(label_stops.max()),
    )


def allocate_destination_labels(layout: LabelLayout, states: Indices) -> Labels:
    """Return a row for each of `states`, with zeros until `fill_destination_labels` computes it."""
    fronts = layout.state_front[states]
    offsets = compute_offsets(layout.label_stops[fronts])
    return Labels(states, fronts, offsets[:-1], np.zeros(offsets[-1], np.int32))


@compile_kernel
def fill_destination_labels(
    symbolic: SymbolicFactorization,
    factors: Factors,
    layout: LabelLayout,
    labels: Labels,
    rows: Ints,
) -> None:
    """Compute the `rows` of `labels`. Only final values are written, so threads may overlap."""
    solution = build_solution(symbolic, factors, allocate_buffers(symbolic), False)
    log_weights = np.zeros(1)
    for row in rows:
        destination = WeightedStates(labels.states[row : row + 1], log_weights)
        restart_solution(solution, destination, len(log_weights))
        front = labels.fronts[row]
        while front >= 0:
            start = labels.starts[row] + _get_label_start(layout, front)
            first_rank = symbolic.pivot_offsets[front]
            for pivot in range(symbolic.pivot_offsets[front + 1] - first_rank):
                weight = solution.workspace.values[first_rank + pivot]
                labels.values[start + pivot] = compact_float.compress_weight(weight)
            front = layout.front_parent[front]


@compile_allocating
def allocate_origin_labels(layout: LabelLayout, origin_count: int) -> OriginLabels:
    """Return buffers for the labels of a set of at most `origin_count` origins."""
    value_count = origin_count * layout.max_length
    weights = SplitWeights(np.empty(value_count, np.int32), np.empty(value_count, np.float32))
    paths = np.empty((origin_count, layout.max_length // VECTOR_WIDTH + 1), np.int32)
    return OriginLabels(paths, weights)


@compile_internal
def solve_origin_labels(
    solution: LazySolution, layout: LabelLayout, origins: WeightedStates, labels: OriginLabels
) -> None:
    """Restart `solution`, which is one from origins, at `origins`, and write their `labels`.

    `origins.state` has an entry for each row of `labels.paths`, and is padded with -1.
    """
    origin_count = 0
    for state in origins.state:
        origin_count += state >= 0
    restart_solution(solution, origins, origin_count)
    pivot_offsets = solution.symbolic.pivot_offsets
    for entry in range(len(labels.paths)):
        depth = 0
        front = layout.state_front[origins.state[entry]] if entry < origin_count else -1
        while front >= 0:
            depth += 1
            labels.paths[entry, depth] = front
            start = _get_label_start(layout, front)
            for index in range(start, layout.label_stops[front]):
                rank = pivot_offsets[front] + index - start
                weight = 0
                if rank < pivot_offsets[front + 1]:
                    weight = extended_float.multiply_by_float(
                        solution.workspace.values[rank], solution.factors.inverse_pivots[rank]
                    )
                position = entry * layout.max_length + index
                compact_float.store_split_weight(labels.weights, position, weight)
            front = layout.front_parent[front]
        labels.paths[entry, 0] = depth


@compile_internal
def query_labels(
    layout: LabelLayout, origins: OriginLabels, labels: Labels, rows: Indices, log_weights: Floats
) -> None:
    """Write `log Σ weight[o] · Z[o, d]` for the destination d at each of `rows`, or −inf for -1.

    It is fastest if consecutive destinations are near each other.
    """
    origin_start = length = first_front = stop_front = unit = 0
    for i in range(len(rows)):
        if i + _PREFETCH_DISTANCE < len(rows) and rows[i + _PREFETCH_DISTANCE] >= 0:
            for offset in range(0, length, _CACHE_LINE_VALUES):
                prefetch(labels.values, labels.starts[rows[i + _PREFETCH_DISTANCE]] + offset)
        if rows[i] < 0:
            log_weights[i] = -math.inf
            continue
        front = labels.fronts[rows[i]]
        if not first_front <= front < stop_front:
            origin_start, length, first_front, stop_front = _find_common_prefix(
                layout, origins.paths, front
            )
        log_weights[i], unit = compact_float.compute_log_dot_product(
            origins.weights, origin_start, labels.values, labels.starts[rows[i]], length, unit
        )


@compile_internal
def solve_to_labels(
    solution: LazySolution, layout: LabelLayout, labels: Labels, rows: Array, log_weights: Floats
) -> None:
    """Make `solution` equal `Σ Z[·, d] · weight[d]` over the destinations at `rows` of `labels`.

    By linearity, their forward substitution is the weighted sum of their labels.
    """
    clear_solution(solution)
    pivot_offsets = solution.symbolic.pivot_offsets
    values = solution.workspace.values
    expanded = solution.workspace.dense
    for i in range(len(rows)):
        weight = extended_float.from_log(log_weights[i])
        if weight < extended_float.MIN_NONZERO:
            continue
        front = labels.fronts[rows[i]]
        while front >= 0:
            first_rank = pivot_offsets[front]
            pivot_count = pivot_offsets[front + 1] - first_rank
            if not solution.workspace.in_reach[front]:
                solution.workspace.in_reach[front] = True
                record_mark(solution, to_int64(front))
                for pivot in range(pivot_count):
                    values[first_rank + pivot] = 0
            start = labels.starts[rows[i]] + _get_label_start(layout, front)
            compact_float.expand_row(labels.values, start, pivot_count, expanded)
            extended_float.add_scaled_row(
                values, first_rank, expanded, 0, pivot_count, weight, False
            )
            front = layout.front_parent[front]


@compile_kernel
def _accumulate_over_tree(parents: Indices, path_sums: Indices, subtree_maxima: Indices) -> None:
    """Add each node's value to its descendants', and take maxima upwards. Parents come first."""
    for node in range(len(parents)):
        if parents[node] >= 0:
            path_sums[node] += path_sums[parents[node]]
    for node in range(len(parents) - 1, -1, -1):
        if parents[node] >= 0:
            subtree_maxima[parents[node]] = max(subtree_maxima[parents[node]], subtree_maxima[node])


@compile_inline
def _get_label_start(layout: LabelLayout, front: int) -> int:
    parent = layout.front_parent[front]
    return int(layout.label_stops[parent]) if parent >= 0 else 0


@compile_inline
def _find_common_prefix(
    layout: LabelLayout, paths: Indices, front: int
) -> tuple[int, int, int, int]:
    """Find the origin whose path shares the most ancestors with `front`.

    Returns:
        The start of its label, the length of the common prefix, and the first and the stop of a
        range of fronts around `front` for which both are the same.
    """
    origin_start = length = first_front = 0
    stop_front = len(layout.subtree_stops)
    for entry in range(len(paths)):
        for depth in range(paths[entry, 0], 0, -1):
            ancestor = paths[entry, depth]
            subtree_stop = layout.subtree_stops[ancestor]
            if front < ancestor:
                stop_front = min(stop_front, ancestor)
                break
            if front >= subtree_stop:
                first_front = max(first_front, subtree_stop)
                break
            first_front = max(first_front, ancestor)
            stop_front = min(stop_front, subtree_stop)
            if layout.label_stops[ancestor] > length:
                length = layout.label_stops[ancestor]
                origin_start = entry * layout.max_length
    return origin_start, length, first_front, stop_front
