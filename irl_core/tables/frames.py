"""Polars, pandas and GeoPandas frames."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from irl_core.errors import InputError
from irl_core.tables.columnar import (
    build_columnar_table,
    compute_chunk_rows,
    convert_arrow_array,
    get_member_names,
)
from irl_core.tables.files import wrap_read_errors
from irl_core.tables.reader import TableReader


def open_frame(frame: Any, name: str) -> TableReader:
    """Return a reader of `frame`. Named index levels of a pandas frame are columns too.

    Raises:
        InputError: `frame` is not a Polars or pandas frame.
    """
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return _open_polars(frame.lazy(), name)
    if hasattr(frame, "iloc") and hasattr(frame, "columns"):
        return _open_pandas(frame, name)
    raise InputError(f"{name}: a {type(frame).__name__} is no path, Polars or pandas frame")


def _open_polars(frame: pl.LazyFrame, name: str) -> TableReader:
    with wrap_read_errors(name, pl.exceptions.PolarsError):
        schema = frame.collect_schema().to_arrow()

    def read_batches(columns: list[str]) -> Iterator[pl.DataFrame]:
        return _split_into_chunks(frame.select(pl.selectors.by_name(columns)).collect())

    fields = [(field.name, get_member_names(field.type)) for field in schema]
    return build_columnar_table(name, fields, read_batches)


def _open_pandas(frame: Any, name: str) -> TableReader:
    geometry = getattr(frame, "active_geometry_name", None)
    levels = [level for level in frame.index.names if level and level not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)
    all_columns = [str(column) for column in frame.columns]

    def read_batches(columns: list[str]) -> Iterator[pl.DataFrame]:
        cells = {
            column: _convert_pandas_column(frame.iloc[:, all_columns.index(column)])
            for column in columns
        }
        return _split_into_chunks(pl.DataFrame(cells))

    reader = build_columnar_table(name, [(column, []) for column in all_columns], read_batches)
    return replace(reader, geometry=geometry, crs=frame.crs) if geometry else reader


def _convert_pandas_column(column: Any) -> pl.Series:
    if column.dtype.name == "geometry":
        column = column.to_wkb()
    elif column.dtype == object and isinstance(next(iter(column.dropna()), None), np.ndarray):
        column = column.map(lambda cell: np.asarray(cell).tolist(), na_action="ignore")
    try:
        return convert_arrow_array(pa.array(column, from_pandas=True))
    except pa.ArrowException, OverflowError:  # objects of mixed types, or Shapely geometries
        return convert_arrow_array(pa.array(column.astype("string")))


def _split_into_chunks(rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
    return rows.iter_slices(compute_chunk_rows(rows.estimated_size() / max(len(rows), 1)))
