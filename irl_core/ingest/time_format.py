"""Determination of a time column's zone and format, and refusal of implausible times."""

import re
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import polars as pl

from irl_core.errors import InputError
from irl_core.ingest.options import DateOrder, ReadOptions
from irl_core.ingest.table_files import TripTable
from irl_core.ingest.timestamps import (
    CLOCK_PATTERN,
    MIN_ABSOLUTE_TIME,
    YEAR_LAST_PATTERN,
    combine_date_and_time,
    convert_epoch_to_seconds,
    parse_digit_timestamps,
)
from irl_core.tables.parsing import cast_to_text, parse_numbers
from irl_core.tables.reader import TableReader

SECONDS_PER_YEAR = 365.25 * 86_400
_MAX_YEARS_AHEAD = 10
# Matches `timestamp_utc` and `UtcTime`, but not `time (UTC+8)`.
_UTC_NAME_PATTERN = r"(?i)(utc|gmt|zulu)(?!\s*[+-]\s*(0?[1-9]|1\d))"
_ROUNDED_EPOCH_PATTERN = r"^\d[.,]\d{1,6}[eE]\+?(09|9|1\d)$"
# Formats of dates written as integers, and the date order that selects each, if it needs one.
_DIGIT_FORMATS: dict[str, DateOrder | None] = {
    "%Y%m%d": None,
    "%Y%m%d%H%M": None,
    "%y%m%d%H%M%S": "ymd",
    "%d%m%y%H%M%S": "dmy",
    "%m%d%y%H%M%S": "mdy",
}


class AssumedTimeZone(NamedTuple):
    """The zone of times without a UTC offset, and where it comes from."""

    name: str
    origin: str  # "option", "column name", "file format", "map" or "default"


def choose_time_zone(
    reader: TableReader, column_names: Sequence[str], map_zone: str | None, options: ReadOptions
) -> AssumedTimeZone:
    """Return the first zone given by the option, the time columns' names, the format or the map."""
    if options.time_zone:
        return AssumedTimeZone(options.time_zone, "option")
    if any(re.search(_UTC_NAME_PATTERN, name) for name in column_names):
        return AssumedTimeZone("UTC", "column name")
    format_zone = reader.get_time_zone(column_names[0]) if column_names else None
    if format_zone:
        return AssumedTimeZone(format_zone, "file format")
    if map_zone:
        return AssumedTimeZone(map_zone, "map")
    return AssumedTimeZone("UTC", "default")


def find_digit_formats(cells: pl.Series) -> list[str]:
    """Return the formats under which nearly all of `cells` are plausible dates in digits."""
    numbers = parse_numbers(cells).drop_nulls()
    is_in_range = numbers.is_between(1.9e7, 2.1e7) | numbers.is_between(1e10, 1e12)
    if 2 * is_in_range.sum() <= max(cells.count(), 1):
        return []
    formats = []
    for digit_format in _DIGIT_FORMATS:
        seconds = parse_digit_timestamps(cells, digit_format).dt.epoch("s")
        is_plausible = seconds.is_between(MIN_ABSOLUTE_TIME, time.time() + SECONDS_PER_YEAR)
        if is_plausible.sum() >= 0.95 * len(numbers):
            formats.append(digit_format)
    return formats


def analyze_time_sample(cells: pl.Series, location: str, options: ReadOptions) -> str | None:
    """Return the `strptime` format if `cells` are dates in digits, such as 240315142414.

    Raises:
        InputError: The sample shows that the whole column is ambiguous or unusable.
    """
    if cells.dtype == pl.Datetime or not cells.count():
        return None
    if cells.dtype == pl.String:
        _validate_text_sample(cells, location)
        if cells.str.contains(":", literal=True).all():
            return None
    digit_format = _choose_digit_format(cells, location, options)
    if digit_format is None:
        _validate_number_sample(parse_numbers(cells).drop_nulls().unique().sort(), location)
    return digit_format


def _choose_digit_format(cells: pl.Series, location: str, options: ReadOptions) -> str | None:
    formats = find_digit_formats(cells)
    if len(formats) <= 1:
        return formats[0] if formats else None
    for digit_format in formats:
        if _DIGIT_FORMATS[digit_format] == options.date_order and options.date_order:
            return digit_format
    orders = [_DIGIT_FORMATS[digit_format] for digit_format in formats]
    choices = " or ".join(f'`date_order="{order}"`' for order in orders if order)
    raise InputError(
        f"{location}: the time {cast_to_text(cells).drop_nulls()[0]} is a date in digits whose "
        f"order is ambiguous; pass {choices}, or write the times in ISO 8601"
    )


def _validate_text_sample(cells: pl.Series, location: str) -> None:
    if cells.str.contains(_ROUNDED_EPOCH_PATTERN).sum() > 0.9 * cells.count():
        raise InputError(
            f"{location}: a spreadsheet rounded the times to numbers such as "
            f"{cells.drop_nulls()[0]}; export the file again from its source, with the column "
            "as text"
        )
    if cells.str.contains(CLOCK_PATTERN).all():
        raise InputError(
            f"{location}: the times have no date; name the column of dates with "
            '`columns={"date": "NAME"}`, or ignore the times with `columns={"time": ""}`'
        )


def _validate_number_sample(numbers: pl.Series, location: str) -> None:
    """`numbers` are distinct and ascending."""
    if numbers.is_empty():
        return
    # Spreadsheets count days from 1900. Read as seconds, a trip would last under a second.
    steps = numbers.diff().drop_nulls()
    has_tiny_steps = (steps < 0.02).sum() > len(steps) / 2
    # Departures are further apart, but a fraction of a day has more decimals than a clock gives.
    has_long_fractions = (numbers.round(3) != numbers).sum() > len(numbers) / 2
    if numbers.is_between(30_000, 70_000).all() and (has_tiny_steps or has_long_fractions):
        raise InputError(
            f"{location}: the times look like a spreadsheet's day numbers; "
            "format the column as date and time, and save it again"
        )
    latest_time = time.time() + _MAX_YEARS_AHEAD * SECONDS_PER_YEAR
    is_date_digits = numbers.is_between(1.9e13, 2.1e13)
    if ((convert_epoch_to_seconds(numbers) > latest_time) & ~is_date_digits).all():
        raise InputError(
            f"{location}: as a Unix time, {numbers[0]:.0f} is over {_MAX_YEARS_AHEAD} years in "
            "the future; write the times in ISO 8601, or name another column with "
            '`columns={"time": "NAME"}`'
        )


def infer_date_order(table: TripTable, time_chunks: Iterable[pl.DataFrame]) -> DateOrder:
    """Return the order of day and month that a day above 12 proves, anywhere in the table.

    Raises:
        InputError: The dates prove both orders, or neither.
    """
    first = pl.col("first").cast(pl.Int64, strict=False)
    second = pl.col("second").cast(pl.Int64, strict=False)
    conditions = {
        "dmy": (first > 12) & (second <= 12),
        "mdy": (second > 12) & (first <= 12),
        "order matters": first != second,
    }
    examples: dict[str, str] = {}
    for chunk in time_chunks:
        text = cast_to_text(combine_date_and_time(chunk)).str.strip_chars_start("[{\"' ")
        text = text.str.replace(r"^[A-Za-z]+,? +", "").str.head(11)  # without a weekday
        dates = text.str.extract_groups(YEAR_LAST_PATTERN).struct.unnest()
        dates = dates.with_columns(chunk["file_index"], chunk["row_number"], text=text)
        for name, condition in conditions.items():
            matches = dates.filter(condition)
            if len(matches) and name not in examples:
                examples[name] = (
                    f"{table.format_location(matches)}: {matches['text'][0].split()[0]}"
                )
    if "dmy" in examples and "mdy" in examples:
        raise InputError(
            f"{examples['dmy']} has the day first, but {examples['mdy']} has the month first; "
            "write all dates in one order"
        )
    if examples.keys() == {"order matters"}:
        raise InputError(
            f"{examples['order matters']} could have the day or the month first; "
            'pass `date_order="dmy"` or `date_order="mdy"`'
        )
    return "mdy" if "mdy" in examples else "dmy"
