import numpy as np
import pytest

from irl_core.errors import InputError
from irl_core.matching.results import BreakReason
from irl_core.tables.ingest_stats import IngestStats
from routecast.workflows.simulate import simulate_trips
from tests.support.drawing import draw_map
from tests.support.driving import (
    BLOCKS_PICTURE,
    BLOCKS_WAYS,
    build_fixes,
    build_training_set,
    build_trips,
    format_pieces,
    match_batch,
    simulate_drive,
)


def get_dropped_ids(stats):
    return {reason: trip_ids for (_, reason), trip_ids in stats.examples.items()}


@pytest.mark.parametrize(
    ("corrupt", "expected_cause"),
    [
        (lambda lat, lon: (lon, lat), "swapped"),
        (lambda lat, lon: (lat / 10, lon / 10), "polyline_precision=5"),
        (lambda lat, lon: (lat * 10, lon * 10), "polyline_precision=6"),
        (lambda lat, lon: (lat, -lon), "longitudes have the wrong sign"),
        (lambda lat, lon: (lat + 3, lon), "wrong map"),
    ],
)
def test_off_map_trips_raise_with_likely_cause(blocks_map, corrupt, expected_cause):
    fixes = build_fixes(simulate_drive(blocks_map, "abchij"))
    lat, lon = corrupt(fixes.lat, fixes.lon)
    with pytest.raises(InputError, match=f"1 of 1 trips miss the map.*{expected_cause}"):
        build_training_set(blocks_map, fixes._replace(lat=lat, lon=lon))


def test_each_dropped_trip_is_recorded_with_its_reason(blocks_map):
    stats = IngestStats()
    points = simulate_drive(blocks_map, "abchij")
    traces = [points, points[:1], points[:1].repeat(9, axis=0), points + 9000, points[:3]]
    assert build_training_set(blocks_map, *map(build_fixes, traces), stats=stats).trip_count == 1
    assert get_dropped_ids(stats) == {
        "it has only one fix": ["1"],
        "the vehicle hardly moved": ["2"],
        "it misses the map": ["3"],
        "its route has no turn": ["4"],
    }
    with pytest.raises(InputError, match=r"no trip gives a route.*only one fix"):
        build_training_set(blocks_map, build_fixes(points[:1]))


@pytest.mark.parametrize("noise_m", [8, 20])
def test_summary_has_estimated_gps_error(town, noise_m):
    stats = IngestStats()
    match_batch(town, simulate_trips(town, 40, seed=1, noise=noise_m).trips, stats)
    assert stats.build_summary()["gps_error_m"] == pytest.approx(noise_m, rel=0.2)


@pytest.fixture(scope="module")
def large_blocks_map():
    """Blocks of 2 km, and a disconnected road."""
    return draw_map(BLOCKS_PICTURE + "\n\n    y---z", [*BLOCKS_WAYS, "yz"], scale=10)


@pytest.mark.parametrize("interval_s", [900, np.nan])
def test_two_distant_fixes_get_route(large_blocks_map, interval_s):
    points = [large_blocks_map.position("af"), large_blocks_map.position("di")]
    batch = match_batch(large_blocks_map.network, build_trips(build_fixes(points, interval_s)))
    assert batch.has_route.tolist() == batch.has_only_endpoints.tolist() == [True]
    assert batch.lengths == pytest.approx([8000], abs=1)


@pytest.mark.parametrize(("end", "interval_s"), [("yz", 600), ("di", 36_000)])
def test_two_fixes_without_plausible_route_get_true_reason(large_blocks_map, end, interval_s):
    points = [large_blocks_map.position("af"), large_blocks_map.position(end)]
    batch = match_batch(large_blocks_map.network, build_trips(build_fixes(points, interval_s)))
    assert batch.failures.tolist() == ["no plausible route joins its fixes"]


def test_two_fix_trips_are_not_trained_on(blocks_map):
    stats = IngestStats()
    points = simulate_drive(blocks_map, "abchij")
    traces = [build_fixes(points), build_fixes(points[[0, -1]], 120)]
    assert build_training_set(blocks_map, *traces, stats=stats).trip_count == 1
    assert get_dropped_ids(stats) == {"it has only two fixes, which show no route choice": ["1"]}


@pytest.mark.parametrize("has_bridge", [False, True])
def test_road_parts_of_trip_with_ferry_are_kept(has_bridge):
    """Most fixes are on the ferry. A parallel bridge must not replace it."""
    picture = """
        a-------b                       c-------d
                e-----------------------f
    """
    ways = {"ab": {}, "cd": {}} | ({"befc": {}} if has_bridge else {})
    drawn = draw_map(picture, ways, scale=10)
    mainland = simulate_drive(drawn, "ab", every=100, inset=0)[1:]
    ferry = simulate_drive(drawn, "bc", every=60, inset=60)
    island = simulate_drive(drawn, "cd", every=100, inset=0)[:-1]
    fixes = build_fixes(np.vstack([mainland, ferry, island]), interval=10)
    batch = match_batch(drawn.network, build_trips(fixes))
    assert batch.has_route.tolist() == [True]
    assert [piece[:2] for piece in format_pieces(drawn, batch.matches)] == ["ab", "cd"]
    assert batch.lengths == pytest.approx([1900, 1900], abs=1)
    assert batch.matches.pieces["break_reason"].tolist() == [
        BreakReason.START,
        BreakReason.NO_ROUTE,
    ]
