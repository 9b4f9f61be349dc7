"""Find the contexts, such as rain or the night, in which drivers choose routes differently."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from irl_core.models.route_choice.context_classes import (
    ClassNode,
    find_class_index,
    list_ancestry,
)
from irl_core.training.fitter import DEFAULT_OPTIONS, Fitter, OptimizerOptions
from irl_core.training.route_sample import RouteLabels, RouteSample
from irl_core.training.trial_mixture import TrialMixture
from irl_core.training.validation import MIN_VALIDATION_ROUTES, ValidationRoutes
from irl_core.trips.context import PERIOD_COLUMN, TripContext
from irl_core.utils.arrays import Bools

MAX_CLASSES = 8
_MAX_VALUES_PER_COLUMN = 12
_SCREENING_OPTIONS = OptimizerOptions(max_steps=2)
_MIN_CLASS_GAIN = 0.03  # nats per route that justify a class's memory
# A short fit screens each candidate before the full one. Each stage has its optimiser options,
# and the gain that it requires in standard errors and in nats per route.
_STAGES = (_SCREENING_OPTIONS, 1.0, 0.0), (DEFAULT_OPTIONS, 2.5, _MIN_CLASS_GAIN)


class _Node(NamedTuple):
    """A `ClassNode`."""

    parent: int
    context_value: str


def add_context_classes(
    fitter: Fitter, mixture: TrialMixture, train_set: RouteSample, validation_set: ValidationRoutes
) -> TrialMixture:
    """Split the classes greedily by one column at a time, keeping what helps on validation."""
    columns: set[str] = set().union(*train_set.labels.map(_list_columns).fetch())
    for column in [*sorted(columns - {PERIOD_COLUMN}), PERIOD_COLUMN]:
        for parent in range(len(mixture.classes)):
            value_counts = Counter(
                context.context_values[column]
                for context in validation_set.contexts
                if column in context.context_values
                and find_class_index(mixture.classes, context) == parent
            )
            for value, route_count in value_counts.most_common(_MAX_VALUES_PER_COLUMN):
                if route_count >= MIN_VALIDATION_ROUTES and len(mixture.classes) < MAX_CLASSES:
                    mixture = _try_class(fitter, mixture, parent, value, train_set, validation_set)
    return mixture


def select_class_routes(
    classes: Sequence[ClassNode], class_index: int, sample: RouteSample
) -> RouteSample:
    """Return the routes of `sample` that belong to a class or to one of its descendants."""
    nodes = [_Node(node.parent, node.context_value) for node in classes]  # without their costs

    def find_member_routes(labels: RouteLabels) -> Bools:
        return _find_members(nodes, class_index, labels.contexts)[labels.context_index]

    return sample.select_routes(sample.labels.map(find_member_routes))


def _find_members(
    classes: Sequence[ClassNode], class_index: int, contexts: Sequence[TripContext]
) -> Bools:
    subtree = {
        index for index in range(len(classes)) if class_index in list_ancestry(classes, index)
    }
    return np.array([find_class_index(classes, context) in subtree for context in contexts], bool)


def _list_columns(labels: RouteLabels) -> set[str]:
    return {column for context in labels.contexts for column in context.context_values}


def _try_class(
    fitter: Fitter,
    mixture: TrialMixture,
    parent: int,
    context_value: str,
    train_set: RouteSample,
    validation_set: ValidationRoutes,
) -> TrialMixture:
    """Return `mixture` with a new child of `parent` if that helps, and otherwise unchanged."""
    child = replace(mixture.classes[parent], parent=parent, context_value=context_value)
    classes = (*mixture.classes, child)
    members = select_class_routes(classes, len(mixture.classes), train_set)
    if not members.count_shared_routes():  # the value's name alone may identify a driver
        return mixture
    validation_members = validation_set.select_routes(
        _find_members(classes, len(mixture.classes), validation_set.contexts)
    )
    linear_costs = fitter.build_child_costs(mixture.offset_precision, child.parameters)
    for options, min_standard_errors, min_gain in _STAGES:
        fitted = fitter.fit(
            "context",
            linear_costs,
            members.shared_routes,
            members.shared_weights,
            child.parameters,
            options,
        )
        child = replace(fitted, parent=parent, context_value=context_value)
        candidate = replace(mixture, classes=(*mixture.classes, child))
        if not validation_members.is_improvement(candidate, mixture, min_standard_errors, min_gain):
            return mixture
    return candidate
