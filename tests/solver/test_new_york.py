import numpy as np
import pytest

from irl_core.models.route_choice.distribution import RouteDistribution
from irl_core.network.components import find_main_component_segments
from irl_core.network.readers.load import load_network
from routecast.workflows.simulate import build_reference_model
from tests.support import oracles
from tests.support.models import build_route, compute_route_likelihood
from tests.support.shared_data import DATA, needs_shared


@needs_shared
def test_a_trip_across_new_york_agrees_with_the_log_space_oracle(full):
    if not full:
        pytest.skip("the oracle takes a minute; use --full")
    network = load_network(DATA / "maps" / "new-york-dimacs.osm.pbf")
    model = build_reference_model(network)
    segments = find_main_component_segments(network)
    north_east_coordinate = np.sum(network.midpoints, axis=0)[segments]
    origin = int(segments[north_east_coordinate.argmin()])
    destination = int(segments[north_east_coordinate.argmax()])
    distribution = RouteDistribution.from_waypoints(model, origin, destination)
    [sample] = distribution.sample_routes(1, np.random.default_rng(0))
    route = build_route(network, sample.segments)

    turns = network.turns
    expected_log_z = oracles.run_backward_pass(
        network.state_count, turns.tail, turns.head, model.costs.turn, destination
    )[origin]
    assert network.segments.length[sample.segments].sum() > 90_000
    assert expected_log_z < -800  # float64 underflows at exp(-745)
    assert model.compute_log_partitions(route)[0, 0] == pytest.approx(expected_log_z, abs=1e-9)
    log_probability = compute_route_likelihood(model, route).log_probability
    route_cost = route.compute_costs(model.costs.turn)[0]
    assert log_probability == pytest.approx(-route_cost - expected_log_z, abs=1e-9)
