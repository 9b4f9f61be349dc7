"""The maximum-likelihood fit of a specification to trips."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space
from scipy.optimize import nnls

from irl_core.errors import DivergenceError, InputError, TooBigError
from irl_core.solver import Factors, factorise
from irl_core.training.estimation.approximation import CorridorError, measure_corridor_error
from irl_core.training.estimation.corridors import Reference
from irl_core.training.estimation.derivatives import compute_whitening
from irl_core.training.estimation.design import Design
from irl_core.training.estimation.identification import Identification
from irl_core.training.estimation.likelihood import Likelihood, build_likelihood, needs_corridors
from irl_core.training.estimation.optimizer import Optimizer, Optimum
from irl_core.training.estimation.terms import LINK_SIZE, Term, check_interactions, parse_term
from irl_core.training.fitter import Fitter
from irl_core.training.privacy import MIN_CONTRIBUTORS, PrivacyFilter
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import Floats, Ints
from irl_core.utils.progress import ProgressEvent

UNBOUNDED_NOTE = "the routes set no bound on it; fix it or leave it out"
_MAX_STANDARD_ERROR = 100.0  # nats on a typical route; above it, a coefficient is unbounded
_MAX_CORRIDOR_SHIFT = 0.1  # standard errors between an estimate and that on the whole network
_MIN_VISITS_BY_FIT = 1e-5, 1e-6, 1e-7, 1e-9, 1e-12  # the corridors' threshold in successive fits
_CHECK_VISITS_FACTOR = 0.01  # times that threshold, for the corridors that measure the error
_PARALLEL_TOLERANCE = 1e-4  # radians within which two active constraints count as one


@dataclass(frozen=True)
class Specification:
    """The terms of a model, with the values of those that are fixed, and optional start values."""

    terms: list[Term]
    fixed: Mapping[str, float] = field(default_factory=dict)
    start: Mapping[str, float] = field(default_factory=dict)
    named: Collection[str] = ()  # the terms that the user listed, rather than got by default

    @classmethod
    def from_names(
        cls,
        feature_names: Sequence[str],
        columns: Sequence[str],
        use: Sequence[str] = (),
        fixed: Mapping[str, float] | None = None,
        start: Mapping[str, float] | None = None,
    ) -> Specification:
        """Parse the term names in `use`, `fixed` and `start`, given the context `columns`.

        All features are added if `use` is empty, or if nothing but interactions is named.

        Raises:
            InputError: A name is unknown or ambiguous, or a value is no finite number.
        """
        terms: dict[object, Term] = {}

        def add_term(name: str) -> str:
            term = parse_term(name, feature_names, columns)
            return terms.setdefault((term.feature, term.attribute), term).name

        named = [add_term(name) for name in use]
        fixed_values = {add_term(name): _check_cost(name, fixed) for name in fixed or {}}
        if not use or all(term.attribute for term in terms.values()):
            for name in feature_names:
                add_term(name)
        free_names = {term.name for term in terms.values()} - set(fixed_values)
        start_values = {add_term(name): _check_cost(name, start) for name in start or {}}
        if unused_names := sorted(set(start_values) - free_names):
            raise InputError(f"{unused_names[0]!r} is not estimated, so `start=...` has no effect")
        order = [*feature_names, LINK_SIZE]
        sorted_terms = sorted(
            terms.values(), key=lambda term: (term.attribute is not None, order.index(term.feature))
        )
        return cls(sorted_terms, fixed_values, start_values, named)


class Fit(NamedTuple):
    """An estimated model."""

    likelihood: Likelihood
    optimum: Optimum
    free_indices: Ints
    notes: dict[str, str]  # by term name: why it has no estimate
    covariance: Floats  # of the free coefficients, given the active constraints
    time_zone: str
    references: Sequence[Reference] = ()  # the models that define the corridors, if any
    corridor_error: CorridorError | None = None

    @property
    def design(self) -> Design:
        return self.likelihood.design

    @property
    def coefficients(self) -> Floats:
        """The cost of one unit of each term, in nats."""
        return self.optimum.evaluation.coefficients

    def compute_corridor_shift(self) -> float:
        """Return the distance to the estimate on the whole network, in standard errors.

        It is the Mahalanobis length of the Newton step with the corrected gradient, so it bounds
        the shift of each coefficient and of each linear combination of them. The step may leave an
        active constraint, but not cross it.
        """
        assert self.corridor_error is not None
        optimum = self.optimum
        whitening = compute_whitening(optimum.derivatives.hessian)
        gradient = optimum.evaluation.gradient + self.corridor_error.gradient
        step = -gradient[self.free_indices] @ whitening
        if not len(optimum.active_jacobian):
            return float(np.linalg.norm(step))
        _, residual_norm = nnls((optimum.active_jacobian @ whitening).T, step)
        return float(residual_norm)

    def factorise_mean_costs(self) -> Factors:
        """Return the factors for the routes' mean attributes, without link size.

        If those costs converge only with link size, the result is that of the prior costs.
        """
        design = self.design
        mean_attributes = self.likelihood.observations.attributes.mean(axis=0)
        feature_weights = design.build_weight_matrix(self.coefficients) @ mean_attributes
        try:
            return factorise(design.symbolic, design.features @ feature_weights[:-1])
        except DivergenceError:
            return design.fitter.build_prior_class().component.factors

    def compute_log_probabilities(self, trips: Demonstrations) -> Floats:
        """Return log P(route | its end segments) of each route of other `trips`.

        Raises:
            InputError: The model defines no distribution for the attributes of some trip.
        """
        design = self.design
        observations = design.build_observations(trips, trips.build_contexts(self.time_zone))
        references = []
        if needs_corridors(design, observations):
            min_visits = (
                self.references[-1].min_visits if self.references else _MIN_VISITS_BY_FIT[0]
            )
            references = [*self.references, Reference(self.factorise_mean_costs(), min_visits)]
        likelihood = build_likelihood(design, observations, references)
        try:
            return -likelihood.evaluate(self.coefficients).route_losses
        except DivergenceError:
            raise InputError(
                "some of these trips have attributes or link sizes beyond those of the estimation "
                "trips, with which the model's sum over all routes is infinite"
            ) from None


def fit_model(
    fitter: Fitter,
    trips: Demonstrations,
    specification: Specification,
    time_zone: str = "UTC",
    privacy: PrivacyFilter | None = None,
) -> Fit:
    """Return the maximum-likelihood estimate. Each route of `trips` is one observation.

    Args:
        privacy: The filter for `trips`, if the coefficients are to be published. A term with too
            few contributors is then held at its prior value.

    Raises:
        InputError: The terms have no effect or define no distribution, or the search stalled.
        TooBigError: Link size or a numeric interaction needs corridors, and none within the limits
            are accurate enough.
    """
    terms = specification.terms
    contexts = trips.build_contexts(time_zone)
    check_interactions(terms, contexts)
    design = Design(fitter, terms)
    observations = design.build_observations(trips, contexts)
    prior_weights = fitter.build_prior_class().parameters.feature_weights
    start = dict(zip(fitter.feature_names, prior_weights.tolist(), strict=True))
    notes: dict[str, str] = {}
    references = []
    if needs_corridors(design, observations):
        reference_fit = fit_model(fitter, trips, _remove_interactions(specification), time_zone)
        references.append(Reference(reference_fit.factorise_mean_costs(), _MIN_VISITS_BY_FIT[0]))
        for term, value in zip(reference_fit.design.terms, reference_fit.coefficients, strict=True):
            start[term.name] = value
        # No corridor has an alternative with an unbounded term.
        notes = _get_unbounded_notes(reference_fit)
    likelihood = build_likelihood(design, observations, references)
    if privacy is not None:
        notes |= _hold_private_terms(likelihood, privacy.take(trips.route_trip), specification)
    notes |= dict.fromkeys(specification.fixed, "fixed")
    start |= specification.fixed
    start_vector = np.array([start.get(term.name, 0) for term in terms], float)
    fit = _maximize_likelihood(likelihood, start_vector, notes, specification.start, time_zone)
    if not references:
        return fit
    return _widen_corridors(fit._replace(references=references), notes)


def _maximize_likelihood(
    likelihood: Likelihood,
    start: Floats,
    notes: Mapping[str, str],
    start_overrides: Mapping[str, float],
    time_zone: str,
) -> Fit:
    """Hold the terms in `notes` at `start`, and estimate all others that the routes identify."""
    terms = likelihood.design.terms
    likelihood.design.fitter.progress(ProgressEvent("Checking features for collinearity"))
    identification = Identification(likelihood, start, notes)
    free_indices = identification.free_indices
    start = identification.coefficients
    if start_overrides:
        for index in free_indices:
            start[index] = start_overrides.get(terms[index].name, start[index])
        start = identification.make_feasible(start)
    scales = identification.scales[free_indices]
    optimum = Optimizer(likelihood, start, free_indices, identification.hessian, scales).minimize()

    covariance = _compute_covariance(optimum)
    final_notes = identification.notes
    for index in free_indices[np.sqrt(covariance.diagonal()) * scales > _MAX_STANDARD_ERROR]:
        final_notes[terms[index].name] = UNBOUNDED_NOTE
    return Fit(likelihood, optimum, free_indices, final_notes, covariance, time_zone)


def _widen_corridors(fit: Fit, notes: Mapping[str, str]) -> Fit:
    """Return `fit` with its measured error, refitted on wider corridors until that is negligible.

    Each refit adds the corridors of the estimate itself, with a lower threshold. Otherwise the
    estimate could favour routes that only the reference model excludes.

    Raises:
        TooBigError: The error exceeds `_MAX_CORRIDOR_SHIFT` with the widest corridors.
    """
    remaining_thresholds = list(_MIN_VISITS_BY_FIT[1:])
    while True:
        factors = fit.factorise_mean_costs()
        wide_reference = Reference(factors, _CHECK_VISITS_FACTOR * fit.references[-1].min_visits)
        effect = "make the sum over all routes on the whole map infinite"
        with suppress(DivergenceError):
            error = measure_corridor_error(
                fit.likelihood, fit.optimum.evaluation, [*fit.references, wide_reference]
            )
            fit = fit._replace(corridor_error=error)
            shift = fit.compute_corridor_shift()
            if shift <= _MAX_CORRIDOR_SHIFT:
                return fit
            effect = f"be off by {shift:.2g} standard errors (the limit is {_MAX_CORRIDOR_SHIFT})"
        if not remaining_thresholds:
            raise TooBigError(
                "link size and numeric interactions restrict each route to a corridor, and even "
                f"with the widest ones the coefficients would {effect}, so there is no estimate; "
                "use fewer trips, `exclude_round_trips=True`, or terms that give every loop a cost"
            )
        references = [*fit.references, Reference(factors, remaining_thresholds.pop(0))]
        likelihood = build_likelihood(fit.design, fit.likelihood.observations, references)
        held_notes = {**notes, **_get_unbounded_notes(fit)}
        fit = _maximize_likelihood(likelihood, fit.coefficients, held_notes, {}, fit.time_zone)
        fit = fit._replace(references=references)


def _get_unbounded_notes(fit: Fit) -> dict[str, str]:
    return {name: note for name, note in fit.notes.items() if note == UNBOUNDED_NOTE}


def _check_cost(name: str, values: Mapping[str, float] | None) -> float:
    value = (values or {})[name]
    try:
        cost = float(value)
    except TypeError, ValueError:
        cost = math.nan
    if not math.isfinite(cost):
        raise InputError(f"the cost of {name!r} must be a finite number, not {value!r}")
    return cost


def _remove_interactions(specification: Specification) -> Specification:
    """Return the specification with the same features, but without attributes or link size."""
    features = dict.fromkeys(term.feature for term in specification.terms)
    terms = [Term(feature, feature) for feature in features if feature != LINK_SIZE]
    fixed = {name: value for name, value in specification.fixed.items() if name in features}
    fixed.pop(LINK_SIZE, None)
    return Specification(terms or [Term("segment", "segment")], fixed)


def _hold_private_terms(
    likelihood: Likelihood, privacy: PrivacyFilter, specification: Specification
) -> dict[str, str]:
    """Return a note for each term whose coefficient would show what too few contributors did."""
    route_indices, term_indices = likelihood.observed_totals.nonzero()
    is_shared = privacy.take(route_indices).find_shared(term_indices)
    names = [specification.terms[index].name for index in np.unique(term_indices[~is_shared])]
    reason = f"on the routes of fewer than {MIN_CONTRIBUTORS} contributors"
    for name in names:
        if name in specification.named and name not in specification.fixed:
            raise InputError(
                f"{name!r} is {reason}, so its estimate must not be published; leave it out, hold "
                "it with `fixed=...`, or estimate without `store=...`"
            )
    return dict.fromkeys(names, f"{reason}, so held at its usual value")


def _compute_covariance(optimum: Optimum) -> Floats:
    """Return the inverse Hessian within the tangent space of the active constraints."""
    basis = compute_whitening(optimum.derivatives.hessian)
    if len(optimum.active_jacobian):
        normals = optimum.active_jacobian @ basis
        normals /= np.linalg.norm(normals, axis=1, keepdims=True)
        basis = basis @ null_space(normals, _PARALLEL_TOLERANCE)
    return np.asarray(basis @ basis.T)
