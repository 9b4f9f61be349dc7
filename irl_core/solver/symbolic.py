"""Symbolic analysis: the elimination tree, the supernodes and the memory layout.

It depends only on the graph, so it runs once for any number of cost vectors. The pattern is that
of `M + Mᵀ`, which gives L and U the same structure. In CCH terms this is the contraction phase.
"""

from typing import NamedTuple

import numpy as np

from irl_core.solver.ordering import order_states
from irl_core.solver.simd import VECTOR_WIDTH
from irl_core.utils.arrays import (
    Array,
    Bools,
    Indices,
    Ints,
    compute_offsets,
    compute_row_indices,
    concatenate_ranges,
)
from irl_core.utils.jit import compile_kernel

# A front is a top separator if its subtree holds more than this fraction of all row indices.
_MAX_SUBTREE_FRACTION = 1 / 12
# A subtree with fewer row indices is cheap to refactorise, so its update matrix is not stored.
_MIN_STORED_SUBTREE_ROWS = 1500


class SymbolicFactorization(NamedTuple):
    """The supernodal elimination tree, and the memory layout of the numeric factorisation.

    A state's *rank* is its preorder number in the elimination tree. So ancestors have smaller
    ranks, and elimination runs from the last rank to rank 0.

    A *front* belongs to one supernode: a chain of pivots with consecutive ranks that share their
    ancestors in the filled graph. Fronts are also numbered in preorder. A front's rows are sorted
    by rank: first those of its update matrix (contribution block), then its pivots.

    Frontal matrices are square, row-major, and stored in one stack. The *top separators*, which
    are the fronts with large subtrees, each have a region of their own at its start. The
    *independent subtrees* below them reuse the remainder, and can be factorised in parallel.

    Attributes:
        rank: (states,) The rank of each state.
        front_of_rank: (states,) The front in which each rank is a pivot.
        factor_offsets: (states + 1,) The start of each rank's row of U and column of L. Each has
            one entry per preceding row of the front, padded to a multiple of `VECTOR_WIDTH`.
        front_parent: (fronts,) The parent in the assembly tree, or -1 for a root.
        pivot_offsets: (fronts + 1,) The pivots of front `f` are the ranks from `pivot_offsets[f]`
            up to `pivot_offsets[f + 1]`.
        row_offsets: (fronts + 1,) The start of each front in `row_indices`.
        row_indices: (row_offsets[-1],) The rank of each row, and column, of each front.
        relative_indices: (row_offsets[-1],) For each row of an update matrix, its row in the
            parent front. Unused for pivot rows.
        matrix_start: (fronts,) The start of each frontal matrix in the stack.
        arc_offsets: (fronts + 1,) The start of each front in `arc`. An arc is assembled into the
            front of the endpoint that is eliminated first.
        arc: (arcs,) Arc indices, grouped by front.
        assembly_indices: (arcs,) The index in the stack to which each entry of `arc` is added.
        update_offsets: (fronts + 1,) The start of each front's update matrix in
            `Factors.update_matrices`. The range is empty unless the front has a large subtree or
            its parent is a top separator.
        top_stack_size: The number of stack entries that the top separators occupy.
        stack_size: The number of entries in the stack.
        max_stride: The largest padded row length of any frontal matrix.
    """

    rank: Indices
    front_of_rank: Indices
    factor_offsets: Ints
    front_parent: Indices
    pivot_offsets: Indices
    row_offsets: Ints
    row_indices: Indices
    relative_indices: Indices
    matrix_start: Ints
    arc_offsets: Ints
    arc: Indices
    assembly_indices: Ints
    update_offsets: Ints
    top_stack_size: int
    stack_size: int
    max_stride: int


def analyze_pattern(
    state_count: int, tail: Array, head: Array, positions: Indices | None = None
) -> SymbolicFactorization:
    """Return the symbolic factorisation of a graph.

    Args:
        state_count: The number of states.
        tail: (arcs,) The state that each arc leaves. Parallel arcs and self-loops are allowed.
        head: (arcs,) The state that each arc enters.
        positions: (states,) The result of `order_states`, by default without coordinates. The
            `rank` of an earlier result reproduces that result.
    """
    if positions is None:
        positions = order_states(state_count, tail, head)
    rank, parent, column_counts = _build_elimination_tree(positions, tail, head)
    tail_rank = rank[tail]
    head_rank = rank[head]

    # Supernodes, and the assembly tree that joins them.
    front_of_rank = _amalgamate_supernodes(parent, column_counts)
    pivot_offsets = compute_offsets(np.bincount(front_of_rank)).astype(np.int32)
    parent_rank = parent[pivot_offsets[:-1]]
    front_parent = np.where(parent_rank < 0, -1, front_of_rank[parent_rank]).astype(np.int32)
    pivot_counts = np.diff(pivot_offsets)
    update_sizes = column_counts[pivot_offsets[:-1]]
    front_sizes = update_sizes + pivot_counts

    # The row structure of each front.
    row_offsets = compute_offsets(front_sizes)
    row_indices = np.empty(row_offsets[-1], np.int32)
    pivot_rows = concatenate_ranges(row_offsets[:-1] + update_sizes, pivot_counts)
    row_indices[pivot_rows] = np.arange(state_count, dtype=np.int32)
    offsets, descendants = _build_descendant_lists(state_count, tail_rank, head_rank)
    cursors = row_offsets[:-1].copy()
    _traverse_row_subtrees(offsets, descendants, front_of_rank, front_parent, cursors, row_indices)
    front_of_row = compute_row_indices(row_offsets)
    sorted_row_keys = front_of_row * state_count + row_indices

    def find_local_rows(fronts: Array, ranks: Array) -> Ints:
        """Return the row of `ranks[i]` within `fronts[i]`."""
        indices = sorted_row_keys.searchsorted(fronts.astype(np.int64) * state_count + ranks)
        return np.asarray(indices - row_offsets[fronts])

    relative_indices = find_local_rows(np.maximum(front_parent, 0)[front_of_row], row_indices)

    # The stack of frontal matrices, and the entry into which each arc is assembled.
    strides = _pad_to_vector_width(front_sizes)
    matrix_sizes = strides * front_sizes
    subtree_rows = _sum_over_subtrees(front_parent, front_sizes)
    is_top_separator = subtree_rows > _MAX_SUBTREE_FRACTION * front_sizes.sum()
    matrix_start, top_stack_size = _lay_out_stack(front_parent, matrix_sizes, is_top_separator)
    arc_front = front_of_rank[np.maximum(tail_rank, head_rank)]
    arc = np.argsort(arc_front, kind="stable")
    arc_front = arc_front[arc]
    arc_row = find_local_rows(arc_front, tail_rank[arc])
    arc_column = find_local_rows(arc_front, head_rank[arc])

    # A root's update matrix is empty, so its parent index of -1 has no effect.
    is_update_stored = (subtree_rows >= _MIN_STORED_SUBTREE_ROWS) | is_top_separator[front_parent]
    factor_row_lengths = concatenate_ranges(update_sizes, pivot_counts)
    return SymbolicFactorization(
        rank=rank,
        front_of_rank=front_of_rank,
        factor_offsets=compute_offsets(_pad_to_vector_width(factor_row_lengths)),
        front_parent=front_parent,
        pivot_offsets=pivot_offsets,
        row_offsets=row_offsets,
        row_indices=row_indices,
        relative_indices=relative_indices.astype(np.int32),
        matrix_start=matrix_start,
        arc_offsets=compute_offsets(np.bincount(arc_front, minlength=len(front_parent))),
        arc=arc.astype(np.int32),
        assembly_indices=matrix_start[arc_front] + arc_row * strides[arc_front] + arc_column,
        update_offsets=compute_offsets(np.where(is_update_stored, update_sizes**2, 0)),
        top_stack_size=top_stack_size,
        stack_size=int((matrix_start + matrix_sizes).max()),
        max_stride=int(strides.max()),
    )


def partition_subtrees(symbolic: SymbolicFactorization, partition_count: int) -> list[int]:
    """Split the fronts into ranges with similar row counts, and keep each subtree in one range.

    Returns:
        The `partition_count + 1` boundaries of the ranges, as front indices.
    """
    if partition_count == 1:
        return [0, len(symbolic.front_parent)]
    # A top separator or a child of one starts a run of fronts that no independent subtree spans.
    parents = symbolic.front_parent
    is_start = (parents < 0) | (symbolic.matrix_start[parents] < symbolic.top_stack_size)
    starts = np.flatnonzero(is_start)
    row_targets = np.arange(partition_count) * symbolic.row_offsets[-1] // partition_count
    nearest = np.abs(symbolic.row_offsets[starts] - row_targets[:, None]).argmin(axis=1)
    return [*starts[nearest].tolist(), len(parents)]


def _pad_to_vector_width(lengths: Ints) -> Ints:
    return (lengths + VECTOR_WIDTH - 1) // VECTOR_WIDTH * VECTOR_WIDTH


def _build_elimination_tree(
    position: Indices, tail: Array, head: Array
) -> tuple[Indices, Array, Ints]:
    """Build the elimination tree of an ordering, and renumber it in preorder.

    Returns:
        The rank of each state, the parent of each rank (-1 for a root), and the number of
        off-diagonal entries in each rank's column of L. All have shape (states,).
    """
    offsets, descendants = _build_descendant_lists(len(position), position[tail], position[head])
    parent = _compute_elimination_parents(offsets, descendants)
    column_counts = _compute_column_counts(offsets, descendants, parent)
    # The child with the longest column comes first, since only it can join its parent's supernode.
    sibling_order = np.lexsort((-column_counts, parent)).astype(np.int32)
    preorder = _number_in_preorder(parent, sibling_order)
    position_of_rank = np.argsort(preorder)
    parent_rank = np.where(parent < 0, -1, preorder[parent])
    return preorder[position], parent_rank[position_of_rank], column_counts[position_of_rank]


def _build_descendant_lists(node_count: int, tail: Indices, head: Indices) -> tuple[Ints, Indices]:
    """Return each node's neighbours that are not eliminated after it, as offsets and values."""
    ancestors = np.minimum(tail, head)
    descendants = np.maximum(tail, head)
    offsets = compute_offsets(np.bincount(ancestors, minlength=node_count))
    return offsets, descendants[np.argsort(ancestors)]


@compile_kernel
def _compute_elimination_parents(offsets: Ints, descendants: Indices) -> Indices:
    """Return the elimination tree, by Liu's algorithm with path compression.

    In elimination order, each node becomes the parent of the current root of every subtree that
    contains one of its neighbours.
    """
    node_count = len(offsets) - 1
    parent = np.full(node_count, -1, np.int32)
    virtual_ancestor = np.full(node_count, -1, np.int32)
    for node in range(node_count - 1, -1, -1):
        for descendant in descendants[offsets[node] : offsets[node + 1]]:
            while descendant >= 0 and descendant != node:
                ancestor = virtual_ancestor[descendant]
                virtual_ancestor[descendant] = node
                if ancestor < 0:
                    parent[descendant] = node
                descendant = ancestor
    return parent


def _compute_column_counts(offsets: Ints, descendants: Indices, parent: Indices) -> Ints:
    """Return the number of off-diagonal entries in each column of L."""
    column_counts = np.zeros(len(parent), np.int64)
    singletons = np.arange(len(parent), dtype=np.int32)
    no_output = np.empty(0, np.int32)
    _traverse_row_subtrees(offsets, descendants, singletons, parent, column_counts, no_output)
    return column_counts


@compile_kernel
def _traverse_row_subtrees(
    offsets: Ints,
    descendants: Indices,
    supernode_of_node: Indices,
    supernode_parent: Indices,
    cursors: Ints,
    row_indices: Indices,
) -> None:
    """Compute the structure of L by row subtree traversal.

    `L[i, k]` is nonzero exactly if `k` is on the tree path to `i` from a neighbour of `i`. For each
    such supernode `k`, this writes `i` to `row_indices[cursors[k]]` and increments `cursors[k]`.
    If `row_indices` is empty, it only increments.
    """
    last_visitor = np.full(len(supernode_parent), -1, np.int32)
    for node in range(len(supernode_of_node)):
        for descendant in descendants[offsets[node] : offsets[node + 1]]:
            supernode = supernode_of_node[descendant]
            while supernode != supernode_of_node[node] and last_visitor[supernode] != node:
                last_visitor[supernode] = node
                if len(row_indices):
                    row_indices[cursors[supernode]] = node
                cursors[supernode] += 1
                supernode = supernode_parent[supernode]


@compile_kernel
def _number_in_preorder(parent: Indices, sibling_order: Indices) -> Indices:
    """Return each node's preorder number. `sibling_order` lists the nodes, sorted by parent.

    A first child follows its parent, and each further child follows the subtree of the last.
    """
    subtree_sizes = np.ones(len(parent), np.int32)
    for node in range(len(parent) - 1, -1, -1):
        if parent[node] >= 0:
            subtree_sizes[parent[node]] += subtree_sizes[node]
    preorder = np.empty(len(parent), np.int32)
    current_parent = -1
    next_number = 0
    for node in sibling_order:
        if parent[node] != current_parent:
            current_parent = parent[node]
            next_number = preorder[current_parent] + 1
        preorder[node] = next_number
        next_number += subtree_sizes[node]
    return preorder


@compile_kernel
def _amalgamate_supernodes(parent: Indices, column_counts: Ints) -> Indices:
    """Return the front of each rank, by relaxed supernode amalgamation.

    A first child joins its parent's front if that adds few explicit zeros to its column.
    """
    front_of_rank = np.empty(len(parent), np.int32)
    front_index = -1
    front_size = 0
    for rank in range(len(parent)):
        is_first_child = rank > 0 and parent[rank] == rank - 1
        explicit_zeros = front_size - column_counts[rank]
        if not is_first_child or explicit_zeros > 4 + front_size // 8:
            front_index += 1
            front_size = column_counts[rank]
        front_of_rank[rank] = front_index
        front_size += 1
    return front_of_rank


@compile_kernel
def _sum_over_subtrees(parent: Indices, values: Ints) -> Ints:
    """Return the sum of `values` over each node and its descendants. Nodes are in preorder."""
    sums = values.copy()
    for node in range(len(parent) - 1, -1, -1):
        if parent[node] >= 0:
            sums[parent[node]] += sums[node]
    return sums


@compile_kernel
def _lay_out_stack(
    parent: Indices, matrix_sizes: Ints, is_top_separator: Bools
) -> tuple[Ints, int]:
    """Return the start of each frontal matrix in the stack, and the size of the top separators.

    Within an independent subtree, `start[f] = start[parent[f]] + matrix_sizes[parent[f]]`.
    """
    top_stack_size = int(matrix_sizes[is_top_separator].sum())
    matrix_start = np.full(len(parent), top_stack_size)
    next_top_start = 0
    for front_index in range(len(parent)):
        parent_index = parent[front_index]
        if is_top_separator[front_index]:
            matrix_start[front_index] = next_top_start
            next_top_start += matrix_sizes[front_index]
        elif parent_index >= 0 and not is_top_separator[parent_index]:
            matrix_start[front_index] = matrix_start[parent_index] + matrix_sizes[parent_index]
    return matrix_start, top_stack_size
