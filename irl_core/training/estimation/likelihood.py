"""The negative log-likelihood of recursive logit and its constraints, in the coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from irl_core.errors import DivergenceError
from irl_core.solver import Factors
from irl_core.training.estimation.corridors import CorridorBatch, Reference, build_corridor_batches
from irl_core.training.estimation.cycles import compute_cycle_weight, find_cheapest_cycle
from irl_core.training.estimation.design import Design, Observations
from irl_core.training.estimation.groups import (
    CostGroup,
    PartitionSums,
    build_cost_group,
    build_extreme_groups,
    group_routes,
)
from irl_core.utils.arrays import Floats
from irl_core.utils.threads import map_in_threads

MAX_EXACT_SIZE = 5_000_000  # segments times distinct sets of costs
_MAX_EXACT_GROUP_COUNT = 1000  # on a small map, each costs about a millisecond of call overhead
_BISECTION_COUNT = 5
_SAMPLE_SIZE = 1000
_SAMPLED_ROUTES_PER_TERM = 40
_SAMPLED_BATCH_COUNT = 2


class Constraint(NamedTuple):
    """The cycles through `state` must have a total weight below 1, under one group's costs."""

    group_index: int
    state: int


class ConstraintValues(NamedTuple):
    """The logarithm of each constraint's cycle weight, which is negative."""

    values: Floats
    jacobian: Floats  # shape (constraints, terms)


class Evaluation(NamedTuple):
    """The loss at `coefficients`, in nats."""

    coefficients: Floats
    value: float
    gradient: Floats
    route_losses: Floats  # −log P of each route
    constraints: ConstraintValues


@dataclass(frozen=True)
class Likelihood:
    """The loss of weighted routes. Each route is in one of `groups` or of `corridor_batches`."""

    design: Design
    observations: Observations
    observed_totals: Floats  # shape (routes, terms)
    route_weights: Floats
    groups: list[CostGroup]
    corridor_batches: list[CorridorBatch]

    def evaluate(self, coefficients: Floats, constraints: Sequence[Constraint] = ()) -> Evaluation:
        """Return the loss. Raises DivergenceError if `coefficients` define no distribution."""
        weights = self.design.build_weight_matrix(coefficients)
        values = ConstraintValues(
            np.empty(len(constraints)), np.empty((len(constraints), len(coefficients)))
        )
        sums: list[PartitionSums] = []
        for group_index, group in enumerate(self.groups):
            turn_costs, factors = group.factorise(weights)
            if len(group.route_indices):
                sums.append(group.compute_partition_sums(factors, self.route_weights))
            for row, constraint in enumerate(constraints):
                if constraint.group_index == group_index:
                    cycle = compute_cycle_weight(self.design, factors, turn_costs, constraint.state)
                    totals = group.sum_features(cycle.turn_counts, cycle.turns)
                    values.values[row] = cycle.log_weight
                    values.jacobian[row] = -self.design.select_terms(totals)
        if self.corridor_batches:
            unit_costs = np.ascontiguousarray((self.design.features @ weights[:-1]).T)
            sums += map_in_threads(
                lambda batch: batch.compute_partition_sums(weights, unit_costs, self.route_weights),
                self.corridor_batches,
            )
        route_losses = (self.observed_totals * coefficients).sum(axis=1)
        gradient = (self.observed_totals * self.route_weights[:, None]).sum(axis=0)
        for route_indices, log_partitions, expected_totals in sums:
            route_losses[route_indices] += log_partitions
            gradient -= self.design.select_terms(expected_totals)
        if not np.isfinite(route_losses).all():
            raise DivergenceError("a route's cost is beyond the solver's numerical range")
        value = float((self.route_weights * route_losses).sum())
        return Evaluation(coefficients, value, gradient, route_losses, values)

    def compute_cycle_log_weight(self, coefficients: Floats, constraint: Constraint) -> float:
        """Return the value of one constraint. Raises DivergenceError as `evaluate` does."""
        weights = self.design.build_weight_matrix(coefficients)
        turn_costs, factors = self.groups[constraint.group_index].factorise(weights)
        return compute_cycle_weight(self.design, factors, turn_costs, constraint.state).log_weight

    def find_new_constraint(
        self, feasible: Floats, infeasible: Floats, constraints: Sequence[Constraint]
    ) -> Constraint | None:
        """Return a constraint that nearly binds between two points, and is not in `constraints`."""
        for group_index, group in enumerate(self.groups):
            if self._try_factorise(group, infeasible) is not None:
                continue
            nearest_factors = None
            for _ in range(_BISECTION_COUNT):
                midpoint = (feasible + infeasible) / 2
                factors = self._try_factorise(group, midpoint)
                if factors is None:
                    infeasible = midpoint
                else:
                    feasible = midpoint
                    nearest_factors = factors
            nearest_factors = nearest_factors or self._try_factorise(group, feasible)
            assert nearest_factors is not None
            known_states = [state for index, state in constraints if index == group_index]
            state = find_cheapest_cycle(self.design, nearest_factors, known_states)
            return None if state is None else Constraint(group_index, state)
        return None

    def sample_routes(self) -> Likelihood:
        """Return an unbiased estimate of this likelihood from fewer routes, or itself.

        Routes with a rare term are sampled more often, so that every term keeps its curvature.
        """
        if self.corridor_batches:
            return self._sample_corridor_batches()
        route_count = len(self.route_weights)
        if route_count <= 2 * _SAMPLE_SIZE or self.design.has_link_size:
            return self
        has_term = self.observed_totals != 0
        term_rates = _SAMPLED_ROUTES_PER_TERM / np.maximum(has_term.sum(axis=0), 1)
        rates = np.clip((has_term * term_rates).max(axis=1), _SAMPLE_SIZE / route_count, 1)
        is_sampled = np.random.default_rng(0).random(route_count) < rates
        sample_indices = np.cumsum(is_sampled) - 1
        groups = []
        for group in self.groups:
            members = np.flatnonzero(is_sampled[group.route_indices])
            route_indices = sample_indices[group.route_indices[members]]
            groups.append(
                group._replace(route_indices=route_indices, pairs=group.pairs.take(members))
            )
        indices = np.flatnonzero(is_sampled)
        return Likelihood(
            self.design,
            self.observations.take(indices),
            self.observed_totals[indices],
            (self.route_weights / rates)[indices],
            groups,
            [],
        )

    def _sample_corridor_batches(self) -> Likelihood:
        """Return the likelihood of the first batches, which hold random corridors, or itself.

        The other routes get the weight 0, and their `route_losses` have no meaning.
        """
        if len(self.corridor_batches) <= 2 * _SAMPLED_BATCH_COUNT:
            return self
        batches = self.corridor_batches[:_SAMPLED_BATCH_COUNT]
        indices = np.concatenate([batch.route_indices for batch in batches])
        route_weights = np.zeros(len(self.route_weights))
        route_weights[indices] = self.route_weights[indices] * len(route_weights) / len(indices)
        return replace(self, route_weights=route_weights, corridor_batches=batches)

    def _try_factorise(self, group: CostGroup, coefficients: Floats) -> Factors | None:
        try:
            return group.factorise(self.design.build_weight_matrix(coefficients))[1]
        except DivergenceError:
            return None


def needs_corridors(design: Design, observations: Observations) -> bool:
    """Return whether the routes have too many distinct sets of costs for the exact likelihood."""
    attributes = observations.attributes
    if not design.has_link_size and np.isin(attributes, (0, 1)).all():
        return False
    group_count = len(group_routes(observations, by_ends=design.has_link_size))
    return group_count > min(MAX_EXACT_SIZE / design.network.segment_count, _MAX_EXACT_GROUP_COUNT)


def build_likelihood(
    design: Design, observations: Observations, references: Sequence[Reference] = ()
) -> Likelihood:
    """Return the exact likelihood or, given `references`, that in their corridors.

    Raises:
        TooBigError: The corridors are too large.
    """
    if not references:
        route_groups = group_routes(observations, by_ends=design.has_link_size)
        groups = [build_cost_group(design, observations, indices) for indices in route_groups]
        batches = []
    else:
        groups = build_extreme_groups(design, observations.attributes)
        route_groups = group_routes(observations, by_ends=True)
        batches = build_corridor_batches(design, observations, route_groups, references)
    observed_totals = design.compute_observed_totals(observations)
    route_weights = np.ones(len(observed_totals))
    return Likelihood(design, observations, observed_totals, route_weights, groups, batches)
