"""Gates and fixed barriers, from tags to matching, training and routing."""

import numpy as np
import polars as pl
import pytest
import shapely

import routecast
from irl_core.network.features import compute_turn_features
from irl_core.network.tags.nodes import Barrier, classify_barrier
from tests.support.drawing import draw_map, to_lat_lon

# A straight road with a bollard at x and a wall at y, each with a 200 m longer way round
PICTURE = """
a   b x c   d   e y f   g
    h   i       j   k
"""
WAYS = ["ab", "bxc", "cd", "de", "eyf", "fg", "bhic", "ejkf"]
NODES = {"x": {"barrier": "bollard"}, "y": {"barrier": "wall"}}


@pytest.fixture(scope="module")
def drawn():
    return draw_map(PICTURE, WAYS, nodes=NODES, scale=2)


@pytest.fixture(scope="module")
def model(drawn):
    """Trained on 40 simulated trips from a to d, which all pass the bollard."""
    return routecast.train(drawn.network, simulate_trips(drawn, "ad", 40, spacing_m=40))


def simulate_trips(drawn, nodes, trip_count, spacing_m):
    """Return fixes along the straight lines through `nodes`, at 8 m/s with 5 m of noise."""
    line = shapely.LineString([drawn.position(node) for node in nodes])
    rng = np.random.default_rng(0)
    rows = []
    for trip in range(trip_count):
        for offset_m in np.arange(20 + rng.uniform(0, spacing_m), line.length - 10, spacing_m):
            lat, lon = to_lat_lon(rng.normal(line.interpolate(offset_m).coords[0], 5))
            rows.append((str(trip), lat, lon, 1.7e9 + 4000 * trip + offset_m / 8))
    return pl.DataFrame(rows, ["trip_id", "lat", "lon", "time"], orient="row")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("barrier=bollard", Barrier.FIXED),
        ("barrier=wall", Barrier.FIXED),
        ("motor_vehicle=no", Barrier.FIXED),
        ("access=no, bicycle=yes", Barrier.FIXED),
        ("barrier=gate, access=no", Barrier.FIXED),
        ("barrier=gate, locked=yes", Barrier.FIXED),
        ("barrier=gate", Barrier.GATE),
        ("barrier=lift_gate, access=private", Barrier.GATE),
        ("barrier=bollard, bollard=rising", Barrier.GATE),
        ("barrier=bollard, motor_vehicle=no, taxi=yes", Barrier.GATE),
        ("barrier=bollard, access=no, motorcar=yes", Barrier.NONE),
        ("barrier=toll_booth", Barrier.NONE),
        ("highway=crossing, access=no", Barrier.NONE),
    ],
)
def test_barriers_are_classified(text, expected):
    assert classify_barrier(dict(pair.split("=") for pair in text.split(", "))) is expected


@pytest.mark.parametrize("tags", [{"barrier": "bollard"}, {"motor_vehicle": "no"}])
def test_only_passing_a_fixed_barrier_costs(tags):
    drawn = draw_map("a---x---b", ["axb"], nodes={"x": tags})
    network = drawn.network
    features = {feature.name: feature.values for feature in compute_turn_features(network)}
    turn_segments = zip(network.turn_from_segment, network.turn_segment, strict=True)
    turn_names = np.array([drawn.format_route(list(segments)) for segments in turn_segments])
    assert set(turn_names[features["fixed_barrier"]]) == {"axb", "bxa"}
    assert set(turn_names[features["dead_end"]]) == {"axa", "bxb", "xax", "xbx"}
    assert not network.segments.barriers.any()


def test_a_via_way_restriction_holds_across_a_barrier():
    restrictions = [("no_straight_on", "ab", ["bxc"], "cd")]
    drawn = draw_map(PICTURE, WAYS, restrictions, NODES)
    assert not drawn.is_legal("abxcd")
    assert drawn.is_legal("cbxcd")


@pytest.mark.parametrize("spacing_m", [40, 160])
@pytest.mark.parametrize(("nodes", "passes_barrier"), [("ae", True), ("abhice", False)])
def test_the_matcher_follows_trips_through_or_round_a_barrier(
    drawn, nodes, passes_barrier, spacing_m
):
    pieces = routecast.match(drawn.network, simulate_trips(drawn, nodes, 10, spacing_m)).to_polars()
    barrier_ids = set(drawn.network.format_segment_ids(drawn.route("bxc")))
    results = [barrier_ids <= set(segments) for segments in pieces["segments"]]
    assert results == [passes_barrier] * 10


def find_best_route(model, origin, destination):
    [route] = model.routes(origin, destination, k=1)["routes"]
    return route


def test_trips_that_pass_a_barrier_open_it(drawn, model):
    route = find_best_route(model, drawn.point("ab"), drawn.point("cd"))
    assert route["length_m"] == pytest.approx(400, abs=1)
    assert route["probability"] > 0.5


@pytest.mark.parametrize(
    ("origin", "destination", "expected_m"),
    [("de", "fg", 600), ("ey", "yf", 500), ("de", "ey", 150), ("yf", "fg", 150)],
)
def test_routes_go_round_a_wall_that_no_trip_passes(drawn, model, origin, destination, expected_m):
    route = find_best_route(model, drawn.point(origin), drawn.point(destination))
    assert route["length_m"] == pytest.approx(expected_m, abs=1)
    assert route["probability"] > 0.5
