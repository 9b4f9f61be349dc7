"""What the default method learns from simulated and drawn fleets."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from irl_core.metrics.routes import score_routes
from irl_core.models.metadata import TrainingConfig
from irl_core.models.route_choice.distribution import RouteDistribution
from irl_core.models.route_choice.mixture import RouteModel, factorise_component
from irl_core.network.features import Costs
from irl_core.training import pipeline
from irl_core.training.driver_weights import compute_trip_weights
from irl_core.training.fitter import Fitter
from irl_core.training.pipeline import retune_model, split_validation_set, train_model
from irl_core.training.route_choice import train_route_choice, transfer_parameters
from irl_core.training.training_trips import TrainingTrips
from irl_core.trips.context import TripContext, build_trip_context
from irl_core.utils.progress import ignore_progress
from routecast.workflows.simulate import build_reference_model
from tests.support.drawing import draw_map
from tests.support.drawn_fleets import build_drawn_trips, train_on_drawn_trips
from tests.support.fleets import (
    match_demonstrations,
    sample_true_routes,
    simulate_fleet_trips,
    train_on_trips,
)

RAIN_WEIGHTS = {"left": 4.0, "right": 0.3, "signals": 0.0}
DRIVER_IDS = [f"cab{index}" for index in range(50)]
LADDER = """
    a---b-------c---d
        |       |
        e-------f---g
"""
LADDER_WAYS = ["ab", "bc", "cd", "befc", "fg"]


def test_preferences_that_depend_on_the_weather_are_both_recovered(town, reference_model):
    true_models = {"dry": reference_model, "rain": build_reference_model(town, **RAIN_WEIGHTS)}
    batches = [
        simulate_fleet_trips(true_model, 1500, len(weather), DRIVER_IDS, weather=weather, van="a")
        for weather, true_model in true_models.items()
    ]
    model = train_on_trips(town, *batches)
    choice = model.route_choice
    class_weights = {
        tuple(entry["when"]): {row["feature"]: row["nats"] for row in entry["weights"]}
        for entry in model.record["classes"]
    }
    assert set(class_weights) == {("weather=dry",), ("weather=rain",)}
    for weather, expected_difference in (("dry", 1.0), ("rain", 3.7)):
        weights = class_weights[f"weather={weather}",]
        assert weights["left"] - weights["right"] == pytest.approx(expected_difference, rel=0.25)
        routes = sample_true_routes(true_models[weather], 500, seed=9)
        class_model = choice.get_model(
            build_trip_context(np.nan, "UTC", {"Weather": weather.upper()})
        )
        true_score = true_models[weather].compute_log_probabilities(routes).mean()
        assert class_model.compute_log_probabilities(routes).mean() > true_score - 0.1
        assert choice.base_model.compute_log_probabilities(routes).mean() < true_score - 0.15
    assert choice.get_model(TripContext(values={"weather": "snow"})) is choice.base_model


def test_periods_use_the_time_zone_of_the_map(town, reference_model):
    night_model = build_reference_model(town, **RAIN_WEIGHTS)
    day_batch = simulate_fleet_trips(reference_model, 600, 1)
    trips = match_demonstrations(town, day_batch, simulate_fleet_trips(night_model, 300, 2))
    is_night = np.arange(trips.trip_count) >= match_demonstrations(town, day_batch).trip_count
    utc_hours = np.where(is_night, 2, 13) - 9
    trips = replace(trips, departure=1_704_240_000 + 3600.0 * utc_hours).shuffle_unique()
    is_validation = np.arange(trips.trip_count) < 200
    fitter = Fitter.from_network(town, ignore_progress)
    train_set = TrainingTrips.build(town, trips.filter(~is_validation), is_filtered=False)
    choice = train_route_choice(fitter, train_set, trips.filter(is_validation), "Asia/Tokyo")

    def get_left_turn_weight(hour):
        parameters = choice.classes[choice.find_class(TripContext(hour))].parameters
        return parameters.feature_weights[fitter.feature_names.index("left")]

    assert "night" in [latent_class.context_value for latent_class in choice.classes]
    assert get_left_turn_weight(2) > get_left_turn_weight(13) + 1


@pytest.mark.usefixtures("short_mlp_training")
def test_the_outlier_component_is_kept_only_if_there_are_outliers(
    town, town_model, reference_model
):
    assert town_model.record["wandering_share"] == 0
    assert town_model.record["classes"] == []
    symbolic = reference_model.symbolic
    costs = Costs(reference_model.costs.segment / 8, reference_model.costs.turn / 8 + 0.8)
    outlier_model = RouteModel(town, symbolic, (factorise_component(symbolic, costs),))
    trips = match_demonstrations(
        town,
        simulate_fleet_trips(reference_model, 800, 1),
        simulate_fleet_trips(outlier_model, 200, 2),
    )
    # The privacy filter removes the outliers' rarest turns and so biases their weight upwards.
    fitter = Fitter(town, symbolic, ignore_progress)
    train_set, validation_set = split_validation_set(trips, 0)
    unfiltered_trips = TrainingTrips.build(town, train_set, is_filtered=False)
    unfiltered = train_route_choice(fitter, unfiltered_trips, validation_set, "UTC")
    assert unfiltered.outlier_weight == pytest.approx(0.2, abs=0.08)
    model = train_model(town, trips, "UTC", TrainingConfig(), ignore_progress)
    assert model.record["wandering_share"] >= unfiltered.outlier_weight
    test_set = match_demonstrations(town, simulate_fleet_trips(reference_model, 300, 3))
    clean_match = score_routes(town_model.route_choice, test_set).match.mean()
    assert score_routes(model.route_choice, test_set).match.mean() > clean_match - 0.02


@pytest.mark.parametrize(("old_count", "uses_offsets"), [(20, True), (55, False), (0, False)])
@pytest.mark.usefixtures("short_mlp_training")
def test_retuning_starts_from_offsets_only_if_the_validation_trips_are_new(
    old_count, uses_offsets, monkeypatch
):
    drawn = draw_map(LADDER, LADDER_WAYS)
    trips = build_drawn_trips(drawn, [(f"cab{index}", "abfcd") for index in range(60)])
    model = train_on_drawn_trips(drawn, trips.take(np.arange(20)))
    is_new = np.arange(trips.trip_count) >= old_count
    calls = []

    def record_call(*arguments):
        calls.append(arguments)
        return train_route_choice(*arguments)

    monkeypatch.setattr(pipeline, "train_route_choice", record_call)
    fit_destinations = Mock(wraps=pipeline.fit_destination_model)
    monkeypatch.setattr(pipeline, "fit_destination_model", fit_destinations)
    retuned = retune_model(model, trips, is_new, ignore_progress)
    _, destination_start = fit_destinations.call_args.args
    assert destination_start is (model.destination_model if uses_offsets else None)
    [(_, train_set, validation_set, _, warm_start)] = calls
    assert (train_set.trip_count, validation_set.trip_count) == (48, 12)
    assert warm_start.uses_offsets == uses_offsets
    if uses_offsets:
        assert np.isin(validation_set.fingerprint, trips.fingerprint[is_new]).all()
    assert retuned.route_choice.symbolic is model.route_choice.symbolic
    assert retuned.metadata.tuning.trip_count == 60
    assert retuned.record["held_out"]["match"] == 100


@pytest.mark.parametrize(("van_count", "expected_route"), [(1, "abcd"), (40, "abfcd")])
def test_one_busy_driver_does_not_decide_the_route(van_count, expected_route):
    drawn = draw_map(LADDER, LADDER_WAYS)
    direct_trips = [(f"cab{index % 10}", "abcd") for index in range(30)]
    # Two cabs take the detour once, so that the privacy filter does not remove it.
    detour_drivers = ["cab0", "cab1"] + [f"van{index % van_count}" for index in range(120)]
    trips = build_drawn_trips(
        drawn, direct_trips + [(driver, "abfcd") for driver in detour_drivers]
    )
    route_model = train_on_drawn_trips(drawn, trips).route_choice.base_model
    distribution = RouteDistribution.from_waypoints(
        route_model, drawn.segment("ab"), drawn.segment("cd")
    )
    assert drawn.format_route(distribution.find_top_routes(1)[0].segments) == expected_route


@pytest.mark.parametrize("driver", [None, "me"])
def test_unknown_drivers_and_a_fleet_of_one_are_not_capped(driver):
    drawn = draw_map(LADDER, LADDER_WAYS)
    trips = build_drawn_trips(drawn, [(driver, "abcd")] * 20)
    assert compute_trip_weights(drawn.network, trips).tolist() == [1] * 20


def test_offsets_and_routes_are_transferred_to_a_new_map_by_segment_id():
    old = draw_map(LADDER, LADDER_WAYS)
    new = draw_map(LADDER + "\n    y---z", ["yz", "ze", *LADDER_WAYS[:-2], "cf", "be", "ef", "fg"])
    trips = build_drawn_trips(old, [(None, "abcd")] * 10 + [(None, "dcbfg")] * 10)
    choice = train_on_drawn_trips(old, trips).route_choice
    new_costs = transfer_parameters(choice, new.network, ignore_progress).base_model.costs
    for name in ("ab", "bc", "cb", "fg"):
        expected = choice.base_model.costs.segment[old.segment(name)]
        assert new_costs.segment[new.segment(name)] == pytest.approx(expected)

    new_trips = trips.transfer_to_network(old.network, new.network)
    routes = new_trips.routes
    assert new.format_route(routes.get_segments(0)) == "abcd"
    assert new.format_route(routes.get_segments(routes.route_count - 1)) == "dcb"
    assert new_trips.end_observed.tolist() == [True] * 10 + [False] * 10
