"""Replies for trips in progress: their consistency, and trips that leave the map."""

import json
from dataclasses import replace

import numpy as np
import pytest

import routecast
from irl_core.training.destination_exits import generalise_exits
from irl_core.training.privacy import PrivacyFilter
from irl_core.trips.context import compute_driver_key
from routecast.serving.predictor import Predictor
from routecast.serving.queries.destination import DestinationRequest
from routecast.storage.trip_store import TripStore
from tests.support.drawing import PROJECTION, draw_map, to_lat_lon
from tests.support.drawn_fleets import TUESDAY_NOON, train_on_drawn_trips
from tests.support.driving import build_fixes, build_training_set, build_trips, simulate_drive
from tests.support.fleets import write_trips

# Blocks of 400 m. The one-way road e-x leaves the map, towards an airport 6 km beyond x.
PICTURE = """
    a---b---c---d---e---x
    |   |   |   |   |
    f---g---h---i---j
"""
STEP_M = 150.0
INTERVAL_S = 15.0
AIRPORT_M = 6000.0


@pytest.fixture(scope="module")
def drawn():
    ways = {name: {} for name in ["abcde", "fghij", "af", "bg", "ch", "di", "ej"]}
    return draw_map(PICTURE, ways | {"ex": {"highway": "primary", "oneway": "yes"}}, scale=4)


def drive_off_map(drawn, junctions, distance_m=AIRPORT_M):
    """Return points along `junctions`, and then east of the last one up to `distance_m`."""
    east_m = np.arange(STEP_M, distance_m + 1, STEP_M)
    beyond = drawn.positions[junctions[-1]] + np.outer(east_m, [1, 0])
    return np.vstack([simulate_drive(drawn, junctions, STEP_M), beyond])


@pytest.fixture(scope="module")
def airport_model(drawn, tmp_path_factory):
    """Half of the trips that start along a-b-c go to the airport, and none of the others."""
    paths = [
        drive_off_map(drawn, "abcdex"),
        simulate_drive(drawn, "abcdej", STEP_M),
        simulate_drive(drawn, "jihgf", STEP_M),
    ] * 60
    traces = [
        build_fixes(
            points, time=TUESDAY_NOON + 86_400 * index + INTERVAL_S * np.arange(len(points))
        )
        for index, points in enumerate(paths)
    ]
    trips = build_trips(*traces)
    drivers = [f"cab{index % 5}" for index in range(len(traces))]
    trips = replace(trips, labels=replace(trips.labels, drivers=drivers))
    directory = tmp_path_factory.mktemp("airport")
    path = write_trips(directory / "trips.csv", trips)
    return routecast.train(drawn.network, path, directory / "store")


def build_points(positions):
    return [
        dict(zip(("lat", "lon"), to_lat_lon(position), strict=True))
        | {"time": TUESDAY_NOON + INTERVAL_S * index}
        for index, position in enumerate(positions)
    ]


def measure_airport_distance(drawn, point):
    x, y = PROJECTION.project_point(point["lat"], point["lon"])
    return np.hypot(*(drawn.positions["x"] + [AIRPORT_M, 0] - [x, y]))


def assert_consistent(reply):
    json.dumps(dict(reply), allow_nan=False)
    lower_s, upper_s = reply["remaining_interval_s"]
    assert 0 <= lower_s <= reply["remaining_s"] <= upper_s < 7200
    assert 0 <= reply["leaves_map_probability"] <= 1
    if reply["next_turns"]:
        turn_probability = sum(turn["probability"] for turn in reply["next_turns"])
        assert turn_probability + reply["stop_probability"] == pytest.approx(1)


def test_the_store_keeps_a_coarse_end_of_trips_that_left_the_map(drawn, airport_model):
    model = airport_model.store.load("v1")
    trips = TripStore(airport_model.store).load_training_trips(model.sources)
    assert trips.leaves_map.sum() == 60
    assert (trips.leaves_map != trips.end_observed).all()
    [[lat, lon]] = np.unique(trips.off_map_end[trips.leaves_map], axis=0)
    assert 0 < measure_airport_distance(drawn, {"lat": lat, "lon": lon}) < 160


@pytest.mark.parametrize(("junctions", "expected"), [("abc", 0.5), ("jih", 0), ("abcdex", 1)])
def test_the_probability_of_leaving_the_map_is_learned(drawn, airport_model, junctions, expected):
    reply = airport_model.destination(build_points(simulate_drive(drawn, junctions, STEP_M)))
    assert_consistent(reply)
    assert reply["position_status"] == "on_map"
    assert reply["leaves_map_probability"] == pytest.approx(expected, abs=0.12)
    if expected == 1:
        assert measure_airport_distance(drawn, reply["estimate"]) < 450
        assert reply["destinations"][0]["off_map"]
        assert reply["remaining_s"] == pytest.approx(AIRPORT_M / STEP_M * INTERVAL_S, rel=0.2)


def test_a_vehicle_beyond_the_map_has_no_stale_position(drawn, airport_model):
    points = build_points(drive_off_map(drawn, "abcdex", 3000))
    reply = airport_model.destination(points, flow=True, region=True)
    assert_consistent(reply)
    assert reply["position_status"] == "off_map"
    assert (reply["segment"], reply["next_turns"], reply["route"]) == (None, [], None)
    assert reply["leaves_map_probability"] == 1
    assert measure_airport_distance(drawn, reply["estimate"]) < 450
    assert reply["remaining_s"] == pytest.approx(3000 / STEP_M * INTERVAL_S, rel=0.2)


def test_a_vehicle_that_leaves_where_no_trip_did_is_not_sent_to_the_airport(drawn, airport_model):
    west = drawn.positions["f"] - np.outer(np.arange(1, 11) * STEP_M, [1, 0])
    points = build_points(np.vstack([simulate_drive(drawn, "jihgf", STEP_M), west]))
    reply = airport_model.destination(points)
    assert_consistent(reply)
    assert reply["estimate"]["lon"] <= points[-1]["lon"]


def test_a_short_excursion_far_from_the_learned_exit_is_not_sent_to_the_airport(
    drawn, airport_model
):
    south = drawn.positions["f"] - np.outer([1, 2], [0, STEP_M])
    points = build_points(np.vstack([simulate_drive(drawn, "cbaf", STEP_M), south]))
    reply = airport_model.destination(points)
    assert reply["position_status"] == "off_map"
    assert measure_airport_distance(drawn, reply["estimate"]) > AIRPORT_M


def test_a_fix_at_null_island_does_not_move_the_estimate(drawn, airport_model):
    points = build_points(simulate_drive(drawn, "jih", STEP_M))
    expected = airport_model.destination(points)
    reply = airport_model.destination(
        [*points, {"lat": 0, "lon": 0, "time": points[-1]["time"] + 1}]
    )
    assert reply["position_status"] == "off_map"
    assert reply["estimate"] == pytest.approx(expected["estimate"], abs=1e-3)


@pytest.mark.parametrize(("drivers", "expected_count"), [("aaaaab", 0), ("abcabc", 6)])
def test_an_end_beyond_the_map_needs_three_contributors(drawn, drivers, expected_count):
    trips = build_training_set(drawn, build_fixes(drive_off_map(drawn, "abcdex"), INTERVAL_S))
    trips = trips.take(np.zeros(6, int))
    trips = replace(trips, driver=np.array(list(map(compute_driver_key, drivers))))
    privacy = PrivacyFilter(np.unique(trips.driver, return_inverse=True)[1])
    assert trips.leaves_map.all()
    assert len(generalise_exits(drawn.network, trips, privacy).trip) == expected_count


def test_one_candidate_gets_the_time_of_its_route(drawn, airport_model):
    points = build_points(simulate_drive(drawn, "abc", STEP_M))
    candidate = to_lat_lon((drawn.positions["i"] + drawn.positions["j"]) / 2)
    reply = airport_model.destination(points, candidates=[candidate])
    assert_consistent(reply)
    assert reply["remaining_s"] == reply["route"]["duration_s"]
    assert reply["remaining_interval_s"] == reply["route"]["duration_interval_s"]
    assert reply["stop_probability"] == reply["leaves_map_probability"] == 0


def test_a_dead_end_of_a_model_without_exits_gives_a_sane_time(drawn, airport_model):
    trips = TripStore(airport_model.store).load_training_trips(
        airport_model.store.load("v1").sources
    )
    untimed_trips = trips.filter(trips.end_observed).take(np.arange(50))
    untimed_trips = replace(untimed_trips, entry_seconds=untimed_trips.entry_seconds * np.nan)
    model = train_on_drawn_trips(drawn, untimed_trips)
    request = DestinationRequest(segments=drawn.network.format_segment_ids(drawn.route("cdex")))
    reply = Predictor(model, "v1").destination(request)
    assert not model.destination_model.time_mlps
    assert_consistent(reply)
    assert reply["remaining_s"] < 900


@pytest.mark.parametrize("variant", ["timed", "untimed", "parked for a day"])
def test_replies_are_consistent_at_every_stage(town_store, variant):
    model = routecast.load(town_store.directory)
    for seed in range(4):
        points = model.example(seed)
        if variant == "untimed":
            points = [{"lat": point["lat"], "lon": point["lon"]} for point in points]
        for fix_count in (1, 2, len(points) // 2, len(points)):
            prefix = points[:fix_count]
            if variant == "parked for a day":
                prefix.append(prefix[-1] | {"time": prefix[-1]["time"] + 86_400})
            assert_consistent(model.destination(prefix))
