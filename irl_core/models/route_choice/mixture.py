"""The route choice model: a finite mixture of recursive logit models."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from irl_core.network.features import Costs
from irl_core.network.network import Network
from irl_core.solver import (
    Factors,
    Graph,
    PathSampler,
    SymbolicFactorization,
    WeightedStates,
    compute_log_partitions,
    factorise,
)
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Array, Bools, Floats


class Component(NamedTuple):
    """A recursive logit model, P(route) ∝ exp(−cost), with its precomputed factorisations."""

    costs: Costs
    factors: Factors  # sum-product
    shortest_path_factors: Factors  # max-product


def factorise_component(symbolic: SymbolicFactorization, costs: Costs) -> Component:
    """Return the component with `costs`. Raises DivergenceError if they define no distribution."""
    return Component(
        costs, factorise(symbolic, costs.turn), factorise(symbolic, costs.turn, max_product=True)
    )


@dataclass(frozen=True)
class RouteModel:
    """A mixture whose first component is the main one. Any other models outlier routes.

    Costs are in nats. A method's result has one row for each component unless it says otherwise.
    """

    network: Network
    symbolic: SymbolicFactorization
    components: tuple[Component, ...]
    mixture_weights: tuple[float, ...] = (1.0,)
    closed: Bools | None = None  # by segment
    without_closures: RouteModel | None = None  # None if this model has no closures

    @property
    def costs(self) -> Costs:
        """The costs of the main component."""
        return self.components[0].costs

    def get_turn_costs(self, turns: Array) -> Floats:
        """Return the cost of each of `turns`, including the segment that it enters."""
        return np.array([component.costs.turn[turns] for component in self.components])

    def compute_route_costs(self, routes: Routes) -> Floats:
        """Return the cost of each route, excluding its first segment."""
        return np.array(
            [routes.compute_costs(component.costs.turn) for component in self.components]
        )

    def compute_remaining_costs(self, segments: Array, offset_m: Floats) -> Floats:
        """Return the cost of each of `segments` from `offset_m` to its end."""
        fraction = 1 - offset_m / np.maximum(self.network.segments.length[segments], 1e-9)
        return np.array(
            [component.costs.segment[segments] * fraction for component in self.components]
        )

    def get_graph(self, component_index: int) -> Graph:
        """Return the turn graph with one component's costs."""
        turns = self.network.turns
        return Graph(turns.first_out, turns.head, self.components[component_index].costs.turn)

    def build_path_sampler(
        self, component_index: int, destinations: WeightedStates, *, max_product: bool
    ) -> PathSampler:
        """Return one component's sampler of walks, or with `max_product` of shortest walks."""
        component = self.components[component_index]
        factors = component.shortest_path_factors if max_product else component.factors
        return PathSampler(self.get_graph(component_index), self.symbolic, factors, destinations)

    def combine_log_joints(self, costs: Floats, log_z: Floats) -> Floats:
        """Return log P(component, route) = log(mixture weight) − `costs` − `log_z`."""
        return np.asarray((np.log(self.mixture_weights) - (costs + log_z).T).T)

    def compute_log_partitions(self, routes: Routes) -> Floats:
        """Return log Z between the first and last segment of each route."""
        pairs = routes.build_od_pairs(self.network)
        return np.array(
            [
                compute_log_partitions(self.symbolic, component.factors, pairs)
                for component in self.components
            ]
        )

    def compute_log_joints(self, routes: Routes) -> Floats:
        """Return log P(component, route | its first and last segment) for each route."""
        return self.combine_log_joints(
            self.compute_route_costs(routes), self.compute_log_partitions(routes)
        )

    def compute_log_probabilities(self, routes: Routes) -> Floats:
        """Return log P(route | its first and last segment), shape (route_count,)."""
        return log_sum_exp(self.compute_log_joints(routes))


def log_sum_exp(log_values: Floats) -> Floats:
    """Return log(sum(exp(log_values))) over the first axis, or −inf if that axis is empty."""
    return np.asarray(np.logaddexp.reduce(log_values, axis=0, initial=-np.inf))
