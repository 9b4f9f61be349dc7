"""Recognition of the header among the first rows of a text file or a sheet."""

import re
from collections import Counter
from collections.abc import Sequence

from irl_core.tables.reader import OpenOptions

_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?")


def is_header_row(cells: list[str], options: OpenOptions) -> bool:
    """Return whether `cells` are acceptable column names."""
    if options.allow_headerless and any(map(_NUMBER.fullmatch, cells)):
        # pandas names the columns of a frame without names 0, 1, 2 and so on.
        is_numbered = cells == [str(index) for index in range(len(cells))]
        if not is_numbered:
            return False
    return options.accepts_columns(cells)


def find_modal_width(rows: Sequence[Sequence[str]]) -> tuple[int, float]:
    """Return the most common number of cells, and the fraction of `rows` that have it."""
    width, row_count = Counter(map(len, reversed(rows))).most_common(1)[0]
    return width, row_count / len(rows)


def build_positional_names(column_count: int) -> list[str]:
    """Return the column names of a table without a header: "1", "2" and so on."""
    return [str(number) for number in range(1, column_count + 1)]
