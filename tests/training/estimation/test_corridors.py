"""Link size within corridors, against the exact likelihood on the same map."""

import numpy as np
import pytest

from irl_core.errors import TooBigError
from irl_core.training.estimation.fit import Specification
from irl_core.training.estimation.terms import Term
from tests.support.estimation import (
    TRUE_COEFFICIENTS,
    build_grid,
    estimate_terms,
    get_estimated_column,
    sample_trips,
)

PACKAGE = "irl_core.training.estimation"
NAMES = [*TRUE_COEFFICIENTS, "link_size"]
FIXED = {"u_turn": 6.0, "dead_end": 6.0, "segment": 0.6}


@pytest.fixture(scope="module")
def sample():
    """A fitter for a map with loops, and trips on it."""
    drawn, fitter = build_grid(oneway="no")
    return fitter, sample_trips(drawn, fitter, TRUE_COEFFICIENTS | FIXED, 30, seed=0)


@pytest.fixture(scope="module")
def exact_result(sample):
    return estimate_terms(*sample, NAMES, FIXED)


@pytest.fixture
def narrow_corridors(exact_result, monkeypatch):
    """Use corridors that start with little more than the shortest and the driven routes."""
    reference = Specification([Term("length", "length")], {"length": 1000.0})
    monkeypatch.setattr(f"{PACKAGE}.likelihood.MAX_EXACT_SIZE", 0)
    monkeypatch.setattr(f"{PACKAGE}.fit._remove_interactions", lambda _: reference)


def compute_distance(result, exact_result):
    """Return the Mahalanobis distance between two estimates, in standard errors."""
    coefficients = get_estimated_column(result, "coefficient")
    difference = coefficients - get_estimated_column(exact_result, "coefficient")
    return np.sqrt(difference @ np.linalg.solve(exact_result["covariance"], difference))


@pytest.mark.usefixtures("narrow_corridors")
def test_corridors_that_exclude_likely_routes_are_widened(sample, exact_result):
    result = estimate_terms(*sample, NAMES, FIXED)
    assert result["approximation"]["min_visits"] < 1e-5
    assert result["approximation"]["max_coefficient_error"] < 0.1
    assert compute_distance(result, exact_result) < 0.01


@pytest.mark.parametrize("check_visits_factor", [0.01, 1e9], ids=["wider corridors", "sample"])
def test_the_stated_error_is_the_distance_to_the_exact_estimate(
    sample, exact_result, check_visits_factor, monkeypatch
):
    monkeypatch.setattr(f"{PACKAGE}.likelihood.MAX_EXACT_SIZE", 0)
    monkeypatch.setattr(f"{PACKAGE}.fit._MIN_VISITS_BY_FIT", [0.002])
    monkeypatch.setattr(f"{PACKAGE}.fit._MAX_CORRIDOR_SHIFT", np.inf)
    monkeypatch.setattr(f"{PACKAGE}.fit._CHECK_VISITS_FACTOR", check_visits_factor)
    result = estimate_terms(*sample, NAMES, FIXED)
    distance = compute_distance(result, exact_result)
    assert distance > 0.05
    assert result["approximation"]["max_coefficient_error"] == pytest.approx(distance, rel=0.15)


@pytest.mark.usefixtures("narrow_corridors")
def test_an_error_above_the_limit_gives_no_estimate(sample, monkeypatch):
    monkeypatch.setattr(f"{PACKAGE}.fit._MIN_VISITS_BY_FIT", [1e-5])
    with pytest.raises(TooBigError, match=r"off by [\d.]+ standard errors.*no estimate"):
        estimate_terms(*sample, NAMES, FIXED)


def test_a_sample_of_the_batches_leads_to_the_same_estimate(sample, exact_result, monkeypatch):
    monkeypatch.setattr(f"{PACKAGE}.likelihood.MAX_EXACT_SIZE", 0)
    monkeypatch.setattr(f"{PACKAGE}.likelihood._SAMPLED_BATCH_COUNT", 1)
    monkeypatch.setattr(f"{PACKAGE}.corridors.CORRIDORS_PER_BATCH", 1)
    result = estimate_terms(*sample, NAMES, FIXED)
    assert compute_distance(result, exact_result) < 0.01
    np.testing.assert_allclose(
        get_estimated_column(result, "standard_error"),
        get_estimated_column(exact_result, "standard_error"),
        rtol=5e-3,
    )
