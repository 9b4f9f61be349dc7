"""Simulated fleets, as trips, demonstrations and files."""

from dataclasses import replace

import numpy as np
import polars as pl

from irl_core.models.metadata import TrainingConfig
from irl_core.models.route_choice.mixture import RouteModel, factorise_component
from irl_core.network.features import Costs
from irl_core.simulation import simulate_fleet
from irl_core.tables.ingest_stats import IngestStats
from irl_core.training.pipeline import train_model
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import compute_offsets, compute_row_indices
from irl_core.utils.progress import ignore_progress
from routecast.export.tables import build_fix_table
from routecast.workflows.trip_source import build_demonstrations

SECONDS_PER_DAY = 86_400


def simulate_fleet_trips(route_model, trip_count, seed, ids=None, day=0, **context):
    """Simulate trips `day` days later. The driver `ids` are assigned round-robin."""
    trips = simulate_fleet(route_model, trip_count, np.random.default_rng(seed)).trips
    labels = replace(
        trips.labels,
        ids=[f"trip-{seed}-{index}" for index in range(trip_count)],
        drivers=np.resize(ids or [""], trip_count).tolist(),
        departure=trips.labels.departure + SECONDS_PER_DAY * day,
        context={name: [value] * trip_count for name, value in context.items()},
    )
    fixes = trips.fixes._replace(time=trips.fixes.time + SECONDS_PER_DAY * day)
    return replace(trips, labels=labels, fixes=fixes)


def write_trips(path, trips):
    """Write a CSV file with a row for each fix, including the driver and the context."""
    fix_trip = compute_row_indices(trips.fix_offsets)
    trip_columns = {"driver": trips.labels.drivers, **trips.labels.context}
    fix_columns = {
        name: pl.Series(values).gather(fix_trip) for name, values in trip_columns.items()
    }
    build_fix_table(trips).with_columns(**fix_columns).write_csv(path)
    return path


def match_demonstrations(network, *batches):
    return build_demonstrations(network, batches, IngestStats(), ignore_progress)


def train_on_trips(network, *batches, **config):
    trips = match_demonstrations(network, *batches)
    return train_model(network, trips, "UTC", TrainingConfig(**config), ignore_progress)


def sample_true_routes(route_model, route_count, seed=0):
    """Draw routes from `route_model`, without GPS noise or matching."""
    samples = simulate_fleet(route_model, route_count, np.random.default_rng(seed)).routes
    segment_arrays = [route.segments for route in samples]
    offsets = compute_offsets([len(segments) for segments in segment_arrays])
    return Routes.from_segments(route_model.network, offsets, np.concatenate(segment_arrays))


def build_adversarial_model(route_model, seed=0):
    """Return a model in which a random 40% of the turns are cheap, and the rest expensive."""
    network = route_model.network
    is_cheap = np.random.default_rng(seed).random(len(network.turn_segment)) < 0.4
    turn_costs = np.where(is_cheap, 1.5, 40.0)
    turn_costs[network.turns.angle == 180] += 100
    costs = Costs(np.zeros(network.segment_count), turn_costs)
    symbolic = route_model.symbolic
    return RouteModel(network, symbolic, (factorise_component(symbolic, costs),))
