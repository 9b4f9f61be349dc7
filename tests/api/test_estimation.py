"""`estimate` from files to tables and a published model."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import routecast
from irl_core.errors import InputError
from irl_core.network.schema import save_network
from irl_core.training.fitter import Fitter
from irl_core.trips.context import TripContext
from irl_core.utils.progress import ignore_progress
from routecast.export.coefficients import format_significant
from routecast.workflows.trip_source import build_demonstrations, open_trips
from tests.support.estimation import build_dense_weights, compute_dense_log_likelihood
from tests.support.shared_data import DATA, needs_shared

FEATURES = ["travel_time", "length", "left", "right"]
FIXED = {"u_turn": 10.0, "dead_end": 10.0}
TERMS = [*FEATURES, "left:shift=b", "right:period=night"]


@pytest.fixture(scope="module")
def trips(town, full):
    """Simulated fixes, with a shift for each trip."""
    fixes = routecast.simulate(town, 120 if full else 40, seed=2).to_polars()
    shift = pl.when(pl.col("trip_id").rank("dense") % 2 == 0).then(pl.lit("B"))
    return fixes.with_columns(shift=shift.otherwise(pl.lit("A")))


@pytest.fixture(scope="module")
def published(town, trips, tmp_path_factory, full):
    store = tmp_path_factory.mktemp("estimated")
    with pytest.MonkeyPatch.context() as monkeypatch:
        if not full:  # no test here depends on the accuracy of destinations
            monkeypatch.setattr("irl_core.training.destination_mlp._MIN_STEPS", 5)
        return routecast.estimate(town, trips, use=TERMS, fixed=FIXED, store=store), store


def get_coefficients(result):
    return {row["feature"]: row["coefficient"] for row in result["coefficients"]}


def read_demonstrations(network, trips, **reading):
    source, stats = open_trips(trips, reading)
    return build_demonstrations(network, source.read(network, stats), stats, ignore_progress)


def test_a_published_model_has_exactly_the_estimated_coefficients(town, trips, published):
    result, store = published
    model = routecast.Store.at(store).load(result["version"])
    choice = model.route_choice
    demonstrations = read_demonstrations(town, trips, context="shift")
    contexts = demonstrations.build_contexts(choice.time_zone)
    route_classes = np.array([choice.find_class(contexts[i]) for i in demonstrations.route_trip])
    log_likelihood = 0
    for class_index, route_model in enumerate(choice.models):
        if len(indices := np.flatnonzero(route_classes == class_index)):
            log_likelihood += route_model.compute_log_joints(
                demonstrations.routes.take(indices)
            ).sum()
    assert log_likelihood == pytest.approx(result["log_likelihood"], abs=1e-6)
    held_out = result.compute_log_likelihood(trips)
    assert held_out["log_likelihood"] == pytest.approx(result["log_likelihood"], abs=1e-6)

    expected = get_coefficients(result)
    expected["left"] += expected.pop("left:shift=b")
    expected["right"] += expected.pop("right:period=night")
    latent_class = choice.classes[choice.find_class(TripContext(23, values={"shift": "b"}))]
    names = Fitter.from_network(town, ignore_progress).feature_names
    weights = dict(zip(names, latent_class.parameters.feature_weights, strict=True))
    assert weights == dict.fromkeys(names, 0) | expected
    assert model.metadata.privacy.filter == "applied"
    assert model.metadata.held_out.trip_count == 0


def test_a_published_model_is_shown_evaluated_and_assigned(town, published, run, tmp_path):
    _, store = published
    assert "The costs are from `estimate`" in run(f"models show v1 --store {store}")
    routecast.simulate(town, 4, seed=3).save(tmp_path / "new.csv")
    assert "Mean log-probability" in run(f"evaluate --store {store} --trips new.csv")
    run(f"demand --store {store} --zone-size 2000 -o od.csv")
    command = f"assign --store {store} --demand od.csv -o flows.csv --json --context"
    totals = [json.loads(run(f"{command} shift={shift}"))["assignment"]["km"] for shift in "ab"]
    assert totals[0] != totals[1]


@pytest.mark.parametrize("term", ["link_size", "left:shift"])
def test_a_term_that_cannot_be_served_is_refused_before_anything_is_stored(
    town, trips, tmp_path, term
):
    with pytest.raises(InputError, match=f"can't publish '{term}'"):
        routecast.estimate(town, trips, use=["length", term], store=tmp_path / "store")
    assert not list(tmp_path.rglob("*.model"))


def test_one_drivers_coefficient_is_not_published(town, trips, tmp_path):
    is_first_trip = pl.col("trip_id") == pl.col("trip_id").first()
    labelled = trips.with_columns(shift=pl.when(is_first_trip).then(pl.lit("c")).otherwise("shift"))
    with pytest.raises(InputError, match="fewer than 3 contributors"):
        routecast.estimate(town, labelled, use=[*FEATURES, "length:shift=c"], store=tmp_path)


@pytest.mark.parametrize(
    "options", [{"context": "shift"}, {"force": True}, {"start": {"signals": 1}}]
)
def test_an_option_without_effect_is_refused(town, trips, options):
    with pytest.raises(InputError, match="no effect"):
        routecast.estimate(town, trips, use=FEATURES, **options)


def test_the_result_is_json_and_its_tables_keep_names_as_text(published, tmp_path):
    result = routecast.Estimate(json.loads(json.dumps(published[0], allow_nan=False)))
    assert pickle.loads(pickle.dumps(published[0])) == result
    result["coefficients"][0]["feature"] = r"=a_b & 5% | \x"
    for suffix in ("csv", "md", "tex"):
        result.save(tmp_path / f"table.{suffix}")
    table = pl.read_csv(tmp_path / "table.csv")
    assert table["feature"][0].startswith("'=")
    assert table["coefficient"].to_list() == list(get_coefficients(result).values())
    assert r"=a\_b \& 5\% | \textbackslash x" in (tmp_path / "table.tex").read_text()
    assert r"95\% low" in result.to_latex()
    header, rule, first_row, *_ = (tmp_path / "table.md").read_text().splitlines()
    assert header.startswith("| feature")
    assert set(rule) == {"|", "-"}
    assert first_row.startswith(r"| =a_b \& 5% \| \\x ")
    assert "Log-likelihood" in str(result)


@pytest.mark.parametrize(
    ("value", "expected"), [(14.69312, "14.6931"), (0.012345, "0.01235"), (-3.2e-7, "-3.200e-07")]
)
def test_a_small_coefficient_keeps_its_significant_digits(value, expected):
    assert format_significant(value) == expected


def test_the_command_gives_ratios_tests_and_a_table(town, trips, run, tmp_path):
    save_network(town, tmp_path / "town.network")
    trips.write_parquet(tmp_path / "trips.parquet")
    command = (
        "estimate --map town.network --trips trips.parquet --use travel_time,left "
        "--fix u_turn=10 --fix dead_end=10 --fix right:shift=a=0.5 --exclude-round-trips"
    )
    (tmp_path / "base.json").write_text(run(f"{command} --json"))
    output = run(
        f"{command} --context shift --use left:shift=b --against base.json "
        "--ratio left/travel_time --test-trips trips.parquet -o table.tex"
    )
    for text in ("left / travel_time = ", "on 1 degrees of freedom", "test routes", "Wrote table"):
        assert text in output
    assert "left:shift=b" in (tmp_path / "table.tex").read_text()


@needs_shared
def test_the_held_out_log_likelihood_on_shanghai_agrees_with_a_dense_inverse(full):
    directory = DATA / "shanghai"
    network = routecast.build(directory / "gmns")
    use = ["length", "primary", "secondary", "segment", "left", "right", "u_turn"]
    row_count = None if full else 300
    train_trips = pl.read_csv(directory / "train.csv.gz", n_rows=row_count)
    test_trips = pl.read_csv(directory / "test.csv.gz", n_rows=row_count)
    result = routecast.estimate(network, train_trips, use=use)
    held_out = result.compute_log_likelihood(test_trips)
    fitter = Fitter.from_network(network, ignore_progress)
    expected = compute_dense_log_likelihood(
        build_dense_weights(fitter, get_coefficients(result)),
        read_demonstrations(network, test_trips).routes,
    )
    print("Held-out log-likelihood:", held_out["log_likelihood"], "dense:", expected)
    np.testing.assert_allclose(held_out["log_likelihood"], expected, rtol=0, atol=1e-6)


@needs_shared
def test_the_documented_study_runs_from_files_to_a_table_and_a_scenario(full, run, tmp_path):
    if not full:
        pytest.skip("it trains a model on 10,000 routes; use --full")
    page = (Path(__file__).parents[2] / "docs" / "research.md").read_text()
    commands, closure = re.findall(r"(?ms)^```(?:console|text closure.csv)\n(.*?)^```", page)
    (tmp_path / "closure.csv").write_text(closure)
    (tmp_path / "shanghai").symlink_to(DATA / "shanghai")
    outputs = []
    for line in commands.replace("\\\n", "").splitlines():
        command, _, output_name = line.removeprefix("routecast").partition(" > ")
        outputs.append(run(command))
        if output_name:
            (tmp_path / output_name).write_text(outputs[-1])
    print(*outputs[1:])
    assert r"u\_turn & 1.713" in (tmp_path / "table.tex").read_text()
    flows = pl.read_csv(tmp_path / "flows.csv")
    assert flows.filter(way=241)["scenario_flow"].to_list() == [0]
    assert flows["flow_change"].max() > 0
