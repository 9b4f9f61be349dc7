"""Run a job with a peer. It needs only Python 3.11, NumPy and the peer's package.

    python peers.py valhalla|osrm|fastmm|imitation JOB.json RESULT.json

`processes.run_peer` writes the job and reads the result. Only the peer's own calls are timed.
Every result has `peak_mb`, and that of a router or matcher has `setup_seconds`.

    Job key      Result key           Work
    batches      batches              Match each batch's `trips` with its `settings`
    pairs        route_seconds        Find a route for each pair of lon, lat points
    batch_pairs  batch_route_seconds  The same, for a second list
    matrix       matrix_seconds       Compute the matrix between two lists of points
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from common import measure_seconds, read_peak_mb, time_call

Json = dict[str, Any]
Trip = list[list[float]]  # rows of lon, lat, time, x, y
Line = list[list[float]]  # rows of lon, lat

MAX_MEMORY_BYTES = 8 * 2**30  # so that a peer's runaway allocation cannot exhaust the machine


def run_module(*arguments: object) -> None:
    """Run `python -m ARGUMENTS` with this environment's programs on the PATH."""
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, "-m", *map(str, arguments)]
    environment = os.environ | {"PATH": search_path}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)


def decode_polyline6(text: str) -> Line:
    """Return the lon, lat rows of an encoded polyline with six decimal places."""
    deltas = []
    value = 0
    shift = 0
    for character in text:
        chunk = ord(character) - 63
        value |= (chunk & 0x1F) << shift
        shift += 5
        if chunk < 0x20:  # no continuation bit
            deltas.append(~(value >> 1) if value & 1 else value >> 1)
            value = 0
            shift = 0
    lat_lon_rows = np.cumsum(np.reshape(deltas, (-1, 2)), axis=0) / 1e6
    return [[lon, lat] for lat, lon in lat_lon_rows.tolist()]


class Peer:
    """An adapter for a router or matcher. Its constructor preprocesses the map in a directory."""

    def apply_settings(self, settings: Json) -> None:
        """Prepare for requests with the matcher options `settings`."""
        if settings:
            raise ValueError(f"only Valhalla takes settings, but got {settings}")


class Valhalla(Peer):
    """Valhalla, through pyvalhalla."""

    def __init__(self, job: Json, directory: Path) -> None:
        self._valhalla = import_module("valhalla")
        self._costing = job["costing"]
        config = self._valhalla.get_config(tile_extract="", tile_dir=str(directory), verbose=False)
        config["mjolnir"]["concurrency"] = job.get("thread_count", 1)
        config["service_limits"][self._costing]["max_matrix_location_pairs"] = 10**6
        # By default, each point of a matrix reserves enough labels for a continent.
        config["thor"]["max_reserved_labels_count_bidir_dijkstras"] = 100_000
        self._config = config
        config_path = directory / "config.json"
        config_path.write_text(json.dumps(config))
        run_module("valhalla", "valhalla_build_tiles", "-c", config_path, job["map"])

    def apply_settings(self, settings: Json) -> None:
        """Put `settings` in both the configuration and the requests.

        A request cannot set `sigma_z` or `beta`, and the configuration cannot set all the rest.
        """
        meili = self._config["meili"]
        meili = meili | {"default": meili["default"] | settings}
        self._actor = self._valhalla.Actor(self._config | {"meili": meili})
        self._settings = settings

    def build_match_request(self, trip: Trip) -> Any:
        shape = [{"lon": lon, "lat": lat, "time": timestamp} for lon, lat, timestamp, *_ in trip]
        request = {
            "shape": shape,
            "costing": self._costing,
            "shape_match": "map_snap",
            "trace_options": self._settings,
            "filters": {"attributes": ["shape"], "action": "include"},
        }
        return json.dumps(request)

    def match_trip(self, request: Any) -> Any:
        return self._actor.trace_attributes(request)

    def parse_lines(self, response: Any) -> list[Line]:
        return [decode_polyline6(json.loads(response)["shape"])]

    def time_route(self, pair: Line) -> float:
        request = {
            "locations": self._build_locations(pair),
            "costing": self._costing,
            "directions_type": "none",
        }
        return measure_seconds(self._actor.route, json.dumps(request))

    def time_matrix(self, origins: Line, destinations: Line) -> float:
        """Return the seconds of the faster of Valhalla's two matrix algorithms."""
        request = {
            "sources": self._build_locations(origins),
            "targets": self._build_locations(destinations),
            "costing": self._costing,
            "verbose": False,
        }
        seconds = []
        for algorithm in ("costmatrix", "timedistancematrix"):
            thor = self._config["thor"] | {"source_to_target_algorithm": algorithm}
            actor = self._valhalla.Actor(self._config | {"thor": thor})
            seconds.append(measure_seconds(actor.matrix, json.dumps(request)))
        return min(seconds)

    @staticmethod
    def _build_locations(points: Line) -> list[Json]:
        return [{"lon": lon, "lat": lat} for lon, lat in points]


class Osrm(Peer):
    """OSRM with its car profile and contraction hierarchies."""

    def __init__(self, job: Json, directory: Path) -> None:
        self._osrm = import_module("osrm")
        map_path = directory / "map.osm.pbf"
        map_path.symlink_to(job["map"])
        graph_path = directory / "map.osrm"
        profile_path = next(Path(self._osrm.__path__[0]).rglob("car.lua"))
        thread_count = job.get("thread_count", 1)
        run_module("osrm", "extract", "-t", thread_count, "-p", profile_path, map_path)
        run_module("osrm", "contract", "-t", thread_count, graph_path)
        self._engine = self._osrm.OSRM(str(graph_path))

    def build_match_request(self, trip: Trip) -> Any:
        return self._osrm.MatchParameters(
            coordinates=[(lon, lat) for lon, lat, *_ in trip],
            timestamps=[int(timestamp) for _, _, timestamp, *_ in trip],
            radiuses=[10.0] * len(trip),
            geometries="polyline6",
            overview="full",
            gaps="ignore",
        )

    def match_trip(self, request: Any) -> Any:
        return self._engine.Match(request)

    def parse_lines(self, response: Any) -> list[Line]:
        return [decode_polyline6(matching["geometry"]) for matching in response["matchings"]]

    def time_route(self, pair: Line) -> float:
        coordinates = [(lon, lat) for lon, lat in pair]
        request = self._osrm.RouteParameters(coordinates=coordinates, overview="full")
        return measure_seconds(self._engine.Route, request)


class Fastmm(Peer):
    """fastmm. It has no OSM reader, so the job's `edges` are routecast's segments, projected."""

    def __init__(self, job: Json, directory: Path) -> None:
        self._fastmm = import_module("fastmm")
        self._network = self._fastmm.Network()
        for edge_id, (source, target, line) in enumerate(job["edges"]):
            points = [(x, y) for x, y in line]
            self._network.add_edge(edge_id, source=source, target=target, geom=points)
        self._network.finalize()
        self._matcher = self._fastmm.FastMapMatch(
            self._network,
            self._fastmm.TransitionMode.SHORTEST,
            max_distance_between_candidates=1000.0,
            cache_dir=directory,
        )

    def build_match_request(self, trip: Trip) -> Any:
        points = [(x, y, timestamp) for _, _, timestamp, x, y in trip]
        return self._fastmm.Trajectory.from_xyt_tuples(points)

    def match_trip(self, request: Any) -> Any:
        return self._matcher.match(
            request, max_candidates=8, candidate_search_radius=50, gps_error=50
        )

    def parse_lines(self, response: Any) -> list[Line]:
        """Return no lines: fastmm is timed, but its routes are not scored."""
        return []


PEER_CLASSES = {"valhalla": Valhalla, "osrm": Osrm, "fastmm": Fastmm}


def match_batch(peer: Valhalla | Osrm | Fastmm, batch: Json) -> Json:
    """Return the total `seconds`, and as `routes` the matched lines of each trip."""
    peer.apply_settings(batch["settings"])
    seconds = 0.0
    routes = []
    for trip in batch["trips"]:
        request = peer.build_match_request(trip)
        start_time = time.perf_counter()
        try:
            response = peer.match_trip(request)
        except (RuntimeError, MemoryError):  # how the peers report a trip with no match
            response = None
        seconds += time.perf_counter() - start_time
        routes.append([] if response is None else peer.parse_lines(response))
    return {"seconds": seconds, "routes": routes}


def time_routes(peer: Valhalla | Osrm, pairs: list[Line]) -> list[float]:
    """Return the seconds for each of `pairs` that has a route."""
    peer.apply_settings({})
    seconds = []
    for pair in pairs:
        with suppress(RuntimeError):
            seconds.append(peer.time_route(pair))
    return seconds


def run_road_job(name: str, job: Json) -> Json:
    """Set up the router or matcher `name`, and return the results of `job`."""
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    with tempfile.TemporaryDirectory() as directory:
        peer, setup_seconds = time_call(PEER_CLASSES[name], job, Path(directory))
        result: Json = {"setup_seconds": setup_seconds}
        if "batches" in job:
            result["batches"] = [match_batch(peer, batch) for batch in job["batches"]]
        if "pairs" in job:
            result["route_seconds"] = time_routes(peer, job["pairs"])
        if "batch_pairs" in job:
            result["batch_route_seconds"] = time_routes(peer, job["batch_pairs"])
        if "matrix" in job:
            result["matrix_seconds"] = peer.time_matrix(*job["matrix"])
    return result


def run_imitation_job(job: Json) -> Json:
    """Return imitation's discounted state `visitations`, and its training's `step_seconds`."""
    from imitation.algorithms import mce_irl
    from imitation.rewards.reward_nets import BasicRewardNet
    from imitation.util import logger
    from seals.base_envs import TabularModelPOMDP

    rewards = np.array(job["rewards"])
    state_count = len(rewards)
    discount = job["discount"]
    rows, columns, probabilities = map(np.array, job["transitions"])
    transitions = np.zeros((rows.max() + 1, state_count))
    transitions[rows, columns] = probabilities
    environment = TabularModelPOMDP(
        transition_matrix=transitions.reshape(state_count, -1, state_count),
        observation_matrix=np.array(job["features"], np.float32),
        reward_matrix=rewards,
        horizon=job["horizon"],
        initial_state_dist=np.array(job["start_probabilities"]),
    )
    _, _, policy = mce_irl.mce_partition_fh(environment, discount=discount)
    step_occupancies, total_occupancies = mce_irl.mce_occupancy_measures(
        environment, pi=policy, discount=discount
    )
    linear_reward = BasicRewardNet(
        environment.observation_space,
        environment.action_space,
        hid_sizes=[],
        use_action=False,
        use_next_state=False,
        use_done=False,
    )
    learner = mce_irl.MCEIRL(
        total_occupancies,
        environment,
        linear_reward,
        np.random.default_rng(0),
        discount=discount,
        custom_logger=logger.configure(format_strs=[]),
    )
    seconds = measure_seconds(learner.train, job["step_count"])
    visitations = discount ** np.arange(job["horizon"]) @ step_occupancies[:-1]
    return {"visitations": visitations.tolist(), "step_seconds": seconds / job["step_count"]}


def main(name: str, job_path: str, result_path: str) -> None:
    job = json.loads(Path(job_path).read_text())
    result = run_imitation_job(job) if name == "imitation" else run_road_job(name, job)
    result["peak_mb"] = read_peak_mb()
    Path(result_path).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
