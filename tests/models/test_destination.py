"""The destination model's parts, against dense linear algebra and brute force."""

import numba
import numpy as np
import pytest

from irl_core.models.destination import summaries
from irl_core.models.destination.cells import build_cells, estimate_adaptive_kde, weigh_end_segments
from irl_core.models.destination.conditional_counts import (
    Zones,
    compute_zone_probabilities,
    count_conditional_ends,
    fill_log_lifts,
)
from irl_core.models.destination.forecast import forecast_destination
from irl_core.models.destination.prefix_posterior import PartialTrip, PrefixPosterior
from irl_core.models.destination.prefix_summary import summarize_steps, summarize_trips
from irl_core.models.route_choice.snapping import SnappedLocation
from irl_core.training.destination_prefixes import cut_trips
from irl_core.trips.context import TripContext
from tests.support import oracles
from tests.support.drawing import draw_map
from tests.support.driving import build_fixes, build_training_set, match_trace, simulate_drive
from tests.support.models import build_route, build_route_model


@pytest.fixture(scope="module")
def grid():
    picture = """
        a---b---c---d
        |   |   |   |
        e---f---g---h
    """
    return draw_map(picture, ["abcd", "efgh", "ae", "bf", "cg", "dh"])


def build_prefix_posterior(model, segments):
    return PrefixPosterior(
        model, PartialTrip.from_routes(model, build_route(model.network, segments))
    )


def compute_dense_z(model, turn_costs):
    turns = model.network.turns
    return oracles.compute_dense_inverse(
        model.network.state_count, turns.tail, turns.head, turn_costs
    )


def test_evidence_is_the_probability_of_the_prefix(grid):
    model = build_route_model(grid.network, turn=0.2, outlier_weight=0.4)
    driven = grid.route("abfg")
    ends = np.array([grid.segment(name) for name in ("gh", "cd", "fe", "fg")])
    expected = np.zeros(len(ends))
    for component, weight in zip(model.components, model.mixture_weights, strict=True):
        z = compute_dense_z(model, component.costs.turn)
        cost = build_route(grid.network, driven).compute_costs(component.costs.turn)
        expected += weight * np.exp(-cost) * z[driven[-1], ends] / z[driven[0], ends]
    locations = [SnappedLocation.on_segment(end, 90.0) for end in ends]
    evidence = build_prefix_posterior(model, driven).compute_location_evidence(locations)
    np.testing.assert_allclose(np.exp(evidence.log_likelihood), expected, rtol=1e-8)


def test_a_passed_location_on_the_current_segment_needs_a_loop(grid):
    posterior = build_prefix_posterior(build_route_model(grid.network), grid.route("abc"))
    locations = [
        SnappedLocation.on_segment(grid.segment("bc"), offset_m) for offset_m in (5.0, 95.0)
    ]
    behind, ahead = posterior.compute_location_evidence(locations).log_likelihood
    assert ahead > behind + 3


def test_the_continuation_agrees_with_the_dense_inverse(grid):
    model = build_route_model(grid.network, turn=0.2)
    ends = np.array([grid.segment(name) for name in ("gh", "fe", "bc")], np.int32)
    probability = np.array([0.5, 0.3, 0.2])
    posterior = build_prefix_posterior(model, grid.route("abc"))
    continuation = posterior.compute_continuation(ends, probability, with_expected_counts=True)

    current = grid.segment("bc")
    z = compute_dense_z(model, model.costs.turn)
    weight_to_go = z[:, ends] @ (probability / z[current, ends])
    successors = grid.network.turns.head[continuation.turns]
    expected = np.exp(-model.costs.turn[continuation.turns]) * weight_to_go[successors]
    np.testing.assert_allclose(continuation.probability, expected, rtol=1e-8)
    assert 1 - continuation.probability.sum() == pytest.approx(0.2 / z[current, current])
    np.testing.assert_allclose(continuation.expected_counts, z[current] * weight_to_go, rtol=1e-8)


def test_one_segment_leaves_every_cell_possible(town_model):
    prior = town_model.destination_model.prior
    segments = prior.cells.representative_segments[len(prior.cells.x) // 2, :1]
    model = town_model.route_choice.base_model
    trip = PartialTrip.from_routes(model, build_route(model.network, segments))
    forecast, _ = forecast_destination(town_model, trip, TripContext(), model)
    probability = forecast.distribution.probabilities
    assert probability.sum() == pytest.approx(1)
    assert probability.min() > 0
    assert (
        summaries.compute_credible_circles(prior.cell_positions[None], probability[None])[1] > 700
    )


def test_the_density_has_a_peak_only_where_enough_trips_end(town):
    x, y = town.midpoints
    centre = int(np.argmin(np.hypot(x - np.median(x), y - np.median(y))))
    distant_segments = np.flatnonzero(np.hypot(x - x[centre], y - y[centre]) > 500)
    distant_ends = np.random.default_rng(0).choice(distant_segments, 200)

    def compute_centre_density(centre_end_count):
        end_counts = np.bincount(distant_ends, minlength=town.segment_count).astype(float)
        end_counts[centre] = centre_end_count
        cells = build_cells(town, weigh_end_segments(town), end_counts)
        [density] = estimate_adaptive_kde(cells, np.bincount(cells.segment_cell, end_counts), [5])
        assert density.sum() == pytest.approx(1)
        return density[cells.segment_cell[centre]]

    assert compute_centre_density(1) - compute_centre_density(0) < 0.05 / 201
    assert compute_centre_density(8) > 0.8 * 8 / 208


@numba.njit
def call_fill_log_lifts(counts, zones, keys, cells, log_lifts):
    fill_log_lifts(counts, zones, keys, cells, log_lifts)


@pytest.mark.parametrize("keys", [[], [9], [1], [0, 2, 9]])
def test_lifts_agree_with_a_sum_over_the_ends(keys):
    rng = np.random.default_rng(0)
    zones = np.array([np.arange(40) // 2, 20 + np.arange(40) // 10], np.int32)
    end_keys = rng.integers(3, size=150)
    end_zones = rng.integers(24, size=150)
    counts = count_conditional_ends(end_keys, end_zones, np.ones(150))
    probabilities = compute_zone_probabilities(zones, rng.dirichlet(np.ones(40)))
    matching_zones = end_zones[np.isin(end_keys, keys)]
    lifts = [
        sum(1 / probabilities[zone] for zone in matching_zones if zone in cell_zones)
        for cell_zones in zones.T
    ]
    expected = np.log(np.add(lifts, 10) / (len(matching_zones) + 10))
    cells = np.int32([*range(40), -1])
    log_lifts = np.zeros(len(cells), np.float32)
    call_fill_log_lifts(counts, Zones(zones, probabilities), np.int64(keys), cells, log_lifts)
    assert log_lifts == pytest.approx([*expected, 0], abs=1e-6)


def test_conditional_counts_sum_weights_and_omit_ends_without_weight():
    keys = np.array([8, 7, 7, 7, 9])
    counts = count_conditional_ends(keys, np.array([5, 0, 0, 0, -1]), np.array([1, 1, 0.5, 0.5, 0]))
    assert np.column_stack(counts).tolist() == [[7, 0, 2], [8, 5, 1]]


def test_the_geometric_median_minimises_the_expected_distance():
    rng = np.random.default_rng(0)
    positions = rng.normal(0, 2000, (50, 2)) @ [1, 1j]
    probability = rng.dirichlet(np.ones(50))
    axis = np.arange(-2000, 2000, 20)
    grid_points = (axis[:, None] + 1j * axis).ravel()
    grid_minimum = (np.abs(grid_points[:, None] - positions) @ probability).min()
    median = summaries.compute_geometric_median(positions, probability)
    assert np.abs(median - positions) @ probability < grid_minimum + 1


@pytest.mark.parametrize("shape", [(1, 1), (4, 30)])
def test_weighted_quantiles_agree_with_numpy(shape):
    rng = np.random.default_rng(0)
    values = rng.normal(size=shape)
    weights = rng.random(shape)
    levels = [0.1, 0.5, 0.9]
    expected = np.quantile(values, levels, axis=-1, weights=weights, method="inverted_cdf")
    quantiles = summaries.compute_weighted_quantiles(values, weights, levels)
    np.testing.assert_array_equal(quantiles, expected)


@pytest.mark.parametrize("seed", range(5))
def test_weighted_quantiles_allow_ties_and_zero_weights(seed):
    rng = np.random.default_rng(seed)
    values, weights = rng.integers(6, size=(2, 20, 15)).astype(float)
    levels = [0.25, 0.5, 1]
    expected = np.quantile(values, levels, axis=-1, weights=weights, method="inverted_cdf")
    quantiles = summaries.compute_weighted_quantiles(values, weights, levels)
    np.testing.assert_array_equal(quantiles, expected)


def test_modes_take_their_neighbourhoods_and_are_sorted_by_probability():
    positions = np.array([0, 1000, 1200, 1400, 5000], complex)
    probability = np.array([0.35, 0.3, 0.2, 0.1, 0.05])
    indices, totals = summaries.find_modes(positions, probability, np.int32([3, 1, 0, -1]), 10)
    assert indices.tolist() == [1, 0, 3]
    assert totals == pytest.approx([0.5, 0.35, 0.1])


def test_a_trace_and_its_stored_trip_give_the_same_summary(grid, town_model):
    model = build_route_model(grid.network)
    points = simulate_drive(grid, "abcdhg", every=25.0, inset=50.0)
    fixes = build_fixes(points, interval=2.5)  # 10 m/s, from and to the middle of a segment
    live_trip = PartialTrip.from_trace(grid.network, fixes, match_trace(grid, fixes))
    steps = cut_trips(grid.network, build_training_set(grid, fixes), np.array([0]), np.ones(1))
    times = town_model.travel_times  # of a larger map, which gives some time to each segment
    [live] = summarize_trips(times, [live_trip], [TripContext()], [model])
    [stored] = summarize_steps(times, steps, [TripContext()], [model])
    assert live["recent_speeds"] == pytest.approx([10, 10, 10], rel=0.15)
    assert live["segment_elapsed_s"] == pytest.approx(5, abs=0.5)
    for name in set(live.dtype.names) - {"current_states", "current_log_probabilities", "offset_m"}:
        np.testing.assert_allclose(live[name], stored[name], rtol=1e-6, err_msg=name)
