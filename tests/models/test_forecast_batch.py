"""Batched forecasts and the horizon, against one trip at a time and against exact solves."""

import copy
import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

from irl_core.models.cache import load_model
from irl_core.models.destination.batch import forecast_batch
from irl_core.models.destination.cell_sampling import sample_cells
from irl_core.models.destination.cells import compute_curve_order
from irl_core.models.destination.features import CellFeature
from irl_core.models.destination.horizon import (
    MAX_HORIZON_SEGMENTS,
    Destinations,
    compute_horizons,
    resample_destinations,
)
from irl_core.models.destination.prefix_posterior import PartialTrip, PrefixPosterior
from irl_core.models.destination.prefix_summary import summarize_trips
from irl_core.models.destination.route_evidence import compute_route_evidence
from irl_core.models.route_choice.closures import Closures, apply_closures
from irl_core.solver import (
    WeightedStates,
    read_log_weights,
    solve_from_origins,
    solve_to_destinations,
)
from irl_core.trips.context import TripContext
from irl_core.trips.routes import Routes
from tests.support.fleets import sample_true_routes
from tests.support.models import build_route, build_route_model

TRIP_COUNT = 40
LABEL_ERROR = 5e-4  # the relative rounding error of a stored label


@pytest.fixture(scope="module")
def routes(town_model):
    return sample_true_routes(town_model.route_choice.base_model, TRIP_COUNT)


@pytest.fixture(scope="module")
def trips(town_model, routes):
    """The first half of each route. Every other vehicle may also be on its previous segment."""
    model = town_model.route_choice.base_model
    trips = []
    for index in range(TRIP_COUNT):
        segments = routes.get_segments(index)
        segments = segments[: len(segments) // 2 + 1]
        trip = PartialTrip.from_routes(model, build_route(model.network, segments), 100.0)
        if index % 2:
            states = np.int32([trip.current.state[0], segments[-2]])
            trip = trip._replace(current=WeightedStates(states, np.log([0.7, 0.3])))
        trips.append(trip)
    return trips


def build_inputs(town_model, trips, route_model=None):
    contexts = [TripContext(hour=index % 24) for index in range(len(trips))]
    route_models = [route_model or town_model.route_choice.base_model] * len(trips)
    prefixes = summarize_trips(town_model.travel_times, trips, contexts, route_models)
    return prefixes, contexts, route_models


def compute_posterior(town_model, trips, cell_budget):
    prefixes, contexts, [route_model, *_] = build_inputs(town_model, trips)
    model = town_model.destination_model
    return model.compute_posterior(route_model, prefixes, contexts, cell_budget)


def test_the_route_evidence_equals_that_of_back_substitution(town_model, trips):
    posterior = compute_posterior(town_model, trips[:6], cell_budget=60)
    representatives = town_model.destination_model.prior.cells.representative_segments
    for row, cells in enumerate(posterior.sample.cells):
        exact = PrefixPosterior(town_model.route_choice.base_model, trips[row])
        states = representatives[cells[cells >= 0]]
        expected = np.maximum(exact.compute_log_visits(states.ravel(), 0), -1000)
        log_visits = posterior.segments.log_visits[row, : len(states)]
        np.testing.assert_allclose(log_visits.ravel(), expected, atol=2 * LABEL_ERROR)
        costs = np.clip(-exact.compute_log_weights_to_go(states[:, 0].copy()), 0, 1000)
        features = posterior.features.of_cells[row, CellFeature.COST_TO_GO, : len(states)]
        np.testing.assert_allclose(features, np.log1p(costs), atol=LABEL_ERROR)
        log_joints = posterior.segments.routes.log_joints[row, : len(exact.log_joints)]
        np.testing.assert_allclose(log_joints, exact.log_joints, atol=1e-8)


def test_a_route_ends_on_the_cheapest_of_its_cells_most_probable_segments(town_model, trips):
    representatives = town_model.destination_model.prior.cells.representative_segments
    forecasts = forecast_batch(town_model, *build_inputs(town_model, trips), with_details=True)
    tie_count = 0
    for trip, (distribution, _) in zip(trips, forecasts.details, strict=True):
        [segment] = distribution.top_location.segment
        segments = representatives[distribution.top_mode[0]].copy()
        exact = PrefixPosterior(town_model.route_choice.base_model, trip)
        log_visits = exact.compute_log_visits(segments, 0)
        if segment != trip.pieces.segment[-1]:
            assert log_visits[segments == segment][0] > log_visits.max() - 0.004
            log_weights = exact.compute_log_weights_to_go(segments)
            is_tied = log_visits > log_visits.max() - LABEL_ERROR
            assert log_weights[segments == segment][0] > log_weights[is_tied].max() - 0.002
            tie_count += len(set(segments[is_tied])) > 1
    assert tie_count > 0


def test_strata_partition_the_cells_and_give_unbiased_sums(town, town_model, trips):
    table = town_model.destination_model.prior.cell_table
    prefixes = build_inputs(town_model, trips[:1])[0].repeat(400)
    sample = sample_cells(table, town, prefixes, 50, (np.arange(400) + 0.5) / 400)
    column_count = sample.cells.shape[1]
    assert 20 < column_count <= 52 < len(table.position)
    totals = np.bincount(sample.cell_column[0], sample.cell_inclusion[0])
    np.testing.assert_allclose(totals, np.ones(column_count), rtol=1e-5)
    assert sample.cell_column[7, sample.cells[7]].tolist() == list(range(column_count))
    assert sample.cell_inclusion[0, table.segment_cell[prefixes["current_segment"][0]]] == 1
    values = table.narrow_density
    estimates = (values[sample.cells] / np.exp(sample.log_inclusion)).sum(axis=1)
    assert estimates.mean() == pytest.approx(values.sum(), rel=0.01)


def test_the_curve_visits_a_grid_of_cells_in_unit_steps(town_model):
    x, y = np.random.default_rng(0).permutation(50.0 * np.indices((8, 8)).reshape(2, -1).T).T
    cells = town_model.destination_model.prior.cells._replace(x=x, y=y, exit_count=0)
    assert (np.abs(np.diff((x + 1j * y)[compute_curve_order(cells)])) == 50).all()


def test_a_sampled_posterior_is_close_to_the_exact_one(town_model, trips):
    cell_count = len(town_model.destination_model.prior.cell_positions)
    sampled = compute_posterior(town_model, trips, cell_count // 3)
    exact = compute_posterior(town_model, trips, cell_count)
    assert not exact.sample.log_inclusion.any()
    differences = np.subtract(
        *(item.sample.spread_probabilities(item.probabilities) for item in (sampled, exact))
    )
    assert 0 < np.abs(differences).sum(axis=1).mean() / 2 < 0.15


def test_each_row_of_a_mixed_batch_equals_its_batch_of_one(town_model, trips, routes):
    prefixes, contexts, route_models = build_inputs(town_model, trips)
    closures = Closures(routes.segment[routes.offsets[1:] - 1], np.full(TRIP_COUNT, 3.0))
    route_models[::3] = apply_closures(route_models[:1], closures) * len(route_models[::3])
    prefixes["is_off_map"][[4, 5]] = True
    prefixes["off_map_position"][5] = 9000 + 9000j
    batch = forecast_batch(town_model, prefixes, contexts, route_models, horizon_m=400)
    for row in (0, 1, 4, 5, 21, 39):
        rows = slice(row, row + 1)
        single = forecast_batch(
            town_model, prefixes[rows], contexts[rows], route_models[rows], horizon_m=400
        )
        for name in ("estimate", "radius_m", "remaining_s", "stop_probability", "log_joints"):
            np.testing.assert_allclose(getattr(batch, name)[rows], getattr(single, name), 1e-4)
        nodes = batch.horizon[slice(*batch.horizon_offsets[row : row + 2])]
        assert nodes["segment"].tolist() == single.horizon["segment"].tolist()
        assert bool(len(nodes)) != prefixes["is_off_map"][row]
    assert batch.leaves_map_probability[5] == 1
    assert forecast_batch(town_model, prefixes[:0], [], []).remaining_s.shape == (0, 3)


def test_only_the_last_piece_counts_if_no_road_bridges_a_gap(town, town_model, routes):
    segments = routes.get_segments(0)
    turns = town.turns
    successors = town.turn_segment[turns.first_out[segments[0]] : turns.first_out[segments[0] + 1]]
    last_piece = build_route(town, segments[-3:])
    [model] = apply_closures(
        [town_model.route_choice.base_model], Closures.from_segments(successors)
    )
    both_pieces = Routes.concatenate([build_route(town, segments[:1]), last_piece])
    trips = [PartialTrip.from_routes(model, pieces) for pieces in (both_pieces, last_piece)]
    forecasts = forecast_batch(town_model, *build_inputs(town_model, trips, model))
    np.testing.assert_allclose(*forecasts.log_joints)
    assert np.isfinite(forecasts.estimate).all()


@pytest.mark.parametrize("outlier_weight", [0, 0.4])
def test_horizon_probabilities_equal_those_of_exact_solves(town, town_model, trips, outlier_weight):
    model = build_route_model(town, metres_per_nat=30, turn=0.5, outlier_weight=outlier_weight)
    prior = town_model.destination_model.prior
    trip = trips[1]
    prefixes = build_inputs(town_model, [trip], model)[0]
    rng = np.random.default_rng(0)
    rows = rng.choice(prior.cells.representative_segments.size, 30, replace=False)
    states = prior.cells.representative_segments.ravel()[rows]
    probabilities = rng.dirichlet(np.ones(len(rows)))
    cell_labels = replace(prior).get_cell_labels(model.symbolic)
    destinations = Destinations(np.int32([rows]), probabilities[None])
    evidence = compute_route_evidence(model, cell_labels, prefixes, destinations.label_rows)
    horizons = compute_horizons(
        model, cell_labels, prefixes, evidence, destinations, np.array([0.1]), 600
    )
    nodes = horizons.nodes[0, : horizons.node_counts[0]]

    exact = PrefixPosterior(model, trip)
    turn_weights = exact.compute_continuation(states, probabilities).probability
    np.testing.assert_allclose(
        horizons.turn_weights[0, : len(turn_weights)] / horizons.turn_weights.sum(),
        turn_weights / turn_weights.sum(),
        rtol=2 * LABEL_ERROR,
    )
    paths = [[trip.pieces.segment[-1]]]
    for node in nodes[1:]:
        paths.append([*paths[node["parent"]], node["segment"]])
    weights = np.zeros(len(nodes))
    for index, component in enumerate(model.components):
        current_log_weights = evidence.current_log_weights[0, index, : len(trip.current.state)]
        current = WeightedStates(trip.current.state, current_log_weights)
        from_current = solve_from_origins(model.symbolic, component.factors, current)
        log_weights = np.log(probabilities) - read_log_weights(from_current, states)
        is_reachable = np.isfinite(log_weights)
        weighted_states = WeightedStates(states[is_reachable], log_weights[is_reachable])
        solution = solve_to_destinations(model.symbolic, component.factors, weighted_states)
        costs = [build_route(town, path).compute_costs(component.costs.turn)[0] for path in paths]
        log_scale = exact.log_joints[index] + current_log_weights[0]
        weights += np.exp(log_scale - costs + read_log_weights(solution, nodes["state"].copy()))
    assert len(nodes) > 5
    assert nodes["probability"][nodes["parent"] == 0].sum() == pytest.approx(0.9, abs=0.04)
    ratios = nodes["probability"][1:] / weights[1:]
    np.testing.assert_allclose(ratios, ratios[0], rtol=4 * LABEL_ERROR)
    expected_m = [town.segments.length[path[:-1]].sum() - trip.offset_m for path in paths[1:]]
    np.testing.assert_allclose(nodes["distance_m"][1:], expected_m)


@pytest.mark.parametrize("horizon_m", [1, 300, 1e6])
def test_a_horizon_is_a_bounded_tree_of_decreasing_probabilities(town_model, trips, horizon_m):
    forecasts = forecast_batch(town_model, *build_inputs(town_model, trips), horizon_m=horizon_m)
    trees = np.split(forecasts.horizon, forecasts.horizon_offsets[1:-1])
    for trip, nodes in zip(trips, trees, strict=True):
        assert len(nodes) <= MAX_HORIZON_SEGMENTS
        assert nodes[["segment", "parent", "probability"]][0].item() == (
            trip.pieces.segment[-1],
            -1,
            1,
        )
        assert (nodes["parent"] < np.arange(len(nodes))).all()
        assert (nodes["distance_m"] <= horizon_m).all()
        assert (np.diff(nodes["probability"]) <= 0).all()
        child_totals = np.bincount(nodes["parent"][1:], nodes["probability"][1:], len(nodes))
        assert (child_totals <= nodes["probability"] + 1e-9).all()


def test_resampling_keeps_large_weights_and_running_sums():
    probabilities = np.random.default_rng(0).dirichlet(np.full(3000, 0.05), 1)
    destinations = Destinations(np.arange(3000, dtype=np.int32)[None], probabilities)
    [[rows]], [[weights]], _ = resample_destinations(destinations, np.array([[0.5]]))
    resampled = np.bincount(rows[rows >= 0], weights[rows >= 0], 3000)
    assert resampled.max() == 0.5 * probabilities.max()
    assert np.abs(np.cumsum(resampled - 0.5 * probabilities[0])).max() < 0.003


def test_the_cache_holds_every_label_of_a_loaded_model(town_store, tmp_path, monkeypatch):
    model = load_model(town_store.get_model_path("v1"), tmp_path)
    symbolic = model.route_choice.symbolic
    factors = model.route_choice.base_model.components[0].factors
    prior = model.destination_model.prior
    expected = replace(prior).get_cell_labels(symbolic).get_labels(factors)
    monkeypatch.delattr("irl_core.models.destination.cell_labels.fill_destination_labels")
    np.testing.assert_equal(prior.get_cell_labels(symbolic).get_labels(factors), expected)


def test_the_labels_of_a_closure_are_freed_with_it(town_model):
    base_model = town_model.route_choice.base_model
    cell_labels = town_model.destination_model.prior.get_cell_labels(base_model.symbolic)
    [model] = apply_closures([base_model], Closures.from_segments(np.int32([5])))
    values = weakref.ref(cell_labels.get_labels(model.components[0].factors, np.arange(3)).values)
    assert values() is not None
    copied = copy.copy(cell_labels).get_labels(model.components[0].factors, np.arange(3))
    assert copied.values is not values()
    np.testing.assert_array_equal(copied.values, values())
    del model
    gc.collect()
    assert values() is None
