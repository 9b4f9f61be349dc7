"""Time the HTTP service on Porto's test trips, against FastAPI endpoints that do no work."""

import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
from common import measure_seconds
from porto_trips import Json, build_trace_points, read_cases_with_routes
from result_tables import Row, Table
from server_process import POLL_INTERVAL_S, ServerProcess, start_server

BASELINE = "bare FastAPI"
TRACE_COUNT = 600
DESTINATION_TRACE_COUNT = 300
REPEAT_COUNT = 3
BLOCK_SIZE = 50
CLIENT_THREAD_COUNT = 4
CLOSURE_TARGET_S = 1


def build_request_bodies() -> dict[str, list[bytes]]:
    """Return the JSON request bodies for each HTTP path."""
    traces = [build_trace_points(case) for case in read_cases_with_routes()[-TRACE_COUNT:]]
    prefixes = [points[: len(points) // 2] for points in traces[:DESTINATION_TRACE_COUNT]]
    requests: dict[str, list[Json]] = {
        "/v1/likelihood": [{"trace": {"points": points}} for points in traces],
        "/v1/routes": [build_routes_request(points) for points in traces],
        "/v1/destination": [{"trace": {"points": points}} for points in prefixes],
    }
    return {
        path: [json.dumps(request).encode() for request in path_requests]
        for path, path_requests in requests.items()
    }


def build_routes_request(points: list[Json]) -> Json:
    """Return a request for the most probable route between the ends of a trace."""
    return {
        "origin": {"lat": points[0]["lat"], "lon": points[0]["lon"]},
        "destination": {"lat": points[-1]["lat"], "lon": points[-1]["lon"]},
        "k": 1,
    }


def measure_median_latency(
    server: ServerProcess, bare_server: ServerProcess, path: str, bodies: list[bytes]
) -> Row:
    """Send `bodies` one at a time to each server, `REPEAT_COUNT` times.

    The servers take turns after each block, so that a change in the host's speed affects both.
    """
    medians = []
    bare_latencies = []
    for _ in range(REPEAT_COUNT):
        latencies = []
        for block in batched(bodies, BLOCK_SIZE, strict=False):
            for target, results in ((server, latencies), (bare_server, bare_latencies)):
                results.extend(measure_seconds(target.send_request, path, body) for body in block)
        medians.append(float(np.median(latencies)))
    bare_median = float(np.median(bare_latencies))
    return Row(f"`{path}`, median", BASELINE, medians, bare_median, server.read_peak_mb())


def measure_tail_latency(server: ServerProcess, path: str, bodies: list[bytes]) -> Row:
    """Measure the 99th percentile under Poisson arrivals at half the maximum throughput.

    Latency counts from each request's scheduled time, which avoids coordinated omission.
    """

    def send_scheduled_request(body: bytes, scheduled_time: float) -> float:
        time.sleep(max(scheduled_time - time.perf_counter(), 0))
        server.send_request(path, body)
        return time.perf_counter() - scheduled_time

    with ThreadPoolExecutor(CLIENT_THREAD_COUNT) as pool:
        start_time = time.perf_counter()
        list(pool.map(partial(server.send_request, path), bodies))
        max_throughput = len(bodies) / (time.perf_counter() - start_time)
        intervals_s = np.random.default_rng(0).exponential(2 / max_throughput, len(bodies))
        scheduled_times = time.perf_counter() + intervals_s.cumsum()
        latencies = list(pool.map(send_scheduled_request, bodies, scheduled_times))
    return Row(
        task=f"`{path}`, 99th percentile at half of {max_throughput:.0f} requests/s",
        baseline="median at that load",
        seconds=[float(np.quantile(latencies, 0.99))],
        baseline_seconds=float(np.median(latencies)),
        peak_mb=server.read_peak_mb(),
        table=Table.ABSOLUTE,
    )


def request_route_segments(server: ServerProcess, body: bytes) -> list[str]:
    """Return the segment ids of the most probable route, or none if there is no route."""
    response = json.loads(server.send_request("/v1/routes", body))
    return list(response["routes"][0]["segments"]) if "routes" in response else []


def time_closure(server: ServerProcess, closure_path: Path, body: bytes) -> float:
    """Close the middle segment of a route, and return the seconds until the route avoids it."""
    segments = request_route_segments(server, body)
    closed_segment = segments[len(segments) // 2]
    start_time = time.perf_counter()
    closure_path.write_text(f"segment\n{closed_segment}\n")
    while closed_segment in request_route_segments(server, body):
        time.sleep(POLL_INTERVAL_S)
    return time.perf_counter() - start_time


def measure_closure_latency(server: ServerProcess, closure_path: Path, bodies: list[bytes]) -> Row:
    """Time a closure on the route of each request in `bodies`. The first is a warm-up."""
    seconds = [time_closure(server, closure_path, body) for body in bodies]
    return Row(
        task="From writing a closure to routes that avoid it",
        baseline="target",
        seconds=seconds[1:],
        baseline_seconds=CLOSURE_TARGET_S,
        peak_mb=server.read_peak_mb(),
        table=Table.ABSOLUTE,
    )


def measure_service(store_location: str) -> list[Row]:
    """Measure startup, the latency of each path, and the latency of closures."""
    bodies_by_path = build_request_bodies()
    bare_command = ["uvicorn", "bare_service:app", "--app-dir", Path(__file__).parent]
    with tempfile.TemporaryDirectory() as directory:
        closure_path = Path(directory, "closures.csv")
        command = ["routecast", "serve", "--store", store_location, "--closures", closure_path]
        with (
            start_server(*command) as server,
            start_server(*bare_command, "--no-access-log") as bare_server,
        ):
            startup_row = Row(
                task="`serve` until ready",
                baseline=BASELINE,
                seconds=[server.startup_seconds],
                baseline_seconds=bare_server.startup_seconds,
                peak_mb=server.read_peak_mb(),
            )
            rows = [startup_row]
            for path, bodies in bodies_by_path.items():
                rows.append(measure_median_latency(server, bare_server, path, bodies))
                rows.append(measure_tail_latency(server, path, bodies * 2))
            route_bodies = bodies_by_path["/v1/routes"][:4]
            rows.append(measure_closure_latency(server, closure_path, route_bodies))
    return rows
