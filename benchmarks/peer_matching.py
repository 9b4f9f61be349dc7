"""Convert trips and networks to jobs for the peers' map matchers, and time those on Porto."""

from typing import Any

import numpy as np
from paths import PORTO_MAP
from porto_trips import Json, read_training_fixes, take_trips
from processes import run_peer

from irl_core.network.network import Network
from irl_core.trips.traces import Fixes
from irl_core.utils.arrays import Floats, Ints

SAMPLE_STRIDE = 4  # the peers are timed on every fourth trip
# On negative coordinates, fastmm's search is a hundred times slower.
FALSE_ORIGIN_M = 1e6


def project_points(network: Network, lat: Floats, lon: Floats) -> Floats:
    """Return positive x, y rows in metres."""
    return np.column_stack(network.projection.project(lat, lon)) + FALSE_ORIGIN_M


def serialize_trips(network: Network, fixes: Fixes, fix_offsets: Ints) -> list[Any]:
    """Return each trip as rows of lon, lat, time, x, y."""
    points = project_points(network, fixes.lat, fixes.lon)
    rows = np.column_stack([fixes.lon, fixes.lat, fixes.time, points])
    return [trip.tolist() for trip in np.split(rows, fix_offsets[1:-1])]


def serialize_edges(network: Network) -> list[Any]:
    """Return each segment as its start node, its end node and its projected line."""
    shapes = network.shapes
    points = project_points(network, shapes.lat, shapes.lon)
    lines = [line.tolist() for line in np.split(points, shapes.offsets[1:-1])]
    from_nodes = network.segments.from_node.tolist()
    to_nodes = network.segments.to_node.tolist()
    return list(zip(from_nodes, to_nodes, lines, strict=True))


def time_peer_matching(
    peer_python: str, name: str, network: Network, thread_count: int = 1
) -> tuple[float, Json]:
    """Return the seconds to match Porto's training trips, and the result of the peer `name`.

    The seconds are extrapolated from a sample by its number of fixes. `thread_count` applies only
    to the peer's preprocessing.
    """
    fixes, fix_offsets = read_training_fixes()
    sample_indices = np.arange(0, len(fix_offsets) - 1, SAMPLE_STRIDE)
    sample_fixes, sample_offsets = take_trips(fixes, fix_offsets, sample_indices)
    batch = {"trips": serialize_trips(network, sample_fixes, sample_offsets), "settings": {}}
    job = {
        "map": str(PORTO_MAP),
        "costing": "taxi",
        "batches": [batch],
        "thread_count": thread_count,
    }
    if name == "fastmm":
        job["edges"] = serialize_edges(network)
    result = run_peer(peer_python, name, job)
    sample_fraction = len(sample_fixes.lat) / len(fixes.lat)
    return result["batches"][0]["seconds"] / sample_fraction, result
