"""A store that `retrain` and `erase` wrote in format 1, on the tiny map.

Four files of `build_trips(day, 12)` were delivered over three runs. `0.csv` was deleted after the
first, and a driver whose id is in normal form D was erased after the second.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import routecast
from routecast.storage.trip_store import TripStore
from tests.support.deployment import Deployment, build_trips

STORE = Path(__file__).parents[1] / "stores/format-1-retrained"


@pytest.fixture
def deployment(tmp_path):
    shutil.copytree(STORE, tmp_path / "models")
    return Deployment(tmp_path).configure_tiny()


def test_it_gives_the_same_likelihoods_and_opens_without_being_modified(deployment):
    model = routecast.load(deployment.store)
    for expected in json.loads(STORE.with_suffix(".json").read_text()):
        reply = model.likelihood(segments=expected["segments"])
        assert reply["log_probability"] == pytest.approx(expected["log_probability"], rel=1e-4)
    sources = deployment.load_live_model().sources
    assert TripStore(deployment.store).load_training_trips(sources).trip_count == 48
    assert routecast.list_trips(deployment.store)["trips"] == 48
    assert not (deployment.store.directory / "trips.json").exists()


def test_it_retrains_with_all_its_trips_and_keeps_its_erasure(deployment):
    record = deployment.retrain()
    assert (record["version"], record["trips"], record["new_trips"]) == ("v5", 48, 0)
    assert deployment.load_live_model().metadata.privacy.filter == "applied"
    assert deployment.retrain()["outcome"] == "nothing new"


def test_redelivered_and_corrected_trips_are_not_doubled(deployment, instant_training):
    corrected_trips = build_trips(2, 12)
    corrected_trips[0] = replace(corrected_trips[0], seed=5)
    deployment.deliver("1.csv", build_trips(1, 12) + build_trips(9, 3, driver="João"))
    deployment.deliver("2.csv", corrected_trips)
    assert deployment.retrain()["trips"] == 48


def test_its_drivers_can_be_erased(deployment, instant_training):
    assert routecast.erase(deployment.store, "CAB-1") == {"erased_trips": 12, "version": "v5"}
    assert len(list(deployment.store.directory.glob("trips/*"))) == 1
    assert deployment.count_trained_trips() == 36


def test_another_driver_who_leaves_with_a_stored_trip_does_not_replace_it(
    deployment, instant_training
):
    stored_trip = build_trips(0)[0]
    deployment.deliver("4.csv", [replace(stored_trip, trip_id="x", driver="van", seed=7)])
    assert deployment.retrain()["trips"] == 49
