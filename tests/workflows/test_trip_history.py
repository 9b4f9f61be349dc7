"""Trips belong to the store: what happens to their files neither loses nor doubles them."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import routecast
from irl_core.errors import InputError
from routecast.workflows.retrain.window import compute_window_start
from tests.support.deployment import (
    DAY_S,
    FIRST_DAY_S,
    build_trips,
    summarize_trips,
    write_tiny_map,
)


def test_an_export_that_is_overwritten_and_reuses_ids_accumulates(any_deployment):
    for day in range(3):
        any_deployment.deliver("export.csv", build_trips(day))
        assert any_deployment.retrain()["outcome"] == "published"
        assert any_deployment.count_trained_trips() == 8 * (day + 1)
    assert any_deployment.retrain()["outcome"] == "nothing new"


def test_trips_without_a_departure_are_kept_and_told_apart(tiny_deployment):
    for day in range(2):
        tiny_deployment.deliver("export.csv", build_trips(day, departure_s=None))
        tiny_deployment.retrain()
    corrected_trips = build_trips(1, departure_s=None)
    corrected_trips[3] = replace(corrected_trips[3], seed=77)
    tiny_deployment.deliver("export.csv", corrected_trips)
    assert tiny_deployment.retrain()["outcome"] == "published"
    assert tiny_deployment.count_trained_trips() == 16


@pytest.mark.parametrize("departure", [{}, {"departure_s": None}])
@pytest.mark.parametrize("order", ["whole first", "half first"])
def test_a_half_written_file_neither_loses_nor_shortens_a_trip(tiny_deployment, order, departure):
    trips = build_trips(0, **departure)
    versions = [trips, [*trips[:3], replace(trips[3], fix_limit=7)]]
    for version in versions if order == "whole first" else reversed(versions):
        tiny_deployment.deliver("export.csv", version)
        tiny_deployment.retrain()
    assert tiny_deployment.list_stored_trips() == summarize_trips(trips)


@pytest.mark.parametrize("file_name", ["0.csv", "corrections.csv"])
@pytest.mark.parametrize(
    "correction",
    [
        {"seed": 70},
        {"seed": 70, "fix_limit": 7},
        {"departure_s": FIRST_DAY_S + 3600},
        {"departure_s": FIRST_DAY_S + 200, "seed": 70},
        {"driver": "cab-9"},
        {"weather": "rain"},
        {"trip_id": "renumbered"},
    ],
)
def test_a_corrected_trip_replaces_its_earlier_version(tiny_deployment, file_name, correction):
    tiny_deployment.configure_tiny("[reading]", "context = ['weather']")
    trips = build_trips(0)
    tiny_deployment.deliver("0.csv", trips)
    tiny_deployment.retrain()
    trips[2] = replace(trips[2], **correction)
    tiny_deployment.deliver(file_name, trips if file_name == "0.csv" else [trips[2]])
    expected_outcome = "nothing new" if "trip_id" in correction else "published"
    assert tiny_deployment.retrain()["outcome"] == expected_outcome
    assert tiny_deployment.list_stored_trips() == summarize_trips(trips)


def test_files_of_different_vehicles_may_share_ids_and_departures(tiny_deployment):
    for index in range(3):
        trips = [
            replace(trip, seed=trip.seed + 100 * index, driver=f"van-{index}")
            for trip in build_trips(0)
        ]
        tiny_deployment.deliver(f"van-{index}.csv", trips)
    assert tiny_deployment.retrain()["trips"] == 24


def test_train_and_retrain_share_one_history(any_deployment):
    deployment = any_deployment
    first_source = deployment.deliver("0.csv", build_trips(0))
    routecast.train(deployment.map_path, first_source, deployment.store_location)
    assert deployment.retrain()["outcome"] == "nothing new"
    deployment.delete("0.csv")
    deployment.deliver("renamed.csv", build_trips(0))
    deployment.deliver("1.csv", build_trips(1))
    assert deployment.retrain()["trips"] == 16
    last_source = deployment.deliver("2.csv", build_trips(2))
    routecast.train(deployment.map_path, last_source, deployment.store_location)
    assert deployment.count_trained_trips() == 24
    rows = routecast.list_trips(deployment.store_location)["sources"]
    assert [(row["source"], row["day"], row["trips"]) for row in rows] == [
        (deployment.get_source("1.csv"), "2024-03-02", 8),
        (last_source, "2024-03-03", 8),
        (deployment.get_source("renamed.csv"), "2024-03-01", 8),
    ]


def test_reading_files_again_neither_reverts_a_correction_nor_doubles_a_trip(tiny_deployment):
    trips = build_trips(0)
    tiny_deployment.deliver("0.csv", trips)
    tiny_deployment.retrain()
    trips[0] = replace(trips[0], driver="cab-9")
    tiny_deployment.deliver("correction.csv", trips[:1])
    tiny_deployment.retrain()
    tiny_deployment.delete("correction.csv")
    record = tiny_deployment.configure_tiny("[reading]", "gap_seconds = 900").retrain()
    assert list(record["files"]) == [tiny_deployment.get_source("0.csv")]
    assert tiny_deployment.list_stored_trips() == summarize_trips(trips)


def test_read_options_that_split_trips_differently_double_nothing(tiny_deployment):
    first_leg = build_trips(0)[0]
    second_leg = replace(first_leg, departure_s=first_leg.departure_s + 500, seed=4)
    tiny_deployment.deliver("log.csv", [first_leg, second_leg], omitted_columns=["trip_id"])
    for gap_seconds, expected_count in ((200, 2), (900, 1), (200, 2)):
        tiny_deployment.configure_tiny(
            "[reading]", f"gap_seconds = {gap_seconds}", "stop_seconds = 900"
        )
        tiny_deployment.retrain()
        assert len(tiny_deployment.list_stored_trips()) == expected_count


def test_a_partitioned_table_matches_only_its_new_trips_and_survives_a_bad_part(tiny_deployment):
    tiny_deployment.deliver("day=0/part-0.csv", build_trips(0))
    tiny_deployment.retrain()
    source = tiny_deployment.deliver("day=1/part-0.csv", build_trips(1, trip_count=5))
    assert tiny_deployment.retrain()["files"][source]["trips"]["used"] == 5
    tiny_deployment.deliver("day=2/part-0.csv", build_trips(2))
    (tiny_deployment.inbox / "day=2/part-1.csv").write_text("not,a\ntrip,file\n")
    record = tiny_deployment.retrain()
    assert record["trips"] == 21
    assert list(record["set_aside"]) == [tiny_deployment.get_source("day=2/part-1.csv")]


@pytest.mark.parametrize("map_state", ["cut", "missing"])
def test_a_night_with_a_bad_map_loses_no_trip_and_no_route(tiny_deployment, map_state):
    tiny_deployment.deliver("export.csv", build_trips(0))
    tiny_deployment.retrain()
    lengths = sorted(tiny_deployment.read_catalog()["length_m"])
    tiny_deployment.map_path.unlink()
    if map_state == "cut":
        write_tiny_map(tiny_deployment.map_path, ways=["abc", "ad"])
    tiny_deployment.deliver("export.csv", build_trips(7))
    assert tiny_deployment.retrain()["outcome"] == ("rejected" if map_state == "cut" else "failed")
    tiny_deployment.delete("export.csv")
    assert tiny_deployment.configure_tiny().retrain()["trips"] == 16
    assert sorted(tiny_deployment.read_catalog()["length_m"]) == sorted(2 * lengths)


def test_a_forced_cut_map_keeps_the_whole_routes(tiny_deployment):
    tiny_deployment.deliver("0.csv", build_trips(0))
    tiny_deployment.retrain()
    expected_lengths = sorted(tiny_deployment.read_catalog()["length_m"])
    write_tiny_map(tiny_deployment.map_path, ways=["abc", "def", "ad", "be"])
    assert tiny_deployment.retrain(force=True)["outcome"] == "published"
    assert sorted(tiny_deployment.read_catalog()["length_m"]) == expected_lengths


def test_stored_trips_depend_on_no_model_version(tiny_deployment):
    tiny_deployment.deliver("0.csv", build_trips(0))
    tiny_deployment.retrain()
    tiny_deployment.delete("0.csv")
    tiny_deployment.store.get_model_path("v1").unlink()
    record = tiny_deployment.retrain()
    assert (record["version"], record["trips"]) == ("v2", 8)


def test_a_corrupt_batch_is_reported_and_merged_once_restored(tiny_deployment):
    tiny_deployment.deliver("export.csv", build_trips(0))
    tiny_deployment.retrain()
    [batch_path] = (tiny_deployment.store.directory / "trips").iterdir()
    backup = batch_path.read_bytes()
    batch_path.write_bytes(backup[:500])
    tiny_deployment.deliver("export.csv", build_trips(1))
    assert batch_path.name in tiny_deployment.retrain()["damaged"][0]
    batch_path.write_bytes(backup)
    tiny_deployment.deliver("export.csv", build_trips(2))
    assert tiny_deployment.retrain()["trips"] == 24


def test_trips_dated_far_ahead_do_not_move_the_window_until_they_prove_right(tiny_deployment):
    tiny_deployment.configure_tiny("window_days = 30")
    tiny_deployment.deliver("0.csv", build_trips(0, 20) + build_trips(100, 2))
    assert tiny_deployment.retrain()["trips"] == 22
    tiny_deployment.deliver("0.csv", build_trips(1, 4))
    assert tiny_deployment.retrain()["trips"] == 26
    tiny_deployment.deliver("0.csv", build_trips(99, 20))
    assert tiny_deployment.retrain()["trips"] == 22
    assert tiny_deployment.list_stored_trips() == summarize_trips(
        build_trips(99, 20) + build_trips(100, 2)
    )


@pytest.mark.parametrize(
    ("days", "expected_end_day"),
    [
        ([*range(1, 701)] * 3, 700),
        ([*range(1, 401), *[500] * 5], 400),
        ([*range(1, 401), *range(420, 520, 20)], 400),
        ([*range(1, 401), *[5000] * 900], 400),
    ],
)
def test_the_window_ends_at_the_newest_credible_departure(days, expected_end_day):
    start = compute_window_start(np.array([0, *days]) * DAY_S, 365, now=1000 * DAY_S)
    assert start == (expected_end_day - 365) * DAY_S


def test_a_model_of_under_half_the_trips_needs_force_and_its_rejection_deletes_nothing(
    tiny_deployment, run
):
    for day in range(3):
        tiny_deployment.deliver(f"{day}.csv", build_trips(7 * day))
    tiny_deployment.retrain()
    command = f"retrain --config {tiny_deployment.configure_tiny('window_days = 2').config}"
    assert "under half of the 24 of v1" in run(command, status=3)
    assert len(tiny_deployment.list_stored_trips()) == 24
    assert "Published: v2" in run(f"{command} --force")
    assert tiny_deployment.list_stored_trips() == summarize_trips(build_trips(14))


def test_train_obeys_the_half_rule(tiny_deployment):
    tiny_deployment.deliver("0.csv", build_trips(0))
    tiny_deployment.retrain()
    shutil.rmtree(tiny_deployment.store.directory / "trips")
    source = tiny_deployment.deliver("1.csv", build_trips(1, trip_count=3))
    arguments = tiny_deployment.map_path, source, tiny_deployment.store_location
    with pytest.raises(InputError, match="under half"):
        routecast.train(*arguments)
    assert routecast.train(*arguments, force=True).version == "v2"


def test_withdrawn_trips_stay_out_while_their_file_is_unchanged(tiny_deployment, run):
    tiny_deployment.deliver("0.csv", build_trips(0) + build_trips(1))
    source = tiny_deployment.deliver("2.csv", build_trips(2))
    tiny_deployment.retrain()
    remove = f"trips remove --store {tiny_deployment.store_location}"
    assert "Removed 8 trips.\nPublished model v2" in run(f"{remove} --source 2.csv")
    summary = json.loads(run(f"{remove} --from 2024-03-02 --to 2024-03-02 --json"))
    assert summary == {"removed_trips": 8, "version": "v3"}
    assert tiny_deployment.configure_tiny("window_days = 99").retrain()["outcome"] == "nothing new"
    listing = run(f"trips list --store {tiny_deployment.store_location}")
    assert listing.splitlines()[1].split()[1:] == ["2024-03-01", "8", "0"]

    arguments = tiny_deployment.map_path, source, tiny_deployment.store_location
    with pytest.raises(InputError, match="withdrawn"):
        routecast.train(*arguments)
    routecast.train(*arguments, force=True)
    assert tiny_deployment.count_trained_trips() == 16

    assert "name the trips to remove" in run(remove, fails=True)
    assert "holds no such trip" in run(f"{remove} --source other.csv", fails=True)
    assert "write it like 2024-03-31" in run(f"{remove} --to 31/03/2024", fails=True)
    assert "none is live" in run(f"{remove} --from 2024-01-01")


def test_every_run_reports_every_quarantined_file(any_deployment):
    any_deployment.deliver("0.csv", build_trips(0))
    source = any_deployment.deliver("bad.csv", build_trips(1), omitted_columns=["lat"])
    records = [any_deployment.retrain(), any_deployment.retrain()]
    any_deployment.deliver("2.csv", build_trips(2))
    records.append(any_deployment.retrain())
    assert [record["outcome"] for record in records] == ["published", "nothing new", "published"]
    assert [list(record["set_aside"]) for record in records] == [[source]] * 3
    assert "routecast-" not in records[0]["set_aside"][source]
    any_deployment.deliver("bad.csv", build_trips(1))
    assert any_deployment.retrain()["set_aside"] == {}


def test_a_night_rewrites_no_batch_of_unchanged_trips(tiny_deployment):
    tiny_deployment.deliver("0.csv", build_trips(0))
    tiny_deployment.retrain()
    old_batches = set((tiny_deployment.store.directory / "trips").iterdir())
    tiny_deployment.deliver("1.csv", build_trips(1))
    tiny_deployment.retrain()
    assert old_batches < set((tiny_deployment.store.directory / "trips").iterdir())


def test_prematched_trips_that_share_a_route_are_different_trips(tiny_deployment, tiny_model):
    network = tiny_model.network
    turns = network.turns
    turn = np.flatnonzero(np.abs(turns.angle) < 170)[0]
    route = " ".join(network.format_segment_ids(np.array([turns.tail[turn], turns.head[turn]])))
    for day, file_name in ((1, "export.csv"), (2, "export.csv"), (2, "copy.csv")):
        rows = [f"{trip_id},2024-03-0{day} 08:00,{route}\n" for trip_id in range(3)]
        (tiny_deployment.inbox / file_name).write_text("".join(["trip_id,time,segments\n", *rows]))
        tiny_deployment.retrain()
    assert tiny_deployment.count_trained_trips() == 6
