"""Delimited text, with any title lines and any usual separator.

Arrow parses all CSV syntax. This module finds the header, feeds Arrow blocks of whole lines, and
maps the parsed rows back to line numbers.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv

from irl_core.errors import InputError
from irl_core.tables import limits
from irl_core.tables.files import InputFile
from irl_core.tables.header import build_positional_names, find_modal_width, is_header_row
from irl_core.tables.reader import OpenOptions, TableReader

_SEPARATORS = ",;\t|"
# Commas and spaces also occur within values, so they are tried last.
_HEADERLESS_SEPARATORS = "\t;|, "
_BYTE_ORDER_MARK = "\ufeff"
_RAGGED_ROW_REASON = "the row has more or fewer cells than the header"


@dataclass(frozen=True)
class _Header:
    """The layout of a file. `line_number` is 0 if it has no header line."""

    line_number: int
    line: str
    separator: str
    names: list[str]


class _RaggedRow(NamedTuple):
    """A row with an unexpected number of cells. `row_index` counts all rows of its block."""

    row_index: int
    cell_count: int
    text: str


def open_delimited(file: InputFile, options: OpenOptions) -> TableReader:
    """Return a reader whose cells are text and whose row numbers are line numbers.

    If `options` accepts no header, the columns are named by position or, where that is not
    allowed, by the widest line, so that the caller's error can quote them.

    Raises:
        InputError: The file is not text in `options.encoding`.
    """
    header = _find_header(file, options)
    return TableReader(
        name=file.name,
        unit="line",
        columns=header.names,
        read_chunks=partial(_read_chunks, file, options.encoding, header),
        has_header=header.line_number > 0,
        separator=header.separator,
    )


def _find_header(file: InputFile, options: OpenOptions) -> _Header:
    candidates = []
    for line_number, line in _read_first_lines(file, options.encoding):
        headers = [_build_header(line_number, line, separator) for separator in _SEPARATORS]
        header = max(headers, key=lambda header: len(header.names))
        limits.check_column_count(f"{file.name} line {line_number}", len(header.names))
        if is_header_row(header.names, options):
            return header
        candidates.append(header)
    if not candidates:
        raise InputError(f"{file.name}: the first {limits.MAX_HEADER_LINE} lines are empty")

    # Split at spaces, a title can pass for a header too, so the last such line is taken.
    spaced_candidates = [
        _build_header(header.line_number, header.line.removeprefix("#"), " ")
        for header in candidates
        if len(header.names) == 1 or "\t" in header.line
    ]
    for header in reversed(spaced_candidates):
        limits.check_column_count(f"{file.name} line {header.line_number}", len(header.names))
        if is_header_row(header.names, options):
            return header

    if options.allow_headerless:
        header = _infer_headerless_layout([header.line for header in candidates])
        limits.check_column_count(file.name, len(header.names))
        return header
    widest = max(candidates, key=lambda header: len(header.names))
    if len(widest.names) == 1:
        return max(spaced_candidates, key=lambda header: len(header.names))
    return widest


def _read_first_lines(file: InputFile, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each non-blank line that could be the header."""
    character_count = 0
    with file.open_text(encoding) as stream:
        for line_number in range(1, limits.MAX_HEADER_LINE + 1):
            line = _read_line(stream, f"{file.name} line {line_number}")
            # UTF-16 without a byte-order mark is valid UTF-8. Loggers pad files with NUL only.
            if "\0" in line.strip("\0\n"):
                raise file.build_encoding_error(encoding or "UTF-8", line_number)
            if line.strip():
                yield line_number, line.removesuffix("\n").replace(_BYTE_ORDER_MARK, "")
            character_count += len(line)
            if character_count > limits.MAX_ROW_BYTES:
                return


def _read_line(stream: IO[str], location: str) -> str:
    line = stream.readline(limits.MAX_ROW_BYTES + 1)
    limits.check_row_size(location, len(line))
    return line


def _build_header(line_number: int, line: str, separator: str) -> _Header:
    return _Header(line_number, line, separator, _split_line(line, separator))


def _infer_headerless_layout(lines: list[str]) -> _Header:
    """Return the layout with the first separator that splits most lines into equally many cells."""
    for separator in _HEADERLESS_SEPARATORS:
        width, fraction = find_modal_width([_split_line(line, separator) for line in lines])
        if width > 1 and fraction > 0.5:
            return _Header(0, "", separator, build_positional_names(width))
    # In a short file, title lines can outnumber the rows.
    rows = {separator: _split_line(lines[-1], separator) for separator in _HEADERLESS_SEPARATORS}
    separator = next((separator for separator, cells in rows.items() if len(cells) > 1), ",")
    return _Header(0, "", separator, build_positional_names(len(rows[separator])))


def _split_line(line: str, separator: str) -> list[str]:
    """Return the trimmed cells of one line, or as many empty ones if they are too many."""
    if separator not in line and '"' not in line:
        return [line.strip()]
    text = _remove_padding(line, separator, is_padded=True) or '""'
    max_width = min(text.count(separator) + 1, limits.MAX_COLUMNS)
    cells, ragged_rows = _parse_rows(text, separator, max_width)
    if ragged_rows:
        width = ragged_rows[0].cell_count
        if width > limits.MAX_COLUMNS:
            return [""] * (limits.MAX_COLUMNS + 1)
        cells, _ = _parse_rows(text, separator, width)
    return [cell.strip() for cell in cells.row(0)]


def _remove_padding(text: str, separator: str, *, is_padded: bool) -> str:
    """Remove the spaces that align columns, for which Arrow has no option."""
    if separator == " ":
        if not any(padding in f"\n{text}\n" for padding in ("  ", "\t", "\n ", " \n")):
            return text
        collapsed = pl.Series([text]).str.replace_all(r"[ \t]+", " ")
        return str(collapsed.str.replace_all(r"(?m)^ | $", "").item())
    return text.replace(f'{separator} "', f'{separator}"') if is_padded else text


def _parse_rows(
    text: str, separator: str, width: int, column_indices: Sequence[int] = ()
) -> tuple[pl.DataFrame, list[_RaggedRow]]:
    """Parse `text` with Arrow, skipping empty lines.

    Returns:
        The rows with `width` cells, in columns named by index; and the other rows. Only
        `column_indices` are converted, or all columns if it is empty.
    """
    ragged_rows = []

    def collect_ragged_row(row: pa.csv.InvalidRow) -> str:
        ragged_rows.append(_RaggedRow(row.number - 1, row.actual_columns, row.text))
        return "skip"

    data = text.encode()
    names = [str(index) for index in range(width)]
    table = pa.csv.read_csv(
        pa.BufferReader(data),
        pa.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        pa.csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, invalid_row_handler=collect_ragged_row
        ),
        pa.csv.ConvertOptions(
            check_utf8=False,
            default_column_type=pa.string(),
            include_columns=[names[index] for index in column_indices],
        ),
    )
    return pl.DataFrame(table), ragged_rows


def _read_chunks(
    file: InputFile, encoding: str | None, header: _Header, requested_columns: Mapping[str, int]
) -> Iterator[pl.DataFrame]:
    column_indices = sorted(set(requested_columns.values())) or [0]
    first_line_number = header.line_number + 1
    is_padded = not header.line or f"{header.separator} " in header.line
    pending_text = ""  # the lines of a row whose quoted cell continues in the next block
    with file.open_text(encoding) as stream:
        for _ in range(header.line_number):
            stream.readline()
        while len(pending_text) <= limits.MAX_ROW_BYTES and (
            block := stream.read(limits.CHUNK_BYTES)
        ):
            if not block.endswith("\n"):
                line_number = first_line_number + pending_text.count("\n") + block.count("\n")
                block += _read_line(stream, f"{file.name} line {line_number}").removesuffix("\n")
                block += "\n"
            # Concatenated files have a byte-order mark each.
            block = block.replace(_BYTE_ORDER_MARK, "")
            text = pending_text + _remove_padding(block, header.separator, is_padded=is_padded)
            rows, line_count = _parse_block(
                file.name, text, first_line_number, header, column_indices
            )
            pending_line_count = text.count("\n") - line_count
            pending_text = text.split("\n", line_count)[-1] if pending_line_count else ""
            first_line_number += line_count
            if len(rows):
                cells = {alias: str(index) for alias, index in requested_columns.items()}
                yield rows.select("row_number", "drop_reason", **cells)
    if pending_text:
        raise _build_quote_error(file.name, first_line_number)


def _build_quote_error(name: str, line_number: int) -> InputError:
    return InputError(
        f"{name} line {line_number}: a quote opens in this row and is never closed; "
        "close it or remove it"
    )


def _parse_block(
    name: str, text: str, first_line_number: int, header: _Header, column_indices: list[int]
) -> tuple[pl.DataFrame, int]:
    """Parse whole lines into rows with `row_number` and `drop_reason`.

    Returns:
        The complete, non-blank rows, and the number of lines before the first incomplete row.
    """
    width = len(header.names)
    has_quotes = '"' in text
    # A blank sentinel row ends the block. If a quote is open, it merges into the last row.
    text += '""' + header.separator * (width - 1)
    lines = (
        pl.Series("line", [text])
        .str.split("\n")
        .explode(empty_as_null=False)
        .to_frame()
        .with_columns(row_number=pl.int_range(pl.len()) + first_line_number)
        .filter(pl.col("line") != "")
    )
    # Any quoted cell can hold line breaks, and counting those takes all columns.
    parsed_indices = () if has_quotes else column_indices
    cells, ragged_rows = _parse_rows(text, header.separator, width, parsed_indices)
    row_count = len(cells) + len(ragged_rows)
    row_indices = pl.int_range(row_count, eager=True)
    if ragged_rows:
        row_indices = row_indices.filter(~row_indices.is_in([row.row_index for row in ragged_rows]))
    if row_count < len(lines):
        parts = [cells.with_columns(row_index=row_indices)]
        parts += _parse_ragged_rows(ragged_rows, header.separator)
        lines = _join_multiline_rows(name, lines, parts)

    rows = lines[row_indices] if ragged_rows else lines
    rows = rows.with_columns(
        *(cells[str(index)] for index in column_indices), drop_reason=pl.lit(None, pl.String)
    )
    if ragged_rows:
        repaired = _repair_ragged_rows(ragged_rows, lines, header, column_indices)
        rows = pl.concat([rows, *repaired], how="diagonal").sort("row_number")

    last_row_number = rows["row_number"][-1]
    is_blank = pl.col("line").str.strip_chars_start(f'{header.separator}" \t\n\xa0') == ""
    is_repeated_header = pl.col("line") == header.line
    rows = rows[:-1].filter(~is_blank & ~is_repeated_header)
    return rows, last_row_number - first_line_number


def _join_multiline_rows(name: str, lines: pl.DataFrame, parts: list[pl.DataFrame]) -> pl.DataFrame:
    """Return `lines` with one entry per row, where quoted cells hold line breaks.

    Args:
        name: The file's name.
        lines: The non-empty lines of a block.
        parts: All cells of the block's rows, with `row_index`.

    Raises:
        InputError: A stray quote joined rows. Arrow accepts any later quote as its end, so each
            cell with a line break must be found again in the text, properly quoted.
    """
    row_count = sum(map(len, parts))
    multiline_cells = pl.concat(
        part.select("row_index", cell=column).filter(
            pl.col("cell").str.contains("\n", literal=True)
        )
        for part in parts
        for column in part.columns[:-1]
    )
    # `lines` has no empty lines, so consecutive line breaks count as one.
    cells = multiline_cells["cell"].str.replace_all(r"\n+", "\n")
    cell_rows = multiline_cells["row_index"].to_numpy()
    break_counts = cells.str.count_matches("\n", literal=True).to_numpy()
    line_counts = 1 + np.bincount(cell_rows, break_counts, row_count).astype(np.int64)

    rows = lines[np.cumsum(line_counts) - line_counts]
    joined = (
        lines.with_columns(row_index=np.repeat(np.arange(row_count), line_counts))
        .filter(np.repeat(line_counts > 1, line_counts))
        .group_by("row_index", maintain_order=True)
        .agg(pl.col("line").str.join("\n"))
    )
    rows = rows.with_columns(rows["line"].scatter(joined["row_index"], joined["line"]))

    quoted_cells = '"' + cells.str.replace_all('"', '""', literal=True) + '"'
    is_stray = ~pl.col("line").str.contains(pl.lit(quoted_cells), literal=True)
    # The last row holds the sentinel, and is parsed again with the next block.
    stray_rows = rows[cell_rows].filter(is_stray & pl.Series(cell_rows < row_count - 1))
    if len(stray_rows):
        raise _build_quote_error(name, min(stray_rows["row_number"]))
    return rows


def _parse_ragged_rows(ragged_rows: list[_RaggedRow], separator: str) -> Iterator[pl.DataFrame]:
    """Yield the cells and `row_index` of the ragged rows, in one frame per width."""
    rows_by_width = defaultdict(list)
    for row in ragged_rows:
        rows_by_width[row.cell_count].append(row)
    for width, rows in rows_by_width.items():
        texts = [row.text for row in rows]
        if width > limits.MAX_COLUMNS:
            # Such a row is invalid in any case, so it is left as one cell.
            cells = pl.DataFrame({"0": texts})
        else:
            cells, _ = _parse_rows("\n".join(texts), separator, width)
        yield cells.with_columns(row_index=pl.Series([row.row_index for row in rows]))


def _repair_ragged_rows(
    ragged_rows: list[_RaggedRow], lines: pl.DataFrame, header: _Header, column_indices: list[int]
) -> Iterator[pl.DataFrame]:
    """Yield the ragged rows, which are valid if they differ only in unnamed, empty cells."""
    named_width = max((number for number, name in enumerate(header.names, 1) if name), default=0)
    for cells in _parse_ragged_rows(ragged_rows, header.separator):
        width = cells.width - 1
        is_valid = pl.all_horizontal(
            pl.lit(width >= named_width and width != len(header.names)),
            *(pl.nth(index).str.strip_chars() == "" for index in range(named_width, width)),
        )
        drop_reason = pl.when(~is_valid).then(pl.lit(_RAGGED_ROW_REASON))
        names = [str(index) for index in column_indices if index < width]
        repaired = cells.with_columns(drop_reason=drop_reason).select(*names, "drop_reason")
        yield lines[cells["row_index"]].hstack(repaired)
