"""Strongly connected components of the turn graph."""

import numpy as np

from irl_core.network.network import Network
from irl_core.utils.arrays import Indices, sum_by_group
from irl_core.utils.object_cache import cache_by_identity


@cache_by_identity
def label_components(network: Network) -> Indices:
    """Return the index of each segment's strongly connected component."""
    from scipy import sparse  # slow to import, and a cached model has the result

    turns = network.turns
    shape = (network.state_count, network.state_count)
    graph = sparse.csr_array((np.ones(len(turns.head)), turns.head, turns.first_out), shape)
    _, state_component = sparse.csgraph.connected_components(graph, connection="strong")
    return np.asarray(state_component[: network.segment_count], np.int32)


def find_main_component_segments(network: Network, min_fraction: float = 1.0) -> Indices:
    """Return the segments of the largest strongly connected components.

    A component counts if its road length is at least `min_fraction` of the longest one's.
    """
    component = label_components(network)
    component_count = int(component.max()) + 1
    length = sum_by_group(component, network.segments.length, component_count)
    # A component of one segment has no cycle.
    length[np.bincount(component, minlength=component_count) <= 1] = 0
    return np.flatnonzero(length[component] >= min_fraction * length.max()).astype(np.int32)
