"""Selection of the table files among the entries of a directory, a glob or an archive."""

import glob
import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePath

from irl_core.errors import InputError
from irl_core.tables.files import STANDARD_INPUT, format_path, get_format_suffix, wrap_read_errors
from irl_core.tables.ingest_stats import IngestStats

# Raw logs have these suffixes, but so do notes. They count where there is no other table.
_LOG_SUFFIXES = (".txt", ".log", ".dat", ".plt")
_DOCUMENTATION_NAME = re.compile(r"(?i)(readme|licen[cs]e|copying|notice)\b.*")
# Hadoop, Dask, Hive and BigQuery can write part files without a suffix.
_PART_FILE_NAME = re.compile(r"(part-[-\w]+|\d+\.part|\d{6}_\d+|[-\w]*\d{12})(\.(gz|bz2|xz|zst))?")
# Commit markers and checksums of Spark, Dask and Delta Lake, and macOS resource forks.
_MARKER_NAME = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_.*|_delta_log|.*\.crc|__MACOSX"
)


def select_table_files[Entry](
    entries: Mapping[Entry, PurePath], suffixes: Collection[str], parent: str, stats: IngestStats
) -> list[Entry]:
    """Return the entries of a directory or an archive that hold tables, and record the others.

    Args:
        entries: The path of each entry, relative to `parent`.
        suffixes: The suffixes of the supported file types.
        parent: The name of the directory or archive.
        stats: Receives the skipped files, except hidden files and markers.
    """
    tables = []
    logs = []
    skip_reasons = {}
    for entry, path in entries.items():
        if any(part.startswith(".") or _MARKER_NAME.fullmatch(part) for part in path.parts):
            continue
        suffix = get_format_suffix(path)
        if any(part.startswith("_") for part in path.parts):
            skip_reasons[entry] = "its name or directory starts with _"
        elif suffix in suffixes or _PART_FILE_NAME.fullmatch(path.name):
            tables.append(entry)
        elif suffix in _LOG_SUFFIXES and not _DOCUMENTATION_NAME.fullmatch(path.name):
            logs.append(entry)
        else:
            skip_reasons[entry] = "not a supported file type"
    if tables:
        skip_reasons |= dict.fromkeys(logs, "a text file beside tables; name it to have it read")
    for entry, reason in skip_reasons.items():
        stats.record_skipped_file(f"{parent}/{format_path(entries[entry])}", reason)
    return tables or logs


def build_no_files_message(name: str | Path, suffixes: Collection[str]) -> str:
    """Return the message for a directory or an archive without tables."""
    return f"{name}: holds no file that ends in {', '.join([*suffixes, *_LOG_SUFFIXES])}"


def find_paths(source: str | Path, suffixes: Collection[str], stats: IngestStats) -> list[Path]:
    """Return the files that a path or a glob names, with directories searched at any depth.

    Raises:
        InputError: Nothing matches `source`, or it holds no table file.
    """
    paths: list[Path] = []
    with wrap_read_errors(str(source), ValueError, RuntimeError):
        pattern = Path(source).expanduser()
        if pattern == STANDARD_INPUT or (pattern.exists() and not pattern.is_dir()):
            return [pattern]
        matches = [pattern] if pattern.exists() else glob.glob(str(pattern), recursive=True)  # noqa: PTH207
        for match in sorted(map(Path, matches)):
            if match.is_dir():
                entries = {
                    path: path.relative_to(match)
                    for path in sorted(match.rglob("*"))
                    if not path.is_dir()
                }
                paths += select_table_files(entries, suffixes, format_path(match), stats)
            elif not _MARKER_NAME.fullmatch(match.name):
                paths.append(match)
    if not matches:
        raise InputError(f"{source}: no such file or directory")
    if not paths:
        raise InputError(build_no_files_message(source, suffixes))
    return paths
