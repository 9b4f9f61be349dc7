"""The nightly job with real training, on simulated trips in the demo's town."""

import gzip
import json
import re
import shutil
from dataclasses import asdict, replace

import numpy as np
import polars as pl
import pytest

from irl_core.errors import InputError
from irl_core.metrics.routes import score_routes
from irl_core.models.destination.features import CELL_INPUTS, CellFeature
from irl_core.trips.context import compute_driver_key
from routecast.settings import Settings
from routecast.workflows.retrain import candidate
from routecast.workflows.simulate import build_reference_model, get_demo_map_path
from tests.support.deployment import Deployment
from tests.support.fleets import (
    build_adversarial_model,
    match_demonstrations,
    simulate_fleet_trips,
    write_trips,
)
from tests.support.service_client import create_client, read_gauge

DRIVER_IDS = [f"cab-{number}" for number in range(20)]


@pytest.fixture(scope="module")
def route_model(town):
    return build_reference_model(town)


@pytest.fixture(scope="module")
def first_deployment(route_model, tmp_path_factory):
    deployment = Deployment(tmp_path_factory.mktemp("deployment")).configure()
    trips = simulate_fleet_trips(route_model, 300, 0, DRIVER_IDS, customer="C-4711")
    write_trips(deployment.inbox / "0.csv", trips)
    assert deployment.retrain()["version"] == "v1"
    return deployment


@pytest.fixture
def deployment(first_deployment, tmp_path):
    """A copy, so its one file has a new path, which must count no trip twice."""
    deployment = Deployment(shutil.copytree(first_deployment.directory, tmp_path / "deployment"))
    assert deployment.retrain()["outcome"] == "nothing new"
    return deployment


def write_daily_file(deployment, route_model, day, trip_count=60, name=None):
    trips = simulate_fleet_trips(route_model, trip_count, day, DRIVER_IDS, 7 * day)
    return write_trips(deployment.inbox / (name or f"{day}.csv"), trips)


def test_drift_shows_when_the_fleet_changes(deployment, route_model, run):
    write_daily_file(deployment, route_model, 1)
    ordinary = deployment.retrain()["drift"]
    changed_trips = simulate_fleet_trips(
        build_adversarial_model(route_model), 40, 2, DRIVER_IDS, 14
    )
    path = write_trips(deployment.inbox / "2.csv", changed_trips)
    changed = deployment.retrain()["drift"]
    assert (ordinary["version"], ordinary["trips"], changed["version"]) == ("v1", 60, "v2")
    assert changed["match"] < 0.7 * ordinary["match"]
    assert changed["duration_error_s"] > 2 * ordinary["duration_error_s"]
    assert ordinary["destination_error_m"] > 0

    path.rename(path.with_name("renamed.csv"))
    assert "drift" not in deployment.retrain()
    command = f"models list --store {deployment.store_location}"
    assert json.loads(run(f"{command} --json"))["drift"] == [ordinary, changed]
    assert f"{changed['match']:.1f}" in run(command)
    assert "<h2>Drift</h2>" in (deployment.store.directory / "v2.html").read_text()
    with create_client(deployment.store.directory) as client:
        assert read_gauge(client, "routecast_drift_match_percent") == changed["match"]


def test_only_new_files_are_matched_and_the_exit_status_tells_the_outcome(
    deployment, route_model, run
):
    command = f"retrain --config {deployment.config}"
    assert "Nothing new" in run(command, status=4)
    path = write_daily_file(deployment, route_model, 1)
    record = json.loads(run(f"{command} --json"))
    assert list(record["files"]) == [str(path)]
    assert record["files"][str(path)]["trips"]["used"] == 60
    assert (record["trips"], record["new_trips"], record["test"]["trips"]) == (360, 60, 30)
    saved_record = json.loads(max((deployment.store.directory / "runs").iterdir()).read_text())
    assert saved_record == {"format": 1} | record
    assert deployment.count_trained_trips() == 360

    held_out = deployment.store.describe("v2")["held_out"]
    assert held_out["trips"] == 30
    assert held_out["log_probability"] == record["test"]["candidate"]["log_probability"]

    path.touch()
    run(command, status=4)
    (deployment.inbox / "2.csv.gz").write_bytes(gzip.compress(path.read_bytes())[:-900])
    assert "Set aside" in run(command, status=3)
    assert "Set aside" in run(command, status=4)
    shutil.rmtree(deployment.inbox)
    assert "no such file" in run(command, status=1)


def test_bad_files_are_quarantined_and_the_others_are_used(deployment, route_model):
    (deployment.inbox / "noise.csv").write_bytes(np.random.default_rng(0).bytes(5000))
    (deployment.inbox / "elsewhere.csv").write_text("id,lat,lon\n1,1,1\n1,1.01,1\n")
    (deployment.inbox / "dangling.csv").symlink_to("nowhere")
    absurd_path = write_daily_file(deployment, build_adversarial_model(route_model), 2)
    slow_trips = simulate_fleet_trips(route_model, 30, 3, DRIVER_IDS, 21)
    departures = np.repeat(slow_trips.labels.departure, np.diff(slow_trips.fix_offsets))
    slow_fixes = slow_trips.fixes._replace(
        time=departures + 6 * (slow_trips.fixes.time - departures)
    )
    slow_path = write_trips(deployment.inbox / "slow.csv", replace(slow_trips, fixes=slow_fixes))
    write_daily_file(deployment, route_model, 1)
    record = deployment.retrain()
    assert (record["outcome"], record["trips"], len(record["set_aside"])) == ("published", 360, 5)
    assert "of the routes are odd" in record["set_aside"][str(absurd_path)]
    assert "of the durations are off" in record["set_aside"][str(slow_path)]
    assert len(list(deployment.inbox.iterdir())) == 7


def test_a_lasting_change_is_learned_in_three_nights_but_one_absurd_night_is_not(
    town, deployment, route_model
):
    absurd_path = write_daily_file(deployment, build_adversarial_model(route_model, seed=1), 1)
    assert deployment.retrain()["outcome"] == "rejected"
    write_daily_file(deployment, route_model, 2)
    assert deployment.retrain()["trips"] == 360

    changed_model = build_adversarial_model(route_model)
    test_trips = match_demonstrations(town, simulate_fleet_trips(changed_model, 40, 99))
    old_scores = score_routes(deployment.load_live_model().route_choice, test_trips)
    records = []
    for day in (3, 4, 5):
        write_daily_file(deployment, changed_model, day, name="export.csv")
        records.append(deployment.retrain())
    assert [record["outcome"] for record in records] == ["rejected", "rejected", "published"]
    assert 360 + 170 < records[-1]["trips"] <= 360 + 180
    assert list(records[-1]["set_aside"]) == [str(absurd_path)]
    new_scores = score_routes(deployment.load_live_model().route_choice, test_trips)
    assert new_scores.log_probability.mean() > old_scores.log_probability.mean() + 1


def corrupt_routes(model, route_model):
    [component] = build_adversarial_model(route_model).components
    classes = (model.route_choice.classes[0]._replace(component=component),)
    return replace(model, route_choice=replace(model.route_choice, classes=classes))


def corrupt_destinations(model, _):
    """Make distant cells the most probable."""
    skip_weights = model.destination_model.mlp.skip_weights.copy()
    skip_weights[:, CELL_INPUTS[CellFeature.DISTANCE]] += 20
    mlp = model.destination_model.mlp._replace(skip_weights=skip_weights)
    return replace(model, destination_model=replace(model.destination_model, mlp=mlp))


def corrupt_durations(model, _):
    times = model.travel_times
    return replace(model, travel_times=times._replace(segment_seconds=2 * times.segment_seconds))


@pytest.mark.parametrize(
    ("corrupt", "measure"),
    [
        (corrupt_routes, "log_probability"),
        (corrupt_destinations, "destination_error_m"),
        (corrupt_durations, "duration_log_error"),
    ],
)
def test_a_worse_candidate_is_rejected_and_its_trips_are_kept(
    deployment, route_model, monkeypatch, corrupt, measure
):
    monkeypatch.setattr(candidate, "update_model", lambda model, *_: corrupt(model, route_model))
    path = write_daily_file(deployment, route_model, 1)
    record = deployment.retrain()
    assert (record["outcome"], deployment.store.versions()) == ("rejected", ["v1"])
    assert f"candidate's {measure} is" in record["reason"]
    path.unlink()
    assert deployment.retrain()["outcome"] == "nothing new"
    assert len(deployment.list_stored_trips()) == 360


def test_models_improve_and_are_tuned_again_as_trips_double(town, route_model, tmp_path):
    deployment = Deployment(tmp_path).configure("keep_versions = 2")
    test_trips = match_demonstrations(town, simulate_fleet_trips(route_model, 200, 99))
    log_probabilities = []
    from_scratch = []
    for day, trip_count in enumerate([12, 10, 200]):
        write_daily_file(deployment, route_model, day, trip_count)
        from_scratch.append(deployment.retrain().get("tuned_afresh"))
        scores = score_routes(deployment.load_live_model().route_choice, test_trips)
        log_probabilities.append(scores.log_probability.mean())
    assert log_probabilities[0] < log_probabilities[2]
    assert (from_scratch, deployment.store.versions()) == ([None, False, True], ["v2", "v3"])


def test_a_changed_map_keeps_what_was_learned_and_a_cut_one_is_rejected(deployment, route_model):
    old_model = deployment.load_live_model()
    ways = re.split(r"(?=<way )", get_demo_map_path().read_text())
    (deployment.directory / "cut.osm").write_text("".join(ways[:40] + ways[-1:]))
    assert "the new map holds only" in deployment.configure(map_path="cut.osm").retrain()["reason"]

    (deployment.directory / "newer.osm").write_text("".join(ways[:150] + ways[153:]))
    (deployment.inbox / "0.csv").unlink()
    write_daily_file(deployment, route_model, 1)
    record = deployment.configure(map_path="newer.osm").retrain()
    assert (record["outcome"], record["tuned_afresh"]) == ("published", False)
    assert record["trips"] > 350
    assert record["test"]["live"]["match"] > 80
    assert deployment.load_live_model().network.segment_count < old_model.network.segment_count


def test_a_rollback_holds_until_a_later_candidate_passes(deployment, route_model, run):
    store_option = f"--store {deployment.store_location}"
    write_daily_file(deployment, route_model, 1)
    deployment.retrain()
    assert "v1 is live" in run(f"models rollback {store_option}")
    (deployment.inbox / "1.csv").unlink()
    assert deployment.retrain()["outcome"] == "nothing new"
    assert re.search(r"v1 \(live\).* 300 .*\nv2 .* 360 ", run(f"models list {store_option}"))
    assert "no intact version before v1" in run(f"models rollback {store_option}", fails=True)
    write_daily_file(deployment, route_model, 2)
    record = deployment.retrain()
    assert (record["version"], record["trips"], record["new_trips"]) == ("v3", 420, 120)
    output = run(f"models show v2 {store_option}")
    assert all(text in output for text in ("Model v2", "checksum", "a left turn"))


def test_the_same_trips_and_seed_give_the_same_model(first_deployment, tmp_path):
    deployment = Deployment(tmp_path).configure()
    fixes = pl.read_csv(first_deployment.inbox / "0.csv")
    fixes.reverse().write_csv(deployment.inbox / "other-name.csv")
    deployment.retrain()
    expected_checksum = first_deployment.store.describe("v1")["checksum"]
    assert deployment.store.describe("v1")["checksum"] == expected_checksum


def test_the_next_run_repairs_a_corrupt_model_and_corrupt_trips(deployment, route_model):
    store = deployment.store
    store.publish(deployment.load_live_model())
    for path in (store.get_model_path("v2"), *store.directory.glob("trips/*")):
        path.chmod(0o644)
        path.write_bytes(path.read_bytes()[:999])
    write_daily_file(deployment, route_model, 2)
    record = deployment.retrain()
    assert (record["live"], record["version"], record["trips"]) == ("v1", "v3", 360)


def test_two_jobs_never_write_one_store(deployment):
    with deployment.store.lock_for_writing(), pytest.raises(InputError, match="another job"):
        deployment.retrain()


def test_the_store_holds_no_id_and_no_column_that_was_not_named(deployment):
    directory = deployment.store.directory
    content = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
    assert [text for text in (b"cab-1", b"trip-0", b"C-4711", b"customer") if text in content] == []
    for name in ("trips", "training-sets"):
        assert not (directory / name).stat().st_mode & 0o077


def test_after_an_erasure_the_model_is_as_if_the_driver_had_never_driven(deployment, run):
    assert "Erased 15 trips" in run(f"erase --store {deployment.store_location} --driver CAB-3")
    assert deployment.store.versions() == ["v2"]
    assert compute_driver_key("cab-3") not in deployment.read_catalog()["driver"]

    reference = Deployment(deployment.directory / "reference").configure()
    fixes = pl.read_csv(deployment.inbox / "0.csv")
    fixes.filter(pl.col("driver") != "cab-3").write_csv(reference.inbox / "0.csv")
    reference.retrain()
    model = deployment.load_live_model()
    expected_model = reference.load_live_model()
    np.testing.assert_equal(
        model.route_choice.classes[0].component.costs,
        expected_model.route_choice.classes[0].component.costs,
    )
    np.testing.assert_equal(
        asdict(model.destination_model.prior), asdict(expected_model.destination_model.prior)
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("windows_days = 3", "windows_days: no such setting"),
        ("keep_versions = 0", "keep_versions: Input should be greater"),
        ("[reading]\ncontxt = ['a']", "reading.contxt: no such setting"),
        ("cron_time_zone = 'Lisbon'", "cron_time_zone"),
        ("seed: 3", "not valid TOML.*line 4"),
    ],
)
def test_an_error_in_the_config_is_named(tmp_path, line, cause):
    with pytest.raises(InputError, match=rf"routecast\.toml: {cause}"):
        Settings.load(Deployment(tmp_path).configure(line).config)


def test_flags_override_the_environment_which_overrides_the_file(tmp_path, monkeypatch):
    config = Deployment(tmp_path).configure("port = 1", "workers = 1", "seed = 1").config
    monkeypatch.setenv("ROUTECAST_PORT", "2")
    monkeypatch.setenv("ROUTECAST_WORKERS", "2")
    settings = Settings.load(config, port=3, workers=None)
    assert (settings.port, settings.workers, settings.seed) == (3, 2, 1)
    assert settings.store == f"{tmp_path}/models"
