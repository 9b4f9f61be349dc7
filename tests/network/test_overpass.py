"""Downloads, from a mock of Nominatim and Overpass on loopback."""

import copy
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote_plus

import osmium
import osmnx
import pytest
import shapely

from irl_core.errors import InputError
from irl_core.network.readers.load import load_network
from tests.support.network_comparison import TOWN, serialize_network

BOX = "-40.1,39.9,-39.9,40.1"
MEMBER_TYPES = {"n": "node", "w": "way"}


def to_overpass_element(osm_object):
    element = {"id": osm_object.id} | ({"tags": dict(osm_object.tags)} if osm_object.tags else {})
    if osm_object.is_node():
        return element | {"type": "node", "lat": osm_object.lat, "lon": osm_object.lon}
    if osm_object.is_way():
        return element | {"type": "way", "nodes": [node.ref for node in osm_object.nodes]}
    members = [
        {"type": MEMBER_TYPES[member.type], "ref": member.ref, "role": member.role}
        for member in osm_object.members
    ]
    return element | {"type": "relation", "members": members}


def build_nominatim_response(area):
    place = {"importance": 1, "lat": "40", "lon": "-40", "boundingbox": ["39", "41", "-41", "-39"]}
    return 200, [place | {"geojson": area.__geo_interface__}]


class MockHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(unquote_plus(self.path + body.decode()))
        status, response = self.server.responses[self.path.partition("?")[0]]
        if self.server.busy_statuses:
            self.send_response(self.server.busy_statuses.pop())
            self.send_header("Retry-After", "7")
        else:
            self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    def do_POST(self):
        self.do_GET()


def copy_osmnx_settings():
    return {key: copy.copy(getattr(osmnx.settings, key)) for key in osmnx.settings.__annotations__}


@pytest.fixture(scope="module")
def elements():
    return [to_overpass_element(osm_object) for osm_object in osmium.FileProcessor(TOWN)]


@pytest.fixture
def server(elements, monkeypatch, tmp_path):
    """The mock. On teardown, it checks that no setting changed and no file was written."""
    with HTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.requests = []
        server.responses = {"/interpreter": (200, {"elements": elements})}
        server.busy_statuses = []
        server.sleep_seconds = []
        for name in ("overpass_url", "nominatim_url"):
            monkeypatch.setattr(osmnx.settings, name, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", server.sleep_seconds.append)
        monkeypatch.chdir(tmp_path)
        original_settings = copy_osmnx_settings()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
    assert copy_osmnx_settings() == original_settings
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("source", [BOX, f"bbox:{BOX}"])
def test_a_box_gives_the_same_network_as_the_file(server, source):
    assert serialize_network(load_network(source)) == serialize_network(load_network(TOWN))
    [query] = server.requests
    assert "39.9000000 -40.1000000" in query
    assert "|service|" in query
    assert "rel(bw.roads)" in query
    assert "access" not in query


def test_a_place_is_cut_to_its_boundary(server):
    server.responses["/search"] = build_nominatim_response(shapely.box(-40.1, 40.01, -39.9, 40.1))
    network = load_network("place:North Averby")
    assert "q=North Averby" in server.requests[0]
    assert 0 < network.segment_count < load_network(TOWN).segment_count / 2


@pytest.mark.parametrize(
    "response", [(200, []), (500, "down"), build_nominatim_response(shapely.Point(1, 1))]
)
def test_a_place_without_a_boundary_is_refused(server, response):
    server.responses["/search"] = response
    with pytest.raises(InputError, match=r"^place:Nowhere: found no boundary"):
        load_network("place:Nowhere")


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        ((429, "busy"), "failed.*429"),
        ((200, "a page"), "failed"),
        ((200, {"elements": [], "remark": "runtime error: timed out"}), "failed.*timed out"),
        ((200, {"elements": []}), "holds no road"),
    ],
)
def test_a_failed_download_names_the_reason(server, response, reason):
    server.responses["/interpreter"] = response
    with pytest.raises(InputError, match=f"^{BOX}: .*{reason}"):
        load_network(BOX)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("Porto, Portugal", "no such file.*place:Porto, Portugal.*bbox:"),
        ("prto.osm.pbf", "no such file"),
        ("place: ", "name of the place is missing"),
        ("bbox:1,2,3", "four numbers"),
        ("bbox:3,2,1,4", "west < east"),
        ("bbox:nan,2,3,4", "west < east"),
    ],
)
def test_an_invalid_source_sends_no_request(server, source, reason):
    with pytest.raises(InputError, match=reason):
        load_network(source)
    assert server.requests == []


@pytest.mark.parametrize("status", [429, 502, 504])
def test_a_busy_server_is_retried(server, status):
    server.busy_statuses = [status, status]
    assert load_network(BOX).segment_count == load_network(TOWN).segment_count
    assert len(server.requests) == 3
    if status == 429:
        assert server.sleep_seconds == [7, 7]


@pytest.mark.parametrize(("status", "request_count"), [(504, 6), (400, 1)])
def test_retries_are_bounded(server, status, request_count):
    server.responses["/interpreter"] = status, "error"
    with pytest.raises(InputError, match=f"failed.*{status}"):
        load_network(BOX)
    assert len(server.requests) == request_count
    assert max(server.sleep_seconds, default=0) <= 55
