"""One trace from a Python object, with the column names and time formats that files may have."""

from collections.abc import Sequence
from typing import Any

import polars as pl
import shapely

from irl_core.errors import InputError
from irl_core.ingest.batches import extract_fixes
from irl_core.ingest.options import ReadOptions
from irl_core.ingest.rows import create_row_readers
from irl_core.ingest.table_files import group_into_tables
from irl_core.tables.files import wrap_read_errors
from irl_core.tables.frames import open_frame
from irl_core.tables.ingest_stats import IngestStats, RecordUnit
from irl_core.trips.traces import Fixes

_NAME = "the trace"


def read_single_trace(source: Any, time_zone: str | None = None) -> Fixes:
    """Return the fixes of one trace, in order of time if all have one. No fix is dropped.

    Args:
        source: A Shapely line in WGS 84, a GeoSeries or GeoDataFrame in any coordinate reference
            system, or a Polars or pandas frame. It has one row per fix, or one row in all.
        time_zone: The zone of times that have no UTC offset. UTC if None.

    Raises:
        InputError: `source` has no fix or an unreadable row, or holds several trips or vehicles.
    """
    if isinstance(source, shapely.Geometry):
        source = pl.DataFrame({"geometry": [shapely.to_wkb(source, include_srid=True)]})
    elif hasattr(source, "to_frame") and hasattr(source, "crs"):
        source = source.to_frame("geometry")

    frames: list[pl.DataFrame] = []
    with wrap_read_errors(_NAME, pl.exceptions.PolarsError):
        (table,) = group_into_tables([open_frame(source, _NAME)])
        for reader in create_row_readers(table, ReadOptions(), time_zone):
            if reader.step_role:
                raise InputError(f"{_NAME}: holds {reader.step_role}, not GPS positions")
            frames += reader.read_fixes(IngestStats(on_drop=_raise_for_rows))
    if not frames:
        raise InputError(f"{_NAME}: has no fixes")

    fixes = pl.concat(frames)
    for role in ("trip", "vehicle"):
        value_count = fixes[role].drop_nulls().n_unique()
        if value_count > 1:
            raise InputError(f"{_NAME}: holds {value_count:,} {role}s; pass the rows of one")
    if not fixes["time"].has_nulls():
        if fixes["time"][-1] < fixes["time"][0]:
            fixes = fixes.reverse()  # so that fixes with equal times end up in driving order
        fixes = fixes.sort("time", maintain_order=True)
    if len(fixes) > 1 and fixes["time"].n_unique() == 1:
        # One time on every row is the departure, which only the first fix has.
        fixes = fixes.with_columns(time=pl.when(pl.int_range(pl.len()) == 0).then("departure"))
    return extract_fixes(fixes)


def _raise_for_rows(_unit: RecordUnit, reason: str, locations: Sequence[str]) -> None:
    raise InputError(f"{locations[0]}: {reason}")
