"""Excel workbooks, read by calamine."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from itertools import islice
from typing import Any

import polars as pl
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from irl_core.errors import TooBigError
from irl_core.tables import limits
from irl_core.tables.files import InputFile, check_archive_size, wrap_read_errors
from irl_core.tables.header import build_positional_names, is_header_row
from irl_core.tables.reader import OpenOptions, TableReader
from irl_core.tables.records import Record, build_chunks

_MAX_EXACT_INTEGER = 10**15  # spreadsheets keep 15 significant digits


def open_workbook(file: InputFile, options: OpenOptions) -> list[TableReader]:
    """Return a reader for each visible sheet with cells. Cells are text, and dates ISO 8601.

    Raises:
        InputError: The file is not a workbook.
        TooBigError: It is over `limits.MAX_WORKBOOK_BYTES` when decompressed.
    """
    with _load_workbook(file) as workbook:
        first_rows_by_sheet = {
            sheet.name: list(islice(_iterate_rows(workbook, sheet.name), limits.MAX_HEADER_LINE))
            for sheet in workbook.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
        }
    sheets = [sheet for sheet, rows in first_rows_by_sheet.items() if rows]
    return [
        _open_sheet(file, sheet, first_rows_by_sheet[sheet], options, len(sheets) > 1)
        for sheet in sheets
    ]


def _open_sheet(
    file: InputFile,
    sheet: str,
    first_rows: list[tuple[int, list[str]]],
    options: OpenOptions,
    show_sheet: bool,
) -> TableReader:
    name = f"{file.name} sheet {sheet!r}" if show_sheet else file.name
    header_row_number, columns = _find_header(first_rows, options)
    limits.check_column_count(name, len(columns))

    def read_chunks(requested_columns: Mapping[str, int]) -> Iterator[pl.DataFrame]:
        with _load_workbook(file) as workbook:
            records = (
                Record(row_number, dict(enumerate(cells)))
                for row_number, cells in _iterate_rows(workbook, sheet)
                if row_number > header_row_number
            )
            yield from build_chunks(records, requested_columns)

    return TableReader(name, "row", columns, read_chunks, has_header=header_row_number > 0)


def _find_header(rows: list[tuple[int, list[str]]], options: OpenOptions) -> tuple[int, list[str]]:
    """Return the header's row number, or 0 if there is none, and the column names."""
    for row_number, cells in rows:
        if is_header_row(cells, options):
            return row_number, cells
    if options.allow_headerless:
        return 0, build_positional_names(len(rows[0][1]))
    return max(rows, key=lambda row: sum(map(bool, row[1])))


@contextmanager
def _load_workbook(file: InputFile) -> Iterator[CalamineWorkbook]:
    with (
        wrap_read_errors(file.name, CalamineError, ValueError, NotImplementedError),
        file.open_seekable() as stream,
    ):
        with zipfile.ZipFile(stream) as archive:
            if check_archive_size(file.name, archive) > limits.MAX_WORKBOOK_BYTES:
                raise TooBigError(
                    f"{file.name}: over {limits.MAX_WORKBOOK_BYTES >> 30} GiB when decompressed; "
                    "save it as CSV"
                )
        stream.seek(0)
        with CalamineWorkbook.from_filelike(stream) as workbook:
            yield workbook


def _iterate_rows(workbook: CalamineWorkbook, sheet_name: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the cells of each non-blank row, from column A."""
    sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
    if sheet.start is None:
        return
    leading_cells = [""] * sheet.start[1]
    # An error such as #DIV/0! stays text, or it would pass for an empty cell.
    rows: Iterator[Any] = sheet.iter_rows(preserve_errors=True)
    for row_number, values in enumerate(rows, 1):
        cells = list(map(_format_cell, values))
        if any(cells):
            yield row_number, leading_cells + cells


def _format_cell(value: Any) -> str:
    match value:
        case float() if abs(value) >= _MAX_EXACT_INTEGER:
            return f"{value:.14E}"  # shows that an id of this size has been rounded
        case float() if value.is_integer():
            return str(int(value))
        case datetime() | date() | time():
            return value.isoformat()
        case timedelta():
            return str(value.total_seconds())
    return str(value).strip()
