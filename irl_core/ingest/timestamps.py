"""Parsing of timestamps to Unix seconds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import polars as pl

from irl_core.errors import InputError
from irl_core.ingest.options import DateOrder
from irl_core.tables.parsing import cast_to_text, keep_where, parse_numbers

# An earlier time precedes civilian GPS: it counts from an arbitrary origin, or from an unset clock.
MIN_ABSOLUTE_TIME = datetime(1990, 1, 1, tzinfo=UTC).timestamp()
_MAX_TIME = 7e9  # the year 2191

CLOCK_PATTERN = r"^\d\d?:\d\d"
YEAR_LAST_PATTERN = r"^(?<first>\d\d?)[-/. ]+(?<second>\d\d?)[-/. ]+(?:\d{4}|\d\d)(?:$|[T ,_:])"
_ISO_PATTERN = r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-]\d\d:?\d\d)?$"
_ISO_FORMAT = "%Y-%m-%dT%H:%M:%S%.f"
# Finds the fields of any other timestamp. The lists of formats below interpret them.
_FIELDS_PATTERN = r"""(?ix)^
    (?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?
    (?<date>[a-z]{3}\s+\d\d?\b | (?:19|20)\d{6}
        | (?:\d{4}|\d\d?|[a-z]{3,9})[-/.\s]+(?:\d\d?|[a-z]{3,9})[-/.,\s]+(?:\d{4}|\d\d?))
    (?:[T\s,_:]*(?<clock>(?:\d\d?:\d\d(?::\d\d(?:[.,]\d{1,9})?)?|\d{6})(?:\s*[ap]m)?)
       \s*(?<zone>[a-z]{1,5})?
       \s*(?:(?<sign>[+-])(?<offset_hours>\d\d?):?(?<offset_minutes>\d\d)?)?
       (?:\s+(?<year>\d{4}))?
       (?:\s*\([^()]*\)|\[[^\[\]]*\]|\s+[a-z]{3,5})?
    )?$"""
_DATE_FORMATS = ("%Y-%m-%d", "%Y%m%d", "%d-%b-%Y", "%b-%d-%Y", "%Y-%b-%d", "%d-%b-%y", "%b-%d-%y")
_ORDERED_DATE_FORMATS = {
    "dmy": ("%d-%m-%Y", "%d-%m-%y"),
    "mdy": ("%m-%d-%Y", "%m-%d-%y"),
    "ymd": ("%y-%m-%d",),
}
_CLOCK_FORMATS = (
    "%H:%M:%S%.f",
    "%H:%M",
    "%H%M%S",
    "%I:%M:%S%.f%p",
    "%I:%M%p",
    "%H:%M:%S%.f%p",
    "%H:%M%p",
)
# Hours east of UTC. An abbreviation with several common meanings, such as CST, IST or BST, is
# read only where the assumed time zone uses it.
_ZONE_OFFSETS = {
    "Z": 0, "UT": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2,
    "EET": 2, "EEST": 3, "MSK": 3, "SAST": 2, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9,
    "AWST": 8, "ACST": 9.5, "ACDT": 10.5, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13,
    "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7,
    "AKST": -9, "AKDT": -8, "HST": -10,
}  # fmt: skip


def validate_time_zone(time_zone: str) -> None:
    """Raise InputError unless `time_zone` is in the IANA database."""
    try:
        pl.Series([0], dtype=pl.Datetime).dt.replace_time_zone(time_zone or "?")
    except pl.exceptions.PolarsError, TypeError:
        raise InputError(
            f'the time zone {time_zone!r} is unknown; pass one such as `time_zone="Europe/Lisbon"`'
        ) from None


def combine_date_and_time(rows: pl.DataFrame) -> pl.Series:
    """Return the `time` column, prefixed with the `date` column where it holds a time of day."""
    if "time" in rows and rows["time"].dtype == pl.Datetime:
        return rows["time"]
    if "date" not in rows:
        return rows["time"] if rows["time"].dtype.is_numeric() else cast_to_text(rows["time"])
    dates = cast_to_text(rows["date"]).str.replace(r"^((?:19|20)\d\d)(\d\d)(\d\d)$", "$1-$2-$3")
    if "time" not in rows:
        return dates
    times = cast_to_text(rows["time"])
    # Without its date, a time of day must be unreadable rather than blank.
    dates = dates.str.replace(r"[T ]0?0:00\S*$", "").fill_null("?")
    is_time_of_day = times.str.contains(CLOCK_PATTERN + r"|^\d{1,6}$")
    return keep_where(dates + " " + times, is_time_of_day).fill_null(times)


def split_timestamps(text: pl.Series) -> pl.DataFrame:
    """Return the `date`, `clock` and zone fields of each text; all are null if it has no date."""
    return text.str.extract_groups(_FIELDS_PATTERN).struct.unnest()


def convert_epoch_to_seconds(numbers: pl.Series, *, is_milliseconds: bool = False) -> pl.Series:
    """Return seconds for numbers of seconds, milli-, micro- or nanoseconds.

    Since 1973, the magnitudes of these units do not overlap. `is_milliseconds` gives the unit of
    smaller numbers.
    """
    thresholds = (0 if is_milliseconds else 1e11, 1e14, 1e17)
    exponents = sum((numbers >= threshold).cast(pl.Float64) for threshold in thresholds)
    return numbers / 1000.0**exponents


def parse_digit_timestamps(cells: pl.Series, digit_format: str) -> pl.Series:
    """Return naive datetimes for integers such as 240315142414, which may lack a leading zero."""
    digit_count = len(f"{datetime.now(UTC):{digit_format}}")
    digits = cast_to_text(cells)
    digits = keep_where(digits, digits.str.contains(f"^[0-9]{{{digit_count - 1},{digit_count}}}$"))
    return digits.str.zfill(digit_count).str.to_datetime(digit_format, time_unit="us", strict=False)


@dataclass
class TimestampParser:
    """Parses the timestamps of one column.

    Attributes:
        time_zone: The zone of timestamps that have no UTC offset.
        get_date_order: Returns the order of dates such as 01/02/2024. Called only if one occurs.
        is_milliseconds: Whether small numbers are milliseconds rather than seconds.
        digit_format: The `strptime` format of the numbers, if they are not Unix times.
        has_used_time_zone: Whether any parsed timestamp needed `time_zone`.
    """

    time_zone: str
    get_date_order: Callable[[], DateOrder]
    is_milliseconds: bool = False
    digit_format: str | None = None
    has_used_time_zone: bool = False

    def parse_cells(self, cells: pl.Series) -> pl.Series:
        """Return seconds, with null for a time that is unreadable, or ambiguous or nonexistent."""
        if isinstance(cells.dtype, pl.Datetime):
            return self._convert_datetimes(cells)
        if self.digit_format:
            return self._convert_datetimes(parse_digit_timestamps(cells, self.digit_format))
        is_text = cells.dtype == pl.String
        numbers = parse_numbers(keep_where(cells, ~cells.str.contains(":")) if is_text else cells)
        is_date_digits = numbers.is_between(1.9e13, 2.1e13)  # such as 20240131235959
        seconds = convert_epoch_to_seconds(
            keep_where(numbers, ~is_date_digits), is_milliseconds=self.is_milliseconds
        )
        if seconds.null_count() > cells.null_count():
            text = keep_where(cast_to_text(cells), seconds.is_null())
            seconds = seconds.fill_null(self._parse_text(text))
        return keep_where(seconds, seconds.is_between(0, _MAX_TIME))

    def _convert_datetimes(self, datetimes: pl.Series) -> pl.Series:
        if getattr(datetimes.dtype, "time_zone", None) is None:
            datetimes = keep_where(datetimes, datetimes.dt.epoch("s").is_between(0, _MAX_TIME))
            self.has_used_time_zone |= datetimes.count() > 0
            datetimes = datetimes.dt.replace_time_zone(
                self.time_zone, ambiguous="null", non_existent="null"
            )
        return datetimes.dt.epoch("us") / 1e6

    def _parse_text(self, text: pl.Series) -> pl.Series:
        iso_text = text.str.replace(" ", "T", literal=True)
        iso_text = keep_where(iso_text, iso_text.str.contains(_ISO_PATTERN))
        seconds = self._parse_iso(iso_text)
        if iso_text.null_count() > text.null_count():
            seconds = seconds.fill_null(self._parse_fields(keep_where(text, iso_text.is_null())))
        return seconds

    def _parse_iso(self, text: pl.Series) -> pl.Series:
        """The fast path, for ISO 8601 with seconds."""
        has_offset = text.str.contains(r"(Z|[+-]\d\d:?\d\d)$")
        aware = keep_where(text, has_offset).str.to_datetime(
            _ISO_FORMAT + "%#z", time_unit="us", strict=False, cache=False
        )
        naive = keep_where(text, ~has_offset).str.to_datetime(
            _ISO_FORMAT, time_unit="us", strict=False, cache=False
        )
        return self._convert_datetimes(aware).fill_null(self._convert_datetimes(naive))

    def _parse_fields(self, text: pl.Series) -> pl.Series:
        fields = split_timestamps(text)
        date_formats: Sequence[str] = _DATE_FORMATS
        if fields["date"].str.contains(YEAR_LAST_PATTERN).any():
            date_formats = (*_ORDERED_DATE_FORMATS[self.get_date_order()], *_DATE_FORMATS)
        # C's and Java's default formats put the year after the clock.
        dates = (fields["date"] + " " + fields["year"]).fill_null(fields["date"])
        dates = dates.str.replace_all(r"[-/.,\s]+", "-")
        dates = dates.str.replace(r"([A-Za-z]{3})[A-Za-z]+", "$1")
        clocks = fields["clock"].fill_null("00:00").str.replace_many([",", " "], [".", ""])
        datetimes = pl.select(
            pl.lit(_parse_dates(dates, date_formats)).dt.combine(pl.lit(_parse_clocks(clocks)))
        ).to_series()

        is_naive = fields["zone"].is_null() & fields["sign"].is_null()
        local_seconds = self._convert_datetimes(keep_where(datetimes, is_naive))
        offset_seconds = 3600 * self._compute_offset_hours(fields)
        return local_seconds.fill_null(datetimes.dt.epoch("us") / 1e6 - offset_seconds)

    def _compute_offset_hours(self, fields: pl.DataFrame) -> pl.Series:
        zone_offsets = {name: float(hours) for name, hours in _ZONE_OFFSETS.items()}
        if self.time_zone.startswith(("America/", "US/", "Canada/")):
            zone_offsets["CST"] = -6.0
        for month in (1, 7):
            local_time = datetime(datetime.now(UTC).year, month, 1, tzinfo=ZoneInfo(self.time_zone))
            offset = local_time.replace(tzinfo=UTC) - local_time
            zone_offsets[f"{local_time:%Z}"] = offset.total_seconds() / 3600
        hours = pl.col("offset_hours").cast(pl.Float64, strict=False)
        minutes = pl.col("offset_minutes").cast(pl.Float64, strict=False).fill_null(0)
        sign = pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
        named = pl.col("zone").str.to_uppercase().replace_strict(zone_offsets, default=None)
        return fields.select(pl.coalesce(sign * (hours + minutes / 60), named)).to_series()


def _parse_dates(text: pl.Series, formats: Sequence[str]) -> pl.Series:
    dates = pl.Series(dtype=pl.Date).clear(len(text))
    for date_format in formats:
        parsed = text.str.to_date(date_format, strict=False)
        # %Y also accepts a year of two digits, which is left to a format with %y.
        dates = dates.fill_null(keep_where(parsed, parsed.dt.year() >= 1900))
        if dates.null_count() == text.null_count():
            break
    return dates


def _parse_clocks(text: pl.Series) -> pl.Series:
    clocks = pl.Series(dtype=pl.Time).clear(len(text))
    for clock_format in _CLOCK_FORMATS:
        clocks = clocks.fill_null(text.str.to_time(clock_format, strict=False))
        if not clocks.has_nulls():
            break
    return clocks
