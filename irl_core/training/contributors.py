"""Who contributed each trip: a driver or vehicle id, or else a pair of areas."""

import numpy as np
from scipy.spatial import KDTree

from irl_core.network.network import Network
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import Array, Floats, Ints

# Two trip ends are in the same area if their segments have junctions this close on both axes.
AREA_RADIUS_M = 300.0


def identify_contributors(network: Network, trips: Demonstrations) -> Ints:
    """Return a contributor label for each trip, whatever the order of `trips`.

    Trips with a driver id get a label of 0 or more, one for each id. The others get negative
    labels, one for each group of trips that join the same two areas in either direction, which is
    what a commuter's trips look like.
    """
    has_id = trips.driver != 0
    labels = np.empty(trips.trip_count, np.int64)
    labels[has_id] = np.unique(trips.driver[has_id], return_inverse=True)[1]
    if not has_id.all():
        origins = trips.first_segments[~has_id]
        destinations = trips.last_segments[~has_id]
        labels[~has_id] = -1 - _cluster_od_pairs(network, origins, destinations)
    return labels


def _cluster_od_pairs(network: Network, origins: Array, destinations: Array) -> Ints:
    """Return a cluster index for each pair of end segments, by leader clustering.

    The most frequent unassigned pair takes every unassigned pair with both ends in its areas. So
    areas are centred on a commuter's own ends, where a fixed grid would let GPS error spread them
    over several squares. Single linkage would chain all the trips of a city into one cluster.
    """
    reverse_segment = network.segments.reverse_segment
    segments = np.column_stack([origins, destinations]).astype(np.int64)
    is_two_way = reverse_segment[segments] >= 0
    edges = np.where(is_two_way, np.minimum(segments, reverse_segment[segments]), segments)
    pair_keys, trip_pair, trip_counts = np.unique(
        edges.min(axis=1) * network.segment_count + edges.max(axis=1),
        return_inverse=True,
        return_counts=True,
    )
    points = _build_junction_pairs(network, *np.divmod(pair_keys, network.segment_count))
    both_directions = np.concatenate([points, np.roll(points, 2, axis=2)], axis=1)
    points_per_pair = both_directions.shape[1]
    index = KDTree(both_directions.reshape(-1, 4))

    pair_cluster = np.full(len(pair_keys), -1)
    cluster_count = 0
    for leader in np.argsort(-trip_counts, kind="stable").tolist():
        if pair_cluster[leader] >= 0:
            continue
        neighbours = index.query_ball_point(points[leader], AREA_RADIUS_M, p=np.inf)
        pairs = np.concatenate(list(neighbours)) // points_per_pair
        pair_cluster[pairs[pair_cluster[pairs] < 0]] = cluster_count
        cluster_count += 1
    return pair_cluster[trip_pair]


def _build_junction_pairs(network: Network, origins: Array, destinations: Array) -> Floats:
    """Return (x, y, x, y) in metres for each junction of an origin with each of its destination.

    The shape is (pairs, 4, 4). Unlike midpoints, junctions put two adjacent segments in one area
    however long they are.
    """
    shapes = network.shapes

    def project_junctions(segments: Array) -> Floats:
        nodes = np.column_stack([shapes.offsets[segments], shapes.offsets[segments + 1] - 1])
        x, y = network.projection.project(shapes.lat[nodes.ravel()], shapes.lon[nodes.ravel()])
        return np.column_stack([x, y]).reshape(-1, 2, 2)

    origin_points = project_junctions(origins)[:, [0, 0, 1, 1]]
    destination_points = project_junctions(destinations)[:, [0, 1, 0, 1]]
    return np.concatenate([origin_points, destination_points], axis=2)
