"""The results of the paths under /v1, on a model of the demo's town."""

import math
from itertools import pairwise

import numpy as np
import pytest

from irl_core.network.geometry import build_route_line
from irl_core.training.training_trips import TrainingTrips
from irl_core.training.travel_time import fit_travel_times
from irl_core.trips.context import TripContext
from routecast.workflows.simulate import build_reference_model, simulate_trips
from tests.support.fleets import match_demonstrations, simulate_fleet_trips
from tests.support.service_client import get_lat_lon, post_request


@pytest.fixture(scope="module")
def trips(town):
    """Simulated trips that the model was not trained on, as (points, true route)."""
    simulation = simulate_trips(town, 560, seed=1, noise=4)
    rows = np.column_stack(simulation.trips.fixes[:3]).tolist()
    points = [{"lat": lat, "lon": lon, "time": time} for lat, lon, time in rows]
    offsets = simulation.trips.fix_offsets
    return [(points[offsets[i] : offsets[i + 1]], simulation.routes[i]) for i in range(30)]


def compute_distance_m(a, b):
    return 111_200 * math.hypot(a["lat"] - b["lat"], (a["lon"] - b["lon"]) * 0.766)


def compute_heading(start, end):
    east, north = (end - start) * [0.766, 1]
    return math.degrees(math.atan2(east, north)) % 360


def convert_to_points(coordinates):
    return [{"lon": lon, "lat": lat} for lon, lat in coordinates]


def sum_probabilities(items):
    return sum(item["probability"] for item in items)


def test_probes_and_model_record(client):
    assert client.get("/healthz").status_code == 200
    assert client.get("/readyz").status_code == 200
    response = client.get("/v1/model")
    record = response.json()
    assert record["model_version"] == record["version"] == "v1"
    assert record["data"]["trips"]["read"] == 500
    assert record["held_out"]["match"] > 70
    assert {"left", "travel_time"} <= {weight["feature"] for weight in record["weights"]}
    assert "simulated-" not in response.text


def test_openapi_document_lists_every_path(client, example_bodies):
    paths = client.get("/openapi.json").json()["paths"]
    assert set(paths) >= {f"/v1/{name}" for name in example_bodies}


def test_match_recovers_the_route_between_the_snapped_points(client, town, trips):
    for points, route in trips[:10]:
        response = post_request(client, "match", trace={"points": points})
        [piece] = response["pieces"]
        driven_ids = town.format_segment_ids(route.segments)
        assert len(set(driven_ids[1:-1]) - set(piece["segments"])) <= 2
        assert len(response["points"]) == len(points)
        assert {point["segment"] for point in response["points"]} <= set(piece["segments"])
        line = convert_to_points(piece["geometry"]["coordinates"])
        assert compute_distance_m(line[0], points[0]) < 20
        assert compute_distance_m(line[-1], points[-1]) < 20
        assert sum_probabilities(response["current"]) == pytest.approx(1)


def test_routes_between_segments_agree_with_likelihood(client, town, trips):
    _, true_route = trips[0]
    origin_id, destination_id = town.format_segment_ids(true_route.segments[[0, -1]])
    endpoints = {"origin": {"segment": origin_id}, "destination": {"segment": destination_id}}
    routes = post_request(client, "routes", **endpoints, k=20)["routes"]
    probabilities = [route["probability"] for route in routes]
    assert len({tuple(route["segments"]) for route in routes}) == 20
    assert probabilities == sorted(probabilities, reverse=True)
    assert sum(probabilities) <= 1
    for route in routes:
        response = post_request(client, "likelihood", segments=route["segments"])
        assert response["log_probability"] == pytest.approx(route["log_probability"], abs=1e-9)
        assert len(response["turns"]) == len(route["segments"]) - 1


def test_route_geometry_follows_the_map_from_point_to_point(client, town, trips):
    for _, true_route in trips[:10]:
        line = build_route_line(town, true_route.segments, true_route.start, true_route.end)
        origin, destination = convert_to_points(line[[0, -1]].tolist())
        [route] = post_request(client, "routes", origin=origin, destination=destination)["routes"]
        points = convert_to_points(route["geometry"]["coordinates"])
        assert compute_distance_m(points[0], origin) < 5.1
        assert compute_distance_m(points[-1], destination) < 5.1
        length_m = sum(compute_distance_m(a, b) for a, b in pairwise(points))
        assert route["length_m"] == pytest.approx(length_m, rel=0.005)
        assert 2 < route["length_m"] / route["duration_s"] < 34


def test_samples_are_reproducible_and_agree_with_the_flow(client, trips):
    points, _ = trips[1]
    endpoints = {"origin": get_lat_lon(points[0]), "destination": get_lat_lon(points[-1])}
    samples = post_request(client, "samples", **endpoints, n=1000, seed=3)["routes"]
    assert len(samples) == 1000
    assert post_request(client, "samples", **endpoints, n=1000, seed=3)["routes"] == samples
    for feature in post_request(client, "flow", **endpoints)["features"]:
        properties = feature["properties"]
        mean_use = np.mean([route["segments"].count(properties["segment"]) for route in samples])
        assert mean_use == pytest.approx(properties["expected_use"], abs=0.06)


def test_avoid_closes_a_road_for_one_request(client, example_bodies):
    endpoints = example_bodies["flow"]
    routes = post_request(client, "routes", **endpoints, k=20)["routes"]
    best_ids = routes[0]["segments"]
    avoided_id = best_ids[len(best_ids) // 2]
    expected = next(route for route in routes if avoided_id not in route["segments"])
    [route] = post_request(client, "routes", **endpoints, avoid=[avoided_id])["routes"]
    assert route["segments"] == expected["segments"]
    assert route["probability"] > expected["probability"]
    assert post_request(client, "routes", **endpoints, k=20)["routes"] == routes
    assert post_request(client, "routes", 422, **endpoints, avoid=["1:2:3"])["code"] == "NoSegment"


def test_matrix_has_a_row_for_each_origin(client, example_bodies):
    endpoints = example_bodies["flow"]
    matrix = post_request(
        client, "matrix", origins=list(endpoints.values()), destinations=[endpoints["destination"]]
    )
    [route] = post_request(client, "routes", **endpoints)["routes"]
    assert matrix["length_m"] == [[route["length_m"]], [0]]
    assert matrix["duration_s"] == [[pytest.approx(route["duration_s"], abs=0.11)], [0]]
    assert matrix["logsum"][0][0] < matrix["logsum"][1][0]


def test_destination_error_falls_as_the_trip_progresses(client, trips):
    def compute_mean_error_m(prefix_fraction):
        errors_m = []
        for points, _ in trips:
            prefix = points[: int(len(points) * prefix_fraction) + 1]
            estimate = post_request(client, "destination", trace={"points": prefix})["estimate"]
            errors_m.append(compute_distance_m(estimate, points[-1]))
        return np.mean(errors_m)

    assert compute_mean_error_m(0.8) < 0.6 * compute_mean_error_m(0)


def test_destination_response_describes_the_rest_of_the_trip(client, trips):
    points, _ = trips[2]
    trace = {"points": points[: len(points) // 2]}
    response = post_request(client, "destination", trace=trace, flow=True, region=True)
    assert 0 < sum_probabilities(response["destinations"]) <= 1 + 1e-9
    turn_probability = sum_probabilities(response["next_turns"])
    assert turn_probability + response["stop_probability"] == pytest.approx(1)
    assert response["route"]["segments"][0] == response["segment"]
    expected_use = {
        feature["properties"]["segment"]: feature["properties"]["expected_use"]
        for feature in response["flow"]["features"]
    }
    positions = post_request(client, "match", trace=trace)["current"]
    assert sum(expected_use.get(position["segment"], 0) for position in positions) > 0.99
    assert response["region"]["type"] in ("Polygon", "MultiPolygon")


def test_candidates_keep_their_order_and_follow_their_priors(client, trips):
    points, _ = trips[3]
    trace = {"points": points[: len(points) * 2 // 3]}
    candidates = [get_lat_lon(points[1]), get_lat_lon(points[-1])]
    uniform = post_request(client, "destination", trace=trace, candidates=candidates)
    passed, ahead = uniform["destinations"]
    assert [get_lat_lon(passed), get_lat_lon(ahead)] == candidates
    assert passed["probability"] + ahead["probability"] == pytest.approx(1)
    assert ahead["probability"] > 0.95
    uniform_odds = passed["probability"] / ahead["probability"]

    candidates = [candidates[0] | {"prior": 30}, candidates[1] | {"prior": 3}]
    weighted = post_request(client, "destination", trace=trace, candidates=candidates)
    passed, ahead = weighted["destinations"]
    assert passed["probability"] / ahead["probability"] == pytest.approx(10 * uniform_odds)


def test_vehicle_off_the_road_gets_a_destination(client, town):
    northernmost = town.shapes.lat.argmax()
    depot = {"lat": town.shapes.lat[northernmost] + 0.0012, "lon": town.shapes.lon[northernmost]}
    trace = {"points": [depot, depot]}
    assert post_request(client, "match", 422, trace=trace)["code"] == "NoMatch"
    assert post_request(client, "destination", trace=trace)["destinations"]


def test_trace_with_an_unbridgeable_gap_is_unscorable(client, trips):
    points = max((points for points, _ in trips), key=len)
    delayed_points = [point | {"time": point["time"] + 7200} for point in points[-6:]]
    trace = {"points": points[:6] + delayed_points}
    response = post_request(client, "likelihood", trace=trace)
    assert response["pieces"] == 2
    assert response["detour_status"] == "unscorable"
    assert response["detour_score"] is None
    assert post_request(client, "destination", trace=trace)["destinations"]


def test_detour_is_detected_before_arrival_unless_it_is_a_planned_stop(client):
    points = post_request(client, "example", seed=1, detour=True)["points"]
    positions = np.array([complex(point["lon"], point["lat"]) for point in points])
    lateral_offsets = ((positions - positions[0]) / (positions[-1] - positions[0])).imag
    stop_index = int(np.argmax(np.abs(lateral_offsets)))
    stop = get_lat_lon(points[stop_index])
    destination = get_lat_lon(points[-1])
    body = {"trace": {"points": points[: stop_index + 3]}, "destination": destination}
    unplanned = post_request(client, "likelihood", **body)
    planned = post_request(client, "likelihood", **body, via=[stop])
    assert unplanned["detour_score"] > 0.95 > planned["detour_score"]
    assert unplanned["detour"]["extra_m"] > planned["detour"]["extra_m"] + 200

    round_trip = post_request(client, "routes", origin=stop, via=[destination], destination=stop)
    assert round_trip["routes"][0]["length_m"] > 1000


def test_times_may_be_seconds_milliseconds_or_iso_8601(client, trips):
    points, _ = trips[4]

    def request_forecast(format_time):
        prefix = [point | {"time": format_time(point["time"])} for point in points[:8]]
        return post_request(client, "destination", trace={"points": prefix})

    expected = request_forecast(float)
    assert request_forecast(lambda seconds: seconds * 1000) == expected
    assert request_forecast(lambda seconds: f"{np.datetime64(int(seconds), 's')}Z") == expected


def test_duration_intervals_cover_unseen_trips(client, town):
    trips, routes = simulate_trips(town, 120, seed=9)
    is_duration_covered = []
    is_remainder_covered = []
    traces = np.split(np.column_stack(trips.fixes[:3]), trips.fix_offsets[1:-1])
    for rows, route in zip(traces, routes, strict=True):
        points = [{"lat": lat, "lon": lon} for lat, lon, _ in rows.tolist()]
        times = rows[:, 2]
        # Without headings, the route could skip the loop that a vehicle facing away had to drive.
        line = build_route_line(town, route.segments, route.start, route.end)
        origin = points[0] | {"heading": compute_heading(*line[:2])}
        destination = points[-1] | {"heading": compute_heading(*line[-2:])}
        response = post_request(client, "routes", origin=origin, destination=destination)
        lower_s, upper_s = response["routes"][0]["duration_interval_s"]
        is_duration_covered.append(lower_s <= times[-1] - times[0] <= upper_s)
        middle = len(points) // 2
        response = post_request(client, "destination", trace={"points": points[: middle + 1]})
        lower_s, upper_s = response["remaining_interval_s"]
        is_remainder_covered.append(lower_s <= times[-1] - times[middle] <= upper_s)
    # The intervals were calibrated on only 100 held-out trips, with other destinations.
    assert np.mean(is_duration_covered) == pytest.approx(0.8, abs=0.15)
    assert np.mean(is_remainder_covered) == pytest.approx(0.8, abs=0.15)


def test_travel_times_depend_on_the_hour(town):
    traces = simulate_fleet_trips(build_reference_model(town), 400, seed=2)
    trips = match_demonstrations(town, traces)
    step_trips = trips.route_trip.repeat(np.diff(trips.routes.offsets))
    is_rush_hour = np.array([item.period == "rush hours" for item in trips.build_contexts("UTC")])
    trips.entry_seconds[is_rush_hour[step_trips]] *= 2
    travel_times = fit_travel_times(TrainingTrips.build(town, trips, is_filtered=False), "UTC")
    segments = trips.routes.segment

    def compute_slowdown(hour):
        seconds = travel_times.compute_segment_seconds(TripContext(hour), segments)
        return seconds.sum() / town.travel_time[segments].sum()

    expected = np.log(1 / 0.6) / 0.4  # speeds are uniform from 0.6 to 1 times the limit
    assert compute_slowdown(hour=2) == pytest.approx(expected, rel=0.05)
    assert compute_slowdown(hour=8) == pytest.approx(2 * expected, rel=0.07)


def test_nearest_road_passes_through_a_map_point(client, town):
    lat = town.shapes.lat[0]
    lon = town.shapes.lon[0]
    road = post_request(client, "nearest", lat=lat, lon=lon)
    points = convert_to_points(road["geometry"]["coordinates"])
    assert min(compute_distance_m(point, {"lat": lat, "lon": lon}) for point in points) < 1


def test_tile_holds_each_road_once(client, town):
    x = int((town.projection.lon / 360 + 0.5) * 2**9)
    y = int((0.5 - np.arcsinh(np.tan(np.radians(town.projection.lat))) / (2 * np.pi)) * 2**9)
    tile = post_request(client, "roads", z=9, x=x, y=y)
    road_count = (town.segments.reverse_segment < np.arange(town.segment_count)).sum()
    assert len(tile["road_class"]) == road_count
    assert len(tile["points"]) == 2 * tile["first"][-1]
    assert post_request(client, "roads", z=9, x=0, y=0)["first"] == [0]
