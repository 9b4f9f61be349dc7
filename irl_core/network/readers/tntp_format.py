"""The syntax of TNTP files: https://github.com/bstabler/TransportationNetworks"""

import re
from pathlib import Path
from typing import NamedTuple

import polars as pl

from irl_core.errors import InputError

_METADATA_LINE = re.compile(r"<([^>]*)>(.*)")
_ORIGIN_LINE = re.compile(r"(?i)origin\s+(\d+)(.*)")
_DEMAND_ENTRY = re.compile(r"(\d+)\s*:\s*([^\s;]+)")
_DEMAND_SCHEMA = pl.Schema(
    {"origin": pl.String, "destination": pl.String, "trips": pl.String, "line": pl.Int64}
)


class TntpFile(NamedTuple):
    """The parts of a TNTP file. Lines are pairs of a 1-based line number and stripped text."""

    metadata: dict[str, str]  # `<NUMBER OF ZONES> 24` gives {"NUMBER OF ZONES": "24"}
    comments: list[tuple[int, str]]  # without the leading `~`
    lines: list[tuple[int, str]]  # all other lines that are not blank


def read_tntp_file(path: Path) -> TntpFile:
    """Return the metadata, comments and data of `path`. Raises InputError if it is unreadable."""
    try:
        # Data is ASCII, so only a comment can lose a character.
        text = path.read_text("utf-8-sig", "replace")
    except OSError as error:
        raise InputError(f"{path}: can't be read ({error.strerror})") from error
    file = TntpFile({}, [], [])
    for line_number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if metadata := _METADATA_LINE.fullmatch(line):
            file.metadata[metadata[1].strip().upper()] = metadata[2].strip()
        elif line.startswith("~"):
            file.comments.append((line_number, line.removeprefix("~").strip()))
        elif line.strip("; \t\x1a"):  # 0x1a ends a DOS text file
            file.lines.append((line_number, line))
    return file


def read_tntp_demand(path: Path) -> pl.DataFrame:
    """Return the entries of a `_trips.tntp` file, with text `origin`, `destination` and `trips`.

    The integer column `line` has each entry's line number.

    Raises:
        InputError: A line is neither `Origin N` nor `DESTINATION : TRIPS;` entries after one.
    """
    rows = []
    origin = None
    for line_number, line in read_tntp_file(path).lines:
        entries = line
        if origin_line := _ORIGIN_LINE.fullmatch(line):
            origin, entries = origin_line.groups()
        if origin is None or _DEMAND_ENTRY.sub("", entries).strip("; \t"):
            raise InputError(
                f"{path} line {line_number}: expected `Origin N`, "
                "followed by entries of the form `DESTINATION : TRIPS;`"
            )
        rows += [(origin, *entry, line_number) for entry in _DEMAND_ENTRY.findall(entries)]
    return pl.DataFrame(rows, _DEMAND_SCHEMA, orient="row")
