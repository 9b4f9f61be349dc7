"""The route prediction metrics of Ziebart et al. (2008)."""

import math
from typing import NamedTuple

import numpy as np

from irl_core.matching.driven_route import DrivenRoute
from irl_core.metrics.baselines import compute_baseline_costs, find_shortest_routes
from irl_core.models.route_choice.context_classes import RouteChoice
from irl_core.models.route_choice.detours import DrivenTrip, score_trips
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.route_choice.top_routes import route_waypoints
from irl_core.network.network import Network
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Array, Bools, Floats, Ints
from irl_core.utils.threads import map_in_threads

MATCH90_THRESHOLD = 0.9
_MIN_OD_DISTANCE_M = 500.0  # in a straight line; a round trip shows no route choice
_CALIBRATION_BIN_EDGES = (0.1, 0.25, 0.5, 0.75)
_ROUTES_PER_TASK = 256


class RouteScores(NamedTuple):
    """A value for each driven route. The best route is the likeliest between the same segments."""

    log_probability: Floats
    match: Floats  # the distance match with the best route
    best_probability: Floats
    best_length_m: Floats
    is_best: Floats  # 1 if the driven route is the best route, else 0
    anomaly_score: Floats

    def compute_means(self) -> dict[str, float]:
        """Return the mean `log_probability` in nats, and `match` and `match90` in percent."""
        log_probability = round(float(self.log_probability.mean()), 3)
        return {"log_probability": log_probability} | compute_match_means(self.match)


def compute_match_means(distance_matches: Floats) -> dict[str, float]:
    """Return `match`, the mean, and `match90`, the fraction of at least 0.9; both in percent."""
    return {
        "match": round(100 * float(distance_matches.mean()), 1),
        "match90": round(100 * float((distance_matches >= MATCH90_THRESHOLD).mean()), 1),
    }


def compute_distance_match(network: Network, driven: Array, predicted: Array) -> float:
    """Return the fraction of the length of the `driven` segments that is also `predicted`.

    The first and last segments count half, because they are partly driven.
    """
    lengths_m = network.segments.length[driven] + 1e-9
    lengths_m[[0, -1]] /= 2
    is_predicted = (driven[:, None] == predicted).any(axis=1)
    return float(lengths_m[is_predicted].sum() / lengths_m.sum())


def compute_distance_matches(network: Network, routes: Routes, predictions: list[Array]) -> Floats:
    """Return the distance match of each of `routes` with the segments predicted for it."""
    return np.array(
        [
            compute_distance_match(network, routes.get_segments(index), predicted)
            for index, predicted in enumerate(predictions)
        ]
    )


def is_point_to_point(network: Network, trips: Demonstrations) -> Bools:
    """Return whether each trip is one piece whose ends are at least 500 m apart."""
    midpoints = network.complex_midpoints
    distances_m = np.abs(midpoints[trips.first_segments] - midpoints[trips.last_segments])
    return np.asarray((np.diff(trips.route_offsets) == 1) & (distances_m >= _MIN_OD_DISTANCE_M))


def compute_baseline_matches(
    choice: RouteChoice, train_turn_counts: Ints, test_routes: Routes
) -> dict[str, Floats]:
    """Return the distance match of each of `test_routes`, by the name of the baseline."""
    network = choice.network
    matches = {}
    for name, turn_costs in compute_baseline_costs(network, train_turn_counts).items():
        predictions = find_shortest_routes(network, choice.symbolic, turn_costs, test_routes)
        matches[name] = compute_distance_matches(network, test_routes, predictions)
    return matches


def compute_calibration_bins(probabilities: Array, outcomes: Array) -> list[dict[str, float]]:
    """Return a reliability table of predicted `probabilities` against binary `outcomes`.

    Each non-empty bin has its count `trips`, and in percent its mean probability `stated` and its
    mean outcome `right`.
    """
    bins = np.searchsorted(_CALIBRATION_BIN_EDGES, probabilities)
    return [
        {
            "trips": int((bins == index).sum()),
            "stated": round(100 * float(probabilities[bins == index].mean()), 1),
            "right": round(100 * float(outcomes[bins == index].mean()), 1),
        }
        for index in np.unique(bins)
    ]


def score_routes(choice: RouteChoice, trips: Demonstrations) -> RouteScores:
    """Return the scores of each route of `trips`, under the model for its trip's context."""
    trip_classes = np.array(list(map(choice.find_class, trips.build_contexts(choice.time_zone))))
    route_classes = trip_classes[trips.route_trip]
    scores = np.empty((len(RouteScores._fields), len(route_classes)))
    tasks = []
    for class_index in np.unique(route_classes):
        indices = np.flatnonzero(route_classes == class_index)
        tasks += np.array_split(indices, len(indices) // _ROUTES_PER_TASK + 1)

    def score_task(indices: Array) -> None:
        model = choice.models[route_classes[indices[0]]]
        scores[:, indices] = _score_class(model, trips.routes.take(indices))

    map_in_threads(score_task, tasks)
    return RouteScores._make(scores)


def _score_class(model: RouteModel, routes: Routes) -> RouteScores:
    """Return the scores of `routes`, each of which has a nonzero probability in `model`."""
    network = model.network
    origins = routes.segment[routes.offsets[:-1]].tolist()
    destinations = routes.segment[routes.offsets[1:] - 1].tolist()
    best_routes = route_waypoints(model, origins, destinations).list_routes()
    trips = [
        DrivenTrip(DrivenRoute.from_routes(network, routes.get_route(index)))
        for index in range(routes.route_count)
    ]
    rows = []
    for trip, statistics, best_route in zip(
        trips, score_trips(model, trips), best_routes, strict=True
    ):
        driven = trip.route.pieces.segment
        is_best = np.array_equal(driven, best_route.segments)
        best_surprisal = math.log(model.mixture_weights[0]) - best_route.log_joints[0]
        rows.append(
            (
                statistics.log_probability,
                compute_distance_match(network, driven, best_route.segments),
                math.exp(best_route.log_probability),
                network.segments.length[best_route.segments[1:]].sum(),
                is_best,
                best_surprisal if is_best else statistics.anomaly_score,
            )
        )
    return RouteScores._make(np.transpose(rows))
