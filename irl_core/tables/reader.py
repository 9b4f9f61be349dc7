"""The interface that every file type implements: named columns, read in chunks."""

import codecs
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from irl_core.errors import InputError
from irl_core.tables.ingest_stats import IngestStats


@dataclass(frozen=True)
class OpenOptions:
    """Options for opening a table.

    Attributes:
        is_header: Returns whether a list of column names is usable. It selects the header below
            any title rows, and the sheets and layers to read. `None` accepts any names.
        encoding: The encoding of text files. `None` means UTF-8.
        allow_headerless: Whether a file without an accepted header is read as having none. Its
            columns are then named "1", "2" and so on.
    """

    is_header: Callable[[list[str]], bool] | None = None
    encoding: str | None = None
    allow_headerless: bool = False

    def __post_init__(self) -> None:
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError, TypeError, ValueError:
            raise InputError(
                f'`encoding="{self.encoding}"` is not a known text encoding; '
                "use a name such as utf-8, utf-16 or cp1252"
            ) from None

    def accepts_columns(self, names: list[str]) -> bool:
        """Return whether `is_header` accepts the column names."""
        return self.is_header is None or self.is_header(names)


@dataclass(frozen=True)
class TableReader:
    """A table that can be read any number of times, and holds no open stream in between.

    Attributes:
        name: The name to show in messages.
        unit: What `row_number` counts: "line", "row", "record" or "feature".
        columns: The column names, which may repeat or be empty.
        read_chunks: Takes `{alias: column index}` and yields frames with those aliases and
            `row_number`. A frame may also have `drop_reason`, which is not null for a malformed
            row, and `group_number`, if the format groups rows. No trip spans two groups.
        geometry: The column that the file declares as its geometry.
        crs: The coordinate reference system of `geometry`, in any form that pyproj accepts.
        time_zone: The zone that the format defines for timestamps without one.
        time_zone_columns: The columns to which `time_zone` applies. `None` means all.
        path: The file or archive on disk. `None` for a frame or a pipe.
        member: The file's name within the zip archive at `path`.
        has_header: False if the columns are named by position.
        separator: The field separator of a delimited text file.
    """

    name: str
    unit: str
    columns: list[str]
    read_chunks: Callable[[Mapping[str, int]], Iterator[pl.DataFrame]]
    geometry: str | None = None
    crs: Any = None
    time_zone: str | None = None
    time_zone_columns: frozenset[str] | None = None
    path: Path | None = None
    member: str | None = None
    has_header: bool = True
    separator: str | None = None

    def format_location(self, row_number: int | str) -> str:
        """Return a location for messages, such as `trips.csv line 12`."""
        return f"{self.name} {self.unit} {row_number}"

    def get_time_zone(self, column: str) -> str | None:
        """Return the zone that the format defines for zoneless timestamps in `column`, if any."""
        if self.time_zone_columns is None or column in self.time_zone_columns:
            return self.time_zone
        return None

    def drop_rows(
        self, rows: pl.DataFrame, mask: pl.Expr | pl.Series, reason: str, stats: IngestStats
    ) -> pl.DataFrame:
        """Record the rows where `mask` is true in `stats`, and return the other rows."""
        is_dropped = rows.with_columns(is_dropped=mask)["is_dropped"].fill_null(False)
        if not is_dropped.any():
            return rows
        row_numbers = rows["row_number"].filter(is_dropped)
        locations = self.format_location("") + row_numbers.cast(pl.String)
        stats.record_dropped("rows", reason, locations.to_list())
        return rows.filter(~is_dropped)
