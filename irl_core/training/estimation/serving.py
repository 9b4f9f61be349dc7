"""An estimated model in the form that is stored and served, with exactly its coefficients."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from irl_core.errors import DivergenceError, InputError
from irl_core.models.route_choice.context_classes import RouteChoice
from irl_core.models.route_choice.linear_costs import CostParameters
from irl_core.training.estimation.fit import Fit
from irl_core.training.estimation.terms import LINK_SIZE, Attribute, Term
from irl_core.training.route_choice import build_route_choice
from irl_core.training.trial_mixture import TrialMixture
from irl_core.utils.arrays import Floats

MAX_CLASS_COUNT = 16  # each holds two factorisations of the map
_OFFSET_PRECISION = 2.0  # unused until a retraining starts from this model
_RECORDED_KEYS = "feature", "coefficient"


def check_servable(terms: Sequence[Term]) -> None:
    """Raise InputError unless a stored model can hold exactly these terms."""
    for term in terms:
        if term.feature == LINK_SIZE:
            reason = "link size gives each origin-destination pair its own costs"
        elif term.attribute and term.attribute.value is None:
            reason = "a numeric interaction gives each number its own costs"
        else:
            continue
        raise InputError(
            f"`store=...` can't publish {term.name!r}: {reason}, and a stored model has one set "
            "of costs for each category of trips; leave the term out, or use categories"
        )
    class_count = np.prod([len(values) + 1 for values in _group_categories(terms)], dtype=float)
    if class_count > MAX_CLASS_COUNT:
        raise InputError(
            f"`store=...` can publish at most {MAX_CLASS_COUNT} combinations of categories, and "
            f"these interactions have {class_count:,.0f}"
        )


def build_estimated_route_choice(fit: Fit, result: Mapping[str, Any]) -> RouteChoice:
    """Return a class for each combination of categories, without offsets or outlier component.

    Args:
        result: That of `summarize_fit`. The model's record keeps a part that names no location.

    Raises:
        InputError: The costs of some combination, which no trip has, define no distribution.
    """
    fitter = fit.design.fitter
    terms = fit.design.terms

    def sum_weights(attribute: Attribute | None) -> Floats:
        weights = np.zeros(len(fitter.feature_names))
        for term, coefficient in zip(terms, fit.coefficients, strict=True):
            if term.attribute == attribute:
                weights[fitter.feature_names.index(term.feature)] = coefficient
        return weights

    base_weights = sum_weights(None)
    classes = [fitter.build_trial_class(CostParameters.from_weights(fitter.network, base_weights))]
    for attributes in _group_categories(terms):
        for parent, attribute in itertools.product(range(len(classes)), attributes):
            weights = classes[parent].parameters.feature_weights + sum_weights(attribute)
            parameters = CostParameters.from_weights(fitter.network, weights)
            classes.append(fitter.build_trial_class(parameters, parent, attribute.context_value))
    mixture = TrialMixture(
        classes=tuple(classes),
        outlier_classes=(),
        outlier_weight=0.0,
        feature_only_weights=base_weights,
        offset_precision=_OFFSET_PRECISION,
    )
    try:
        choice = build_route_choice(fitter, mixture, fit.time_zone)
    except DivergenceError:
        raise InputError(
            "`store=...` can't publish this estimate: for a combination of categories that no trip "
            "has, or for a trip in none of them, some loop would cost nothing; use fewer "
            "interactions"
        ) from None
    record = {
        "coefficients": [
            {key: row[key] for key in _RECORDED_KEYS} for row in result["coefficients"]
        ],
        "routes": result["routes"],
        "log_likelihood": result["log_likelihood"],
    }
    return replace(choice, diagnostics={"estimate": record})


def _group_categories(terms: Sequence[Term]) -> list[list[Attribute]]:
    """Return the distinct attributes of each column."""
    by_column: dict[str, list[Attribute]] = {}
    for attribute in dict.fromkeys(term.attribute for term in terms if term.attribute):
        by_column.setdefault(attribute.column, []).append(attribute)
    return list(by_column.values())
