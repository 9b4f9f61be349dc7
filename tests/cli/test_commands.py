import json
import shlex
import signal
import subprocess
import sys
from contextlib import suppress

import httpx2
import polars as pl
import pytest

from routecast.workflows.simulate import get_demo_map_path
from tests.support.service_process import find_free_port, wait_until

TOWN = get_demo_map_path()
TRAIN = f"train --map {TOWN}"
MATCH = f"match --map {TOWN} --trips trips.csv"


def test_build_simulate_match_and_train(run, tmp_path):
    assert json.loads(run(f"build {TOWN} -o town.net --json"))["map"]["segments"] > 1000
    for name in ("trips.csv", "again.csv"):
        run(f"simulate --map town.net --count 60 --seed 4 -o {name}")
    assert (tmp_path / "trips.csv").read_bytes() == (tmp_path / "again.csv").read_bytes()
    assert pl.read_csv("trips.csv").columns == ["trip_id", "lat", "lon", "time"]

    with (tmp_path / "trips.csv").open("a") as file:
        file.write("=lost,1,1,2024-01-01T00:00:00Z\n")
    run("match --map town.net --trips trips.csv -o routes.parquet --dropped dropped.csv")
    assert "61 read, 60 used" in run("match --map town.net --trips trips.csv -o routes.geojson")
    assert pl.read_csv("dropped.csv").rows() == [("trip", "'=lost", "it misses the map")]
    table = pl.read_parquet("routes.parquet")
    features = json.loads((tmp_path / "routes.geojson").read_text())["features"]
    assert table["trip_id"].n_unique() == 60
    feature_segments = [feature["properties"]["segments"] for feature in features]
    assert feature_segments == table["segments"].to_list()
    assert {feature["geometry"]["type"] for feature in features} == {"LineString"}

    output = run("train --map town.net --trips trips.csv --store models")
    for text in ("a left turn", "Privacy filter", "Learning converged", "Published model v1"):
        assert text in output
    for name in ("routes.parquet", "routes.geojson"):
        record = json.loads(run(f"train --map town.net --trips {name} --store {name}.store --json"))
        assert record["data"]["trips"]["used"] == len(table)


@pytest.mark.parametrize("trip_count", [1, 2, 6])
def test_a_few_trips_are_enough_to_train(run, trip_count):
    run(f"simulate --map {TOWN} --count {trip_count} -o trips.csv")
    output = run(f"{TRAIN} --trips trips.csv --store models")
    assert "Published model v1" in output
    assert ("personal model" in output) == (trip_count < 3)


def test_the_store_defaults_to_the_environment_variable(run, town_store, monkeypatch):
    monkeypatch.setenv("ROUTECAST_STORE", str(town_store.directory))
    assert "v1 (live)" in run("models list")


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("train --map typo.osm --trips trips.csv --store models", "typo.osm: no such file"),
        ("train --map trips.csv --trips trips.csv --store models", "trips.csv: not a readable OSM"),
        (f"{TRAIN} --trips typo.csv --store models", "typo.csv"),
        (f"{TRAIN} --trips trips.csv --store models", "--column lat="),
        (f"{TRAIN} --trips trips.csv --store trips.csv/models", "can't be a store"),
        (f"{MATCH} -o out.geojson", "miss the map"),
        (f"{MATCH} -o out.shp", "must end in"),
        (f"{MATCH} -o out.geojson --column lat", "ROLE=NAME"),
        (f"{MATCH} -o out.geojson --dropped trips.csv", "also an input"),
        ("serve --store models", "no such store"),
        ("serve --store . --host 0.0.0.0", "ROUTECAST_API_KEY"),
    ],
)
def test_bad_input_gets_a_message_and_writes_nothing(run, tmp_path, command_line, message):
    (tmp_path / "trips.csv").write_text("trip_id,lat,lon\n1,-40.0,40.0\n1,-40.001,40.0\n")
    command_line = command_line.replace("serve", f"serve --port {find_free_port()}")
    assert message in run(command_line, fails=True)
    assert [path.name for path in tmp_path.iterdir()] == ["trips.csv"]


def test_the_demo_serves_the_requests_that_it_prints(tmp_path, monkeypatch):
    port = find_free_port()
    output_path = tmp_path / "output"
    temporary_directory = tmp_path / "tmp"
    temporary_directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    with output_path.open("w") as output_file:
        command = [sys.executable, "-m", "routecast", "demo", "--port", str(port)]
        demo = subprocess.Popen(command, stdout=output_file)

    def is_ready():
        assert demo.poll() is None
        with suppress(httpx2.HTTPError):
            return client.get(f"http://127.0.0.1:{port}/readyz").is_success
        return False

    try:
        with httpx2.Client(trust_env=False) as client:
            wait_until(is_ready, 300)
            output = output_path.read_text()
            curl_commands = [
                shlex.split(line) for line in output.splitlines() if line.startswith("curl")
            ]
            statuses = [
                client.post(url, json=json.loads(body)).status_code
                for _, url, *_, body in curl_commands
            ]
    finally:
        demo.send_signal(signal.SIGTERM)
        demo.wait(30)
    assert statuses == [200] * 3
    assert "the town is made up" in output
    assert not list(temporary_directory.rglob("*.model"))
