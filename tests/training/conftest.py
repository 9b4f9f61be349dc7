import pytest

from routecast.workflows.simulate import build_reference_model


@pytest.fixture(scope="session")
def reference_model(town):
    """The true costs of the simulated drivers in the town."""
    return build_reference_model(town)
