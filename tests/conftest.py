import shlex
import sys

import pytest

import routecast
from irl_core.network.readers.load import load_network
from routecast.cli import main
from routecast.workflows.simulate import get_demo_map_path


def pytest_addoption(parser):
    parser.addoption(
        "--full",
        action="store_true",
        help="run the slow checks, and the fault-injection tests at full size",
    )


@pytest.fixture(scope="session")
def full(request):
    return request.config.getoption("--full")


@pytest.fixture(scope="session")
def town():
    """The network of the demo's fictional town."""
    return load_network(get_demo_map_path())


@pytest.fixture(scope="session")
def town_store(town, tmp_path_factory):
    """A store with one version, trained on 500 simulated trips. Copy it before writing to it."""
    trips = routecast.simulate(town, 500, seed=1)
    return routecast.train(town, trips, tmp_path_factory.mktemp("store")).store


@pytest.fixture(scope="session")
def town_model(town_store):
    return town_store.load("v1")


@pytest.fixture
def short_mlp_training(full, monkeypatch):
    """For tests that do not depend on the accuracy of destinations."""
    if not full:
        monkeypatch.setattr("irl_core.training.destination_mlp._MIN_STEPS", 5)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command line in `tmp_path`. Return its output or, if it `fails`, its error message."""
    monkeypatch.chdir(tmp_path)

    def run_command_line(command_line, fails=False, status=0):
        monkeypatch.setattr(sys, "argv", ["routecast", *shlex.split(command_line)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr().out
        exit_code = exit_info.value.code
        if fails:
            assert isinstance(exit_code, str), output
            return exit_code
        assert (exit_code or 0) == status, (exit_code, output)
        return output

    return run_command_line
