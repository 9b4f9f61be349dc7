"""Baseline predictors of routes and destinations."""

import numpy as np
from scipy.spatial import KDTree

from irl_core.models.destination.summaries import compute_geometric_median
from irl_core.network.network import Network
from irl_core.solver import Graph, PathSampler, SymbolicFactorization, WeightedStates, factorise
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Array, Floats, Ints, sum_by_group

_TURN_PSEUDOCOUNT = 0.5
_MIN_TURN_COST = 1e-6  # added, so that no cycle has zero cost
_PREFIX_FRACTIONS = np.linspace(0.05, 0.95, 10)
_NEIGHBOUR_COUNT = 30


def compute_baseline_costs(network: Network, train_turn_counts: Ints) -> dict[str, Floats]:
    """Return each baseline's cost for every turn, by the baseline's name.

    "turn counts" is a Markov chain: −log P(turn | state), estimated from `train_turn_counts`.
    """
    tails = network.turns.tail
    turn_counts = train_turn_counts + _TURN_PSEUDOCOUNT
    state_counts = sum_by_group(tails, turn_counts, network.state_count)
    return {
        "shortest route": network.segments.length[network.turn_segment] / 100,
        "fastest route": network.travel_time[network.turn_segment] / 10,
        "turn counts": np.log(state_counts[tails] / turn_counts),
    }


def find_shortest_routes(
    network: Network, symbolic: SymbolicFactorization, turn_costs: Floats, routes: Routes
) -> list[Array]:
    """Return the segments of the cheapest route between the end segments of each of `routes`."""
    graph = Graph(network.turns.first_out, network.turns.head, turn_costs + _MIN_TURN_COST)
    factors = factorise(symbolic, graph.cost, max_product=True)
    shortest_routes = []
    for route_index in range(routes.route_count):
        segments = routes.get_segments(route_index)
        destinations = WeightedStates.from_states(*network.get_states(segments[-1:])[0])
        sampler = PathSampler(graph, symbolic, factors, destinations)
        _, turns = sampler.find_shortest_walks(segments[:1])
        shortest_routes.append(np.append(segments[0], network.turn_segment[turns]))
    return shortest_routes


class NearestTrips:
    """A k-nearest-neighbour destination predictor, on a trip's origin and current position."""

    def __init__(self, network: Network, train_set: Demonstrations) -> None:
        self._midpoints = network.complex_midpoints
        step_offsets = train_set.routes.offsets[train_set.route_offsets]
        steps = step_offsets[:-1, None] + np.diff(step_offsets)[:, None] * _PREFIX_FRACTIONS
        current_segments = train_set.routes.segment[steps.astype(int).ravel()]
        origins = train_set.first_segments.repeat(len(_PREFIX_FRACTIONS))
        self._index = KDTree(self._build_features(origins, current_segments))
        self._destinations = self._midpoints[train_set.last_segments].repeat(len(_PREFIX_FRACTIONS))

    def predict_destination(self, prefix_segments: Array) -> complex:
        """Return the geometric median of the neighbours' destinations, as x + iy in metres."""
        ranks = list(range(1, min(_NEIGHBOUR_COUNT, len(self._destinations)) + 1))
        features = self._build_features(prefix_segments[:1], prefix_segments[-1:])
        neighbours = np.ravel(self._index.query(features, ranks)[1])
        weights = np.full(len(neighbours), 1 / len(neighbours))
        return compute_geometric_median(self._destinations[neighbours], weights)

    def _build_features(self, origins: Array, current_segments: Array) -> Floats:
        """Return rows of the origin's x and y, and the current segment's x and y."""
        points = np.column_stack([self._midpoints[origins], self._midpoints[current_segments]])
        return points.view(float)
