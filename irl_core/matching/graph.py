"""The turn graph, in the memory layout of the matcher's searches."""

from typing import NamedTuple

import numpy as np

from irl_core.matching.banned_turns import list_banned_turns
from irl_core.network.features import Costs
from irl_core.network.network import Network
from irl_core.network.spatial_index import SpatialIndex
from irl_core.network.tags.car import Flag, RoadClass
from irl_core.utils.arrays import Array, Floats, Indices

BANNED_TURN_COST = -1.0  # a marker, which each search replaces by a penalty

_MIN_LENGTH_M = 1e-3
_MIN_COST = 1e-3

_STATE_DTYPE = np.dtype(
    [
        ("cost_per_m", "f4"),
        ("seconds_per_m", "f4"),  # at the speed limit
        ("length_m", "f4"),
        ("end_x", "f4"),  # the segment's last point, in projected metres
        ("end_y", "f4"),
        ("segment", "i4"),
        ("turn_start", "i4"),  # the range of its outgoing turns
        ("turn_stop", "i4"),
    ]
)
_TURN_DTYPE = np.dtype([("head", "i4"), ("cost", "f4")])
_TUNNEL_DTYPE = np.dtype([("is_tunnel", "?"), ("starts_at_portal", "?"), ("ends_at_portal", "?")])


class SearchGraph(NamedTuple):
    """Arrays of records, so that a search reads one cache line a state. Costs are positive."""

    states: Array
    turns: Array  # a turn's cost excludes that of the segment that it enters
    tunnels: Array  # by segment
    reverse_segment: Indices
    spatial_index: SpatialIndex
    median_cost_per_m: float  # on through roads


def build_search_graph(network: Network, costs: Costs) -> SearchGraph:
    """Return the search graph of `network`, with `costs` clamped to positive values."""
    length_m = np.maximum(network.segments.length, _MIN_LENGTH_M)
    cost_per_m = costs.segment / length_m
    median_cost_per_m = _compute_median_cost_per_m(network, cost_per_m, length_m)
    # Learned costs can be negative, which A* does not allow.
    cost_per_m = np.maximum(cost_per_m, median_cost_per_m / 4)

    last_points = network.shapes.offsets[1:] - 1
    end_x, end_y = network.projection.project(
        network.shapes.lat[last_points], network.shapes.lon[last_points]
    )
    state_segment = network.turns.state_segment
    states = np.empty(network.state_count, _STATE_DTYPE)
    states["cost_per_m"] = cost_per_m[state_segment]
    states["seconds_per_m"] = 1 / network.segments.speed[state_segment]
    states["length_m"] = length_m[state_segment]
    states["end_x"] = end_x[state_segment]
    states["end_y"] = end_y[state_segment]
    states["segment"] = state_segment

    turn_costs = costs.turn - (cost_per_m * length_m)[network.turn_segment]
    banned_tails, banned_heads = list_banned_turns(network)
    indices = network.turns.first_out[banned_tails + 1]
    turns = np.empty(len(turn_costs) + len(indices), _TURN_DTYPE)
    turns["head"] = np.insert(network.turns.head, indices, banned_heads)
    turns["cost"] = np.insert(np.maximum(turn_costs, _MIN_COST), indices, BANNED_TURN_COST)
    first_out = network.turns.first_out + banned_tails.searchsorted(np.arange(len(states) + 1))
    states["turn_start"] = first_out[:-1]
    states["turn_stop"] = first_out[1:]
    return SearchGraph(
        states,
        turns,
        _find_tunnels(network),
        network.segments.reverse_segment,
        network.spatial_index,
        median_cost_per_m,
    )


def _compute_median_cost_per_m(network: Network, cost_per_m: Floats, length_m: Floats) -> float:
    """Return the length-weighted median over tertiary and higher roads, or the highest class."""
    road_class = network.segments.road_class
    is_through_road = road_class <= max(RoadClass.TERTIARY, int(road_class.min()))
    median = np.quantile(
        cost_per_m[is_through_road], 0.5, weights=length_m[is_through_road], method="inverted_cdf"
    )
    return max(float(median), _MIN_COST)


def _find_tunnels(network: Network) -> Array:
    """Return a record for each segment. A portal is a node of both a tunnel and a surface road."""
    segments = network.segments
    is_tunnel = (segments.flags & Flag.TUNNEL) != 0
    tunnels = np.zeros(network.segment_count, _TUNNEL_DTYPE)
    if not is_tunnel.any():
        return tunnels
    surface_nodes = np.concatenate([segments.from_node[~is_tunnel], segments.to_node[~is_tunnel]])
    tunnel_nodes = np.concatenate([segments.from_node[is_tunnel], segments.to_node[is_tunnel]])
    is_portal = np.isin(tunnel_nodes, surface_nodes).reshape(2, -1)
    tunnels["is_tunnel"] = is_tunnel
    tunnels["starts_at_portal"][is_tunnel] = is_portal[0]
    tunnels["ends_at_portal"][is_tunnel] = is_portal[1]
    return tunnels
