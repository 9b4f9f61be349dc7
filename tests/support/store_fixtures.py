"""Fixtures for tests of what a store keeps, which need not wait for real training."""

import uuid
from dataclasses import replace

import fsspec
import pytest

import routecast
from irl_core.models.metadata import PrivacySummary
from routecast.workflows import publish, train
from routecast.workflows.retrain import run
from routecast.workflows.retrain.candidate import Candidate
from routecast.workflows.retrain.validation import GateResult
from tests.support.deployment import Deployment, build_trips


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    deployment = Deployment(tmp_path_factory.mktemp("tiny")).configure_tiny()
    model = routecast.train(deployment.map_path, deployment.deliver("0.csv", build_trips(0)))
    fleet_model = model.store.load(model.version)
    metadata = fleet_model.metadata.model_copy(update={"privacy": PrivacySummary(filter="applied")})
    return replace(fleet_model, metadata=metadata)


@pytest.fixture
def instant_training(tiny_model, monkeypatch):
    """Make every training return `tiny_model`, and every gate pass."""
    for module in (publish, train, run):
        monkeypatch.setattr(module, "train_model", lambda *_: tiny_model)
    candidate = Candidate(tiny_model, GateResult({"trips": 0}, None), is_tuned=True)
    monkeypatch.setattr(run, "train_candidate", lambda *_, **__: candidate)
    monkeypatch.setattr(run, "update_model", lambda model, *_: model)
    monkeypatch.setattr(publish, "write_report", lambda model, version, path, drift: path.touch())


@pytest.fixture
def tiny_deployment(instant_training, tmp_path):
    return Deployment(tmp_path).configure_tiny()


@pytest.fixture(params=["directory", "url"])
def any_deployment(request, instant_training, tmp_path):
    if request.param == "directory":
        yield Deployment(tmp_path).configure_tiny()
        return
    url = f"memory://{uuid.uuid4().hex}"
    yield Deployment(tmp_path, url).configure_tiny()
    fsspec.filesystem("memory").rm(url, recursive=True)
