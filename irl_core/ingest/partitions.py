"""Tables that are stored as many files: part files and Hive-style `key=value` directories."""

import os
import re
from collections.abc import Hashable, Iterable
from pathlib import Path, PurePath
from urllib.parse import unquote

_PARTITION_DIRECTORY = re.compile(r"(?P<key>\w[\w %.-]*)=(?P<value>.*)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# The part of a file name that varies between the files of one export.
_PART_NUMBER = re.compile(
    r"""
      (?<![a-z])(?:part|shard|chunk)[-_.]?(?:[mr]-)?\d.*  # Spark, Hadoop, Dask, Arrow
    | ^\d+[._]part.*                                      # Dask's CSV, Redshift
    | (?<!\d)0{7}\d{5}(?=\.|$)                            # BigQuery
    | ^000\d+(?:_\d+)?(?=\.|$)                            # Hive, Polars
    | ^[0-9a-f]{32}-\d+(?=\.|$)                           # Arrow's write_to_dataset
    | ^(?:data|export|output)(?:[-_]\d{1,3}){1,3}(?=\.|$) # DuckDB, Snowflake, Dask
    """,
    re.IGNORECASE | re.VERBOSE,
)


def parse_partition_values(file_name: str) -> dict[str, str]:
    """Return the unescaped key and value of each `key=value` directory above a file."""
    values = {}
    for directory_name in _make_absolute(file_name).parent.parts:
        if match := _PARTITION_DIRECTORY.fullmatch(directory_name):
            value = unquote(match["value"])
            values[unquote(match["key"])] = "" if value == _NULL_PARTITION else value
    return values


def compute_table_key(file_name: str | PurePath) -> Hashable:
    """Return a value that is equal for the files of one table. Only the name is examined.

    The value is a tuple for a file that may be one of several, and otherwise the absolute path.
    """
    path = _make_absolute(file_name)
    root = path.parent
    partition_keys = []
    while match := _PARTITION_DIRECTORY.fullmatch(root.name):
        partition_keys.append(match["key"])
        root = root.parent
    if partition_keys:
        return root, tuple(partition_keys)
    name_pattern, match_count = _PART_NUMBER.subn("*", path.name, count=1)
    if match_count:
        return root, name_pattern
    return path


def group_trip_files(paths: Iterable[Path]) -> list[list[Path]]:
    """Return `paths` as lists of the files that form one table, in order of first appearance.

    Part files of one directory form a table, and so do all files below sibling `key=value`
    directories. Any other file is a table by itself.
    """
    groups: dict[Hashable, list[Path]] = {}
    for path in paths:
        groups.setdefault(compute_table_key(path), []).append(path)
    return list(groups.values())


def _make_absolute(file_name: str | PurePath) -> PurePath:
    # Path.resolve would follow symbolic links, and lose the directory names that the user sees.
    return PurePath(os.path.abspath(file_name))  # noqa: PTH100
