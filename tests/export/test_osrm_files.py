import json
import shutil
from dataclasses import replace
from itertools import pairwise

import networkx as nx
import numpy as np
import osrm
import polars as pl
import pytest

import routecast
from irl_core.errors import InputError
from irl_core.network.features import Costs
from irl_core.network.geometry import interpolate_points
from irl_core.trips.context import TripContext
from routecast.export.osrm import build_osrm_tables, split_costs
from routecast.workflows.simulate import get_demo_map_path
from tests.support.drawing import draw_map
from tests.support.real_osrm import build_osrm_engine


def compute_shortest_costs(network, turn_costs):
    graph = nx.DiGraph()
    graph.add_weighted_edges_from(
        zip(network.turns.tail, network.turns.head, turn_costs, strict=True)
    )
    return nx.floyd_warshall_numpy(graph, range(network.state_count))


@pytest.mark.parametrize("seed", range(5))
def test_split_costs_are_non_negative_and_shift_all_routes_of_a_pair_equally(seed):
    picture = """
        a---b---c
        |   |   |
        d---e---f
    """
    network = draw_map(picture, ["abc", "def", "ad", "be", "cf"]).network
    rng = np.random.default_rng(seed)
    potentials = rng.normal(0, 3, network.segment_count)  # negative costs, but no negative cycle
    turn_costs = rng.random(len(network.turn_segment))
    turn_costs += potentials[network.turn_segment] - potentials[network.turn_from_segment]
    assert turn_costs.min() < -1

    segment_costs, penalties = split_costs(network, Costs(network.segments.length, turn_costs))

    assert min(segment_costs.min(), penalties.min()) >= 0
    split_turn_costs = penalties + segment_costs[network.turn_segment]
    shifts = compute_shortest_costs(network, split_turn_costs)
    shifts -= compute_shortest_costs(network, turn_costs)
    turn_shifts = shifts[network.turns.tail, network.turns.head]
    np.testing.assert_allclose(split_turn_costs - turn_costs, turn_shifts, atol=1e-5)


def test_a_real_osrm_reproduces_the_routes_and_durations(town_store, town, tmp_path, run):
    summary = json.loads(run(f"export --store {town_store.directory} --format osrm -o out --json"))
    engine, log = build_osrm_engine(
        tmp_path / shutil.copy(get_demo_map_path(), "town.osm"),
        *("--segment-speed-file", summary["segment_speed_file"]),
        *("--turn-penalty-file", summary["turn_penalty_file"]),
    )
    assert "Negative" not in log
    assert "Clamping" not in log

    model = routecast.load(town_store)
    segments = np.random.default_rng(0).choice(np.flatnonzero(town.segments.length > 30), 200)
    points = interpolate_points(town, segments, town.segments.length[segments] / 2)
    length_ratios = []
    duration_ratios = []
    for origin, destination in points.reshape(-1, 2, 2).tolist():
        [expected] = model.routes(origin[::-1], destination[::-1])["routes"]
        parameters = osrm.RouteParameters(coordinates=[tuple(origin), tuple(destination)])
        actual = engine.Route(parameters)["routes"][0]
        length_ratios.append(actual["distance"] / expected["length_m"])
        duration_ratios.append(actual["duration"] / expected["duration_s"])
    assert np.isclose(length_ratios, 1, atol=0.005).mean() > 0.8
    assert np.median(duration_ratios) == pytest.approx(1, abs=0.05)


def test_the_departure_selects_the_speeds(town_model, monkeypatch):
    network = town_model.network

    def compute_segment_seconds(_self, context):
        return network.segments.length / (5 if context.hour == 8 else 10)

    def predict_route_duration(_self, _network, context, segments, _start_m, _end_m):
        return np.array([1, 2, 3]) * compute_segment_seconds(None, context)[segments].sum()

    for method in (compute_segment_seconds, predict_route_duration):
        monkeypatch.setattr(type(town_model.travel_times), method.__name__, method)
    for context, expected_kmh in ((TripContext(), 18), (TripContext(hour=8), 9)):
        speeds_kmh = build_osrm_tables(town_model, context).segment_speeds["speed"]
        np.testing.assert_allclose(speeds_kmh, expected_kmh)


def test_every_pair_of_adjacent_nodes_has_one_open_row(town_store, town, tmp_path):
    summary = routecast.export_osrm(town_store, tmp_path, departure="2024-01-31T08:00")
    table = pl.read_csv(summary["segment_speed_file"], has_header=False)
    node_lists = np.split(town.shapes.node, town.shapes.offsets[1:-1])
    expected_pairs = {pair for nodes in node_lists for pair in pairwise(nodes)}
    assert [row[:2] for row in table.rows()] == sorted(expected_pairs)
    assert table.to_numpy()[:, 2:].min() > 0


def test_a_map_without_osm_node_ids_is_refused(town_model, town):
    shapes = town.shapes._replace(node=-town.shapes.node)
    route_choice = replace(town_model.route_choice, network=replace(town, shapes=shapes))
    with pytest.raises(InputError, match="OSM node ids"):
        build_osrm_tables(replace(town_model, route_choice=route_choice), TripContext())


def test_a_model_without_the_privacy_filter_is_refused(town_model, tmp_path, monkeypatch):
    metadata = town_model.metadata.model_copy(update={"privacy": None})
    unfiltered_model = replace(town_model, metadata=metadata)
    monkeypatch.setattr(routecast.Store, "load_live", lambda _: ("v1", unfiltered_model))
    with pytest.raises(InputError, match="privacy filter"):
        routecast.export_osrm(tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--format osrm --departure noon -o out", "ISO 8601"),
        ("--departure 2024-01-31T08:00 -o costs.csv", "--format osrm"),
        ("--format osrm -o existing.csv", "can't be written"),
    ],
)
def test_invalid_flags_are_refused(town_store, tmp_path, run, flags, expected_message):
    (tmp_path / "existing.csv").write_text("")
    assert expected_message in run(f"export --store {town_store.directory} {flags}", fails=True)
