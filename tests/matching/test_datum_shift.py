from dataclasses import replace

import numpy as np
import pytest

from irl_core.errors import InputError
from irl_core.matching.batch import match_fleet
from irl_core.matching.datum_shift import DatumShift, detect_datum_shift
from irl_core.matching.matcher import Matcher
from irl_core.tables.ingest_stats import IngestStats
from irl_core.utils.arrays import compute_row_indices
from routecast.workflows.simulate import simulate_trips
from tests.support.drawing import draw_map
from tests.support.driving import build_fixes, build_trips, simulate_drive


@pytest.fixture(scope="module")
def matcher(town):
    return Matcher(town)


def shift_trips(network, trips, east_m, north_m, trip_stride=1):
    """Return `trips` with every `trip_stride`-th one displaced."""
    is_shifted = compute_row_indices(trips.fix_offsets) % trip_stride == 0
    x, y = network.projection.project(trips.fixes.lat, trips.fixes.lon)
    lat, lon = network.projection.unproject(x + east_m * is_shifted, y + north_m * is_shifted)
    return replace(trips, fixes=trips.fixes._replace(lat=lat, lon=lon))


def detect_shift(matcher, trips):
    return detect_datum_shift(matcher, trips.fixes, trips.fix_offsets)


@pytest.mark.parametrize(
    ("east_m", "north_m", "noise_m", "interval_s", "trip_count"),
    [
        (20, -20, 5, 15, 40),
        (-85, -110, 5, 1, 10),
        (0, 200, 8, 60, 60),
        (480, -270, 20, 15, 40),
        (-1100, 600, 5, 15, 40),
    ],
)
def test_shift_is_recovered(town, matcher, east_m, north_m, noise_m, interval_s, trip_count):
    trips = simulate_trips(town, trip_count, seed=1, noise=noise_m, interval=interval_s).trips
    shift = detect_shift(matcher, shift_trips(town, trips, east_m, north_m))
    assert (shift.east_m, shift.north_m) == pytest.approx((east_m, north_m), abs=noise_m)


def test_shift_of_half_of_the_trips_is_detected(town, matcher):
    trips = simulate_trips(town, 60, seed=2).trips
    shift = detect_shift(matcher, shift_trips(town, trips, 130, 70, trip_stride=2))
    assert shift.affected_trip_count == pytest.approx(30, abs=3)


@pytest.mark.parametrize(
    ("noise_m", "interval_s", "trip_count"),
    [(5, 15, 40), (15, 60, 10), (30, 1, 1), (30, 15, 3), (30, 15, 40), (60, 30, 8)],
)
def test_noise_is_not_reported_as_shift(town, matcher, noise_m, interval_s, trip_count):
    trips = simulate_trips(town, trip_count, seed=3, noise=noise_m, interval=interval_s).trips
    assert detect_shift(matcher, trips) is None


def test_unmapped_road_parallel_to_mapped_one_is_not_reported_as_shift():
    drawn = draw_map("a-------------------b", ["ab"], scale=10)
    points = simulate_drive(drawn, "ab", inset=500) + np.array([0, 120])
    assert detect_shift(Matcher(drawn.network), build_trips(build_fixes(points))) is None


def test_shifted_batch_stops_matching_with_offset_and_cause(town, matcher):
    trips = simulate_trips(town, 40, seed=4).trips
    batches = match_fleet(matcher, [trips, shift_trips(town, trips, 440, -330)], IngestStats())
    assert next(batches).has_route.all()
    with pytest.raises(InputError, match=r"about 5[45]\d m to the south-east.*datum.*`crs=...`"):
        next(batches)


def test_message_names_gcj02_in_china():
    message = DatumShift(480, -220, 40, 40, is_in_china=True).format_message()
    assert "480 m east, 220 m south" in message
    assert "in China usually GCJ-02" in message
