"""Parsing of WKB points and lines, with a check of the nesting depth.

GEOS recurses into collections without a limit, and a deeply nested one crashes the process. It
therefore receives only points, lines, and flat collections of them.
"""

import struct
from typing import NamedTuple

import polars as pl
import shapely

from irl_core.tables.parsing import keep_where
from irl_core.utils.arrays import Array

_INVALID_TYPE = 0
_POINT_TYPE = 1
_SIMPLE_TYPES = (_POINT_TYPE, 2)  # Point, LineString
_MULTI_TYPES = (4, 5)  # MultiPoint, MultiLineString
# The flags of PostGIS's extended WKB.
_Z_FLAG = 0x80000000
_M_FLAG = 0x40000000
_SRID_FLAG = 0x20000000
_PREFIX_BYTES = 5  # the byte order and the type code


class _Header(NamedTuple):
    geometry_type: int
    point_bytes: int
    member_count: int  # points of a line, or geometries of a collection
    body_offset: int


def parse_wkb(cells: pl.Series) -> Array:
    """Return a Shapely geometry for each binary cell, or None if it is invalid or nested."""
    prefixes = cells.bin.slice(0, _PREFIX_BYTES)
    type_of_prefix = {
        prefix: _parse_header(prefix, 0).geometry_type for prefix in prefixes.drop_nulls().unique()
    }
    types = prefixes.replace_strict(type_of_prefix, default=_INVALID_TYPE, return_dtype=pl.Int64)
    is_safe = types.is_in(_SIMPLE_TYPES)
    multi_indices = types.is_in(_MULTI_TYPES).arg_true()
    if len(multi_indices):
        is_flat = [_is_flat_collection(cell) for cell in cells.gather(multi_indices)]
        is_safe.scatter(multi_indices, is_flat)
    geometries: Array = shapely.from_wkb(keep_where(cells, is_safe).to_numpy(), on_invalid="ignore")
    return geometries


def _parse_header(data: bytes, offset: int) -> _Header:
    if len(data) < offset + _PREFIX_BYTES or data[offset] > 1:
        return _Header(_INVALID_TYPE, 0, 0, offset)
    integer_format = "<I" if data[offset] else ">I"
    (type_code,) = struct.unpack_from(integer_format, data, offset + 1)
    # ISO WKB adds 1000 to the type for Z, 2000 for M, and 3000 for both.
    iso_dimensions, geometry_type = divmod(type_code & 0xFFFF, 1000)
    point_bytes = 16
    if iso_dimensions in (1, 3) or type_code & _Z_FLAG:
        point_bytes += 8
    if iso_dimensions in (2, 3) or type_code & _M_FLAG:
        point_bytes += 8
    offset += _PREFIX_BYTES
    if type_code & _SRID_FLAG:
        offset += 4
    if geometry_type == _POINT_TYPE or len(data) < offset + 4:
        return _Header(geometry_type, point_bytes, 1, offset)
    (member_count,) = struct.unpack_from(integer_format, data, offset)
    return _Header(geometry_type, point_bytes, member_count, offset + 4)


def _is_flat_collection(data: bytes) -> bool:
    collection = _parse_header(data, 0)
    offset = collection.body_offset
    for _ in range(collection.member_count):
        member = _parse_header(data, offset)
        if member.geometry_type not in _SIMPLE_TYPES:
            return False
        offset = member.body_offset + member.member_count * member.point_bytes
    return True
