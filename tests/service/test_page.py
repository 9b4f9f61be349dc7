"""The map page, the OpenAPI page and the training report, in a browser."""

import json
import re
import shlex
import subprocess
from dataclasses import replace
from functools import partial
from itertools import combinations
from urllib.parse import quote, urljoin

import pytest
from playwright.sync_api import expect

from routecast.report import write_report
from routecast.serving import requests
from routecast.serving.examples import simulate_example_trip
from routecast.storage.model_store import Store
from tests.support.browser import (
    capture_request,
    capture_response,
    click_button,
    copy_to_clipboard,
    evaluate_on_map,
    launch_browser,
    needs_chromium,
    open_monitored_page,
    tap_map,
)
from tests.support.service_client import create_client
from tests.support.service_process import run_service

pytestmark = needs_chromium
HTML_NAME = "<img src=x onerror=alert(1)>"
VIEWPORTS = {"desktop": (1280, 800), "phone": (360, 700)}
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def store(town_model, tmp_path_factory):
    """Every street has a name that would run as HTML."""
    network = replace(
        town_model.network, street_names=[HTML_NAME] * len(town_model.network.street_names)
    )
    store = Store(tmp_path_factory.mktemp("html_names"))
    store.publish(
        replace(town_model, route_choice=replace(town_model.route_choice, network=network)),
        write_report,
    )
    return store


@pytest.fixture(scope="module")
def origin(store, tmp_path_factory):
    with run_service(store, tmp_path_factory.mktemp("page")) as service:
        yield f"http://127.0.0.1:{service.port}"


@pytest.fixture(scope="module")
def chromium():
    with launch_browser() as chromium:
        yield chromium


@pytest.fixture(scope="module")
def example_points(town_model):
    return simulate_example_trip(town_model, seed=0)


@pytest.fixture(scope="module", params=VIEWPORTS)
def monitored_page(request, chromium, origin):
    """One tab for each viewport, because a new browser context costs more than a test."""
    viewport = VIEWPORTS[request.param]
    page, errors = open_monitored_page(
        chromium, origin, *viewport, has_touch=request.param == "phone"
    )
    yield page, errors
    page.context.close()


@pytest.fixture
def page(monitored_page, origin):
    page, errors = monitored_page
    errors.clear()
    page.goto(origin)
    expect(page.get_by_text("Likeliest routes")).to_be_visible()
    yield page
    # Chromium logs each response with an error status, which some tests provoke.
    assert [error for error in errors if not re.search("status of (413|422|502)", error)] == []


desktop_only = pytest.mark.parametrize("monitored_page", ["desktop"], indirect=True)


def get_map_view(page):
    return evaluate_on_map(page, "map.getBounds().toBBoxString()")


def is_in_view(page, points):
    expression = "argument.every((point) => map.getBounds().contains(L.latLng(point)))"
    return evaluate_on_map(page, expression, points)


def choose_file(page, name, content):
    payload = {"name": name, "mimeType": "application/octet-stream", "buffer": content}
    page.set_input_files("#file", payload)


def drop_file(page, name, content):
    script = """([name, text]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([text], name));
        dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }"""
    page.evaluate(script, [name, content.decode()])


def build_csv(points_by_trip):
    lines = ["My trips", "trip_id;Longitude;Latitude;time"]
    for trip_id, points in points_by_trip.items():
        for fix in points:
            lines.append(f"{trip_id};{fix['lon']};{fix['lat']};{fix['time']}".replace(".", ","))
    return "\n".join(lines).encode()


def build_geojson(points_by_trip):
    features = [
        {
            "type": "Feature",
            "properties": {"trip_id": trip_id, "time": fix["time"]},
            "geometry": {"type": "Point", "coordinates": [fix["lon"], fix["lat"]]},
        }
        for trip_id, points in points_by_trip.items()
        for fix in points
    ]
    return json.dumps({"type": "FeatureCollection", "features": features}).encode()


def assert_same_points(actual_points, expected_points):
    assert actual_points == [pytest.approx(point, abs=1e-7, rel=0) for point in expected_points]


def test_each_view_has_a_sentence_and_fits_the_viewport(page):
    for view in ("Routes", "Destination", "Likelihood", "Model"):
        click_button(page, view)
        expect(page.locator("#result .row").first).to_be_attached()
        expect(page.locator(".intro:visible")).to_be_in_viewport()
        assert page.locator("aside").evaluate("aside => aside.scrollWidth <= aside.clientWidth")


def test_routes_are_distinct_and_a_tap_near_one_closes_its_road(page):
    routes = capture_response(page, "routes", page.reload).json()["routes"]
    assert len(routes) > 1
    for first_route, second_route in combinations(routes, 2):
        first_segments = set(first_route["segments"])
        second_segments = set(second_route["segments"])
        assert len(first_segments ^ second_segments) > 2
    max_probability = max(route["corridor_probability"] for route in routes)
    expect(page.locator(".row b").first).to_have_text(f"{max_probability:.0%}")

    # At this zoom level, other roads are closer to the tap than the route is.
    coordinates = routes[0]["geometry"]["coordinates"]
    lon, lat = coordinates[len(coordinates) // 2]
    evaluate_on_map(page, "void map.setView(argument, 13, {animate: false})", [lat, lon])
    pixel = evaluate_on_map(page, "map.latLngToContainerPoint(argument)", [lat, lon])
    click_button(page, "Close a road")
    response = capture_response(
        page, "routes", lambda: tap_map(page, pixel["x"] + 14, pixel["y"] + 14)
    )
    closed_segments = set(response.request.post_data_json["avoid"])
    assert any(closed_segments & set(route["segments"]) for route in routes)
    assert not any(closed_segments & set(route["segments"]) for route in response.json()["routes"])
    expect(page.locator(".marker.highlighted")).to_be_in_viewport()
    expect(page.locator("#changes")).to_contain_text(f"Closed: {HTML_NAME}")


def test_files_keep_their_times_and_offer_their_trips(page, town_model, example_points):
    second_points = [
        point | {"time": point["time"] + 3600} for point in simulate_example_trip(town_model, 1)
    ]
    points_by_trip = {HTML_NAME: example_points, "second": second_points}
    content = build_csv(points_by_trip)
    drop_file(page, "day.geojson", build_geojson(points_by_trip))
    expect(page.locator("#trace-description")).to_have_text("day.geojson: 2 trips.")
    body = capture_request(page, "likelihood", lambda: click_button(page, "Likelihood"))
    assert_same_points(body["trace"]["points"], example_points)
    expect(page.locator(".figure b")).to_have_text("An ordinary route")

    for _ in range(2):  # the same file again
        assert page.locator("#file").input_value() == ""
        body = capture_request(page, "likelihood", lambda: choose_file(page, "day.csv", content))
        assert_same_points(body["trace"]["points"], example_points)
        trip_choice = page.get_by_label("Trip", exact=True)
        body = capture_request(page, "likelihood", partial(trip_choice.select_option, index=1))
        assert_same_points(body["trace"]["points"], second_points)
    expect(trip_choice).to_contain_text(HTML_NAME)
    assert str(second_points[1]["lat"]) not in copy_to_clipboard(page, "Copy link")

    ambiguous_points = [
        point | {"time": f"01/02/2024 12:{index:02}"}
        for index, point in enumerate(example_points[:5])
    ]
    choose_file(page, "dates.csv", build_csv({"a": ambiguous_points}))
    expect(page.get_by_role("alert")).to_contain_text("Choose the date order")
    page.get_by_label("Date order").select_option("dmy")
    expect(page.locator("#trace-description")).to_have_text("dates.csv: 1 trip.")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_positions_outside_the_map_never_move_it(page, example_points):
    initial_view = get_map_view(page)
    foreign_points = [point | {"lon": point["lon"] + 50} for point in example_points]
    drop_file(page, "abroad.csv", build_csv({"a": foreign_points}))
    expect(page.get_by_text("Likeliest places")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("abroad.csv lies outside this model's map")
    assert get_map_view(page) == initial_view

    null_fix = {"lat": 0, "lon": 0, "time": example_points[-1]["time"] + 15}
    choose_file(page, "null.csv", build_csv({"a": [*example_points, null_fix]}))
    expect(page.locator("#trace-description")).to_contain_text("1 fix is outside the map")
    assert get_map_view(page) == initial_view
    page.get_by_label("Fixes seen").press("End")
    expect(page.get_by_text("The latest fix is off the map")).to_be_visible()

    evaluate_on_map(page, "void map.panBy([3000, 0], {animate: false})")
    assert not is_in_view(page, example_points)
    click_button(page, "Recentre")
    assert is_in_view(page, example_points)


def test_detour_view_draws_the_driven_and_the_expected_route(page, example_points):
    capture_request(page, "likelihood", lambda: click_button(page, "Likelihood"))
    response = capture_response(page, "likelihood", lambda: click_button(page, "With a detour"))
    likelihood = response.json()
    detour = likelihood["detour"]
    for label, length_m in (("Driven", detour["driven_m"]), ("Expected", detour["expected_m"])):
        row = page.locator(".row", has_text=label)
        expect(row).to_contain_text(f"{length_m / 1000:.1f} km")
    features = evaluate_on_map(page, "resultLayer.toGeoJSON(false).features")
    geometries = [feature["geometry"] for feature in features]
    assert detour["expected_route"]["geometry"] in geometries
    assert likelihood["driven_lines"][0] in geometries

    outbound_points = [{"lat": point["lat"], "lon": point["lon"]} for point in example_points]
    endpoints = {"origin": outbound_points[-1], "destination": outbound_points[0]}
    [route] = page.request.post(urljoin(page.url, "v1/routes"), data=endpoints).json()["routes"]
    coordinates = [[point["lon"], point["lat"]] for point in outbound_points]
    line = {"type": "LineString", "coordinates": coordinates + route["geometry"]["coordinates"]}
    choose_file(page, "loop.geojson", json.dumps(line).encode())
    expect(page.locator(".figure b")).to_have_text("A round trip")


def test_drawing_can_be_undone_and_cancelled(page, example_points):
    click_button(page, "Destination")
    summary = page.locator(".figure")
    original_text = f"of {len(example_points)} fixes"
    expect(summary).to_contain_text(original_text)
    pixels = evaluate_on_map(
        page, "argument.map((point) => map.latLngToContainerPoint(point))", example_points[1:5:3]
    )
    click_button(page, "Draw")
    for pixel in pixels:
        tap_map(page, **pixel)
    expect(summary).to_contain_text("after 2 of 2 fixes")
    click_button(page, "Undo")
    expect(summary).to_contain_text("after 1 of 1 fixes")
    click_button(page, "Cancel")
    expect(summary).to_contain_text(original_text)

    click_button(page, "Draw")
    tap_map(page, **pixels[0])
    click_button(page, "Done")
    click_button(page, "Draw")
    expect(summary).to_be_hidden()
    page.keyboard.press("Escape")
    expect(summary).to_contain_text("after 1 of 1 fixes")


def test_copied_command_runs_for_a_long_trace(page, example_points):
    first_point = example_points[0]
    waiting_points = [
        first_point | {"time": first_point["time"] - seconds} for seconds in range(3000, 0, -1)
    ]
    content = build_csv({"a-trip-with-a-long-id" * 4: waiting_points + example_points})
    assert len(content) > 2**18  # the page compresses such a file
    click_button(page, "Likelihood")
    expect(page.get_by_text("Detour score")).to_be_visible()
    response = capture_response(page, "likelihood", lambda: choose_file(page, "a.csv", content))
    assert len(response.request.post_data) > 2**17  # Linux's limit on one argument
    command = copy_to_clipboard(page, "Copy as curl")
    result = subprocess.run("sh", input=command, capture_output=True, check=True, text=True)
    assert json.loads(result.stdout)["segments"] == response.json()["segments"]


def test_proxy_errors_and_invalid_stops_are_explained(page, origin, example_points):
    alert = page.get_by_role("alert")
    error_page = {"status": 502, "content_type": "text/html", "body": "<h1>Bad Gateway</h1>"}
    page.route("**/v1/destination", lambda route: route.fulfill(**error_page), times=1)
    click_button(page, "Destination")
    expect(alert).to_contain_text("The service is not answering")
    click_button(page, "Try again")
    expect(page.get_by_text("Likeliest places")).to_be_visible()
    expect(alert).to_be_hidden()

    stops = [{"lat": point["lat"], "lon": point["lon"]} for point in example_points[1:9]]
    page.goto("about:blank")
    page.goto(f"{origin}/#{quote(json.dumps({'stops': stops}))}")
    expect(page.get_by_text("Likeliest routes")).to_be_visible()
    click_button(page, "Add a stop")
    expect(alert).to_have_text("A route can have at most 8 stops. Remove one first.")
    expect(alert).to_be_in_viewport()
    expect(page.locator("#changes li")).to_have_count(requests.MAX_STOPS)

    page.goto("about:blank")
    page.goto(f"{origin}/#{quote(json.dumps({'stops': [{'lat': 0, 'lon': 0}]}))}")
    expect(alert).to_have_text("Stop 1 is too far from any road. Move it closer.")


@desktop_only
def test_pins_move_by_mouse_and_by_keyboard(page):
    pin = page.get_by_title("Origin")
    drag_body = capture_request(page, "routes", lambda: pin.drag_to(page.locator("#map")))
    pin.focus()
    with page.expect_response(
        lambda response: (
            response.url.endswith("/routes")
            and response.request.post_data_json["origin"]["lat"] > drag_body["origin"]["lat"] + 1e-4
        )
    ) as response_info:
        page.keyboard.press("ArrowUp")
    assert response_info.value.json()["routes"]
    assert page.locator("canvas.leaflet-tile-loaded").count() > 0


@desktop_only
def test_link_and_curl_command_include_stops_and_closures(page, origin):
    click_button(page, "Add a stop")
    assert len(capture_request(page, "routes", lambda: page.keyboard.press("Enter"))["via"]) == 1
    click_button(page, "Close a road")
    body = capture_request(
        page, "routes", lambda: page.locator("#map").click(position={"x": 330, "y": 330})
    )
    assert body["avoid"]
    expect(page.locator("#changes")).to_contain_text(f"Closed: {HTML_NAME}")

    command = shlex.split(copy_to_clipboard(page, "Copy as curl"))
    assert command[1] == f"{origin}/v1/routes"
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["routes"]
    link = copy_to_clipboard(page, "Copy link")
    page.goto("about:blank")
    assert capture_request(page, "routes", lambda: page.goto(link)) == body


@desktop_only
def test_map_exits_and_bridged_stretches_are_described(page):
    """The town has neither, so they are added to its responses."""

    def add_map_exit(route):
        content = route.fetch().json()
        content["leaves_map_probability"] = 0.4
        content["destinations"][0]["off_map"] = True
        route.fulfill(json=content)

    def add_bridge(route):
        content = route.fetch().json()
        bridge = {"reason": "wrong_way", "street": "High Street", "length_m": 80.2}
        content["bridges"] = [bridge | {"geometry": content["lines"][1]}]
        route.fulfill(json=content)

    page.route("**/v1/destination", add_map_exit, times=1)
    page.route("**/v1/likelihood", add_bridge, times=1)
    click_button(page, "Destination")
    expect(page.locator(".row", has_text="ends beyond the map")).to_contain_text("40%")
    expect(page.locator(".row", has_text="Place 1")).to_contain_text("away, beyond the map")
    click_button(page, "Likelihood")
    expect(page.locator(".row", has_text="Against a one-way")).to_contain_text("80 mHigh Street")


@desktop_only
def test_playback_reaches_the_last_fix(page):
    click_button(page, "Destination")
    slider = page.get_by_label("Fixes seen")
    slider.fill(str(int(slider.get_attribute("max")) - 2))
    click_button(page, "Play")
    expect(page.locator(".figure")).to_contain_text(re.compile(r"after (\d+) of \1 fixes"))


@desktop_only
def test_model_view_shows_weights_and_escapes_names(page):
    click_button(page, "Model")
    expect(page.get_by_text("A left turn", exact=True)).to_be_visible()
    expect(page.locator(".row", has_text="A minute on").locator("b")).to_have_text("60 s")
    page.get_by_label("Trips seen").check()
    expect(page.locator("#legend")).to_contain_text("Thin data")
    page.locator("#map").click()
    expect(page.locator(".figure b")).to_have_text(HTML_NAME)
    assert page.locator("img").count() == 0


@desktop_only
def test_openapi_examples_run(page, origin):
    for path, item in page.request.get(f"{origin}/openapi.json").json()["paths"].items():
        if "post" in item:
            example = item["post"]["requestBody"]["content"]["application/json"]["example"]
            assert page.request.post(origin + path, data=example).ok, path


def test_api_key_is_requested_and_never_copied(chromium, store, origin):
    page, _ = open_monitored_page(chromium, origin)
    with create_client(store.directory, api_key="open-sesame") as client, page.context:

        def forward_to_client(route):
            request = route.request
            response = client.request(
                request.method, request.url, headers=request.headers, content=request.post_data
            )
            route.fulfill(status=response.status_code, body=response.content)

        page.route(f"{origin}/v1/*", forward_to_client)
        page.goto(origin)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("open-sesame")
        click_button(page, "Use key")
        expect(page.get_by_text("Likeliest routes")).to_be_visible()
        for button in ("Copy as curl", "Copy link"):
            assert "sesame" not in copy_to_clipboard(page, button)
        assert '"example"' not in json.dumps(client.get("/openapi.json").json()["paths"])
        page.unroute_all(behavior="ignoreErrors")


def test_report_is_self_contained_and_escapes_names(chromium, store):
    report_url = (store.directory / "v1.html").as_uri()
    page, errors = open_monitored_page(chromium, report_url)
    page.goto(report_url)
    expect(page.get_by_role("cell", name=HTML_NAME).first).to_be_visible()
    for title in ("data", "Convergence", "baselines", "Calibration", "trade off", "Coverage"):
        expect(page.get_by_role("heading", name=title)).to_be_visible()
    assert (page.locator("img").count(), errors) == (0, [])
    page.context.close()


def test_pages_work_offline_under_a_proxy_prefix(chromium, origin):
    base_url = f"{origin}/fleet/routing/"
    page, errors = open_monitored_page(chromium, base_url)

    def strip_prefix(route):
        route.fulfill(response=route.fetch(url=route.request.url.replace(base_url, f"{origin}/")))

    page.route(f"{base_url}**", strip_prefix)
    page.goto(base_url)
    expect(page.get_by_text("Likeliest routes")).to_be_visible()
    page.goto(f"{base_url}docs#/default/routes_v1_routes_post")
    assert capture_request(page, "routes", lambda: click_button(page, "Execute"))["k"] == 3
    assert errors == []
    page.unroute_all(behavior="ignoreErrors")
    page.context.close()
