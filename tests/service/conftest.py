import logging
import shutil

import pytest

from routecast.serving.examples import build_example_requests
from routecast.storage.model_store import Store
from tests.support.service_client import create_client


@pytest.fixture(autouse=True)
def restore_logging():
    """`serve` replaces the root logger's handlers and level, which must not affect later tests."""
    root_logger = logging.getLogger()
    handlers = root_logger.handlers.copy()
    level = root_logger.level
    yield
    root_logger.handlers = handlers
    root_logger.setLevel(level)


@pytest.fixture(scope="module")
def client(town_store):
    with create_client(town_store.directory) as client:
        yield client


@pytest.fixture(scope="session")
def example_bodies(town_model):
    return build_example_requests(town_model)


@pytest.fixture
def store_copy(town_store, tmp_path, monkeypatch):
    """A writable copy of the town's store. Backups of closures outside it stay in `tmp_path`."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return Store(shutil.copytree(town_store.directory, tmp_path / "store"))
