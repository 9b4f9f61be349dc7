"""Fleets on drawn maps, whose trips are given as the nodes that they pass."""

from dataclasses import replace

import numpy as np

from irl_core.models.metadata import TrainingConfig
from irl_core.training.pipeline import train_model
from irl_core.trips.context import compute_driver_key
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import compute_offsets
from irl_core.utils.progress import ignore_progress

TUESDAY_NOON = 1_704_196_800.0


def build_drawn_trips(drawn, trips, delay_ratios=1.0, **context):
    """Return demonstrations for pairs of a driver id, or None, and the junctions passed.

    `delay_ratios` are the trips' times over those at the speed limits. Each keyword is a context
    column with a value for each trip.
    """
    network = drawn.network
    routes = [drawn.route(junctions) for _, junctions in trips]
    trip_count = len(trips)
    step_seconds = [
        ratio * network.travel_time[route]
        for ratio, route in zip(np.broadcast_to(delay_ratios, trip_count), routes, strict=True)
    ]
    offsets = compute_offsets(list(map(len, routes)))
    return Demonstrations(
        fingerprint=np.arange(trip_count) + 1,
        driver=np.array([compute_driver_key(driver) for driver, _ in trips], np.int64),
        departure=np.full(trip_count, TUESDAY_NOON),
        context=context,
        end_observed=np.ones(trip_count, bool),
        gps_noise_m=np.zeros(trip_count),
        duration=np.array([seconds.sum() for seconds in step_seconds]),
        route_offsets=np.arange(trip_count + 1),
        routes=Routes.from_segments(network, offsets, np.concatenate(routes)),
        entry_seconds=np.concatenate([seconds.cumsum() - seconds for seconds in step_seconds]),
    )


def train_on_drawn_trips(drawn, trips, **config):
    return train_model(drawn.network, trips, "UTC", TrainingConfig(**config), ignore_progress)


def remove_driver_ids(trips):
    return replace(trips, driver=np.zeros_like(trips.driver))
