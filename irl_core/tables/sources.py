"""The entry point: paths, directories, globs, archives, pipes and frames in, table readers out."""

import codecs
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import polars as pl

from irl_core.errors import InputError
from irl_core.tables.csv import open_delimited
from irl_core.tables.discovery import build_no_files_message, find_paths, select_table_files
from irl_core.tables.files import (
    InputFile,
    get_format_suffix,
    list_archive_members,
    open_input_file,
    wrap_read_errors,
)
from irl_core.tables.frames import open_frame
from irl_core.tables.geopackage import SQLITE_SIGNATURE, open_geopackage
from irl_core.tables.gpx import open_gpx
from irl_core.tables.ingest_stats import IngestStats
from irl_core.tables.json import open_json, open_json_lines
from irl_core.tables.kml import open_kml
from irl_core.tables.parquet import open_parquet
from irl_core.tables.reader import OpenOptions, TableReader
from irl_core.tables.xlsx import open_workbook

if TYPE_CHECKING:
    import pandas as pd

type Source = str | Path | pl.DataFrame | pl.LazyFrame | pd.DataFrame

_SINGLE_TABLE_OPENERS: dict[str, Callable[[InputFile, OpenOptions], TableReader]] = {
    **dict.fromkeys([".csv", ".tsv"], open_delimited),
    **dict.fromkeys([".parquet", ".geoparquet", ".pq"], lambda file, _: open_parquet(file)),
    **dict.fromkeys([".json", ".geojson"], open_json),
    **dict.fromkeys([".jsonl", ".ndjson", ".geojsonl", ".geojsons"], open_json_lines),
    ".gpx": lambda file, _: open_gpx(file),
    ".kml": lambda file, _: open_kml(file),
}
_MULTI_TABLE_OPENERS: dict[str, Callable[[InputFile, OpenOptions], list[TableReader]]] = {
    ".gpkg": lambda file, _: open_geopackage(file),
    ".xlsx": open_workbook,
}
TABLE_SUFFIXES = (*_SINGLE_TABLE_OPENERS, *_MULTI_TABLE_OPENERS)
ARCHIVE_SUFFIXES = (".zip", ".kmz")
_SUFFIXES = (*TABLE_SUFFIXES, *ARCHIVE_SUFFIXES)
_SIGNATURES = {b"PAR1": ".parquet", SQLITE_SIGNATURE: ".gpkg", b"PK\x03\x04": ".zip"}


def is_path(source: Any) -> bool:
    """Return whether `source` is a path or a glob, as opposed to a frame."""
    return isinstance(source, str | PathLike)


def find_table_paths(source: str | Path, stats: IngestStats | None = None) -> list[Path]:
    """Return the files that `open_tables` reads for a path, a directory or a glob.

    Args:
        source: The path or glob.
        stats: Receives the files of a directory that are skipped.

    Raises:
        InputError: Nothing matches `source`, or it holds no file of a supported type.
    """
    return find_paths(source, _SUFFIXES, stats or IngestStats())


def open_tables(
    sources: Sequence[Any], options: OpenOptions, stats: IngestStats
) -> Iterator[TableReader]:
    """Yield a reader for each table in `sources`, in order. A file named twice is read once.

    Args:
        sources: Paths of files, pipes or directories; globs; `-` for standard input; frames;
            or `InputFile` objects.
        options: The encoding, and how to find the header.
        stats: Receives the files, sheets and layers that are skipped.

    Raises:
        InputError: A source is missing or unreadable, or all files are empty.
    """
    # All paths are resolved first, so that a typing error is reported before any work is done.
    path_lists = [find_table_paths(source, stats) if is_path(source) else [] for source in sources]
    opener = _TableOpener(options, stats)
    opened_paths: set[Path] = set()
    for source_number, (source, paths) in enumerate(zip(sources, path_lists, strict=True), 1):
        if isinstance(source, InputFile):
            yield from opener.open_file(source)
        elif not is_path(source):
            opener.table_count += 1
            yield open_frame(source, f"frame {source_number}")
        for path in paths:
            if path.resolve() not in opened_paths:
                opened_paths.add(path.resolve())
                yield from opener.open_file(open_input_file(path))
    if opener.first_skip_message and not opener.table_count:
        raise InputError(opener.first_skip_message)


class _TableOpener:
    """Opens files by their type, and skips those that hold no table."""

    def __init__(self, options: OpenOptions, stats: IngestStats) -> None:
        self._options = options
        self._stats = stats
        self.table_count = 0
        self.first_skip_message: str | None = None

    def open_file(self, file: InputFile) -> Iterator[TableReader]:
        with wrap_read_errors(file.name):
            if file.is_empty():
                self._skip_file(file.name, "the file is empty")
                return
            suffix = find_format(file)
        if suffix in ARCHIVE_SUFFIXES:
            yield from self._open_archive(file)
        else:
            yield from self._open_table_file(file, suffix)

    def _open_archive(self, file: InputFile) -> Iterator[TableReader]:
        members = {member: PurePath(member.member or "") for member in list_archive_members(file)}
        if PurePath("xl/workbook.xml") in members.values():
            # A workbook without its suffix, as from a pipe.
            yield from self._open_table_file(file, ".xlsx")
            return
        selected = select_table_files(members, TABLE_SUFFIXES, file.name, self._stats)
        if not selected:
            message = build_no_files_message(file.name, TABLE_SUFFIXES)
            self._skip_file(file.name, "the archive holds no table", message)
        for member in selected:
            yield from self.open_file(member)

    def _open_table_file(self, file: InputFile, suffix: str) -> Iterator[TableReader]:
        with wrap_read_errors(file.name):
            if suffix in _MULTI_TABLE_OPENERS:
                readers = self._select_tables(_MULTI_TABLE_OPENERS[suffix](file, self._options))
            else:
                readers = [_SINGLE_TABLE_OPENERS[suffix](file, self._options)]
        if not readers:
            self._skip_file(file.name, "the file is empty")
        for reader in readers:
            self.table_count += 1
            yield replace(reader, path=file.path, member=file.member)

    def _select_tables(self, readers: list[TableReader]) -> list[TableReader]:
        """Return the usable sheets or layers of one file."""
        usable = [
            reader
            for reader in readers
            if not reader.has_header or self._options.accepts_columns(reader.columns)
        ]
        # Without a usable table, the caller's error quotes the columns of the first one.
        usable = usable or readers[:1]
        for reader in usable[1:]:
            if set(reader.columns) != set(usable[0].columns):
                raise InputError(
                    f"{usable[0].name} and {reader.name} could each be the table to read, and "
                    "their columns differ; save the one to use in a file of its own"
                )
        for reader in readers:
            if reader not in usable:
                self._stats.record_skipped_file(reader.name, "a sheet or layer with other columns")
        return usable

    def _skip_file(self, name: str, reason: str, message: str | None = None) -> None:
        self._stats.record_skipped_file(name, reason)
        self.first_skip_message = self.first_skip_message or message or f"{name}: {reason}"


def find_format(file: InputFile) -> str:
    """Return the suffix of the file's type. A file without a suffix is judged by its start."""
    suffix = get_format_suffix(file.name)
    if suffix in _SUFFIXES:
        return suffix
    if suffix:
        return ".csv"
    prefix = file.read_prefix(2**10).removeprefix(codecs.BOM_UTF8).lstrip()
    for signature, signature_suffix in _SIGNATURES.items():
        # Archives within archives are not opened: the expansion limit would multiply.
        if prefix.startswith(signature) and not (file.member and signature_suffix == ".zip"):
            return signature_suffix
    if prefix.startswith((b"{", b"[")):
        return ".json"
    if prefix.startswith(b"<"):
        return ".kml" if b"<kml" in prefix else ".gpx"
    return ".csv"
