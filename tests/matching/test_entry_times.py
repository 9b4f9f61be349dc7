"""Entry times and prefixes of a batch, against NumPy's interpolation and one trip at a time."""

import numpy as np
import pytest

from irl_core.matching.results import Status
from irl_core.matching.u_turns import compute_step_extents
from irl_core.models.destination.prefix_posterior import PartialTrip, build_partial_trips
from tests.support.driving import build_fixes, build_trips, match_batch, simulate_drive


def build_traces(drawn, rng):
    """Return noisy traces with stops, gaps and missing times, and one that is off the map."""
    traces = []
    for nodes in ("abcde", "fgbcd", "abghij", "edch", "abcb"):
        points = simulate_drive(drawn, nodes, every=40.0)
        points += rng.normal(0, 3, points.shape)
        points = points.repeat(rng.choice([1, 1, 1, 3], len(points)), axis=0)
        time = rng.choice([5.0, 3000.0], len(points), p=[0.93, 0.07]).cumsum()
        time[1:-1][rng.random(len(time) - 2) < 0.15] = np.nan
        traces.append(build_fixes(points, time=time))
    traces.insert(2, build_fixes([[9000, 9000], [9100, 9000]]))
    return traces


def interpolate_pieces(network, fixes, matches):
    """Return the entry seconds of one trip."""
    start_m, end_m = compute_step_extents(network, matches)
    step_positions = np.append(0, np.cumsum(end_m - start_m))
    is_timed = (matches.fixes["status"] == Status.MATCHED) & np.isfinite(fixes.time)
    steps = matches.fixes["step"][is_timed]
    offsets_m = matches.fixes["offset_m"][is_timed].clip(start_m[steps], end_m[steps])
    positions = np.maximum.accumulate(step_positions[steps] + offsets_m - start_m[steps])
    seconds = fixes.time[is_timed] - fixes.time[0]
    entry_seconds = np.full(len(start_m), np.nan)
    for piece in np.split(np.arange(len(start_m)), matches.state_offsets[1:-1]):
        in_piece = np.isin(steps, piece)
        if in_piece.sum() > 1:
            entries = step_positions[piece].clip(positions[in_piece][0])
            entry_seconds[piece] = np.interp(entries, positions[in_piece], seconds[in_piece])
    return entry_seconds


@pytest.mark.parametrize("seed", range(5))
def test_a_batch_equals_single_prefixes_and_has_interpolated_times(blocks_map, seed):
    network = blocks_map.network
    traces = build_traces(blocks_map, np.random.default_rng(seed))
    batch = match_batch(network, build_trips(*traces))
    trips = build_partial_trips(network, batch.fixes, batch.matches)
    assert trips.pop(2) is None
    for index, trip in zip((0, 1, 3, 4, 5), trips, strict=True):
        matches = batch.matches.get_trip(index)
        expected_seconds = interpolate_pieces(network, traces[index], matches)
        np.testing.assert_allclose(trip.entry_seconds, expected_seconds, atol=1e-6)
        single = PartialTrip.from_trace(network, traces[index], matches)
        np.testing.assert_equal(*(item._replace(entry_seconds=None) for item in (trip, single)))
