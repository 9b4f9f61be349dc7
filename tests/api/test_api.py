import copy
import csv
import json
import pickle
from dataclasses import replace

import geopandas
import matplotlib
import networkx as nx
import numpy as np
import osmnx
import polars as pl
import pytest
import shapely

import routecast
from irl_core.errors import InputError, NoRouteError
from routecast.storage.model_store import Store
from routecast.workflows.simulate import get_demo_map_path

matplotlib.use("agg")


@pytest.fixture
def model(town_store):
    return routecast.load(town_store)


@pytest.fixture
def endpoints(model):
    points = model.example()
    return [(fix["lat"], fix["lon"]) for fix in (points[0], points[-1])]


def test_every_result_converts_and_plots(model, town, endpoints):
    points = model.example()
    trips = routecast.simulate(town, 5, seed=3)
    results_by_column = {
        "probability": model.routes(*endpoints, 3),
        "duration_s": model.samples(*endpoints, 4, seed=0),
        "expected_use": model.flow(*endpoints),
        "confidence": model.match(pl.DataFrame(points)),
        "surprise": model.likelihood(pl.DataFrame(points).to_pandas()),
        "lat": model.destination(points[:6]),
        "time": trips,
        "segments": routecast.match(town, trips.to_geodataframe()),
        "detour_score": model.predict(trips),
    }
    for column, result in results_by_column.items():
        frame = result.to_geodataframe()
        assert frame.crs.to_epsg() == 4326
        assert len(result.to_geojson()["features"]) == len(frame)
        assert frame[column].notna().all()
        assert result.plot().collections
        matplotlib.pyplot.close()


def test_reply_tables_agree_with_the_replies(model, endpoints):
    likelihood = model.likelihood(model.example())
    expected_surprisal = sum(turn["surprise"] for turn in likelihood["turns"])
    assert likelihood.to_polars()["surprise"].sum() == pytest.approx(expected_surprisal)
    [route] = model.routes(*endpoints)["routes"]
    assert model.matrix(endpoints, endpoints).to_pandas()["length_m"][1] == route["length_m"]


def test_a_trace_may_be_a_line_or_a_frame_with_other_column_names(model):
    points = model.example()
    frame = pl.DataFrame(points).rename({"lat": "Latitude", "lon": "LNG", "time": "timestamp"})
    line = shapely.LineString([(point["lon"], point["lat"]) for point in points])
    projected_line = geopandas.GeoDataFrame(geometry=[line], crs=4326).to_crs(3857)
    expected_segments = model.match(points)["pieces"][0]["segments"]
    assert model.match(frame.with_columns(speed=1).reverse()) == model.match(points)
    for trace in (line, projected_line):
        assert model.match(trace)["pieces"][0]["segments"] == expected_segments
    with pytest.raises(InputError, match="a trace must be"):
        model.match(7)


def test_a_reply_survives_copying_and_pickling(model, endpoints):
    reply = model.routes(*endpoints)
    for duplicate in (copy.deepcopy(reply), pickle.loads(pickle.dumps(reply))):
        assert duplicate == reply
        assert duplicate.to_geojson() == reply.to_geojson()


def test_invalid_queries_raise_routecast_errors(model):
    with pytest.raises(InputError, match=r"origin\.lat: .*less than or equal to 90"):
        model.routes((120, 3), (0, 0))
    for waypoint in (3, (1, 2, 3), ("north", "east"), shapely.Point(), shapely.box(0, 0, 1, 1)):
        with pytest.raises(InputError, match="a point must be"):
            model.routes(waypoint, (0, 0))
    with pytest.raises(AttributeError):
        routecast.nothing  # noqa: B018


def test_closures_apply_until_lifted(model, endpoints):
    [open_route] = model.routes(*endpoints)["routes"]
    segments = open_route["segments"]
    model.close(pl.DataFrame({"segment": [segments[3]]}))
    assert segments[3] not in model.routes(*endpoints)["routes"][0]["segments"]
    assert model.likelihood(segments=segments)["log_probability"] > -10
    with pytest.raises(NoRouteError):
        model.routes(segments[0], segments[3])
    model.close(None)
    assert model.routes(*endpoints)["routes"] == [open_route]


def test_exported_costs_keep_street_names_as_text(town_model, tmp_path, run):
    street_names = ["=1+1"] * len(town_model.network.street_names)
    network = replace(town_model.network, street_names=street_names)
    route_choice = replace(town_model.route_choice, network=network)
    Store(tmp_path / "models").publish(replace(town_model, route_choice=route_choice))
    run("export --store models -o costs.gpkg")
    run("export --store models -o costs.csv")

    frame = geopandas.read_file(tmp_path / "costs.gpkg")
    np.testing.assert_allclose(frame["cost"], town_model.route_choice.base_model.costs.segment)
    assert set(frame["trips"]) <= {0, 4, 16, 64, 256}
    rows = csv.DictReader((tmp_path / "costs.csv").read_text().splitlines())
    assert {row["name"] for row in rows} - {""} == {"'=1+1"}


def test_costs_are_added_to_an_osmnx_graph(model, endpoints):
    graph = osmnx.graph_from_xml(get_demo_map_path(), retain_all=True)
    model.add_costs(graph, "learned")
    [route] = model.routes(*endpoints)["routes"]
    end_nodes = [int(segment_id.split(":")[2]) for segment_id in route["segments"]]
    nodes = [node for node in end_nodes if node in graph][:-1]
    route_cost = nx.path_weight(graph, nodes, "learned")
    shortest_cost = nx.shortest_path_length(graph, nodes[0], nodes[-1], "learned")
    assert 0.8 * route_cost < shortest_cost <= route_cost + 1e-9
    assert min(cost for *_, cost in graph.edges(data="learned")) > 0


def test_a_model_without_a_store_is_deleted_with_its_object(town):
    graph = osmnx.graph_from_xml(get_demo_map_path(), retain_all=True)
    progress_lines = []
    model = routecast.train(
        graph, routecast.simulate(town, 40).to_pandas(), progress=progress_lines.append
    )
    assert model.record["data"]["trips"]["used"] == 40
    assert "Reading the map" in progress_lines
    store_directory = model.store.directory
    del model
    assert not store_directory.exists()


def test_trips_and_stores_may_be_urls(town, run):
    import fsspec

    filesystem = fsspec.filesystem("memory")
    content = routecast.simulate(town, 30).to_polars().write_csv().encode()
    filesystem.pipe("/fleet/day/trips.csv", content)
    command = (
        f"train --map {get_demo_map_path()} --trips memory://fleet/day/*.csv "
        "--store memory://fleet/models"
    )
    run(command)
    run(command + " --keep 1")
    listing = json.loads(run("models list --store memory://fleet/models --json"))
    assert [row["version"] for row in listing["versions"]] == ["v2"]
    assert routecast.load("memory://fleet/models").record["data"]["trips"]["used"] == 30
    assert not filesystem.exists("/fleet/models/v1.model")
    message = run(command.replace("fleet/day/*", "me:secret@nowhere/x"), fails=True)
    assert "memory://nowhere/x.csv" in message
    assert "secret" not in message


def test_track_takes_frames_and_pairs_and_isolates_errors(model):
    points = model.example()
    frame = pl.DataFrame(points)
    destination = points[-1]["lat"], points[-1]["lon"]
    [first] = model.track([{"id": np.int64(7), "points": frame[:5]}])["vehicles"]
    reply = model.track(
        [
            {"id": 7, "points": frame[5:6], "state": first["state"], "destination": destination},
            {"id": 8, "points": frame[:0], "state": first["state"]},
            {"id": 9, "points": points[:2], "destination": 3},
            {"id": 10, "points": [destination]},
        ],
        horizon_m=300,
    )
    known, unchanged, failed, _ = reply["vehicles"]
    expected = model.likelihood(points[:6], destination=destination)
    assert known["remaining_s"] == pytest.approx(expected["remaining_s"], abs=0.2)
    assert (first["id"], unchanged["position"]) == (7, first["position"])
    assert "a point must be" in failed["error"]["message"]
    assert reply.to_geodataframe().geometry.isna().tolist() == [False, False, True, False]
    assert len(reply.to_geojson()["features"]) == 4
    assert reply.plot()
    with pytest.raises(InputError, match="must be a list"):
        model.track({"id": 7})
