"""Partial refactorisation after a change of a few costs. In CCH terms, partial customisation.

An arc's cost affects only the front into which it is assembled, and that front's ancestors. Those
are assembled again from their children's update matrices. Nothing is subtracted, so this also works
in the max-product semiring, and the result equals that of `factorise` bit for bit.
"""

import numpy as np

from irl_core.solver.frontal import allocate_aligned_zeros
from irl_core.solver.numeric import Factors, check_costs, factorise_in_place
from irl_core.solver.symbolic import SymbolicFactorization
from irl_core.utils.arrays import Array, Bools, Floats, Indices, Ints, concatenate_ranges
from irl_core.utils.copy_on_write import copy_for_writing
from irl_core.utils.jit import compile_kernel


def find_stale_fronts(symbolic: SymbolicFactorization, tail: Array, head: Array) -> Bools:
    """Return a mask of the fronts to refactorise if the costs of the arcs `tail→head` change."""
    is_stale = np.zeros(len(symbolic.front_parent), np.bool_)
    is_stale[symbolic.front_of_rank[np.maximum(symbolic.rank[tail], symbolic.rank[head])]] = True
    _propagate_staleness(symbolic.front_parent, symbolic.update_offsets, is_stale)
    return is_stale


def refactorise(
    symbolic: SymbolicFactorization, factors: Factors, costs: Floats, is_stale: Bools
) -> Factors:
    """Return the factors for `costs`, given those for earlier costs, which stay unchanged.

    If `factors` is memory-mapped, the result shares all pages without a stale front with it.

    Args:
        costs: (arcs,) All the new costs, in nats.
        is_stale: The result of `find_stale_fronts` for every arc whose cost has changed.

    Raises:
        DivergenceError: The sum over walks diverges, or `costs` is invalid.
    """
    # A subtree is a run of consecutive fronts, so there are far fewer runs than stale fronts.
    run_boundaries = np.flatnonzero(np.diff(is_stale, prepend=False, append=False))

    def get_stale_ranges(offsets: Array) -> tuple[Array, Array]:
        return offsets[run_boundaries[::2]], offsets[run_boundaries[1::2]]

    arc_starts, arc_stops = get_stale_ranges(symbolic.arc_offsets)
    arc_indices = concatenate_ranges(arc_starts, arc_stops - arc_starts)
    check_costs(symbolic, costs, symbolic.arc[arc_indices])
    rank_starts, rank_stops = get_stale_ranges(symbolic.pivot_offsets)
    entry_ranges = symbolic.factor_offsets[rank_starts], symbolic.factor_offsets[rank_stops]
    update_ranges = get_stale_ranges(symbolic.update_offsets)
    result = Factors(
        arc_weights=copy_for_writing(factors.arc_weights, arc_starts, arc_stops),
        up=copy_for_writing(factors.up, *entry_ranges),
        down=copy_for_writing(factors.down, *entry_ranges),
        inverse_pivots=copy_for_writing(factors.inverse_pivots, rank_starts, rank_stops),
        update_matrices=copy_for_writing(factors.update_matrices, *update_ranges),
        max_product=factors.max_product,
    )
    stacks = allocate_aligned_zeros(symbolic.stack_size).reshape(1, -1)
    factorise_in_place(symbolic, costs, result, is_stale, stacks)
    return result


@compile_kernel
def _propagate_staleness(parent: Indices, update_offsets: Ints, is_stale: Bools) -> None:
    """Mark the ancestors of stale fronts, then their descendants up to stored update matrices."""
    for front_index in range(len(parent) - 1, -1, -1):
        if is_stale[front_index] and parent[front_index] >= 0:
            is_stale[parent[front_index]] = True
    for front_index in range(len(parent)):
        is_stored = update_offsets[front_index] < update_offsets[front_index + 1]
        if not is_stored and parent[front_index] >= 0 and is_stale[parent[front_index]]:
            is_stale[front_index] = True
