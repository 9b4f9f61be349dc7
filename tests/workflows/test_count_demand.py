"""Zones, and demand tables that are counted from trips."""

import json

import geopandas
import numpy as np
import polars as pl
import pytest
import shapely

import routecast
from irl_core.errors import InputError
from routecast.workflows.count_demand import count_zone_pairs
from routecast.workflows.zones import build_zones
from tests.support.drawing import draw_map
from tests.support.drawn_fleets import build_drawn_trips, remove_driver_ids
from tests.support.table_files import write_file

ZONE_BY_NODE = {"a": "west", "b": "west", "c": "middle", "d": "east", "e": "east"}
NODE_ZONES = pl.DataFrame({"node": list(map(ord, ZONE_BY_NODE)), "zone": ZONE_BY_NODE.values()})


@pytest.fixture(scope="module")
def drawn():
    return draw_map("a-b---c---d-e-f", ["ab", "bc", "cd", "de", "ef"], scale=10)


def count_pairs(drawn, trips):
    table, summary = count_zone_pairs(drawn.network, trips, build_zones(drawn.network, NODE_ZONES))
    rows = table.select("origin_name", "destination_name", "trips").rows()
    return {(origin, destination): count for origin, destination, count in rows}, summary


def test_a_pair_needs_three_contributors_and_a_commuter_is_capped(drawn):
    trips = [("1", "abcd"), ("2", "bcde"), ("3", "bcd")] * 2  # three drivers, twice each
    trips += [("1", "cde")] * 20 + [("2", "cde"), ("3", "cde")]
    trips += [("1", "edc"), ("2", "edc")] * 5
    trips += [("1", "def")]
    counts, summary = count_pairs(drawn, build_drawn_trips(drawn, trips))
    assert counts == {("west", "east"): 6, ("middle", "east"): 3}
    assert (summary["withheld_trips"], summary["outside_trips"]) == (29, 1)


def test_repeated_trips_without_ids_are_one_contributor(drawn):
    trips = build_drawn_trips(drawn, [(None, route) for route in ("abc", "cde", "abcde") * 10])
    with pytest.raises(InputError, match="no pair of zones has trips of 3 contributors"):
        count_pairs(drawn, remove_driver_ids(trips))


@pytest.mark.parametrize("file_name", ["zones.geojson", "zones.gpkg", "zones.csv"])
def test_polygons_give_the_same_zones_as_nodes(drawn, tmp_path, file_name):
    polygons = {}
    for zone in dict.fromkeys(ZONE_BY_NODE.values()):
        points = [drawn.point(node) for node in ZONE_BY_NODE if ZONE_BY_NODE[node] == zone]
        centres = shapely.MultiPoint([(point["lon"], point["lat"]) for point in points])
        polygons[zone] = centres.buffer(1e-4)
    frame = geopandas.GeoDataFrame(
        {"TAZ": list(polygons)}, geometry=list(polygons.values()), crs=4326
    )
    path = tmp_path / file_name
    if path.suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_file(path)
    expected = build_zones(drawn.network, NODE_ZONES)
    zones = build_zones(drawn.network, path)
    assert zones.names == expected.names
    np.testing.assert_array_equal(zones.junction_zone, expected.junction_zone)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("node,zone\n97,1\n97,2", "line 3: this node is in another zone"),
        ("node,zone\n5,1", "no zone holds a junction"),
        ("zone,wkt\n1,POINT (7 45)", "line 2: `geometry` is not a polygon"),
        ('zone,wkt\n1,"POLYGON ((0 0, 900 0, 0 900, 0 0))"', "not in degrees"),
    ],
)
def test_invalid_zones_are_refused(drawn, tmp_path, text, reason):
    with pytest.raises(InputError, match=reason):
        build_zones(drawn.network, write_file(tmp_path / "zones.csv", text + "\n"))


def test_assign_reads_the_counted_table_back(town, town_store, run):
    model = routecast.load(town_store)
    demand = model.count_demand(zone_size=800)
    counts = demand.summary["demand"]
    left_out = counts["withheld_trips"] + counts["incomplete_trips"]
    assert counts["trips"] + left_out == model.record["data"]["trips"]["used"]
    expected_trips = counts["trips"] - counts["intrazonal_trips"]
    assert model.assign(demand)[0].summary["assignment"]["trips"] == expected_trips > 0

    routecast.simulate(town, 100).save("trips.csv")
    store = f"--store {town_store.directory}"
    summary = json.loads(run(f"demand {store} --trips trips.csv --zone-size 2000 -o od.csv --json"))
    assert pl.read_csv("od.csv")["trips"].sum() == summary["demand"]["trips"] <= 100
    assert "only with --trips" in run(f"demand {store} --time-zone UTC -o od.csv", fails=True)
