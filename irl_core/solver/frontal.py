"""Frontal matrices: their dimensions, their stacks, and their distribution over threads.

The solver's kernels cast indices to unsigned types in inner loops, because that removes Numba's
check for negative indices.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from irl_core.solver.simd import VECTOR_WIDTH, store_vector
from irl_core.solver.symbolic import SymbolicFactorization, partition_subtrees
from irl_core.utils.arrays import Array, Ints
from irl_core.utils.jit import compile_inline, compile_internal
from irl_core.utils.threads import get_core_count, map_in_threads

_MIN_ENTRIES_PER_THREAD = 200_000  # with fewer factor entries, a thread costs more than it saves
_MAX_THREADS = 8  # limited by the number of independent subtrees


class Front(NamedTuple):
    """The dimensions of one frontal matrix.

    Attributes:
        row_start: Local row `i` has the rank `symbolic.row_indices[row_start + i]`.
        update_size: The order of the update matrix. The rows from this one on are pivots.
        size: The order of the frontal matrix.
        stride: `size`, padded to a multiple of `VECTOR_WIDTH`.
        rank_offset: The pivot in local row `i` has the rank `i + rank_offset`.
        matrix_start: Entry `(i, j)` is `stack[matrix_start + i * stride + j]`.
    """

    row_start: int
    update_size: int
    size: int
    stride: int
    rank_offset: int
    matrix_start: int


@compile_internal
def get_front(symbolic: SymbolicFactorization, front_index: int) -> Front:
    """Return the dimensions of a front."""
    row_start = symbolic.row_offsets[front_index]
    size = symbolic.row_offsets[front_index + 1] - row_start
    rank_offset = symbolic.pivot_offsets[front_index + 1] - size
    update_size = symbolic.pivot_offsets[front_index] - rank_offset
    stride = (size + VECTOR_WIDTH - 1) & -VECTOR_WIDTH
    matrix_start = symbolic.matrix_start[front_index]
    return Front(row_start, update_size, size, stride, rank_offset, matrix_start)


@compile_inline
def is_top_separator(symbolic: SymbolicFactorization, front_index: int) -> bool:
    """Return whether a front is a top separator, rather than part of an independent subtree."""
    return bool(symbolic.matrix_start[front_index] < symbolic.top_stack_size)


@compile_internal
def fill_zeros(weights: Ints, start: int, length: int) -> None:
    """Zero `length` weights from `start`, rounded up to whole SIMD vectors."""
    for i in range(0, length, VECTOR_WIDTH):
        store_vector(weights, start + i, 0)


@compile_internal
def gather_front(symbolic: SymbolicFactorization, front: Front, by_rank: Ints, dense: Ints) -> None:
    """Copy the entries of `by_rank` at the rows of `front` to `dense`, and zero its padding."""
    store_vector(dense, front.stride - VECTOR_WIDTH, 0)
    for row in range(front.size):
        rank = np.uint32(symbolic.row_indices[np.uint64(front.row_start + row)])
        dense[np.uint64(row)] = by_rank[rank]


def allocate_aligned_zeros(length: int, dtype: type[np.generic] = np.int64) -> Array:
    """Return zeros that start on a cache line, so that no SIMD vector spans two lines."""
    buffer = np.zeros(length + VECTOR_WIDTH, dtype)
    start = -buffer.ctypes.data // buffer.itemsize % VECTOR_WIDTH
    return buffer[start : start + length]


def allocate_stacks(symbolic: SymbolicFactorization) -> Ints:
    """Return one zeroed stack of frontal matrices per thread, shape (threads, stack_size)."""
    thread_count = min(_MAX_THREADS, symbolic.factor_offsets[-1] // _MIN_ENTRIES_PER_THREAD + 1)
    if thread_count > 1:
        thread_count = min(thread_count, get_core_count())
    return allocate_aligned_zeros(thread_count * symbolic.stack_size).reshape(thread_count, -1)


def map_subtrees[Result](
    symbolic: SymbolicFactorization, stacks: Ints, kernel: Callable[[Ints, int, int, bool], Result]
) -> list[Result]:
    """Run `kernel` on the independent subtrees, with one thread per stack, and return its results.

    Its arguments are a stack, the start and stop of a range of fronts, and `top_separators=False`.
    """
    boundaries = partition_subtrees(symbolic, len(stacks))

    def run_partition(index: int) -> Result:
        return kernel(stacks[index], boundaries[index], boundaries[index + 1], False)

    return map_in_threads(run_partition, range(len(stacks)))
