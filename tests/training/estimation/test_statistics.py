"""Estimates, errors and tests, against statsmodels and against known coefficients."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy import stats
from statsmodels.discrete.conditional_models import ConditionalLogit

from irl_core.errors import InputError
from irl_core.training.estimation.statistics import compute_likelihood_ratio, compute_ratio
from irl_core.trips.demonstrations import Demonstrations
from tests.support import oracles
from tests.support.estimation import (
    TRUE_COEFFICIENTS,
    build_grid,
    estimate_terms,
    get_estimated_column,
    sample_trips,
)

MONDAY_NOON = 1_704_110_400.0


@pytest.fixture(scope="module")
def acyclic_sample(full):
    """A fitter, and trips with a driver, a shift, an age and a departure at noon or midnight."""
    drawn, fitter = build_grid(oneway="yes")
    trips = sample_trips(drawn, fitter, TRUE_COEFFICIENTS, 60 if full else 30, seed=0)
    indices = np.arange(trips.trip_count)
    context = {
        "Shift": ["AB"[index % 2] for index in indices],
        "age": [str(20 + 7.5 * (index % 5)) for index in indices],
    }
    departure = MONDAY_NOON + 12 * 3600 * (indices % 3 == 0)
    return fitter, replace(trips, driver=indices % 12 + 1, context=context, departure=departure)


def build_conditional_logit(fitter, trips, names):
    """Return the statsmodels model in which each route is chosen among all walks, enumerated."""
    network = fitter.network
    turns = network.turns
    routes = trips.routes
    design_matrix = fitter.build_feature_costs().build_design_matrix().toarray()
    features = dict(zip(fitter.feature_names, design_matrix.T, strict=True))
    prior_costs = fitter.build_prior_class().component.costs.turn

    @cache
    def enumerate_alternatives(*ends):
        """Return all walks between `ends`, and the link size of each turn."""
        graph = turns.tail, turns.head, prior_costs
        counts = oracles.compute_dense_counts(network.state_count, *graph, *ends)
        link_sizes = np.bincount(turns.head, counts)[turns.head]
        return oracles.enumerate_walks(*graph, *ends, 1e9), link_sizes

    rows = []
    is_driven = []
    groups = []
    for index in range(routes.route_count):
        walks, features["link_size"] = enumerate_alternatives(*routes.get_segments(index)[[0, -1]])
        factors = {
            "": 1,
            "shift=b": trips.context["Shift"][index] == "B",
            "age": float(trips.context["age"][index]),
            "period=night": trips.departure[index] > MONDAY_NOON,
        }
        parts = [name.partition(":") for name in names]
        terms = np.column_stack([features[feature] * factors[key] for feature, _, key in parts])
        driven_turns = routes.turn[routes.offsets[index] + 1 : routes.offsets[index + 1]].tolist()
        for walk in walks:
            rows.append(-terms[list(walk)].sum(axis=0))
            is_driven.append(list(walk) == driven_turns)
            groups.append(index)
    return ConditionalLogit(np.array(is_driven, int), np.array(rows), groups=np.array(groups))


@pytest.mark.parametrize(
    ("extra_terms", "uses_corridors"),
    [
        ([], False),
        (["link_size"], False),
        (["travel_time:age", "left:shift=b", "class_down:period=night"], False),
        (["link_size", "travel_time:age", "link_size:shift=b"], True),
    ],
)
def test_estimates_agree_with_a_conditional_logit_over_enumerated_routes(
    acyclic_sample, extra_terms, uses_corridors, monkeypatch
):
    if uses_corridors:
        monkeypatch.setattr("irl_core.training.estimation.likelihood.MAX_EXACT_SIZE", 0)
    fitter, trips = acyclic_sample
    names = [*TRUE_COEFFICIENTS, *extra_terms]
    result = estimate_terms(fitter, trips, names, errors="standard")
    assert result["estimated"] == names
    assert (result["approximation"] is not None) == uses_corridors

    oracle = build_conditional_logit(fitter, trips, names)
    start = get_estimated_column(result, "coefficient").round(1)  # saves slow Newton steps
    expected = oracle.fit(start_params=start, method="newton", disp=False)
    covariance = expected.cov_params()
    expected_columns = {
        "coefficient": expected.params,
        "standard_error": expected.bse,
        "t": expected.tvalues,
        "p": expected.pvalues,
        "low": expected.conf_int()[:, 0],
        "high": expected.conf_int()[:, 1],
    }
    for column, values in expected_columns.items():
        tolerance = 0 if column == "coefficient" else 1e-3
        actual = get_estimated_column(result, column)
        np.testing.assert_allclose(actual, values, rtol=tolerance, atol=1e-4 + tolerance)
    scaling = np.outer(expected.bse, expected.bse)
    np.testing.assert_allclose(result["covariance"] / scaling, covariance / scaling, atol=1e-3)
    assert result["log_likelihood"] == pytest.approx(oracle.loglike(expected.params))
    assert result["aic"] == pytest.approx(2 * len(names) - 2 * result["log_likelihood"])

    scores = np.array(
        [oracle.score_grp(index, expected.params) for index in range(trips.trip_count)]
    )
    driver_scores = np.array(
        [scores[trips.driver == driver].sum(axis=0) for driver in range(1, 13)]
    )
    sandwich = covariance @ driver_scores.T @ driver_scores @ covariance * 12 / 11
    np.testing.assert_allclose(
        get_estimated_column(result, "clustered_error"), np.sqrt(sandwich.diagonal()), rtol=5e-3
    )
    (warning,) = result["warnings"]
    assert "only 12 drivers" in warning


def test_confidence_intervals_cover_the_true_values_on_a_map_with_loops(full):
    drawn, fitter = build_grid(oneway="no")
    fixed = {"u_turn": 6.0, "dead_end": 6.0, "segment": 0.6}
    true_values = TRUE_COEFFICIENTS | {"left:shift=b": 0.6}
    shift_a = TRUE_COEFFICIENTS | fixed
    shift_b = shift_a | {"left": shift_a["left"] + true_values["left:shift=b"]}
    is_covered = []
    for seed in range(200 if full else 6):
        trips = Demonstrations.concatenate(
            [
                sample_trips(drawn, fitter, shift_a, 50, 2 * seed, shift="a"),
                sample_trips(drawn, fitter, shift_b, 50, 2 * seed + 1, shift="b"),
            ]
        )
        result = estimate_terms(fitter, trips, list(true_values), fixed)
        is_covered.append(
            (get_estimated_column(result, "low") < list(true_values.values()))
            & (get_estimated_column(result, "high") > list(true_values.values()))
        )
    coverage = np.mean(is_covered, axis=0)
    print("Coverage of the 95% intervals:", coverage)
    assert coverage.mean() == pytest.approx(0.95, abs=0.03 if full else 0.07)
    assert not full or 0.92 <= coverage[-1] <= 0.98


def test_a_ratio_has_the_error_of_the_delta_method(acyclic_sample):
    result = estimate_terms(*acyclic_sample, list(TRUE_COEFFICIENTS), errors="clustered")
    time, left, _ = get_estimated_column(result, "coefficient")
    (time_variance, covariance, _), (_, left_variance, _), _ = result["clustered_covariance"]
    relative_variance = (
        left_variance / left**2 + time_variance / time**2 - 2 * covariance / (left * time)
    )
    ratio = compute_ratio(result, "left", "travel_time")
    assert ratio["ratio"] == left / time
    assert ratio["error"] == pytest.approx(abs(left / time) * relative_variance**0.5)
    assert ratio["high"] - ratio["ratio"] == pytest.approx(stats.t.ppf(0.975, 11) * ratio["error"])
    with pytest.raises(InputError, match="no coefficient 'right'"):
        compute_ratio(result, "right", "left")


def test_the_likelihood_ratio_test_needs_nested_models_on_equal_routes(acyclic_sample):
    fitter, trips = acyclic_sample
    general = estimate_terms(fitter, trips, list(TRUE_COEFFICIENTS))
    restricted = estimate_terms(fitter, trips, ["travel_time"], {"left": 0.1})
    test = compute_likelihood_ratio(general, restricted)
    assert test == compute_likelihood_ratio(restricted, general)
    assert test["statistic"] == 2 * (general["log_likelihood"] - restricted["log_likelihood"])
    assert test["p"] == pytest.approx(stats.chi2.sf(test["statistic"], 2))
    for use, fixed in ((["right"], None), (["travel_time"], {"right": 1.0})):
        with pytest.raises(InputError, match="nested"):
            compute_likelihood_ratio(general, estimate_terms(fitter, trips, use, fixed))
    subset_result = estimate_terms(fitter, trips.take(np.arange(50)), ["travel_time"])
    with pytest.raises(InputError, match="same map and routes"):
        compute_likelihood_ratio(general, subset_result)


def test_collinear_terms_are_named(acyclic_sample):
    features = ["travel_time", "length", "one_way", "toll", "segment"]
    result = estimate_terms(*acyclic_sample, features, {"left": 0.7})
    notes = {row["feature"]: row["note"] for row in result["coefficients"]}
    assert notes["one_way"].startswith("can't be told apart from length")
    assert notes["toll"].startswith("on no route")
    assert notes["segment"].startswith("is the same on all routes")
    assert notes["left"] == "fixed"
    assert result["estimated"] == ["travel_time"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("speed", "no feature 'speed'; there are travel_time"),
        ("left:weather=rain", "no column 'weather'"),
        ("left:shift=c", "zero on every trip.*'a', 'b'"),
        ("left:shift", "needs a number.*left:shift=VALUE"),
        ("left:shift=", "no value"),
        ("left:period=noon", "left:period=rush_hours"),
        ("left:period=rush_hours", "zero on every trip"),
    ],
)
def test_a_term_without_effect_or_meaning_is_refused(acyclic_sample, name, message):
    with pytest.raises(InputError, match=message):
        estimate_terms(*acyclic_sample, ["left", name])


def test_a_model_with_only_fixed_coefficients_has_a_likelihood(acyclic_sample):
    free = estimate_terms(*acyclic_sample, ["left"])
    (coefficient,) = get_estimated_column(free, "coefficient")
    fixed = estimate_terms(*acyclic_sample, ["left"], {"left": coefficient})
    assert fixed["estimated"] == []
    assert fixed["log_likelihood"] == pytest.approx(free["log_likelihood"])
