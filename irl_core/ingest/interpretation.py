"""The record of how files were interpreted: column roles, time zone and span of dates."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import polars as pl

from irl_core.ingest.columns import get_context_alias
from irl_core.ingest.options import ReadOptions
from irl_core.ingest.roles import ROLES
from irl_core.ingest.rows import RowReader
from irl_core.ingest.timestamps import MIN_ABSOLUTE_TIME
from irl_core.tables.ingest_stats import MAX_EXAMPLES, IngestStats

_MAX_INTERPRETATIONS = 20
_MAX_UNUSED_COLUMNS = 30
_MAX_NAME_LENGTH = 60


@dataclass
class RowSummary:
    """What the rows of one reader held."""

    has_trip_rows: bool = False
    has_times: bool = False
    first_time: float = math.inf  # of the absolute times, in Unix seconds
    last_time: float = -math.inf

    def add_fixes(self, fixes: pl.DataFrame) -> None:
        """Update the summary with a frame from `RowReader.read_fixes`."""
        self.has_trip_rows |= fixes["is_trip_row"].any()
        if not fixes["time"].count() and not fixes["departure"].count():
            return
        times = fixes["time"].fill_null(fixes["departure"]).drop_nulls().to_numpy()
        self.has_times |= len(times) > 0
        absolute_times = times[times >= MIN_ABSOLUTE_TIME]
        self.first_time = absolute_times.min(initial=self.first_time)
        self.last_time = absolute_times.max(initial=self.last_time)


def record_interpretation(
    reader: RowReader, summary: RowSummary, options: ReadOptions, stats: IngestStats
) -> None:
    """Add the files of `reader` to the equal entry of `stats.interpretations`, or to a new one.

    Once there are `_MAX_INTERPRETATIONS` entries, a last entry without columns counts the files
    of all further ones. Only the key `files` holds paths, and no key holds a cell's value.
    """
    description = _describe_reader(reader, summary, options)
    entry = next((e for e in stats.interpretations if description.items() <= e.items()), None)
    if entry is None and len(stats.interpretations) > _MAX_INTERPRETATIONS:
        entry = stats.interpretations[-1]
    if entry is None:
        is_full = len(stats.interpretations) == _MAX_INTERPRETATIONS
        entry = {"file_count": 0, "files": [], "first_date": None, "last_date": None}
        if not is_full:
            entry |= description
        stats.interpretations.append(entry)

    entry["file_count"] += len(reader.files)
    example_count = MAX_EXAMPLES - len(entry["files"])
    entry["files"] += [file.reader.name for file in reader.files[:example_count]]
    if math.isfinite(summary.first_time):
        first_date = _format_date(summary.first_time)
        last_date = _format_date(summary.last_time)
        entry["first_date"] = min(first_date, entry["first_date"] or first_date)
        entry["last_date"] = max(last_date, entry["last_date"] or last_date)


def _format_date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).date().isoformat()


def _describe_reader(
    reader: RowReader, summary: RowSummary, options: ReadOptions
) -> dict[str, Any]:
    roles = dict(reader.roles)
    unused_indices = reader.unused_columns
    if "trip" in roles and not summary.has_trip_rows and not reader.has_trip_ids:
        unused_indices = sorted([*unused_indices, roles.pop("trip")])
    names = [name[:_MAX_NAME_LENGTH] for name in reader.columns]
    context_aliases = map(get_context_alias, range(len(options.context)))

    if math.isfinite(summary.first_time):
        times = "absolute"
    else:
        times = "relative" if summary.has_times else "none"
    has_used_time_zone = reader.timestamp_parser.has_used_time_zone
    return {
        "layout": "trip per row" if summary.has_trip_rows else "fix per row",
        "columns": {role: names[roles[role]] for role in ROLES if role in roles},
        "inferred_roles": reader.inferred_roles,
        "context_columns": [names[roles[alias]] for alias in context_aliases if alias in roles],
        "unused_columns": [names[index] for index in unused_indices[:_MAX_UNUSED_COLUMNS]],
        "unused_column_count": len(unused_indices),
        "times": times,
        "time_zone": reader.time_zone.name if has_used_time_zone else None,
        "time_zone_origin": reader.time_zone.origin if has_used_time_zone else None,
    }
