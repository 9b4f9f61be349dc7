"""Small tables that people edit by hand: features, closures, demand and links."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from itertools import islice
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from irl_core.errors import InputError, TooBigError
from irl_core.tables import limits
from irl_core.tables.files import wrap_read_errors
from irl_core.tables.ingest_stats import IngestStats
from irl_core.tables.parsing import cast_to_text, normalize_name
from irl_core.tables.quantities import find_bracketed_unit, find_decimal_marks, split_quantities
from irl_core.tables.reader import OpenOptions, TableReader
from irl_core.tables.sources import is_path, open_tables
from irl_core.utils.arrays import Array, Floats

type Layouts = Sequence[Sequence[str]]

# A column whose name ends in one of these words describes a row and cannot change its meaning.
_ANNOTATION_NAME = re.compile(
    r"(.*[\W_])?(why|reason|notes?|comments?|remarks?|description|name|label|street|road|source"
    r"|author|ref|reference|ticket|url)|f?id|index|geometry|geom|wkt|unnamed:_0|__index_level_0__"
)
_MAX_QUOTED_LENGTH = 40


@dataclass(frozen=True)
class AttributeTable:
    """A table in memory whose columns have been assigned to roles.

    Attributes:
        name: The name to show in messages.
        unit: What `row_numbers` counts, such as "line".
        layout: The roles that identify a row: the first accepted layout that the table has.
        rows: The cells. A column is named by its role, or else by its header in snake case.
        row_numbers: The position of each row in the source.
        extra_columns: The columns of `rows` that have no role.
        headers: The header of each column of `rows`, as written.
        roles: All roles that the table could have had.
        separator: The field separator, if the source is delimited text.
    """

    name: str
    unit: str
    layout: Sequence[str]
    rows: pl.DataFrame
    row_numbers: pl.Series
    extra_columns: list[str]
    headers: Mapping[str, str] = field(default_factory=dict)
    roles: Sequence[str] = ()
    separator: str | None = None

    def __contains__(self, role: str) -> bool:
        return role in self.rows.columns

    def format_location(self, row: int) -> str:
        """Return the location of the row with index `row`, such as `demand.csv line 3`."""
        return f"{self.name} {self.unit} {self.row_numbers[row]}"

    def raise_for_rows(self, is_invalid: Array, reason: str) -> None:
        """Raise `InputError` for the first row where the mask `is_invalid` is true."""
        if is_invalid.any():
            raise InputError(f"{self.format_location(int(is_invalid.argmax()))}: {reason}")

    def reject_unknown_columns(self, ignored: Collection[str] = ()) -> None:
        """Raise `InputError` for an extra column that could change what a row means.

        Empty columns, annotations such as `note`, and the columns in `ignored` are accepted.
        """
        for column in self.extra_columns:
            if column in ignored or _ANNOTATION_NAME.fullmatch(column):
                continue
            if cast_to_text(self.rows[column]).count():
                raise InputError(
                    f"{self.name}: unknown column {self._get_header(column)!r}, which could change "
                    f"what a row means; rename it to one of {', '.join(self.roles)}, or remove "
                    "it, or end its name in `_note` to have it ignored"
                )

    def get_header_unit(self, column: str) -> str | None:
        """Return the lower-case text in brackets in the column's header, or `None`."""
        return find_bracketed_unit(self._get_header(column))

    def get_strings(self, column: str) -> list[str]:
        """Return the cells as trimmed text, with "" for an empty cell."""
        return cast_to_text(self.rows[column]).fill_null("").to_list()

    def is_numeric(self, column: str) -> bool:
        """Return whether any cell is a number, or most cells are numbers with a unit."""
        if self.rows[column].dtype == pl.Binary:
            return False
        text = cast_to_text(self.rows[column])
        if text.cast(pl.Float64, strict=False).count():
            return True
        quantities = split_quantities(text)
        numbers = quantities.filter(pl.coalesce("point_value", "comma_value").is_not_null())
        # A few cells such as "5th" do not make a column of street names numeric.
        return numbers["unit"].has_nulls() or 2 * len(numbers) > text.count()

    def parse_numbers(
        self,
        column: str,
        blank: float | None = None,
        *,
        units: Mapping[str, float] | None = None,
        grouping: bool = True,
    ) -> Floats:
        """Return the column as numbers, with shape (row_count,).

        Args:
            column: A role or an extra column.
            blank: The value of an empty cell. With `None`, an empty cell is an error.
            units: The factor for each lower-case unit that the header or a cell may state. With
                `None`, the header is not examined and a cell may state no unit.
            grouping: Whether `1,200` could mean 1200. False for coordinates in degrees.

        Raises:
            InputError: A cell is not a number, is ambiguous, or has an unknown unit.
        """
        text = cast_to_text(self.rows[column])
        header_factor = 1.0 if units is None else self._find_header_factor(column, units)
        # Typed numbers are never ambiguous.
        grouping &= not self.rows[column].dtype.is_numeric()
        quantities = split_quantities(text)
        numbers = quantities["point_value"].fill_null(quantities["comma_value"])
        is_invalid = numbers.is_null()
        if blank is not None:
            is_invalid &= text.is_not_null()
        self._raise_for_cells(column, is_invalid, "is not a number")

        if quantities["is_ambiguous"].any():
            if grouping:
                numbers = self._resolve_ambiguous_numbers(column, quantities)
            else:
                # The decimal reading is the smaller one.
                is_comma = quantities["comma_value"].abs() < numbers.abs()
                numbers = quantities["comma_value"].zip_with(is_comma.fill_null(False), numbers)

        factors = {"°": 1.0} if units is None else dict(units)
        cell_units = quantities["unit"]
        remedy = f"use one of {', '.join(units)}" if units else "write the number alone"
        self._raise_for_cells(
            column, ~cell_units.is_in(list(factors)), f"has an unknown unit; {remedy}"
        )
        numbers *= cell_units.replace_strict(
            factors, default=header_factor, return_dtype=pl.Float64
        )
        return np.array(numbers.fill_null(blank or 0.0).to_numpy())

    def parse_timestamps(
        self, column: str, time_zone: str | None = None, *, end_of_day: bool = False
    ) -> Floats:
        """Return ISO 8601 cells as Unix seconds, with shape (row_count,) and NaN for empty cells.

        Args:
            column: A role or an extra column.
            time_zone: The IANA zone of cells without a UTC offset.
            end_of_day: Whether a date without a time means the end of that day, not its start.

        Raises:
            InputError: A cell is not a timestamp, or does not identify one instant.
        """
        header_unit = self.get_header_unit(column)
        if header_unit in ("utc", "gmt"):
            time_zone = "UTC"
        elif header_unit not in (None, "local", "local time"):
            raise InputError(
                f"{self.name}: {header_unit!r} in the column {self._get_header(column)!r} is not "
                "understood; remove it, and write times such as 2024-03-15T08:00+01:00"
            )
        timestamps = np.full(len(self.rows), math.nan)
        for row, text in enumerate(self.get_strings(column)):
            if not text:
                continue
            try:
                timestamps[row] = _parse_timestamp(text, time_zone, end_of_day)
            except ValueError as error:
                raise self._build_cell_error(column, row, str(error)) from None
        return timestamps

    def _get_header(self, column: str) -> str:
        return self.headers.get(column, column)

    def _build_cell_error(self, column: str, row: int, reason: str) -> InputError:
        cell = self.get_strings(column)[row][:_MAX_QUOTED_LENGTH]
        return InputError(
            f"{self.format_location(row)}: `{column}` {reason} (the cell is {cell!r})"
        )

    def _raise_for_cells(self, column: str, is_invalid: pl.Series, reason: str) -> None:
        if is_invalid.any():
            raise self._build_cell_error(column, is_invalid.arg_true()[0], reason)

    def _find_header_factor(self, column: str, units: Mapping[str, float]) -> float:
        """Return the factor of the unit in a header such as `penalty (min)` or `penalty_min`."""
        header = self._get_header(column)
        bracketed_unit = self.get_header_unit(column)
        if bracketed_unit is not None and bracketed_unit not in units:
            remedy = f"use one of {', '.join(units)}" if units else "remove it"
            raise InputError(
                f"{self.name}: the column {header!r} has the unknown unit {bracketed_unit!r}; "
                f"convert the values and {remedy}"
            )
        words = re.findall(r"[A-Z]?[a-z/]+|[A-Z/]+", re.split(r"[(\[]", header)[0])
        stated_units = [bracketed_unit, *(word.casefold() for word in words[-1:])]
        factors = {units[unit] for unit in stated_units if unit is not None and unit in units}
        if len(factors) > 1:
            raise InputError(f"{self.name}: the column {header!r} states two units; remove one")
        return factors.pop() if factors else 1.0

    def _resolve_ambiguous_numbers(self, column: str, quantities: pl.DataFrame) -> pl.Series:
        """Return the numbers of a column with cells such as `1,200`, judged by the other cells."""
        is_unresolved = quantities["is_ambiguous"]
        has_comma = quantities["digits"].str.contains(",", literal=True)
        marks = find_decimal_marks(quantities)
        if marks == {"."}:
            return quantities["point_value"]
        if marks == {","}:
            # Beside `0,5`, a decimal 1.2 would be written `1,2`, so `1,200` stays suspect.
            if not quantities["digits"].str.contains(r"^[\d.' ]*(,\d{3})$").all():
                is_padded = has_comma & quantities["digits"].str.ends_with("0")
                self._raise_for_ambiguous_cells(column, is_unresolved & is_padded)
            return quantities["comma_value"]
        if not marks:
            for cells in self.rows.select(pl.col(pl.String)):
                marks |= find_decimal_marks(split_quantities(cast_to_text(cells)))
            if marks == {"."}:
                return quantities["point_value"]
            # Spreadsheets separate fields by semicolons where the decimal mark is a comma.
            if not marks and self.separator != ";":
                is_unresolved &= has_comma
        self._raise_for_ambiguous_cells(column, is_unresolved)
        return quantities["point_value"]

    def _raise_for_ambiguous_cells(self, column: str, is_ambiguous: pl.Series) -> None:
        self._raise_for_cells(
            column,
            is_ambiguous,
            "is ambiguous: its separator could be a decimal mark or a thousands separator; "
            "write numbers such as 1200 or 1.2",
        )


def _parse_timestamp(text: str, time_zone: str | None, end_of_day: bool) -> float:
    """Return Unix seconds, or raise `ValueError` with the reason."""
    text = re.sub(r"^(\d{4})/(\d\d)/(\d\d)", r"\1-\2-\3", text.upper())
    text = re.sub(r" ?(UTC|GMT)$", "Z", text)
    try:
        if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
            day = date.fromisoformat(text)
            timestamp = datetime.combine(day + timedelta(days=1) if end_of_day else day, time())
        elif re.match(r"\d{4}-\d\d-\d\d[T ]", text):
            timestamp = datetime.fromisoformat(text)
        else:
            raise ValueError(text)
    except ValueError, OverflowError:
        raise ValueError("is not a date or time such as 2024-03-15T08:00+01:00") from None
    if timestamp.tzinfo:
        return timestamp.timestamp()
    if time_zone is None:
        raise ValueError("has no UTC offset; write it like 2024-03-15T08:00+01:00")
    timestamp = timestamp.replace(tzinfo=ZoneInfo(time_zone))
    if timestamp.utcoffset() != timestamp.replace(fold=1).utcoffset():
        raise ValueError(f"falls in a clock change in {time_zone}; add its UTC offset")
    return timestamp.timestamp()


def read_attribute_table(
    source: Any, roles: Mapping[str, str], layouts: Layouts, *, encoding: str | None = None
) -> AttributeTable:
    """Read one table into memory, and assign its columns to roles.

    Args:
        source: The path of a file of any supported type, or a data frame.
        roles: The alternative column names of each role, separated by spaces.
        layouts: The accepted sets of required roles, in order of preference.
        encoding: The encoding of a text file. `None` means UTF-8.

    Raises:
        InputError: The source is unreadable, holds several tables, has none of `layouts`, or has
            two columns for one role.
        TooBigError: The table has over `limits.MAX_ATTRIBUTE_ROWS` rows.
    """
    role_by_name = {
        normalize_name(name): role
        for role, alternatives in roles.items()
        for name in (role, *alternatives.split())
    }

    def find_layout(headers: Sequence[str]) -> Sequence[str]:
        present_roles = {role_by_name.get(normalize_name(header)) for header in headers}
        return next((layout for layout in layouts if present_roles.issuperset(layout)), ())

    options = OpenOptions(lambda headers: bool(find_layout(headers)), encoding)
    reader = _open_single_table(source, options)
    layout = find_layout(reader.columns)
    if not layout:
        expected = "; or ".join(", ".join(layout) for layout in layouts)
        raise InputError(f"{reader.name}: needs the columns {expected}")
    indices = _name_columns(reader, role_by_name)
    with wrap_read_errors(reader.name, pl.exceptions.PolarsError):
        rows, row_numbers = _read_rows(reader, indices)
    return AttributeTable(
        name=reader.name,
        unit=reader.unit,
        layout=layout,
        rows=rows,
        row_numbers=row_numbers,
        extra_columns=[column for column in indices if column not in roles],
        headers={column: reader.columns[index] for column, index in indices.items()},
        roles=list(roles),
        separator=reader.separator,
    )


def _open_single_table(source: Any, options: OpenOptions) -> TableReader:
    if is_path(source) and Path(source).is_dir():
        raise InputError(f"{source}: is a directory; name the table's file")
    readers = list(islice(open_tables([source], options, IngestStats()), 2))
    if len(readers) > 1:
        raise InputError(
            f"{source}: holds several tables, such as {readers[0].name} and {readers[1].name}; "
            "save the one to use in a file of its own"
        )
    return readers[0]


def _name_columns(reader: TableReader, role_by_name: Mapping[str, str]) -> dict[str, int]:
    """Return the index of each named column, keyed by its role or its header in snake case."""
    indices: dict[str, int] = {}
    for index, header in enumerate(reader.columns):
        column = role_by_name.get(normalize_name(header)) or "_".join(header.casefold().split())
        if column in indices:
            first_header = reader.columns[indices[column]]
            raise InputError(
                f"{reader.name}: both {first_header!r} and {header!r} could be `{column}`; "
                "remove one"
            )
        if column:
            indices[column] = index
    return indices


def _read_rows(reader: TableReader, indices: Mapping[str, int]) -> tuple[pl.DataFrame, pl.Series]:
    """Return the cells and the row numbers. A malformed row is an error."""
    # A user's column could be named `row_number`, so columns are requested by index.
    aliases = {str(index): index for index in range(len(reader.columns))}
    chunks = []
    row_count = 0
    for chunk in reader.read_chunks(aliases):
        row_count += len(chunk)
        if row_count > limits.MAX_ATTRIBUTE_ROWS:
            raise TooBigError(f"{reader.name}: has over {limits.MAX_ATTRIBUTE_ROWS:,} rows")
        if "drop_reason" in chunk and chunk["drop_reason"].count():
            malformed = chunk.drop_nulls("drop_reason").row(0, named=True)
            location = reader.format_location(malformed["row_number"])
            raise InputError(f"{location}: {malformed['drop_reason']}")
        chunks.append(chunk.select("row_number", *aliases))
    if not chunks:
        schema = {"row_number": pl.Int64} | dict.fromkeys(aliases, pl.String)
        chunks.append(pl.DataFrame(schema=schema))
    rows = pl.concat(chunks)

    # An unnamed first column is the index that pandas and R write.
    for index in sorted(set(range(1, len(aliases))) - set(indices.values())):
        has_digit = cast_to_text(rows[str(index)]).str.contains(r"^[\W\d]*\d")
        if has_digit.any():
            location = reader.format_location(rows["row_number"].filter(has_digit)[0])
            raise InputError(f"{location}: column {index + 1} holds a number but has no header")
    cells = pl.DataFrame({column: rows[str(index)] for column, index in indices.items()})
    return cells, rows["row_number"]
