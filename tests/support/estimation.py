"""A drawn grid, routes simulated on it from known coefficients, and a dense likelihood."""

from dataclasses import replace

import numpy as np

from irl_core.models.route_choice.distribution import RouteDistribution
from irl_core.models.route_choice.linear_costs import CostParameters
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.training.estimation.fit import Specification, fit_model
from irl_core.training.estimation.statistics import summarize_fit
from irl_core.training.fitter import Fitter
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import compute_offsets
from irl_core.utils.progress import ignore_progress
from tests.support.drawing import draw_map

PICTURE = """
    o---a-----b---c-------d
        |     |   |       |
    p---e-----f---g-------h
        |     |   |       |
        |     |   |       |
        i-----j---k-------l---z
              |
              y
"""
WAYS = ["oabcd", "pefgh", "ijklz", "aei", "bfjy", "cgk", "dhl"]
SPEEDS = ["30", "50", "70", "20", "40", "60", "30"]
TRUE_COEFFICIENTS = {"travel_time": 4.0, "left": 0.7, "class_down": 0.5}
OD_PAIRS = [("oa", "lz"), ("pe", "lz"), ("oa", "jy")]


def build_grid(oneway):
    """Return the drawn map and its fitter. With one-way streets, it has no loops."""
    road_classes = ["primary", "residential", "secondary", "tertiary"] * 2
    ways = {
        way: {"oneway": oneway, "maxspeed": speed, "highway": road_class}
        for way, speed, road_class in zip(WAYS, SPEEDS, road_classes, strict=False)
    }
    drawn = draw_map(PICTURE, ways)
    return drawn, Fitter.from_network(drawn.network, ignore_progress)


def build_trips(network, walks, **fields):
    """Return one trip for each list of segments in `walks`."""
    offsets = compute_offsets(list(map(len, walks)))
    trip_count = len(walks)
    trips = Demonstrations(
        fingerprint=np.arange(trip_count),
        driver=np.zeros(trip_count, np.int64),
        departure=np.full(trip_count, np.nan),
        context={},
        end_observed=np.ones(trip_count, bool),
        gps_noise_m=np.zeros(trip_count),
        duration=np.full(trip_count, np.nan),
        route_offsets=np.arange(trip_count + 1),
        routes=Routes.from_segments(network, offsets, np.concatenate(walks)),
        entry_seconds=np.full(offsets[-1], np.nan),
    )
    return replace(trips, **fields)


def sample_trips(drawn, fitter, coefficients, trips_per_pair, seed, **context):
    """Return trips between `OD_PAIRS`, which all have the values in `context`."""
    weights = np.array([coefficients.get(name, 0.0) for name in fitter.feature_names])
    trial_class = fitter.build_trial_class(CostParameters.from_weights(drawn.network, weights))
    model = RouteModel(
        drawn.network, fitter.symbolic, (trial_class.build_latent_class().component,)
    )
    rng = np.random.default_rng(seed)
    walks = []
    for pair in OD_PAIRS:
        distribution = RouteDistribution.from_waypoints(model, *map(drawn.segment, pair))
        walks += [route.segments for route in distribution.sample_routes(trips_per_pair, rng)]
    columns = {name: [value] * len(walks) for name, value in context.items()}
    return build_trips(drawn.network, walks, context=columns)


def estimate_terms(fitter, trips, use, fixed=None, start=None, errors=None):
    """Return the result of `routecast.estimate`, with each trip's index as its id."""
    specification = Specification.from_names(
        fitter.feature_names, list(trips.context), use, fixed, start
    )
    trip_ids = list(map(str, range(trips.trip_count)))
    return summarize_fit(fit_model(fitter, trips, specification), trips, trip_ids, errors)


def get_estimated_column(result, column):
    rows = result["coefficients"]
    return np.array([row[column] for row in rows if row["feature"] in result["estimated"]])


def build_dense_weights(fitter, coefficients):
    """Return the matrix `M` of turn weights, for `coefficients` by feature name."""
    network = fitter.network
    weights = np.array([coefficients.get(name, 0.0) for name in fitter.feature_names])
    costs = fitter.build_feature_costs().build_design_matrix() @ weights
    matrix = np.zeros((network.state_count, network.state_count))
    np.add.at(matrix, (network.turns.tail, network.turns.head), np.exp(-costs))
    return matrix


def compute_dense_log_likelihood(matrix, routes):
    """Return the log-likelihood of `routes` from a dense inverse, without via-way restrictions."""
    partitions = np.linalg.inv(np.eye(len(matrix)) - matrix)
    total = 0.0
    for index in range(routes.route_count):
        segments = routes.get_segments(index)
        total += np.log(matrix[segments[:-1], segments[1:]]).sum()
        total -= np.log(partitions[segments[0], segments[-1]])
    return total
