"""Discovery of time and date columns by their values, when no column name identifies them."""

import re
import time
from collections.abc import Mapping
from typing import Literal

import polars as pl

from irl_core.ingest.columns import build_ambiguity_error
from irl_core.ingest.options import ReadOptions
from irl_core.ingest.roles import DEPARTURE_NAMES
from irl_core.ingest.table_files import TableFile
from irl_core.ingest.time_format import SECONDS_PER_YEAR, find_digit_formats
from irl_core.ingest.timestamps import CLOCK_PATTERN, convert_epoch_to_seconds, split_timestamps
from irl_core.tables.parsing import cast_to_text, normalize_name, parse_numbers

type _ColumnKind = Literal["timestamp", "clock", "date"]

_MIN_MATCHING_FRACTION = 0.8
_MIN_EPOCH = 946_684_800  # the year 2000
_TIME_NAME_PATTERN = r"(?i:time|date|epoch|stamp|_at$)|At$"
_ID_NAME_PATTERN = r"(?i:(^|[\W_])(id|no|nr|key|ref|node|way)$|number|hash|phone|imei|odom)|I[dD]$"
_DURATION_NAME_PATTERN = r"(?i)duration|elapsed|dwell|idle|pace"
_ELAPSED_NAME_PATTERN = (
    r"^(time)?(elapsed(time|s|secs?|seconds|ms)?|secs?|seconds)$|^time(s|offset)$"
)
# In a row that holds a whole trip, these name a time other than the departure.
_OTHER_EVENT_PATTERN = (
    r"^end|end(ed|at|ts|time.*|date.*)?$|arriv|dropoff|finish|complet|updat|modif|export|load"
)
_MAX_FIX_SPACING_SECONDS = 3600
_MAX_TRIP_SPACING_SECONDS = 7 * 86_400


def needs_time_inference(
    file: TableFile, roles: Mapping[str, int], sample: pl.DataFrame, *, has_point_rows: bool
) -> bool:
    """Return whether the columns in `roles` may leave the fixes without full timestamps."""
    if "time" not in roles or not cast_to_text(sample["time"]).count():
        return True
    if has_point_rows and _is_departure_name(file.columns[roles["time"]]):
        return True
    return "date" not in roles and _is_mostly(
        cast_to_text(sample["time"]).str.contains(CLOCK_PATTERN)
    )


def infer_time_roles(
    file: TableFile,
    roles: Mapping[str, int],
    samples: Mapping[int, pl.Series],
    options: ReadOptions,
    *,
    has_point_rows: bool,
) -> dict[str, int]:
    """Return the column index for `time` and for `date`, where one unused column fits the role.

    Args:
        file: A file whose columns the indices refer to.
        roles: The roles that were assigned by name.
        samples: The first cells of the time and date columns and of the unused ones, by index.
        options: A role that `options.columns` mentions is never inferred.
        has_point_rows: Whether a row holds one fix, rather than a whole trip.

    Raises:
        InputError: Several columns fit a role.
    """
    kinds = {
        index: _classify_column(file.columns[index], cells, has_point_rows=has_point_rows)
        for index, cells in samples.items()
    }
    unused_indices = [index for index in samples if index not in roles.values()]
    date_indices = [index for index in unused_indices if kinds[index] == "date"]
    inferred_roles = {}

    # A column named `date` may hold the time of day too.
    has_full_date = "date" in roles and kinds[roles["date"]] == "timestamp"
    if "time" not in options.columns and (has_point_rows or not has_full_date):
        stored_indices = [index for index in unused_indices if index < len(file.reader.columns)]
        indices = [index for index in stored_indices if kinds[index] == "timestamp"]
        # Without a date, a clock reading beside a whole trip is more likely its duration.
        if not indices and (has_point_rows or "date" in roles or date_indices):
            indices = [index for index in stored_indices if kinds[index] == "clock"]
        indices = _filter_time_candidates(file, roles, samples, indices, has_point_rows)
        if indices:
            inferred_roles["time"] = _get_only_candidate(file, "time", indices)

    time_index = inferred_roles.get("time", roles.get("time"))
    needs_date = time_index is not None and kinds[time_index] == "clock" and "date" not in roles
    if needs_date and date_indices and "date" not in options.columns:
        inferred_roles["date"] = _get_only_candidate(file, "date", date_indices)
    return inferred_roles


def _filter_time_candidates(
    file: TableFile,
    roles: Mapping[str, int],
    samples: Mapping[int, pl.Series],
    indices: list[int],
    has_point_rows: bool,
) -> list[int]:
    def count_values(index: int) -> int:
        return cast_to_text(samples[index]).drop_nulls().n_unique()

    has_times = "time" in roles and count_values(roles["time"]) > 0
    if has_times and not (has_point_rows and _is_departure_name(file.columns[roles["time"]])):
        return []
    if not has_point_rows:
        names = {index: normalize_name(file.columns[index]) for index in indices}
        indices = [index for index in indices if not re.search(_OTHER_EVENT_PATTERN, names[index])]
    named_index = roles["time"] if has_times else roles.get("date")
    if named_index is not None and has_point_rows:
        # A departure or a date is superseded only by a column that varies from fix to fix.
        return [index for index in indices if count_values(index) > 2 * count_values(named_index)]
    if has_point_rows:
        # A constant column, such as the time of the export, cannot order the fixes.
        varying_indices = [
            index for index in indices if count_values(index) >= min(2, len(samples[index]))
        ]
        # Rounded times are constant too. They are kept, so that they are refused with the cause.
        return varying_indices or [index for index in indices if _is_rounded_time(samples[index])]
    return indices


def _is_rounded_time(cells: pl.Series) -> bool:
    return cells.dtype == pl.String and _is_mostly(cells.str.contains(r"\d[eE]\+\d+$"))


def _get_only_candidate(file: TableFile, role: str, indices: list[int]) -> int:
    if len(indices) > 1:
        raise build_ambiguity_error(file, role, indices)
    return indices[0]


def _is_departure_name(name: str) -> bool:
    return normalize_name(name) in DEPARTURE_NAMES.split()


def _is_mostly(flags: pl.Series) -> bool:
    return flags.sum() >= _MIN_MATCHING_FRACTION * flags.count() > 0


def _classify_column(name: str, cells: pl.Series, *, has_point_rows: bool) -> _ColumnKind | None:
    if cells.dtype == pl.Binary:
        return None
    text = cast_to_text(cells).drop_nulls()
    if not has_point_rows:
        # A list of times is judged by its first item.
        text = text.str.replace(r"""(?s)^[\[{\s"']+([^,"'\]}]*).*""", "$1")
    fields = split_timestamps(text)
    if _is_mostly(fields["clock"].is_not_null()):
        return "timestamp"
    if _is_mostly(fields["date"].is_not_null()):
        return "date"
    if _is_mostly(text.str.contains(CLOCK_PATTERN)):
        return None if re.search(_DURATION_NAME_PATTERN, name) else "clock"
    return "timestamp" if _is_numeric_time(name, text, has_point_rows=has_point_rows) else None


def _is_numeric_time(name: str, text: pl.Series, *, has_point_rows: bool) -> bool:
    """Ids can have the magnitude of Unix times, so the name or the spacing must agree too."""
    numbers = parse_numbers(text)
    if re.search(_ID_NAME_PATTERN, name) or not _is_mostly(numbers.is_not_null()):
        return False
    if has_point_rows and re.search(_ELAPSED_NAME_PATTERN, normalize_name(name)):
        # A counter runs one way, unlike the duration of each step.
        steps = numbers.diff()
        return _is_mostly(steps > 0) or _is_mostly(steps < 0)
    if find_digit_formats(text):
        return True
    seconds = convert_epoch_to_seconds(numbers.drop_nulls())
    if not _is_mostly(seconds.is_between(_MIN_EPOCH, time.time() + SECONDS_PER_YEAR)):
        return False
    if re.search(_TIME_NAME_PATTERN, name):
        return True
    max_spacing = _MAX_FIX_SPACING_SECONDS if has_point_rows else _MAX_TRIP_SPACING_SECONDS
    spacings = seconds.unique().sort().diff().drop_nulls()
    return 2 * spacings.is_between(0.001, max_spacing).sum() > len(spacings)
