"""Switching between the versions of a store."""

from dataclasses import replace

from routecast.service.reloader import ModelReloader
from routecast.serving.predictor import Predictor
from routecast.settings import Settings
from routecast.storage.model_store import Store
from tests.support.service_client import create_client, read_gauge
from tests.support.service_process import wait_until


def test_corrupt_version_is_skipped_and_reported_until_it_is_repaired(store_copy, town_model):
    path = store_copy.get_model_path(store_copy.publish(town_model))
    content = path.read_bytes()
    path.chmod(0o644)
    path.write_bytes(content[:-99])
    with create_client(store_copy.directory) as client:
        assert client.get("/readyz").json()["model_version"] == "v1"
        assert read_gauge(client, "routecast_model_damaged") == 1
        path.write_bytes(content)
        wait_until(lambda: client.get("/readyz").json()["model_version"] == "v2")
        assert read_gauge(client, "routecast_model_damaged") == 0


def test_healthy_switch_is_never_reported_as_damage(store_copy, town_model, monkeypatch):
    reloader = ModelReloader(Settings(), store_copy)
    states = []
    monkeypatch.setattr(Predictor, "warm_up", lambda _: states.append(reloader.is_model_damaged))
    reloader.refresh()
    store_copy.publish(town_model)
    reloader.refresh()
    assert reloader.get_predictor().version == "v2"
    assert states == [False, False]


def test_vanished_store_is_reported_while_its_model_is_served(store_copy, tmp_path):
    reloader = ModelReloader(Settings(), store_copy)
    reloader.refresh()
    moved_directory = store_copy.directory.rename(tmp_path / "moved")
    reloader.refresh()
    assert reloader.is_model_damaged
    assert reloader.get_predictor().version == "v1"
    moved_directory.rename(store_copy.directory)
    reloader.refresh()
    assert not reloader.is_model_damaged


def test_empty_store_is_served_once_it_has_a_model(town_model, tmp_path):
    def get_served_version():
        record = client.get("/v1/model").json()
        assert record.get("method") == record.get("model_version")  # never a mix of two versions
        return record.get("model_version")

    with create_client(tmp_path) as client:
        assert client.get("/readyz").status_code == 503
        assert client.get("/v1/model").json()["code"] == "NoModel"
        assert read_gauge(client, "routecast_model_damaged") == 0
        for version in ("v1", "v2"):
            metadata = town_model.metadata.model_copy(update={"method": version})
            Store(tmp_path).publish(replace(town_model, metadata=metadata))
            wait_until(lambda expected=version: get_served_version() == expected)
