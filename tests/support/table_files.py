"""Helpers that write table files and read them back as plain values."""

import io
from datetime import datetime
from unittest.mock import patch

import polars as pl
import xlsxwriter

from irl_core.tables import limits
from irl_core.tables.ingest_stats import IngestStats
from irl_core.tables.reader import OpenOptions
from irl_core.tables.sources import open_tables

FIXES_CSV = "driver,lat,lon\nJoão,41.1,-8.6\nAna,41.2,-8.7\n"
FIXES = [
    {"driver": "João", "lat": "41.1", "lon": "-8.6"},
    {"driver": "Ana", "lat": "41.2", "lon": "-8.7"},
]


def has_position(names):
    """An `is_header` callback that needs a geometry, or a latitude and a longitude."""
    return "geometry" in names or {"lat", "lon"} <= set(names)


def write_file(path, content):
    """Write text as UTF-8, or bytes as they are, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def build_workbook(sheets, first_row=0, first_column=0):
    """Return the bytes of a workbook with the given rows for each sheet name."""
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer) as workbook:
        date_format = workbook.add_format({"num_format": "dd/mm/yyyy hh:mm"})
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows, first_row):
                for column_index, value in enumerate(row, first_column):
                    if value == "#DIV/0!":
                        sheet.write_formula(row_index, column_index, "=1/0", None, value)
                    elif isinstance(value, datetime):
                        sheet.write_datetime(row_index, column_index, value, date_format)
                    else:
                        sheet.write(row_index, column_index, value)
    return buffer.getvalue()


def open_readers(*sources, stats=None, **options):
    """Return the readers of all tables in `sources`."""
    return list(open_tables(sources, OpenOptions(has_position, **options), stats or IngestStats()))


def read_frame(reader):
    """Return all named columns of `reader`, with `row_number` and any `drop_reason`."""
    aliases = {name: index for index, name in enumerate(reader.columns) if name}
    return pl.concat(reader.read_chunks(aliases))


def read_rows(*sources, **options):
    """Return the valid rows of all tables in `sources`, as dictionaries."""
    rows = []
    for reader in open_readers(*sources, **options):
        frame = read_frame(reader)
        if "drop_reason" in frame:
            frame = frame.filter(pl.col("drop_reason").is_null())
        rows += frame.select(name for name in reader.columns if name).to_dicts()
    return rows


def limit_chunk_bytes(byte_count):
    """Return a context manager within which text is read in blocks of `byte_count`."""
    return patch.object(limits, "CHUNK_BYTES", byte_count)
