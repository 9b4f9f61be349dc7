"""The service under load. With `--full` the tests run longer, and print their measurements."""

import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import cycle

import numpy as np
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis.specs.openapi import checks

from irl_core.network.geometry import interpolate_points
from routecast.service.endpoints import ENDPOINTS
from routecast.serving import requests
from tests.support.service_process import needs_proc, run_service, wait_until

CONNECTION_COUNT = 32


@pytest.fixture(scope="module")
def service(town_store, tmp_path_factory):
    with run_service(town_store, tmp_path_factory.mktemp("service")) as service:
        yield service


def generate_load(service, bodies, should_continue):
    """Send requests while `should_continue()`, and count the responses by status and version."""

    def run_client(_):
        counts = Counter()
        with closing(service.open_connection()) as connection:
            for name, body in cycle(bodies.items()):
                if not should_continue():
                    break
                status, content = service.send_request(f"/v1/{name}", body, connection)
                version = content.split(b'"', 4)[3].decode()  # the value of the first field
                counts[status, version] += 1
        return counts

    with ThreadPoolExecutor(CONNECTION_COUNT) as executor:
        return sum(executor.map(run_client, range(CONNECTION_COUNT)), Counter())


def test_switches_and_a_rollback_lose_no_request(
    store_copy, town_model, example_bodies, tmp_path, full
):
    def wait_for_version(version):
        store_copy.prune(keep=3)
        wait_until(lambda: service.get_model_version() == version)
        time.sleep(0.2)

    switch_count = 20 if full else 2
    stop_event = threading.Event()
    with run_service(store_copy, tmp_path) as service, ThreadPoolExecutor(1) as executor:
        future = executor.submit(
            generate_load, service, example_bodies, lambda: not stop_event.is_set()
        )
        try:
            for _ in range(switch_count):
                wait_for_version(store_copy.publish(town_model))
            wait_for_version(store_copy.roll_back())
        finally:
            stop_event.set()
        counts = future.result()
    print(f"{counts.total():,} responses: {dict(counts)}")
    assert {status for status, _ in counts} == {200}
    assert {version for _, version in counts} >= {f"v{i + 2}" for i in range(switch_count)}


@needs_proc
def test_memory_does_not_grow(service, example_bodies, full):
    sizes_mb = []
    for request_count in [40_000] * 5 if full else [800] * 2:
        countdown = iter(range(request_count, 0, -1))
        counts = generate_load(service, example_bodies, partial(next, countdown, 0))
        assert counts == {(200, "v1"): request_count}
        sizes_mb.append(service.measure_memory_mb())
    print("MB after each round:", sizes_mb)
    assert sizes_mb[-1] < 1.03 * sizes_mb[0]


def test_stalled_uploads_refuse_nobody_and_complete_during_shutdown(
    town_store, example_bodies, tmp_path
):
    body = json.dumps(example_bodies["routes"]).encode()
    with run_service(town_store, tmp_path) as service:
        slow_connections = [service.open_connection() for _ in range(70)]
        for connection in slow_connections:
            connection.putrequest("POST", "/v1/routes")
            connection.putheader("Content-Type", "application/json")
            connection.putheader("Content-Length", len(body))
            connection.endheaders(body[:5])
        assert service.send_request("/v1/model")[0] == 200
        assert service.send_request("/v1/flow", example_bodies["flow"])[0] == 200
        slow_connections.pop().close()
        service.wait_for_log('"status":499')

        service.process.terminate()
        service.wait_for_log("Shutting down")
        for connection in slow_connections:
            connection.send(body[5:])
            assert connection.getresponse().status == 200
            connection.close()


@needs_proc
def test_probe_responds_during_the_largest_requests(service, example_bodies, town):
    rng = np.random.default_rng(0)

    def sample_points(point_count):
        segments = rng.integers(town.segment_count, size=point_count)
        coordinates = interpolate_points(town, segments, np.zeros(point_count)).tolist()
        return [{"lon": lon, "lat": lat} for lon, lat in coordinates]

    trace = {"trace": {"points": sample_points(requests.MAX_FIXES)}}
    endpoints = example_bodies["flow"]
    stops = {"via": sample_points(requests.MAX_STOPS)}
    matrix = {"origins": sample_points(250), "destinations": sample_points(250)}
    candidates = {"candidates": sample_points(requests.MAX_CANDIDATES), "flow": True}
    largest_requests = [
        ("match", trace),
        ("likelihood", trace),
        ("destination", trace),
        ("routes", endpoints | {"k": requests.MAX_ROUTES}),
        ("samples", endpoints | {"n": requests.MAX_SAMPLES}),
        ("routes", endpoints | stops | {"k": requests.MAX_ROUTES}),
        ("flow", endpoints | stops),
        ("matrix", matrix),
        ("destination", example_bodies["destination"] | candidates),
    ]
    initial_mb = service.measure_memory_mb()
    with ThreadPoolExecutor(1) as executor:
        for name, body in largest_requests:
            probe_times = [time.monotonic()]
            future = executor.submit(service.send_request, f"/v1/{name}", body)
            while len(probe_times) < 2 or not future.done():
                assert service.send_request("/healthz")[0] == 200
                time.sleep(0.01)
                probe_times.append(time.monotonic())
            elapsed_s = probe_times[-1] - probe_times[0]
            print(f"{name}: {elapsed_s:.1f} s; slowest probe {np.diff(probe_times).max():.2f} s")
            assert future.result()[0] == 200
    extra_mb = service.measure_memory_mb("VmHWM") - initial_mb
    print(f"peak: {extra_mb:.0f} MB more")
    assert extra_mb < 600


def move_onto_map(value, town):
    """Move the points and segment ids of a generated body onto the map, which they mostly miss."""
    if isinstance(value, list):
        return [move_onto_map(item, town) for item in value]
    if not isinstance(value, dict):
        return value
    value = {key: move_onto_map(item, town) for key, item in value.items()}
    if all(isinstance(value.get(key), float | int) for key in ("lat", "lon")):
        value["lat"] = town.projection.lat + 0.03 * (hash(value["lat"]) % 1009 / 1009 - 0.5)
        value["lon"] = town.projection.lon + 0.05 * (hash(value["lon"]) % 1009 / 1009 - 0.5)
    if isinstance(value.get("segment"), str):
        [value["segment"]] = town.format_segment_ids(np.array([len(value["segment"]) * 37 % 2000]))
    return value


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize("name", [endpoint.name for endpoint in ENDPOINTS])
def test_generated_requests_get_responses_that_conform_to_the_schema(
    service, town, name, mode, full
):
    schema = schemathesis.openapi.from_url(f"http://127.0.0.1:{service.port}/openapi.json")
    conformance_checks = [checks.status_code_conformance, checks.response_schema_conformance]

    @settings(
        max_examples=300 if full else 12,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(schema[f"/v1/{name}"]["POST"].as_strategy(generation_mode=mode))
    def check_case(case):
        for body in (case.body, move_onto_map(case.body, town)):
            case.body = body
            response = case.call()
            assert response.status_code < 500
            case.validate_response(response, checks=conformance_checks)

    check_case()


def test_logs_metrics_and_errors_hold_no_position_or_driver(service, example_bodies):
    off_map = {"lat": 12.3456, "lon": 65.4321}
    context = {"context": {"driver": "mrs-okafor"}}
    invalid_endpoints = {"origin": off_map | {"lat": "12.3456"}, "destination": off_map}
    errors = [
        service.send_request("/v1/match", {"trace": {"points": [off_map]}} | context),
        service.send_request("/v1/routes", invalid_endpoints | context),
        service.send_request("/v1/at/12.3456,65.4321?driver=mrs-okafor"),
        service.send_request("/v1/routes?driver=mrs-okafor", b'{"origin": 12.3456 65.4321'),
    ]
    valid_body = example_bodies["destination"]
    assert service.send_request("/v1/destination", valid_body | context)[0] == 200
    metrics = service.send_request("/metrics")[1].decode()
    output = str(errors) + service.log_path.read_text() + metrics
    secrets = "12.3456", "65.4321", "okafor", str(valid_body["trace"]["points"][0]["lat"])
    assert [secret for secret in secrets if secret in output] == []

    assert {"time", "request_id", "path", "status", "ms"} <= set(service.read_log_entries()[-1])
    samples = dict(line.rsplit(" ", 1) for line in metrics.splitlines() if line[0] != "#")
    assert 0 < float(samples["routecast_unmatched_trace_share"]) < 1
    assert 0 < float(samples["routecast_model_age_seconds"]) < 7200
