"""Tables as lines of plain text or Markdown."""

import io
from collections.abc import Iterable, Sequence

_MAX_TABLE_WIDTH = 1000  # so that Rich never wraps or truncates a cell


def format_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    *,
    text_columns: Sequence[int] = (0,),
    is_markdown: bool = False,
) -> list[str]:
    """Return the lines of a table. Columns are right-aligned, except for `text_columns`."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.MARKDOWN if is_markdown else None, pad_edge=is_markdown)
    for index, title in enumerate(header):
        table.add_column(title, justify="left" if index in text_columns else "right")
    for row in rows:
        table.add_row(*row)
    output = io.StringIO()
    Console(
        file=output,
        width=_MAX_TABLE_WIDTH,
        color_system=None,
        markup=False,
        emoji=False,
        force_jupyter=False,
    ).print(table)
    lines = [line.rstrip() for line in output.getvalue().splitlines()]
    return lines[1:-1] if is_markdown else lines  # Markdown has no top or bottom border
