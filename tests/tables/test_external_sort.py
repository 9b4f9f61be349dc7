"""The external sort against an in-memory one."""

import numpy as np
import polars as pl
import pytest

from irl_core.tables import limits
from irl_core.tables.external_sort import ExternalSorter


@pytest.mark.parametrize("run_rows", [1, 13, 50, 1000])
def test_the_sort_is_stable_with_nulls_last(monkeypatch, run_rows):
    monkeypatch.setattr(limits, "SORT_ROWS", run_rows)
    keys = np.random.default_rng(run_rows).integers(0, 10, 300)
    rows = pl.DataFrame({"key": pl.Series(keys).replace(9, None)})
    with ExternalSorter(["key"]) as sorter:
        for chunk in rows.iter_slices(7):
            sorter.add(chunk)
        sorted_rows = pl.concat(list(sorter))
    assert sorted_rows["row"].to_list() == np.argsort(keys, stable=True).tolist()
