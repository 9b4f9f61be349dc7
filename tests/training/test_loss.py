"""The training objective, its optimiser, and the recovery of known weights."""

import numpy as np
import pytest

from irl_core.errors import DivergenceError
from irl_core.network.readers.load import load_network
from irl_core.optimization.lbfgs import get_infeasible_loss, run_lbfgs
from irl_core.simulation import TRUE_WEIGHTS
from irl_core.solver import factorise
from irl_core.training.convergence import make_convergent, raise_until_convergent
from irl_core.training.fitter import Fitter
from irl_core.training.loss import NegativeLogPosterior, RouteLikelihood, fit_parameters
from irl_core.utils.progress import ignore_progress
from routecast.workflows.simulate import simulate_trips
from tests.support.fleets import sample_true_routes, train_on_trips
from tests.support.shared_data import DATA, needs_shared


@pytest.fixture(scope="module")
def fitter(town, reference_model):
    return Fitter(town, reference_model.symbolic, ignore_progress)


def test_the_loss_is_the_weighted_negative_log_probability(town, reference_model):
    routes = sample_true_routes(reference_model, 40)
    weights = np.random.default_rng(0).random(40)
    likelihood = RouteLikelihood(town, reference_model.symbolic, routes, weights)
    expected = -weights @ reference_model.compute_log_probabilities(routes)
    assert likelihood.compute_loss(reference_model.costs.turn, 0.0).value == pytest.approx(expected)


def test_the_gradient_matches_finite_differences(town, fitter, reference_model):
    rng = np.random.default_rng(0)
    routes = sample_true_routes(reference_model, 40)
    likelihood = RouteLikelihood(town, fitter.symbolic, routes, rng.random(40))
    compute_loss = NegativeLogPosterior(fitter.build_offset_costs(2), likelihood).compute_loss
    vector = fitter.build_prior_class().parameters.to_vector()
    vector += rng.normal(0, 0.02, len(vector))
    gradient = compute_loss(vector)[1]
    for step in rng.normal(0, 1e-5, (5, len(vector))):
        difference = compute_loss(vector + step)[0] - compute_loss(vector - step)[0]
        assert difference == pytest.approx(2 * gradient @ step, rel=1e-4)
    assert compute_loss(np.zeros_like(vector))[0] == np.inf


def test_costs_are_raised_only_if_they_diverge(reference_model):
    symbolic = reference_model.symbolic
    feasible_costs = reference_model.costs.turn
    np.testing.assert_array_equal(make_convergent(symbolic, feasible_costs)[0], feasible_costs)
    raised_costs, _ = make_convergent(symbolic, np.zeros_like(feasible_costs))
    assert 0 < raised_costs.min() < 3
    with pytest.raises(DivergenceError):
        raise_until_convergent(lambda _: factorise(symbolic, np.zeros_like(feasible_costs)))


def test_known_weights_are_recovered_from_simulated_routes(town, fitter, reference_model):
    linear_costs = fitter.build_feature_costs()
    routes = sample_true_routes(reference_model, 4000)
    likelihood = RouteLikelihood(town, fitter.symbolic, routes, np.ones(routes.route_count))
    start = fitter.build_prior_class().parameters.feature_weights
    result = fit_parameters(NegativeLogPosterior(linear_costs, likelihood), start)
    weights = dict(zip(fitter.feature_names, result.parameters, strict=True))
    assert result.converged
    for name in ("left", "right", "signals"):
        assert weights[name] == pytest.approx(TRUE_WEIGHTS[name], abs=0.1)
    # Length, time and road classes are nearly collinear, so only their sum is tested.
    learned_costs = routes.compute_costs(linear_costs.compute_costs(result.parameters).turn)
    ratios = learned_costs / routes.compute_costs(reference_model.costs.turn)
    np.testing.assert_allclose(np.quantile(ratios, [0.05, 0.95]), 1, atol=0.08)


def test_the_pipeline_recovers_known_weights_from_noisy_fixes(town_model, reference_model):
    weights = {row["feature"]: row["nats"] for row in town_model.record["weights"]}
    assert weights["left"] - weights["right"] == pytest.approx(1.0, abs=0.35)
    routes = sample_true_routes(reference_model, 500, seed=9)
    score = town_model.route_choice.base_model.compute_log_probabilities(routes).mean()
    assert score > reference_model.compute_log_probabilities(routes).mean() - 0.15


def test_lbfgs_backtracks_from_infeasible_steps_and_reports_its_step_limit():
    def compute_loss(vector):
        if (vector <= 0).any():
            return get_infeasible_loss(vector)
        return float((50 * vector - 0.1 * np.log(vector)).sum()), 50 - 0.1 / vector

    start = np.array([1.0, 3.0])
    result = run_lbfgs(compute_loss, start, tolerance=1e-12, max_steps=200)
    assert result.converged
    np.testing.assert_allclose(result.parameters, 0.002, rtol=1e-3)
    assert not run_lbfgs(compute_loss, start, tolerance=1e-12, max_steps=3).converged


@needs_shared
@pytest.mark.parametrize("name", ["moscow.osm.gz", "singapore-bayfront.osm.pbf", "newport.osm.pbf"])
def test_default_training_converges_on_real_maps(name):
    network = load_network(DATA / "maps" / name)
    record = train_on_trips(network, simulate_trips(network, 150, seed=0).trips).record
    assert record["converged"]
    assert record["held_out"]["match"] > 70
