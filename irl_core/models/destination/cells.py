"""The map as square cells in which a trip may end: small where many do, large where few do."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from irl_core.network.components import find_main_component_segments
from irl_core.network.network import Network
from irl_core.network.tags.car import RoadClass
from irl_core.utils.arrays import Array, Bools, Floats, Indices, Ints, compute_offsets, sum_by_group

ZONE_SIZES_M = (400, 800, 1600, 3200, 6400)
_MIN_SIZE_M = 50.0
_MIN_SPLIT_SIZE_M = 200.0  # a cell of this size is not split
_MIN_SPLIT_ENDS = 4  # nor is one with fewer trip ends
_MAX_UNSPLIT_CELLS = 1200
_MAX_CELLS = 5000
_REPRESENTATIVES_PER_CELL = 3
_UNLIKELY_ROAD_WEIGHT = 0.1  # of motorways, trunk roads, service roads and tracks
_DISCONNECTED_WEIGHT = 1e-3
_MIN_KERNEL_ENDS = 0.5  # a cell with fewer only holds its fraction of a larger area's ends
_MIN_KERNEL_EXPONENT = -60  # smaller ones add nothing, and give slow subnormal numbers
_KERNEL_BLOCK_SIZE = 256  # cells whose kernels are in memory together
_UNBOUNDED_M = 1e6


class Cells(NamedTuple):
    """The leaves of a quadtree, then the exit cells: squares beyond the map in which trips end.

    Positions are in metres in the network's projection. The representative segments of an exit
    cell are those on which its trips leave the map.
    """

    west: Floats
    south: Floats
    size_m: Floats
    x: Floats  # the expected position of a trip end in the cell
    y: Floats
    road_length_m: Floats  # the sum of `EndSegments.weight_m`
    representative_segments: Indices  # shape (cells, 3), the closest to (x, y) first
    segment_cell: Indices
    zones: Indices  # the square that holds each cell, shape (ZONE_SIZES_M, cells)
    exit_count: int = 0

    @property
    def on_map_count(self) -> int:
        """The number of cells on the map, which is the index of the first exit cell."""
        return len(self.x) - self.exit_count


class EndSegments(NamedTuple):
    """How likely a trip is to end on each segment, from the map alone."""

    weight_m: Floats  # its length, discounted where trips seldom end
    is_disconnected: Bools  # it is outside the main components


def weigh_end_segments(network: Network) -> EndSegments:
    """Return the weights by which trip ends are spread uniformly over an area."""
    road_class = network.segments.road_class
    is_unlikely = (road_class <= RoadClass.TRUNK) | (road_class >= RoadClass.SERVICE)
    weight_m = (network.segments.length + 1) * np.where(is_unlikely, _UNLIKELY_ROAD_WEIGHT, 1)
    is_disconnected = np.ones(network.segment_count, bool)
    is_disconnected[find_main_component_segments(network, min_fraction=0.01)] = False
    weight_m[is_disconnected] *= _DISCONNECTED_WEIGHT
    return EndSegments(weight_m, is_disconnected)


def build_cells(network: Network, end_segments: EndSegments, end_counts: Floats) -> Cells:
    """Return the cells, given the number of trip ends on each segment after the privacy filter."""
    x, y = network.midpoints
    east_m = x - x.min()
    north_m = y - y.min()
    size_m = _choose_cell_sizes(east_m, north_m, end_counts)
    columns = east_m // size_m
    rows = north_m // size_m
    depths = np.log2(size_m / _MIN_SIZE_M).astype(int)
    _, first_segments, segment_cell = np.unique(
        _compute_square_keys(columns, rows) * 32 + depths, return_index=True, return_inverse=True
    )

    def sum_by_cell(values: Floats) -> Floats:
        return sum_by_group(segment_cell, values, len(first_segments))

    road_length_m = sum_by_cell(end_segments.weight_m)
    smoothed_counts = end_counts + end_segments.weight_m / road_length_m[segment_cell]
    centre_x = sum_by_cell(smoothed_counts * x) / sum_by_cell(smoothed_counts)
    centre_y = sum_by_cell(smoothed_counts * y) / sum_by_cell(smoothed_counts)

    representatives = _sample_representatives(segment_cell, smoothed_counts)
    distances = np.hypot(
        x[representatives] - centre_x[:, None], y[representatives] - centre_y[:, None]
    )
    distances += _UNBOUNDED_M * end_segments.is_disconnected[representatives]
    order = np.argsort(distances, axis=1, kind="stable")
    west_m = (columns * size_m)[first_segments]
    south_m = (rows * size_m)[first_segments]
    return Cells(
        west=x.min() + west_m,
        south=y.min() + south_m,
        size_m=size_m[first_segments],
        x=centre_x,
        y=centre_y,
        road_length_m=road_length_m,
        representative_segments=np.take_along_axis(representatives, order, axis=1).astype(np.int32),
        segment_cell=segment_cell.astype(np.int32),
        zones=number_grid_squares(west_m, south_m, ZONE_SIZES_M),
    )


def find_exit_cells(cells: Cells, positions: Array) -> Ints:
    """Return the smallest exit cell that holds each complex position, or else the closest one."""
    exits = slice(cells.on_map_count, None)
    centres = cells.x[exits] + 1j * cells.y[exits]
    size_m = cells.size_m[exits]

    def find_cell(position: complex) -> int:
        offsets = position - centres
        is_inside = np.maximum(np.abs(offsets.real), np.abs(offsets.imag)) <= size_m / 2
        return int(np.argmin(np.where(is_inside, size_m, _UNBOUNDED_M + np.abs(offsets))))

    return cells.on_map_count + np.array(list(map(find_cell, positions)), np.int64)


def number_grid_squares(east_m: Floats, north_m: Floats, sizes_m: Sequence[float]) -> Indices:
    """Return each point's square in a grid of each size, shape (sizes, points).

    No index occurs in two grids.
    """
    keys = np.array(
        [
            _compute_square_keys(east_m // size_m, north_m // size_m) * len(sizes_m) + level
            for level, size_m in enumerate(sizes_m)
        ]
    )
    return np.asarray(np.unique(keys, return_inverse=True)[1].reshape(keys.shape), np.int32)


def estimate_adaptive_kde(
    cells: Cells, end_counts: Floats, neighbour_counts: Sequence[float]
) -> Floats:
    """Return densities of trip ends over the cells, shape (neighbour_counts, cells).

    Each cell's ends are spread over the roads by a Gaussian kernel, whose bandwidth is the
    distance that holds that many ends. One more end is spread over the whole map, so that no
    density is 0. Each row sums to 1.
    """
    has_kernel = end_counts >= _MIN_KERNEL_ENDS
    unsmoothed = cells.road_length_m / cells.road_length_m.sum() + end_counts * ~has_kernel
    densities = np.tile(unsmoothed, (len(neighbour_counts), 1))
    centres = np.flatnonzero(has_kernel)
    # Single precision makes the exponentials several times faster.
    x = (cells.x - cells.x.mean()).astype(np.float32)
    y = (cells.y - cells.y.mean()).astype(np.float32)
    for block in np.array_split(centres, len(centres) // _KERNEL_BLOCK_SIZE + 1):
        squared_distances = (x[block, None] - x) ** 2 + (y[block, None] - y) ** 2
        centre_distances = squared_distances[:, centres]
        order = np.argsort(centre_distances, axis=1)
        sorted_distances = np.take_along_axis(centre_distances, order, axis=1)
        cumulative_counts = np.cumsum(end_counts[centres][order], axis=1)
        for density, neighbour_count in zip(densities, neighbour_counts, strict=True):
            squared_radii = sorted_distances.min(
                axis=1, where=cumulative_counts >= neighbour_count, initial=_UNBOUNDED_M**2
            )
            variances = np.maximum(squared_radii, (cells.size_m[block] / 4) ** 2, dtype=np.float32)
            exponents = squared_distances * (-0.5 / variances[:, None])
            kernels = np.exp(np.maximum(exponents, _MIN_KERNEL_EXPONENT)) * cells.road_length_m
            density += np.einsum("i,ij", end_counts[block] / kernels.sum(axis=1), kernels)
    return np.asarray(densities / densities.sum(axis=1, keepdims=True))


def compute_curve_order(cells: Cells) -> Ints:
    """Return the cells on the map in the order of a Hilbert curve, and then the exit cells."""
    columns = ((cells.x - cells.x.min()) / _MIN_SIZE_M).astype(np.int64)
    rows = ((cells.y - cells.y.min()) / _MIN_SIZE_M).astype(np.int64)
    keys = (np.arange(len(rows)) >= cells.on_map_count).astype(np.int64)
    for bit in reversed(range(int(max(columns.max(), rows.max())).bit_length())):
        is_east = columns >> bit & 1
        is_north = rows >> bit & 1
        keys = 4 * keys + (3 * is_east ^ is_north)
        # The curve in a southern quadrant is reflected in one of that quadrant's diagonals.
        columns, rows = (
            np.where(is_north, columns, rows ^ -is_east),
            np.where(is_north, rows, columns ^ -is_east),
        )
    return np.argsort(keys, kind="stable")


def _compute_square_keys(columns: Floats, rows: Floats) -> Array:
    return np.asarray((columns.astype(np.int64) << 24) + rows.astype(np.int64))


def _choose_cell_sizes(east_m: Floats, north_m: Floats, end_counts: Floats) -> Floats:
    """Return the size of each segment's cell: a uniform grid, with its busiest cells split."""

    def compute_keys(size_m: float) -> Array:
        return _compute_square_keys(east_m // size_m, north_m // size_m)

    level_size_m = _MIN_SIZE_M
    while len(np.unique(compute_keys(level_size_m))) > _MAX_UNSPLIT_CELLS:
        level_size_m *= 2
    sizes_m = np.full(len(east_m), level_size_m)
    cell_count = _MAX_UNSPLIT_CELLS
    while level_size_m > _MIN_SPLIT_SIZE_M:
        segments = np.flatnonzero(sizes_m == level_size_m)
        segment_cell = np.unique(compute_keys(level_size_m)[segments], return_inverse=True)[1]
        cell_ends = np.bincount(segment_cell, end_counts[segments])
        # A split adds three cells, and each level may use half of the remaining capacity.
        busy_count = int((cell_ends >= _MIN_SPLIT_ENDS).sum())
        split_count = min((_MAX_CELLS - cell_count) // 6, busy_count)
        busiest_cells = np.argsort(-cell_ends, kind="stable")[:split_count]
        level_size_m /= 2
        sizes_m[segments[np.isin(segment_cell, busiest_cells)]] = level_size_m
        cell_count += 3 * split_count
    return sizes_m


def _sample_representatives(segment_cell: Array, weights: Floats) -> Array:
    """Sample each cell's segments by `weights` without replacement, using exponential keys.

    A cell with too few segments repeats them.
    """
    keys = np.random.default_rng(0).exponential(size=len(weights)) / weights
    order = np.lexsort((keys, segment_cell))
    segment_counts = np.bincount(segment_cell)
    ranks = np.arange(_REPRESENTATIVES_PER_CELL) % segment_counts[:, None]
    return np.asarray(order[compute_offsets(segment_counts)[:-1, None] + ranks])
