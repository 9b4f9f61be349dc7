"""Host headers, API keys, CORS, content types and body sizes."""

import json

import pytest

from irl_core.trips.context import compute_driver_key
from tests.support.service_client import create_client

KEY_HEADER = {"Authorization": "Bearer secret"}
ORIGIN_HEADER = {"Origin": "https://maps.example"}


@pytest.fixture(scope="module")
def keyed_client(town_store):
    settings = {"api_key": "secret", "cors_origins": "https://maps.example"}
    with create_client(town_store.directory, **settings) as client:
        yield client


@pytest.mark.parametrize(
    "host", ["localhost", "LOCALHOST:8000", "127.0.0.1:80", "127.1.2.3", "[::1]:80", "a.localhost"]
)
def test_loopback_host_needs_no_key(client, host):
    assert client.get("/v1/model", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize("path", ["/v1/model", "/openapi.json", "/", "/metrics"])
@pytest.mark.parametrize(
    "host", ["maps.example", "127.0.0.1.example", "localhost.example:80", "a@localhost", "0.0.0.0"]
)
def test_other_host_is_forbidden_without_a_key(client, host, path):
    response = client.get(path, headers={"Host": host})
    assert response.status_code == 403
    assert response.json()["code"] == "Forbidden"


def test_any_host_is_allowed_with_a_key_or_no_auth(keyed_client, tmp_path):
    host_header = {"Host": "maps.example"}
    assert keyed_client.get("/v1/model", headers=host_header | KEY_HEADER).status_code == 200
    with create_client(tmp_path, no_auth=True) as client:
        assert client.get("/healthz", headers=host_header).status_code == 200


def test_key_protects_the_api_but_not_the_probes(keyed_client):
    assert keyed_client.get("/readyz").status_code == 200
    assert keyed_client.get("/v1/model").json()["code"] == "Unauthorized"
    assert keyed_client.get("/v1/model", headers={"Authorization": "Bearer no"}).status_code == 401
    assert keyed_client.get("/v1/model", headers=KEY_HEADER).status_code == 200
    assert keyed_client.get("/v1/model", headers={"X-API-Key": "secret"}).status_code == 200


def test_driver_id_is_used_only_with_a_key(client, keyed_client, example_bodies, monkeypatch):
    driver_keys = []

    def record_driver(_model, _trip, conditions, *_, **__):
        driver_keys.append(conditions.context.driver)
        return {}

    monkeypatch.setattr(
        "routecast.serving.queries.destination.build_destination_response", record_driver
    )
    body = example_bodies["destination"] | {"context": {"driver": 7}}
    client.post("/v1/destination", json=body, headers=KEY_HEADER)
    keyed_client.post("/v1/destination", json=body, headers=KEY_HEADER)
    assert driver_keys == [0, compute_driver_key("7")]


def test_cors_allows_only_the_named_origins(client, keyed_client):
    assert (
        "access-control-allow-origin" not in client.get("/v1/model", headers=ORIGIN_HEADER).headers
    )
    preflight = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key",
    }
    assert keyed_client.options("/v1/routes", headers=preflight | ORIGIN_HEADER).status_code == 200
    other_origin = {"Origin": "https://other.example"}
    assert keyed_client.options("/v1/routes", headers=preflight | other_origin).status_code == 400


@pytest.mark.parametrize(
    ("content_type", "expected_status"),
    [
        ("application/json; charset=utf-8", 200),
        ("text/plain", 422),
        ("text/plain;json", 422),
        ("application/x-www-form-urlencoded", 422),
        ("", 422),
    ],
)
def test_valid_body_needs_a_json_content_type(
    client, example_bodies, content_type, expected_status
):
    body = json.dumps(example_bodies["routes"])
    response = client.post("/v1/routes", content=body, headers={"Content-Type": content_type})
    assert response.status_code == expected_status


def test_large_body_is_refused_with_or_without_a_content_length(client):
    megabyte = b" " * 2**20
    for body in (megabyte * 5, iter([megabyte] * 5)):
        assert client.post("/v1/match", content=body).json()["code"] == "TooBig"
