"""Run training, retraining, erasure and the service once, so that Numba caches their kernels.

Numba compiles a kernel once per argument signature, and a memory-mapped array has a different
type from a writable one. So this script runs the real workflows, through the public interface.
"""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import polars as pl
import requests

import routecast

MAP_PATH = Path(__file__).resolve().parents[1] / "data" / "town.osm"
DRIVER_COUNT = 12
TIMEOUT_SECONDS = 900
CONFIG = f"""
store = "models"
map = "{MAP_PATH}"
trips = "trips"
driver_history = true
"""


def write_trips(network: routecast.Network, path: Path, trip_count: int, batch_index: int) -> None:
    """Write simulated trips with driver ids. A higher `batch_index` gives later timestamps."""
    routecast.simulate(network, trip_count, seed=batch_index).save(path)
    fixes = pl.read_parquet(path).with_columns(
        trip_id=pl.format("{}-{}", pl.lit(batch_index), "trip_id"),
        driver_id=pl.format("driver-{}", pl.col("trip_id").rank("dense") % DRIVER_COUNT),
        time=pl.col("time") + timedelta(days=30 * batch_index),
    )
    fixes.write_parquet(path)


def run_store_workflows(directory: Path) -> None:
    """Create the store `directory/models` by training, warm-start retraining and erasure."""
    network = routecast.build(MAP_PATH)
    trip_directory = directory / "trips"
    trip_directory.mkdir()
    config_path = directory / "routecast.toml"
    config_path.write_text(CONFIG)

    write_trips(network, trip_directory / "0.parquet", 200, batch_index=0)
    model = routecast.train(network, trip_directory)
    model.predict(trip_directory)
    routecast.train(network, trip_directory, method="mmp")  # uses the A* kernel
    routecast.retrain(config_path)
    write_trips(network, trip_directory / "1.parquet", 100, batch_index=1)
    routecast.retrain(config_path)
    routecast.erase(directory / "models", "driver-0")


@contextmanager
def start_service(store_path: Path) -> Iterator[str]:
    """Serve `store_path` on a free loopback port, and yield its URL once it has a model."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    arguments = ["serve", "--store", str(store_path), "--port", str(port)]
    with subprocess.Popen([sys.executable, "-m", "routecast", *arguments]) as process:
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not is_serving(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the service at {url} did not become ready")
                time.sleep(1)
            yield url
        finally:
            process.terminate()


def is_serving(url: str) -> bool:
    with suppress(requests.ConnectionError):
        return requests.get(f"{url}/v1/model", timeout=TIMEOUT_SECONDS).ok
    return False


def send_request(url: str, body: object) -> dict:
    response = requests.post(url, json=body, timeout=TIMEOUT_SECONDS)
    response.raise_for_status()
    return response.json()


def send_example_requests(url: str) -> None:
    """Send every example of the OpenAPI schema, then the options that select other kernels."""
    schema = requests.get(f"{url}/openapi.json", timeout=TIMEOUT_SECONDS).json()
    examples = {}
    for path, operations in schema["paths"].items():
        with suppress(KeyError):
            content = operations["post"]["requestBody"]["content"]
            examples[path] = content["application/json"]["example"]
    for path, body in examples.items():
        send_request(url + path, body)

    send_request(f"{url}/v1/example", {"detour": True})
    send_request(f"{url}/v1/likelihood", examples["/v1/likelihood"] | {"geometry": True})
    destination_options = {"region": True, "flow": True}
    send_request(f"{url}/v1/destination", examples["/v1/destination"] | destination_options)
    route = send_request(f"{url}/v1/routes", examples["/v1/routes"])["routes"][0]
    middle_segment = route["segments"][len(route["segments"]) // 2]
    for options in ({"avoid": [middle_segment]}, {"via": [{"segment": middle_segment}]}):
        for path in ("/v1/routes", "/v1/samples", "/v1/flow"):
            send_request(url + path, examples[path] | options)
    send_tracking_requests(url)
    send_osrm_requests(url)


def send_tracking_requests(url: str) -> None:
    """Track a simulated trip in two calls, with a booked destination and a horizon."""
    points = send_request(f"{url}/v1/example", {})["points"]
    destination = {"lat": points[-1]["lat"], "lon": points[-1]["lon"]}
    state = None
    for new_points in (points[:2], points[2:-1]):
        vehicle = {"id": 0, "points": new_points, "state": state, "destination": destination}
        reply = send_request(f"{url}/v1/track", {"vehicles": [vehicle], "horizon_m": 500})
        state = reply["vehicles"][0]["state"]


def send_osrm_requests(url: str) -> None:
    """Call each of OSRM's services with the points of a simulated trip."""
    points = send_request(f"{url}/v1/example", {})["points"]
    coordinates = [f"{point['lon']},{point['lat']}" for point in points]
    ends = f"{coordinates[0]};{coordinates[-1]}"
    for path in (
        f"route/v1/driving/{ends}?steps=true&alternatives=true&annotations=true",
        f"table/v1/driving/{ends}?annotations=duration,distance",
        f"match/v1/driving/{';'.join(coordinates)}",
        f"nearest/v1/driving/{coordinates[0]}",
    ):
        requests.get(f"{url}/{path}", timeout=TIMEOUT_SECONDS).raise_for_status()


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        run_store_workflows(Path(directory))
        with start_service(Path(directory, "models")) as url:
            send_example_requests(url)


if __name__ == "__main__":
    main()
