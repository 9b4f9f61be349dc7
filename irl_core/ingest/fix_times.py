"""The time of each fix: its row's, one item of a list, or a multiple of the sampling interval."""

from typing import NamedTuple

import numpy as np
import polars as pl

from irl_core.ingest.timestamps import TimestampParser
from irl_core.tables.parsing import explode_lists, keep_where
from irl_core.utils.arrays import Ints

_BRACKETED_LIST_PATTERN = r"^[\[{(]"
# Two long integers are two Unix times, not one number with a decimal comma.
_EPOCH_LIST_PATTERN = r"^\d{9,}[, ]+\d{9,}"


class FixTimes(NamedTuple):
    """Times in seconds, null where unknown."""

    departures: pl.Series  # for each row
    times: pl.Series  # for each point
    drop_masks: dict[str, pl.Series]  # for each reason to drop a row, the rows that it applies to


def compute_fix_times(
    cells: pl.Series,
    points: pl.DataFrame,
    point_counts: Ints,
    parser: TimestampParser,
    interval: pl.Expr,
) -> FixTimes:
    """Return the times for a chunk's time `cells` and its `points`, `point_counts` in each row.

    `interval` is evaluated on `points`: the seconds between the fixes of a row, or null.
    """
    may_hold_lists = cells.dtype == pl.String and (points["form"] != "point").any()
    if not may_hold_lists:
        departures = parser.parse_cells(cells)
        is_list = pl.repeat(False, len(cells), eager=True)
    else:
        is_bracketed = cells.str.contains(_BRACKETED_LIST_PATTERN)
        is_epoch_list = cells.str.contains(_EPOCH_LIST_PATTERN)
        departures = parser.parse_cells(keep_where(cells, ~is_bracketed & ~is_epoch_list))
        has_separator = cells.str.contains(r"[,;|]|^[\d.]+ [\d. ]+$")
        is_list = (is_bracketed | (departures.is_null() & has_separator)).fill_null(False)
    is_unreadable = cells.is_not_null() & departures.is_null()

    row_indices = points["index"].to_numpy()
    row_starts = np.cumsum(point_counts) - point_counts
    ordinals = pl.Series(np.arange(len(row_indices)) - row_starts[row_indices])
    elapsed = pl.when(pl.col("form") == "point").then(0.0).otherwise(interval * ordinals)
    times = points.select(time=elapsed + departures.gather(row_indices))["time"]

    drop_masks = {}
    if is_list.any():
        items = _split_time_lists(keep_where(cells, is_list))
        item_times = parser.parse_cells(items["item"])
        item_rows = items["index"].to_numpy()
        item_counts = np.bincount(item_rows, minlength=len(cells))
        parsed_counts = np.bincount(item_rows, item_times.is_not_null().to_numpy(), len(cells))
        has_equal_counts = item_counts == point_counts
        is_complete = has_equal_counts & (parsed_counts == point_counts) & (point_counts > 0)
        times = times.scatter(
            np.flatnonzero(is_complete[row_indices]), item_times.filter(is_complete[item_rows])
        )
        is_unreadable &= pl.Series(~is_complete)
        drop_masks["the times are not one for each point"] = is_list & pl.Series(~has_equal_counts)
    drop_masks["the time can't be read, or falls in a change of the clocks"] = is_unreadable
    return FixTimes(departures, times, drop_masks)


def _split_time_lists(text: pl.Series) -> pl.DataFrame:
    """Return each `item` and its row `index`. Nested lists, one per line part, are flattened."""
    text = text.str.replace_many(list("[]{}()\"'"), [""]).str.strip_chars()
    is_space_separated = text.str.contains(r"^[\d. ]+$")
    text = text.str.replace_all(" +", ",").zip_with(is_space_separated.fill_null(False), text)
    items = explode_lists(text.str.replace_many([";", "|"], [","]).str.split(","))
    return items.with_columns(pl.col("item").str.strip_chars())
