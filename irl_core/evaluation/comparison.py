"""A comparison of IRL methods on the same trips, by the metrics of Ziebart et al. (2008)."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from irl_core.errors import InputError
from irl_core.methods.registry import get_method_spec
from irl_core.metrics.baselines import compute_baseline_costs
from irl_core.metrics.routes import (
    compute_distance_matches,
    compute_match_means,
    is_point_to_point,
    score_routes,
)
from irl_core.problem import Learned
from irl_core.solver import compute_log_partitions
from irl_core.training.convergence import make_convergent
from irl_core.training.fitter import Fitter
from irl_core.training.other_methods import build_road_problem, run_method, sample_capped_routes
from irl_core.training.pipeline import split_validation_set
from irl_core.training.route_choice import refit_route_choice, train_route_choice
from irl_core.training.training_trips import TrainingTrips
from irl_core.trips.demonstrations import Demonstrations

Row = dict[str, Any]


class MethodComparison:
    """Trains methods on `train_set`, and scores them on the point-to-point trips `test_set`."""

    def __init__(self, fitter: Fitter, trips: Demonstrations, time_zone: str, seed: int) -> None:
        """Split `trips`. Raises InputError if no held-out trip is point-to-point."""
        self._fitter = fitter
        self._time_zone = time_zone
        self._seed = seed
        self.train_set, held_out = split_validation_set(trips, seed)
        self.test_set = held_out.filter(is_point_to_point(fitter.network, held_out))
        if not self.test_set.trip_count:
            raise InputError(
                "too few trips: no held-out one is unbroken, with its ends 500 m apart"
            )
        self._test_problem = build_road_problem(fitter, self.test_set.routes)

    def iterate_rows(self, methods: Sequence[str]) -> Iterator[Row]:
        """Yield rows of `method`, `log_probability`, `match`, `match90` and training `seconds`.

        The first is the fastest route. A method whose library is missing has only an `error`.
        """
        network = self._fitter.network
        baseline_costs = compute_baseline_costs(network, self.train_set.routes.count_turns(network))
        yield self._score_costs("time-based", Learned(baseline_costs["fastest route"]), 0.0)
        default_methods = [name for name in methods if get_method_spec(name).uses_default_pipeline]
        if default_methods:
            scores = self._evaluate_default_pipeline()
            for name in default_methods:
                yield {"method": name} | scores
            yield from self._evaluate_method("max-causal-entropy", "maxent, features only")
        for name in methods:
            if name not in default_methods:
                yield from self._evaluate_method(name, name)

    def _evaluate_default_pipeline(self) -> Row:
        start_time = time.perf_counter()
        train_set, validation_set = split_validation_set(self.train_set, self._seed + 1)
        network = self._fitter.network
        tuning_trips = TrainingTrips.build(network, train_set, is_filtered=False)
        choice = train_route_choice(self._fitter, tuning_trips, validation_set, self._time_zone)
        all_trips = TrainingTrips.build(network, self.train_set, is_filtered=False)
        choice = refit_route_choice(choice, all_trips, self._fitter.progress)
        elapsed_s = round(time.perf_counter() - start_time, 1)
        return score_routes(choice, self.test_set).compute_means() | {"seconds": elapsed_s}

    def _evaluate_method(self, name: str, label: str) -> Iterator[Row]:
        start_time = time.perf_counter()
        rng = np.random.default_rng(self._seed)
        try:
            routes = sample_capped_routes(self._fitter, self.train_set, rng)
            learned = run_method(self._fitter, routes, name, rng)
        except InputError as error:
            yield {"method": label, "error": str(error)}
            return
        elapsed_s = time.perf_counter() - start_time
        if name == "action":
            # The paper scores this model twice: as a policy, and as costs for a shortest route.
            yield self._score_costs(label, learned, elapsed_s, use_local_policy=True)
            yield self._score_costs("action costs", learned._replace(probability=None), elapsed_s)
        else:
            yield self._score_costs(label, learned, elapsed_s)

    def _score_costs(
        self, label: str, learned: Learned, elapsed_s: float, *, use_local_policy: bool = False
    ) -> Row:
        network = self._fitter.network
        routes = self.test_set.routes
        log_probability = self._compute_mean_log_probability(learned)
        optimal_turns = self._test_problem.find_optimal_turns(
            learned.costs, np.arange(routes.route_count), local=use_local_policy
        )
        predictions = [
            np.append(origin, network.turn_segment[turns])
            for origin, turns in zip(
                routes.segment[routes.offsets[:-1]], optimal_turns, strict=True
            )
        ]
        return {
            "method": label,
            "log_probability": None if log_probability is None else round(log_probability, 3),
            **compute_match_means(compute_distance_matches(network, routes, predictions)),
            "seconds": round(elapsed_s, 1),
        }

    def _compute_mean_log_probability(self, learned: Learned) -> float | None:
        """Return the mean over the test routes, or None if the method defines no probability."""
        symbolic = self._fitter.symbolic
        routes = self.test_set.routes
        if learned.probability == "global":
            costs, factors = make_convergent(symbolic, learned.costs)
            pairs = routes.build_od_pairs(self._fitter.network)
            log_z = compute_log_partitions(symbolic, factors, pairs)
            return -float((routes.compute_costs(costs) + log_z).mean())
        if learned.probability == "local":
            indices = np.arange(routes.route_count)
            action_values = self._test_problem.compute_action_values(learned.costs, indices)
            return float(action_values.compute_log_likelihood() / routes.route_count)
        return None
