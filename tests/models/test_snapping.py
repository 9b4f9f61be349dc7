"""Snapping beside cut-off roads, and the waypoint that an error names."""

import numpy as np
import pytest

from irl_core.errors import NoRouteError, NoSegmentError
from irl_core.models.route_choice.closures import Closures, apply_closures
from irl_core.models.route_choice.distribution import RouteDistribution, snap_and_connect
from irl_core.models.route_choice.multi_leg import MultiLegDistribution
from irl_core.models.route_choice.od_batch import ODBatch
from irl_core.models.route_choice.snapping import Point
from irl_core.network.geometry import sum_along_route
from tests.support.drawing import draw_map
from tests.support.models import build_point, build_route_model

WAYPOINT_NAMES = ["origin", "via.0", "via.1", "destination"]


@pytest.fixture(scope="module")
def stub_map():
    """The stubs pq and rs are 100 m from the grid, and the island xy is over 300 m from it."""
    picture = """
        p-q   r-s

        a---b---c---d                x-y
        |   |   |   |
        e---f---g---h
    """
    ways = {name: {} for name in ["abcd", "efgh", "ae", "bf", "cg", "dh", "pq", "xy"]}
    return draw_map(picture, ways | {"rs": {"oneway": "yes"}})


@pytest.fixture(scope="module")
def model(stub_map):
    return build_route_model(stub_map.network, outlier_weight=0.3)


def build_waypoints(drawn):
    return [build_point(drawn, name) for name in ("ef", "bf", "cg", "gh")]


@pytest.mark.parametrize("index", range(4))
@pytest.mark.parametrize(("stub", "road"), [("pq", "ab"), ("rs", "bc")])
def test_point_on_a_stub_snaps_to_the_closest_usable_road(stub_map, model, stub, road, index):
    waypoints = build_waypoints(stub_map)
    waypoints[index] = build_point(stub_map, stub)
    [route] = snap_and_connect(model, waypoints, MultiLegDistribution).find_top_routes(1)
    waypoints[index] = build_point(stub_map, road, {"ab": 0.25, "bc": 0.75}[road])
    [expected] = snap_and_connect(model, waypoints, MultiLegDistribution).find_top_routes(1)
    assert route.segments.tolist() == expected.segments.tolist()
    assert (route.start, route.end) == pytest.approx((expected.start, expected.end), abs=0.5)


def test_batch_uses_a_stub_only_for_a_pair_on_it(stub_map, model):
    origins = [build_point(stub_map, "pq", 0.2)]
    destinations = [build_point(stub_map, "pq", 0.8), build_point(stub_map, "bc")]
    batch = ODBatch.from_waypoints(model, origins, destinations, np.zeros(2, int), np.arange(2))
    [(_, paths)] = batch.iterate_shortest_paths()
    network = stub_map.network
    extents = [paths.get_extent(index) for index in range(2)]
    lengths_m = [sum_along_route(network, network.segments.length, *extent) for extent in extents]
    np.testing.assert_allclose(lengths_m, [30, 140], atol=0.5)
    stub_route, main_route = (stub_map.format_route(segments) for segments, _, _ in extents)
    assert stub_route == "pq"
    assert main_route[1:] == "bc"


@pytest.mark.parametrize(("index", "name"), list(enumerate(WAYPOINT_NAMES)))
def test_error_names_the_waypoint_at_fault(stub_map, model, index, name):
    waypoints = build_waypoints(stub_map)
    road = ("ef", "bf", "cg", "gh")[index]
    closures = Closures.from_segments(
        np.array([stub_map.segment(road), stub_map.segment(road[::-1])])
    )
    [closed_model] = apply_closures([model], closures)
    with pytest.raises(NoRouteError, match=f"^{name}: a closure cuts off"):
        snap_and_connect(closed_model, waypoints, MultiLegDistribution)

    waypoints[index] = build_point(stub_map, "xy")
    with pytest.raises(NoRouteError, match=f"^{name}: no legal route"):
        snap_and_connect(model, waypoints, MultiLegDistribution)
    waypoints[index] = Point(45.1, 7.0)
    with pytest.raises(NoSegmentError, match=f"^{name}: the point is more than 300 m"):
        snap_and_connect(model, waypoints, MultiLegDistribution)


def test_error_names_either_end_of_a_single_leg(stub_map, model):
    island = build_point(stub_map, "xy")
    road = build_point(stub_map, "ef")
    with pytest.raises(NoRouteError, match=r"^origin: "):
        RouteDistribution.from_waypoints(model, island, road)
    with pytest.raises(NoRouteError, match=r"^destination: "):
        RouteDistribution.from_waypoints(model, road, island)
