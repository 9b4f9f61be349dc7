"""Fit one set of costs on one network: feature weights, and offsets for segments and turns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from irl_core.errors import DivergenceError
from irl_core.models.route_choice.analysis import analyze_network
from irl_core.models.route_choice.context_classes import LatentClass
from irl_core.models.route_choice.linear_costs import (
    CostParameters,
    LinearCosts,
    build_feature_terms,
    build_offset_terms,
    compute_parameter_keys,
)
from irl_core.models.route_choice.mixture import Component
from irl_core.network.features import Costs, get_feature_names
from irl_core.network.network import Network
from irl_core.optimization.lbfgs import MinimizationResult
from irl_core.solver import (
    Factors,
    SymbolicFactorization,
    compute_log_partitions,
    factorise,
)
from irl_core.training.convergence import raise_until_convergent
from irl_core.training.loss import (
    BARRIER_WEIGHT,
    NegativeLogPosterior,
    RouteLikelihood,
    fit_parameters,
)
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Floats, Ints
from irl_core.utils.executor import Partitioned
from irl_core.utils.memory import release_free_memory
from irl_core.utils.progress import ProgressCallback, ProgressEvent

_MIN_ROUTE_WEIGHT = 0.02  # a lighter route is not worth its solve
_CHILD_PRECISION_FACTOR = 4.0  # a class is closer to its parent than the base class to the prior
_PRIOR_COST_FACTOR = 0.9  # the prior class's costs converge even if scaled by this


class OptimizerOptions(NamedTuple):
    """When a fit stops, and how far it stays from divergence."""

    tolerance: float = 3e-3  # nats per route
    max_steps: int = 400
    barrier_weight: float = BARRIER_WEIGHT


DEFAULT_OPTIONS = OptimizerOptions()


@dataclass(frozen=True)
class TrialClass:
    """A class during training. It gives probabilities, but no shortest routes.

    Most trial classes are discarded, so only `build_latent_class` pays for the second
    factorisation that shortest routes need.
    """

    network: Network
    symbolic: SymbolicFactorization
    parameters: CostParameters
    costs: Costs
    parent: int = -1
    context_value: str = ""

    @cached_property
    def _factors(self) -> Factors:
        return factorise(self.symbolic, self.costs.turn)

    def compute_log_probabilities(self, routes: Routes) -> Floats:
        """Return log P(route | its end segments) for each route."""
        pairs = routes.build_od_pairs(self.network)
        log_partitions = compute_log_partitions(self.symbolic, self._factors, pairs)
        return -(routes.compute_costs(self.costs.turn) + log_partitions)

    def build_latent_class(self) -> LatentClass:
        """Return the class as it is served. Raises DivergenceError if the costs diverge."""
        shortest_path_factors = factorise(self.symbolic, self.costs.turn, max_product=True)
        component = Component(self.costs, self._factors, shortest_path_factors)
        return LatentClass(component, self.parameters, self.parent, self.context_value)


class Fitter:
    """Runs the fits on one network.

    Attributes:
        converged: Whether every fit converged that had the default step limit.
        losses: For each stage, the loss per route at each step of its first fit.
    """

    def __init__(
        self,
        network: Network,
        symbolic: SymbolicFactorization,
        progress: ProgressCallback,
    ) -> None:
        self.network = network
        self.symbolic = symbolic
        self.progress = progress
        self.feature_names = get_feature_names(network)
        self.converged = True
        self.losses: dict[str, list[float]] = {}
        self._feature_terms = build_feature_terms(network)

    @classmethod
    def from_network(cls, network: Network, progress: ProgressCallback) -> Fitter:
        """Run the symbolic analysis of `network`, and return a fitter for it."""
        progress(ProgressEvent("Ordering the map"))
        symbolic = analyze_network(network)
        return cls(network, symbolic, progress)

    @cached_property
    def parameter_keys(self) -> Ints:
        """The value for `RouteChoice.parameter_keys`."""
        return compute_parameter_keys(self.network, self.feature_names)

    @cached_property
    def _offset_costs(self) -> LinearCosts:
        return self.build_offset_costs(1.0)

    def build_feature_costs(self) -> LinearCosts:
        """Return the cost model with feature weights only."""
        return LinearCosts(self.network, self._feature_terms)

    def build_offset_costs(self, precision: float) -> LinearCosts:
        """Return the cost model with feature weights, and offsets whose prior has `precision`."""
        offset_terms = build_offset_terms(self.network, precision)
        return LinearCosts(self.network, self._feature_terms, offset_terms)

    def build_child_costs(self, precision: float, parent: CostParameters) -> LinearCosts:
        """Return the cost model of a context class, whose prior is centred on its `parent`."""
        linear_costs = self.build_offset_costs(precision)
        linear_costs.prior_mean = parent.to_vector()
        linear_costs.prior_precision *= _CHILD_PRECISION_FACTOR
        return linear_costs

    def build_trial_class(
        self, parameters: CostParameters, parent: int = -1, context_value: str = ""
    ) -> TrialClass:
        """Return the class with `parameters`, without checking that its costs converge."""
        costs = self.compute_costs(parameters)
        return TrialClass(self.network, self.symbolic, parameters, costs, parent, context_value)

    def build_prior_class(self, weights: Mapping[str, float] | None = None) -> LatentClass:
        """Return the class of `build_prior_parameters`."""
        return self.build_trial_class(self.build_prior_parameters(weights)).build_latent_class()

    def build_prior_parameters(self, weights: Mapping[str, float] | None = None) -> CostParameters:
        """Return the prior's feature weights, overridden by name with `weights`, made feasible."""
        feature_weights = self.build_feature_costs().prior_mean
        for name, weight in (weights or {}).items():
            feature_weights[self.feature_names.index(name)] = weight
        parameters = CostParameters.from_weights(self.network, feature_weights)
        return self.make_feasible(parameters, _PRIOR_COST_FACTOR)

    def compute_costs(self, parameters: CostParameters) -> Costs:
        """Return the cost of each segment and each turn, in nats."""
        return self._offset_costs.compute_costs(parameters.to_vector())

    def make_feasible(self, parameters: CostParameters, cost_factor: float = 1.0) -> CostParameters:
        """Raise the weight of the feature `segment` until costs times `cost_factor` converge."""

        def try_increase(increase: float) -> CostParameters:
            feature_weights = parameters.feature_weights.copy()
            feature_weights[self.feature_names.index("segment")] += increase
            raised = parameters._replace(feature_weights=feature_weights)
            factorise(self.symbolic, cost_factor * self.compute_costs(raised).turn)
            return raised

        return raise_until_convergent(try_increase)

    def fit(
        self,
        stage: str,
        linear_costs: LinearCosts,
        routes: Partitioned[Routes],
        weights: Partitioned[Floats],
        start: CostParameters,
        options: OptimizerOptions = DEFAULT_OPTIONS,
    ) -> TrialClass:
        """Return the maximum a posteriori class for the weighted `routes`.

        `stage` names the fit in progress events and in `losses`. `start` may be infeasible.
        """
        max_weight = weights.map(lambda weights: weights.max(initial=0)).reduce(max).fetch()
        min_weight = min(_MIN_ROUTE_WEIGHT, max_weight)
        weights = weights.map(lambda weights: np.where(weights >= min_weight, weights, 0))
        likelihood = RouteLikelihood(
            self.network, self.symbolic, routes, weights, is_reproducible=True
        )

        def report_step(step: int, loss: float) -> None:
            detail = f"{stage}, step {step}, {loss:.3f} nats"
            self.progress(ProgressEvent("Learning routes", detail=detail))

        objective = NegativeLogPosterior(linear_costs, likelihood, options.barrier_weight)

        def fit_from(parameters: CostParameters) -> MinimizationResult:
            return fit_parameters(
                objective,
                linear_costs.pack_parameters(parameters),
                report_step,
                tolerance=options.tolerance,
                max_steps=options.max_steps,
            )

        try:
            result = fit_from(start)
        except DivergenceError:  # only the first evaluation raises it
            result = fit_from(self.make_feasible(start))
        release_free_memory()
        self.losses.setdefault(stage, np.round(result.losses, 4).tolist())
        if options.max_steps >= DEFAULT_OPTIONS.max_steps and not result.converged:
            self.converged = False
        return self.build_trial_class(linear_costs.unpack_parameters(result.parameters))
