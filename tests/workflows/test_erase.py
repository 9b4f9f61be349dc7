import json
import shutil
import unicodedata
from dataclasses import replace

import pytest

import routecast
from irl_core.errors import InputError
from irl_core.utils.hashing import hash_text
from routecast.storage.model_store import Store
from tests.support.deployment import build_trips, summarize_trips

OTHER_TRIPS = build_trips(0)
JOAO_NFD = unicodedata.normalize("NFD", "João")


@pytest.fixture
def deployment(tiny_deployment):
    tiny_deployment.deliver("others.csv", OTHER_TRIPS)
    return tiny_deployment


def read_all_bytes(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize(("in_file", "typed"), [("João", JOAO_NFD), (JOAO_NFD, " JOÃO")])
def test_an_id_is_found_in_any_letter_case_and_normal_form(deployment, in_file, typed):
    deployment.deliver("1.csv", build_trips(1, 3, driver=in_file))
    deployment.retrain()
    assert routecast.erase(deployment.store, typed) == {"erased_trips": 3, "version": "v2"}
    assert deployment.list_stored_trips() == summarize_trips(OTHER_TRIPS)


@pytest.mark.parametrize("format_1_spelling", [JOAO_NFD.casefold(), r"jo\xe3o", "joão"])
def test_an_id_that_a_format_1_store_erased_stays_erased(deployment, format_1_spelling):
    deployment.store.write_json("erased.json", {"drivers": [hash_text(format_1_spelling)]})
    deployment.deliver("1.csv", build_trips(1, 3, driver="João"))
    assert deployment.retrain()["trips"] == len(OTHER_TRIPS)


def test_a_driver_named_by_a_directory_is_erased_from_every_file(deployment):
    deployment.deliver("driver_id=ana-b/0.csv", build_trips(1, 3), omitted_columns=["driver_id"])
    deployment.retrain()
    deployment.deliver("2.csv", build_trips(2))
    deployment.retrain()
    directory = deployment.store.directory
    assert b"ana-b" in read_all_bytes(directory)
    assert routecast.erase(directory, "Ana-B")["erased_trips"] == 3
    assert sorted(path.name for path in directory.glob("v[0-9]*")) == ["v3.html", "v3.model"]
    assert not list(directory.glob(".cache/v[12]-*"))
    assert len(list(directory.glob("training-sets/*"))) == 1

    deployment.deliver("driver_id=ana-b/1.csv", build_trips(3, 3), omitted_columns=["driver_id"])
    assert deployment.retrain()["outcome"] == "nothing new"
    assert b"ana-b" not in read_all_bytes(directory)


@pytest.mark.parametrize("order", ["copy first", "copy last", "copy after the erasure"])
@pytest.mark.parametrize("omitted_columns", [["driver_id"], ["driver_id", "time"]])
def test_copies_without_the_id_are_erased_too(deployment, order, omitted_columns):
    trips = build_trips(1, 3, driver="ana")
    copies = [replace(trip, trip_id=f"copy-{trip.trip_id}") for trip in trips]
    if order == "copy first":
        deployment.deliver("copy.csv", copies, omitted_columns)
    deployment.deliver("ana.csv", trips)
    deployment.retrain()
    if order == "copy last":
        deployment.deliver("copy.csv", copies, omitted_columns)
        deployment.retrain()
    routecast.erase(deployment.store, "ana")
    if order == "copy after the erasure":
        deployment.deliver("copy.csv", copies, omitted_columns)
    assert deployment.retrain()["outcome"] == "nothing new"
    assert deployment.list_stored_trips() == summarize_trips(OTHER_TRIPS)


def test_train_keeps_the_driver_of_a_trip_that_it_also_reads_without_one(deployment):
    trips = build_trips(1, 3, driver="ana")
    deployment.deliver("a.csv", trips, omitted_columns=["driver_id"])
    deployment.deliver("b.csv", trips)
    deployment.deliver("c.csv", trips, omitted_columns=["driver_id"])
    routecast.train(deployment.map_path, deployment.inbox, deployment.store)
    assert routecast.erase(deployment.store, "ana")["erased_trips"] == 3


def test_an_id_that_matches_nothing_fails_and_is_still_excluded(deployment, run):
    deployment.retrain()
    erase = f"erase --store {deployment.store_location} --driver"
    assert "check its spelling" in run(f"{erase} ana", fails=True)
    assert deployment.store.versions() == ["v1"]
    deployment.deliver("1.csv", build_trips(1, driver="ana"))
    assert deployment.retrain()["outcome"] == "nothing new"
    assert "Erased 2 trips" in run(f"{erase} cab-1")
    assert "it was erased before" in run(f"{erase} cab-1", fails=True)
    assert "no such store" in run("erase --store typo --driver ana", fails=True)


def test_versions_that_learned_from_withdrawn_trips_are_deleted(deployment):
    source = deployment.deliver("1.csv", build_trips(1, 3, driver="ana"))
    deployment.retrain()
    routecast.remove_trips(deployment.store, source=source)
    assert routecast.erase(deployment.store, "ana") == {"erased_trips": 0, "version": "v3"}
    assert deployment.store.versions() == ["v3"]


def test_a_corrupt_trips_file_makes_the_erasure_fail_until_it_is_deleted(deployment):
    deployment.retrain()
    [batch_path] = deployment.store.directory.glob("trips/*")
    corrupt_path = batch_path.with_name("batch-0.trips")
    corrupt_path.write_bytes(batch_path.read_bytes()[:500])
    with pytest.raises(InputError, match=r"batch-0\.trips: damaged.*restore this file"):
        routecast.erase(deployment.store, "cab-1")
    corrupt_path.unlink()
    assert routecast.erase(deployment.store, "cab-1") == {"erased_trips": 2, "version": "v2"}


@pytest.mark.parametrize("failing_method", ["publish", "delete"])
@pytest.mark.parametrize("next_command", ["erase", "retrain"])
def test_the_next_writer_completes_an_interrupted_erasure(
    any_deployment, monkeypatch, failing_method, next_command
):
    def interrupt(*_):
        raise KeyboardInterrupt

    any_deployment.deliver("0.csv", OTHER_TRIPS)
    any_deployment.retrain()
    with monkeypatch.context() as patch:
        patch.setattr(Store, failing_method, interrupt)
        with pytest.raises(KeyboardInterrupt):
            routecast.erase(any_deployment.store, "cab-1")
    if next_command == "erase":
        summary = routecast.erase(any_deployment.store, "cab-1")
    else:
        summary = any_deployment.retrain()["erasure"]
    assert summary["erased_trips"] == 2
    assert any_deployment.store.versions() == [summary["version"]]
    assert any_deployment.count_trained_trips() == 6


def test_an_emptied_store_never_reissues_a_version_number(tiny_deployment, run):
    tiny_deployment.deliver("0.csv", build_trips(0, driver="ana"))
    tiny_deployment.retrain()
    output = run(f"erase --store {tiny_deployment.store_location} --driver ana --json")
    assert json.loads(output) == {"erased_trips": 8, "emptied": True}
    assert tiny_deployment.store.versions() == []
    shutil.rmtree(tiny_deployment.store.directory / "runs")
    tiny_deployment.deliver("1.csv", build_trips(1))
    assert tiny_deployment.retrain()["version"] == "v2"
