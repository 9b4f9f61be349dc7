import json

import networkx as nx
import numpy as np
import polars as pl
import pytest
from scipy import stats

from irl_core.errors import InputError
from irl_core.evaluation.report import split_trips
from irl_core.evaluation.synthetic_detours import compute_auc
from irl_core.metrics.baselines import compute_baseline_costs, find_shortest_routes
from irl_core.metrics.bootstrap import compute_bootstrap_interval
from irl_core.network.export import turn_graph
from routecast.serving.predictor import Predictor
from routecast.serving.queries.destination import DestinationRequest
from routecast.serving.queries.likelihood import LikelihoodRequest
from routecast.workflows.simulate import build_reference_model, get_demo_map_path
from tests.support.fleets import (
    match_demonstrations,
    sample_true_routes,
    simulate_fleet_trips,
    write_trips,
)
from tests.support.models import build_route


@pytest.fixture(scope="module")
def true_model(town):
    return build_reference_model(town)


def test_baseline_route_costs_agree_with_dijkstra(town, true_model):
    routes = sample_true_routes(true_model, 15)
    for turn_costs in compute_baseline_costs(town, routes.count_turns(town)).values():
        graph = turn_graph(town, turn_costs)
        for segments in find_shortest_routes(town, true_model.symbolic, turn_costs, routes):
            distances = nx.single_source_dijkstra_path_length(graph, segments[0], weight="cost")
            end_states = town.get_states(segments[-1:])[0]
            expected = min(distances.get(state, np.inf) for state in end_states)
            [actual] = build_route(town, segments).compute_costs(turn_costs)
            assert actual == pytest.approx(expected, abs=1e-3)


def test_bootstrap_interval_has_nominal_coverage_with_driver_effects():
    rng = np.random.default_rng(0)
    drivers = np.repeat(np.arange(1, 61), 5)
    samples = rng.normal(size=(80, 61))[:, drivers] + rng.normal(size=(80, 300))
    estimates = [compute_bootstrap_interval(values, drivers) for values in samples]
    coverage = np.mean([estimate.low < 0 < estimate.high for estimate in estimates])
    assert 0.87 < coverage < 1


def test_bootstrap_estimates_median():
    estimate = compute_bootstrap_interval(np.array([1, 2, 90]), np.zeros(3, int), median=True)
    assert estimate.value == 2


def test_auc_equals_normalised_mann_whitney_statistic():
    negatives, positives = np.random.default_rng(0).integers(9, size=(2, 40)) + np.array([[0], [2]])
    expected = stats.mannwhitneyu(positives, negatives).statistic / 1600
    assert compute_auc(negatives, positives).value == pytest.approx(expected, abs=1e-4)


def test_splits_separate_times_and_drivers(town, true_model):
    traces = simulate_fleet_trips(true_model, 100, 0, ids=list("abcdefghij"))
    trips = match_demonstrations(town, traces)
    by_time, by_driver, at_random = (
        split_trips(trips, split, 0.2, 0) for split in ("time", "driver", "random")
    )
    assert trips.departure[by_time].min() > trips.departure[~by_time].max()
    assert not set(trips.driver[by_driver]) & set(trips.driver[~by_driver])
    assert by_time.mean() == by_driver.mean() == at_random.mean() == 0.2


def test_driver_split_requires_driver_ids(town, true_model):
    trips = match_demonstrations(town, simulate_fleet_trips(true_model, 5, 0))
    with pytest.raises(InputError, match="two drivers"):
        split_trips(trips, "driver", 0.2, 0)


def test_evaluate_excludes_training_trips(run, tmp_path, true_model):
    fixes = pl.read_csv(write_trips(tmp_path / "all.csv", simulate_fleet_trips(true_model, 900, 3)))
    trip_id = pl.col("trip_id")
    fixes.filter(trip_id.str.len_chars() == 10, trip_id > "trip-3-3").write_csv("train.csv")
    run(f"train --map {get_demo_map_path()} --trips train.csv --store models")

    report = json.loads(run("evaluate --store models --trips all.csv --json"))
    assert (report["split"], report["seen_trips"], report["test_trips"]) == (None, 600, 300)
    matches = {name: estimate["value"] for name, estimate in report["routes"]["match"].items()}
    assert matches.pop("routecast") > max(matches.values())
    assert report["routes"]["detour_auc"]["routecast"]["value"] > 0.95
    early, _, late, _ = report["destinations"]["by_percent_seen"].values()
    assert late["error_m"]["routecast"]["high"] < early["error_m"]["routecast"]["low"]
    assert early["error_m"]["routecast"]["high"] < early["error_m"]["last fix"]["low"]
    assert late["among_five"]["routecast"]["value"] > 60
    assert 70 < late["in_80_region"]["routecast"]["value"] < 90

    output = run("evaluate --store models --trips train.csv")
    assert "Split: random. A model like v1 learned from 480 trips, and is tested on 120" in output
    assert all(label in output for label in ("fastest route", "nearest past trips", "75% seen"))


def test_predict_agrees_with_service(run, tmp_path, town_store, town_model, true_model):
    trips_path = write_trips(tmp_path / "trips.csv", simulate_fleet_trips(true_model, 12, 4))
    fixes = pl.read_csv(trips_path)
    with (tmp_path / "trips.csv").open("a") as file:
        file.write("=lost,1,1,2024-01-01T00:00:00Z,\n")
    for file_name in ("out.parquet", "out.csv", "out.geojson"):
        run(f"predict --store {town_store.directory} --trips trips.csv -o {file_name}")
    rows = {row["trip_id"]: row for row in pl.read_parquet("out.parquet").iter_rows(named=True)}
    assert len(rows) == 13
    assert rows["=lost"]["status"] == "it misses the map"
    assert "'=lost" in pl.read_csv("out.csv")["trip_id"]
    assert len(json.loads((tmp_path / "out.geojson").read_text())["features"]) == 13

    predictor = Predictor(town_model, "v1")
    for (trip_id,), trip_fixes in fixes.group_by("trip_id"):
        trace = {"points": trip_fixes.select("lat", "lon", "time").to_dicts()}
        likelihood = predictor.likelihood(LikelihoodRequest(trace=trace))
        forecast = predictor.destination(DestinationRequest(trace=trace))
        assert rows[trip_id]["log_probability"] == likelihood["log_probability"]
        assert rows[trip_id]["detour_score"] == likelihood["detour_score"]
        assert rows[trip_id]["estimate_lat"] == forecast["estimate"]["lat"]
