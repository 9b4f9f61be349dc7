"""The default method: fit a mixture of a main and an outlier component. See docs/model.md."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from irl_core.models.route_choice.context_classes import LatentClass, RouteChoice
from irl_core.models.route_choice.linear_costs import CostParameters
from irl_core.network.network import Network
from irl_core.training.context_classes import add_context_classes, select_class_routes
from irl_core.training.feature_prior import FeaturePrior, build_feature_prior, exclude_rare_features
from irl_core.training.fitter import Fitter, OptimizerOptions, TrialClass
from irl_core.training.route_sample import RouteSample
from irl_core.training.training_trips import TrainingTrips
from irl_core.training.trial_mixture import TrialMixture, mix_log_probabilities
from irl_core.training.validation import ValidationRoutes
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Floats
from irl_core.utils.concurrency import run_concurrently
from irl_core.utils.executor import Partitioned
from irl_core.utils.hashing import find_keys
from irl_core.utils.progress import ProgressCallback
from irl_core.utils.threads import map_in_threads

_INITIAL_PRECISION = 2.0
_PRECISION_FACTOR = 4.0
_MIN_PRECISION = 0.1
_MAX_PRECISION = 200.0
_MAX_FEATURE_ROUTES = 2000  # enough for the feature-only fit
_FEATURE_OPTIONS = OptimizerOptions(tolerance=3e-3)
_OUTLIER_SURPRISAL_RATIO = 3.5  # at this multiple of the median surprisal, responsibility is 1/2
_MIN_MEDIAN_SURPRISAL = 2.0  # nats
# Outlier routes have loops, which pull their costs towards divergence, so the barrier is higher.
_OUTLIER_OPTIONS = OptimizerOptions(tolerance=3e-2, barrier_weight=3.0)
_OUTLIER_FEATURE_OPTIONS = _OUTLIER_OPTIONS._replace(tolerance=0.1)
_OUTLIER_PRECISION = 4.0
_INITIAL_OUTLIER_WEIGHT = 0.2
_OUTLIER_WEIGHTS = np.linspace(0.02, 0.4, 20)
_MIN_MIXTURE_GAIN = 0.1  # nats per route that justify a second component's time and memory
_DECISIVE_MIXTURE_GAIN = 0.5  # with this gain, the single component is not refitted to compare


class WarmStart(NamedTuple):
    """An earlier model on the same network, from which tuning starts.

    Attributes:
        choice: Supplies the feature weights and the offsets' precision.
        uses_offsets: Whether it also supplies the offsets. It must then not have been fitted on a
            validation trip, since the optimiser stops before it has forgotten its start.
    """

    choice: RouteChoice
    uses_offsets: bool


class _ComponentSamples(NamedTuple):
    """The training routes, weighted by each component's responsibility."""

    main: RouteSample
    outlier: RouteSample
    feature_prior: FeaturePrior  # for the main component


def train_route_choice(
    fitter: Fitter,
    train_set: TrainingTrips,
    validation_set: Demonstrations,
    time_zone: str,
    warm_start: WarmStart | None = None,
) -> RouteChoice:
    """Fit on `train_set`, and choose the precision, classes and mixture on `validation_set`."""
    sample = RouteSample.from_trips(train_set, time_zone)
    validation = ValidationRoutes.from_trips(fitter.network, validation_set, time_zone)
    mixture = _build_initial_mixture(fitter, sample, warm_start)
    samples = _split_by_component(fitter, mixture, sample)
    mixture = _fit_components(fitter, mixture, samples)
    mixture = _tune_outlier_weight(mixture, validation)
    mixture = _tune_precision(fitter, mixture, samples, validation)
    mixture = add_context_classes(fitter, mixture, samples.main, validation)
    mixture = _tune_outlier_weight(mixture, validation)

    single = replace(mixture, outlier_classes=(), outlier_weight=0.0)
    is_decisive = validation.is_improvement(mixture, single, 1, _DECISIVE_MIXTURE_GAIN)
    if validation.can_validate and not is_decisive:
        single = _fit_single_component(fitter, single, sample)
        if not validation.is_improvement(mixture, single, 1, _MIN_MIXTURE_GAIN):
            mixture = single
    choice = build_route_choice(fitter, mixture, time_zone)
    return replace(choice, diagnostics={"losses": fitter.losses})


def refit_route_choice(
    choice: RouteChoice,
    trips: TrainingTrips,
    progress: ProgressCallback,
    *,
    is_superset: bool = False,
) -> RouteChoice:
    """Fit on `trips`, starting from `choice` and keeping its hyperparameters.

    Args:
        choice: The starting point.
        trips: The training trips.
        progress: Receives an event for each step.
        is_superset: Whether `choice` was just fitted on a subset of `trips`. Otherwise the
            classes and offsets that no longer pass the filter are discarded first, since the
            optimiser stops before it has forgotten its start, and the outlier component's
            feature weights are fitted again.
    """
    fitter = Fitter(choice.network, choice.symbolic, progress)
    sample = RouteSample.from_trips(trips, choice.time_zone)

    def build_trial_class(latent_class: LatentClass) -> TrialClass:
        return fitter.build_trial_class(
            latent_class.parameters, latent_class.parent, latent_class.context_value
        )

    mixture = TrialMixture(
        tuple(map(build_trial_class, choice.classes)),
        tuple(map(build_trial_class, choice.outlier_classes)),
        choice.outlier_weight,
        choice.feature_only_weights,
        choice.offset_precision,
    )
    if sample.privacy.is_enabled and not is_superset:
        mixture = _discard_unshared(fitter, mixture, sample)
    samples = _split_by_component(fitter, mixture, sample)
    mixture = _fit_components(fitter, mixture, samples, fits_outlier_features=not is_superset)
    refitted = build_route_choice(fitter, mixture, choice.time_zone)
    return replace(refitted, diagnostics=choice.diagnostics)


def transfer_parameters(
    choice: RouteChoice, network: Network, progress: ProgressCallback
) -> RouteChoice:
    """Return `choice` on another version of its map. Offsets are transferred by segment id."""
    if network is choice.network:
        return choice
    fitter = Fitter.from_network(network, progress)
    prior_mean = fitter.build_offset_costs(choice.offset_precision).prior_mean
    old_indices = find_keys(choice.parameter_keys, fitter.parameter_keys)

    def transfer_vector(parameters: CostParameters) -> CostParameters:
        vector = np.where(old_indices >= 0, parameters.to_vector()[old_indices], prior_mean)
        return CostParameters.from_vector(network, vector)

    def transfer_class(latent_class: LatentClass) -> TrialClass:
        parameters = fitter.make_feasible(transfer_vector(latent_class.parameters))
        return fitter.build_trial_class(parameters, latent_class.parent, latent_class.context_value)

    feature_only = CostParameters.from_weights(choice.network, choice.feature_only_weights)
    mixture = TrialMixture(
        tuple(map(transfer_class, choice.classes)),
        tuple(map(transfer_class, choice.outlier_classes)),
        choice.outlier_weight,
        transfer_vector(feature_only).feature_weights,
        choice.offset_precision,
    )
    transferred = build_route_choice(fitter, mixture, choice.time_zone)
    return replace(transferred, converged=choice.converged, diagnostics=choice.diagnostics)


def build_route_choice(fitter: Fitter, mixture: TrialMixture, time_zone: str) -> RouteChoice:
    """Return `mixture` in the form that is stored and served."""
    latent_classes = map_in_threads(
        TrialClass.build_latent_class, mixture.classes + mixture.outlier_classes
    )
    class_count = len(mixture.classes)
    return RouteChoice(
        fitter.network,
        fitter.symbolic,
        time_zone,
        classes=tuple(latent_classes[:class_count]),
        outlier_classes=tuple(latent_classes[class_count:]),
        outlier_weight=mixture.outlier_weight,
        parameter_keys=fitter.parameter_keys,
        feature_only_weights=mixture.feature_only_weights,
        offset_precision=mixture.offset_precision,
        converged=fitter.converged,
    )


def _select_feature_routes(fitter: Fitter, sample: RouteSample) -> RouteSample:
    """Return the whole routes on which feature weights are fitted without offsets."""
    sample = sample.select_routes(
        sample.labels.map(lambda labels: labels.rank < _MAX_FEATURE_ROUTES)
    )
    return exclude_rare_features(fitter, sample)


def _fit_features(
    fitter: Fitter,
    stage: str,
    sample: RouteSample,
    start_weights: Floats,
    options: OptimizerOptions,
) -> Floats:
    """Return the feature weights that fit the whole routes of `sample`, without offsets."""
    start = CostParameters.from_weights(fitter.network, start_weights)
    linear_costs = fitter.build_feature_costs()
    fitted = fitter.fit(stage, linear_costs, sample.routes, sample.weights, start, options)
    return fitted.parameters.feature_weights


def _build_initial_mixture(
    fitter: Fitter, sample: RouteSample, warm_start: WarmStart | None
) -> TrialMixture:
    """Fit the main component's feature weights alone, and return the start of the other fits."""
    whole = _select_feature_routes(fitter, sample)
    prior_weights = fitter.build_prior_parameters().feature_weights
    whole = whole.scale_weights(_compute_responsibility(fitter, prior_weights, whole.routes))
    start_weights = warm_start.choice.feature_only_weights if warm_start else prior_weights
    feature_weights = _fit_features(fitter, "features", whole, start_weights, _FEATURE_OPTIONS)
    feature_class = fitter.build_trial_class(
        CostParameters.from_weights(fitter.network, feature_weights)
    )
    mixture = TrialMixture(
        classes=(feature_class,),
        outlier_classes=(feature_class,),
        outlier_weight=_INITIAL_OUTLIER_WEIGHT,
        feature_only_weights=feature_weights,
        offset_precision=warm_start.choice.offset_precision if warm_start else _INITIAL_PRECISION,
    )
    if warm_start is None:
        return mixture

    def build_start_class(latent_class: LatentClass) -> TrialClass:
        parameters = latent_class.parameters
        if not warm_start.uses_offsets:
            parameters = CostParameters.from_weights(fitter.network, parameters.feature_weights)
        return fitter.build_trial_class(parameters)

    outlier_classes = tuple(map(build_start_class, warm_start.choice.outlier_classes))
    mixture = replace(
        mixture,
        classes=(build_start_class(warm_start.choice.classes[0]),),
        outlier_classes=outlier_classes or mixture.outlier_classes,
    )
    return _discard_unshared(fitter, mixture, sample) if sample.privacy.is_enabled else mixture


def _compute_responsibility(
    fitter: Fitter, feature_weights: Floats, routes: Partitioned[Routes]
) -> Partitioned[Floats]:
    """Return the main component's responsibility for each route, from its surprisal.

    The surprisal is under the features alone. Offsets are fitted on the very routes that they
    would assign, so the outlier component would absorb ever more ordinary routes.
    """
    parameters = fitter.make_feasible(CostParameters.from_weights(fitter.network, feature_weights))
    trial_class = fitter.build_trial_class(parameters)
    surprisals = routes.map(lambda routes: -trial_class.compute_log_probabilities(routes))
    median = surprisals.reduce(lambda values: float(np.median(np.concatenate(values)))).fetch()
    scale = _OUTLIER_SURPRISAL_RATIO * max(median, _MIN_MEDIAN_SURPRISAL)
    return surprisals.map(lambda surprisal: 1 / (1 + (surprisal / scale) ** 2))


def _split_by_component(
    fitter: Fitter, mixture: TrialMixture, sample: RouteSample
) -> _ComponentSamples:
    responsibility = sample.weights.map(lambda weights: np.ones(len(weights)))
    if mixture.outlier_classes:
        responsibility = _compute_responsibility(
            fitter, mixture.feature_only_weights, sample.routes
        )
    main = sample.scale_weights(responsibility)
    return _ComponentSamples(
        main,
        sample.scale_weights(responsibility.map(lambda values: 1 - values)),
        build_feature_prior(fitter, main, mixture.feature_only_weights),
    )


def _fit_components(
    fitter: Fitter,
    mixture: TrialMixture,
    samples: _ComponentSamples,
    *,
    fits_outlier_features: bool = True,
) -> TrialMixture:
    """Fit the main and the outlier component concurrently."""

    def fit_outlier_class(outlier_class: TrialClass) -> TrialClass:
        start = outlier_class.parameters
        if fits_outlier_features:
            start = _fit_outlier_features(fitter, start, samples.outlier)
        return _fit_outlier_offsets(fitter, start, samples.outlier)

    classes, outlier_classes = run_concurrently(
        lambda: _fit_main_classes(fitter, mixture, samples),
        lambda: tuple(map(fit_outlier_class, mixture.outlier_classes)),
    )
    return replace(mixture, classes=classes, outlier_classes=outlier_classes)


def _fit_single_component(
    fitter: Fitter, single: TrialMixture, sample: RouteSample
) -> TrialMixture:
    """Refit a mixture without outlier classes, whose main component now explains every route."""
    whole = _select_feature_routes(fitter, sample)
    feature_weights = _fit_features(
        fitter, "features", whole, single.feature_only_weights, _FEATURE_OPTIONS
    )
    single = replace(single, feature_only_weights=feature_weights)
    return _fit_components(fitter, single, _split_by_component(fitter, single, sample))


def _fit_outlier_features(
    fitter: Fitter, start: CostParameters, sample: RouteSample
) -> CostParameters:
    """Return `start` with feature weights that are fitted on whole routes, without offsets.

    Outliers take the rare turns that the filter removes, so shared pieces would overprice those.
    """
    whole = _select_feature_routes(fitter, sample)
    feature_weights = _fit_features(
        fitter, "outlier features", whole, start.feature_weights, _OUTLIER_FEATURE_OPTIONS
    )
    return start._replace(feature_weights=feature_weights)


def _fit_outlier_offsets(fitter: Fitter, start: CostParameters, sample: RouteSample) -> TrialClass:
    linear_costs = fitter.build_offset_costs(_OUTLIER_PRECISION)
    build_feature_prior(fitter, sample, start.feature_weights).multiply_into(linear_costs)
    routes = sample.shared_routes
    return fitter.fit(
        "wanderers", linear_costs, routes, sample.shared_weights, start, _OUTLIER_OPTIONS
    )


def _fit_main_classes(
    fitter: Fitter, mixture: TrialMixture, samples: _ComponentSamples
) -> tuple[TrialClass, ...]:
    """Fit the base class, and then each context class with its new parent as the prior mean."""
    sample = samples.main
    linear_costs = fitter.build_offset_costs(mixture.offset_precision)
    samples.feature_prior.multiply_into(linear_costs)
    start = mixture.classes[0].parameters
    classes = [
        fitter.fit("offsets", linear_costs, sample.shared_routes, sample.shared_weights, start)
    ]
    for class_index, old_class in enumerate(mixture.classes[1:], 1):
        parent = classes[old_class.parent].parameters
        old_parent = mixture.classes[old_class.parent].parameters
        start_vector = (
            parent.to_vector() + old_class.parameters.to_vector() - old_parent.to_vector()
        )
        members = select_class_routes(mixture.classes, class_index, sample)
        fitted = fitter.fit(
            "context",
            fitter.build_child_costs(mixture.offset_precision, parent),
            members.shared_routes,
            members.shared_weights,
            CostParameters.from_vector(fitter.network, start_vector),
        )
        classes.append(
            replace(fitted, parent=old_class.parent, context_value=old_class.context_value)
        )
    return tuple(classes)


def _discard_unshared(fitter: Fitter, mixture: TrialMixture, sample: RouteSample) -> TrialMixture:
    """Drop the classes without shared routes, and reset offsets off those routes to the prior."""
    network = fitter.network
    zero_offsets = CostParameters.from_weights(network, mixture.feature_only_weights)

    def reset_offsets(
        trial_class: TrialClass, prior_mean: CostParameters, members: RouteSample, parent: int = -1
    ) -> TrialClass:
        turn_counts = members.shared_routes.map(Routes.count_turns, network).compute_sum()
        turns = np.flatnonzero(turn_counts)
        segments = network.turn_segment[turns]
        old = trial_class.parameters
        new = CostParameters(
            old.feature_weights, prior_mean.segment_offsets.copy(), prior_mean.turn_offsets.copy()
        )
        new.segment_offsets[segments] = old.segment_offsets[segments]
        new.turn_offsets[turns] = old.turn_offsets[turns]
        return fitter.build_trial_class(new, parent, trial_class.context_value)

    classes = [reset_offsets(mixture.classes[0], zero_offsets, sample)]
    new_indices = {0: 0}
    for class_index, trial_class in enumerate(mixture.classes[1:], 1):
        members = select_class_routes(mixture.classes, class_index, sample)
        if members.count_shared_routes():  # then so has its parent, whose routes include them
            parent = new_indices[trial_class.parent]
            new_indices[class_index] = len(classes)
            classes.append(reset_offsets(trial_class, classes[parent].parameters, members, parent))
    outlier_classes = tuple(
        reset_offsets(trial_class, zero_offsets, sample) for trial_class in mixture.outlier_classes
    )
    return replace(mixture, classes=tuple(classes), outlier_classes=outlier_classes)


def _tune_outlier_weight(mixture: TrialMixture, validation: ValidationRoutes) -> TrialMixture:
    """Choose the outlier weight with the highest validation likelihood, by grid search."""
    if not validation.can_validate:
        return mixture
    log_probabilities = mix_log_probabilities(
        mixture.compute_main_log_probabilities(validation.routes, validation.contexts),
        mixture.outlier_classes[0].compute_log_probabilities(validation.routes),
        _OUTLIER_WEIGHTS[:, None],
    )
    best_weight = _OUTLIER_WEIGHTS[np.argmax((log_probabilities * validation.weights).sum(axis=1))]
    return replace(mixture, outlier_weight=round(float(best_weight), 2))


def _tune_precision(
    fitter: Fitter, mixture: TrialMixture, samples: _ComponentSamples, validation: ValidationRoutes
) -> TrialMixture:
    """Lower the offsets' prior precision while that helps on validation, or else raise it."""
    if not validation.can_validate:
        return mixture
    initial_precision = mixture.offset_precision
    for factor in (1 / _PRECISION_FACTOR, _PRECISION_FACTOR):
        while _MIN_PRECISION <= mixture.offset_precision * factor <= _MAX_PRECISION:
            candidate = replace(mixture, offset_precision=mixture.offset_precision * factor)
            candidate = replace(candidate, classes=_fit_main_classes(fitter, candidate, samples))
            if not validation.is_improvement(candidate, mixture, min_standard_errors=0.5):
                break
            mixture = candidate
        if mixture.offset_precision != initial_precision:
            break
    return mixture
