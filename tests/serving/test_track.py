"""Tracked vehicles, against the paths that take the whole trace."""

import json
from dataclasses import replace

import numpy as np
import pytest

from irl_core.errors import InputError, TooBigError
from irl_core.models.route_choice.mixture import factorise_component
from irl_core.models.tracking import tokens
from irl_core.network.features import Costs
from routecast.serving.closure_table import read_closures
from routecast.serving.closures import ClosureCache
from routecast.serving.examples import simulate_example_trip
from routecast.serving.predictor import Predictor
from routecast.serving.queries.destination import DestinationRequest
from routecast.serving.queries.likelihood import LikelihoodRequest
from tests.support.drawing import draw_map, to_lat_lon
from tests.support.drawn_fleets import TUESDAY_NOON, build_drawn_trips, train_on_drawn_trips
from tests.support.driving import simulate_drive
from tests.support.service_client import get_lat_lon
from tests.support.tracking import measure_distance, track_points, track_vehicles


@pytest.fixture(scope="module")
def predictor(town_model):
    return Predictor(town_model, "v1")


@pytest.fixture(scope="module")
def trips(town_model):
    return [simulate_example_trip(town_model, seed, detour=seed % 2 == 1) for seed in range(6)]


@pytest.fixture(scope="module")
def points(trips):
    return trips[0]


@pytest.fixture(scope="module")
def state(predictor, points):
    """The state after 12 fixes."""
    return track_points(predictor, points[:12])["state"]


def query_destination(predictor, points):
    return predictor.destination(DestinationRequest(trace={"points": points}))


def query_likelihood(predictor, points, destination):
    return predictor.likelihood(
        LikelihoodRequest(trace={"points": points}, destination=destination)
    )


def close_segments(model, tmp_path, segment_ids):
    path = tmp_path / "closures.csv"
    path.write_text("\n".join(["segment", *segment_ids]))
    predictor = Predictor(model, "v1")
    predictor.closure_cache = ClosureCache(model, read_closures(path))
    return predictor


def assert_same_forecast(reply, expected, tolerance=0.03):
    assert reply["position"]["segment"] == expected["segment"]
    assert reply["position_status"] == expected["position_status"]
    assert (
        measure_distance(reply["estimate"], expected["estimate"])
        <= tolerance * expected["radius_m"]
    )
    assert reply["radius_m"] == pytest.approx(expected["radius_m"], rel=tolerance)


def test_fix_by_fix_replies_agree_with_the_whole_prefix(predictor, trips):
    states = [None] * (2 * len(trips))
    detour_scores = []
    for count in range(1, min(map(len, trips)) + 1):
        vehicles = [
            {"id": index, "points": [trips[index // 2][count - 1]], "state": state}
            | ({"destination": get_lat_lon(trips[index // 2][-1])} if index % 2 else {})
            for index, state in enumerate(states)
        ]
        replies = track_vehicles(predictor, vehicles)
        assert [reply["id"] for reply in replies] == list(range(len(states)))
        states = [reply["state"] for reply in replies]
        if count % 4 != 1:
            continue
        for trip, reply, known in zip(trips, replies[::2], replies[1::2], strict=True):
            expected = query_destination(predictor, trip[:count])
            assert_same_forecast(reply, expected)
            assert reply["remaining_s"] == pytest.approx(expected["remaining_s"], rel=0.05)
            assert reply["detour_score"] is None
            assert measure_distance(reply["position"], trip[count - 1]) < 20

            expected = query_likelihood(predictor, trip[:count], get_lat_lon(trip[-1]))
            assert known["estimate"] == reply["estimate"]
            for name in ("remaining_s", "remaining_interval_s", "detour_score"):
                assert known[name] == pytest.approx(expected[name], rel=0.01, abs=0.01)
            assert known["detour_status"] == expected["detour_status"]
            detour_scores.append(known["detour_score"])
    assert min(detour_scores) < 0.5 < 0.9 < max(detour_scores)


def test_a_reply_depends_on_no_other_vehicle(predictor, trips):
    vehicles = [{"id": 0, "points": trip[:count]} for trip in trips for count in range(1, 9)]
    replies = track_vehicles(predictor, vehicles)
    for index in (0, 20, 47):
        [expected] = track_vehicles(predictor, [vehicles[index]])
        assert replies[index]["state"] == expected["state"]
        assert measure_distance(replies[index]["estimate"], expected["estimate"]) < 1


def test_late_repeated_and_missing_points_change_nothing(predictor, points, state):
    expected = track_points(predictor, [], state)
    assert expected["state"] == state
    assert track_points(predictor, points[8:12], state) == expected | {"ignored_points": 4}
    in_order = track_points(predictor, points[12:15], state)
    assert track_points(predictor, points[14:11:-1], state) == in_order


def test_a_trip_without_times_is_tracked(predictor, points):
    untimed = [get_lat_lon(point) for point in points[:12]]
    reply = track_points(predictor, untimed[9:], track_points(predictor, untimed[:9])["state"])
    assert_same_forecast(reply, query_destination(predictor, untimed))


def test_a_state_does_not_grow_with_the_trip(predictor, points):
    shuttle = (points + points[-2:0:-1]) * 40
    timed = [point | {"time": TUESDAY_NOON + 15 * index} for index, point in enumerate(shuttle)]
    assert len(track_points(predictor, timed[:1000])["state"]) < 700


def test_an_off_map_fix_is_reported_and_then_forgotten(predictor, points, state):
    fault = points[12] | {"lat": 0.0, "lon": 0.0}
    reply = track_points(predictor, [fault], state, horizon_m=500)
    assert_same_forecast(reply, query_destination(predictor, [*points[:12], fault]))
    assert reply["position_status"] == "off_map"
    assert reply["horizon"] == []
    reply = track_points(predictor, points[13:15], reply["state"])
    assert_same_forecast(reply, query_destination(predictor, [*points[:12], fault, *points[13:15]]))


def test_the_horizon_is_a_tree_of_legal_turns(predictor, points):
    vehicles = [{"id": 1, "points": points[:8]}]
    assert "horizon" not in track_vehicles(predictor, vehicles)[0]
    [reply] = track_vehicles(predictor, vehicles, horizon_m=800, geometry=True)
    root, *nodes = horizon = reply["horizon"]
    assert (root["segment"], root["parent"]) == (reply["position"]["segment"], None)
    assert len(nodes) > 2
    for node in nodes:
        parent = horizon[node["parent"]]
        assert node["geometry"]["coordinates"][0] == parent["geometry"]["coordinates"][-1]
        assert 0 < node["probability"] <= parent["probability"]
        assert parent["distance_m"] <= node["distance_m"] <= 800


@pytest.mark.parametrize(
    ("fields", "code", "message"),
    [
        ({"state": "v1.damaged"}, "InvalidValue", "state: damaged"),
        ({"state": "v0.older"}, "InvalidValue", "this release"),
        ({"state": None, "points": []}, "InvalidValue", "points: must have a fix"),
        ({"state": None, "points": [{"lat": 1.0, "lon": 2.0}]}, "NoMatch", "no fix lies near"),
        ({"points": [{"lat": 91.0, "lon": 0.0}]}, "InvalidValue", "points.0.lat"),
        ({"points": [{"lat": 0.0, "lon": 0.0}] * 20_001}, "TooBig", "points"),
        ({"destination": {"lat": 1.0, "lon": 2.0}}, "NoSegment", "destination"),
        ({"destination": {"segment": "1:2:3"}}, "NoSegment", "destination"),
        ({"context": {"departur": 0}}, "InvalidValue", "did you mean"),
        ({"speed": 3}, "InvalidValue", "speed: unknown field"),
    ],
)
def test_an_invalid_vehicle_fails_no_other(predictor, points, state, fields, code, message):
    valid = {"id": "valid", "points": points[12:13], "state": state}
    invalid = valid | {"id": "invalid"} | fields
    first, failed, last = track_vehicles(predictor, [valid, invalid, valid])
    assert first == last
    assert first["state"] != state
    assert failed.keys() == {"id", "error", "state"}
    assert (failed["id"], failed["state"]) == ("invalid", invalid["state"])
    assert failed["error"]["code"] == code
    assert message in failed["error"]["message"]
    assert track_vehicles(predictor, [invalid]) == [failed]


@pytest.mark.parametrize("vehicle", [None, [], {}, {"id": 2**64}, {"id": True, "state": [1]}])
def test_a_malformed_vehicle_has_a_null_id(predictor, vehicle):
    [reply] = track_vehicles(predictor, [vehicle])
    assert (reply["id"], reply["state"], reply["error"]["code"]) == (None, None, "InvalidValue")


def test_only_the_request_itself_can_fail_the_call(predictor):
    assert track_vehicles(predictor, []) == []
    with pytest.raises(TooBigError, match="5000"):
        track_vehicles(predictor, [{}] * 5001)
    with pytest.raises(InputError, match="horizon_m"):
        track_vehicles(predictor, [], horizon_m=-1)


def test_any_record_with_a_valid_checksum_gets_a_finite_reply_or_an_error(
    predictor, points, state, full
):
    """Each field takes random bytes, or the limits of its range."""
    rng = np.random.default_rng(0)
    original = np.frombuffer(tokens.unpack_record(state), tokens._RECORD_DTYPE)
    encodings = {
        f"{array_name}.{name}": encoding
        for array_name, fields in tokens._FIELDS.items()
        for name, encoding in fields.items()
    }
    vehicles = []
    for index in range(5000 if full else 300):
        record = original.copy()
        for name in rng.choice(record.dtype.names, rng.integers(1, 6)):
            values = record[name]
            if name in encodings and rng.random() < 0.8:
                choices = [encodings[name].minimum, encodings[name].maximum, 0, 1]
                mask = rng.random(values.shape) < 0.7
                values[mask] = rng.choice(choices, mask.sum())
            else:
                values[:] = np.frombuffer(rng.bytes(values.nbytes), values.dtype).reshape(
                    values.shape
                )
        vehicle = {"id": index, "points": points[12 : 12 + index % 3]}
        vehicle["destination"] = get_lat_lon(points[-1]) if index % 2 else None
        vehicles.append(vehicle | {"state": tokens.pack_record(record.tobytes())})
    replies = track_vehicles(predictor, vehicles, horizon_m=300)
    answered = [reply for reply in replies if "error" not in reply]
    assert len(vehicles) / 3 < len(answered) < len(vehicles)
    json.dumps(answered, allow_nan=False)
    assert not tokens.decode_tokens([reply["state"] for reply in answered]).errors


def test_closures_ahead_change_the_horizon_and_the_time(predictor, points, state, tmp_path):
    destination = get_lat_lon(points[-1])
    before = track_points(predictor, [], state, horizon_m=1000, destination=destination)
    closed_id = max(before["horizon"][4:], key=lambda node: node["probability"])["segment"]
    closed = close_segments(predictor.model, tmp_path, [closed_id])
    after = track_points(closed, [], state, horizon_m=1000, destination=destination)
    assert closed_id not in [node["segment"] for node in after["horizon"]]
    expected = query_likelihood(closed, points[:12], destination)
    assert after["remaining_s"] == pytest.approx(expected["remaining_s"], rel=0.01)
    assert_same_forecast(after, query_destination(closed, points[:12]))


@pytest.mark.parametrize("first_closed_fix", [0, 10])
def test_a_trip_on_a_closed_road_ignores_closures(predictor, points, tmp_path, first_closed_fix):
    closed_id = query_destination(predictor, points[:5])["segment"]
    closed = close_segments(predictor.model, tmp_path, [closed_id])
    reply = {"state": None}
    for index, point in enumerate(points[:20]):
        reply = track_points(
            closed if index >= first_closed_fix else predictor, [point], reply["state"]
        )
    assert_same_forecast(reply, query_destination(predictor, points[:20]))


def test_a_model_with_other_costs_keeps_the_detour_score(predictor, trips):
    """Summed costs on the old scale would look like a large saving, and hide the detour."""
    choice = predictor.model.route_choice

    def scale_costs(latent_classes):
        return tuple(
            item._replace(
                component=factorise_component(
                    choice.symbolic,
                    Costs(*(1.3 * np.array(costs) for costs in item.component.costs)),
                )
            )
            for item in latent_classes
        )

    scaled = replace(
        choice,
        classes=scale_costs(choice.classes),
        outlier_classes=scale_costs(choice.outlier_classes),
    )
    switched = Predictor(replace(predictor.model, route_choice=scaled), "v2")
    for trip in trips[:4]:
        count = len(trip) * 3 // 4
        destination = get_lat_lon(trip[-1])
        state = track_points(predictor, trip[:count])["state"]
        reply = track_points(switched, trip[count : count + 1], state, destination=destination)
        expected = query_likelihood(switched, trip[: count + 1], destination)
        assert reply["detour_score"] == pytest.approx(expected["detour_score"], abs=0.05)
        assert_same_forecast(reply, query_destination(switched, trip[: count + 1]), tolerance=0.1)


def test_a_state_survives_a_new_map():
    """New side streets split the origin and later segments, and move the projection's centre."""
    picture = """
        a-k-b-l-c-m-d-n-e-o-p
        | | | | | | | | | | |
        f-q-g-r-h-s-i-t-j-u-v-------------------------------------------------w-x-y
    """
    old_ways = ["akblcmdneop", "fqgrhsitjuv", "af", "bg", "ch", "di", "ej", "pv"]
    old_map = draw_map(picture, old_ways, scale=4)
    new_map = draw_map(picture, [*old_ways, "kq", "lr", "ms", "nt", "vw", "wx", "xy"], scale=4)
    assert old_map.network.projection != new_map.network.projection
    old, new = (
        Predictor(
            train_on_drawn_trips(
                drawn, build_drawn_trips(drawn, [(f"cab{index}", route) for index in range(12)])
            ),
            "v1",
        )
        for drawn, route in ((old_map, "abcdep"), (new_map, "akblcmdnep"))
    )
    points = [
        dict(zip(("lat", "lon"), to_lat_lon(position), strict=True))
        | {"time": TUESDAY_NOON + 9 * index}
        for index, position in enumerate(simulate_drive(old_map, "ap", 90))
    ]
    destination = new_map.point("op")
    for count in (3, 12):
        state = track_points(old, points[:count])["state"]
        reply = track_points(new, points[count : count + 2], state, destination=destination)
        assert_same_forecast(reply, query_destination(new, points[: count + 2]), tolerance=0.2)
        expected = query_likelihood(new, points[: count + 2], destination)
        assert reply["remaining_s"] == pytest.approx(expected["remaining_s"], rel=0.01)
        assert reply["detour_score"] <= 0.75
