"""The block elimination against a dense solve, and its effect on the optimiser."""

import numpy as np
import pytest

from irl_core.optimization.lbfgs import run_preconditioned_lbfgs
from irl_core.optimization.preconditioner import compute_diagonal_scale
from irl_core.training import flow_preconditioner
from irl_core.training.fitter import Fitter
from irl_core.training.flow_preconditioner import FlowPreconditioner
from irl_core.training.loss import NegativeLogPosterior, RouteLikelihood, fit_parameters
from irl_core.utils.progress import ignore_progress
from tests.support.drawing import draw_map
from tests.support.fleets import sample_true_routes

GRID = """
    a---b---c
    |   |   |
    d---e---f
"""


def build_dense_hessian(linear_costs, turn_flows, is_coupled):
    """Return the Schur complement of the potentials in the resistor network's energy."""
    network = linear_costs.network
    conductances = flow_preconditioner._compute_conductances(network, turn_flows)
    states = np.eye(network.state_count)
    differences = states[network.turns.head] - states[network.turns.tail]
    design = np.hstack([linear_costs.build_design_matrix().toarray(), differences])
    ridge = np.full(network.state_count, flow_preconditioner._POTENTIAL_RIDGE)
    diagonal = np.append(linear_costs.prior_precision, ridge)
    diagonal += (conductances * ~is_coupled) @ design**2
    energy = (design.T * (conductances * is_coupled)) @ design + np.diag(diagonal)
    parameter_count = len(linear_costs.prior_mean)
    return np.linalg.inv(np.linalg.inv(energy)[:parameter_count, :parameter_count])


@pytest.mark.parametrize("has_offsets", [False, True])
@pytest.mark.parametrize("max_coupled_turns", [0, 12, 1000])
def test_the_solution_equals_that_of_a_dense_solve(has_offsets, max_coupled_turns, monkeypatch):
    monkeypatch.setattr(flow_preconditioner, "_MAX_COUPLED_TURNS", max_coupled_turns)
    network = draw_map(GRID, ["abc", "def", "ad", "be", "cf"]).network
    fitter = Fitter.from_network(network, ignore_progress)
    linear_costs = fitter.build_offset_costs(2) if has_offsets else fitter.build_feature_costs()
    rng = np.random.default_rng(0)
    turn_flows = rng.uniform(1, 50, len(network.turn_segment))
    is_coupled = np.argsort(np.argsort(-turn_flows)) < max_coupled_turns
    gradient = rng.normal(size=len(linear_costs.prior_mean))
    expected = np.linalg.solve(build_dense_hessian(linear_costs, turn_flows, is_coupled), gradient)
    solution = FlowPreconditioner(linear_costs, turn_flows).solve(gradient)
    np.testing.assert_allclose(solution, expected, atol=1e-6)


def test_five_steps_gain_more_than_ten_with_a_diagonal_preconditioner(town, reference_model):
    fitter = Fitter(town, reference_model.symbolic, ignore_progress)
    linear_costs = fitter.build_offset_costs(2)
    routes = sample_true_routes(reference_model, 1000)
    likelihood = RouteLikelihood(town, fitter.symbolic, routes, np.ones(routes.route_count))
    objective = NegativeLogPosterior(linear_costs, likelihood)
    start = fitter.build_prior_parameters().to_vector()
    squared_totals = linear_costs.compute_feature_totals(likelihood.observed_counts, power=2)
    scale = compute_diagonal_scale(squared_totals, linear_costs.prior_precision)
    diagonal = run_preconditioned_lbfgs(
        objective.compute_loss, start, scale, tolerance=0, max_steps=10
    )
    result = fit_parameters(objective, start, tolerance=0, max_steps=5)
    assert objective.compute_loss(result.parameters)[0] < diagonal.losses[-1]
