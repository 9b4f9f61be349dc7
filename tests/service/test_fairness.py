"""Which requests reach a thread, and how requests of the whole application affect each other."""

import asyncio
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from irl_core.trips.context import TripContext
from irl_core.utils.cancellation import (
    CancellationToken,
    OperationCancelled,
    check_cancellation,
    use_token,
)
from routecast.service import scheduler
from routecast.service.responses import build_json_response
from routecast.serving import closures
from tests.support.service_client import create_client, post_request
from tests.support.service_process import wait_until

TIMEOUT_S = 120  # reached only by a failing test


@pytest.fixture
def count_jobs(client, monkeypatch):
    """Send a request, and return the number of thread jobs that it starts."""
    monkeypatch.setattr(scheduler, "INLINE_TIMEOUT_S", math.inf)
    jobs = []
    run_job = scheduler._Job.run
    monkeypatch.setattr(scheduler._Job, "run", lambda job: jobs.append(job) or run_job(job))

    def send_request(path, body=None):
        jobs.clear()
        response = client.request("GET" if body is None else "POST", path, json=body)
        assert response.status_code == 200, response.text
        return len(jobs)

    return send_request


@pytest.fixture(scope="module")
def coordinates(example_bodies):
    return ";".join(f"{end['lon']},{end['lat']}" for end in example_bodies["flow"].values())


@pytest.mark.parametrize(
    "name", ["routes", "matrix", "match", "likelihood", "destination", "nearest"]
)
def test_short_request_needs_no_thread(count_jobs, example_bodies, name):
    count_jobs(f"/v1/{name}", example_bodies[name])  # may load kernels
    assert count_jobs(f"/v1/{name}", example_bodies[name]) == 0


def test_long_requests_get_a_thread(count_jobs, example_bodies):
    point = example_bodies["nearest"]
    assert count_jobs("/v1/routes", example_bodies["routes"] | {"k": 20}) == 1
    assert count_jobs("/v1/matrix", {"origins": [point] * 9, "destinations": [point]}) == 1
    assert count_jobs("/v1/flow", example_bodies["flow"]) == 1
    assert count_jobs("/v1/match", {"trace": {"points": [point] * 310}}) == 1


def test_osrm_requests_are_scheduled_alike(count_jobs, coordinates):
    for service in ("route", "table"):
        count_jobs(f"/{service}/v1/driving/{coordinates}")  # may load kernels
        assert count_jobs(f"/{service}/v1/driving/{coordinates}") == 0
    assert count_jobs(f"/route/v1/driving/{coordinates}?alternatives=2") == 1
    assert count_jobs(f"/table/v1/driving/{';'.join([coordinates] * 5)}") == 1


def test_only_a_new_avoid_set_needs_a_thread(count_jobs, example_bodies, town):
    body = example_bodies["flow"] | {"avoid": town.format_segment_ids(np.array([5]))}
    assert [count_jobs("/v1/routes", body) for _ in range(2)] == [1, 0]


def test_large_avoid_set_delays_no_small_one_and_its_waiters_can_be_cancelled(
    town_model, monkeypatch
):
    cache = closures.ClosureCache(town_model)
    context = TripContext()
    segment_ids = town_model.network.format_segment_ids(np.arange(40))
    start_event = threading.Event()
    finish_event = threading.Event()

    def apply_closures(models, new_closures):
        if len(new_closures.segment) == 30:
            start_event.set()
            assert finish_event.wait(TIMEOUT_S)
        return models

    class LateToken(CancellationToken):
        def check_before_long_step(self):
            self.cancel()

    monkeypatch.setattr(closures, "apply_closures", apply_closures)
    cache.get_request_model(context, segment_ids[:20])
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(cache.get_request_model, context, segment_ids[:30])
        assert start_event.wait(TIMEOUT_S)
        cache.get_request_model(context, segment_ids[:20])
        cache.get_request_model(context, segment_ids[:1])
        with use_token(LateToken()), pytest.raises(OperationCancelled):
            cache.get_request_model(context, segment_ids)
        assert not future.done()
        finish_event.set()


async def send_and_disconnect(app, path, body, disconnection_event):
    """Call the application as a server does for a caller that goes away. Return its messages."""
    request_messages = [{"type": "http.request", "body": json.dumps(body).encode()}]
    response_messages = []

    async def receive():
        if request_messages:
            return request_messages.pop()
        await disconnection_event.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        response_messages.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    await app(scope | {"headers": [(b"content-type", b"application/json")]}, receive, send)
    return response_messages


def test_nine_endless_matrices_delay_nobody_and_stop_when_abandoned(
    town_store, example_bodies, coordinates, monkeypatch
):
    running_requests = []

    def compute_endlessly(_resolver, request):
        running_requests.append(request)
        try:
            while not threading.Event().wait(0.005):
                check_cancellation()
        finally:
            running_requests.pop()

    points = [example_bodies["nearest"]] * 9
    matrix_body = {"origins": points, "destinations": points}
    disconnection_event = asyncio.Event()
    with create_client(town_store.directory, max_pending=10) as client:
        monkeypatch.setattr("routecast.serving.predictor.handle_matrix", compute_endlessly)

        def start_matrix():
            arguments = client.app, "/v1/matrix", matrix_body, disconnection_event
            return client.portal.start_task_soon(send_and_disconnect, *arguments)

        futures = [start_matrix() for _ in range(9)]
        try:
            wait_until(lambda: len(running_requests) == 9)
            post_request(client, "routes", **example_bodies["routes"])
            post_request(client, "flow", **example_bodies["flow"])

            futures.append(start_matrix())
            wait_until(lambda: len(running_requests) == 10)
            assert post_request(client, "flow", 503, **example_bodies["flow"])["code"] == "Busy"
            response = client.get(f"/route/v1/driving/{coordinates}?steps=true")
            assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        finally:
            client.portal.call(disconnection_event.set)
        assert [future.result(TIMEOUT_S) for future in futures] == [[]] * 10
        wait_until(lambda: not running_requests)
        assert 'path="/v1/matrix",status="499"} 10' in client.get("/metrics").text


@pytest.mark.parametrize("length", [0, 16, 17, 1000, 5001])
def test_long_lists_are_serialised_whole(length):
    rows = [[index, None] for index in range(length)]
    response = build_json_response({"rows": rows, "array": np.array(rows, float)})
    assert json.loads(response.body) == {"rows": rows, "array": rows}
