"""A fleet's routes as a `Problem` for the IRL methods. Its items are the network's turns."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from irl_core.models.route_choice.linear_costs import CostParameters, LinearCosts
from irl_core.problem import ActionValues, TrajectorySamples
from irl_core.solver import (
    Factors,
    Graph,
    PathSampler,
    SymbolicFactorization,
    WeightedStates,
    factorise,
    find_shortest_walk,
    read_log_weights,
)
from irl_core.training.convergence import make_convergent
from irl_core.training.loss import BARRIER_WEIGHT, RouteLikelihood, build_turn_count_matrix
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Array, Floats, Indices, Ints, compute_offsets, concatenate_ranges
from irl_core.utils.threads import get_core_count, map_in_threads

_MARGIN_NATS_PER_KM = 1.5
_UNREACHABLE_COST = 1e9


class _RouteQuery(NamedTuple):
    """One demonstration, with the solve towards its destination."""

    turns: Array
    origin: int
    goal_states: Indices
    sampler: PathSampler


class RoadProblem:
    """Implements `Problem` with the sparse solver. `indices` always select demonstrations."""

    min_cost = 0.02

    def __init__(
        self,
        linear_costs: LinearCosts,
        symbolic: SymbolicFactorization,
        routes: Routes,
        prior_mean: CostParameters,
    ) -> None:
        network = linear_costs.network
        self._network = network
        self._symbolic = symbolic
        self._routes = routes
        self.features = linear_costs.build_design_matrix()
        self.prior_mean = linear_costs.pack_parameters(prior_mean)
        self.prior_std = linear_costs.prior_precision**-0.5
        turn_lengths_m = network.segments.length[network.turn_segment]
        self.item_losses = _MARGIN_NATS_PER_KM * turn_lengths_m / 1000
        self.demonstrations = build_turn_count_matrix(network, routes)

    def compute_optimal_counts(
        self, costs: Floats, indices: Ints, margin: float = 0.0
    ) -> sparse.csr_array:
        """Return the turn counts of `find_optimal_turns`, shape (indices, turns)."""
        return self._count_turns(self.find_optimal_turns(costs, indices, margin))

    def find_optimal_turns(
        self, costs: Floats, indices: Ints, margin: float = 0.0, local: bool = False
    ) -> list[Ints]:
        """Return the turns of the cheapest route between each demonstration's ends.

        Turns off the demonstration are cheaper by `margin · item_losses`. With `local`, the route
        is instead the most probable one under a softmax over the action values at each junction.
        """
        # The solve uses the lowered costs everywhere, so it is an admissible A* heuristic.
        lowered_costs = np.maximum(costs - margin * self.item_losses, self.min_cost)
        factors = factorise(self._symbolic, lowered_costs, max_product=True)
        graph = self._build_graph(lowered_costs)

        def search_partition(partition: Ints) -> list[Ints]:
            surcharges = np.zeros(len(costs))
            walks = []
            for turns, origin, goals, sampler in self._iterate_queries(graph, factors, partition):
                surcharges[turns] = np.maximum(costs[turns] - lowered_costs[turns], 0)
                walks.append(
                    find_shortest_walk(sampler.solution, graph, origin, goals, surcharges, local)
                )
                surcharges[turns] = 0
            return walks

        results = map_in_threads(search_partition, np.array_split(indices, get_core_count()))
        return [walk for walks in results for walk in walks]

    def compute_expected_counts(self, costs: Floats, causal: bool = True) -> tuple[float, Floats]:
        """Return log Z and the expected turn counts, summed over the demonstrations.

        Both include the barrier term. Turns are deterministic, so `causal` makes no difference.
        Raises DivergenceError if `costs` define no distribution.
        """
        terms = self._likelihood.compute_partition_terms(costs, BARRIER_WEIGHT)
        return terms.value, terms.expected_counts

    def sample_trajectories(
        self, costs: Floats, indices: Ints, sample_count: int, rng: np.random.Generator
    ) -> TrajectorySamples:
        """Return each demonstration followed by `sample_count` samples between its ends."""
        costs, factors = make_convergent(self._symbolic, costs)
        walks = []
        log_partitions = []
        for query in self._iterate_queries(self._build_graph(costs), factors, indices):
            origin = WeightedStates.from_states(query.origin)
            walks.append(query.turns)
            walks.extend(query.sampler.sample_walk(origin, rng).arcs for _ in range(sample_count))
            log_partitions.append(query.sampler.compute_origin_log_weights(origin))
        counts = self._count_turns(walks)
        walk_costs = (counts @ costs).reshape(len(indices), -1)
        return TrajectorySamples(counts, -walk_costs - np.array(log_partitions))

    def compute_action_values(
        self, costs: Floats, indices: Ints, with_features: bool = False
    ) -> ActionValues:
        """Return every turn that was available at each step, with its optimal cost to go."""
        turns = self._network.turns
        factors = factorise(self._symbolic, costs, max_product=True)
        route_turns = [self._get_turns(index) for index in indices]
        driven_turns = np.concatenate(route_turns)
        states = turns.tail[driven_turns]
        action_counts = np.diff(turns.first_out)[states]
        action_offsets = compute_offsets(action_counts)
        actions = concatenate_ranges(turns.first_out[states], action_counts)
        route_ends = np.cumsum(list(map(len, route_turns)))
        route_successors = np.split(turns.head[actions], action_offsets[route_ends[:-1]])

        successor_values = []
        walk_lengths = []
        walk_turns = []
        queries = self._iterate_queries(self._build_graph(costs), factors, indices)
        for successors, query in zip(route_successors, queries, strict=True):
            successor_values.append(read_log_weights(query.sampler.solution, successors))
            if with_features:
                offsets, arcs = query.sampler.find_shortest_walks(successors)
                walk_lengths.append(np.diff(offsets))
                walk_turns.append(arcs)
        features = None
        if with_features:
            counts = self._build_rows(np.concatenate(walk_lengths), np.concatenate(walk_turns))
            features = counts @ self.features + self.features[actions]
        is_taken = actions == driven_turns.repeat(action_counts)
        costs_to_go = np.minimum(
            costs[actions] - np.concatenate(successor_values), _UNREACHABLE_COST
        )
        return ActionValues(action_offsets, is_taken.astype(float), costs_to_go, features)

    @cached_property
    def _likelihood(self) -> RouteLikelihood:
        weights = np.ones(self._routes.route_count)
        return RouteLikelihood(self._network, self._symbolic, self._routes, weights)

    def _get_turns(self, index: int) -> Array:
        offsets = self._routes.offsets
        return self._routes.turn[offsets[index] + 1 : offsets[index + 1]]

    def _build_graph(self, costs: Floats) -> Graph:
        return Graph(self._network.turns.first_out, self._network.turns.head, costs)

    def _iterate_queries(
        self, graph: Graph, factors: Factors, indices: Ints
    ) -> Iterator[_RouteQuery]:
        for index in indices:
            segments = self._routes.get_segments(index)
            goal_states = self._network.get_states(segments[-1:])[0]
            goals = WeightedStates.from_states(*goal_states)
            sampler = PathSampler(graph, self._symbolic, factors, goals)
            yield _RouteQuery(self._get_turns(index), int(segments[0]), goal_states, sampler)

    def _count_turns(self, walks: Sequence[Array]) -> sparse.csr_array:
        counts = self._build_rows(np.array(list(map(len, walks))), np.concatenate(walks))
        counts.sum_duplicates()
        return counts

    def _build_rows(self, walk_lengths: Array, turns: Array) -> sparse.csr_array:
        shape = len(walk_lengths), len(self._network.turn_segment)
        return sparse.csr_array((np.ones(len(turns)), turns, compute_offsets(walk_lengths)), shape)
