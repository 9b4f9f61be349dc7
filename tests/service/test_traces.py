"""`/v1/traces`, which reads an uploaded file, and `/v1/nearest` among given segments."""

import base64
import gzip
import io
import json
import logging
import tempfile
import zipfile

import pytest

from irl_core.tables import uploads
from routecast.serving.queries import traces
from tests.support.service_client import post_request

START_TIME = 1_704_196_800
TWO_TRIPS_CSV = b"""trip_id;Latitude;Longitude;time
b;40,002;-40,001;2024-01-02T13:00:00Z
a;40,001;-40,002;2024-01-02T12:00:15Z
a;40,000;-40,002;2024-01-02T12:00:00Z
a;north;-40,002;2024-01-02T12:00:20Z
b;40,003;-40,001;2024-01-02T13:00:15Z
"""
FIRST_TRIP = {
    "id": "a",
    "departure": START_TIME,
    "points": [
        {"lat": 40.0, "lon": -40.002, "time": START_TIME},
        {"lat": 40.001, "lon": -40.002, "time": START_TIME + 15},
    ],
}


def upload_file(client, name, content, expected_status=200, **options):
    encoded = base64.b64encode(content).decode()
    return post_request(
        client, "traces", expected_status, file_name=name, content=encoded, **options
    )


def build_zip(members):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as writer:
        for name, content in members.items():
            writer.writestr(name, content)
    return archive.getvalue()


def build_geojson(crs):
    line = {"type": "LineString", "coordinates": [[0, 0], [111319.49, 0]]}
    collection = {
        "type": "FeatureCollection",
        "crs": {"type": "name", "properties": {"name": crs}},
        "features": [{"type": "Feature", "properties": {}, "geometry": line}],
    }
    return json.dumps(collection).encode()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("day.csv", TWO_TRIPS_CSV),
        ("day.csv", gzip.compress(TWO_TRIPS_CSV)),
        ("day.csv.gz", gzip.compress(TWO_TRIPS_CSV)),
        ("day.zip", build_zip({"day.csv.gz": gzip.compress(TWO_TRIPS_CSV), "logo.png": b"x"})),
    ],
    ids=["plain", "gzip without suffix", "gzip", "zip"],
)
def test_trips_are_separated_and_keep_their_times(client, name, content):
    response = upload_file(client, name, content)
    assert response["trips"][0] == FIRST_TRIP
    assert [trip["id"] for trip in response["trips"]] == ["a", "b"]
    [dropped] = response["dropped"]
    assert dropped["examples"][0].endswith("line 5")
    assert not response["truncated"]


def test_options_resolve_an_ambiguous_file(client):
    content = "id,lat,lon,time\né,40,-40,01/02/2024 12:00Z\né,40.1,-40,01/02/2024 12:01Z\n"
    content = content.encode("cp1252")
    assert "encoding=" in upload_file(client, "a.csv", content, 422)["message"]
    assert "date_order=" in upload_file(client, "a.csv", content, 422, encoding="cp1252")["message"]
    [trip] = upload_file(client, "a.csv", content, encoding="cp1252", date_order="mdy")["trips"]
    assert (trip["id"], trip["departure"]) == ("é", START_TIME)


def test_name_is_never_opened_and_nothing_is_stored_or_logged(
    client, tmp_path, monkeypatch, caplog
):
    path = tmp_path / "private.csv"
    path.write_text("lat,lon\n1,2\n3,4\n")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    caplog.set_level(logging.DEBUG)
    assert upload_file(client, str(path), TWO_TRIPS_CSV)["trips"][0] == FIRST_TRIP
    assert "empty" in upload_file(client, str(path), b"", 422)["message"]
    assert list(tmp_path.iterdir()) == [path]
    logged_text = str([vars(record) for record in caplog.records])
    assert "/v1/traces" in logged_text
    assert "private" not in logged_text
    assert "40.002" not in logged_text


def test_crs_must_be_a_code(client, tmp_path):
    for crs in ("EPSG:3857", "urn:ogc:def:crs:EPSG::3857"):
        [trip] = upload_file(client, "a.geojson", build_geojson(crs))["trips"]
        assert trip["points"][1]["lon"] == pytest.approx(1)
    crs_with_path = f"+proj=merc +nadgrids={tmp_path}/grid.tif"
    error = upload_file(client, "a.geojson", build_geojson(crs_with_path), 422)
    assert "must be a code" in error["message"]
    error = upload_file(client, "a.csv", TWO_TRIPS_CSV, 422, crs=crs_with_path)
    assert error["message"].startswith("crs: ")


@pytest.mark.parametrize(
    ("name", "content", "expected_text"),
    [
        ("a.gpkg", b"SQLite format 3\0", "can't be uploaded"),
        ("a", b"PAR1", "can't be uploaded"),
        ("a.zip", build_zip({"a.xlsx": b"x"}), "can't be uploaded"),
        ("a.zip", build_zip({"logo.png": b"x"}), "holds no trips"),
        ("a.zip", b"text", "can't be read"),
        ("a.csv", gzip.compress(TWO_TRIPS_CSV)[:-20], "can't be read"),
        ("a.csv", b"trip_id,nodes\n1,5 6 7\n", "no GPS positions"),
    ],
    ids=["gpkg", "parquet", "xlsx", "no table", "bad zip", "bad gzip", "prematched"],
)
def test_unusable_file_is_refused_by_name(client, name, content, expected_text):
    message = upload_file(client, name, content, 422)["message"]
    assert message.startswith(name)
    assert expected_text in message


def test_limits(client, monkeypatch):
    assert upload_file(client, "a.csv", bytes(3_200_000), 413)["code"] == "TooBig"
    half = bytes(uploads.MAX_UPLOAD_BYTES // 2 + 1)
    for name, content in {
        "a.csv": gzip.compress(half * 2, 1),
        "large.zip": build_zip({"a.csv": half, "b.csv.gz": gzip.compress(half, 1)}),
        "many.zip": build_zip({f"{index}.csv": b"" for index in range(101)}),
    }.items():
        assert upload_file(client, name, content, 413)["message"].startswith(f"{name}: over")
    monkeypatch.setattr(traces, "MAX_LISTED_FIXES", 3)
    response = upload_file(client, "a.csv", TWO_TRIPS_CSV)
    assert (response["trips"], response["truncated"]) == ([FIRST_TRIP], True)
    monkeypatch.setattr(traces, "MAX_FIXES", 1)
    assert "every trip" in upload_file(client, "a.csv", TWO_TRIPS_CSV, 413)["message"]


def test_nearest_among_segments_ignores_closer_roads(client, example_bodies):
    endpoints = example_bodies["flow"]
    segments = post_request(client, "routes", **endpoints)["routes"][0]["segments"]
    road = post_request(client, "nearest", **endpoints["origin"], among=[segments[-1], segments[2]])
    assert road["segments"][0] == segments[2]
