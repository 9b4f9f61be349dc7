"""Time route requests on Porto while long requests are in flight, and with new `avoid` sets."""

import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import numpy as np
from common import measure_seconds
from porto_trips import Json, build_trace_points, read_cases_with_routes
from result_tables import Row, Table
from server_process import ServerProcess, start_server
from service import build_routes_request, request_route_segments

REPEAT_COUNT = 3
ROUTE_COUNT = 600
ROUTE_INTERVAL_S = 0.01
MATRIX_COUNT = 8
MATRIX_SIDE = 250  # the largest square matrix
AVOID_SET_COUNT = 20


def read_route_requests(request_count: int) -> list[Json]:
    """Return requests for the routes between the ends of Porto's last test trips."""
    cases = read_cases_with_routes()[-request_count:]
    return [build_routes_request(build_trace_points(case)) for case in cases]


@contextmanager
def keep_matrices_in_flight(server: ServerProcess, requests: list[Json]) -> Iterator[None]:
    """Have `MATRIX_COUNT` clients request the matrix of the ends of `requests`, repeatedly."""
    matrix_request = {
        "origins": [request["origin"] for request in requests],
        "destinations": [request["destination"] for request in requests],
    }
    body = json.dumps(matrix_request).encode()
    stop_event = threading.Event()

    def request_matrices() -> None:
        while not stop_event.is_set():
            response = server.send_request("/v1/matrix", body)
            if b'"length_m"' not in response[:100]:
                raise RuntimeError(f"the matrix request failed: {response[:200]!r}")

    with ThreadPoolExecutor(MATRIX_COUNT) as pool:
        futures = [pool.submit(request_matrices) for _ in range(MATRIX_COUNT)]
        try:
            yield
        finally:
            stop_event.set()
        for future in futures:
            future.result()


def time_routes(server: ServerProcess, requests: list[Json], interval_s: float) -> list[float]:
    """Send `requests` one at a time, `interval_s` apart, and return their latencies."""
    latencies = []
    for request in requests:
        body = json.dumps(request).encode()
        time.sleep(interval_s)
        latencies.append(measure_seconds(server.send_request, "/v1/routes", body))
    return latencies


def measure_fairness(store_location: str) -> list[Row]:
    """Measure a route's 99th percentile under load, against its median on the idle service."""
    requests = read_route_requests(ROUTE_COUNT)
    with start_server("routecast", "serve", "--store", store_location) as server:
        time_routes(server, requests, interval_s=0)  # warm-up
        idle_median = median(time_routes(server, requests, interval_s=0))
        percentiles = []
        for _ in range(REPEAT_COUNT):
            with keep_matrices_in_flight(server, requests[:MATRIX_SIDE]):
                latencies = time_routes(server, requests, ROUTE_INTERVAL_S)
            percentiles.append(float(np.quantile(latencies, 0.99)))
        task = (
            f"`/v1/routes`, 99th percentile with {MATRIX_COUNT} of the largest matrices in flight"
        )
        peak_mb = server.read_peak_mb()
    return [Row(task, "idle median", percentiles, idle_median, peak_mb, table=Table.ABSOLUTE)]


def add_avoided_segment(server: ServerProcess, request: Json) -> Json:
    """Return `request`, with the middle segment of its route, if it has one, in `avoid`."""
    segments = request_route_segments(server, json.dumps(request).encode())
    return request | {"avoid": segments[len(segments) // 2 :][:1]}


def measure_avoid(released_directory: str, released_store: str) -> list[Row]:
    """Measure a route with a new `avoid` set. Both versions serve `released_store`."""
    command = ["routecast", "serve", "--store", Path(released_store).resolve()]
    with (
        start_server(*command) as server,
        start_server(*command, source_directory=Path(released_directory)) as released_server,
    ):
        requests = read_route_requests(REPEAT_COUNT * AVOID_SET_COUNT)
        requests = [add_avoided_segment(server, request) for request in requests]
        latencies = time_routes(server, requests, ROUTE_INTERVAL_S)
        released_latencies = time_routes(released_server, requests, ROUTE_INTERVAL_S)
        row = Row(
            task="`/v1/routes` with a new `avoid` set of one segment, median",
            baseline="5b3bac5",
            seconds=[float(np.median(part)) for part in np.array_split(latencies, REPEAT_COUNT)],
            baseline_seconds=median(released_latencies),
            peak_mb=server.read_peak_mb(),
            baseline_peak_mb=released_server.read_peak_mb(),
            table=Table.ABSOLUTE,
        )
    return [row]
