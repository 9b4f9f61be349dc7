"""Copies of memory-mapped arrays that take time and memory only for the pages that are written.

Such a copy is a second private mapping of the same part of the file.
"""

import mmap
import os
import weakref

import numpy as np

from irl_core.utils.arrays import Array, Ints

_CACHE_LINE_BYTES = 64
_MAX_WRITTEN_FRACTION = 0.5  # above it, page faults cost more than a full copy


class _OpenFile:
    """A duplicate of a file descriptor. It stays valid if the file is deleted or replaced."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor)


class _PrivateMapping(mmap.mmap):
    """A copy-on-write mapping that records where it comes from, and where it differs."""

    file: _OpenFile
    file_offset: int
    written_ranges: Ints  # (2, ranges) starts and stops, as byte offsets in the file


def map_file(descriptor: int) -> mmap.mmap:
    """Return a private mapping of a whole file. Arrays that view it must not be modified."""
    if os.name != "posix":  # only POSIX can map a file without holding a descriptor per mapping
        return mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    return _map_range(_OpenFile(descriptor), 0, 0)


def copy_for_writing(array: Array, starts: Array, stops: Array) -> Array:
    """Return a copy of a 1-D `array`, in which only the ranges `starts[i]:stops[i]` may be written.

    If `array` views the result of `map_file`, or is such a copy, the copy shares the file's pages.
    Otherwise, or if most pages would be written, it is a full copy, aligned to a cache line.
    """
    source = _find_mapping(array)
    if source is None or not array.flags.c_contiguous:
        return _copy_aligned(array)
    source_address = np.frombuffer(source, np.uint8).ctypes.data
    array_offset = source.file_offset + array.ctypes.data - source_address
    new_ranges = array_offset + array.itemsize * np.array([starts, stops], np.int64)
    written_ranges = np.concatenate([source.written_ranges, new_ranges], axis=1)
    written_bytes = (written_ranges[1] - written_ranges[0] + mmap.PAGESIZE).sum()
    if written_bytes >= _MAX_WRITTEN_FRACTION * array.nbytes:
        return _copy_aligned(array)

    file_offset = array_offset - array_offset % mmap.ALLOCATIONGRANULARITY
    mapping = _map_range(source.file, file_offset, array_offset + array.nbytes - file_offset)
    mapping.written_ranges = written_ranges
    result = np.frombuffer(mapping, array.dtype, len(array), array_offset - file_offset)
    for byte_start, byte_stop in (source.written_ranges.T - array_offset).tolist():
        start = max(byte_start, 0) // array.itemsize
        stop = max(byte_stop, 0) // array.itemsize
        result[start:stop] = array[start:stop]
    return result


def _map_range(file: _OpenFile, file_offset: int, byte_count: int) -> _PrivateMapping:
    """A `byte_count` of 0 maps the whole file."""
    mapping = _PrivateMapping(
        file.descriptor, byte_count, access=mmap.ACCESS_COPY, offset=file_offset, trackfd=False
    )
    mapping.file = file
    mapping.file_offset = file_offset
    mapping.written_ranges = np.empty((2, 0), np.int64)
    return mapping


def _find_mapping(array: Array) -> _PrivateMapping | None:
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, memoryview):
        owner = owner.obj
    return owner if isinstance(owner, _PrivateMapping) else None


def _copy_aligned(array: Array) -> Array:
    buffer = np.empty(len(array) + _CACHE_LINE_BYTES, array.dtype)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES // array.itemsize
    result = buffer[start : start + len(array)]
    result[:] = array
    return result
