"""Measure `/v1/track` on Porto's test trips: its accuracy, throughput and endurance.

Each subcommand starts a service on loopback with a store that was trained on the same data set.
"""

import argparse
import gzip
import json
import math
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, cycle, islice
from pathlib import Path
from statistics import mean, median

import orjson
from common import measure_seconds, time_call
from paths import SHARED_DIRECTORY
from porto_trips import Json, build_trace_points
from server_process import ServerProcess, start_server

CLIENT_THREAD_COUNT = 4
REPORT_INTERVAL_S = 10
FIX_INTERVAL_S = 15  # of Porto's taxis
SEEN_PERCENTS = 25, 50, 75
METRES_PER_DEGREE = 111_195


def read_traces(data_set: str, count: int | None) -> list[list[Json]]:
    """Return the points of the first `count` test trips that have at least four."""
    with gzip.open(SHARED_DIRECTORY / "data" / data_set / "test-cases.jsonl.gz") as lines:
        traces = (build_trace_points(json.loads(line)) for line in lines)
        return list(islice((points for points in traces if len(points) >= 4), count))


def post_json(server: ServerProcess, path: str, body: Json) -> Json:
    reply: Json = orjson.loads(server.send_request(path, orjson.dumps(body)))
    return reply


def get_destination(points: list[Json]) -> Json:
    return {"lat": points[-1]["lat"], "lon": points[-1]["lon"]}


def measure_distance(first: Json, second: Json) -> float:
    east = (first["lon"] - second["lon"]) * math.cos(math.radians(first["lat"]))
    return METRES_PER_DEGREE * math.hypot(east, first["lat"] - second["lat"])


def track_traces(
    server: ServerProcess, traces: list[list[Json]], *, with_destination: bool
) -> Iterator[tuple[int, int, Json]]:
    """Feed all `traces` a fix a call. Yield the trace's index, the fix's index and the reply."""
    states: list[str | None] = [None] * len(traces)
    for fix_index in range(max(map(len, traces))):
        vehicles = [
            {"id": index, "points": [points[fix_index]], "state": states[index]}
            | ({"destination": get_destination(points)} if with_destination else {})
            for index, points in enumerate(traces)
            if fix_index < len(points)
        ]
        for reply in post_json(server, "/v1/track", {"vehicles": vehicles})["vehicles"]:
            states[reply["id"]] = reply["state"]
            yield reply["id"], fix_index, reply


def measure_accuracy(server: ServerProcess, traces: list[list[Json]]) -> None:
    """Print the errors fix by fix and on the whole prefix, at `SEEN_PERCENTS` of each trip."""
    errors: dict[tuple[str, int], list[tuple[float, float]]] = {}
    is_same_segment = []
    for index, fix_index, reply in track_traces(server, traces, with_destination=False):
        points = traces[index]
        prefix = points[: fix_index + 1]
        expected = post_json(server, "/v1/destination", {"trace": {"points": prefix}})
        if "code" in expected:
            continue
        is_same_segment.append(reply.get("position", {}).get("segment") == expected["segment"])
        remaining_s = points[-1]["time"] - prefix[-1]["time"]
        for percent in SEEN_PERCENTS:
            if len(prefix) == max(2, len(points) * percent // 100):
                for path, item in (("/v1/track", reply), ("/v1/destination", expected)):
                    error_m = measure_distance(item.get("estimate", points[0]), points[-1])
                    error_s = abs(item.get("remaining_s", 0) - remaining_s)
                    errors.setdefault((path, percent), []).append((error_m, error_s))
    print(f"Same segment: {mean(is_same_segment):.2%} of {len(is_same_segment):,} fixes")
    for (path, percent), rows in sorted(errors.items()):
        error_m, error_s = map(mean, zip(*rows, strict=True))
        print(f"{path} at {percent}% of {len(rows)} trips: {error_m:.0f} m, {error_s:.1f} s")


def measure_detour_agreement(server: ServerProcess, traces: list[list[Json]]) -> None:
    """Print how often a booked vehicle's reply agrees with `/v1/likelihood` on the whole prefix."""
    counts: Counter[str] = Counter()
    for index, fix_index, reply in track_traces(server, traces, with_destination=True):
        points = traces[index]
        body = {
            "trace": {"points": points[: fix_index + 1]},
            "destination": get_destination(points),
        }
        expected = post_json(server, "/v1/likelihood", body)
        if "code" in expected:
            continue
        counts["fixes"] += 1
        if "error" in reply:
            continue
        score, expected_score = reply["detour_score"], expected["detour_score"]
        counts["same status"] += reply["detour_status"] == expected["detour_status"]
        if None in (score, expected_score):
            counts["score within 0.05"] += score == expected_score
        else:
            counts["score within 0.05"] += abs(score - expected_score) <= 0.05
        counts["time within 3%"] += math.isclose(
            reply["remaining_s"], expected["remaining_s"], rel_tol=0.03, abs_tol=1
        )
    fix_count = counts.pop("fixes")
    for name, count in counts.items():
        print(f"Booked, {name}: {count / fix_count:.2%} of {fix_count:,} fixes")


def build_updates(server: ServerProcess, prefixes: list[list[Json]]) -> list[Json]:
    """Return for each of `prefixes` a vehicle that has its last fix, and the state before it."""
    vehicles = [{"id": index, "points": points[:-1]} for index, points in enumerate(prefixes)]
    replies = [
        reply
        for batch in batched(vehicles, 100, strict=False)
        for reply in post_json(server, "/v1/track", {"vehicles": batch})["vehicles"]
    ]
    return [
        {"id": reply["id"], "points": points[-1:], "state": reply["state"]}
        for points, reply in zip(prefixes, replies, strict=True)
    ]


def measure_rate(
    server: ServerProcess, vehicles: list[Json], horizon_m: int | None = None
) -> float:
    """Return the vehicles a second of one request, as the median of five."""
    body = orjson.dumps({"vehicles": vehicles, "horizon_m": horizon_m})
    seconds = [measure_seconds(server.send_request, "/v1/track", body) for _ in range(5)]
    return len(vehicles) / median(seconds)


def measure_baseline_rate(server: ServerProcess, traces: list[list[Json]]) -> float:
    """Return the vehicles a second if each sends the first half of its trace to two paths."""

    def update_vehicle(points: list[Json]) -> None:
        body = {"trace": {"points": points[: len(points) // 2]}}
        server.send_request("/v1/destination", orjson.dumps(body))
        likelihood_body = body | {"destination": get_destination(points)}
        server.send_request("/v1/likelihood", orjson.dumps(likelihood_body))

    update_vehicle(traces[0])
    with ThreadPoolExecutor(CLIENT_THREAD_COUNT) as pool:
        return len(traces) / measure_seconds(lambda: list(pool.map(update_vehicle, traces)))


def measure_throughput(server: ServerProcess, traces: list[list[Json]]) -> float:
    """Print the rates of vehicles halfway through their trips, and return that of booked ones."""
    vehicles = build_updates(server, [points[: len(points) // 2] for points in traces])
    with_destinations = [
        vehicle | {"destination": get_destination(points)}
        for vehicle, points in zip(vehicles, traces, strict=True)
    ]
    known_rate = measure_rate(server, with_destinations)
    print(f"/v1/track, booked: {known_rate:,.0f} updates/s")
    print(f"/v1/track, not booked: {measure_rate(server, vehicles):,.0f} updates/s")
    print(f"/v1/track, with a 1 km horizon: {measure_rate(server, vehicles, 1000):,.0f} updates/s")
    return known_rate


def measure_growth(server: ServerProcess, traces: list[list[Json]]) -> None:
    """Print the cost of an update at the 20th and the 1,000th fix.

    The long trips are simulated: other test trips in a row, and then the same 20 fixes.
    """
    short_prefixes = [points[:20] for points in traces if len(points) >= 20]
    filler = cycle(point for points in traces for point in points)
    long_prefixes = []
    for points in short_prefixes:
        start_time = points[0]["time"] - 980 * FIX_INTERVAL_S
        history = [
            point | {"time": start_time + index * FIX_INTERVAL_S}
            for index, point in enumerate(islice(filler, 980))
        ]
        long_prefixes.append(history + points)
    rates = []
    for prefixes in (short_prefixes, long_prefixes):
        vehicles = build_updates(server, prefixes)
        rates.append(measure_rate(server, vehicles))
        state_length = mean(len(vehicle["state"] or "") for vehicle in vehicles)
        print(
            f"Fix {len(prefixes[0]):,}: {1000 / rates[-1]:.3f} ms an update, "
            f"{state_length:.0f} characters a state"
        )
    print(f"Ratio: {rates[0] / rates[1]:.2f}")


class ReplayedFleet:
    """Booked vehicles that replay test trips, and start the next one when theirs ends."""

    def __init__(self, traces: list[list[Json]], vehicle_count: int) -> None:
        self._traces = cycle(traces)
        self._trips = [next(self._traces) for _ in range(vehicle_count)]
        self._fix_indices = [0] * vehicle_count
        self._states: list[str | None] = [None] * vehicle_count

    def send_updates(self, server: ServerProcess, indices: range) -> Counter[str]:
        """Send the next fix of the vehicles `indices`, and return the counts of their outcomes."""
        vehicles = [self._build_vehicle(index) for index in indices]
        response = post_json(server, "/v1/track", {"vehicles": vehicles})
        if "code" in response:
            return Counter({f"request failed with {response['code']}": len(indices)})
        for reply in response["vehicles"]:
            self._states[reply["id"]] = reply["state"]
        return Counter(
            item.get("error", {}).get("code", "answered") for item in response["vehicles"]
        )

    def _build_vehicle(self, index: int) -> Json:
        if self._fix_indices[index] == len(self._trips[index]):
            self._trips[index] = next(self._traces)
            self._fix_indices[index] = 0
            self._states[index] = None
        points = self._trips[index]
        self._fix_indices[index] += 1
        return {
            "id": index,
            "points": [points[self._fix_indices[index] - 1]],
            "state": self._states[index],
            "destination": get_destination(points),
        }


def measure_endurance(
    server: ServerProcess, traces: list[list[Json]], arguments: argparse.Namespace
) -> None:
    """Report a fleet every `REPORT_INTERVAL_S`, and print each minute's latency and memory."""
    fleet = ReplayedFleet(traces, arguments.vehicles)
    starts = range(0, arguments.vehicles, arguments.batch)
    batches = [range(start, min(start + arguments.batch, arguments.vehicles)) for start in starts]
    outcomes: Counter[str] = Counter()
    round_seconds = []
    round_count = round(arguments.minutes * 60 / REPORT_INTERVAL_S)
    with ThreadPoolExecutor(CLIENT_THREAD_COUNT) as pool:
        for round_number in range(1, round_count + 1):
            counts, seconds = time_call(
                lambda: list(pool.map(lambda indices: fleet.send_updates(server, indices), batches))
            )
            outcomes += sum(counts, Counter())
            round_seconds.append(seconds)
            if round_number % 6 == 0 or round_number == round_count:
                print(
                    f"{round_number * REPORT_INTERVAL_S} s: the slowest recent round took "
                    f"{max(round_seconds[-6:]):.1f} s; peak memory {server.read_peak_mb():.0f} MB",
                    flush=True,
                )
            time.sleep(max(REPORT_INTERVAL_S - seconds, 0))
    late_count = sum(seconds > REPORT_INTERVAL_S for seconds in round_seconds)
    busy_count = outcomes["request failed with Busy"]
    print(f"Updates: {dict(outcomes)}; Busy: {busy_count}; late rounds: {late_count}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "part", choices=["accuracy", "detours", "throughput", "growth", "endurance"]
    )
    parser.add_argument("--store", type=Path, required=True)
    parser.add_argument("--data", default="porto-year", help="the data set that it was trained on")
    parser.add_argument("--trips", type=int, help="use only the first test trips")
    parser.add_argument("--baseline", type=Path, help="throughput: a checkout of another release")
    parser.add_argument("--baseline-store", type=Path, help="a store that this checkout trained")
    parser.add_argument("--vehicles", type=int, default=5000, help="endurance: the fleet's size")
    parser.add_argument("--batch", type=int, default=5000, help="endurance: vehicles a request")
    parser.add_argument("--minutes", type=float, default=10, help="endurance: the duration")
    arguments = parser.parse_args()
    if (arguments.baseline is None) != (arguments.baseline_store is None):
        parser.error("give both --baseline and --baseline-store, or neither")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    traces = read_traces(arguments.data, arguments.trips)
    rate = math.nan
    with start_server("routecast", "serve", "--store", arguments.store) as server:
        match arguments.part:
            case "accuracy":
                measure_accuracy(server, traces)
            case "detours":
                measure_detour_agreement(server, traces)
            case "throughput":
                rate = measure_throughput(server, traces)
            case "growth":
                measure_growth(server, traces)
            case _:
                measure_endurance(server, traces, arguments)
    if arguments.part == "throughput" and arguments.baseline:
        command = "routecast", "serve", "--store", arguments.baseline_store.resolve()
        with start_server(*command, source_directory=arguments.baseline) as server:
            baseline_rate = measure_baseline_rate(server, traces)
        print(f"Baseline: {baseline_rate:,.0f} updates/s; ratio {rate / baseline_rate:.1f}")


if __name__ == "__main__":
    main()
