"""The page's fleet view in a browser, always behind an API key and a proxy prefix."""

import json
import math
import shutil
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from routecast.serving.examples import simulate_example_trip
from routecast.storage.model_store import Store
from tests.support.browser import (
    click_button,
    evaluate_on_map,
    launch_browser,
    needs_chromium,
    open_monitored_page,
    tap_map,
)
from tests.support.service_client import create_client, post_request
from tests.support.service_process import find_free_port, wait_until

API_KEY = "open-sesame"
VEHICLE_COUNT = 30
STEP_INTERVAL_MS = 1500
BUSY_RESPONSE = {"status": 503, "json": {"code": "Busy", "message": "too many requests"}}
# Counts in the page, because a request reaches the proxy only some time after it was sent.
COUNT_REQUESTS_SCRIPT = """
    const originalFetch = fetch;
    window.requestCount = 0;
    window.fetch = (url, options) => {
        if (/track|example/.test(url)) window.requestCount++;
        return originalFetch(url, options);
    };
"""
expect.set_options(timeout=30_000)


class Proxy:
    """Forwards the page's requests to the in-process service, without the prefix."""

    def __init__(self, client):
        self.client = client
        self.base_url = f"http://127.0.0.1:{find_free_port()}/fleet/routing/"
        self.paths = []
        self.steps = []  # the request and the response of each call for the whole fleet
        self.horizons = []  # the response's item of each call for one vehicle

    def forward_request(self, route, body=None):
        request = route.request
        path = request.url.removeprefix(self.base_url)
        content = json.dumps(body) if body else request.post_data
        response = self.client.request(
            request.method, path, headers=request.headers, content=content
        )
        self.paths.append(path)
        if path == "v1/track" and response.is_success:
            if "horizon_m" in request.post_data_json:
                self.horizons += response.json()["vehicles"]
            else:
                self.steps.append((request.post_data_json["vehicles"], response.json()["vehicles"]))
        content_type = response.headers["content-type"]
        route.fulfill(status=response.status_code, body=response.content, content_type=content_type)


class FleetPage:
    """The fleet view with a paused clock, so that it takes a step only when a test asks."""

    def __init__(self, page, proxy):
        self.page = page
        self.proxy = proxy

    def wait_until(self, condition):
        # Route handlers run only during a Playwright call.
        wait_until(lambda: self.page.evaluate("true") and condition(), timeout_s=30)

    def advance_until(self, condition):
        """Advance the clock a step at a time, until `condition` holds."""

        def advance_clock():
            # With a request in flight, its response could make the clock run a second step.
            is_idle = self.page.evaluate("document.getElementById('loading-indicator').hidden")
            if is_idle and not condition():
                self.page.clock.fast_forward(STEP_INTERVAL_MS)
            return condition()

        self.wait_until(advance_clock)

    def run_steps(self, step_count):
        expected_count = len(self.proxy.steps) + step_count
        self.advance_until(lambda: len(self.proxy.steps) >= expected_count)

    def count_requests_in_a_minute(self):
        initial_count = self.page.evaluate("requestCount")
        for _ in range(3):
            self.page.clock.fast_forward(20_000)
        return self.page.evaluate("requestCount") - initial_count

    def intercept_next_call(self, handler, times=1):
        self.page.route("**/v1/track", handler, times=times)

    def set_hidden(self, is_hidden):
        script = """(value) => {
            Object.defineProperty(document, "hidden", { value, configurable: true });
            document.dispatchEvent(new Event("visibilitychange"));
        }"""
        self.page.evaluate(script, is_hidden)

    def get_marker_positions(self):
        script = """async () => {
            const { vehicleLayer } = await import("./page/vehicles.js");
            return vehicleLayer.getLayers().map((marker) => marker.getLatLng());
        }"""
        return [(point["lat"], point["lng"]) for point in self.page.evaluate(script)]


@pytest.fixture(scope="module")
def store(town_store, tmp_path_factory):
    return Store(shutil.copytree(town_store.directory, tmp_path_factory.mktemp("fleet") / "store"))


@pytest.fixture(scope="module")
def protected_client(store):
    with create_client(store.directory, api_key=API_KEY) as client:
        yield client


@pytest.fixture(scope="module")
def fleet(protected_client):
    """One running fleet on a phone for all tests, because a page load costs more than a test."""
    proxy = Proxy(protected_client)
    with launch_browser() as chromium:
        page, errors = open_monitored_page(chromium, proxy.base_url, 360, 700, has_touch=True)
        page.route(f"{proxy.base_url}**", lambda route: proxy.forward_request(route))
        page.emulate_media(reduced_motion="reduce")
        page.add_init_script(COUNT_REQUESTS_SCRIPT)
        page.clock.install(time=0)
        page.clock.pause_at(3600)
        link_state = json.dumps({"view": "fleet", "vehicles": VEHICLE_COUNT})
        page.goto(f"{proxy.base_url}#{quote(link_state)}")
        submit_api_key(page, API_KEY)
        expect(page.get_by_text("Vehicles tracked")).to_be_visible()
        yield FleetPage(page, proxy)
        page.context.close()
    # Chromium logs each response with an error status.
    assert [error for error in errors if "the server responded with a status" not in error] == []


def submit_api_key(page, api_key):
    page.get_by_label("API key").fill(api_key)
    click_button(page, "Use key")


def index_by_id(vehicles):
    return {vehicle["id"]: vehicle for vehicle in vehicles}


def get_positions(reports):
    return [(report["position"]["lat"], report["position"]["lon"]) for report in reports]


def assert_forecast_is_shown(page, report):
    remaining_s = report["remaining_s"]
    card = page.locator(".figure")
    expect(card).to_contain_text(f"Vehicle {report['id']}:")
    expect(page.locator("#legend")).to_contain_text("Over 80%")
    shown_minutes = float(card.locator("b").inner_text().removesuffix(" min to go"))
    assert shown_minutes == pytest.approx(remaining_s / 60, abs=0.5)

    expression = """resultLayer.getLayers().map(
        (layer) => [layer.toGeoJSON(false).geometry, layer.options.weight ?? null])"""
    layers = evaluate_on_map(page, expression)
    lines = [layer for layer in layers if layer[0]["type"] == "LineString"]
    horizon = sorted(report["horizon"], key=lambda item: item["probability"])
    assert [geometry for geometry, _ in lines] == [item["geometry"] for item in horizon]
    widths = [width for _, width in lines]
    assert widths == sorted(widths)
    estimate = [report["estimate"]["lon"], report["estimate"]["lat"]]
    assert {"type": "Point", "coordinates": estimate} in [geometry for geometry, _ in layers]
    expect(page.locator(".marker.highlighted")).to_be_in_viewport()


def test_example_count_returns_the_trips_of_consecutive_seeds(client):
    response = post_request(client, "example", seed=5, count=3, detour=True)
    singles = [post_request(client, "example", seed=seed, detour=True) for seed in (5, 6, 7)]
    assert response["trips"] == [{"points": single["points"]} for single in singles]
    assert response["points"] == singles[0]["points"]
    assert "trips" not in singles[0]
    for count in (0, 101):
        assert "count" in post_request(client, "example", 422, count=count)["message"]


@needs_chromium
def test_each_fix_is_sent_once_and_arrivals_are_replaced(fleet, town_model):
    fleet.run_steps(4)
    sent_points = {}
    states = {}
    for vehicles, reports in fleet.proxy.steps[:5]:
        assert len(vehicles) == VEHICLE_COUNT
        for vehicle in vehicles:
            assert vehicle.get("state") == states.get(vehicle["id"])
            assert "state" not in vehicle or len(vehicle["points"]) == 1
            sent_points.setdefault(vehicle["id"], []).extend(vehicle["points"])
        states = {report["id"]: report["state"] for report in reports}
    assert len(sent_points) > VEHICLE_COUNT
    for vehicle_id, points in sent_points.items():
        trip = simulate_example_trip(town_model, seed=vehicle_id - 1)
        assert points == (trip[: len(points)] if vehicle_id in states else trip)

    def are_markers_current():
        _, reports = fleet.proxy.steps[-1]
        expected = [pytest.approx(position, abs=1e-9, rel=0) for position in get_positions(reports)]
        return fleet.get_marker_positions() == expected

    fleet.wait_until(are_markers_current)


@needs_chromium
def test_keyboard_selects_a_vehicle_whose_forecast_follows_it(fleet):
    page = fleet.page
    page.get_by_role("button", name="Previous vehicle").press("Enter")
    expect(page.locator(".figure")).to_be_visible()
    first_report = fleet.proxy.horizons[-1]
    assert_forecast_is_shown(page, first_report)

    fleet.advance_until(lambda: fleet.proxy.horizons[-1]["state"] != first_report["state"])
    assert fleet.proxy.horizons[-1]["id"] == first_report["id"]
    page.keyboard.press("Escape")
    expect(page.get_by_text("Vehicles tracked")).to_be_visible()
    assert evaluate_on_map(page, "resultLayer.getLayers().length") == 0


@needs_chromium
def test_no_call_overlaps_another_or_is_sent_while_inactive(fleet):
    page = fleet.page
    pending_routes = []
    fleet.intercept_next_call(lambda route: pending_routes.append(route))
    fleet.advance_until(lambda: pending_routes)
    initial_count = page.evaluate("requestCount")
    for button in ("Next vehicle", "Model", "Fleet"):
        click_button(page, button)
    assert fleet.count_requests_in_a_minute() == 0

    # The selected vehicle's horizon would follow this response.
    fleet.set_hidden(True)
    fleet.proxy.forward_request(pending_routes[0])
    expect(page.locator("#result .row").first).to_be_visible()
    assert fleet.count_requests_in_a_minute() == 0
    assert page.evaluate("requestCount") == initial_count
    page.keyboard.press("Escape")
    fleet.set_hidden(False)
    fleet.run_steps(1)

    click_button(page, "Model")
    expect(page.get_by_text("Trips learned from")).to_be_visible()
    assert fleet.count_requests_in_a_minute() == 0
    assert page.locator(".leaflet-vehicles-pane canvas").count() == 0
    click_button(page, "Fleet")
    expect(page.get_by_text("Vehicles tracked")).to_be_visible()
    click_button(page, "Pause")
    assert fleet.count_requests_in_a_minute() == 0
    click_button(page, "Resume")
    fleet.run_steps(1)


@needs_chromium
def test_fixes_are_sent_again_after_busy_and_after_a_wrong_key(fleet):
    page = fleet.page
    refused_bodies = []

    def refuse_request(route):
        refused_bodies.append(route.request.post_data_json)
        route.fulfill(**BUSY_RESPONSE)

    alert = page.get_by_role("alert")
    fleet.intercept_next_call(refuse_request, times=2)
    fleet.advance_until(lambda: refused_bodies)
    step_index = len(fleet.proxy.steps)
    expect(alert).to_contain_text("busy")
    assert len(fleet.get_marker_positions()) == VEHICLE_COUNT
    fleet.run_steps(1)
    vehicles, _ = fleet.proxy.steps[step_index]
    assert refused_bodies == [{"vehicles": vehicles}] * 2
    expect(alert).to_be_hidden()

    submit_api_key(page, "wrong")
    fleet.advance_until(alert.is_visible)
    expect(alert).to_contain_text("API key")
    assert fleet.count_requests_in_a_minute() == 0
    submit_api_key(page, API_KEY)
    fleet.run_steps(1)
    expect(alert).to_be_hidden()


@needs_chromium
def test_failed_vehicle_is_restarted_or_replaced(fleet, town_model):
    failed_ids = []

    def corrupt_request(route):
        body = route.request.post_data_json
        damaged_vehicle = next(item for item in reversed(body["vehicles"]) if "state" in item)
        damaged_vehicle["state"] = "damaged"
        failed_ids.append(damaged_vehicle["id"])
        fleet.proxy.forward_request(route, body)

    def send_without_fixes(route):
        body = route.request.post_data_json
        index_by_id(body["vehicles"])[failed_ids[-1]]["points"] = []
        fleet.proxy.forward_request(route, body)

    fleet.intercept_next_call(corrupt_request)
    fleet.advance_until(lambda: failed_ids)
    fleet.run_steps(1)
    vehicles, reports = fleet.proxy.steps[-1]
    restarted_vehicle = index_by_id(vehicles)[failed_ids[0]]
    trip = simulate_example_trip(town_model, seed=failed_ids[0] - 1)
    assert restarted_vehicle["points"] == trip[: len(restarted_vehicle["points"])]
    assert not any("error" in report for report in reports)

    # The last route that is added is the first to run.
    fleet.wait_until(lambda: fleet.page.get_by_text("Vehicle errors").is_visible())
    fleet.intercept_next_call(send_without_fixes)
    fleet.intercept_next_call(corrupt_request)
    fleet.run_steps(3)
    vehicles, _ = fleet.proxy.steps[-1]
    assert len(vehicles) == VEHICLE_COUNT
    assert failed_ids[1] not in index_by_id(vehicles)
    expect(fleet.page.locator(".row", has_text="errors").locator("b")).to_have_text("3")


@needs_chromium
def test_vehicles_continue_on_a_new_model(fleet, store, town_model):
    store.publish(town_model)
    wait_until(lambda: fleet.proxy.client.get("/readyz").json()["model_version"] == "v2")
    fleet.proxy.paths.clear()
    _, previous_reports = fleet.proxy.steps[-1]
    step_index = len(fleet.proxy.steps)
    fleet.run_steps(1)
    expect(fleet.page.locator("#model-version")).to_have_text("model v2")
    fleet.wait_until(lambda: "v1/roads" in fleet.proxy.paths)
    vehicles, reports = fleet.proxy.steps[step_index]
    states = {vehicle["state"] for vehicle in vehicles if "state" in vehicle}
    assert states
    assert states <= {report["state"] for report in previous_reports}
    assert not any("error" in report for report in reports)


@needs_chromium
def test_tap_selects_a_vehicle_and_the_view_fits_a_phone(fleet):
    page = fleet.page
    expect(page.locator(".intro:visible")).to_contain_text("Simulated vehicles")
    _, reports = fleet.proxy.steps[-1]
    positions = get_positions(reports)
    neighbor_distances = [
        sorted(math.dist(position, other) for other in positions)[1] for position in positions
    ]
    report = reports[neighbor_distances.index(max(neighbor_distances))]
    evaluate_on_map(page, "void map.setView(argument, 14, {animate: false})", report["position"])
    pixel = evaluate_on_map(page, "map.latLngToContainerPoint(argument)", report["position"])
    tap_map(page, pixel["x"] + 4, pixel["y"] + 4)
    expect(page.locator(".figure b")).to_be_visible()
    page.locator("aside").evaluate("aside => aside.scrollTo(0, 0)")
    expect(page.locator(".figure b")).to_be_in_viewport()
    assert fleet.proxy.horizons[-1]["id"] == report["id"]
    assert_forecast_is_shown(page, fleet.proxy.horizons[-1])
    assert page.locator("aside").evaluate("aside => aside.scrollWidth <= aside.clientWidth")
    page.keyboard.press("Escape")
