import json
import mmap
import os
import shutil
import zipfile

import numpy as np
import pytest

from irl_core.errors import InputError, NoModelError
from irl_core.models.schema import save_model
from irl_core.network.schema import read_network
from routecast.report import write_report
from routecast.storage.model_store import Store


@pytest.fixture
def store(town_store, tmp_path):
    return Store(shutil.copytree(town_store.directory, tmp_path / "store"))


def test_a_model_round_trips_and_is_memory_mapped(store, town_model, tmp_path):
    model = store.load(store.get_live_version())
    assert model.record == town_model.record
    assert model.config == town_model.config
    assert isinstance(
        model.route_choice.base_model.components[0].shortest_path_factors.up.base.base.obj,
        mmap.mmap,
    )
    save_model(model, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == (store.directory / "v1.model").read_bytes()


def test_numpy_opens_a_model_without_pickle(store):
    with np.load(store.directory / "v1.model", allow_pickle=False) as arrays:
        assert json.loads(arrays["manifest.json"])["format"] == 2
        assert np.array_equal(
            arrays["network/segments/length"], store.load("v1").network.segments.length
        )
        assert {arrays[name].dtype.kind for name in arrays if name != "manifest.json"} <= set("iuf")


def test_publishing_adds_a_version_and_leaves_the_old_one(store, town_model):
    old_content = (store.directory / "v1.model").read_bytes()
    (store.directory / ".v2.model.abcd.draft").write_text("left by a killed run")
    assert store.publish(town_model, write_report) == store.get_live_version() == "v2"
    assert (store.directory / "v1.model").read_bytes() == old_content
    assert not (store.directory / "v2.model").stat().st_mode & 0o222
    assert sorted(path.name for path in store.directory.glob("[!.]*")) == [
        "live.json",
        "training-sets",
        "trips",
        "trips.json",
        "v1.html",
        "v1.model",
        "v2.html",
        "v2.model",
        "versions.json",
    ]
    assert not list(store.directory.glob("*.draft"))


def test_a_failed_write_leaves_the_store_as_it_was(store, town_model, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    store.load("v1")
    expected_paths = sorted(store.directory.iterdir())
    monkeypatch.setattr(np, "save", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        store.publish(town_model)
    assert sorted(store.directory.iterdir()) == expected_paths
    assert store.get_live_version() == "v1"


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[:-500],
        lambda data: data[:40_000] + b"\1\2\3" + data[40_003:],
        lambda _: b"",
    ],
)
def test_corruption_is_detected(store, corrupt):
    path = store.directory / "v1.model"
    path.chmod(0o644)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=r"v1\.model: damaged"):
        store.load("v1")


def test_files_of_another_kind_or_a_newer_format_are_named(store):
    with pytest.raises(InputError, match="holds a model, not a routecast network"):
        read_network(store.directory / "v1.model")
    with zipfile.ZipFile(store.directory / "v2.model", "w") as archive:
        archive.writestr("manifest.json", json.dumps({"format": 99, "kind": "Model"}))
    with pytest.raises(InputError, match=r"format 99.*upgrade"):
        store.load("v2")


def test_missing_empty_and_broken_stores_are_told_apart(tmp_path):
    with pytest.raises(InputError, match="no such store"):
        Store(tmp_path / "typo").get_live_version()
    with pytest.raises(NoModelError):
        Store(tmp_path).get_live_version()
    (tmp_path / "live.json").write_text('{"format": 1, "version": "../elsewhere"}')
    with pytest.raises(InputError, match="damaged"):
        Store(tmp_path).get_live_version()


def test_a_version_number_is_not_reissued_after_a_rollback_and_a_prune(store, town_model):
    assert store.publish(town_model) == "v2"
    store.roll_back()
    store.prune(keep=1)
    assert store.versions() == ["v1"]
    assert store.publish(town_model) == "v3"


def test_a_read_only_store_without_a_cache_entry_uses_the_fallback(store, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: mode == os.R_OK and path.exists())
    fallback_directory = tmp_path / "cache"
    reader = Store.at(store.directory, fallback_cache_directory=fallback_directory)
    reader.load("v1")
    assert not fallback_directory.exists()
    store.clear_cache()
    reader.load("v1")
    assert len(list(fallback_directory.glob("v1-*.cache"))) == 1
