"""Routes that share their turn costs, and the sum over all walks between their ends."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import ConvexHull

from irl_core.solver import (
    Factors,
    ODPairs,
    choose_partition_count,
    compute_expected_counts,
    factorise,
)
from irl_core.training.estimation.design import Design, Observations
from irl_core.utils.arrays import Array, Floats, Ints, compute_offsets, sum_by_group


class PartitionSums(NamedTuple):
    """The part of the loss that depends on some routes only through their ends and attributes."""

    route_indices: Ints
    log_partitions: Floats  # log Z of each of those routes
    expected_totals: Floats  # minus the gradient of their weighted sum, in the weight matrix


class CostGroup(NamedTuple):
    """Routes with the same attributes and link sizes, on the whole network. There may be none."""

    design: Design
    attributes: Floats
    link_sizes: Floats | None  # of each segment
    route_indices: Ints
    pairs: ODPairs

    def factorise(self, weights: Floats) -> tuple[Floats, Factors]:
        """Return the turn costs and their factors, for the weight matrix `weights`.

        Raises:
            DivergenceError: The costs define no distribution.
        """
        feature_weights = weights @ self.attributes
        turn_costs = self.design.features @ feature_weights[:-1]
        if self.link_sizes is not None:
            turn_costs += feature_weights[-1] * self.link_sizes[self.design.network.turn_segment]
        return turn_costs, factorise(self.design.symbolic, turn_costs)

    def compute_partition_sums(self, factors: Factors, route_weights: Floats) -> PartitionSums:
        """Return the sums of this group's routes. `route_weights` are those of all routes."""
        symbolic = self.design.symbolic
        counts = compute_expected_counts(
            symbolic,
            factors,
            self.pairs,
            route_weights[self.route_indices],
            partition_count=choose_partition_count(symbolic, self.pairs.pair_count),
        )
        return PartitionSums(self.route_indices, counts.log_z, self.sum_features(counts.arc_counts))

    def sum_features(self, turn_counts: Floats, turns: Ints | None = None) -> Floats:
        """Return the totals over `turns`, by default all, in the shape of the weight matrix."""
        network = self.design.network
        features = self.design.features if turns is None else self.design.features[turns]
        link_size_total = 0.0
        if self.link_sizes is not None:
            segments = network.turn_segment if turns is None else network.turn_segment[turns]
            segment_counts = sum_by_group(segments, turn_counts, network.segment_count)
            link_size_total = float((segment_counts * self.link_sizes).sum())
        return np.outer(np.append(features.T @ turn_counts, link_size_total), self.attributes)


def group_routes(observations: Observations, *, by_ends: bool) -> list[Ints]:
    """Return the indices of the routes with equal attributes and, if `by_ends`, end segments."""
    routes = observations.routes
    keys = observations.attributes
    if by_ends:
        first_segments = routes.segment[routes.offsets[:-1]]
        last_segments = routes.segment[routes.offsets[1:] - 1]
        keys = np.column_stack([keys, first_segments, last_segments])
    _, route_group = np.unique(keys, axis=0, return_inverse=True)
    offsets = compute_offsets(np.bincount(route_group))
    return np.split(np.argsort(route_group, kind="stable"), offsets[1:-1])


def build_cost_group(design: Design, observations: Observations, indices: Ints) -> CostGroup:
    """Return the group of the routes at `indices`, which must share their costs."""
    network = design.network
    routes = observations.routes.take(indices)
    link_sizes = None
    if design.has_link_size:
        all_segments = np.arange(network.segment_count)
        link_sizes = design.compute_link_sizes(routes.get_segments(0), all_segments)
    attributes = observations.attributes[indices[0]]
    return CostGroup(design, attributes, link_sizes, indices, routes.build_od_pairs(network))


def build_extreme_groups(design: Design, attributes: Floats) -> list[CostGroup]:
    """Return groups without routes, whose costs converge only if those of all `attributes` do.

    The convergent costs form a convex set, so the vertices of the attributes' convex hull suffice.
    Link size is left out, because it vanishes far from a route's ends.
    """
    no_states = np.empty(0, np.int32)
    no_pairs = ODPairs.from_states(no_states, no_states)
    is_category = np.isin(attributes, (0, 1)).all(axis=0)
    _, row_category = np.unique(attributes[:, is_category], axis=0, return_inverse=True)
    return [
        CostGroup(design, vertex, None, np.empty(0, np.int64), no_pairs)
        for category in range(row_category.max() + 1)
        for vertex in _find_hull_vertices(np.unique(attributes[row_category == category], axis=0))
    ]


def _find_hull_vertices(points: Floats) -> Array:
    if len(points) == 1:
        return points
    centred = points - points.mean(axis=0)
    left_vectors = np.linalg.svd(centred, full_matrices=False).U
    coordinates = left_vectors[:, : np.linalg.matrix_rank(centred)]
    if coordinates.shape[1] == 1:
        return points[[coordinates.argmin(), coordinates.argmax()]]
    return points[ConvexHull(coordinates, qhull_options="QJ").vertices]
