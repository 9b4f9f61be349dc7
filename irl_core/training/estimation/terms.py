"""The terms of a cost function: features, and their interactions with a trip's attributes."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from irl_core.errors import InputError
from irl_core.trips.context import PERIOD_COLUMN, PERIODS, TripContext, build_trip_context
from irl_core.utils.arrays import Floats

LINK_SIZE = "link_size"
PERIOD = "period"  # the attribute that the departure defines, unless a context column has its name
_MAX_LISTED_VALUES = 10


class Attribute(NamedTuple):
    """A number that describes a trip: a column's number, or whether the column has `value`."""

    column: str  # normalised, or `PERIOD_COLUMN`
    value: str | None  # normalised, or None for a number

    @property
    def context_value(self) -> str:
        """The label of a category in `TripContext.context_values`."""
        return str(self.value) if self.column == PERIOD_COLUMN else f"{self.column}={self.value}"


class Term(NamedTuple):
    """A feature, times an `attribute` of the trip if there is one. It has one coefficient."""

    name: str
    feature: str
    attribute: Attribute | None = None


def find_column_name(name: str, feature_names: Sequence[str]) -> str | None:
    """Return the column in the term `name`, as it is written, or None if it is no interaction."""
    return _split_name(name, feature_names)[1]


def parse_term(name: str, feature_names: Sequence[str], columns: Sequence[str]) -> Term:
    """Parse `FEATURE`, `FEATURE:COLUMN=VALUE` or `FEATURE:COLUMN`, given the context `columns`.

    Raises:
        InputError: The feature, the column or the period does not exist.
    """
    feature, column, value = _split_name(name, feature_names)
    if column is None:
        return Term(name, feature)
    if value == "":
        raise InputError(f"{name!r} has no value after '='")
    column = normalize_label(column)
    if column in map(normalize_label, columns):
        return Term(name, feature, Attribute(column, value and normalize_label(value)))
    if column != PERIOD:
        raise InputError(
            f'{name!r}: the trips have no column {column!r}; read it with `context="{column}"`'
        )
    periods = {_remove_separators(period): period for period in PERIODS}
    period = periods.get(_remove_separators(normalize_label(value or "")))
    if period is None:
        names = ", ".join(f"{feature}:{PERIOD}={period.replace(' ', '_')}" for period in PERIODS)
        raise InputError(f"{name!r} names no period; the choices are {names}")
    return Term(name, feature, Attribute(PERIOD_COLUMN, period))


def normalize_label(text: str) -> str:
    """Return a column name or a value as `TripContext.values` holds it."""
    return build_trip_context(math.nan, "UTC", {"label": text}).values["label"]


def compute_attribute_values(term: Term, contexts: Sequence[TripContext]) -> Floats:
    """Return the factor of the feature of `term` in each context. A blank is in no category.

    Raises:
        InputError: A numeric attribute is blank or no finite number.
    """
    attribute = term.attribute
    if attribute is None:
        return np.ones(len(contexts))
    labels = _list_labels(attribute, contexts)
    if attribute.value is not None:
        return np.array([label == attribute.value for label in labels], float)
    values = np.array(list(map(_parse_number, labels)))
    invalid_indices = np.flatnonzero(~np.isfinite(values))
    if len(invalid_indices):
        raise InputError(
            f"{term.name!r} needs a number such as 2.5 in the column {attribute.column!r}, but "
            f"{len(invalid_indices):,} trips have none (the first has "
            f"{labels[invalid_indices[0]]!r}); correct or remove those trips, or name a category, "
            f"as in {term.name}=VALUE"
        )
    return values


def check_interactions(terms: Sequence[Term], contexts: Sequence[TripContext]) -> None:
    """Raise InputError if an interaction would have no effect on trips with these `contexts`."""
    plain_features = {term.feature for term in terms if term.attribute is None}
    for term in terms:
        if term.attribute is None:
            continue
        values = compute_attribute_values(term, contexts)
        if not values.any():
            counts = Counter(filter(None, _list_labels(term.attribute, contexts)))
            labels = [repr(label) for label, _ in counts.most_common(_MAX_LISTED_VALUES)]
            raise InputError(
                f"{term.name!r} is zero on every trip, so it would have no effect; the trips' most "
                f"frequent values are: {', '.join(labels) or 'none'}"
            )
        if not np.ptp(values) and term.feature in plain_features:
            raise InputError(
                f"{term.name!r} would have no effect beside {term.feature!r}, because every trip "
                "has the same value"
            )


def _split_name(name: str, feature_names: Sequence[str]) -> tuple[str, str | None, str | None]:
    """Return the feature, the column and the value. A custom feature's name may contain ':'."""
    known_names = [*feature_names, LINK_SIZE]
    if name in known_names:
        return name, None, None
    for feature in sorted(known_names, key=len, reverse=True):
        if name.startswith(f"{feature}:"):
            column, separator, value = name.removeprefix(f"{feature}:").partition("=")
            if not column.strip():
                raise InputError(f"{name!r} has no column after ':'")
            return feature, column.strip(), value.strip() if separator else None
    feature = name.partition(":")[0]
    raise InputError(f"there is no feature {feature!r}; there are {', '.join(known_names)}")


def _list_labels(attribute: Attribute, contexts: Sequence[TripContext]) -> list[str]:
    if attribute.column == PERIOD_COLUMN:
        return [context.context_values.get(PERIOD_COLUMN, "") for context in contexts]
    return [context.values.get(attribute.column, "") for context in contexts]


def _remove_separators(text: str) -> str:
    return "".join(filter(str.isalpha, text))


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
