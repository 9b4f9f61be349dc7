"""Alternative routes that overlap little, each with the probability of its corridor.

The overlap of two routes is the length that both drive, divided by the longer one's length. A
route's corridor holds the routes that are closest to it, and overlap it by at least `max_overlap`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from irl_core.models.route_choice.distribution import Route, RouteDistribution, select_top_routes
from irl_core.models.route_choice.multi_leg import MultiLegDistribution
from irl_core.models.route_choice.snap_variants import compute_key
from irl_core.network.network import Network
from irl_core.utils.arrays import Bools, Floats, compute_offsets, compute_row_indices, sum_by_group
from irl_core.utils.cancellation import check_cancellation

_SAMPLE_COUNT = 200
_SEED = 0  # fixed, so that equal requests get equal responses
# If the samples hold too few alternatives, this many top routes are tried. Stops make them costly.
_MIN_RANKED_CANDIDATES = {RouteDistribution: 30, MultiLegDistribution: 5}
# A route that contains more of a listed route than this is that route with an added loop.
_MAX_CONTAINED_FRACTION = 0.95
_MIN_LENGTH_M = 1e-6

_Distribution = RouteDistribution | MultiLegDistribution


class Alternative(NamedTuple):
    """A route, and the probability that a driver's route is in its corridor."""

    route: Route
    corridor_probability: float


class _WeightedRoutes(NamedTuple):
    """Routes that are not snap variants of each other, with the probability each represents."""

    routes: list[Route]
    keys: list[int]  # of `compute_key`
    weights: Floats


def find_alternatives(
    network: Network, distribution: _Distribution, k: int, max_overlap: float
) -> list[Alternative]:
    """Return up to `k` routes with overlaps of at most `max_overlap`, the most probable first.

    The first is the most probable of all routes. Each other one is the most probable sample that
    is admissible beside those before it. The result is deterministic.
    """
    samples = _sample_weighted_routes(distribution)
    routes = distribution.find_top_routes(k if max_overlap == 1 else 1)
    if max_overlap < 1:
        routes = _add_alternatives(network, distribution, routes, samples.routes, k, max_overlap)
        if len(routes) < k:  # the alternatives, if any, are too improbable to be sampled
            candidate_count = max(k, _MIN_RANKED_CANDIDATES[type(distribution)])
            candidates = distribution.find_top_routes(candidate_count)
            routes = _add_alternatives(network, distribution, routes, candidates, k, max_overlap)
        routes[1:] = select_top_routes(routes[1:], k)
    probabilities = _estimate_corridors(network, distribution, routes, samples, max_overlap)
    return list(map(Alternative, routes, probabilities.tolist(), strict=True))


def _sample_weighted_routes(distribution: _Distribution) -> _WeightedRoutes:
    """Return distinct samples with Horvitz-Thompson weights: P(walk) / P(it is sampled at all).

    A frequent walk thus has its exact probability, where its count would be noisy. The most
    probable walk comes first.
    """
    samples = distribution.sample_routes(_SAMPLE_COUNT, np.random.default_rng(_SEED))
    walks = {(walk.segments.tobytes(), walk.log_probability): walk for walk in samples}
    routes: dict[int, Route] = {}
    weights: dict[int, float] = {}
    for walk in select_top_routes(list(walks.values()), len(walks)):
        probability = min(max(math.exp(walk.log_probability), 1e-300), 1 - 1e-15)
        inclusion_probability = -math.expm1(_SAMPLE_COUNT * math.log1p(-probability))
        key = _compute_key(distribution, walk)
        routes.setdefault(key, walk)
        weights[key] = weights.get(key, 0.0) + probability / inclusion_probability
    return _WeightedRoutes(list(routes.values()), list(routes), np.array(list(weights.values())))


def _add_alternatives(
    network: Network,
    distribution: _Distribution,
    routes: list[Route],
    candidates: list[Route],
    k: int,
    max_overlap: float,
) -> list[Route]:
    """Return `routes`, extended greedily towards `k` with the first admissible `candidates`.

    A candidate is not admissible if it has more loops than the first route.
    """
    if len(routes) == k:
        return routes
    routes = routes.copy()
    listed_keys = {_compute_key(distribution, route) for route in routes}
    max_loop_count = _count_loops(network, distribution, routes[0])
    all_routes = routes + candidates
    driven_m = _build_length_matrix(network, all_routes)
    is_admissible = np.ones(len(all_routes), bool)
    for index in range(len(routes)):
        is_admissible &= _find_admissible_routes(driven_m, index, max_overlap)
    for index, candidate in enumerate(all_routes):
        check_cancellation()
        if not is_admissible[index] or _compute_key(distribution, candidate) in listed_keys:
            continue
        # Merging may select another variant, whose overlaps differ slightly.
        route = distribution.merge_variants(candidate)
        if _count_loops(network, distribution, route) > max_loop_count:
            continue
        overlaps = _compute_overlaps(_build_length_matrix(network, [route, *routes]), 0)
        if overlaps[1:].max() <= max_overlap:
            routes.append(route)
            if len(routes) == k:
                break
            listed_keys.add(_compute_key(distribution, route))
            is_admissible &= _find_admissible_routes(driven_m, index, max_overlap)
    return routes


def _estimate_corridors(
    network: Network,
    distribution: _Distribution,
    routes: list[Route],
    samples: _WeightedRoutes,
    max_overlap: float,
) -> Floats:
    """Return each route's exact probability, plus its estimated part of the unlisted routes'."""
    probabilities = np.array([math.exp(route.log_probability) for route in routes])
    listed_keys = {_compute_key(distribution, route) for route in routes}
    is_unlisted = [key not in listed_keys for key in samples.keys]
    if not any(is_unlisted):
        return probabilities
    weights = np.where(is_unlisted, samples.weights, 0)
    weights *= max(1 - probabilities.sum(), 0) / weights.sum()
    driven_m = _build_length_matrix(network, routes + samples.routes)
    overlaps = np.array([_compute_overlaps(driven_m, index) for index in range(len(routes))])
    overlaps = overlaps[:, len(routes) :]
    weights[overlaps.max(axis=0) < max_overlap] = 0
    probabilities += np.bincount(overlaps.argmax(axis=0), weights, len(routes))
    return np.asarray(np.minimum(probabilities, 1.0))


def _count_loops(network: Network, distribution: _Distribution, route: Route) -> int:
    """Return the number of returns to a junction or, since legs may cross, to a segment."""
    visits = route.segments.tolist()
    if isinstance(distribution, RouteDistribution):
        visits = network.segments.to_node[route.segments[:-1]].tolist()
    return len(visits) - len(set(visits))


def _compute_key(distribution: _Distribution, route: Route) -> int:
    return compute_key(distribution.variants, route.segments)


def _build_length_matrix(network: Network, routes: Sequence[Route]) -> Floats:
    """Return the metres that each route (row) drives on each segment that any uses (column)."""
    offsets = compute_offsets([len(route.segments) for route in routes])
    segments = np.concatenate([route.segments for route in routes])
    lengths_m = network.segments.length[segments]
    lengths_m[offsets[1:] - 1] = [route.end for route in routes]
    lengths_m[offsets[:-1]] -= [route.start for route in routes]
    used_segments, columns = np.unique(segments, return_inverse=True)
    cells = compute_row_indices(offsets) * len(used_segments) + columns
    cell_count = len(routes) * len(used_segments)
    return sum_by_group(cells, lengths_m, cell_count).reshape(len(routes), -1)


def _compute_shared_lengths(driven_m: Floats, index: int) -> Floats:
    """Return the metres that the route in row `index` of `driven_m` shares with each row's."""
    columns = np.flatnonzero(driven_m[index])
    return np.asarray(np.minimum(driven_m[:, columns], driven_m[index, columns]).sum(axis=1))


def _compute_overlaps(driven_m: Floats, index: int) -> Floats:
    """Return the overlap of row `index` with each row. It is 1 for two routes without length."""
    lengths_m = driven_m.sum(axis=1)
    longer_m = np.maximum(lengths_m, lengths_m[index])
    overlaps = _compute_shared_lengths(driven_m, index) / np.maximum(longer_m, _MIN_LENGTH_M)
    return np.where(longer_m > _MIN_LENGTH_M, overlaps, 1.0)


def _find_admissible_routes(driven_m: Floats, index: int, max_overlap: float) -> Bools:
    """Return the mask of the rows that may be listed beside row `index`."""
    max_shared_m = max(max_overlap, _MAX_CONTAINED_FRACTION) * driven_m[index].sum()
    is_extension = _compute_shared_lengths(driven_m, index) >= max_shared_m
    return np.asarray((_compute_overlaps(driven_m, index) <= max_overlap) & ~is_extension)
