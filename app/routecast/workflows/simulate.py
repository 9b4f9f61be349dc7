"""Simulated trips from known costs."""

from pathlib import Path
from typing import Any

import numpy as np

from irl_core.models.route_choice.mixture import RouteModel
from irl_core.network.network import Network
from irl_core.simulation import TRUE_WEIGHTS, Simulation, simulate_fleet
from irl_core.training.fitter import Fitter
from irl_core.utils.progress import ignore_progress


def build_reference_model(network: Network, **weights: float) -> RouteModel:
    """Return the model that simulated drivers follow. `weights` override its feature weights."""
    fitter = Fitter.from_network(network, ignore_progress)
    component = fitter.build_prior_class(TRUE_WEIGHTS | weights).component
    return RouteModel(network, fitter.symbolic, (component,))


def simulate_trips(network: Network, trip_count: int, seed: int, **options: Any) -> Simulation:
    """Draw trips from the reference model. `options` go to `simulate_fleet`."""
    rng = np.random.default_rng(seed)
    return simulate_fleet(build_reference_model(network), trip_count, rng, **options)


def get_demo_map_path() -> Path:
    """Return the fictional town's map: in the installed package, or in a checkout's `data`."""
    packaged_path = Path(__file__).parents[1] / "town.osm"
    if packaged_path.exists():
        return packaged_path
    return Path(__file__).parents[3] / "data" / "town.osm"
