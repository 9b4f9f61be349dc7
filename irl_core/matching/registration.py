"""Point-set registration: the translation that best aligns some points with the roads."""

import math
from itertools import product

import numpy as np

from irl_core.network.network import Network
from irl_core.network.spatial_index import SpatialIndex, allocate_nearby, find_nearby
from irl_core.utils.arrays import Floats, compute_row_indices, concatenate_ranges, take_ragged
from irl_core.utils.jit import compile_kernel

MAX_SHIFT_M = 2000.0  # along each axis

_BANDWIDTH_M = 10.0  # of the Gaussian kernel of `compute_road_proximity`
_CELL_SIZE_M = 10.0  # of the cross-correlation
_REFINEMENT_STEPS_M = (5.0, 2.5, 1.25)
_PEAK_RADIUS_M = 50.0
_MIN_PEAK_DROP = 0.05  # the relative loss of proximity at that radius, in every direction
_MIN_PEAK_Z_SCORE = 6.0  # the best of all shifts reaches about 4.5 by chance


def compute_road_proximity(network: Network, points: Floats) -> Floats:
    """Return exp(-d² / 2σ²) for each point, where d is its distance to a road and σ is 10 m.

    `points` has shape (point_count, 2), in projected metres.
    """
    return _compute_proximity(network.spatial_index, np.ascontiguousarray(points))


def estimate_shift(network: Network, points: Floats) -> Floats | None:
    """Return the (east, north) metres to subtract from `points` to put most of them on roads.

    Returns None if the optimum could be chance, or is a ridge, as along one straight road.
    """

    def compute_score(shift: Floats) -> float:
        return float(compute_road_proximity(network, points - shift).mean())

    shift = _find_correlation_peak(points, _sample_road_points(network, points))
    neighbourhood = np.array(list(product((0, -1, 1), repeat=2)))
    for step_m in _REFINEMENT_STEPS_M:
        shift = max(shift + step_m * neighbourhood, key=compute_score)
    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    ring = shift + _PEAK_RADIUS_M * np.column_stack([np.cos(angles), np.sin(angles)])
    ring_proximity = np.array([compute_road_proximity(network, points - other) for other in ring])
    peak_proximity = compute_road_proximity(network, points - shift)
    if ring_proximity.mean(axis=1).max() >= (1 - _MIN_PEAK_DROP) * peak_proximity.mean():
        return None
    if not is_mean_positive(peak_proximity - ring_proximity.mean(axis=0), _MIN_PEAK_Z_SCORE):
        return None
    return shift


def is_mean_positive(differences: Floats, min_z_score: float) -> bool:
    """Return whether the mean of `differences` exceeds `min_z_score` standard errors."""
    return bool(differences.mean() > min_z_score * differences.std() / math.sqrt(len(differences)))


@compile_kernel
def _compute_proximity(spatial_index: SpatialIndex, points: Floats) -> Floats:
    proximity = np.zeros(len(points))
    nearest = allocate_nearby(1)
    for index in range(len(points)):
        x, y = points[index, 0], points[index, 1]
        if find_nearby(spatial_index, x, y, 4 * _BANDWIDTH_M, nearest):
            proximity[index] = math.exp(-((nearest.distance[0] / _BANDWIDTH_M) ** 2) / 2)
    return proximity


def _sample_road_points(network: Network, points: Floats) -> Floats:
    """Return points at most a cell apart on the roads within reach of `points`, sorted by x."""
    from scipy.spatial import KDTree

    segments, shapes = network.segments, network.shapes
    distances_m = KDTree(points).query(np.column_stack(network.midpoints), p=np.inf)[0]
    is_first_direction = (segments.reverse_segment < 0) | (
        segments.reverse_segment > np.arange(network.segment_count)
    )
    is_within_reach = distances_m <= MAX_SHIFT_M + segments.length
    offsets, indices = take_ragged(
        shapes.offsets, np.flatnonzero(is_first_direction & is_within_reach)
    )
    if not len(indices):
        return np.empty((0, 2))
    vertices = np.column_stack(network.projection.project(shapes.lat[indices], shapes.lon[indices]))
    starts = np.flatnonzero(np.diff(compute_row_indices(offsets)) == 0)
    vectors = vertices[starts + 1] - vertices[starts]
    counts = np.ceil(np.hypot(*vectors.T) / _CELL_SIZE_M).astype(np.int64)
    fractions = concatenate_ranges(np.zeros_like(counts), counts) / counts.repeat(counts)
    samples = vertices[starts.repeat(counts)] + fractions[:, None] * vectors.repeat(counts, axis=0)
    return np.asarray(samples[np.argsort(samples[:, 0])])


def _find_correlation_peak(points: Floats, road_points: Floats) -> Floats:
    """Return the shift with the most votes. Of nearly equal ones, the smallest is preferred."""
    from scipy.ndimage import gaussian_filter

    radius = round(MAX_SHIFT_M / _CELL_SIZE_M)
    road_x, road_y = np.ascontiguousarray(road_points.T / _CELL_SIZE_M)
    votes = gaussian_filter(_count_votes(points / _CELL_SIZE_M, road_x, road_y, radius), 1.0)
    shifts = (np.indices(votes.shape).reshape(2, -1).T - radius) * _CELL_SIZE_M
    # A regular street grid has a peak at each multiple of its block size.
    prior = 1 - 0.05 * np.hypot(*shifts.T) / MAX_SHIFT_M
    return np.asarray(shifts[np.argmax(votes.ravel() * prior)])


@compile_kernel
def _count_votes(points: Floats, road_x: Floats, road_y: Floats, radius: int) -> Floats:
    """Return the Hough transform for translations, with all coordinates in cells.

    `votes[radius + i, radius + j]` counts the points that are on a road once (i, j) is subtracted.
    `road_x` is sorted.
    """
    size = 2 * radius + 1
    votes = np.zeros((size, size))
    last_voter = np.full((size, size), -1, np.int32)
    for index in range(len(points)):
        x, y = points[index, 0], points[index, 1]
        start = np.searchsorted(road_x, x - radius)
        stop = np.searchsorted(road_x, x + radius)
        for road_index in range(start, stop):
            if abs(y - road_y[road_index]) > radius:
                continue
            row = int(x - road_x[road_index] + radius + 0.5)
            column = int(y - road_y[road_index] + radius + 0.5)
            if last_voter[row, column] != index:
                last_voter[row, column] = index
                votes[row, column] += 1
    return votes
