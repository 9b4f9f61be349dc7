"""The constrained optimum, against a general solver on the dense likelihood."""

import numpy as np
import pytest
from scipy.optimize import minimize

from irl_core.errors import InputError
from irl_core.training.estimation.fit import UNBOUNDED_NOTE
from irl_core.training.fitter import Fitter
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.progress import ignore_progress
from tests.support.drawing import draw_map
from tests.support.estimation import (
    PICTURE,
    SPEEDS,
    TRUE_COEFFICIENTS,
    WAYS,
    build_dense_weights,
    build_grid,
    build_trips,
    compute_dense_log_likelihood,
    estimate_terms,
    get_estimated_column,
    sample_trips,
)

# A one-way street leads from the grid to a small figure of eight, from which there is no return.
LOOP_PICTURE = (
    PICTURE.rstrip()
    + """
              |
              qrs
              tuv
"""
)
LOOP_WAYS = ["yq", "qr", "ru", "ut", "tq", "rs", "sv", "vu"]
NAMES = ["travel_time", "left"]


@pytest.fixture(scope="module")
def bounded_sample():
    """Trips whose true costs would diverge in a loop that none of them can reach."""
    speeds = dict(zip(WAYS, SPEEDS, strict=True)) | dict.fromkeys(LOOP_WAYS, "90")
    ways = {way: {"oneway": "yes", "maxspeed": speed} for way, speed in speeds.items()}
    drawn = draw_map(LOOP_PICTURE, ways)
    fitter = Fitter.from_network(drawn.network, ignore_progress)
    coefficients = {"travel_time": 0.1, "left": 0.2, "segment": 2.0}  # `segment` is constant here
    return drawn, fitter, sample_trips(drawn, fitter, coefficients, 100, seed=0)


@pytest.mark.parametrize("start", [None, {"travel_time": 60, "left": 5}, {"left": -2}])
def test_an_active_bound_gives_the_constrained_optimum_and_names_its_loop(bounded_sample, start):
    drawn, fitter, trips = bounded_sample
    result = estimate_terms(fitter, trips, NAMES, start=start)

    def build_matrix(values):
        return build_dense_weights(fitter, dict(zip(NAMES, values, strict=True)))

    def compute_slack(values):
        return 1 - 1e-7 - np.abs(np.linalg.eigvals(build_matrix(values))).max()

    expected = minimize(
        lambda values: -compute_dense_log_likelihood(build_matrix(values), trips.routes) / 100,
        [8.0, 1.0],
        method="SLSQP",
        constraints={"type": "ineq", "fun": compute_slack},
        tol=1e-12,
    )
    assert compute_slack(expected.x) == pytest.approx(0, abs=1e-8)
    np.testing.assert_allclose(get_estimated_column(result, "coefficient"), expected.x, atol=1e-3)
    assert result["log_likelihood"] == pytest.approx(-100 * expected.fun, abs=1e-3)
    assert np.linalg.matrix_rank(result["covariance"], 1e-12) == 1

    (loop,) = result["binding_loops"]
    loop_segments = [drawn.segment(way) for way in LOOP_WAYS[1:]]
    assert set(drawn.network.find_segments(loop["segments"])) <= set(loop_segments)
    assert loop["segments"][0] in result["warnings"][0]
    assert "conditional on that bound" in result["warnings"][1]


def test_a_loop_that_routes_can_reach_is_named_with_the_feature_that_releases_it():
    # The street from `v` to `l` leads back from the figure of eight, so the loss has a pole.
    speeds = dict(zip(WAYS, SPEEDS, strict=True)) | dict.fromkeys(LOOP_WAYS, "90") | {"vl": "20"}
    ways = {way: {"oneway": "yes", "maxspeed": speed} for way, speed in speeds.items()}
    for way in LOOP_WAYS[1:]:
        ways[way]["highway"] = "service"
    drawn = draw_map(LOOP_PICTURE, ways)
    fitter = Fitter.from_network(drawn.network, ignore_progress)
    coefficients = {"travel_time": 0.1, "left": 0.2, "service": 30.0}
    trips = sample_trips(drawn, fitter, coefficients, 100, seed=0)
    result = estimate_terms(fitter, trips, NAMES)
    (loop,) = result["binding_loops"]
    assert np.linalg.matrix_rank(result["covariance"], 1e-12) == 2  # no constraint is active
    assert loop["omitted_features"][0] == "service"
    assert "features of that loop: service" in result["warnings"][0]
    assert estimate_terms(fitter, trips, [*NAMES, "service"])["binding_loops"] == []


def test_a_stalled_search_gives_no_estimate(bounded_sample, monkeypatch):
    monkeypatch.setattr("irl_core.training.estimation.optimizer._MAX_ITERATIONS", 2)
    with pytest.raises(InputError, match="stalled"):
        estimate_terms(*bounded_sample[1:], NAMES)


def test_a_coefficient_without_a_finite_optimum_has_a_note_and_no_error():
    drawn, fitter = build_grid(oneway="yes")
    trips = sample_trips(drawn, fitter, {"travel_time": 1.0, "right": 40.0}, 30, seed=0)
    rows = estimate_terms(fitter, trips, ["travel_time", "right"])["coefficients"]
    assert (rows[1]["note"], rows[1]["standard_error"]) == (UNBOUNDED_NOTE, None)


def test_a_round_trip_is_reported_as_the_least_likely_trip():
    drawn, fitter = build_grid(oneway="no")
    fixed = {"u_turn": 6.0, "dead_end": 6.0, "segment": 0.6}
    trips = sample_trips(drawn, fitter, TRUE_COEFFICIENTS | fixed, 20, seed=0)
    nodes = "abcdhlkjie" * 3 + "ab"
    walk = [drawn.segment(nodes[index : index + 2]) for index in range(len(nodes) - 1)]
    trips = Demonstrations.concatenate([trips, build_trips(drawn.network, [walk])])
    result = estimate_terms(fitter, trips, list(TRUE_COEFFICIENTS), fixed)
    first = result["dominant_trips"][0]
    assert (first["trip_id"], first["round_trip"]) == ("60", True)
    assert result["round_trips"] == {"trips": 1, "fraction": first["fraction"]}
    assert "exclude_round_trips=True" in result["warnings"][0]


def test_features_that_define_no_distribution_are_refused():
    drawn, fitter = build_grid(oneway="no")
    trips = sample_trips(drawn, fitter, TRUE_COEFFICIENTS | {"segment": 1.0}, 5, seed=0)
    with pytest.raises(InputError, match="some loop costs nothing"):
        estimate_terms(fitter, trips, ["class_down"])
