"""Conversion between segment indices and ids such as `way:from_node:to_node`."""

import re
from collections.abc import Sequence

import numpy as np

from irl_core.utils.arrays import Array, Indices, Ints
from irl_core.utils.compiled import bisect_left, to_int64
from irl_core.utils.jit import compile_internal, compile_kernel

# way:from_node:to_node, followed by :occurrence if that is 2 or more
_SEGMENT_ID = re.compile(r"(-?\d{1,18}):(-?\d{1,18}):(-?\d{1,18})(?::([2-9]|[1-9]\d{1,3}))?")
_INVALID_ID = ("0", "0", "0", "0")  # no segment has the occurrence 0
_MAX_ID_BYTES = 4 * 21
_COLON, _MINUS, _SPACE, _ZERO = b":- 0"

# The way, the two nodes and the occurrence of each segment, sorted lexicographically.
type IdColumns = tuple[Ints, Ints, Ints, Indices]


def find_ids(columns: IdColumns, ids: Sequence[str]) -> Indices:
    """Return the segment index of each of `ids`, or -1 if it is malformed or not in `columns`."""
    matches = map(_SEGMENT_ID.fullmatch, ids)
    parts = [
        int(part) for match in matches for part in (match.groups("1") if match else _INVALID_ID)
    ]
    return _search_rows(columns, np.array(parts, np.int64).reshape(-1, len(columns)))


def format_ids(columns: IdColumns, segments: Array) -> list[str]:
    """Return the id of each of `segments`, which are indices. Raises TypeError for a mask."""
    if np.asarray(segments).dtype == np.bool_:
        raise TypeError("`segments` must be indices, not a boolean mask")
    return _encode_ids(columns, np.ascontiguousarray(segments, np.int32)).tobytes().decode().split()


@compile_kernel
def _search_rows(columns: IdColumns, rows: Ints) -> Indices:
    """Binary search for each of `rows`, shape (ids, 4), narrowing the range column by column."""
    segments = np.empty(len(rows), np.int32)
    occurrences = columns[3]
    for i in range(len(rows)):
        start = to_int64(0)
        stop = len(occurrences)
        for part, column in enumerate(columns[:3]):
            start = bisect_left(column, rows[i, part], start, stop)
            stop = bisect_left(column, rows[i, part] + 1, start, stop)
        start = bisect_left(occurrences, rows[i, 3], start, stop)
        segments[i] = start if start < stop and occurrences[start] == rows[i, 3] else -1
    return segments


@compile_kernel
def _encode_ids(columns: IdColumns, segments: Indices) -> Array:
    """Return the ids of `segments` as ASCII, each followed by a space. It writes backwards."""
    ways, from_nodes, to_nodes, occurrences = columns
    text = np.empty(_MAX_ID_BYTES * len(segments), np.uint8)
    start = len(text)
    for segment in segments[::-1]:
        separator = to_int64(_SPACE)
        if occurrences[segment] > 1:
            start = _prepend_number(text, start, to_int64(occurrences[segment]), separator)
            separator = _COLON
        for number in (to_nodes[segment], from_nodes[segment], ways[segment]):
            start = _prepend_number(text, start, number, separator)
            separator = _COLON
    return text[start:]


@compile_internal
def _prepend_number(text: Array, start: int, number: int, separator: int) -> int:
    """Write `number` and `separator` before the index `start`, and return the new start."""
    start -= 1
    text[start] = separator
    magnitude = np.uint64(abs(number))
    while True:
        start -= 1
        text[start] = np.uint64(_ZERO) + magnitude % np.uint64(10)
        magnitude //= np.uint64(10)
        if not magnitude:
            break
    if number < 0:
        start -= 1
        text[start] = _MINUS
    return start
