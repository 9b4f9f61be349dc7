"""`/v1/track` over HTTP."""

import json
from dataclasses import replace

import pytest

from routecast.serving.examples import simulate_example_trip
from routecast.serving.predictor import Predictor
from routecast.serving.requests import MAX_BODY_BYTES
from routecast.serving.tracking.schemas import MAX_TRACK_BODY_BYTES
from tests.support.service_client import get_lat_lon, post_request
from tests.support.service_process import run_service, wait_until
from tests.support.tracking import track_points


def test_replies_and_errors_follow_the_schema(client, example_bodies):
    body = example_bodies["track"]
    vehicles = [*body["vehicles"], {"id": 7, "state": "lost"}, "cab"]
    *answered, damaged, malformed = post_request(client, "track", **body | {"vehicles": vehicles})[
        "vehicles"
    ]
    assert all(vehicle["horizon"] for vehicle in answered)
    assert (damaged["id"], damaged["state"], damaged["error"]["code"]) == (
        7,
        "lost",
        "InvalidValue",
    )
    assert malformed["id"] is None


def test_the_body_may_exceed_the_limit_of_other_paths(client):
    for size, expected_status in ((MAX_BODY_BYTES, 200), (MAX_TRACK_BODY_BYTES, 413)):
        content = b'{"vehicles": []}' + b" " * size
        response = client.post(
            "/v1/track", content=content, headers={"Content-Type": "application/json"}
        )
        assert response.status_code == expected_status


def test_two_processes_serve_one_trip_across_a_model_switch(store_copy, town_model, tmp_path):
    times = town_model.travel_times
    slower_model = replace(
        town_model, travel_times=times._replace(segment_seconds=2 * times.segment_seconds)
    )
    predictors = {"v1": Predictor(town_model, "v1"), "v2": Predictor(slower_model, "v2")}
    points = simulate_example_trip(town_model, seed=0)[:16]
    destination = get_lat_lon(simulate_example_trip(town_model, seed=0)[-1])
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    with (
        run_service(store_copy, tmp_path / "first") as first,
        run_service(store_copy, tmp_path / "second") as second,
    ):
        state = None
        for index, point in enumerate(points):
            if index == 10:
                store_copy.publish(slower_model)
                wait_until(lambda: first.get_model_version() == second.get_model_version() == "v2")
            vehicle = {"id": "cab", "points": [point], "state": state, "destination": destination}
            _, content = (first, second)[index % 2].send_request(
                "/v1/track", {"vehicles": [vehicle]}
            )
            response = json.loads(content)
            assert response["model_version"] == ("v1" if index < 10 else "v2")
            [reply] = response["vehicles"]
            predictor = predictors[response["model_version"]]
            expected = track_points(predictor, points[: index + 1], destination=destination)
            assert reply["position"]["segment"] == expected["position"]["segment"]
            assert reply["remaining_s"] == pytest.approx(expected["remaining_s"], abs=0.5)
            assert reply["detour_score"] == pytest.approx(expected["detour_score"], abs=0.01)
            state = reply["state"]
