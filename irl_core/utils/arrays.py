"""Array type aliases, and functions on ragged arrays.

A ragged array is stored as in CSR format: row `i` is `values[offsets[i] : offsets[i + 1]]`.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Indices = NDArray[np.int32]
Bools = NDArray[np.bool_]
Array = NDArray[Any]


def compute_offsets(row_lengths: ArrayLike) -> Ints:
    """Return the offsets, shape (rows + 1,), of a ragged array with these `row_lengths`."""
    return np.concatenate([[0], np.cumsum(row_lengths, dtype=np.int64)])


def compute_row_indices(offsets: Array) -> Ints:
    """Return the row index of each element of a ragged array, shape (offsets[-1],)."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def concatenate_ranges(starts: Array, lengths: Array) -> Ints:
    """Return the concatenation of `arange(starts[i], starts[i] + lengths[i])` over all `i`."""
    offsets = compute_offsets(lengths)
    indices: Ints = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
    return indices


def take_ragged(offsets: Array, rows: Array) -> tuple[Ints, Ints]:
    """Select `rows` of a ragged array.

    Returns:
        The offsets of the selection, shape (len(rows) + 1,), and the indices of its elements in
        the original values.
    """
    row_lengths = offsets[rows + 1] - offsets[rows]
    return compute_offsets(row_lengths), concatenate_ranges(offsets[rows], row_lengths)


def sum_by_group(group_indices: Array, values: Array, group_count: int) -> Floats:
    """Return the sum of `values` in each group, shape (group_count,)."""
    return np.bincount(group_indices, values, group_count).astype(np.float64, copy=False)
