"""Reading a table of road closures and time penalties. See docs/service.md.

A row with no penalty closes its road, so a column that is ignored or misread would close roads by
mistake. Every column is therefore understood, known to hold remarks, or refused.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from irl_core.errors import InputError
from irl_core.network.network import Network
from irl_core.utils.arrays import Array, Floats, Ints

# The table readers are imported on first use, so a service with no closures never loads Polars.
if TYPE_CHECKING:
    from irl_core.network.readers.attribute_tables import TableJoin
    from irl_core.tables.attribute_table import AttributeTable

MAX_PENALTY_S = 86_400
_ID_EXAMPLES = {"segment": "73:1001:1002", "way": "73"}  # in order of precedence
_ID_PATTERNS = {"segment": re.compile(r"-?\d+(:-?\d+){2,3}"), "way": re.compile(r"-?\d+")}
_EMPTY_CELLS = "", "NULL", "\\N"  # as people and databases write them
CLOSURE_COLUMNS = {
    "penalty_s": "penalty seconds penalty_sec penalty_seconds penalty_min penalty_minutes",
    "from": "valid_from",
    "until": "valid_until",
}


@dataclass(frozen=True)
class ClosureTable:
    """Closures as read, independent of any map. Each array has an item for each row."""

    table: AttributeTable
    id_columns: Array  # "segment" or "way": the column that identifies the row's road
    penalties_s: Floats  # infinite for a closed road

    @property
    def row_count(self) -> int:
        return len(self.penalties_s)

    def parse_periods(self, time_zone: str) -> tuple[Floats, Floats]:
        """Return each row's `from` and `until`, as the function `parse_periods` does."""
        return parse_periods(self.table, time_zone)

    def join_rows(self, network: Network, rows: Ints) -> list[tuple[Ints, TableJoin]]:
        """Join `rows` to the segments of `network`, separately for each id column.

        Returns:
            Pairs of row indices and their join, which refers to positions in those indices. Where
            several rows name one segment, the join has the one with the largest penalty.
        """
        from irl_core.network.readers.attribute_tables import join_table

        joins = []
        for column in _ID_PATTERNS:
            indices = rows[self.id_columns[rows] == column]
            if not len(indices):
                continue
            # `join_table` gives precedence to the last row.
            indices = indices[np.argsort(self.penalties_s[indices], kind="stable")]
            selection = select_rows(self.table, indices, (column,))
            joins.append((indices, join_table(network, selection)))
        return joins

    def compute_segment_penalties(self, network: Network, rows: Ints) -> Floats:
        """Return each segment's largest penalty among `rows`, or −inf if none names it."""
        penalties_s = np.full(network.segment_count, -np.inf)
        for indices, join in self.join_rows(network, rows):
            is_named = join.row >= 0
            row_penalties_s = self.penalties_s[indices[join.row[is_named]]]
            penalties_s[is_named] = np.maximum(penalties_s[is_named], row_penalties_s)
        return penalties_s


def read_closures(source: Any) -> ClosureTable:
    """Read closures from a file or a data frame. Times are parsed later, in a map's time zone.

    Raises:
        InputError: The table is unreadable, or has an unknown column, an invalid id or penalty.
    """
    from irl_core.network.readers.attribute_tables import KEY_COLUMNS
    from irl_core.tables.attribute_table import read_attribute_table

    layouts = [(column,) for column in _ID_PATTERNS]
    table = read_attribute_table(source, KEY_COLUMNS | CLOSURE_COLUMNS, layouts)
    table.reject_unknown_columns()
    return ClosureTable(table, find_id_columns(table), parse_penalties(table))


def select_rows(table: AttributeTable, rows: Ints, layout: Sequence[str]) -> AttributeTable:
    """Return the `rows` of `table`, as a table whose key columns are `layout`."""
    return replace(table, layout=layout, rows=table.rows[rows], row_numbers=table.row_numbers[rows])


def parse_periods(table: AttributeTable, time_zone: str) -> tuple[Floats, Floats]:
    """Return each row's `from` and `until` in Unix seconds, infinite where unbounded.

    A time without a UTC offset is in `time_zone`. A date alone includes that whole day.

    Raises:
        InputError: A time is invalid or ambiguous, or a period is empty.
    """
    starts = np.full(len(table.rows), np.nan)
    ends = np.full(len(table.rows), np.nan)
    if "from" in table:
        starts = table.parse_timestamps("from", time_zone)
    if "until" in table:
        ends = table.parse_timestamps("until", time_zone, end_of_day=True)
    table.raise_for_rows(ends <= starts, "`until` must be later than `from`")
    return np.nan_to_num(starts, nan=-np.inf), np.nan_to_num(ends, nan=np.inf)


def find_id_columns(table: AttributeTable) -> Array:
    """Return each row's id column. A malformed id is refused, since it would reopen its road."""
    id_columns = np.full(len(table.rows), "", object)
    for column, pattern in _ID_PATTERNS.items():
        if column not in table:
            continue
        for row, text in enumerate(table.get_strings(column)):
            if not text or id_columns[row]:
                continue
            if not pattern.fullmatch(text):
                raise InputError(
                    f"{table.format_location(row)}: `{column}` must be one id, "
                    f"such as {_ID_EXAMPLES[column]}"
                )
            id_columns[row] = column
    table.raise_for_rows(id_columns == "", "the row needs a `segment` or a `way` id")
    return id_columns


def parse_penalties(table: AttributeTable) -> Floats:
    """Return each row's penalty in seconds, infinite if it has none. Raises InputError."""
    from irl_core.tables.quantities import SECONDS_PER_UNIT

    if "penalty_s" not in table:
        return np.full(len(table.rows), np.inf)
    # Only the header may state the unit: `2 min` under `penalty_s` contradicts it. Parsing without
    # units refuses such cells.
    table.parse_numbers("penalty_s", np.inf)
    penalties_s = table.parse_numbers("penalty_s", np.inf, units=SECONDS_PER_UNIT)
    cells = table.rows["penalty_s"].to_list()
    is_placeholder = np.array(
        [isinstance(cell, str) and cell.strip() not in _EMPTY_CELLS for cell in cells], bool
    )
    table.raise_for_rows(
        is_placeholder & np.isinf(penalties_s),
        "the penalty is a placeholder such as #N/A; write a number, or leave it empty to close "
        "the road",
    )
    table.raise_for_rows(
        np.isfinite(penalties_s) & ((penalties_s < 0) | (penalties_s > MAX_PENALTY_S)),
        f"the penalty must be from 0 to {MAX_PENALTY_S} s, or empty to close the road",
    )
    return penalties_s
