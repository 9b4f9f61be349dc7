"""The HMM's hidden states for one observation, and their emission costs."""

import math

import numpy as np

from irl_core.matching.graph import SearchGraph
from irl_core.matching.lattice import Lattice
from irl_core.matching.parameters import (
    MatcherParameters,
    compute_distance_cost,
    compute_search_radius,
)
from irl_core.network.spatial_index import find_nearby
from irl_core.utils.jit import compile_internal

_SIGNAL_LOSS_DEPTH_M = 50.0  # the distance from a portal at which the tunnel penalty is full


@compile_internal
def find_candidates(
    graph: SearchGraph, parameters: MatcherParameters, lattice: Lattice, observation: np.record
) -> int:
    """Fill `lattice.candidates` with the closest point of each nearby segment; return the count."""
    nearby = lattice.nearby
    radius_m = compute_search_radius(parameters, observation.noise_m)
    nearby_count = find_nearby(graph.spatial_index, observation.x, observation.y, radius_m, nearby)
    candidate_count = 0
    for index in range(nearby_count):
        segment = nearby.segment[index]
        offset_m = nearby.offset_m[index]
        cost = compute_distance_cost(parameters, nearby.distance[index], observation.noise_m)
        if graph.tunnels[segment].is_tunnel:
            cost += parameters.tunnel_penalty * _compute_signal_loss(graph, segment, offset_m)
        heading_cosine = (
            observation.heading_east * nearby.east[index]
            + observation.heading_north * nearby.north[index]
        )
        # The spatial index holds one direction of a two-way road.
        direction_count = 2 if graph.reverse_segment[segment] >= 0 else 1
        for _ in range(direction_count):
            candidate = lattice.candidates[candidate_count]
            candidate.segment = candidate.state = segment
            candidate.offset_m = offset_m
            candidate.distance_m = nearby.distance[index]
            candidate.emission_cost = cost
            candidate.cost = math.inf
            candidate.has_path = False
            if observation.heading_east or observation.heading_north:
                mismatch = min(1.5 * (1 - heading_cosine), 1.0 - heading_cosine / 4)
                candidate.emission_cost += parameters.heading_weight * mismatch
            lattice.candidate_index[segment] = candidate_count
            candidate_count += 1

            offset_m = max(graph.states[segment].length_m - offset_m, 0.0)
            heading_cosine = -heading_cosine
            segment = graph.reverse_segment[segment]
    return candidate_count


@compile_internal
def get_candidate_index(lattice: Lattice, candidate_count: int, segment: int) -> int:
    """Return the index of the candidate on `segment`, or -1."""
    index = lattice.candidate_index[segment]
    if index < candidate_count and lattice.candidates[index].segment == segment:
        return int(index)
    return -1


@compile_internal
def _compute_signal_loss(graph: SearchGraph, segment: int, offset_m: float) -> float:
    """Return a factor from 0 at a portal to 1 deep inside: a short underpass still gives fixes."""
    depth_m = _SIGNAL_LOSS_DEPTH_M
    if graph.tunnels[segment].starts_at_portal:
        depth_m = min(depth_m, offset_m)
    if graph.tunnels[segment].ends_at_portal:
        depth_m = min(depth_m, graph.states[segment].length_m - offset_m)
    return max(depth_m, 0.0) / _SIGNAL_LOSS_DEPTH_M
