"""The linear map from coefficients to the turn costs of each route."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from irl_core.solver import (
    Factors,
    Graph,
    WeightedStates,
    read_log_weights,
    solve_from_origins,
    solve_to_destinations,
)
from irl_core.training.estimation.terms import LINK_SIZE, Term, compute_attribute_values
from irl_core.training.fitter import Fitter
from irl_core.training.loss import build_turn_count_matrix
from irl_core.trips.context import TripContext
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Array, Floats, sum_by_group


class Observations(NamedTuple):
    """Routes, and what the terms need to know of their trips."""

    routes: Routes
    attributes: Floats  # shape (routes, attributes); column 0 is all ones

    def take(self, indices: Array) -> Observations:
        """Return the routes at `indices`."""
        return Observations(self.routes.take(indices), self.attributes[indices])


class Design:
    """The terms on one network.

    Coefficients are arranged as a *weight matrix* with a row for each feature, a last row for link
    size, and a column for each attribute. Its product with a route's attributes gives that route's
    feature weights.

    Attributes:
        features: The features that some term uses, but link size; shape (turns, features).
        graph: The turn graph, without costs.
    """

    def __init__(self, fitter: Fitter, terms: Sequence[Term]) -> None:
        self.fitter = fitter
        self.network = fitter.network
        self.symbolic = fitter.symbolic
        self.terms = list(terms)
        self.graph = Graph(self.network.turns.first_out, self.network.turns.head, np.empty(0))
        term_features = [term.feature for term in terms]
        self.feature_names = [name for name in fitter.feature_names if name in term_features]
        columns = [fitter.feature_names.index(name) for name in self.feature_names]
        matrix = fitter.build_feature_costs().build_design_matrix()
        self.features: sparse.csr_array = matrix[:, columns]
        self._attributes = list(dict.fromkeys([None, *(term.attribute for term in terms)]))
        self._rows = [[*self.feature_names, LINK_SIZE].index(name) for name in term_features]
        self._columns = [self._attributes.index(term.attribute) for term in terms]
        self._link_size_factors: Factors | None = None
        if LINK_SIZE in term_features:
            self._link_size_factors = fitter.build_prior_class().component.factors

    @property
    def has_link_size(self) -> bool:
        return self._link_size_factors is not None

    def build_observations(
        self, trips: Demonstrations, contexts: Sequence[TripContext]
    ) -> Observations:
        """Return the routes of `trips`. Raises InputError if a numeric attribute is missing."""
        attributes = np.ones((trips.trip_count, len(self._attributes)))
        for term, column in zip(self.terms, self._columns, strict=True):
            attributes[:, column] = compute_attribute_values(term, contexts)
        return Observations(trips.routes, attributes[trips.route_trip])

    def build_weight_matrix(self, coefficients: Floats) -> Floats:
        """Return the weight matrix, shape (features + 1, attributes)."""
        weights = np.zeros((len(self.feature_names) + 1, len(self._attributes)))
        weights[self._rows, self._columns] = coefficients
        return weights

    def select_terms(self, matrix: Floats) -> Floats:
        """Return each term's entry of a `matrix` that has the weight matrix's shape."""
        return matrix[self._rows, self._columns]

    def compute_observed_totals(self, observations: Observations) -> Floats:
        """Return each term's total along each route, shape (routes, terms)."""
        routes = observations.routes
        link_size_totals = np.zeros(routes.route_count)
        if self.has_link_size:
            for index in range(routes.route_count):
                segments = routes.get_segments(index)
                link_size_totals[index] = self.compute_link_sizes(segments, segments[1:]).sum()
        feature_totals = (build_turn_count_matrix(self.network, routes) @ self.features).toarray()
        totals = np.column_stack([feature_totals, link_size_totals])
        return totals[:, self._rows] * observations.attributes[:, self._columns]

    def compute_link_sizes(self, route_segments: Array, segments: Array) -> Floats:
        """Return the link size of each of `segments`, between the ends of one route.

        It is the expected number of times that a walk enters the segment under the prior costs.
        """
        factors = self._link_size_factors
        assert factors is not None
        origin = WeightedStates.from_states(route_segments[0])
        destination = WeightedStates.from_states(*self.network.get_states(route_segments[-1:])[0])
        forward = solve_from_origins(self.symbolic, factors, origin)
        backward = solve_to_destinations(self.symbolic, factors, destination)
        states, indices = self.network.get_states(segments)
        log_z = read_log_weights(backward, origin.state)
        log_visits = read_log_weights(forward, states) + read_log_weights(backward, states) - log_z
        entries = np.maximum(np.exp(log_visits) - (states == route_segments[0]), 0)
        return sum_by_group(indices, entries, len(segments))
