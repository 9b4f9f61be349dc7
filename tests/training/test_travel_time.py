"""Segment times, the duration regression and its intervals, on simulated trips."""

from dataclasses import replace

import numpy as np
import pytest

from irl_core.models.cache import load_model
from irl_core.models.schema import save_model
from irl_core.simulation import simulate_fleet
from irl_core.training.training_trips import TrainingTrips
from irl_core.training.travel_time import (
    calibrate_times,
    fit_travel_times,
    predict_trip_durations,
    train_travel_times,
)
from irl_core.training.traversals import SECONDS_PER_DAY, compute_recency_weights
from irl_core.trips.context import TripContext, build_trip_context
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import compute_offsets, compute_row_indices
from tests.support.drawn_fleets import TUESDAY_NOON

TRIP_COUNT = 2400
ALL_CONTEXTS = [TripContext(), *(TripContext(hour % 24, hour >= 24) for hour in range(48))]


@pytest.fixture(scope="module")
def choice(town_model):
    return replace(town_model.route_choice, time_zone="UTC")


@pytest.fixture(scope="module")
def fleet(choice):
    """Untimed trips of 40 drivers, over four weeks."""
    rng = np.random.default_rng(0)
    segments = [route.segments for route in simulate_fleet(choice.base_model, 600, rng).routes]
    segments *= TRIP_COUNT // len(segments)
    offsets = compute_offsets(list(map(len, segments)))
    return Demonstrations(
        fingerprint=np.arange(TRIP_COUNT) + 1,
        driver=rng.integers(1, 41, TRIP_COUNT),
        departure=TUESDAY_NOON + rng.uniform(0, 28 * SECONDS_PER_DAY, TRIP_COUNT),
        context={},
        end_observed=np.ones(TRIP_COUNT, bool),
        gps_noise_m=np.zeros(TRIP_COUNT),
        duration=np.full(TRIP_COUNT, np.nan),
        route_offsets=np.arange(TRIP_COUNT + 1),
        routes=Routes.from_segments(choice.network, offsets, np.concatenate(segments)),
        entry_seconds=np.full(offsets[-1], np.nan),
    )


def add_times(network, trips, delay_ratios):
    """Drive each trip between its end segments' midpoints, at a ratio to the time at the limits."""
    offsets = trips.step_offsets
    step_trip = compute_row_indices(offsets)
    ratios = np.broadcast_to(delay_ratios, trips.trip_count)[step_trip]
    step_seconds = ratios * network.travel_time[trips.routes.segment]
    step_seconds[offsets[:-1]] /= 2
    step_seconds[offsets[1:] - 1] /= 2
    entry_seconds = step_seconds.cumsum() - step_seconds
    return replace(
        trips,
        duration=trips.routes.sum_steps(step_seconds),
        entry_seconds=entry_seconds - entry_seconds[offsets[:-1]][step_trip],
    )


def train_times(choice, trips):
    return train_travel_times(choice, TrainingTrips.build(choice.network, trips))


def test_intervals_cover_unseen_trips_of_every_size(choice, fleet):
    rng = np.random.default_rng(1)
    trips = add_times(choice.network, fleet, 1.5 * rng.lognormal(0, 0.2, TRIP_COUNT))
    train_set, validation_set = map(trips.take, np.split(rng.permutation(TRIP_COUNT), 2))
    test_set = add_times(choice.network, fleet, 1.5 * rng.lognormal(0, 0.2, TRIP_COUNT))
    times = calibrate_times(train_times(choice, train_set), choice, validation_set)
    lower_s, median_s, upper_s = predict_trip_durations(times, choice, test_set)
    assert ((lower_s <= median_s) & (median_s <= upper_s)).all()
    assert np.mean(test_set.duration < median_s) == pytest.approx(0.5, abs=0.05)
    is_covered = (lower_s <= test_set.duration) & (test_set.duration <= upper_s)
    for indices in np.array_split(np.argsort(median_s), 3):
        assert is_covered[indices].mean() == pytest.approx(0.8, abs=0.05)


def test_the_regression_learns_delays_that_no_segment_explains(choice, fleet):
    trips = add_times(choice.network, fleet, 1.5)
    is_friday = (trips.departure // SECONDS_PER_DAY + 3) % 7 == 4
    is_hub = trips.last_segments == np.bincount(trips.last_segments).argmax()
    trips = replace(trips, duration=trips.duration * 1.2**is_friday * 1.2**is_hub)
    times = train_times(choice, trips)
    _, median_s, _ = predict_trip_durations(times, choice, trips)
    _, driving_s, _ = predict_trip_durations(times._replace(regression=None), choice, trips)
    assert (
        np.abs(median_s - trips.duration).mean() < 0.8 * np.abs(driving_s - trips.duration).mean()
    )
    for mask in (is_friday, is_hub):
        assert np.median(median_s[mask] / driving_s[mask]) > 1.03 * np.median(
            median_s[~mask] / driving_s[~mask]
        )


def test_a_few_very_long_trips_do_not_move_the_median(choice, fleet):
    trips = add_times(choice.network, fleet, 1.5)
    is_outlier = np.arange(TRIP_COUNT) % 47 == 0
    times = train_times(choice, replace(trips, duration=trips.duration + 20_000 * is_outlier))
    _, median_s, _ = predict_trip_durations(times, choice, trips)
    assert np.median(median_s / trips.duration) == pytest.approx(1, abs=0.03)


def test_no_learned_speed_is_far_above_the_limit(choice, fleet):
    network = choice.network
    is_night = fleet.departure % SECONDS_PER_DAY < 3 * 3600
    times = train_times(choice, add_times(network, fleet, np.where(is_night, 0.05, 0.6)))
    max_speeds_kmh = np.minimum(3.6 * network.segments.speed + 30, 125)
    for context in ALL_CONTEXTS:
        speeds_kmh = 3.6 * network.segments.length / times.compute_segment_seconds(context)
        assert (speeds_kmh <= max_speeds_kmh + 0.01).all()
        whole_segments = [
            (np.array([segment]), 0, network.segments.length[segment]) for segment in range(20)
        ]
        lower_s, _, _ = times.predict_route_durations(network, context, whole_segments)
        assert (3.6 * network.segments.length[:20] / lower_s <= 125.01).all()


def test_a_longer_route_between_the_same_ends_takes_longer(choice, fleet):
    trips = add_times(choice.network, fleet, 1.5)
    # Unconstrained, these durations would give negative coefficients to both time and length.
    times = train_times(choice, replace(trips, duration=1e5 / trips.duration))
    driving_s = np.linspace(0, 5000, 200)
    ends = np.zeros(len(driving_s), np.int64)
    context = build_trip_context(TUESDAY_NOON, "UTC", {})
    quantiles_s = times.predict_durations(
        choice.network, context, driving_s, 8 * driving_s, ends, ends
    )
    assert not quantiles_s[:, 0].any()
    assert (np.diff(quantiles_s) > 0).all()


def test_the_destination_of_one_driver_gets_no_effect(choice, fleet):
    network = choice.network
    trips = add_times(network, fleet, 1.5)
    x, y = network.midpoints
    cells = (x // 100) + 1j * (y // 100)
    hub = np.bincount(trips.last_segments).argmax()
    is_planted = cells[trips.last_segments] == cells[hub]
    trips = replace(trips, duration=trips.duration * 2**is_planted)
    shared_effects = train_times(choice, trips).regression.destination_effects
    commuter_trips = replace(trips, driver=np.where(is_planted, 99, trips.driver))
    commuter_effects = train_times(choice, commuter_trips).regression.destination_effects

    is_in_same_area = (x // 400 == x[hub] // 400) & (y // 400 == y[hub] // 400)
    is_unused = is_in_same_area & ~np.isin(cells, cells[trips.last_segments])
    neighbour = np.flatnonzero(is_unused)[0]
    assert shared_effects[hub] > shared_effects[neighbour] + 0.02
    assert commuter_effects[hub] == commuter_effects[neighbour]


def test_an_hour_with_one_driver_gets_no_profile(choice, fleet):
    is_planted = np.arange(TRIP_COUNT) < 200
    trips = replace(
        fleet,
        driver=np.where(is_planted, 99, fleet.driver),
        departure=TUESDAY_NOON + 3 * 3600.0 * is_planted,
    )
    trips = add_times(choice.network, trips, np.where(is_planted, 3, 1.5))
    times = train_times(choice, trips)
    assert (times.profiles.factors[15] == 1).all()
    assert (times.profiles.factors[12] != 1).any()
    assert not times.regression.origin_block_effects[:, 15 // 3].any()


def test_recent_trips_outweigh_old_ones(choice, fleet):
    is_old = np.arange(TRIP_COUNT) % 7 < 3
    trips = replace(fleet, departure=fleet.departure - 364 * SECONDS_PER_DAY * is_old)
    trips = add_times(choice.network, trips, np.where(is_old, 1.2, 2.0))
    times = fit_travel_times(TrainingTrips.build(choice.network, trips, is_filtered=False), "UTC")
    segments = trips.routes.segment
    seconds = times.compute_segment_seconds(TripContext(), segments)
    assert seconds.sum() / choice.network.travel_time[segments].sum() == pytest.approx(
        1.93, abs=0.03
    )


def test_one_wrong_clock_does_not_age_every_other_trip():
    departures = np.append(np.arange(100.0), [4e9, np.nan])
    np.testing.assert_allclose(compute_recency_weights(departures), 1, rtol=1e-3)


@pytest.mark.parametrize(("trip_count", "is_timed"), [(TRIP_COUNT, False), (10, True)])
def test_untimed_and_tiny_fleets_get_default_intervals(choice, fleet, trip_count, is_timed):
    timed_trips = add_times(choice.network, fleet, 1.5)
    trips = (timed_trips if is_timed else fleet).take(np.arange(trip_count))
    times = calibrate_times(train_times(choice, trips), choice, trips)
    assert times.regression is None
    lower_s, median_s, upper_s = predict_trip_durations(times, choice, timed_trips)
    assert np.median(median_s / timed_trips.duration) == pytest.approx(1, abs=0.06)
    np.testing.assert_allclose(upper_s / lower_s, 2.5)


def test_undated_trips_get_a_regression_without_time_effects(choice, fleet):
    trips = replace(add_times(choice.network, fleet, 2), departure=np.full(TRIP_COUNT, np.nan))
    times = train_times(choice, trips)
    assert not times.regression.slot_effects.any()
    _, median_s, _ = predict_trip_durations(times, choice, trips)
    assert np.median(median_s / trips.duration) == pytest.approx(1, abs=0.03)


def test_a_stored_model_gives_the_same_durations(town_model, choice, fleet, tmp_path):
    times = train_times(choice, add_times(choice.network, fleet, 1.5))
    save_model(replace(town_model, travel_times=times), tmp_path / "v1.model")
    loaded_times = load_model(tmp_path / "v1.model", tmp_path / "cache").travel_times
    np.testing.assert_array_equal(
        predict_trip_durations(loaded_times, choice, fleet),
        predict_trip_durations(times, choice, fleet),
    )
