"""Costs that are linear in their parameters: feature weights, and offsets for parts of the map."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import scipy  # it imports `scipy.sparse` on first use, which a loaded model never needs

from irl_core.network.features import (
    Costs,
    Feature,
    compute_segment_features,
    compute_turn_features,
)
from irl_core.network.network import Network
from irl_core.utils.arrays import Floats, Ints, compute_offsets, sum_by_group
from irl_core.utils.hashing import hash_rows, hash_text

_SEGMENT_FEATURE_PRECISION = 0.5
_TURN_FEATURE_PRECISION = 2.0


class CostParameters(NamedTuple):
    """The parameters of one set of costs, in nats."""

    feature_weights: Floats  # in the order of `get_feature_names`
    segment_offsets: Floats
    turn_offsets: Floats

    @classmethod
    def from_weights(cls, network: Network, feature_weights: Floats) -> Self:
        """Return `feature_weights` with offsets of zero."""
        turn_count = len(network.turn_segment)
        return cls(feature_weights, np.zeros(network.segment_count), np.zeros(turn_count))

    @classmethod
    def from_vector(cls, network: Network, vector: Floats) -> Self:
        """The inverse of `to_vector`."""
        turn_start = len(vector) - len(network.turn_segment)
        return cls(*np.split(vector, [turn_start - network.segment_count, turn_start]))

    def to_vector(self) -> Floats:
        """Return all parameters in one array, in the order of `compute_parameter_keys`."""
        return np.concatenate(self)


class CostTerm(NamedTuple):
    """A block of parameters with independent Gaussian priors."""

    on_turns: bool
    matrix: (
        Any  # a `csr_array`, with a row for each segment or turn and a column for each parameter
    )
    prior_mean: Floats
    prior_precision: float


def build_feature_terms(network: Network) -> list[CostTerm]:
    """Return the terms for the segment features and the turn features of `network`."""
    return [
        _build_feature_term(False, compute_segment_features(network), _SEGMENT_FEATURE_PRECISION),
        _build_feature_term(True, compute_turn_features(network), _TURN_FEATURE_PRECISION),
    ]


def _build_feature_term(on_turns: bool, features: Iterable[Feature], precision: float) -> CostTerm:
    columns = []
    prior_means = []
    for feature in features:
        columns.append(scipy.sparse.csc_array(feature.values[:, None], dtype=float))
        prior_means.append(feature.prior_mean)
    matrix = scipy.sparse.hstack(columns).tocsr()
    return CostTerm(on_turns, matrix, np.array(prior_means, float), precision)


def build_offset_terms(network: Network, precision: float) -> list[CostTerm]:
    """Return the terms for an offset on each segment and on each turn, with a prior mean of 0."""
    return [
        CostTerm(
            on_turns,
            scipy.sparse.eye_array(row_count, format="csr"),
            np.zeros(row_count),
            precision,
        )
        for on_turns, row_count in (
            (False, network.segment_count),
            (True, len(network.turn_segment)),
        )
    ]


def compute_parameter_keys(network: Network, feature_names: Sequence[str]) -> Ints:
    """Return a key for each feature weight, segment offset and turn offset, valid on any map."""
    segment_keys = network.segment_keys
    turn_keys = hash_rows(
        segment_keys[network.turn_from_segment], segment_keys[network.turn_segment]
    )
    return np.concatenate([list(map(hash_text, feature_names)), segment_keys, turn_keys])


class LinearCosts:
    """The linear map from an optimiser's parameter vector to costs, with its Gaussian prior.

    The vector holds the feature weights, followed by the offsets if there are `offset_terms`.
    """

    def __init__(
        self,
        network: Network,
        feature_terms: Sequence[CostTerm],
        offset_terms: Sequence[CostTerm] = (),
    ) -> None:
        self.network = network
        self.has_offsets = bool(offset_terms)
        self._feature_terms = feature_terms
        self._terms = [*feature_terms, *offset_terms]
        parameter_counts = [len(term.prior_mean) for term in self._terms]
        self._slices = [slice(*bounds) for bounds in pairwise(compute_offsets(parameter_counts))]
        self.prior_mean: Floats = np.concatenate([term.prior_mean for term in self._terms])
        self.prior_precision: Floats = np.repeat(
            [float(term.prior_precision) for term in self._terms], parameter_counts
        )

    def pack_parameters(self, parameters: CostParameters) -> Floats:
        """Return the vector for `parameters`, without the offsets if this map has none."""
        return parameters.to_vector() if self.has_offsets else parameters.feature_weights

    def unpack_parameters(self, vector: Floats) -> CostParameters:
        """The inverse of `pack_parameters`. The result's arrays are views of `vector`."""
        if self.has_offsets:
            return CostParameters.from_vector(self.network, vector)
        return CostParameters.from_weights(self.network, vector)

    def compute_costs(self, vector: Floats) -> Costs:
        """Return the cost of each segment and each turn, in nats."""
        segment_costs = np.zeros(self.network.segment_count)
        turn_costs = np.zeros(len(self.network.turn_segment))
        for term, columns in zip(self._terms, self._slices, strict=True):
            costs = turn_costs if term.on_turns else segment_costs
            costs += term.matrix @ vector[columns]
        turn_costs += segment_costs[self.network.turn_segment]
        return Costs(segment_costs, turn_costs)

    def compute_feature_totals(self, turn_counts: Floats, power: int = 1) -> Floats:
        """Return the sum of each parameter's feature, raised to `power`, over `turn_counts`."""
        network = self.network
        segment_counts = sum_by_group(network.turn_segment, turn_counts, network.segment_count)
        totals = []
        for term in self._terms:
            matrix = term.matrix if power == 1 else term.matrix.power(power)
            totals.append(matrix.T @ (turn_counts if term.on_turns else segment_counts))
        return np.concatenate(totals)

    def build_feature_rows(self, turns: Ints) -> scipy.sparse.csr_array:
        """Return the features of `turns`, shape (len(turns), feature weights)."""
        segments = self.network.turn_segment[turns]
        blocks = [term.matrix[turns if term.on_turns else segments] for term in self._feature_terms]
        return scipy.sparse.hstack(blocks, format="csr")

    def build_design_matrix(self) -> scipy.sparse.csr_array:
        """Return the map to turn costs as a matrix of shape (turns, parameters)."""
        blocks = [
            term.matrix if term.on_turns else term.matrix[self.network.turn_segment]
            for term in self._terms
        ]
        return scipy.sparse.hstack(blocks, format="csr")
