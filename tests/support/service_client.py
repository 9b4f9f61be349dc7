"""The service's application, called in the test's process."""

from fastapi.testclient import TestClient
from pydantic import TypeAdapter

from routecast.service.app import create_app
from routecast.service.endpoints import ENDPOINTS
from routecast.settings import Settings

_RESPONSE_ADAPTERS = {endpoint.name: TypeAdapter(endpoint.response_type) for endpoint in ENDPOINTS}


def create_client(store_directory, **settings):
    """Return a client that starts the application when it is entered."""
    app = create_app(Settings(store=store_directory, **settings))
    return TestClient(app, base_url="http://localhost")


def post_request(client, name, expected_status=200, **body):
    """POST to /v1/`name`, check the status and the schema, and return the response's JSON."""
    response = client.post(f"/v1/{name}", json=body)
    assert response.status_code == expected_status, response.text
    content = response.json()
    if expected_status == 200:
        assert _RESPONSE_ADAPTERS[name].validate_python(content, strict=True) == content
    return content


def read_gauge(client, name):
    samples = (line.split() for line in client.get("/metrics").text.splitlines())
    return next(float(words[1]) for words in samples if words[0] == name)


def get_lat_lon(point):
    return {"lat": point["lat"], "lon": point["lon"]}
