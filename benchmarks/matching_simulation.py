"""Compare the matcher's accuracy with Valhalla's, on simulated trips with known routes."""

from itertools import batched, product
from typing import NamedTuple

import numpy as np
from matching_scores import build_matched_lines, compute_mean_f1
from paths import MAP_DIRECTORY
from peer_matching import serialize_trips
from porto_trips import take_trips
from processes import run_peer

from irl_core.matching.matcher import Matcher
from irl_core.models.route_choice.analysis import analyze_network
from irl_core.models.route_choice.mixture import RouteModel, factorise_component
from irl_core.network.features import Costs, compute_prior_costs
from irl_core.network.geometry import build_route_line
from irl_core.network.network import Network
from irl_core.network.readers.load import load_network
from irl_core.network.tags.car import Flag, RoadClass
from irl_core.simulation import simulate_fleet
from irl_core.trips.traces import Fixes
from irl_core.utils.arrays import Bools, Floats, Ints

CITIES = ("milan", "malta", "san-francisco")
NOISE_LEVELS_M = (5, 15, 30)
TRIP_COUNT_BY_INTERVAL_S = {1: 30, 15: 100, 60: 100}
OVERSAMPLING_FACTOR = 5  # trips on restricted roads are discarded
EXTRA_TURN_COST = 0.1  # nats; keeps the sum over routes finite where ways became cheap
# Valhalla is scored by the best of these in each scenario. Each is beta, the turn penalty factor,
# and the interpolation distance as a multiple of the noise.
VALHALLA_SETTINGS = (
    (3, 200, 2),
    (10, 50, 2),
    (10, 200, 5),
    (30, 200, 2),
    (30, 500, 5),
    (100, 500, 2),
)


class Scenario(NamedTuple):
    """Simulated trips at one noise level and sampling interval."""

    noise_m: int
    interval_s: int
    fixes: Fixes
    fix_offsets: Ints
    true_lines: list[Floats]


def build_perturbed_model(network: Network, rng: np.random.Generator) -> RouteModel:
    """Return a model whose cost of each way is the matcher's times a log-normal factor."""
    prior_costs = compute_prior_costs(network)
    way_ids, way_indices = np.unique(network.segments.way, return_inverse=True)
    way_factors = rng.lognormal(0, 0.5, len(way_ids))
    cost_changes = prior_costs.segment * (way_factors[way_indices] - 1)
    turn_costs = prior_costs.turn + cost_changes[network.turn_segment] + EXTRA_TURN_COST
    costs = Costs(prior_costs.segment + cost_changes, turn_costs)
    symbolic = analyze_network(network)
    return RouteModel(network, symbolic, (factorise_component(symbolic, costs),))


def mark_restricted_segments(network: Network) -> Bools:
    """Return a mask of the segments that Valhalla may exclude for cars."""
    segments = network.segments
    flags = Flag.PRIVATE | Flag.BUS_OR_TAXI | Flag.LOCAL_ACCESS | Flag.ENDS_AT_FIXED_BARRIER
    is_restricted = (segments.flags & flags) > 0
    is_restricted |= segments.barriers > 0  # gates
    is_restricted |= segments.road_class >= RoadClass.SERVICE
    return np.asarray(is_restricted)


def simulate_scenario(
    model: RouteModel, noise_m: int, interval_s: int, rng: np.random.Generator
) -> Scenario:
    """Return simulated trips that use no restricted segment."""
    network = model.network
    trip_count = TRIP_COUNT_BY_INTERVAL_S[interval_s]
    trips, routes = simulate_fleet(
        model, OVERSAMPLING_FACTOR * trip_count, rng, noise=noise_m, interval=interval_s
    )
    is_restricted = mark_restricted_segments(network)
    is_public = [not is_restricted[route.segments].any() for route in routes]
    indices = np.flatnonzero(is_public)[:trip_count]
    true_lines = [
        build_route_line(network, routes[index].segments, routes[index].start, routes[index].end)
        for index in indices
    ]
    fixes, fix_offsets = take_trips(trips.fixes, trips.fix_offsets, indices)
    return Scenario(noise_m, interval_s, fixes, fix_offsets, true_lines)


def build_valhalla_settings(noise_m: int) -> list[dict[str, int]]:
    """Return Valhalla's matcher options for each entry of `VALHALLA_SETTINGS`."""
    return [
        {
            "sigma_z": noise_m,
            "gps_accuracy": noise_m,
            "search_radius": max(50, 3 * noise_m),
            "breakage_distance": 5000,
            "beta": beta,
            "turn_penalty_factor": turn_penalty,
            "interpolation_distance": interpolation_factor * noise_m,
        }
        for beta, turn_penalty, interpolation_factor in VALHALLA_SETTINGS
    ]


def print_city_accuracy(peer_python: str, city: str) -> None:
    """Print both matchers' F1 for each scenario on the map of `city`."""
    map_path = MAP_DIRECTORY / f"{city}.osm.pbf"
    network = load_network(map_path)
    rng = np.random.default_rng(3)
    model = build_perturbed_model(network, rng)
    scenarios = [
        simulate_scenario(model, noise_m, interval_s, rng)
        for noise_m, interval_s in product(NOISE_LEVELS_M, TRIP_COUNT_BY_INTERVAL_S)
    ]
    batches = [
        {
            "trips": serialize_trips(network, scenario.fixes, scenario.fix_offsets),
            "settings": settings,
        }
        for scenario in scenarios
        for settings in build_valhalla_settings(scenario.noise_m)
    ]
    job = {"map": str(map_path), "costing": "auto", "batches": batches}
    batch_results = run_peer(peer_python, "valhalla", job)["batches"]
    result_groups = batched(batch_results, len(VALHALLA_SETTINGS), strict=True)

    matcher = Matcher(network)
    for scenario, results in zip(scenarios, result_groups, strict=True):
        noise_m = matcher.estimate_noise(scenario.fixes, scenario.fix_offsets)
        matches = matcher.match(scenario.fixes, scenario.fix_offsets, noise_m, thread_count=1)
        score = compute_mean_f1(scenario.true_lines, build_matched_lines(network, matches))
        peer_scores = [compute_mean_f1(scenario.true_lines, result["routes"]) for result in results]
        print(
            f"{city:<14} {scenario.noise_m:7} {scenario.interval_s:11}",
            f"{len(scenario.true_lines):6} {score:10.1f} {max(peer_scores):9.1f} ",
            VALHALLA_SETTINGS[np.argmax(peer_scores)],
            "" if score >= max(peer_scores) else "BEHIND",
            flush=True,
        )


def print_simulated_accuracy(peer_python: str) -> None:
    """Print the table of F1 scores for all cities."""
    print("city           noise m  interval s  trips  routecast  Valhalla  its best setting")
    for city in CITIES:
        print_city_accuracy(peer_python, city)
