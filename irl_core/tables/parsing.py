"""Conversion of cells of any type to text, numbers, flags and lists. Invalid cells become null."""

import re

import polars as pl

_MISSING_VALUE = r"(?i)^(|null|none|nan|nat|#?n/a|\\N)$"
_OCCUPIED = r"(?i)^(true|t|yes|y|on|occupied|hired|busy)$"
_VACANT = r"(?i)^(false|f|no|n|off|vacant|free|empty|available|unoccupied)$"
_MAX_NAME_LENGTH = 200


def keep_where(values: pl.Series, mask: pl.Series) -> pl.Series:
    """Return `values`, with null wherever `mask` is not true."""
    return pl.select(pl.when(mask).then(values)).to_series()


def cast_to_text(cells: pl.Series) -> pl.Series:
    """Return trimmed text, with null for markers such as `N/A`. Nested values become JSON."""
    if cells.dtype in (pl.Date, pl.Datetime):  # Polars panics on a year outside its calendar
        cells = keep_where(cells, cells.dt.year().is_between(1, 9999))
    if cells.dtype.is_nested():
        text = cells.to_frame("v").to_struct().struct.json_encode()
        text = text.str.strip_prefix('{"v":').str.strip_suffix("}")
    elif cells.dtype == pl.Binary:
        text = cells.bin.encode("hex")
    elif cells.dtype == pl.Duration:
        text = (cells.dt.total_microseconds() / 1e6).cast(pl.String)
    else:
        text = cells.cast(pl.String).str.strip_chars()
        # pandas writes integers as 12.0 in a column with a missing value.
        if text.str.ends_with(".0").any():
            text = text.str.replace(r"^(\d+)\.0$", "$1")
    return keep_where(text, ~text.str.contains(_MISSING_VALUE))


def parse_numbers(cells: pl.Series) -> pl.Series:
    """Return finite floats. A comma is a decimal mark, so this suits coordinates, not counts."""
    if not cells.dtype.is_numeric() and cells.dtype != pl.String:
        cells = cast_to_text(cells)
    numbers = cells.cast(pl.Float64, strict=False)
    if numbers.null_count() > cells.null_count():
        text = cells.str.normalize("NFKC").str.strip_chars(' \t\n"°')
        text = text.str.replace_many([",", "−"], [".", "-"])
        numbers = text.cast(pl.Float64, strict=False)
    return keep_where(numbers, numbers.is_finite())


def parse_occupancy(cells: pl.Series) -> pl.Series:
    """Return booleans: true for a word such as `hired`, or for a passenger count above 0."""
    text = cast_to_text(cells)
    is_occupied = text.str.contains(_OCCUPIED)
    is_keyword = is_occupied | text.str.contains(_VACANT)
    return keep_where(is_occupied, is_keyword).fill_null(parse_numbers(text) > 0)


def explode_lists(lists: pl.Series) -> pl.DataFrame:
    """Return one row per list item, with the columns `index` (of the list) and `item`."""
    items = lists.to_frame("item").with_row_index().drop_nulls()
    return items.explode("item", empty_as_null=False)


def parse_list_items(text: pl.Series) -> pl.DataFrame:
    """Return the result of `explode_lists` for flat lists written as JSON text."""
    items = explode_lists(text.str.strip_chars("[]").str.split(","))
    return items.with_columns(pl.col("item").str.strip_chars("\"' \n"))


def normalize_name(name: str) -> str:
    """Return `name` without case, punctuation or brackets: `Trip ID (text)` gives `tripid`."""
    return re.sub(r"\([^()]*\)|\[[^\[\]]*\]|[\W_]", "", name[:_MAX_NAME_LENGTH].casefold())
