"""OSRM's protocol, against routecast's own paths, a real OSRM and a public client."""

import json
import logging
from itertools import pairwise
from urllib.parse import quote

import numpy as np
import osrm
import polyline
import pytest
import routingpy

import routecast
from tests.support.drawing import build_osm_xml, draw_map
from tests.support.real_osrm import build_osrm_engine
from tests.support.service_client import create_client, post_request
from tests.support.service_process import run_service

PICTURE = """
    a---b---c---k
        |   |
        d---e f
             g h---i
              j
              |
              m       y---z
"""
WAYS = {
    "abc": {"name": "Main"},
    "ck": {"name": '<b>"New"</b>'},
    "bd": {"name": "Side", "oneway": "yes"},
    "ce": {"oneway": "yes"},
    "de": {"name": "Low"},
    "eg": {"name": "Link"},
    "gjhfg": {"junction": "roundabout"},
    "hi": {"name": "Out"},
    "jm": {},
    "yz": {"name": "Island"},
}
SCALE = 3


@pytest.fixture(scope="module")
def drawn():
    return draw_map(PICTURE, WAYS, scale=SCALE)


@pytest.fixture(scope="module")
def drawn_store(drawn, tmp_path_factory):
    trips = routecast.simulate(drawn.network, 40, seed=1, km=(0.3, 1.5))
    return routecast.train(drawn.network, trips, tmp_path_factory.mktemp("drawn")).store


@pytest.fixture(scope="module")
def drawn_client(drawn_store):
    with create_client(drawn_store.directory) as client:
        yield client


@pytest.fixture(scope="module")
def get_lon_lat(drawn):
    """Map "ab" to the midpoint of two nodes, and ("ab", 0.2) to another point between them."""

    def get_point(name):
        point = drawn.point(name) if isinstance(name, str) else drawn.point(*name)
        return round(point["lon"], 6), round(point["lat"], 6)

    return get_point


@pytest.fixture(scope="module")
def query(drawn_client, get_lon_lat):
    def send_query(service, names, options="", expected_code="Ok"):
        points = map(get_lon_lat, names.split() if isinstance(names, str) else names)
        return send_request(drawn_client, service, points, options, expected_code)

    return send_query


def send_request(client, service, points, options="", expected_code="Ok"):
    coordinates = ";".join(f"{lon},{lat}" for lon, lat in points)
    response = client.get(f"/{service}/v1/driving/{coordinates}?{options}")
    assert response.json()["code"] == expected_code, response.text
    assert response.status_code == (200 if expected_code == "Ok" else 400)
    return response.json()


def collect_field_types(value, path=""):
    """Return the set of (path, JSON type) in `value`. List indices are not part of a path."""
    if isinstance(value, dict | osrm.Object):
        children = [(f"{path}.{key}", value[key]) for key in value]
    elif isinstance(value, str | bool | int | float | None):
        return {(path, "number" if type(value) in (int, float) else type(value).__name__)}
    else:
        children = [(f"{path}[]", item) for item in value]
    return {(path, "container")}.union(*(collect_field_types(item, key) for key, item in children))


def spell_nodes(leg):
    return "".join(map(chr, leg["annotation"]["nodes"]))


def test_responses_have_the_fields_and_types_of_a_real_osrm(query, get_lon_lat, tmp_path):
    map_path = tmp_path / "drawn.osm"
    map_path.write_text(build_osm_xml(PICTURE, WAYS, scale=SCALE))
    engine, _ = build_osrm_engine(map_path)
    route_options = {"steps": True, "annotations": ["all"], "geometries": "geojson"}
    route_query = "steps=true&annotations=true&geometries=geojson"
    cases = [
        ("Route", "ab bd hi", route_options, route_query),
        ("Route", "ab ck", {}, ""),
        ("Match", "ab bd de", route_options, route_query),
        ("Table", "ab hi", {"annotations": ["all"]}, "annotations=duration,distance"),
        ("Nearest", "ab", {}, ""),
    ]
    for service, names, options, query_string in cases:
        coordinates = [get_lon_lat(name) for name in names.split()]
        parameters = getattr(osrm, f"{service}Parameters")(coordinates=coordinates, **options)
        expected = getattr(engine, service)(parameters)
        actual = query(service.lower(), names, query_string)
        assert collect_field_types(actual) ^ collect_field_types(expected) == set(), service


def test_routingpy_gets_steps_and_a_matrix(drawn_store, get_lon_lat, tmp_path):
    locations = [get_lon_lat("ab"), get_lon_lat("hi")]
    with run_service(drawn_store, tmp_path, ROUTECAST_API_KEY="secret") as service:
        base_url = f"http://127.0.0.1:{service.port}"
        router = routingpy.OSRM(base_url, headers={"X-API-Key": "secret"})
        route = router.directions(locations, steps=True, bearings=[[90, 20], [90, 20]])
        matrix = router.matrix(locations)
        _, metrics = service.send_request("/metrics")
    steps = route.raw["routes"][0]["legs"][0]["steps"]
    assert [steps[0]["name"], steps[-1]["name"]] == ["Main", "Out"]
    np.testing.assert_allclose(np.array(route.geometry)[[0, -1]], locations, atol=1e-5)
    assert matrix.distances[0] == [0, pytest.approx(route.distance, abs=1)]
    assert matrix.durations[0] == [0, pytest.approx(route.duration, abs=1)]

    assert {"/route/v1", "/table/v1"} <= {entry.get("path") for entry in service.read_log_entries()}
    for text in (service.log_path.read_text(), metrics.decode()):
        assert "/driving" not in text
        assert str(locations[0][0]) not in text


@pytest.mark.parametrize("point_count", [2, 4])
def test_routes_equal_those_of_v1_and_their_parts_add_up(client, point_count):
    for seed in range(8):
        fixes = post_request(client, "example", seed=seed)["points"]
        indices = np.random.default_rng(seed).choice(len(fixes), point_count, replace=False)
        waypoints = [{"lon": fixes[index]["lon"], "lat": fixes[index]["lat"]} for index in indices]
        origin, *via, destination = waypoints
        context = {"departure": "2024-01-31T08:00+01:00"}
        body = {"origin": origin, "via": via, "destination": destination, "context": context}
        [expected] = post_request(client, "routes", **body)["routes"]
        options = "steps=true&annotations=true&overview=full&geometries=polyline6"
        options += f"&departure={context['departure']}"
        response = send_request(client, "route", [point.values() for point in waypoints], options)

        [route] = response["routes"]
        assert route["distance"] == pytest.approx(expected["length_m"], abs=0.1)
        assert route["duration"] == expected["duration_s"]
        points = np.array(polyline.decode(route["geometry"], 6, geojson=True))
        expected_points = np.array(expected["geometry"]["coordinates"])
        np.testing.assert_allclose(points[[0, -1]], expected_points[[0, -1]], atol=3e-6)
        assert len(route["legs"]) == point_count - 1
        assert len(points) == 1 + sum(len(leg["annotation"]["speed"]) for leg in route["legs"])
        for waypoint, actual in zip(waypoints, response["waypoints"], strict=True):
            [nearest] = send_request(client, "nearest", [waypoint.values()])["waypoints"]
            assert actual["distance"] == pytest.approx(nearest["distance"], abs=5.1)
        for name in ("distance", "duration"):
            assert sum(leg[name] for leg in route["legs"]) == pytest.approx(route[name], abs=0.3)
            for leg in route["legs"]:
                assert sum(leg["annotation"][name]) == pytest.approx(leg[name], abs=0.2)
                assert sum(step[name] for step in leg["steps"]) == pytest.approx(leg[name], abs=1)


def test_steps_describe_turns_and_roundabouts(query):
    [leg] = query("route", [("bd", 0.2), "hi"], "steps=true")["routes"][0]["legs"]
    actual = [
        (step["name"], *map(step["maneuver"].get, ("type", "modifier", "exit")))
        for step in leg["steps"]
    ]
    assert actual == [
        ("Side", "depart", None, None),
        ("Low", "new name", "left", None),
        ("Link", "turn", "right", None),
        ("Out", "roundabout", "straight", 2),
        ("Out", "exit roundabout", "right", 2),
        ("Out", "arrive", None, None),
    ]
    intersection = leg["steps"][2]["intersections"][0]
    assert intersection["bearings"] == pytest.approx([0, 153, 270], abs=1)
    assert intersection["entry"] == [False, True, False]
    assert (intersection["in"], intersection["out"]) == (2, 1)
    assert leg["steps"][0]["driving_side"] == "right"


def test_a_stop_that_is_passed_twice_splits_the_legs_in_order(query):
    names = [("ab", 0.1), ("ck", 0.5), ("bc", 0.5), ("ab", 0.5)]
    response = query("route", names, "annotations=nodes")
    assert [spell_nodes(leg) for leg in response["routes"][0]["legs"]] == ["abck", "ckcb", "cba"]
    assert response["waypoints"][1]["name"] == WAYS["ck"]["name"]
    response = query("route", names, "annotations=nodes&waypoints=0;2;3")
    assert [spell_nodes(leg) for leg in response["routes"][0]["legs"]] == ["abckcb", "cba"]
    assert len(response["waypoints"]) == 3


def test_bearings_and_radiuses_are_filters(query):
    [route] = query("route", "ab ck", "bearings=270,10;&annotations=nodes")["routes"]
    assert spell_nodes(route["legs"][0]) == "babck"
    assert query("route", "ab hi", "bearings=180,10;")["waypoints"][0]["name"] == "Side"
    query("route", "ab ck", "bearings=180,10;&radiuses=50;unlimited", "NoSegment")
    query("route", "ab ck", "bearings=180,10;", "NoRoute")
    query("route", "hi yz", "", "NoRoute")


def test_alternatives_are_distinct(query):
    routes = query("route", "ab hi", "alternatives=true&annotations=nodes")["routes"]
    assert {spell_nodes(route["legs"][0]) for route in routes} == {"abcegjhi", "abdegjhi"}


def test_a_route_between_equal_points_is_empty(query):
    [route] = query("route", "ab ab", "steps=true&annotations=true")["routes"]
    assert (route["distance"], route["duration"]) == (0, 0)
    assert [step["maneuver"]["type"] for step in route["legs"][0]["steps"]] == ["depart", "arrive"]


def test_output_options(query, drawn_client, get_lon_lat):
    def get_route(options):
        return query("route", "ab ck", options)["routes"][0]

    assert len(polyline.decode(get_route("overview=full")["geometry"])) == 4
    assert len(polyline.decode(get_route("")["geometry"])) == 2
    assert "geometry" not in get_route("overview=false")
    assert "geometry" in get_route("overview=by_legs")["legs"][0]
    assert query("route", "ab ck", "skip_waypoints=true").keys() == {"code", "routes"}
    assert "hint" not in query("route", "ab ck", "generate_hints=false&hints=;")["waypoints"][0]
    encoded = quote(polyline.encode([get_lon_lat("ab"), get_lon_lat("ck")], 6, geojson=True))
    response = drawn_client.get(f"/route/v1/car/polyline6({encoded}).json")
    assert response.json() == query("route", "ab ck")


def test_table(query):
    [route] = query("route", "ab hi")["routes"]
    table = query("table", "hi ab yz", "sources=1&destinations=0;1;2")
    assert table["durations"] == [[route["duration"], 0, None]]
    assert [waypoint["name"] for waypoint in table["destinations"]] == ["Out", "Main", "Island"]
    assert "distances" not in table

    options = "annotations=distance,duration&fallback_speed=10&scale_factor=2&destinations=1"
    table = query("table", "m yz", options)
    assert table["fallback_speed_cells"] == [[0, 0]]
    assert table["distances"] == [[pytest.approx(750, abs=1)], [0]]
    assert table["durations"] == [[pytest.approx(150, abs=0.2)], [0]]


def test_match(query, drawn_client, get_lon_lat):
    points = [get_lon_lat(name) for name in ("ab", "bd", "de", "eg")]
    points.insert(2, (8.0, 46.0))
    options = "annotations=nodes&timestamps=100;130;140;160;190"
    response = send_request(drawn_client, "match", points, options)
    assert [spell_nodes(leg) for leg in response["matchings"][0]["legs"]] == ["abd", "bde", "deg"]
    indices = [point and point["waypoint_index"] for point in response["tracepoints"]]
    assert indices == [0, 1, None, 2, 3]

    response = query("match", "ab bd de", "waypoints=0;2")
    assert [point["waypoint_index"] for point in response["tracepoints"]] == [0, None, 1]
    [route] = query("route", "bd de")["routes"]
    assert query("match", "bd de")["matchings"][0]["duration"] == route["duration"]
    assert query("match", "ab bd de", "bearings=;90,10;")["tracepoints"][1] is None
    send_request(drawn_client, "match", [(8, 46), (8.001, 46)], "", "NoMatch")


def test_gaps_split_a_trace_unless_ignored(query):
    names = [("ab", 0.2), ("ab", 0.8), ("de", 0.2), ("de", 0.8)]
    options = "timestamps=0;20;90000;90020"
    response = query("match", names, options)
    assert [point["matchings_index"] for point in response["tracepoints"]] == [0, 0, 1, 1]
    assert len(query("match", names, options + "&gaps=ignore")["matchings"]) == 1
    query("match", names, options + "&waypoints=0;3", "NoMatch")


def test_nearest(query):
    waypoints = query("nearest", [("ab", 0.9)], "number=3")["waypoints"]
    assert sorted(waypoint["name"] for waypoint in waypoints) == ["Main", "Main", "Side"]
    assert all(first["distance"] <= second["distance"] for first, second in pairwise(waypoints))
    [waypoint] = query("nearest", "ab", "bearings=270,5")["waypoints"]
    assert waypoint["nodes"] == [ord("b"), ord("a")]


@pytest.mark.parametrize(
    ("url", "expected_code"),
    [
        ("/route/v1/driving", "InvalidUrl"),
        ("/trip/v1/driving/{pair}", "InvalidService"),
        ("/route/v2/driving/{pair}", "InvalidVersion"),
        ("/route/v1/cycling/{pair}", "InvalidValue"),
        ("/route/v1/driving/{pair}.flatbuffers", "InvalidValue"),
        ("/route/v1/driving/nan,45;7,45", "InvalidQuery"),
        ("/route/v1/driving/polyline(abc)", "InvalidValue"),
        ("/route/v1/driving/7,95;7,45", "InvalidValue"),
        ("/route/v1/driving/7.123456,46;7,45", "NoSegment"),
        ("/route/v1/driving/7,45", "InvalidOptions"),
        ("/route/v1/driving/{pair};{pair};{pair};{pair};{pair};{pair}", "TooBig"),
        ("/route/v1/driving/{pair}?7.123456=1", "InvalidQuery"),
        ("/route/v1/driving/{pair}?steps=7.123456", "InvalidQuery"),
        ("/route/v1/driving/{pair}?bearings=1,1", "InvalidOptions"),
        ("/route/v1/driving/{pair}?bearings=400,1;", "InvalidOptions"),
        ("/route/v1/driving/{pair}?radiuses=-1;", "InvalidOptions"),
        ("/route/v1/driving/{pair}?alternatives=4", "TooBig"),
        ("/route/v1/driving/{pair}?waypoints=1;0", "InvalidValue"),
        ("/route/v1/driving/{pair}?exclude=toll", "InvalidValue"),
        ("/route/v1/driving/{pair}?approaches=curb;", "InvalidValue"),
        ("/route/v1/driving/{pair};7,45?continue_straight=false", "InvalidValue"),
        ("/route/v1/driving/{pair}?departure=noon", "InvalidValue"),
        ("/table/v1/driving/{pair}?sources=2", "InvalidOptions"),
        ("/table/v1/driving/{pair}?scale_factor=0", "InvalidOptions"),
        ("/table/v1/driving/{pair}?steps=true", "InvalidQuery"),
        ("/table/v1/driving/{many}", "TooBig"),
        ("/match/v1/driving/{pair}?timestamps=2;1", "InvalidValue"),
        ("/nearest/v1/driving/{pair}", "InvalidOptions"),
        ("/nearest/v1/driving/7,45?number=0", "InvalidOptions"),
        ("/nearest/v1/driving/7,45?number=101", "TooBig"),
    ],
)
def test_errors_have_osrms_codes_and_no_positions(drawn_client, url, expected_code, caplog):
    pair = "7.000123,45;7.002,45"
    with caplog.at_level(logging.INFO, "routecast"):
        response = drawn_client.get(url.format(pair=pair, many=";".join([pair] * 126)))
    assert (response.status_code, response.json()["code"]) == (400, expected_code)
    fields = [record.fields for record in caplog.records if hasattr(record, "fields")]
    assert fields
    for text in (response.text, json.dumps(fields), drawn_client.get("/metrics").text):
        assert "7.123456" not in text
        assert "7.000123" not in text


@pytest.mark.parametrize("service", ["route", "table", "match", "nearest"])
def test_the_key_and_the_host_check_apply(service, tmp_path):
    url = f"/{service}/v1/driving/7,45" + ("" if service == "nearest" else ";7,45")
    with create_client(tmp_path, api_key="secret") as keyed_client:
        assert keyed_client.get(url).status_code == 401
        response = keyed_client.get(url, headers={"X-API-Key": "secret"})
        assert (response.status_code, response.json()["code"]) == (503, "NoModel")
    with create_client(tmp_path) as open_client:
        assert open_client.get(url, headers={"Host": "maps.example"}).status_code == 403
