"""Train route choice with a method of the registry, in the form that is stored and served."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize_scalar

from irl_core.methods.registry import get_method_spec, method
from irl_core.models.route_choice.context_classes import RouteChoice
from irl_core.models.route_choice.linear_costs import CostParameters
from irl_core.problem import Learned, sum_counts
from irl_core.solver import compute_log_partitions
from irl_core.training.convergence import make_convergent
from irl_core.training.driver_weights import compute_trip_weights
from irl_core.training.fitter import Fitter
from irl_core.training.privacy import PrivacyFilter
from irl_core.training.road_problem import RoadProblem
from irl_core.training.route_choice import build_route_choice
from irl_core.training.trial_mixture import TrialMixture
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Floats
from irl_core.utils.progress import ProgressEvent

_OFFSET_PRECISION = 4.0
_MAX_SCALE_ROUTES = 1000
_LOG_SCALE_BOUNDS = -4.0, 2.0
_PROJECTION_RIDGE = 0.01


def sample_capped_routes(fitter: Fitter, trips: Demonstrations, rng: np.random.Generator) -> Routes:
    """Sample each trip with its weight as the probability, since these methods take no weights."""
    weights = compute_trip_weights(fitter.network, trips)
    return trips.filter(rng.random(trips.trip_count) * weights.max() < weights).routes


def build_road_problem(fitter: Fitter, routes: Routes, name: str = "") -> RoadProblem:
    """Return the problem for `routes`, with offsets if the method `name` supports them."""
    if name and get_method_spec(name).supports_offsets:
        linear_costs = fitter.build_offset_costs(_OFFSET_PRECISION)
    else:
        linear_costs = fitter.build_feature_costs()
    return RoadProblem(linear_costs, fitter.symbolic, routes, fitter.build_prior_class().parameters)


def run_method(fitter: Fitter, routes: Routes, name: str, rng: np.random.Generator) -> Learned:
    """Return what the method `name` learns. Raises InputError if its library is missing."""

    def report_step(step: int, step_count: int) -> None:
        fitter.progress(ProgressEvent(f"Learning routes by {name}", step, step_count))

    return method(name)(build_road_problem(fitter, routes, name), rng, report_step)


def train_with_method(
    name: str,
    fitter: Fitter,
    trips: Demonstrations,
    privacy: PrivacyFilter,
    time_zone: str,
    seed: int,
) -> RouteChoice:
    """Return the route choice that the method `name` learns from the shared pieces of `trips`.

    If `privacy` leaves no piece, the result has the prior's costs.
    """
    shared_trips, _ = privacy.split_trips(fitter.network, trips)
    if not shared_trips.trip_count:
        return _build_single_class(fitter, fitter.build_prior_class().parameters, time_zone)
    rng = np.random.default_rng(seed)
    routes = sample_capped_routes(fitter, shared_trips, rng)
    learned = run_method(fitter, routes, name, rng)
    scale = 1.0
    if learned.probability != "global":
        # One map-wide number. On the shared pieces alone, it would be overconfident.
        whole_routes = sample_capped_routes(fitter, trips, rng)
        scale = _fit_cost_scale(fitter, whole_routes, learned.costs)
    turn_costs, _ = make_convergent(fitter.symbolic, scale * learned.costs)
    if learned.weights is None:
        weights = _project_onto_features(fitter, routes, turn_costs)
        parameters = CostParameters.from_weights(fitter.network, weights)
    elif get_method_spec(name).supports_offsets:
        parameters = CostParameters.from_vector(fitter.network, scale * learned.weights)
    else:
        parameters = CostParameters.from_weights(fitter.network, scale * learned.weights)

    # The turn offsets take up whatever the weights do not explain.
    residuals = turn_costs - fitter.compute_costs(parameters).turn
    parameters = parameters._replace(turn_offsets=parameters.turn_offsets + residuals)
    diagnostics = {**learned.notes, "scale": round(scale, 4)}
    converged = diagnostics.pop("converged", True)
    choice = _build_single_class(fitter, parameters, time_zone)
    return replace(choice, converged=converged, diagnostics=diagnostics)


def _build_single_class(fitter: Fitter, parameters: CostParameters, time_zone: str) -> RouteChoice:
    mixture = TrialMixture(
        classes=(fitter.build_trial_class(fitter.make_feasible(parameters)),),
        outlier_classes=(),
        outlier_weight=0.0,
        feature_only_weights=parameters.feature_weights,
        offset_precision=_OFFSET_PRECISION,
    )
    return build_route_choice(fitter, mixture, time_zone)


def _fit_cost_scale(fitter: Fitter, routes: Routes, turn_costs: Floats) -> float:
    """Return the maximum-likelihood factor that converts `turn_costs` to nats."""
    routes = routes.take(np.arange(min(routes.route_count, _MAX_SCALE_ROUTES)))
    pairs = routes.build_od_pairs(fitter.network)

    def compute_loss(log_scale: float) -> float:
        costs, factors = make_convergent(fitter.symbolic, np.exp(log_scale) * turn_costs)
        log_partitions = compute_log_partitions(fitter.symbolic, factors, pairs)
        return float((routes.compute_costs(costs) + log_partitions).sum())

    result = minimize_scalar(compute_loss, bounds=_LOG_SCALE_BOUNDS, options={"xatol": 0.05})
    return float(np.exp(result.x))


def _project_onto_features(fitter: Fitter, routes: Routes, turn_costs: Floats) -> Floats:
    """Return feature weights for display, by ridge regression of the driven turns' costs."""
    problem = build_road_problem(fitter, routes)
    features = problem.features
    turn_counts = sum_counts(problem.demonstrations)
    gram_matrix = (features.T @ features.multiply(turn_counts[:, None])).toarray()
    gram_matrix += _PROJECTION_RIDGE * np.eye(len(gram_matrix))
    residuals = turn_costs - features @ problem.prior_mean
    change = np.linalg.solve(gram_matrix, features.T @ (turn_counts * residuals))
    return np.asarray(problem.prior_mean + change)
