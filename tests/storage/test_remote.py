"""Remote stores and trips, with s3fs against moto on loopback."""

import json
import uuid

import fsspec
import pytest
from moto.server import ThreadedMotoServer

import routecast
from irl_core.errors import InputError
from routecast.storage import mirror
from routecast.storage.model_store import Store
from tests.support.deployment import Deployment, build_trips


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        options = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
        patch.setitem(fsspec.config.conf, "s3", options)
        yield fsspec.filesystem("s3", use_listings_cache=False)
    server.stop()


@pytest.fixture
def deployment(s3, instant_training, tmp_path):
    bucket = uuid.uuid4().hex
    s3.mkdir(bucket)
    for marker in ("inbox/", "models/", "models/trips/"):
        s3.call_s3("put_object", Bucket=bucket, Key=marker, Body=b"")
    deployment = Deployment(tmp_path, f"s3://{bucket}").configure_tiny()
    deployment.deliver("0.csv", build_trips(0))
    assert deployment.retrain()["version"] == "v1"
    return deployment


@pytest.fixture
def downloads(s3, monkeypatch):
    """The base names of the files that are downloaded."""
    names = []
    get_file = type(s3)._get_file

    async def record_download(self, remote_path, *arguments, **keywords):
        names.append(remote_path.rpartition("/")[2])
        return await get_file(self, remote_path, *arguments, **keywords)

    monkeypatch.setattr(type(s3), "_get_file", record_download)
    type(s3).clear_instance_cache()
    yield names
    type(s3).clear_instance_cache()


def test_each_command_downloads_only_what_it_needs(s3, deployment, downloads, run):
    s3.pipe_file(deployment.get_source("notes.pdf"), b"no trips")
    deployment.deliver("driver_id=ana/1.csv", build_trips(1), omitted_columns=["driver_id"])
    assert deployment.retrain()["trips"] == 16
    assert [name for name in downloads if name.endswith((".csv", ".pdf", ".html"))] == ["1.csv"]

    downloads.clear()
    assert deployment.retrain()["outcome"] == "nothing new"
    assert [name for name in downloads if not name.endswith(".json")] == ["v2.model"]

    downloads.clear()
    listing = json.loads(run(f"models list --store {deployment.store_location} --json"))
    assert [row["trips"] for row in listing["versions"]] == [8, 16]
    assert downloads == ["live.json"]

    downloads.clear()
    routecast.load(deployment.store_location)
    assert downloads == ["live.json", "v2.model"]
    assert routecast.erase(deployment.store_location, "ana")["erased_trips"] == 8


def test_a_mistyped_bucket_is_not_created(s3, deployment):
    with pytest.raises(InputError, match="s3://typo/models: no such bucket"):
        routecast.train(deployment.map_path, deployment.get_source("0.csv"), "s3://typo/models")
    assert not s3.exists("typo")
    with pytest.raises(InputError, match="no such file"):
        routecast.train(deployment.map_path, deployment.get_source("typo"))


@pytest.mark.parametrize("stage", ["Matching new files", "Publishing"])
def test_a_run_that_overlaps_an_erasure_fails_rather_than_undo_it(deployment, stage):
    def erase_meanwhile(event):
        if event.stage == stage:
            routecast.erase(deployment.store_location, "cab-1")

    deployment.deliver("1.csv", build_trips(1))
    record = deployment.retrain(erase_meanwhile)
    assert record["outcome"] == "failed"
    assert "another job wrote to this store" in record["reason"]
    assert deployment.store.versions() == ["v2"]
    deployment.retrain()
    assert deployment.count_trained_trips() == 12


def test_the_lease_of_a_killed_writer_expires(s3, deployment, monkeypatch):
    monkeypatch.setattr(mirror, "_LEASE_TIMEOUT_S", 0.1)
    s3.pipe_file(f"{deployment.store_location}/.lease", b"token")
    deployment.deliver("1.csv", build_trips(1))
    assert deployment.retrain()["version"] == "v2"
    assert not s3.exists(f"{deployment.store_location}/.lease")


def test_a_service_copy_follows_the_live_version_and_outlasts_a_vanished_store(s3, deployment):
    s3.pipe_file(f"{deployment.store_location}/closures.csv", b"way\n1\n")
    store = Store.at(deployment.store_location, live_only=True)
    store.load_live()
    routecast.erase(deployment.store_location, "cab-1")
    store.mirror.pull(live_only=True)
    expected_names = ["closures.csv", "live.json", "v2.model"]
    assert sorted(path.name for path in store.directory.iterdir()) == expected_names

    for path in s3.find(deployment.store_location):
        s3.rm_file(path)
    with pytest.raises(InputError, match="vanished"):
        store.mirror.pull(live_only=True)
    assert sorted(path.name for path in store.directory.iterdir()) == expected_names
    store.close()
    assert not store.directory.exists()


def test_trips_at_a_file_url_are_readable_only_by_their_owner(tiny_deployment, tmp_path):
    source = tiny_deployment.deliver("0.csv", build_trips(0))
    routecast.train(tiny_deployment.map_path, f"file://{source}", f"file://{tmp_path}/remote")
    assert not (tmp_path / "remote/trips").stat().st_mode & 0o077
