"""The hub labels of the cells' representative segments, for each set of factorised costs.

A label is computed when it is first needed, so a closure costs only the cells that are sampled.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np

from irl_core.solver import (
    Factors,
    Labels,
    SymbolicFactorization,
    allocate_destination_labels,
    build_label_layout,
    fill_destination_labels,
)
from irl_core.utils.arrays import Array, Bools, Indices
from irl_core.utils.cancellation import declare_long_step

_MAX_SHORT_STEP_LABELS = 50  # these take about 2 ms


class _Entry(NamedTuple):
    labels: Labels
    is_computed: Bools | None  # for each row, and True at index -1 for padding; None if all are


class CellLabels:
    """A cache of labels, whose row `i` is for `representative_segments.ravel()[i]`. Thread-safe.

    An entry lives as long as its factors.
    """

    def __init__(self, symbolic: SymbolicFactorization, representative_segments: Indices) -> None:
        self.layout = build_label_layout(symbolic)
        self._symbolic = symbolic
        self._states = representative_segments.ravel()
        self._entries: dict[int, _Entry] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty, since the keys are the identities of this process's arrays."""
        return CellLabels, (self._symbolic, self._states)

    def get_labels(self, factors: Factors, rows: Array | None = None) -> Labels:
        """Return the labels under `factors`, in which at least `rows` (default: all) are valid."""
        labels, is_computed = self._get_entry(factors)
        if is_computed is None:
            return labels
        if rows is None:
            rows = np.arange(len(self._states))
        is_valid = is_computed.take(rows)
        if not is_valid.all():
            missing_rows = np.unique(rows[~is_valid]).astype(np.int64)
            if len(missing_rows) > _MAX_SHORT_STEP_LABELS:
                declare_long_step()
            fill_destination_labels(self._symbolic, factors, self.layout, labels, missing_rows)
            is_computed[missing_rows] = True
        return labels

    def set_values(self, factors: Factors, values: Indices) -> None:
        """Use `values`, those of all labels under `factors`, instead of computing them."""
        labels, _ = self._get_entry(factors)
        self._entries[id(factors.down)] = _Entry(labels._replace(values=values), None)

    def _get_entry(self, factors: Factors) -> _Entry:
        key = id(factors.down)
        if key not in self._entries:
            is_computed = np.arange(len(self._states) + 1) == len(self._states)
            labels = allocate_destination_labels(self.layout, self._states)
            self._entries.setdefault(key, _Entry(labels, is_computed))
            weakref.finalize(factors.down, _evict_entry, weakref.ref(self), key)
        return self._entries[key]


def _evict_entry(reference: weakref.ref[CellLabels], key: int) -> None:
    if (cache := reference()) is not None:
        cache._entries.pop(key, None)
