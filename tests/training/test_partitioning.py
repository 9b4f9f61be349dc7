"""Training on several partitions against training on one, with in-process workers."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest

from irl_core.models.metadata import TrainingConfig
from irl_core.training.pipeline import train_model, update_model
from irl_core.training.training_trips import TrainingTrips
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.trip_set import TripSet
from irl_core.utils.executor import Partitioned
from irl_core.utils.progress import ignore_progress
from tests.support.drawing import draw_map
from tests.support.drawn_fleets import build_drawn_trips
from tests.support.executors import ShardingExecutor, assert_models_equal

PICTURE = """
    a---b---c---d---e---f---g---h
        |   |   |   |   |   |
        A   B   C   D   E   F
"""
SIDE_STREETS = "bA", "cB", "dC", "eD", "fE", "gF"
MAIN_ROAD = "abcdefgh"


@pytest.fixture(scope="module")
def drawn():
    ways = {MAIN_ROAD: {"highway": "primary"}} | {name: {} for name in SIDE_STREETS}
    return draw_map(PICTURE, ways, scale=8)


def build_fleet(drawn, drivers):
    """Return trips on the main road, to a side street that many use, and to a commuter's."""
    rng = np.random.default_rng(0)
    routes = [
        MAIN_ROAD[start : stop + 1] or MAIN_ROAD[stop : start + 1][::-1]
        for start, stop in permutations(range(8), 2)
        if abs(start - stop) > 2
    ]
    routes = 3 * routes + 12 * ["abcdeD"]
    trips = list(zip(rng.choice(drivers, len(routes)), routes, strict=True))
    trips += 9 * [(drivers[0], "abcdefE")]
    weather = rng.choice(["dry", "rain", ""], len(trips)).tolist()
    fleet = build_drawn_trips(drawn, trips, rng.uniform(1, 2, len(trips)), weather=weather)
    return replace(fleet, departure=fleet.departure + 6 * 3600 * rng.integers(28, size=len(trips)))


def partition_trips(trips, worker_count):
    """Return `trips` in partitions that overlap, split contributors and include an empty one."""
    executor = ShardingExecutor(worker_count)
    indices = np.random.default_rng(1).permutation(trips.trip_count)
    parts = [indices[:40], indices[:0], indices[30:]]
    return TripSet.from_partitions(
        Partitioned([executor.store_value(trips.take(part)) for part in parts])
    )


@pytest.mark.parametrize("drivers", [[*"uvwxyz", None], [None], ["x", "y"]])
@pytest.mark.usefixtures("short_mlp_training")
def test_the_model_does_not_depend_on_the_partitions(drawn, drivers, full):
    if len(drivers) < 3 and not full:
        pytest.skip("it trains several models; use --full")
    trips = build_fleet(drawn, drivers)
    trip_set = partition_trips(trips, 9)
    config = TrainingConfig(seed=3, driver_history=True)
    expected = train_model(drawn.network, trips, "UTC", config, ignore_progress)
    model = train_model(drawn.network, trip_set, "UTC", config, ignore_progress)
    assert_models_equal(model, expected)
    if full:
        assert_models_equal(
            update_model(expected, trip_set, ignore_progress),
            update_model(expected, trips, ignore_progress),
        )


def test_no_contributor_is_in_two_partitions(drawn):
    fleet = build_fleet(drawn, [*"uvwxyz", None])
    trips = TrainingTrips.build(drawn.network, partition_trips(fleet, 3).shuffle_unique())
    contributors = [set(labels.tolist()) for labels in trips.privacy.contributors.fetch()]
    assert len(contributors) == 3
    assert all(contributors)
    assert sum(map(len, contributors)) == len(set.union(*contributors))
    np.testing.assert_equal(vars(trips.fetch_trips()), vars(fleet.shuffle_unique()))


def test_a_trip_set_selects_and_orders_trips_as_demonstrations_do(drawn):
    trips = partition_trips(build_fleet(drawn, list("xyz")), 1)
    indices = np.random.default_rng(2).permutation(trips.trip_count)[:50]
    expected = Demonstrations.concatenate(trips.partitions.fetch()).take(indices)
    selected = trips.take(trips.executor.store_value(indices))
    np.testing.assert_equal(vars(selected.fetch_trips()), vars(expected))
    np.testing.assert_equal(selected.endpoints.fetch().last_segments, expected.last_segments)
    durations = selected.gather_column(selected.partitions.map(lambda trips: trips.duration))
    np.testing.assert_equal(durations.fetch(), expected.duration)
