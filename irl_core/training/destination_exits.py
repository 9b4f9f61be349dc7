"""Learn where trips end beyond the map, through the privacy filter."""

from typing import NamedTuple

import numpy as np

from irl_core.models.destination.cells import Cells, number_grid_squares, weigh_end_segments
from irl_core.models.destination.remaining_time import estimate_road_lengths
from irl_core.models.travel_time import QUANTILE_LEVELS
from irl_core.network.network import Network
from irl_core.training.privacy import PrivacyFilter
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import Array, Floats, Ints, sum_by_group

_SQUARE_SIZES_M = np.array([400.0, 800, 1600, 3200, 6400, 12_800, 25_600, 51_200])
# One for each of `ZONE_SIZES_M`: an exit cell alone, its neighbours, and finally all of them.
_ZONE_SIZES_M = 1, 3200, 12_800, 51_200, np.inf
_MIN_PACE_TRIPS = 10
_MIN_PACE_S_PER_M = 1 / 36  # 130 km/h


class GeneralisedExits(NamedTuple):
    """The trips whose end beyond the map passes the filter, each with the square it counts in."""

    trip: Ints
    centre: Array  # complex
    size_m: Floats
    weight: Floats


def locate_trip_ends(network: Network, trips: Demonstrations) -> Array:
    """Return each trip's end beyond the map, or else its last segment's midpoint, as complex."""
    positions = network.complex_midpoints[trips.last_segments]
    if trips.leaves_map.any():
        x, y = network.projection.project(*trips.off_map_end[trips.leaves_map].T)
        positions[trips.leaves_map] = x + 1j * y
    return positions


def generalise_exits(
    network: Network, trips: Demonstrations, privacy: PrivacyFilter
) -> GeneralisedExits:
    """Assign each end beyond the map to the smallest square that has enough contributors."""
    indices = np.flatnonzero(trips.leaves_map)
    if not len(indices):
        return GeneralisedExits(indices, np.empty(0, complex), np.empty(0), np.empty(0))
    positions = locate_trip_ends(network, trips)[indices]
    squares = number_grid_squares(positions.real, positions.imag, _SQUARE_SIZES_M.tolist())
    ends = privacy.take(indices).generalise_areas(squares, np.arange(len(indices)))
    size_m = _SQUARE_SIZES_M[np.argmax(squares == ends.area, axis=0)]
    corners = positions.real // size_m + 1j * (positions.imag // size_m)
    centres = (corners + 0.5 + 0.5j) * size_m
    is_shared = ends.weight > 0
    return GeneralisedExits._make(
        column[is_shared] for column in (indices, centres, size_m, ends.weight)
    )


def append_exit_cells(
    network: Network,
    cells: Cells,
    exits: GeneralisedExits,
    last_segments: Array,
    privacy: PrivacyFilter,
) -> tuple[Cells, Floats]:
    """Return `cells` with a cell for each square of `exits`, and the number of ends in each.

    `last_segments` and `privacy` have an item for each of `exits`.
    """
    centres, first_exits, exit_cell = np.unique(
        exits.centre, return_index=True, return_inverse=True
    )
    size_m = exits.size_m[first_exits]
    x = centres.real
    y = centres.imag
    gateways = _choose_gateways(network, centres, exit_cell, last_segments, privacy)
    representative_count = cells.representative_segments.shape[1]
    representatives = [np.resize(segments, representative_count) for segments in gateways]
    zones = cells.zones.max() + 1 + number_grid_squares(x - x.min(), y - y.min(), _ZONE_SIZES_M)
    extended_cells = cells._replace(
        west=np.append(cells.west, x - size_m / 2),
        south=np.append(cells.south, y - size_m / 2),
        size_m=np.append(cells.size_m, size_m),
        x=np.append(cells.x, x),
        y=np.append(cells.y, y),
        road_length_m=np.append(cells.road_length_m, size_m),  # nominal: its roads are unknown
        representative_segments=np.vstack(
            [cells.representative_segments, np.array(representatives, np.int32)]
        ),
        zones=np.hstack([cells.zones, zones]),
        exit_count=len(centres),
    )
    return extended_cells, sum_by_group(exit_cell, exits.weight, len(centres))


def estimate_off_map_paces(network: Network, trips: Demonstrations) -> list[float]:
    """Return the quantiles of seconds per metre beyond the map, or none if too few trips left."""
    off_map_s = trips.duration - trips.entry_seconds[trips.step_offsets[1:] - 1]
    is_timed = trips.leaves_map & (off_map_s > 0)
    if is_timed.sum() < _MIN_PACE_TRIPS:
        return []
    displacements = (
        locate_trip_ends(network, trips) - network.complex_midpoints[trips.last_segments]
    )
    paces = off_map_s[is_timed] / estimate_road_lengths(np.abs(displacements[is_timed]))
    return list(map(float, np.quantile(np.maximum(paces, _MIN_PACE_S_PER_M), QUANTILE_LEVELS)))


def _choose_gateways(
    network: Network, centres: Array, exit_cell: Ints, last_segments: Array, privacy: PrivacyFilter
) -> list[Array]:
    """Return the segments on which trips to each exit cell leave the map, the busiest first.

    A cell without a segment that passes the filter borrows a busy and close one from the other
    cells, or else gets the closest segment of the map.
    """
    midpoints = network.complex_midpoints
    segments, exit_segment = np.unique(last_segments, return_inverse=True)
    pair_weights = privacy.compute_weights(exit_cell * len(segments) + exit_segment)
    total_counts = sum_by_group(exit_segment, privacy.compute_weights(exit_segment), len(segments))
    connected_segments = np.flatnonzero(~weigh_end_segments(network).is_disconnected)
    gateways = []
    for cell, centre in enumerate(centres):
        counts = sum_by_group(exit_segment, pair_weights * (exit_cell == cell), len(segments))
        if counts.any():
            order = np.argsort(-counts, kind="stable")
            gateways.append(segments[order[: np.count_nonzero(counts)]])
        elif total_counts.any():
            scores = total_counts / (np.abs(midpoints[segments] - centre) + 1) ** 4
            gateways.append(segments[[np.argmax(scores)]])
        else:
            distances_m = np.abs(midpoints[connected_segments] - centre)
            gateways.append(connected_segments[[np.argmin(distances_m)]])
    return gateways
