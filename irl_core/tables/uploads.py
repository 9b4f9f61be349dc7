"""Tables in bytes from an untrusted caller. They are read in memory, and open no path or URL."""

import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import PurePath

from irl_core.errors import InputError, TooBigError
from irl_core.tables.discovery import select_table_files
from irl_core.tables.files import (
    InputFile,
    detect_compression,
    list_archive_members,
    wrap_read_errors,
)
from irl_core.tables.ingest_stats import IngestStats
from irl_core.tables.reader import OpenOptions, TableReader
from irl_core.tables.sources import ARCHIVE_SUFFIXES, TABLE_SUFFIXES, find_format, open_tables

MAX_UPLOAD_BYTES = 16 * 2**20  # decompressed
MAX_UPLOAD_FILES = 100  # in an archive
# Native libraries read these. Their memory use is not bounded by the file's size, and GDAL runs
# the SQL that a GeoPackage contains.
_BINARY_SUFFIXES = (".parquet", ".geoparquet", ".pq", ".gpkg", ".xlsx", *ARCHIVE_SUFFIXES)
# A PROJ string or WKT can name a grid file or an init file, which PROJ would open.
_CRS_CODE = re.compile(
    r"(?i)(urn:ogc:def:crs:)?(EPSG|OGC|ESRI):([\d.]*:)?\w+"
    r"|https?://www\.opengis\.net/def/crs/\w+/[\d.]+/\w+"
)


def open_uploaded_tables(
    name: str, content: bytes, options: OpenOptions, stats: IngestStats
) -> Iterator[TableReader]:
    """Yield a reader for each table in a text file, which may be compressed, or a zip archive.

    Args:
        name: Selects the file type by its suffix, and appears in messages. It is never opened.
        content: The file's bytes. Compression is detected from its signature.
        options: The encoding, and how to find the header.
        stats: Receives the archive members that are skipped.

    Raises:
        InputError: The file is unreadable or binary, or its CRS is not an authority's code.
        TooBigError: It exceeds `MAX_UPLOAD_BYTES` or `MAX_UPLOAD_FILES`.
    """
    upload = InputFile(name, lambda: io.BytesIO(content), detect_compression(content))
    files = _decompress_files([upload], name)
    if find_format(files[0]) in ARCHIVE_SUFFIXES:
        files = _decompress_files(_select_members(files[0], stats), name)
    for file in files:
        suffix = find_format(file)
        if suffix in _BINARY_SUFFIXES:
            raise InputError(
                f"{file.name}: a {suffix} file can't be uploaded; "
                "save it as CSV, GeoJSON, GPX or KML"
            )
    for reader in open_tables(files, options, stats):
        if reader.crs is not None and not _CRS_CODE.fullmatch(str(reader.crs)):
            raise InputError(f"{reader.name}: its `crs` must be a code such as EPSG:32629")
        yield reader


def _select_members(archive: InputFile, stats: IngestStats) -> list[InputFile]:
    paths = {member: PurePath(member.member or "") for member in list_archive_members(archive)}
    members = select_table_files(paths, TABLE_SUFFIXES, archive.name, stats)
    if len(members) > MAX_UPLOAD_FILES:
        raise TooBigError(f"{archive.name}: over {MAX_UPLOAD_FILES} files; upload fewer")
    return members


def _decompress_files(files: list[InputFile], upload_name: str) -> list[InputFile]:
    """Return decompressed copies in memory, of at most `MAX_UPLOAD_BYTES` in all."""
    remaining_bytes = MAX_UPLOAD_BYTES
    copies = []
    for file in files:
        with wrap_read_errors(file.name):
            content = file.read_prefix(remaining_bytes + 1)
        remaining_bytes -= len(content)
        if remaining_bytes < 0:
            raise TooBigError(
                f"{upload_name}: over {MAX_UPLOAD_BYTES >> 20} MiB when decompressed; "
                "upload a part of it"
            )
        copies.append(InputFile(file.name, partial(io.BytesIO, content)))
    return copies
