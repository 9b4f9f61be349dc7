"""Standard errors, tests and intervals of a fit, as JSON values. See docs/research.md."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from irl_core.errors import InputError
from irl_core.training.estimation.diagnostics import (
    describe_approximation,
    describe_binding_loops,
    describe_trips,
)
from irl_core.training.estimation.fit import Fit
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import Floats, Ints
from irl_core.utils.hashing import hash_rows

# For each kind of error, its key in a coefficient's row and that of its covariance matrix.
ERROR_KEYS = {
    "standard": ("standard_error", "covariance"),
    "robust": ("robust_error", "robust_covariance"),
    "clustered": ("clustered_error", "clustered_covariance"),
}
MIN_RELIABLE_CLUSTERS = 30
_CONFIDENCE = 0.95
_MAX_ROUND_TRIP_FRACTION = 0.1  # of the log-likelihood, without a warning
_WARNED_SEGMENT_COUNT = 8


def check_error_kind(errors: str | None) -> None:
    """Raise InputError unless `errors` is None or a key of `ERROR_KEYS`."""
    if errors is not None and errors not in ERROR_KEYS:
        raise InputError(f'`errors="{errors}"` must be one of {", ".join(ERROR_KEYS)}')


def summarize_fit(
    fit: Fit, trips: Demonstrations, trip_ids: Sequence[str], errors: str | None = None
) -> dict[str, Any]:
    """Return the result of `routecast.estimate` for a `fit` to `trips`.

    Args:
        errors: The kind of error behind t, p and the intervals. The default is the most general
            one that has `MIN_RELIABLE_CLUSTERS` clusters.

    Raises:
        InputError: The trips have too few drivers or routes for `errors`.
    """
    route_count = trips.routes.route_count
    driver_count = len(set(trips.driver.tolist()) - {0})
    covariances = {
        "standard": fit.covariance,
        "robust": _compute_sandwich(fit, np.arange(route_count)),
        "clustered": None,
    }
    trip_clusters = np.where(trips.driver == 0, np.arange(trips.trip_count), trips.driver)
    if driver_count:
        covariances["clustered"] = _compute_sandwich(fit, trip_clusters[trips.route_trip])
    if errors is None:
        errors = "robust" if route_count >= MIN_RELIABLE_CLUSTERS else "standard"
        errors = "clustered" if driver_count >= MIN_RELIABLE_CLUSTERS else errors
    if covariances[errors] is None:
        unit = "drivers" if errors == "clustered" else "routes"
        raise InputError(f'`errors="{errors}"` needs at least two {unit}')
    degrees_of_freedom = len(np.unique(trip_clusters)) - 1 if errors == "clustered" else None

    free_count = len(fit.free_indices)
    log_likelihood = -fit.optimum.evaluation.value
    result = {
        "trips": trips.trip_count,
        "routes": route_count,
        "drivers": driver_count,
        "routes_digest": _compute_routes_digest(fit, trips),
        "coefficients": _build_rows(fit, covariances, errors, degrees_of_freedom),
        "estimated": [fit.design.terms[index].name for index in fit.free_indices],
        "errors": errors,
        "degrees_of_freedom": degrees_of_freedom,
        **{
            ERROR_KEYS[kind][1]: None if matrix is None else matrix.tolist()
            for kind, matrix in covariances.items()
        },
        "log_likelihood": log_likelihood,
        "aic": 2 * free_count - 2 * log_likelihood,
        "bic": float(np.log(route_count)) * free_count - 2 * log_likelihood,
        "converged": True,
        "iterations": fit.optimum.iteration_count,
        "binding_loops": describe_binding_loops(fit),
        **describe_trips(fit, trips, trip_ids),
        "approximation": describe_approximation(fit),
    }
    return result | {"warnings": _list_warnings(result)}


def compute_ratio(result: Mapping[str, Any], numerator: str, denominator: str) -> dict[str, Any]:
    """Return the ratio of two coefficients of `result`, with its error by the delta method.

    Raises:
        InputError: A name has no estimated or fixed coefficient, or the denominator is 0.
    """
    rows = {row["feature"]: row for row in result["coefficients"]}
    for name in (numerator, denominator):
        if name not in rows:
            raise InputError(f"the model has no coefficient {name!r}; it has {', '.join(rows)}")
        if rows[name]["note"] not in (None, "fixed"):
            raise InputError(f"{name!r} has no estimate for a ratio: {rows[name]['note']}")
    divisor = rows[denominator]["coefficient"]
    if not divisor:
        raise InputError(f"the coefficient of {denominator!r} is 0, so the ratio is undefined")
    ratio = rows[numerator]["coefficient"] / divisor
    names = np.array(result["estimated"], str)
    gradient = ((names == numerator) - ratio * (names == denominator)) / divisor
    covariance = np.reshape(result[ERROR_KEYS[result["errors"]][1]], (len(names), len(names)))
    error = float(np.sqrt(abs(gradient @ covariance @ gradient)))
    return {
        "numerator": numerator,
        "denominator": denominator,
        "ratio": ratio,
        "error": error,
        **_compute_wald_statistics(ratio, error, result["degrees_of_freedom"]),
    }


def compute_likelihood_ratio(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Return the likelihood-ratio test of two nested results, which may come in either order.

    Raises:
        InputError: They are not nested, or come from different routes.
    """
    if first["routes_digest"] != second["routes_digest"]:
        raise InputError("a likelihood-ratio test needs two estimates on the same map and routes")
    restricted, general = sorted((first, second), key=lambda result: len(result["estimated"]))
    degrees_of_freedom = len(general["estimated"]) - len(restricted["estimated"])
    statistic = 2 * (general["log_likelihood"] - restricted["log_likelihood"])
    if not degrees_of_freedom or not _is_nested(restricted, general):
        raise InputError(
            "a likelihood-ratio test needs nested models: one must estimate all that the other "
            "does and more, and hold the rest at the same values; otherwise compare `aic` or `bic`"
        )
    warnings = []
    if first["binding_loops"] or second["binding_loops"]:
        warnings.append("An estimate lies on a bound, so the chi-squared p-value is unreliable.")
    return {
        "statistic": statistic,
        "degrees_of_freedom": degrees_of_freedom,
        "p": float(special.chdtrc(degrees_of_freedom, max(statistic, 0))),
        "warnings": warnings,
    }


def _is_nested(restricted: Mapping[str, Any], general: Mapping[str, Any]) -> bool:
    """Return whether each term that `general` omits or fixes has that value in `restricted`."""
    restricted_rows = {row["feature"]: row for row in restricted["coefficients"]}
    general_rows = {row["feature"]: row for row in general["coefficients"]}
    absent_row = {"coefficient": 0.0, "note": "fixed"}
    for name in restricted_rows | general_rows:
        row = general_rows.get(name, absent_row)
        is_equal = restricted_rows.get(name, absent_row)["coefficient"] == row["coefficient"]
        if row["note"] == "fixed" and (name in restricted["estimated"] or not is_equal):
            return False
    return True


def _compute_routes_digest(fit: Fit, trips: Demonstrations) -> str:
    """Return a digest of the routes and the map's segments, whatever the order of the trips."""
    segment_keys = fit.design.network.segment_keys
    route_keys = np.add.reduceat(segment_keys[trips.routes.segment], trips.routes.offsets[:-1])
    keys = hash_rows(route_keys, int(segment_keys.sum()))
    return hashlib.sha256(np.sort(keys)).hexdigest()[:16]


def _compute_sandwich(fit: Fit, cluster_keys: Ints) -> Floats | None:
    """Return the cluster-robust sandwich covariance, or None if there is only one cluster."""
    distinct_keys, route_cluster = np.unique(cluster_keys, return_inverse=True)
    cluster_count = len(distinct_keys)
    if cluster_count == 1:
        return None
    cluster_gradients = np.zeros((cluster_count, len(fit.free_indices)))
    np.add.at(cluster_gradients, route_cluster, fit.optimum.derivatives.route_gradients)
    shifts = cluster_gradients @ fit.covariance
    return np.asarray(shifts.T @ shifts * cluster_count / (cluster_count - 1))


def _build_rows(
    fit: Fit, covariances: Mapping[str, Floats | None], errors: str, degrees_of_freedom: int | None
) -> list[dict[str, Any]]:
    positions = {index: position for position, index in enumerate(fit.free_indices.tolist())}
    rows = []
    for index, term in enumerate(fit.design.terms):
        coefficient = float(fit.coefficients[index])
        note = fit.notes.get(term.name)
        row: dict[str, Any] = {"feature": term.name, "coefficient": coefficient}
        for kind, matrix in covariances.items():
            error = None
            if matrix is not None and note is None:
                error = float(np.sqrt(matrix.diagonal()[positions[index]]))
            row[ERROR_KEYS[kind][0]] = error
        row |= _compute_wald_statistics(coefficient, row[ERROR_KEYS[errors][0]], degrees_of_freedom)
        rows.append(row | {"note": note})
    return rows


def _compute_wald_statistics(
    value: float, error: float | None, degrees_of_freedom: int | None
) -> dict[str, float | None]:
    """Return t, the two-sided p and the interval. Without `degrees_of_freedom`, t is normal."""
    if not error:
        return dict.fromkeys(("t", "p", "low", "high"))
    degrees = degrees_of_freedom or np.inf
    half_width = error * float(special.stdtrit(degrees, (1 + _CONFIDENCE) / 2))
    return {
        "t": value / error,
        "p": 2 * float(special.stdtr(degrees, -abs(value / error))),
        "low": value - half_width,
        "high": value + half_width,
    }


def _list_warnings(result: Mapping[str, Any]) -> list[str]:
    warnings = []
    for loop in result["binding_loops"]:
        segments = ", ".join(loop["segments"][:_WARNED_SEGMENT_COUNT])
        if len(loop["segments"]) > _WARNED_SEGMENT_COUNT:
            segments += " and more"
        streets = f" ({', '.join(loop['streets'])})" if loop["streets"] else ""
        warning = f"The estimate is bounded by the loop of the segments {segments}{streets}."
        if loop["omitted_features"]:
            names = ", ".join(loop["omitted_features"])
            warning += f" The model gives no cost to these features of that loop: {names}."
        warnings.append(warning)
    if result["binding_loops"]:
        warnings.append(
            "With lower costs on such a loop, the sum over all routes would be infinite, so the "
            "coefficients reflect the loop as well as the drivers. The standard errors are "
            "conditional on that bound, and too small for tests. To release it, add the loop's "
            "features to `use=...`, or one of your own on its segments, and estimate again until "
            "no loop is named."
        )
    round_trips = result["round_trips"]
    if round_trips["fraction"] > _MAX_ROUND_TRIP_FRACTION:
        warnings.append(
            f"{round_trips['trips']:,} round trips make up {round_trips['fraction']:.0%} of the "
            "log-likelihood; leave them out with `exclude_round_trips=True`."
        )
    if 0 < result["drivers"] < MIN_RELIABLE_CLUSTERS:
        warnings.append(
            f"Errors clustered on only {result['drivers']} drivers are unreliable, and usually too "
            f"small; they need about {MIN_RELIABLE_CLUSTERS}."
        )
    return warnings
