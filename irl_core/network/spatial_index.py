"""A uniform grid index that finds the segments near a point."""

import math
from typing import NamedTuple

import numpy as np

from irl_core.utils.arrays import (
    Array,
    Floats,
    Indices,
    Ints,
    compute_offsets,
    compute_row_indices,
    concatenate_ranges,
)
from irl_core.utils.jit import compile_internal, compile_kernel

_MIN_CELL_SIZE_M = 50.0
_MAX_CELL_COUNT = 2**24  # a larger map gets larger cells

# The columns of `SpatialIndex.lines`
_X, _Y = 0, 1  # the start, in metres from the grid's south-west corner
_EAST, _NORTH = 2, 3  # the unit direction
_LENGTH = 4  # in the projection
_OFFSET = 5  # from the start of the road segment
_OFFSET_SCALE = 6  # road metres per projected metre; not 1 where a link table gives the length


class SpatialIndex(NamedTuple):
    """Straight lines of road, each at most a cell long, sorted by the cell of their midpoint.

    Cell `c`, in row-major order, has the lines `cell_offsets[c]:cell_offsets[c + 1]`. Of a
    segment and its reverse segment, only the one with the lower index is indexed.
    """

    west: float
    south: float
    cell_size_m: float
    column_count: int
    row_count: int
    cell_offsets: Indices
    segment: Indices  # the road segment of each line
    lines: Array  # shape (line count, 7)


class NearbySegments(NamedTuple):
    """The result buffer of `find_nearby`: the closest point of each segment."""

    segment: Indices
    distance: Floats
    offset_m: Floats
    east: Floats  # `east` and `north` are the road's unit direction at that point
    north: Floats


def build_spatial_index(
    offsets: Ints, x: Floats, y: Floats, offset_m: Floats, reverse_segment: Indices
) -> SpatialIndex:
    """Return the index of the polylines whose projected points are `offsets[s]:offsets[s + 1]`."""
    west = float(x.min())
    south = float(y.min())
    width = float(x.max()) - west
    height = float(y.max()) - south
    cell_size = max(_MIN_CELL_SIZE_M, math.sqrt(width * height / _MAX_CELL_COUNT))
    column_count = int(width / cell_size) + 1
    row_count = int(height / cell_size) + 1

    segment, lines = _split_into_lines(
        offsets, x - west, y - south, offset_m, reverse_segment, cell_size
    )
    midpoint_x = lines[:, _X] + lines[:, _EAST] * lines[:, _LENGTH] / 2
    midpoint_y = lines[:, _Y] + lines[:, _NORTH] * lines[:, _LENGTH] / 2
    column = np.clip(midpoint_x // cell_size, 0, column_count - 1)
    row = np.clip(midpoint_y // cell_size, 0, row_count - 1)
    cell = (row * column_count + column).astype(np.int64)
    order = np.argsort(cell, kind="stable")
    cell_offsets = compute_offsets(np.bincount(cell, minlength=row_count * column_count))
    return SpatialIndex(
        west=west,
        south=south,
        cell_size_m=cell_size,
        column_count=column_count,
        row_count=row_count,
        cell_offsets=cell_offsets.astype(np.int32),
        segment=segment[order].astype(np.int32),
        lines=lines[order],
    )


def _split_into_lines(
    offsets: Ints,
    x: Floats,
    y: Floats,
    offset_m: Floats,
    reverse_segment: Indices,
    max_length: float,
) -> tuple[Ints, Floats]:
    """Return the segment and the `SpatialIndex.lines` row of each line of at most `max_length`."""
    segment = compute_row_indices(offsets)
    is_indexed = (reverse_segment[segment] < 0) | (reverse_segment[segment] > segment)
    dx = np.diff(x)
    dy = np.diff(y)
    road_length = np.diff(offset_m)
    projected_length = np.hypot(dx, dy)
    starts_edge = is_indexed[:-1] & (segment[:-1] == segment[1:]) & (road_length > 0)
    point = np.flatnonzero(starts_edge)

    # An edge whose points coincide has no lines.
    line_counts = np.ceil(projected_length[point] / max_length).astype(np.int64)
    point = point.repeat(line_counts)
    edge_length = projected_length[point]
    length = edge_length / line_counts.repeat(line_counts)
    start = concatenate_ranges(np.zeros_like(line_counts), line_counts) * length
    east = dx[point] / edge_length
    north = dy[point] / edge_length
    scale = road_length[point] / edge_length
    start_x = x[point] + east * start
    start_y = y[point] + north * start
    start_offset = offset_m[point] + scale * start
    lines = np.column_stack([start_x, start_y, east, north, length, start_offset, scale])
    return segment[point], lines


@compile_kernel
def allocate_nearby(capacity: int) -> NearbySegments:
    """Return an uninitialised result buffer for `capacity` segments."""
    values = np.empty((4, capacity))
    return NearbySegments(np.empty(capacity, np.int32), values[0], values[1], values[2], values[3])


@compile_internal
def find_nearby(
    index: SpatialIndex, x: float, y: float, radius: float, result: NearbySegments
) -> int:
    """Fill `result` with the indexed segments within `radius` metres, and return their count.

    This is a range query: it projects (`x`, `y`) onto each line in the cells of a bounding
    square. If `result` is too small, it keeps the closest segments.
    """
    x -= index.west
    y -= index.south
    cell_size = index.cell_size_m
    margin = radius + cell_size / 2  # a line extends up to half a cell from its midpoint
    if not (-margin < x < index.column_count * cell_size + margin):
        return 0
    if not (-margin < y < index.row_count * cell_size + margin):
        return 0
    min_column = min(max(int((x - margin) / cell_size), 0), index.column_count - 1)
    max_column = min(int((x + margin) / cell_size), index.column_count - 1)
    min_row = max(int((y - margin) / cell_size), 0)
    max_row = min(int((y + margin) / cell_size), index.row_count - 1)
    result_count = 0
    lines = index.lines
    for row in range(min_row, max_row + 1):
        start = index.cell_offsets[row * index.column_count + min_column]
        end = index.cell_offsets[row * index.column_count + max_column + 1]
        for line in range(start, end):
            dx = x - lines[line, _X]
            dy = y - lines[line, _Y]
            east = lines[line, _EAST]
            north = lines[line, _NORTH]
            projected = min(max(dx * east + dy * north, 0.0), lines[line, _LENGTH])
            squared_distance = (dx - projected * east) ** 2 + (dy - projected * north) ** 2
            if squared_distance > radius * radius:
                continue
            slot = _choose_slot(result, result_count, index.segment[line])
            distance = math.sqrt(squared_distance)
            if slot == result_count or distance < result.distance[slot]:
                result_count = max(result_count, slot + 1)
                result.segment[slot] = index.segment[line]
                result.distance[slot] = distance
                offset = lines[line, _OFFSET] + projected * lines[line, _OFFSET_SCALE]
                result.offset_m[slot] = offset
                result.east[slot] = east
                result.north[slot] = north
    return result_count


@compile_internal
def _choose_slot(result: NearbySegments, result_count: int, segment: int) -> int:
    """Return the slot that holds `segment`, else a free slot, else that of the farthest."""
    for slot in range(result_count - 1, -1, -1):
        if result.segment[slot] == segment:
            return slot
    if result_count < len(result.segment):
        return result_count
    farthest = 0
    for slot in range(result_count):
        if result.distance[slot] > result.distance[farthest]:
            farthest = slot
    return farthest


@compile_kernel
def _find_nearby_kernel(
    index: SpatialIndex, x: float, y: float, radius: float, result: NearbySegments
) -> int:
    """The Python entry point of `find_nearby`."""
    return find_nearby(index, x, y, radius, result)


def query_nearby(
    index: SpatialIndex, x: float, y: float, radius: float, max_count: int = 64
) -> NearbySegments:
    """Return the `max_count` closest indexed segments within `radius` metres, unordered."""
    result = allocate_nearby(max_count)
    result_count = _find_nearby_kernel(index, x, y, radius, result)
    return NearbySegments._make(column[:result_count] for column in result)
