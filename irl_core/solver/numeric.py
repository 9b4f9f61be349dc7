"""Numeric factorisation: multifrontal LU of `I − M`, without pivoting.

It runs once per cost vector. In CCH terms this is customisation. `I − M` is a nonsingular M-matrix
exactly if the sum over walks converges. Then all pivots are positive, and the off-diagonal entries
need only sums of non-negative products, so they suffer no cancellation.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from irl_core.errors import DivergenceError
from irl_core.solver import extended_float
from irl_core.solver.frontal import (
    Front,
    allocate_aligned_zeros,
    allocate_stacks,
    fill_zeros,
    get_front,
    is_top_separator,
    map_subtrees,
)
from irl_core.solver.symbolic import SymbolicFactorization
from irl_core.utils.arrays import Array, Bools, Floats, Ints
from irl_core.utils.jit import compile_inline, compile_internal, compile_kernel

_MAX_CYCLE_WEIGHT = 1 - 1e-9  # closer to 1, the pivot would be mostly rounding error


class Factors(NamedTuple):
    """The factorisation `I − M = (D − L) D⁻¹ (D − U)`, with diagonal D and non-negative L and U.

    An entry of L or U is a CCH shortcut: the total weight of the walks between two states whose
    interior states are eliminated before both. All `Ints` hold extended-range floats.

    Attributes:
        arc_weights: (arcs,) `exp(−cost)`, in the order of `symbolic.arc`.
        up: (factor_offsets[-1],) U by rows: the upward weights, from a pivot to its ancestors.
        down: (factor_offsets[-1],) L by columns: the downward weights, from the ancestors.
        inverse_pivots: (states,) D⁻¹ by rank. It is the Kleene star `1 / (1 − w)` of the weight
            `w` of the cycles through the pivot and states eliminated before it.
        update_matrices: (update_offsets[-1],) Some fronts' update matrices (Schur complements),
            row-major. Each stands for its whole subtree when the parent is refactorised.
        max_product: Whether the semiring is (max, ×), rather than (+, ×).
    """

    arc_weights: Ints
    up: Ints
    down: Ints
    inverse_pivots: Floats
    update_matrices: Ints
    max_product: bool


def factorise(
    symbolic: SymbolicFactorization, costs: Floats, *, max_product: bool = False
) -> Factors:
    """Return the LU factors of `I − M`, where `M` sums `exp(−costs)` over the arcs.

    The result does not depend on the number of threads.

    Args:
        symbolic: The symbolic factorisation of the graph.
        costs: (arcs,) In nats. A cost may be negative, and is +inf for a closed arc.
        max_product: Use the (max, ×) semiring, in which each sum over walks becomes the weight
            of the shortest walk.

    Raises:
        DivergenceError: The sum over walks diverges, or `costs` is invalid.
    """
    check_costs(symbolic, costs)
    entry_count = symbolic.factor_offsets[-1]
    factors = Factors(
        arc_weights=np.empty(len(costs), np.int64),
        up=allocate_aligned_zeros(entry_count),
        down=allocate_aligned_zeros(entry_count),
        inverse_pivots=np.ones(len(symbolic.rank)),
        update_matrices=np.empty(symbolic.update_offsets[-1], np.int64),
        max_product=max_product,
    )
    is_stale = np.ones(len(symbolic.front_parent), np.bool_)
    factorise_in_place(symbolic, costs, factors, is_stale, allocate_stacks(symbolic))
    return factors


def check_costs(symbolic: SymbolicFactorization, costs: Floats, arcs: Array | None = None) -> None:
    """Raise DivergenceError if `costs` has the wrong length, or an invalid value at `arcs`."""
    if len(costs) == len(symbolic.arc):
        checked_costs = costs if arcs is None else costs[arcs]
        if (checked_costs > -extended_float.MAX_COST).all():
            return
    raise DivergenceError(
        f"costs must have one value for each of the {len(symbolic.arc)} arcs, "
        f"and none may be NaN or below {-extended_float.MAX_COST:.0f}"
    )


def factorise_in_place(
    symbolic: SymbolicFactorization, costs: Floats, factors: Factors, is_stale: Bools, stacks: Ints
) -> None:
    """Overwrite the entries of `factors` that belong to the stale fronts.

    Args:
        is_stale: (fronts,) It must include each stale front's parent, and those of its children
            whose update matrix is not stored.
        stacks: (threads, stack_size) Zeros.

    Raises:
        DivergenceError: The sum over walks diverges.
    """
    factorise_fronts = partial(_factorise_fronts, symbolic, costs, factors, is_stale)
    converges = all(map_subtrees(symbolic, stacks, factorise_fronts))
    if not (converges and factorise_fronts(stacks[0], 0, len(is_stale), True)):
        raise DivergenceError("the sum over all walks is infinite: some cycles cost too little")


def compute_log_barrier(factors: Factors) -> float:
    """Return `−log det(I − M)`, which is convex in the costs and unbounded towards divergence."""
    return float(np.log(factors.inverse_pivots).sum())


@compile_inline
def divide_by_pivot(factors: Factors, weight: int, rank: int) -> int:
    """Return `weight · D⁻¹[rank]`. In the max-product semiring, D is the identity."""
    if factors.max_product:
        return weight
    return extended_float.multiply_by_float(weight, factors.inverse_pivots[np.uint64(rank)])


@compile_kernel
def _factorise_fronts(
    symbolic: SymbolicFactorization,
    costs: Floats,
    factors: Factors,
    is_stale: Bools,
    stack: Ints,
    start: int,
    stop: int,
    top_separators: bool,
) -> bool:
    """Multifrontal LU of the stale fronts in `start:stop`. Return False on divergence.

    It processes either the top separators or the other fronts, children first. A front receives
    its children's update matrices by extend-add, always in the same order, so that rounding does
    not depend on which are stale. A finished front zeroes its region of the stack for the next.
    """
    for front_index in range(stop - 1, start - 1, -1):
        parent_index = symbolic.front_parent[front_index]
        is_due = is_stale[front_index] and is_top_separator(symbolic, front_index) == top_separators
        is_parent_due = (
            parent_index >= 0
            and is_stale[parent_index]
            and is_top_separator(symbolic, parent_index) == top_separators
        )
        if not (is_due or is_parent_due):
            continue
        front = get_front(symbolic, front_index)
        if is_due and not _factorise_front(symbolic, costs, factors, stack, front_index, front):
            return False
        if is_parent_due:
            source = stack if is_due else factors.update_matrices
            child = front if is_due else _get_stored_update(symbolic, front_index, front)
            parent = get_front(symbolic, parent_index)
            _extend_add(symbolic, source, child, stack, parent, factors.max_product)
        if is_due:
            fill_zeros(stack, front.matrix_start, front.size * front.stride)
    return True


@compile_inline
def _factorise_front(
    symbolic: SymbolicFactorization,
    costs: Floats,
    factors: Factors,
    stack: Ints,
    front_index: int,
    front: Front,
) -> bool:
    """Assemble the arcs, eliminate the pivots, and store the update matrix if it has a range."""
    for i in range(symbolic.arc_offsets[front_index], symbolic.arc_offsets[front_index + 1]):
        weight = extended_float.from_log(-costs[symbolic.arc[i]], factors.max_product)
        factors.arc_weights[i] = weight
        entry = symbolic.assembly_indices[i]
        stack[entry] = extended_float.add(stack[entry], weight, factors.max_product)
    for pivot in range(front.size - 1, front.update_size - 1, -1):
        if not _eliminate_pivot(symbolic, factors, stack, front, pivot):
            return False
    update_start = symbolic.update_offsets[front_index]
    if update_start < symbolic.update_offsets[front_index + 1]:
        for i in range(front.update_size):
            row = front.matrix_start + i * front.stride
            stored_row = update_start + i * front.update_size
            for j in range(front.update_size):
                factors.update_matrices[np.uint64(stored_row + j)] = stack[np.uint64(row + j)]
    return True


@compile_inline
def _get_stored_update(symbolic: SymbolicFactorization, front_index: int, front: Front) -> Front:
    """Return the dimensions of `front`'s update matrix within `Factors.update_matrices`."""
    size = front.update_size
    matrix_start = symbolic.update_offsets[front_index]
    return Front(front.row_start, size, size, size, front.rank_offset, matrix_start)


@compile_internal
def _eliminate_pivot(
    symbolic: SymbolicFactorization, factors: Factors, stack: Ints, front: Front, pivot: int
) -> bool:
    """One step of right-looking Gaussian elimination. Return False if the pivot is not positive.

    In the frontal matrix F with pivot k, it stores row k in U and column k in L, and applies the
    rank-1 update `F[i, j] += F[i, k] · D⁻¹[k] · F[k, j]` for `i, j < k`.
    """
    rank = pivot + front.rank_offset
    pivot_row = front.matrix_start + pivot * front.stride
    # Near 1, a max-product weight read in this way is also close to its value.
    cycle_weight = extended_float.to_float(min(stack[pivot_row + pivot], extended_float.ONE))
    if cycle_weight >= _MAX_CYCLE_WEIGHT:
        return False
    factors.inverse_pivots[rank] = 1.0 if factors.max_product else 1 / (1 - cycle_weight)
    factor_start = symbolic.factor_offsets[rank]
    for j in range(pivot):
        factors.up[np.uint64(factor_start + j)] = stack[np.uint64(pivot_row + j)]
    for i in range(pivot):
        row = front.matrix_start + i * front.stride
        column_entry = stack[np.uint64(row + pivot)]
        is_nonzero = column_entry >= extended_float.MIN_NONZERO
        factors.down[np.uint64(factor_start + i)] = column_entry if is_nonzero else 0
        if is_nonzero:
            multiplier = divide_by_pivot(factors, column_entry, rank)
            extended_float.add_scaled_row(
                stack, row, factors.up, factor_start, pivot, multiplier, factors.max_product
            )
    return True


@compile_internal
def _extend_add(
    symbolic: SymbolicFactorization,
    source: Ints,
    front: Front,
    stack: Ints,
    parent: Front,
    max_product: bool,
) -> None:
    """Extend-add: `parent[relative[i], relative[j]] += front[i, j]`, with `front` in `source`."""
    relative_indices = symbolic.relative_indices
    for i in range(front.update_size):
        row = front.matrix_start + i * front.stride
        parent_row = parent.matrix_start + relative_indices[front.row_start + i] * parent.stride
        for j in range(front.update_size):
            weight = source[np.uint64(row + j)]
            if weight >= extended_float.MIN_NONZERO:
                entry = np.uint64(parent_row + relative_indices[np.uint64(front.row_start + j)])
                stack[entry] = extended_float.add(stack[entry], weight, max_product)
