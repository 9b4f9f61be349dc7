"""Alternatives, and waypoints at fault, in /v1/routes and /v1/matrix."""

import pytest

from tests.support.service_client import post_request

OFF_MAP = {"lat": 10.0, "lon": 10.0}
UNKNOWN_SEGMENT = {"segment": "1:2:3"}


def test_alternatives_are_reproducible_and_start_with_the_top_route(client, example_bodies):
    endpoints = example_bodies["flow"]
    [top_route] = post_request(client, "routes", **endpoints)["routes"]
    response = post_request(client, "routes", **endpoints, k=3, max_overlap=0.8)
    assert post_request(client, "routes", **endpoints, k=3, max_overlap=0.8) == response

    corridors = [route.pop("corridor_probability") for route in response["routes"]]
    assert len(corridors) == 3
    assert response["routes"][0] == top_route
    assert top_route["probability"] <= corridors[0] < sum(corridors) <= 1


def test_alternatives_respect_stops_and_avoided_segments(client, example_bodies):
    endpoints = example_bodies["flow"]
    segment_ids = post_request(client, "routes", **endpoints)["routes"][0]["segments"]
    stop_id = segment_ids[len(segment_ids) // 4]
    avoided_id = segment_ids[len(segment_ids) * 2 // 3]
    body = endpoints | {"via": [{"segment": stop_id}], "avoid": [avoided_id]}
    routes = post_request(client, "routes", **body, k=3, max_overlap=0.8)["routes"]
    assert len(routes) > 1
    for route in routes:
        assert stop_id in route["segments"]
        assert avoided_id not in route["segments"]


@pytest.mark.parametrize("max_overlap", [-0.1, 80, True, "most"])
def test_invalid_max_overlap_is_refused(client, example_bodies, max_overlap):
    error = post_request(client, "routes", 422, **example_bodies["flow"], max_overlap=max_overlap)
    assert error["message"].startswith("max_overlap: ")


@pytest.mark.parametrize("waypoint", [OFF_MAP, UNKNOWN_SEGMENT])
def test_error_names_the_waypoint(client, example_bodies, waypoint):
    endpoints = example_bodies["flow"]
    for name, fields in (
        ("origin", {"origin": waypoint}),
        ("via.1", {"via": [endpoints["origin"], waypoint]}),
        ("destination", {"destination": waypoint}),
    ):
        error = post_request(client, "routes", 422, **endpoints | fields)
        assert error["code"] == "NoSegment"
        assert error["message"].startswith(f"{name}: ")


def test_off_map_point_gives_a_null_row_or_column(client, example_bodies):
    first, second = example_bodies["flow"].values()
    expected = post_request(client, "matrix", origins=[first, second], destinations=[second])
    matrix = post_request(
        client, "matrix", origins=[first, OFF_MAP, second], destinations=[OFF_MAP, second]
    )
    assert "off_map" not in expected
    assert matrix["off_map"] == ["origins.1", "destinations.0"]
    for name in ("length_m", "duration_s", "logsum"):
        [first_value], [second_value] = expected[name]
        assert matrix[name] == [[None, first_value], [None, None], [None, second_value]]

    matrix = post_request(client, "matrix", origins=[OFF_MAP], destinations=[first, second])
    assert matrix["length_m"] == [[None, None]]
    error = post_request(client, "matrix", 422, origins=[first], destinations=[UNKNOWN_SEGMENT])
    assert error["message"].startswith("destinations.0: ")
