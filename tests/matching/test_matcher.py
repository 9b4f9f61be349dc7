import networkx as nx
import numpy as np
import pytest

from irl_core.matching.graph import build_search_graph
from irl_core.matching.matcher import Matcher
from irl_core.matching.parameters import MatcherParameters
from irl_core.matching.prematched import convert_prematched_trips
from irl_core.matching.results import Status
from irl_core.matching.screening import compute_piece_lengths
from irl_core.metrics.routes import compute_distance_match
from irl_core.network.features import compute_prior_costs
from irl_core.network.geometry import interpolate_points
from irl_core.network.spatial_index import query_nearby
from irl_core.trips.routes import Routes
from irl_core.trips.traces import Fixes, PrematchedTrips, TripLabels
from irl_core.utils.arrays import compute_row_indices
from routecast.workflows.simulate import simulate_trips
from tests.support.drawing import draw_map
from tests.support.driving import build_fixes, format_pieces, match_trace, simulate_drive


def convert_to_routes(network, matches):
    """Return the pieces as routes. Raises NoRouteError unless each is a legal walk."""
    segments = network.turns.state_segment[matches.states]
    return Routes.from_segments(network, matches.state_offsets, segments)


def match_simulation(network, simulation):
    """Return the matches, the estimated noise, and each trip's distance match with the truth."""
    matcher = Matcher(network)
    trips = simulation.trips
    noise_m = matcher.estimate_noise(trips.fixes, trips.fix_offsets)
    matches = matcher.match(trips.fixes, trips.fix_offsets, noise_m)
    trip_boundaries = matches.state_offsets[matches.piece_offsets[1:-1]]
    matched_routes = np.split(convert_to_routes(network, matches).segment, trip_boundaries)
    recalls = [
        compute_distance_match(network, true_route.segments, matched_route)
        for true_route, matched_route in zip(simulation.routes, matched_routes, strict=True)
    ]
    return matches, noise_m, np.array(recalls)


@pytest.mark.parametrize(
    ("noise_m", "interval_s", "min_recall"),
    [(5, 1, 0.98), (5, 15, 0.98), (25, 1, 0.95), (25, 15, 0.92), (8, 60, 0.9), (8, 120, 0.82)],
)
def test_simulated_routes_and_noise_are_recovered(town, noise_m, interval_s, min_recall):
    simulation = simulate_trips(town, 60, seed=2, noise=noise_m, interval=interval_s)
    _, estimated_noise_m, recalls = match_simulation(town, simulation)
    assert recalls.mean() > min_recall
    assert 0.6 * noise_m < estimated_noise_m < 1.3 * noise_m


def test_confident_matches_have_lower_error(town):
    matches, _, recalls = match_simulation(town, simulate_trips(town, 400, seed=3, interval=90))
    confidence = matches.pieces["confidence"][matches.piece_offsets[:-1]]
    uncertain_errors, confident_errors = np.array_split(1 - recalls[np.argsort(confidence)], 2)
    assert uncertain_errors.mean() > 1.5 * confident_errors.mean()


def test_result_is_independent_of_thread_count(town):
    trips = simulate_trips(town, 400, seed=4).trips
    matcher = Matcher(town)
    serial = matcher.match(trips.fixes, trips.fix_offsets, thread_count=1)
    parallel = matcher.match(trips.fixes, trips.fix_offsets, thread_count=3)
    assert [array.tobytes() for array in serial] == [array.tobytes() for array in parallel]


def list_reference_candidates(graph, parameters, point, noise_m):
    """Return the segment, offset and emission cost of each candidate of `point`."""
    nearby = query_nearby(graph.spatial_index, *point, parameters.min_search_radius_m)
    degrees = parameters.degrees_of_freedom
    candidates = []
    for segment, distance_m, offset_m in zip(*nearby[:3], strict=True):
        cost = (degrees + 1) / 2 * np.log1p((distance_m / noise_m) ** 2 / degrees)
        candidates.append((segment, offset_m, cost))
        if graph.reverse_segment[segment] >= 0:
            reverse_offset_m = graph.states["length_m"][segment] - offset_m
            candidates.append((graph.reverse_segment[segment], reverse_offset_m, cost))
    return candidates


def run_reference_viterbi(network, parameters, x, y, noise_m):
    """Return the textbook Viterbi path, from routes between all candidates of adjacent fixes."""
    graph = build_search_graph(network, compute_prior_costs(network))
    cost_per_m = graph.states["cost_per_m"]
    segment_costs = cost_per_m * graph.states["length_m"]
    turn_graph = nx.DiGraph()
    for tail, (head, cost) in zip(network.turns.tail.tolist(), graph.turns.tolist(), strict=True):
        turn_graph.add_edge(tail, head, weight=cost + segment_costs[head])
        # A separate source node allows a cycle back to the start segment.
        turn_graph.add_edge(("source", tail), head, weight=cost + segment_costs[head])

    layer = {}  # (segment, offset) -> (cost, route)
    for point in zip(x, y, strict=True):
        previous_layer = layer
        layer = {}
        shortest_paths = {
            start: nx.single_source_dijkstra(turn_graph, ("source", start))
            for start, _ in previous_layer
        }
        for end, end_m, emission in list_reference_candidates(graph, parameters, point, noise_m):
            options = [] if previous_layer else [(0.0, [end])]
            for (start, start_m), (previous_cost, route) in previous_layer.items():
                cost = previous_cost + cost_per_m[end] * end_m - cost_per_m[start] * start_m
                path_costs, paths = shortest_paths[start]
                if end in path_costs:
                    transition_cost = segment_costs[start] + path_costs[end] - segment_costs[end]
                    options.append((cost + transition_cost, route + paths[end][1:]))
                if start == end and start_m <= end_m:
                    options.append((cost, route))
            if options:
                best_cost, best_route = min(options)
                layer[end, end_m] = (best_cost + emission, best_route)
    return min(layer.values())[1]


@pytest.mark.parametrize("seed", range(12))
def test_search_agrees_with_reference_viterbi(seed):
    picture = """
        a---b-----c--d
        |   |     |  |
        e----f---g----h
        |    |   |    |
        |    |   |    |
        i--j-------k-----l
    """
    ways = {"abcd": {"highway": "secondary"}, "efgh": {}, "lkji": {"oneway": "yes"}}
    drawn = draw_map(picture, ways | {name: {} for name in ("aei", "bfj", "cgk", "dhl")})
    rng = np.random.default_rng(seed)
    points = simulate_drive(drawn, rng.choice(["abfghlkj", "ieabcgk", "dcgkjfe"]), every=170)
    fixes = build_fixes(points + rng.normal(0, 12, points.shape), interval=200)
    # These parameters disable pruning, skipping and breaks, and fix the noise at 20 m. They are
    # floats, because integers would compile a second specialisation of the kernel.
    parameters = MatcherParameters(
        beam_width=200.0,
        skip_penalty=1e3,
        break_penalty=1e3,
        min_noise_m=20.0,
        map_error_m=20.0,
        min_search_radius_m=80.0,
    )
    matcher = Matcher(drawn.network, parameters=parameters)
    matches = matcher.match(fixes, np.array([0, len(points)]), 20)
    x, y = drawn.network.projection.project(fixes.lat, fixes.lon)
    assert matches.states.tolist() == run_reference_viterbi(drawn.network, parameters, x, y, 20)


@pytest.mark.parametrize(("heading", "expected"), [(88, "ab"), (275, "ba")])
def test_heading_determines_direction_of_single_fix(fork_map, heading, expected):
    matches = match_trace(fork_map, build_fixes([fork_map.position("ab")], heading=heading))
    assert format_pieces(fork_map, matches) == [expected]
    assert matches.current["probability"][0, 0] > 0.9


def test_single_fix_without_heading_has_two_positions(fork_map):
    [positions] = match_trace(fork_map, build_fixes([fork_map.position("ab")])).current
    assert set(positions["state"][:2]) == {fork_map.segment("ab"), fork_map.segment("ba")}
    np.testing.assert_allclose(positions["probability"][:2], 0.5)


def test_constant_zero_heading_is_ignored(fork_map):
    points = simulate_drive(fork_map, "abfgez")
    with_zeros = match_trace(fork_map, build_fixes(points, heading=0))
    without_headings = match_trace(fork_map, build_fixes(points))
    assert with_zeros.states.tolist() == without_headings.states.tolist()


@pytest.mark.parametrize(("accuracy", "expected"), [([5, 5, 90, 5], "cd"), ([5, 90, 5, 5], "fg")])
def test_more_accurate_fix_determines_road(fork_map, accuracy, expected):
    points = [fork_map.position(name, 0.3) for name in ("ab", "cd", "gf", "ez")]
    matches = match_trace(fork_map, build_fixes(points, interval=20, accuracy=accuracy))
    [[lon, lat]] = interpolate_points(fork_map.network, matches.states[1:2], np.array([170.0]))
    assert {"lat": lat, "lon": lon} == pytest.approx(fork_map.point(expected), abs=2e-4)


@pytest.mark.parametrize(("interval_s", "expected"), [(55, ["abcd"]), (9, ["ab", "cd"])])
def test_elapsed_time_rules_out_long_transition(interval_s, expected):
    picture = """
        a---b-------c---d
            |       |
            |       |
            e-------f
    """
    drawn = draw_map(picture, {"ab": {}, "cb": {"oneway": "yes"}, "cd": {}, "befc": {}})
    points = [
        drawn.position(name, fraction) for name in ("ab", "cd") for fraction in (0.2, 0.5, 0.8)
    ]
    times = np.array([0, 3, 6, 6, 9, 12.0]) + np.repeat([0, interval_s], 3)
    assert format_pieces(drawn, match_trace(drawn, build_fixes(points, time=times))) == expected


@pytest.mark.parametrize("seed", range(25))
def test_random_traces_give_legal_pieces_consistent_with_their_fixes(town, seed):
    rng = np.random.default_rng(seed)
    fix_offsets = np.cumsum([0, *rng.choice([1, 2, 3, 20, 150], 8)])
    fix_count = fix_offsets[-1]
    moves = rng.normal(size=(2, fix_count)) * rng.choice([0, 3, 40, 400], fix_count)
    x, y = moves.cumsum(axis=1) / 3

    def insert_missing_values(values):
        return np.where(rng.random(fix_count) < rng.choice([0, 0.2, 1]), np.nan, values)

    intervals_s = rng.choice([0, 1, 15, 120, 1e4], fix_count, p=[0.1, 0.3, 0.4, 0.15, 0.05])
    times = insert_missing_values(intervals_s.cumsum())
    accuracy = insert_missing_values(rng.choice([0, 3, 50, 1e6], fix_count))
    heading = insert_missing_values(360 * rng.random(fix_count))
    fixes = Fixes(*town.projection.unproject(x, y), times, accuracy, heading)
    matches = Matcher(town).match(fixes, fix_offsets)

    routes = convert_to_routes(town, matches)
    is_matched = matches.fixes["status"] == Status.MATCHED
    records = matches.fixes[is_matched]
    fix_trips = compute_row_indices(fix_offsets)[is_matched]
    step_offsets = matches.state_offsets[matches.piece_offsets]
    steps = step_offsets[fix_trips] + records["step"]
    assert ((step_offsets[fix_trips] <= steps) & (steps < step_offsets[fix_trips + 1])).all()
    lon, lat = interpolate_points(town, routes.segment[steps], records["offset_m"]).T
    matched_x, matched_y = town.projection.project(lat, lon)
    distances_m = np.hypot(matched_x - x[is_matched], matched_y - y[is_matched])
    np.testing.assert_allclose(distances_m, records["distance"], atol=0.1)
    assert ((matches.pieces["confidence"] >= 0) & (matches.pieces["confidence"] <= 1)).all()
    assert np.isfinite(compute_piece_lengths(town, matches)).all()
    has_pieces = matches.trips["pieces"] > 0
    np.testing.assert_allclose(matches.current["probability"].sum(axis=1), has_pieces)
    last_states = matches.states[step_offsets[1:][has_pieces] - 1]
    np.testing.assert_array_equal(matches.current["state"][has_pieces, 0], last_states)


def test_prematched_trips_are_split_at_unknown_ids_and_illegal_turns(fork_map):
    network = fork_map.network

    def convert_steps(steps, by_node):
        trips = PrematchedTrips(TripLabels(["1"], [""], np.zeros(1)), [steps], by_node)
        return format_pieces(fork_map, convert_prematched_trips(network, trips))

    def format_node_ids(nodes):
        return [str(ord(node)) for node in nodes]

    assert convert_steps(format_node_ids("abbfgez"), by_node=True) == ["abez"]
    assert convert_steps(format_node_ids("ab?ez"), by_node=True) == ["ab", "ez"]
    with_invalid_id = [*format_node_ids("ab"), "x", *format_node_ids("ez")]
    assert convert_steps(with_invalid_id, by_node=True) == ["ab", "ez"]
    ab, ez = network.format_segment_ids(np.array([fork_map.segment("ab"), fork_map.segment("ez")]))
    assert convert_steps([ab, ez, "1:2:3", ab], by_node=False) == ["ab", "ez", "ab"]


def test_only_a_long_decoding_is_declared_as_a_long_step(blocks_map, monkeypatch):
    declarations = []
    monkeypatch.setattr(
        "irl_core.matching.matcher.declare_long_step", lambda: declarations.append(1)
    )
    fixes = build_fixes(simulate_drive(blocks_map, "abcdej"))
    expected = match_trace(blocks_map, fixes)
    assert not declarations

    monkeypatch.setattr("irl_core.matching.matcher._MAX_SHORT_STEP_STATES", 3)
    matches = match_trace(blocks_map, fixes)
    assert declarations
    assert all(map(np.array_equal, matches, expected, strict=True))
