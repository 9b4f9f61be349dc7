"""The privacy filter's rules, and attacks on models that were trained through it."""

import re
from collections import Counter
from dataclasses import replace
from itertools import pairwise, permutations

import numpy as np
import pytest

import routecast
from irl_core.models.destination.forecast import forecast_destination
from irl_core.models.destination.prefix_posterior import PartialTrip
from irl_core.training.contributors import identify_contributors
from irl_core.training.destination_prior import EndAreas, PriorFitter
from irl_core.training.pipeline import (
    attach_held_out_scores,
    requires_full_training,
    update_model,
    warm_start_route_choice,
)
from irl_core.training.privacy import PrivacyFilter
from irl_core.training.training_trips import TrainingTrips
from irl_core.training.travel_time import fit_travel_times
from irl_core.trips.context import TripContext, compute_driver_key
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.progress import ignore_progress
from tests.support.drawing import draw_map
from tests.support.drawn_fleets import (
    TUESDAY_NOON,
    build_drawn_trips,
    remove_driver_ids,
    train_on_drawn_trips,
)
from tests.support.driving import build_fixes, build_trips, simulate_drive
from tests.support.fleets import match_demonstrations, simulate_fleet_trips, write_trips
from tests.support.models import build_route

# The fleet drives along the main road from a to l. The quiet streets n-o-p and q-r-s are alike in
# every feature, and so are the turns into them.
PICTURE = """
                        p       s
                        |       |
                      1-o     2-r
                        |       |
                      3-n     4-q
                        |       |
    a---b---c---d---e---f---g---h---i---j---k---l
        |   |   |   |       |       |   |   |
        A   B   C   D       E       F   G   H
"""
MAIN_ROAD = "abcdefghijkl"
SIDE_STREETS = ["bA", "cB", "dC", "eD", "gE", "iF", "jG", "kH", "o1", "r2", "n3", "q4"]
QUIET_STREET = "fnop"
TWIN_STREET = "hqrs"


@pytest.fixture(scope="module")
def drawn():
    ways = {MAIN_ROAD: {"highway": "primary"}, QUIET_STREET: {}, TWIN_STREET: {}}
    return draw_map(PICTURE, ways | {name: {} for name in SIDE_STREETS}, scale=8)


def list_fleet_trips():
    """Return trips along the main road, by six drivers, between many different ends."""
    ends = [(start, stop) for start, stop in permutations(range(12), 2) if abs(start - stop) > 3]
    return [
        (f"cab{index % 6}", MAIN_ROAD[start : stop + 1] or MAIN_ROAD[stop : start + 1][::-1])
        for index, (start, stop) in enumerate(ends)
    ]


def list_commuter_trips(street, trip_count=20, driver="ana"):
    outbound = MAIN_ROAD[: MAIN_ROAD.index(street[0])] + street
    return [(driver, outbound[:: -1 if index % 2 else 1]) for index in range(trip_count)]


def build_fleet(drawn, planted_trips, **context):
    """The planted trips take three times as long as the fleet's, to mark the times they touch."""
    fleet_trips = list_fleet_trips()
    ratios = [1.0] * len(fleet_trips) + [3.0] * len(planted_trips)
    return build_drawn_trips(drawn, fleet_trips + planted_trips, ratios, **context)


def list_street_segments(drawn, street):
    return np.concatenate([drawn.route(street), drawn.route(street[::-1])])


def get_street_offsets(drawn, model, street):
    parameters = model.route_choice.classes[0].parameters
    return parameters.segment_offsets[list_street_segments(drawn, street)]


def compute_cell_probabilities(drawn, model, junctions, driver=None):
    route_model = model.route_choice.base_model
    prefix = PartialTrip.from_routes(
        route_model, build_route(drawn.network, drawn.route(junctions))
    )
    context = TripContext(driver=compute_driver_key(driver))
    forecast, _ = forecast_destination(model, prefix, context, route_model)
    return forecast.distribution.probabilities


@pytest.mark.parametrize("seed", range(5))
def test_weights_agree_with_counting_by_hand(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(25, size=200) * 10**15
    contributors = rng.integers(-4, 4, size=200)
    counts = Counter(zip(groups, contributors, strict=True))

    def get_third_highest(group, has_id):
        ranking = [
            n for (key, label), n in counts.items() if key == group and (label >= 0) == has_id
        ]
        return sorted([*ranking, 0, 0, 0], reverse=True)[2]

    expected = [
        min(
            max(get_third_highest(group, True), get_third_highest(group, False))
            / counts[group, label],
            1,
        )
        for group, label in zip(groups, contributors, strict=True)
    ]
    assert PrivacyFilter(contributors).compute_weights(groups).tolist() == expected


def test_split_routes_hold_exactly_the_turns_of_three_drivers(town, reference_model):
    fleet = simulate_fleet_trips(reference_model, 60, 0, list("abcdefg"))
    trips = match_demonstrations(town, fleet)
    privacy = PrivacyFilter.from_trips(town, trips)

    def list_driver_turns(demonstrations):
        return sorted(
            (turn, demonstrations.driver[trip])
            for route, trip in enumerate(demonstrations.route_trip)
            for turn in pairwise(demonstrations.routes.get_segments(route).tolist())
        )

    driver_counts = Counter(turn for turn, _ in set(list_driver_turns(trips)))
    expected = [row for row in list_driver_turns(trips) if driver_counts[row[0]] >= 3]
    shared_trips, _ = privacy.split_trips(town, trips)
    assert 0 < len(expected) < len(list_driver_turns(trips))
    assert list_driver_turns(shared_trips) == expected
    assert np.diff(shared_trips.routes.offsets).min() > 1
    assert not len(shared_trips.routes.find_illegal_steps())
    assert not shared_trips.end_observed.any()


def test_a_rare_turn_between_shared_segments_is_cut(drawn):
    common_trips = [(driver, route) for driver in "xyz" for route in ("abcd", "CdcB")]
    trips = build_drawn_trips(drawn, [*common_trips, ("ana", "abcB")])
    shared_trips, _ = PrivacyFilter.from_trips(drawn.network, trips).split_trips(
        drawn.network, trips
    )
    assert drawn.format_route(shared_trips.routes.get_segments(6)) == "abc"


def test_ends_that_jitter_across_junctions_are_one_contributor(drawn):
    # The segments are 800 m long, so their midpoints would be in different areas.
    variants = ["abcdefn", "bcdefno", "Abcdefn3", "onfedcba", "nfedcb", "3nfedcbA"]
    trips = build_drawn_trips(drawn, [(None, route) for route in [*variants, "bcdefn", "ghijkl"]])
    labels = identify_contributors(drawn.network, trips)
    assert len(set(labels[:-1])) == 1
    assert labels[-1] != labels[0]


@pytest.mark.parametrize("seed", range(5))
def test_a_commuter_among_anonymous_trips_stays_one_contributor(town, reference_model, seed):
    rng = np.random.default_rng(seed)
    fleet = match_demonstrations(town, simulate_fleet_trips(reference_model, 60, 0))
    commute = fleet.take(np.full(20, seed))
    for steps in (commute.routes.offsets[:-1], commute.routes.offsets[1:] - 1):
        distances = np.abs(
            town.complex_midpoints - town.complex_midpoints[commute.routes.segment[steps[0]]]
        )
        commute.routes.segment[steps] = rng.choice(np.flatnonzero(distances < 100), len(steps))
    labels = identify_contributors(town, Demonstrations.concatenate([commute, fleet]))
    assert len(set(labels[:20])) < 3
    assert len(set(labels)) > 30


def test_blank_ids_do_not_count_a_known_driver_again(drawn):
    planted_trips = [(driver, "abcdefnop") for driver in ("ana", "bo", None, None)]
    trips = build_fleet(drawn, planted_trips)
    shared_trips, _ = PrivacyFilter.from_trips(drawn.network, trips).split_trips(
        drawn.network, trips
    )
    assert not np.isin(drawn.route(QUIET_STREET), shared_trips.routes.segment).any()


def test_ends_count_in_the_finest_area_with_three_contributors():
    areas = np.array([[0, 1, 2, 3, 4], [5, 5, 5, 5, 6]])
    locations = np.array([0, 0, 0, 1, 1, 1, 1, 2, 3, 4])
    privacy = PrivacyFilter(np.array([0, 1, 2, 7, 7, 7, 7, 8, 9, 7]))
    ends = privacy.generalise_areas(areas, locations)
    assert ends.area.tolist() == [0, 0, 0, 5, 5, 5, 5, 5, 5, -1]
    assert ends.weight.tolist() == [1, 1, 1, 0.25, 0.25, 0.25, 0.25, 1, 1, 0]


def test_sampled_ends_follow_the_spread_of_ends(town):
    end_areas = EndAreas.from_network(town)
    locations = np.arange(0, town.segment_count, 40)
    ends = PrivacyFilter(np.arange(len(locations))).generalise_areas(end_areas.areas, locations)
    expected = end_areas.spread_ends(ends)
    areas = np.repeat(ends.area[ends.area >= 0], 4000)
    sampled = end_areas.sample_segments(areas, np.random.default_rng(0))
    assert expected.sum() == pytest.approx(ends.weight.sum())
    np.testing.assert_allclose(
        np.bincount(sampled, minlength=len(expected)) / 4000, expected, atol=0.02
    )


def train_from_gps(drawn, directory, planted_trips, has_ids):
    """Train through the public API, on a file of GPS fixes."""
    fleet_trips = list_fleet_trips()
    traces = []
    for index, (_, junctions) in enumerate(fleet_trips + planted_trips):
        points = simulate_drive(drawn, junctions, 200.0, 100.0)
        interval_s = 15 if index < len(fleet_trips) else 45
        times = TUESDAY_NOON + 7 * 86_400 * index + interval_s * np.arange(len(points))
        traces.append(build_fixes(points, time=times))
    trips = build_trips(*traces)
    drivers = [driver if has_ids else "" for driver, _ in fleet_trips + planted_trips]
    trips = replace(trips, labels=replace(trips.labels, drivers=drivers))
    directory.mkdir()
    return routecast.train(drawn.network, write_trips(directory / "trips.csv", trips))


@pytest.mark.parametrize(("trip_count", "has_ids"), [(1, False), (20, True)])
@pytest.mark.usefixtures("short_mlp_training")
def test_outputs_do_not_tell_which_of_two_quiet_streets_was_driven(
    drawn, tmp_path, trip_count, has_ids
):
    network = drawn.network

    def collect_outputs(street):
        trips = [("ana", street[:: -1 if index % 2 else 1]) for index in range(trip_count)]
        model = train_from_gps(drawn, tmp_path / street, trips, has_ids)
        assert model.record["privacy"]["filter"] == "applied"
        assert model.record["privacy"]["dropped_step_fraction"] > 0
        model.report(tmp_path / "report.html")
        drawn_paths = re.findall(r' d="([^"]*)"', (tmp_path / "report.html").read_text("utf-8"))
        export = (
            model.costs().to_polars().select("cost", "turn_cost", "duration_s", "trips", "liking_s")
        )
        reply_values = []
        for queried_street in (QUIET_STREET, TWIN_STREET):
            segments = network.format_segment_ids(drawn.route(queried_street))
            [route] = model.routes({"segment": segments[0]}, {"segment": segments[-1]})["routes"]
            likelihood = model.likelihood(segments=segments)
            reply_values += [route["duration_s"], likelihood["log_probability"]]
        return drawn_paths, export.to_numpy(), reply_values

    paths, export, replies = collect_outputs(QUIET_STREET)
    twin_paths, twin_export, twin_replies = collect_outputs(TWIN_STREET)
    assert any(paths)
    assert paths == twin_paths
    np.testing.assert_allclose(export, twin_export, rtol=1e-3, atol=0.01)
    np.testing.assert_allclose(replies, twin_replies, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("trip_count", "has_ids"), [(1, True), (20, False), (20, True)])
def test_destinations_do_not_tell_which_of_two_quiet_streets_was_driven(drawn, trip_count, has_ids):
    def predict_destinations(street):
        planted_trips = [("ana", street[:: -1 if index % 2 else 1]) for index in range(trip_count)]
        trips = build_fleet(drawn, planted_trips)
        model = train_on_drawn_trips(drawn, trips if has_ids else remove_driver_ids(trips))
        return [compute_cell_probabilities(drawn, model, prefix) for prefix in ("abc", "fn", "hq")]

    # A planted end may count in a large square, and the two streets need not share theirs.
    np.testing.assert_allclose(
        predict_destinations(QUIET_STREET), predict_destinations(TWIN_STREET), atol=0.02
    )


@pytest.mark.parametrize(
    ("has_ids", "method"), [(True, "maxent"), (False, "maxent"), (True, "apprenticeship")]
)
def test_a_commuter_marks_neither_the_home_nor_the_cut(drawn, has_ids, method):
    trips = build_fleet(drawn, list_commuter_trips(QUIET_STREET, 60))
    model = train_on_drawn_trips(
        drawn, trips if has_ids else remove_driver_ids(trips), method=method
    )
    street = list_street_segments(drawn, QUIET_STREET)
    twin = list_street_segments(drawn, TWIN_STREET)
    seconds = model.travel_times.segment_seconds
    np.testing.assert_allclose(seconds[:, street], seconds[:, twin], rtol=1e-3)
    costs = model.route_choice.base_model.costs.segment
    np.testing.assert_allclose(costs[street], costs[twin], atol=0.02)
    assert not model.segment_statistics.trip_band[street].any()
    assert model.segment_statistics.trip_band[drawn.segment("ab")] < 16

    probabilities = compute_cell_probabilities(drawn, model, "abc")
    segment_cell = model.destination_model.prior.cells.segment_cell
    home, cut, twin_home, beyond_cut = segment_cell[
        [drawn.segment(name) for name in ("op", "ef", "rs", "fg")]
    ]
    assert probabilities[home] < 0.05
    assert probabilities[home] < 3 * probabilities[twin_home]
    assert probabilities[cut] < 2 * probabilities[beyond_cut]


def test_three_drivers_make_a_street_known(drawn):
    trips = build_fleet(drawn, [(driver, "abcdefnop") for driver in "xyz" * 7])
    model = train_on_drawn_trips(drawn, trips)
    home = drawn.segment("op")
    assert model.segment_statistics.trip_band[home] == 16
    probabilities = compute_cell_probabilities(drawn, model, "abc")
    assert probabilities.argmax() == model.destination_model.prior.cells.segment_cell[home]


def test_a_period_with_one_driver_gets_no_separate_times(drawn):
    trips = build_fleet(drawn, [("ana", "abcdef")] * 20)
    is_planted = trips.driver == compute_driver_key("ana")
    trips = replace(trips, departure=trips.departure + 14 * 3600 * is_planted)
    times = fit_travel_times(TrainingTrips.build(drawn.network, trips), "UTC")
    night_seconds = times.compute_segment_seconds(TripContext(hour=2))
    np.testing.assert_array_equal(night_seconds, times.segment_seconds[-1])


def test_rare_context_values_are_not_stored(drawn):
    fleet_count = len(list_fleet_trips())
    customers = ["street"] * fleet_count + ["mrs silva"] * 100
    trips = build_fleet(drawn, [("ana", "abcdef")] * 100, customer=customers)
    prior = PriorFitter(TrainingTrips.build(drawn.network, trips), "UTC").fit_prior()
    assert prior.context_values == ["customer=street"]
    assert set(prior.by_value.key) == {0}


def test_driver_history_changes_only_replies_for_a_driver_id(drawn):
    trips = build_fleet(drawn, list_commuter_trips(QUIET_STREET, 40))
    without_history = train_on_drawn_trips(drawn, trips)
    with_history = train_on_drawn_trips(drawn, trips, driver_history=True)
    expected = compute_cell_probabilities(drawn, without_history, "abc")
    for model, driver in ((without_history, "ana"), (with_history, None), (with_history, "nobody")):
        np.testing.assert_array_equal(
            compute_cell_probabilities(drawn, model, "abc", driver), expected
        )
    np.testing.assert_equal(
        *(model.destination_model.prior.cells for model in (with_history, without_history))
    )
    home = with_history.destination_model.prior.cells.segment_cell[drawn.segment("op")]
    assert compute_cell_probabilities(drawn, with_history, "abc", "ana")[home] > 0.3


@pytest.mark.parametrize("drivers", [["ana"], ["ana", "bo"], [None]])
def test_fewer_than_three_contributors_make_an_unfiltered_personal_model(drawn, drivers):
    trips = [trip for driver in drivers for trip in list_commuter_trips(QUIET_STREET, 20, driver)]
    model = train_on_drawn_trips(drawn, build_drawn_trips(drawn, trips))
    expected = {"filter": "personal", "contributors": len(drivers), "dropped_step_fraction": 0.0}
    assert model.record["privacy"] == expected
    home = model.destination_model.prior.cells.segment_cell[drawn.segment("op")]
    assert compute_cell_probabilities(drawn, model, "abc").argmax() == home


@pytest.mark.parametrize("method", ["maxent", "apprenticeship"])
@pytest.mark.usefixtures("short_mlp_training")
def test_three_drivers_who_share_no_road_get_the_prior(drawn, method):
    trips = build_drawn_trips(drawn, [("x", "abcd"), ("y", "fnop"), ("z", "ijkl")] * 3)
    model = train_on_drawn_trips(drawn, trips, method=method)
    assert model.metadata.privacy.dropped_step_fraction == 1
    assert not model.segment_statistics.trip_band.any()
    assert compute_cell_probabilities(drawn, model, "abc").sum() == pytest.approx(1)


@pytest.mark.usefixtures("short_mlp_training")
def test_an_unfiltered_model_is_not_a_warm_start(drawn):
    commuter_trips = list_commuter_trips(QUIET_STREET)
    personal_model = train_on_drawn_trips(drawn, build_drawn_trips(drawn, commuter_trips))
    metadata = personal_model.metadata.model_copy(update={"privacy": None})
    released_model = replace(personal_model, metadata=metadata)
    trips = build_fleet(drawn, commuter_trips)
    expected = train_on_drawn_trips(drawn, trips)
    assert not requires_full_training(expected, trips)
    for model in (personal_model, released_model):
        assert requires_full_training(model, trips)
        updated = update_model(model, trips, ignore_progress)
        assert updated.record == expected.record
        np.testing.assert_equal(updated.destination_model.mlp, expected.destination_model.mlp)


@pytest.mark.usefixtures("short_mlp_training")
def test_a_warm_start_forgets_what_fell_below_the_threshold(drawn):
    fleet_count = len(list_fleet_trips())
    loops = [(driver, "defnopono1") for driver in "xyz" * 7]
    trips = build_fleet(drawn, loops, job=[""] * fleet_count + ["school run"] * len(loops))
    model = train_on_drawn_trips(drawn, trips)
    choice = model.route_choice
    school_class = choice.classes[0]._replace(parent=0, context_value="job=school run")
    choice = replace(choice, classes=(choice.classes[0], school_class))
    assert len(warm_start_route_choice(choice, trips, model.config, ignore_progress).classes) == 2
    assert get_street_offsets(drawn, model, QUIET_STREET).min() < -0.05

    remaining_trips = trips.filter(trips.driver != compute_driver_key("z"))
    updated = update_model(replace(model, route_choice=choice), remaining_trips, ignore_progress)
    assert updated.record["classes"] == []
    np.testing.assert_allclose(
        get_street_offsets(drawn, updated, QUIET_STREET),
        get_street_offsets(drawn, updated, TWIN_STREET),
        atol=0.01,
    )


@pytest.mark.usefixtures("short_mlp_training")
def test_held_out_scores_are_measured_on_whole_trips(drawn):
    trips = build_fleet(drawn, [])
    model = train_on_drawn_trips(drawn, trips)
    test_set = build_drawn_trips(drawn, [("ana", "defnopono1")])
    scores = attach_held_out_scores(model, trips, test_set).metadata.held_out
    expected = model.route_choice.base_model.compute_log_probabilities(test_set.routes)[0]
    assert (scores.trip_count, scores.log_probability) == (1, round(expected, 3))
    assert scores.match < 100
    no_trips = test_set.take(np.zeros(0, int))
    assert attach_held_out_scores(model, trips, no_trips).record["held_out"] == {"trips": 0}
