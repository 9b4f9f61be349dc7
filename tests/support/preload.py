"""Imported by the fork server, so that each forked run finds its modules and kernels loaded."""

import routecast.api.operations
import routecast.workflows.retrain.run  # noqa: F401
from irl_core.network.readers.load import load_network
from routecast.workflows.simulate import get_demo_map_path, simulate_trips
from tests.support.fleets import train_on_trips

town = load_network(get_demo_map_path())
train_on_trips(town, simulate_trips(town, 10, seed=0).trips)
