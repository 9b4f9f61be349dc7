"""The IRL methods on road networks."""

import json
import subprocess
import sys

import numpy as np
import pytest

import routecast
from irl_core.errors import InputError
from irl_core.methods.registry import METHODS
from irl_core.models.route_choice.distribution import RouteDistribution
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.network.components import find_main_component_segments
from irl_core.problem import sum_counts
from irl_core.training.fitter import Fitter
from irl_core.training.other_methods import build_road_problem, run_method
from irl_core.trips.routes import Routes
from irl_core.utils.progress import ignore_progress
from routecast.workflows.simulate import get_demo_map_path
from tests.support import oracles
from tests.support.drawing import draw_map
from tests.support.fleets import simulate_fleet_trips, write_trips
from tests.support.models import build_route

PICTURE = """
    a-------b-------c----------d
    |       |       |          |
    |       |       |          |
    e-------f-------g----------h
    |       |       |          |
    i-------j-------k----------l
    |       |       |          |
    |       |       |          |
    m-------n-------o----------p
"""
MAIN_ROAD = {"highway": "primary", "maxspeed": "70"}
WAYS = {
    "abcd": {},
    "efgh": MAIN_ROAD,
    "ijkl": {},
    "mnop": {},
    "aeim": {},
    "bfjn": MAIN_ROAD,
    "cgko": {},
    "dhlp": {},
}
TRUE_WEIGHTS = {"primary": 8.0, "left": 2.0}


@pytest.fixture(scope="module")
def fleet():
    """The fitter, routes and true turn costs of drivers who, unlike the prior, avoid main roads."""
    network = draw_map(PICTURE, WAYS).network
    fitter = Fitter.from_network(network, ignore_progress)
    rng = np.random.default_rng(0)
    component = fitter.build_prior_class(TRUE_WEIGHTS).component
    model = RouteModel(network, fitter.symbolic, (component,))
    routes = []
    for origin, destination in rng.choice(find_main_component_segments(network), (120, 2)).tolist():
        if origin != destination:
            [route] = RouteDistribution.from_waypoints(model, origin, destination).sample_routes(
                1, rng
            )
            routes.append(build_route(network, route.segments))
    return fitter, Routes.concatenate(routes), component.costs.turn


@pytest.mark.parametrize("name", METHODS)
def test_every_method_halves_the_regret_of_the_prior(fleet, name):
    fitter, routes, true_costs = fleet
    problem = build_road_problem(fitter, routes)
    learned = run_method(fitter, routes, name, np.random.default_rng(0))

    def compute_true_cost(planning_costs):
        counts = problem.compute_optimal_counts(planning_costs, np.arange(routes.route_count))
        return sum_counts(counts) @ true_costs

    optimum = compute_true_cost(true_costs)
    prior_regret = compute_true_cost(problem.features @ problem.prior_mean) - optimum
    assert compute_true_cost(learned.costs) - optimum < 0.5 * prior_regret
    assert learned.probability == "global" or learned.costs.min() > 0


def test_plans_and_action_values_agree_with_enumerated_walks(fleet):
    fitter, routes, costs = fleet
    problem = build_road_problem(fitter, routes)
    turns = fitter.network.turns
    true_weights = fitter.build_prior_class(TRUE_WEIGHTS).parameters.feature_weights
    for route in np.argsort(routes.compute_costs(costs))[20:30]:
        origin, goal = routes.get_segments(route)[[0, -1]]
        indices = np.array([route])
        driven_counts = problem.demonstrations[indices].toarray()[0]
        max_cost = driven_counts @ costs + 4
        walks = list(
            map(
                list, oracles.enumerate_walks(turns.tail, turns.head, costs, origin, goal, max_cost)
            )
        )
        augmented_costs = costs - 2 * problem.item_losses * (driven_counts == 0)
        planned_cost = (
            sum_counts(problem.compute_optimal_counts(costs, indices, 2)) @ augmented_costs
        )
        assert planned_cost == pytest.approx(min(augmented_costs[walk].sum() for walk in walks))

        cost_to_go = np.where(np.arange(fitter.network.state_count) == goal, 0, np.inf)
        for _ in range(len(cost_to_go)):  # Bellman-Ford
            np.minimum.at(cost_to_go, turns.tail, costs + cost_to_go[turns.head])
        action_weights = np.exp(-costs - cost_to_go[turns.head])
        log_policy = np.log(action_weights / np.bincount(turns.tail, action_weights)[turns.tail])
        action_values = problem.compute_action_values(costs, indices, with_features=True)
        assert action_values.compute_log_likelihood() == pytest.approx(driven_counts @ log_policy)
        np.testing.assert_allclose(action_values.features @ true_weights, action_values.cost)
        [best_walk] = problem.find_optimal_turns(costs, indices, local=True)
        assert log_policy[best_walk].sum() >= max(log_policy[walk].sum() for walk in walks) - 1e-9


@pytest.fixture(scope="module")
def trips_path(reference_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("trips") / "trips.csv"
    return write_trips(path, simulate_fleet_trips(reference_model, 120, 0))


@pytest.mark.parametrize("name", ["linear-program", "guided-cost"])
def test_the_model_of_another_method_is_stored_and_served(town, trips_path, name):
    model = routecast.train(town, trips_path, method=name)
    segments = model.match(model.example())["pieces"][0]["segments"]
    [route] = model.routes({"segment": segments[0]}, {"segment": segments[-1]})["routes"]
    likelihood = model.likelihood(segments=route["segments"])
    assert likelihood["log_probability"] == pytest.approx(route["log_probability"])
    assert model.record["method"] == name
    assert model.record["held_out"]["log_probability"] > -6


def test_compare_reports_a_probability_only_where_there_is_one(run, trips_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.tree", None)
    methods = "--method maxent --method apprenticeship --method relative-entropy --method learch"
    output = run(f"compare --map {get_demo_map_path()} --trips {trips_path} {methods} --json")
    rows = {row["method"]: row for row in json.loads(output)["methods"]}
    probabilistic_methods = [name for name, row in rows.items() if row["log_probability"]]
    assert probabilistic_methods == ["maxent", "maxent, features only", "relative-entropy"]
    assert rows["maxent"]["match"] > rows["time-based"]["match"]
    assert "pip install scikit-learn" in rows["learch"]["error"]
    with pytest.raises(InputError, match="no method 'gail'; there are maxent"):
        routecast.train("missing.osm", trips_path, method="gail")


@pytest.mark.parametrize(
    ("module", "forbidden_modules"),
    [
        (
            "routecast.service.app",
            ["irl_core.finite", "irl_core.problem", "jax", "distributed", "polars"],
        ),
        ("routecast.cli", ["numpy"]),
    ],
)
def test_entry_points_do_not_import_heavy_modules(module, forbidden_modules):
    code = f"import sys, {module}; assert not sys.modules.keys() & {forbidden_modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
