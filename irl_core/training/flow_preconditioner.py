"""A preconditioner for the route likelihood, from a graph Laplacian weighted by the turn flows.

The Hessian in the turn costs is the covariance of the turn counts, given the routes' ends. It is
far from diagonal. Adding `v[head] − v[tail]` to every cost changes no probability, for any
potential `v`, and the costs along a street act only through their sum. Both hold exactly in

    cᵀ H c ≈ min over v of Σ g[t] · (c[t] + v[head[t]] − v[tail[t]])²,

the energy of a resistor network. The conductance of a turn with the flow `f` and the probability
`p` at its tail is proportional to `f / (1 − p)`, as for the counts of a Markov chain.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from irl_core.models.route_choice.linear_costs import CostParameters, LinearCosts
from irl_core.network.network import Network
from irl_core.utils.arrays import Array, Floats, Ints, sum_by_group

_CONDUCTANCE_FACTOR = 0.3
_PROBABILITY_MARGIN = 0.05  # added to `1 − p`, which bounds the conductance of a forced turn
# Other turns contribute only to the diagonal, which bounds the cost of the sparse factorisation.
_MIN_COUPLED_FLOW = 0.05
_MAX_COUPLED_TURNS = 100_000
_POTENTIAL_RIDGE = 1e-6  # removes the Laplacian's null space of constant potentials


class FlowPreconditioner:
    """Solves with the approximate Hessian plus the prior's precision, by block elimination.

    The unknowns are the parameters of a `LinearCosts` and the potentials. Turn offsets form a
    diagonal block and are eliminated first. Segment offsets and potentials form a sparse block.
    The feature weights are left with a small dense Schur complement.
    """

    def __init__(self, linear_costs: LinearCosts, turn_flows: Floats) -> None:
        """`turn_flows`, shape (turns,), holds the non-negative count of each turn."""
        network = linear_costs.network
        self._linear_costs = linear_costs
        conductances = _compute_conductances(network, turn_flows)
        self._turns = _select_coupled_turns(turn_flows)
        coupled_conductances = conductances[self._turns]
        conductances[self._turns] = 0
        self._diagonal = linear_costs.prior_precision + linear_costs.compute_feature_totals(
            conductances, power=2
        )
        # Without offsets, their variances are 0, which holds them fixed.
        variances = linear_costs.unpack_parameters(1 / self._diagonal)
        turn_variances = variances.turn_offsets[self._turns]
        # Eliminating a turn's offset puts its variance in series with the turn's resistance.
        self._conductances = 1 / (1 / coupled_conductances + turn_variances)
        self._turn_fractions = self._conductances * turn_variances

        self._segments = np.unique(network.turn_segment[self._turns])
        self._segments = self._segments[variances.segment_offsets[self._segments] > 0]
        self._incidence, potential_diagonal = _build_incidence_matrix(
            network, self._turns, self._segments, conductances
        )
        self._features = linear_costs.build_feature_rows(self._turns)
        self._factorise_blocks(
            np.concatenate([1 / variances.segment_offsets[self._segments], potential_diagonal]),
            1 / variances.feature_weights,
        )

    def solve(self, gradient: Floats) -> Floats:
        """Return the approximate inverse Hessian times `gradient`, both of shape (parameters,)."""
        solution = gradient / self._diagonal
        result = self._linear_costs.unpack_parameters(solution)
        rhs = self._linear_costs.unpack_parameters(gradient)
        feature_step, sparse_step = self._solve_blocks(rhs)
        cost_changes = self._incidence @ sparse_step + self._features @ feature_step
        result.feature_weights[:] = feature_step
        result.segment_offsets[self._segments] = sparse_step[: len(self._segments)]
        result.turn_offsets[self._turns] *= 1 - self._turn_fractions
        result.turn_offsets[self._turns] -= self._turn_fractions * cost_changes
        return solution

    def _factorise_blocks(self, sparse_diagonal: Floats, feature_diagonal: Floats) -> None:
        weighted_incidence = self._incidence.T * self._conductances
        sparse_block = weighted_incidence @ self._incidence + sparse.diags_array(sparse_diagonal)
        self._sparse_factors = splu(
            sparse_block.tocsc(),
            permc_spec="MMD_AT_PLUS_A",
            diag_pivot_thresh=0,  # the block is symmetric positive definite
            options={"SymmetricMode": True},
        )
        coupling = weighted_incidence @ self._features
        self._solved_coupling = self._sparse_factors.solve(coupling.toarray(order="F"))
        feature_block = ((self._features.T * self._conductances) @ self._features).toarray()
        schur_complement = feature_block - coupling.T @ self._solved_coupling
        self._schur_complement = schur_complement + np.diag(feature_diagonal)

    def _solve_blocks(self, rhs: CostParameters) -> tuple[Floats, Floats]:
        """Return the steps of the feature weights, and of the segment offsets and potentials."""
        eliminated = self._turn_fractions * rhs.turn_offsets[self._turns]
        sparse_rhs = -(self._incidence.T @ eliminated)
        sparse_rhs[: len(self._segments)] += rhs.segment_offsets[self._segments]
        feature_rhs = rhs.feature_weights - self._features.T @ eliminated
        # `einsum` avoids BLAS, whose idle threads would spin on the cores that the loss needs.
        feature_rhs -= np.einsum("ij,i", self._solved_coupling, sparse_rhs)
        feature_step = np.linalg.solve(self._schur_complement, feature_rhs)
        sparse_step = self._sparse_factors.solve(sparse_rhs)
        sparse_step -= np.einsum("ij,j", self._solved_coupling, feature_step)
        return feature_step, sparse_step


def _compute_conductances(network: Network, turn_flows: Floats) -> Floats:
    tails = network.turns.tail
    state_flows = sum_by_group(tails, turn_flows, network.state_count)
    probabilities = turn_flows / np.maximum(state_flows[tails], np.finfo(float).tiny)
    return np.asarray(_CONDUCTANCE_FACTOR * turn_flows / (1 - probabilities + _PROBABILITY_MARGIN))


def _select_coupled_turns(turn_flows: Floats) -> Ints:
    turns = np.flatnonzero(turn_flows > _MIN_COUPLED_FLOW)
    return np.sort(turns[np.argsort(-turn_flows[turns], kind="stable")[:_MAX_COUPLED_TURNS]])


def _build_incidence_matrix(
    network: Network, turns: Ints, segments: Array, other_conductances: Floats
) -> tuple[sparse.csr_array, Floats]:
    """Return the map from the offsets of `segments` and the potentials to the costs of `turns`.

    The second result is each potential's diagonal entry from the turns outside `turns`, whose
    conductances are `other_conductances`.
    """
    tails = network.turns.tail
    heads = network.turns.head
    states = np.union1d(tails[turns], heads[turns])

    def build_indicator(columns: Array, column_count: int) -> sparse.csr_array:
        entries = np.ones(len(turns)), columns[turns], np.arange(len(turns) + 1)
        return sparse.csr_array(entries, (len(turns), column_count))

    entered = build_indicator(network.turn_segment, network.segment_count)
    state_count = network.state_count
    differences = build_indicator(heads, state_count) - build_indicator(tails, state_count)
    diagonal = sum_by_group(tails, other_conductances, state_count)
    diagonal += sum_by_group(heads, other_conductances, state_count)
    incidence = sparse.hstack([entered[:, segments], differences[:, states]], format="csr")
    return incidence, diagonal[states] + _POTENTIAL_RIDGE
