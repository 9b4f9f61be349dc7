"""Adjoint factorisation: reverse-mode differentiation of the multifrontal LU.

One pass from the roots to the leaves turns the derivatives of an objective with respect to the
factors into those with respect to the arcs. For the objective `−log det(I − M)`, it is selected
inversion by the Takahashi recurrences: the adjoint of `M[a, b]` is `Z[b, a]`.

The *adjoint* of a weight `w` is `∂objective / ∂w`, and needs an extended-range float. Its
*log-adjoint* is `w · ∂objective / ∂w`. For the objective log Z, that is the expected number of
times that a walk uses `w`, so a float64 holds it.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from irl_core.solver import extended_float
from irl_core.solver.frontal import (
    Front,
    allocate_stacks,
    fill_zeros,
    get_front,
    is_top_separator,
    map_subtrees,
)
from irl_core.solver.numeric import Factors
from irl_core.solver.symbolic import SymbolicFactorization
from irl_core.utils.arrays import Floats, Ints
from irl_core.utils.jit import compile_internal, compile_kernel


class FactorAdjoints(NamedTuple):
    """The log-adjoints of the entries of `Factors`, in the same layout.

    Attributes:
        up: (factor_offsets[-1],) Those of U.
        down: (factor_offsets[-1],) Those of L.
        inverse_pivots: (states,) Those of D⁻¹, by rank.
    """

    up: Floats
    down: Floats
    inverse_pivots: Floats


def factorise_adjoint(
    symbolic: SymbolicFactorization, factors: Factors, adjoints: FactorAdjoints
) -> Floats:
    """Return `−∂objective / ∂cost` of each arc, shape (arcs,). It overwrites `adjoints`."""
    arc_counts = np.empty(len(symbolic.arc))
    stacks = allocate_stacks(symbolic)
    process_fronts = partial(_factorise_fronts_adjoint, symbolic, factors, adjoints, arc_counts)
    process_fronts(stacks[0], 0, len(symbolic.front_parent), True)
    stacks[1:, : symbolic.top_stack_size] = stacks[0, : symbolic.top_stack_size]
    map_subtrees(symbolic, stacks, process_fronts)
    return arc_counts


@compile_kernel
def _factorise_fronts_adjoint(
    symbolic: SymbolicFactorization,
    factors: Factors,
    adjoints: FactorAdjoints,
    arc_counts: Floats,
    stack: Ints,
    start: int,
    stop: int,
    top_separators: bool,
) -> None:
    """The adjoint of `numeric._factorise_fronts`, for the fronts `start:stop`, parents first.

    `stack` holds the adjoint F̄ of each frontal matrix. An arc that was assembled into `F[i, j]`
    gets the log-adjoint `weight · F̄[i, j]`.
    """
    for front_index in range(start, stop):
        if is_top_separator(symbolic, front_index) != top_separators:
            continue
        front = get_front(symbolic, front_index)
        fill_zeros(stack, front.matrix_start, front.size * front.stride)
        if front.update_size:
            parent = get_front(symbolic, symbolic.front_parent[front_index])
            _extend_add_adjoint(symbolic, stack, front, parent)
        for pivot in range(front.update_size, front.size):
            _eliminate_pivot_adjoint(symbolic, factors, adjoints, stack, front, pivot)
        for i in range(symbolic.arc_offsets[front_index], symbolic.arc_offsets[front_index + 1]):
            adjoint = stack[symbolic.assembly_indices[i]]
            log_adjoint = extended_float.multiply(factors.arc_weights[i], adjoint)
            arc_counts[symbolic.arc[i]] = extended_float.to_float(log_adjoint)


@compile_internal
def _extend_add_adjoint(
    symbolic: SymbolicFactorization, stack: Ints, front: Front, parent: Front
) -> None:
    """The adjoint of extend-add is a gather: `front[i, j] = parent[relative[i], relative[j]]`."""
    relative_indices = symbolic.relative_indices
    for i in range(front.update_size):
        row = front.matrix_start + i * front.stride
        parent_row = parent.matrix_start + relative_indices[front.row_start + i] * parent.stride
        for j in range(front.update_size):
            entry = parent_row + relative_indices[np.uint64(front.row_start + j)]
            stack[np.uint64(row + j)] = stack[np.uint64(entry)]


@compile_internal
def _eliminate_pivot_adjoint(
    symbolic: SymbolicFactorization,
    factors: Factors,
    adjoints: FactorAdjoints,
    stack: Ints,
    front: Front,
    pivot: int,
) -> None:
    """The adjoint of the rank-1 update by pivot k. It fills row k and column k of F̄.

    Each term `L[i, k] · D⁻¹[k] · U[k, j] · F̄[i, j]` is added to the log-adjoints of its three
    factors. Dividing those of L and U by their weights gives `F̄[i, k]` and `F̄[k, j]`, and
    `F̄[k, k]` is D⁻¹[k] times its log-adjoint.
    """
    rank = pivot + front.rank_offset
    pivot_row = front.matrix_start + pivot * front.stride
    factor_start = symbolic.factor_offsets[rank]
    inverse_pivot = factors.inverse_pivots[rank]
    pivot_log_adjoint = adjoints.inverse_pivots[rank]
    for i in range(pivot):
        row = front.matrix_start + i * front.stride
        column_entry = factors.down[np.uint64(factor_start + i)]
        if column_entry >= extended_float.MIN_NONZERO:
            multiplier = extended_float.multiply_by_float(column_entry, inverse_pivot)
            row_sum = extended_float.accumulate_products(
                adjoints.up, factors.up, factor_start, pivot, multiplier, stack, row
            )
            pivot_log_adjoint += row_sum
            log_adjoint = adjoints.down[factor_start + i] + row_sum
            stack[np.uint64(row + pivot)] = extended_float.divide(log_adjoint, column_entry)
    for j in range(pivot):
        entry = np.uint64(factor_start + j)
        adjoint = extended_float.divide(adjoints.up[entry], factors.up[entry])
        stack[np.uint64(pivot_row + j)] = adjoint
    diagonal_adjoint = pivot_log_adjoint * inverse_pivot
    stack[pivot_row + pivot] = extended_float.divide(diagonal_adjoint, extended_float.ONE)
