"""Invalid requests and internal errors."""

import pytest

from routecast.service.logs import JsonFormatter
from tests.support.service_client import post_request

OFF_MAP = {"lat": 12.3456, "lon": 65.4321}
ENDPOINTS = {"origin": OFF_MAP, "destination": OFF_MAP}
STATUSES = {"TooBig": 413, "NotFound": 404}


def build_trace_body(*points):
    return {"trace": {"points": list(points)}}


def build_candidates_body(*candidates):
    return {"segments": ["x"], "candidates": list(candidates)}


@pytest.mark.parametrize(
    ("name", "body", "code", "reason"),
    [
        ("routes", ENDPOINTS, "NoSegment", "from any road"),
        ("routes", ENDPOINTS | {"origin": {"segment": "1:2:3"}}, "NoSegment", "not on this map"),
        ("routes", {"origin": OFF_MAP}, "InvalidValue", "destination"),
        ("routes", ENDPOINTS | {"origin": {"lat": 12.3456}}, "InvalidValue", "lat and lon"),
        ("routes", ENDPOINTS | {"origin": {"lat": 112.3456}}, "InvalidValue", "origin.lat"),
        ("routes", ENDPOINTS | {"kk": 2}, "InvalidValue", "kk: unknown field"),
        ("routes", {"orign": OFF_MAP, "destination": OFF_MAP}, "InvalidValue", "orign: unknown"),
        ("routes", ENDPOINTS | {"k": 0}, "InvalidValue", "k:"),
        ("routes", ENDPOINTS | {"k": 101}, "TooBig", "100"),
        ("routes", ENDPOINTS | {"via": [OFF_MAP] * 9}, "TooBig", "via"),
        ("routes", ENDPOINTS | {"via": [OFF_MAP | {"head": 1}]}, "InvalidValue", "heading, seg"),
        ("routes", ENDPOINTS | {"context": dict.fromkeys(range(1001))}, "TooBig", "1000 keys"),
        ("samples", ENDPOINTS | {"n": 1001}, "TooBig", "1000"),
        ("matrix", {"origins": [OFF_MAP] * 251, "destinations": [OFF_MAP] * 251}, "TooBig", "625"),
        ("match", build_trace_body(OFF_MAP, OFF_MAP, OFF_MAP), "NoMatch", "swapped"),
        ("match", build_trace_body(), "InvalidValue", "trace.points"),
        ("match", build_trace_body(*[OFF_MAP] * 20_001), "TooBig", "20000"),
        ("match", {"trace": {"polyline": "??" * 20_001}}, "TooBig", "20,000"),
        ("match", {"trace": {"polyline": "_p~iF~ps|U_"}}, "InvalidValue", "polyline"),
        ("match", build_trace_body(OFF_MAP | {"time": "noon"}), "InvalidValue", "ISO 8601"),
        (
            "match",
            build_trace_body(OFF_MAP | {"time": 9}, OFF_MAP | {"time": 1}),
            "InvalidValue",
            "in order",
        ),
        (
            "match",
            build_trace_body(OFF_MAP | {"timestamp": 9}),
            "InvalidValue",
            "trace.points.0.timestamp: unknown field; the fields are lat, lon, time,",
        ),
        ("likelihood", {}, "InvalidValue", "trace, segments and nodes"),
        ("destination", build_candidates_body(*[OFF_MAP] * 10_001), "TooBig", "10000"),
        ("destination", build_candidates_body(OFF_MAP | {"prior": 0}), "InvalidValue", "prior"),
        ("destination", build_candidates_body(OFF_MAP | {"priors": 2}), "InvalidValue", "priors"),
        ("nowhere", {}, "NotFound", "Not Found"),
    ],
)
def test_error_names_the_reason_but_not_the_position(client, name, body, code, reason):
    error = post_request(client, name, STATUSES.get(code, 422), **body)
    assert set(error) == {"code", "message"}
    assert error["code"] == code
    assert reason in error["message"]
    assert "2.3456" not in error["message"]


@pytest.mark.parametrize(
    "time", ["0001-01-01T00:00:00", "0001-01-01T00:00:00Z", "9999-12-31T23:59:59-12:00"]
)
def test_extreme_years_are_invalid(client, example_bodies, time):
    endpoints = example_bodies["flow"]
    error = post_request(client, "routes", 422, **endpoints, context={"departure": time})
    assert error["message"].startswith("context.departure: the year")
    body = build_trace_body(endpoints["origin"] | {"time": time})
    assert "trace.points.0.time" in post_request(client, "destination", 422, **body)["message"]


@pytest.mark.parametrize("key", ["departur", "Departure", "departure_time", "drivr", "driver_id"])
def test_misspelt_context_key_is_invalid(client, example_bodies, key):
    error = post_request(client, "routes", 422, **example_bodies["routes"], context={key: 1})
    assert error["message"].startswith(f"context.{key}: unknown field; did you mean")


@pytest.mark.parametrize(
    "name", ["match", "likelihood", "routes", "samples", "flow", "matrix", "destination"]
)
def test_unused_context_keys_are_listed(client, example_bodies, name):
    context = {"departure": "2024-03-04T08:00"}
    expected = post_request(client, name, **example_bodies[name], context=context)
    assert "ignored_context" not in expected
    context |= {"weather": "rain", "department": "north", "driver": "ana"}
    response = post_request(client, name, **example_bodies[name], context=context)
    assert response == expected | {"ignored_context": ["driver", "weather", "department"]}


def test_disconnected_segments_give_no_route(client, example_bodies):
    segments = post_request(client, "routes", **example_bodies["flow"])["routes"][0]["segments"]
    error = post_request(client, "likelihood", 422, segments=[segments[0], segments[-1]])
    assert error["code"] == "NoRoute"


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(b"{", id="truncated"),
        pytest.param(b"\xff\xfe\0", id="binary"),
        pytest.param(b"[" * 100_000, id="deeply nested"),
        pytest.param(b'{"trace": {"points": [{"lat": NaN, "lon": 1}]}}', id="NaN"),
        pytest.param(b'{"\\ud800": 1}', id="lone surrogate"),
    ],
)
def test_malformed_json_is_invalid(client, body):
    response = client.post("/v1/match", content=body, headers={"Content-Type": "application/json"})
    assert response.status_code == 422
    assert response.json()["code"] == "InvalidValue"


def test_internal_error_gives_the_request_id_and_hides_its_message(
    client, example_bodies, monkeypatch, caplog
):
    def raise_key_error(*_, **_keywords):
        raise KeyError("12.3456")

    monkeypatch.setattr(
        "routecast.serving.queries.likelihood.build_likelihood_response", raise_key_error
    )
    response = client.post(
        "/v1/likelihood", json=example_bodies["likelihood"], headers={"X-Request-ID": "r-1"}
    )
    assert response.status_code == 500
    assert response.headers["x-request-id"] == "r-1"
    line = JsonFormatter().format(next(record for record in caplog.records if record.exc_info))
    assert "KeyError" in line
    assert "12.3456" not in line + response.text
