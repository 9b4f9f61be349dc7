"""The online matcher, against the batch matcher on the whole prefix."""

import numpy as np
import pytest

from irl_core.matching.driven_route import DrivenRoute
from irl_core.matching.matcher import DEFAULT_NOISE_M, Matcher, project_fixes
from irl_core.matching.online.decoder import advance_tracks
from irl_core.matching.online.route_summary import RouteMeasures
from irl_core.matching.online.state import MAX_PENDING_FIXES, PENDING_FIX_DTYPE, Tracks
from irl_core.matching.relaxed_paths import RelaxedGraph
from irl_core.network.features import compute_prior_costs
from irl_core.trips.traces import Fixes
from tests.support.drawing import draw_map
from tests.support.driving import (
    BLOCKS_PICTURE,
    BLOCKS_WAYS,
    build_fixes,
    match_trace,
    simulate_drive,
)


class OnlineTrip:
    """One vehicle on a drawn map. `route` and `outcome` are those of the last update."""

    def __init__(self, drawn, history_m=1500.0, history_s=180.0):
        self.drawn = drawn
        network = drawn.network
        self.costs = compute_prior_costs(network)
        turn_costs = self.costs.turn, 2 * self.costs.turn
        self.measures = RouteMeasures(
            network.turns,
            turn_costs,
            turn_costs,
            self.costs.segment,
            network.travel_time[None].astype(np.float32),
            np.zeros(network.segment_count, np.int32),
            np.full((1, 1), 3.0),
            history_m,
            history_s,
        )
        self.matcher = Matcher(network)
        self.tracks = Tracks.allocate(1)

    def advance(self, fixes, indices=slice(None)):
        lat, lon, *columns = (column[indices] for column in fixes)
        coordinates = project_fixes(self.drawn.network, lat, lon)
        records = np.column_stack([*coordinates, *columns]).view(PENDING_FIX_DTYPE)[:, 0].copy()
        offsets = np.array([0, len(records)])
        self.tracks, matches = advance_tracks(
            self.matcher, self.measures, self.tracks, records, offsets, DEFAULT_NOISE_M
        )
        self.route = matches.routes[0]
        self.outcome = matches.outcomes[0]
        return self

    def advance_singly(self, fixes):
        for index in range(len(fixes.lat)):
            self.advance(fixes, [index])
        return self

    def list_segments(self):
        states = self.route["states"][: self.route["step_count"]]
        return self.drawn.network.turns.state_segment[states]

    def format_route(self):
        return self.drawn.format_route(self.list_segments())


def match_driven_route(drawn, fixes):
    return DrivenRoute.from_matches(RelaxedGraph(drawn.network), match_trace(drawn, fixes), fixes)


@pytest.mark.parametrize("batch_size", [1, 3, 200])
@pytest.mark.parametrize("spacing_m", [12, 50, 170])
def test_each_update_gives_the_match_of_the_whole_prefix(blocks_map, spacing_m, batch_size):
    network = blocks_map.network
    points = simulate_drive(blocks_map, "abghcdije", spacing_m)
    points += np.random.default_rng(0).normal(0, 3, points.shape)
    fixes = build_fixes(points, interval=spacing_m / 10)
    trip = OnlineTrip(blocks_map, history_m=1e9)
    for start in range(0, len(points), batch_size):
        trip.advance(fixes, slice(start, start + batch_size))
        prefix = Fixes._make(column[: start + batch_size] for column in fixes)
        expected = match_driven_route(blocks_map, prefix)
        segments = expected.pieces.segment
        cost = expected.pieces.compute_costs(trip.costs.turn).sum()
        assert trip.list_segments().tolist() == segments.tolist()
        assert trip.route["offset_m"] == pytest.approx(expected.extents.end_m[-1], abs=0.5)
        assert trip.route["costs"] == pytest.approx([cost, 2 * cost])
        assert trip.route["driven_m"] == pytest.approx(network.segments.length[segments].sum())
        assert trip.route["driving_s"] == pytest.approx(3 * network.travel_time[segments].sum())


def test_entry_times_are_interpolated_between_fixes(blocks_map):
    trip = OnlineTrip(blocks_map).advance_singly(
        build_fixes(simulate_drive(blocks_map, "abcd", 70), 7)
    )
    assert trip.route["entry_seconds"][:3] == pytest.approx([0, 18, 38], abs=0.2)


def test_an_ambiguous_fork_is_resolved_after_it_is_committed():
    picture = """
               c-----------------------d---x
        a----b
               f-----------------------g---z
    """
    drawn = draw_map(picture, ["ab", "bcd", "bfg", "dx", "gz"], scale=0.3)
    middle = np.linspace(drawn.position("a"), drawn.position("dg"), 16)
    for end in ("dx", "gz"):
        points = np.vstack([middle, drawn.position(end, 0.5), drawn.position(end, 0.9)])
        trip = OnlineTrip(drawn).advance_singly(build_fixes(points, interval=2))
        assert trip.tracks.headers["has_checkpoint"]
        assert trip.format_route() == f"ab{end}"


def test_only_the_recent_steps_are_kept(blocks_map):
    fixes = build_fixes(simulate_drive(blocks_map, "bchg" * 20 + "b"))
    trip = OnlineTrip(blocks_map, history_m=500.0, history_s=60.0).advance_singly(fixes)
    assert trip.route["driven_m"] == pytest.approx(80 * 200, rel=0.01)
    assert trip.route["origin_state"] == blocks_map.segment("bc")
    assert 3 <= trip.route["step_count"] <= 6
    assert np.nanmin(trip.route["entry_seconds"][: trip.route["step_count"]]) < fixes.time[-1] - 60


def test_a_long_stop_keeps_the_position_and_few_fixes(blocks_map):
    points = simulate_drive(blocks_map, "abcd")
    drift = points[5] + np.random.default_rng(0).uniform(-3, 3, (100, 2))
    fixes = build_fixes(np.vstack([points[:6], drift, points[6:]]))
    trip = OnlineTrip(blocks_map)
    for index in range(106):
        trip.advance(fixes, [index])
    assert trip.format_route() == "abc"
    assert trip.tracks.headers["pending_count"] == MAX_PENDING_FIXES
    assert trip.advance(fixes, slice(106, None)).format_route() == "abcd"


@pytest.mark.parametrize("run_length", [1, 3])
def test_outliers_are_discarded_once_the_trace_returns(blocks_map, run_length):
    points = simulate_drive(blocks_map, "abcde", 25)
    points[12 : 12 + run_length] = blocks_map.position("ij")
    trip = OnlineTrip(blocks_map).advance_singly(build_fixes(points, interval=2))
    assert trip.format_route() == "abcde"


def test_late_and_repeated_fixes_are_ignored(blocks_map):
    fixes = build_fixes(simulate_drive(blocks_map, "abcde"))
    trip = OnlineTrip(blocks_map).advance(fixes, slice(12))
    expected = trip.route.copy()
    trip.advance(fixes, [0, 10, 11])
    assert trip.outcome["ignored_count"] == 3
    assert trip.route["offset_m"] == expected["offset_m"]
    assert trip.format_route() == "abcd"


def test_one_future_timestamp_does_not_make_later_fixes_late(blocks_map):
    fixes = build_fixes(simulate_drive(blocks_map, "abcde"))
    fixes.time[6] += 86_400
    assert OnlineTrip(blocks_map).advance_singly(fixes).format_route() == "abcde"


def test_a_silence_that_hides_the_route_is_a_gap(blocks_map):
    points = np.vstack([simulate_drive(blocks_map, "abc"), blocks_map.position("ij")])
    fixes = build_fixes(points)
    fixes.time[-1] += 7200
    trip = OnlineTrip(blocks_map).advance_singly(fixes)
    assert trip.route["has_gap"]
    assert blocks_map.format_route(trip.list_segments()[-1:]) in ("ij", "ji")
    assert trip.route["origin_state"] == blocks_map.segment("ab")


def test_a_u_turn_in_mid_block_counts_only_what_was_driven(blocks_map):
    outbound = simulate_drive(blocks_map, "abc", 30)[:-3]
    fixes = build_fixes(np.vstack([outbound, outbound[-2::-1]]), interval=4)
    route = OnlineTrip(blocks_map).advance_singly(fixes).route
    expected = match_driven_route(blocks_map, fixes)
    whole_m = blocks_map.network.segments.length[expected.pieces.segment].sum()
    ends_m = expected.extents.start_m[0] + 200 - expected.extents.end_m[-1]
    assert route["length_correction_m"] < -100
    assert route["driven_m"] == pytest.approx(whole_m)
    assert whole_m + route["length_correction_m"] - ends_m == pytest.approx(
        expected.length_m, abs=5
    )


def test_a_banned_turn_starts_a_piece():
    drawn = draw_map(
        BLOCKS_PICTURE, ["abc", "cde", *BLOCKS_WAYS[1:]], [("no_right_turn", "abc", "c", "ch")]
    )
    fixes = build_fixes(simulate_drive(drawn, "abchi", 30), interval=3)
    route = OnlineTrip(drawn).advance_singly(fixes).route
    assert route["piece_state"] == drawn.segment("ch")
    assert 0 < route["piece_costs"][0] < route["costs"][0]
    assert not route["has_gap"]
