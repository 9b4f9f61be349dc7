"""The two tables of docs/benchmarks.md: their rows, and how a run replaces them."""

from collections.abc import Sequence
from enum import StrEnum
from itertools import takewhile
from statistics import median
from typing import NamedTuple


class Table(StrEnum):
    """A table of the page. The value is the start of its header line."""

    PEERS = "| Task | Peer |"
    ABSOLUTE = "| Task | Baseline |"


class Row(NamedTuple):
    """One timed task, and the peer or baseline that it is compared with."""

    task: str
    baseline: str
    seconds: Sequence[float]  # routecast's, for each repeat
    baseline_seconds: float
    peak_mb: float
    baseline_peak_mb: float | None = None
    table: Table = Table.PEERS


def format_number(value: float) -> str:
    """Return `value` with two significant digits, or three from 10 up."""
    digit_count = 2 if value < 10 else 3
    rounded = float(f"{value:.{digit_count}g}")
    return f"{rounded:,g}"


def format_duration(seconds: float) -> str:
    """Return `seconds` with a unit: milliseconds below 0.1 s."""
    if seconds < 0.1:
        return f"{format_number(1000 * seconds)} ms"
    return f"{format_number(seconds)} s"


def format_row(row: Row, part: str) -> str:
    """Return the Markdown line for `row`, which the benchmark `part` measured."""
    ratios = [row.baseline_seconds / seconds for seconds in row.seconds]
    ratio_cell = f"**{format_number(median(ratios))}**"
    if len(ratios) > 1:
        ratio_cell += f" ({format_number(min(ratios))} to {format_number(max(ratios))})"
    memory_cell = f"{row.peak_mb:,.0f}"
    if row.baseline_peak_mb is not None:
        memory_cell += f", {row.baseline_peak_mb:,.0f}"
    cells = [
        row.task,
        row.baseline,
        format_duration(median(row.seconds)),
        format_duration(row.baseline_seconds),
        ratio_cell,
        memory_cell,
        f"`{part}`",
    ]
    return f"| {' | '.join(cells)} |"


def replace_part_rows(page: str, part: str, rows: Sequence[Row], part_order: Sequence[str]) -> str:
    """Return the Markdown `page` with `rows` in place of the rows of `part`, in both tables.

    Raises:
        ValueError: `page` does not have each table exactly once.
    """
    lines = page.splitlines()
    for table in Table:
        body = _find_table_body(lines, table)
        body_lines = [line for line in lines[body] if _parse_part(line) != part]
        body_lines += [format_row(row, part) for row in rows if row.table is table]
        lines[body] = sorted(body_lines, key=lambda line: part_order.index(_parse_part(line)))
    return "\n".join(lines) + "\n"


def _find_table_body(lines: list[str], table: Table) -> slice:
    header_indices = [index for index, line in enumerate(lines) if line.startswith(table)]
    if len(header_indices) != 1:
        raise ValueError(f"expected one header that starts with {table.value!r}")
    start = header_indices[0] + 2  # after the header and the delimiter row
    body_lines = list(takewhile(lambda line: line.startswith("|"), lines[start:]))
    return slice(start, start + len(body_lines))


def _parse_part(line: str) -> str:
    """Return the part name, which is the last code span of a row."""
    return line.split("`")[-2]
