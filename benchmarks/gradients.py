"""Time the gradient of the route likelihood, against SciPy's `splu` and at scale."""

from statistics import median

import numpy as np
from common import measure_repeats, read_peak_mb
from paths import NEW_YORK_MAP
from result_tables import Row, Table
from scipy.spatial import KDTree
from splu_baseline import build_turn_counter, estimate_splu_seconds, limit_to_one_core

import routecast
from irl_core.models.route_choice.endpoints import get_segment_states
from irl_core.models.route_choice.linear_costs import CostParameters
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.network.components import find_main_component_segments
from irl_core.network.network import Network
from irl_core.solver import ODPairs
from irl_core.training.fitter import Fitter
from irl_core.training.loss import NegativeLogPosterior, RouteLikelihood
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Array, compute_offsets
from irl_core.utils.progress import ignore_progress
from routecast.storage.trip_store import TripStore
from routecast.workflows.simulate import build_reference_model

DESTINATION_COUNT = 10_000
TRIPS_PER_DESTINATION = 100
TRIP_DISTANCE_RANGE_M = (2000, 10_000)


def measure_porto_gradient(store_location: str) -> list[Row]:
    """Measure one gradient over the routes that the store's live model was trained on."""
    store = routecast.Store.at(store_location)
    _, fleet_model = store.load_live()
    model = fleet_model.route_choice.base_model
    routes = TripStore(store).load_training_trips(fleet_model.sources).routes
    pairs = routes.build_od_pairs(model.network)
    origins = routes.segment[routes.offsets[:-1]]
    destinations = routes.segment[routes.offsets[1:] - 1]

    count_turns = build_turn_counter(model, pairs)
    count_turns()  # warm-up
    two_core_seconds = measure_repeats(7, count_turns)
    with limit_to_one_core():
        one_core_seconds = measure_repeats(7, build_turn_counter(model, pairs))
        peak_mb = read_peak_mb()
        splu_seconds = estimate_splu_seconds(model, origins, destinations, sample_size=300)
    return [
        Row("Gradient, Porto's matched trips", "`splu`", one_core_seconds, splu_seconds, peak_mb),
        Row(
            task="Gradient on two cores",
            baseline="one core",
            seconds=two_core_seconds,
            baseline_seconds=median(one_core_seconds),
            peak_mb=peak_mb,
            table=Table.ABSOLUTE,
        ),
    ]


def sample_destinations(network: Network, rng: np.random.Generator) -> Array:
    """Return `DESTINATION_COUNT` distinct segments of the main component."""
    return rng.choice(find_main_component_segments(network), DESTINATION_COUNT, replace=False)


def sample_origins(network: Network, destinations: Array, rng: np.random.Generator) -> Array:
    """Return, for each destination, the segment nearest to a random point 2 to 10 km from it."""
    segments = find_main_component_segments(network)
    midpoints = np.column_stack(network.midpoints)
    distances_m = rng.uniform(*TRIP_DISTANCE_RANGE_M, len(destinations))
    angles = 2 * np.pi * rng.random(len(destinations))
    displacements = distances_m[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    _, nearest = KDTree(midpoints[segments]).query(midpoints[destinations] + displacements)
    return np.asarray(segments[nearest])


def measure_new_york_gradient() -> list[Row]:
    """Measure one gradient over simulated trips that share no destination."""
    model = build_reference_model(routecast.build(NEW_YORK_MAP))
    rng = np.random.default_rng(0)
    destinations = sample_destinations(model.network, rng)
    origins = sample_origins(model.network, destinations, rng)
    pairs = ODPairs.from_states(origins, destinations)
    with limit_to_one_core():
        count_turns = build_turn_counter(model, pairs)
        count_turns()  # warm-up
        seconds = measure_repeats(3, count_turns)
        peak_mb = read_peak_mb()
        splu_seconds = estimate_splu_seconds(model, origins, destinations, sample_size=40)
    task = f"Gradient, New York, {DESTINATION_COUNT:,} simulated trips to distinct destinations"
    return [Row(task, "`splu`", seconds, splu_seconds, peak_mb)]


def find_least_cost_routes(model: RouteModel, origins: Array, destination: int) -> Routes:
    """Return the least-cost route from each segment of `origins` to the segment `destination`."""
    destination_states = get_segment_states(model.network, destination)
    sampler = model.build_path_sampler(0, destination_states, max_product=True)
    turn_offsets, turns = sampler.find_shortest_walks(origins)
    # A route has one step for its origin, which has no turn, and then one for each turn.
    walk_starts = turn_offsets[:-1]
    return Routes(
        offsets=compute_offsets(np.diff(turn_offsets) + 1),
        segment=np.insert(model.network.turn_segment[turns], walk_starts, origins),
        turn=np.insert(turns.astype(np.int32), walk_starts, -1),
    )


def simulate_million_routes(fitter: Fitter) -> tuple[Routes, CostParameters]:
    """Return a million least-cost routes under the prior's costs, and the prior's parameters."""
    network = fitter.network
    prior_class = fitter.build_prior_class()
    model = RouteModel(network, fitter.symbolic, (prior_class.component,))
    rng = np.random.default_rng(0)
    destinations = sample_destinations(network, rng)
    origins = sample_origins(network, destinations.repeat(TRIPS_PER_DESTINATION), rng)
    origin_groups = origins.reshape(-1, TRIPS_PER_DESTINATION)
    batches = [
        find_least_cost_routes(model, origin_group, destination)
        for origin_group, destination in zip(origin_groups, destinations, strict=True)
    ]
    return Routes.concatenate(batches), prior_class.parameters


def time_training_loss(fitter: Fitter, routes: Routes, parameters: CostParameters) -> list[float]:
    """Return the seconds of two evaluations of the feature-only loss and its gradient."""
    linear_costs = fitter.build_feature_costs()
    weights = np.ones(routes.route_count)
    likelihood = RouteLikelihood(fitter.network, fitter.symbolic, routes, weights)
    objective = NegativeLogPosterior(linear_costs, likelihood)
    return measure_repeats(2, objective.compute_loss, linear_costs.pack_parameters(parameters))


def measure_million_trip_gradient() -> list[Row]:
    """Compare a million simulated trips with a linear extrapolation from a tenth of them."""
    fitter = Fitter.from_network(routecast.build(NEW_YORK_MAP), ignore_progress)
    routes, parameters = simulate_million_routes(fitter)
    subset_indices = np.arange(0, routes.route_count, 10)
    subset_seconds = time_training_loss(fitter, routes.take(subset_indices), parameters)
    seconds = time_training_loss(fitter, routes, parameters)
    row = Row(
        task=f"Gradient, New York, a million simulated trips to {DESTINATION_COUNT:,} destinations",
        baseline="ten times 100,000 trips",
        seconds=seconds,
        baseline_seconds=10 * min(subset_seconds),
        peak_mb=read_peak_mb(),
        table=Table.ABSOLUTE,
    )
    return [row]
