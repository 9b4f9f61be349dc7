"""What a reader must know before trusting a fit: its bounds, outliers and approximation error."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from irl_core.network.network import Network, get_street_names
from irl_core.training.estimation.cycles import (
    CycleWeight,
    compute_cycle_weight,
    find_cheapest_cycle,
    list_cycle_segments,
)
from irl_core.training.estimation.fit import Fit
from irl_core.training.loss import build_turn_count_matrix
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import Array, Bools, sum_by_group

_MAX_ROUND_TRIP_DIRECTNESS = 0.25  # the distance between a trip's ends, over the distance driven
_MIN_BINDING_RETURN_COUNT = (
    20.0  # expected returns to a state; its cycles' weight is then over 0.95
)
_MAX_LISTED_LOOPS = 10  # for one set of costs, unless more constraints are active
_MAX_LISTED_SEGMENTS = 50
_MAX_SUGGESTED_FEATURES = 3
_MIN_RELATIVE_EFFECT = 0.1  # of a suggested feature on a loop's cost, relative to the first one
_LISTED_TRIP_COUNT = 10


def find_round_trips(network: Network, trips: Demonstrations) -> Bools:
    """Return whether each trip drove over four times the straight distance between its ends."""
    route_lengths_m = trips.routes.sum_steps(network.segments.length[trips.routes.segment])
    lengths_m = sum_by_group(trips.route_trip, route_lengths_m, trips.trip_count)
    # Ends are taken at midpoints, so half of each end segment is not driven.
    lengths_m -= network.segments.length[trips.first_segments] / 2
    lengths_m -= network.segments.length[trips.last_segments] / 2
    midpoints = network.complex_midpoints
    distances_m = np.abs(midpoints[trips.first_segments] - midpoints[trips.last_segments])
    return np.asarray(distances_m < _MAX_ROUND_TRIP_DIRECTNESS * lengths_m)


def describe_binding_loops(fit: Fit) -> list[dict[str, Any]]:
    """Return the segment ids, streets, position and omitted features of each loop at the bound.

    A loop that no route reaches is an active constraint. One that some route reaches gives the loss
    a pole instead, which stops the estimate just short of the constraint, with the same effect.
    """
    design = fit.design
    weights = design.build_weight_matrix(fit.coefficients)
    loops: dict[frozenset[str], dict[str, Any]] = {}
    for group_index, group in enumerate(fit.likelihood.groups):
        turn_costs, factors = group.factorise(weights)
        states = [state for index, state in fit.optimum.active_constraints if index == group_index]
        while len(states) < _MAX_LISTED_LOOPS:
            state = find_cheapest_cycle(design, factors, states, _MIN_BINDING_RETURN_COUNT)
            if state is None:
                break
            states.append(state)
        for state in states:
            loop = _describe_segments(design.network, list_cycle_segments(design, factors, state))
            key = frozenset(loop["segments"])
            if key not in loops:
                cycle = compute_cycle_weight(design, factors, turn_costs, state)
                loops[key] = loop | {"omitted_features": _rank_omitted_features(fit, cycle)}
    return list(loops.values())


def describe_trips(fit: Fit, trips: Demonstrations, trip_ids: Sequence[str]) -> dict[str, Any]:
    """Return the least likely trips, and the part of the log-likelihood due to round trips."""
    route_trip = trips.route_trip
    losses = sum_by_group(route_trip, fit.optimum.evaluation.route_losses, trips.trip_count)
    fractions = losses / max(losses.sum(), 1e-9)
    is_round_trip = find_round_trips(fit.design.network, trips)
    rows = []
    for index in np.argsort(-losses, kind="stable")[:_LISTED_TRIP_COUNT]:
        gradient = fit.optimum.derivatives.route_gradients[route_trip == index].sum(axis=0)
        rows.append(
            {
                "trip_id": trip_ids[index],
                "log_likelihood": -float(losses[index]),
                "fraction": float(fractions[index]),
                # The length of the Newton step after the trip's removal, in standard errors.
                "influence": float(np.sqrt(abs(gradient @ fit.covariance @ gradient))),
                "round_trip": bool(is_round_trip[index]),
            }
        )
    round_trips = {
        "trips": int(is_round_trip.sum()),
        "fraction": float(fractions[is_round_trip].sum()),
    }
    return {"dominant_trips": rows, "round_trips": round_trips}


def describe_approximation(fit: Fit) -> dict[str, Any] | None:
    """Return the measured error of the corridors, or None if the likelihood is exact."""
    error = fit.corridor_error
    if error is None:
        return None
    return {
        "min_visits": fit.references[-1].min_visits,
        "checked_routes": error.exact_route_count,
        "mean_log_probability_error": error.mean_loss,
        "max_log_probability_error": error.max_loss,
        "max_coefficient_error": fit.compute_corridor_shift(),
    }


def _describe_segments(network: Network, segments: Array) -> dict[str, Any]:
    segments = segments[:_MAX_LISTED_SEGMENTS]
    description: dict[str, Any] = {
        "segments": network.format_segment_ids(segments),
        "streets": sorted({name for name in get_street_names(network, segments) if name}),
    }
    if network.has_coordinates:
        point = network.shapes.offsets[segments[0]]
        description["lat"] = round(float(network.shapes.lat[point]), 6)
        description["lon"] = round(float(network.shapes.lon[point]), 6)
    return description


def _rank_omitted_features(fit: Fit, cycle: CycleWeight) -> list[str]:
    """Return the features outside the model that are large on `cycle` and small on the routes.

    The coefficient of such a feature can raise the loop's cost with little loss of likelihood.
    """
    design = fit.design
    names = design.fitter.feature_names
    features = design.fitter.build_feature_costs().build_design_matrix()
    route_turn_counts = build_turn_count_matrix(design.network, fit.likelihood.observations.routes)
    route_norms = np.linalg.norm((route_turn_counts @ features).toarray(), axis=0)
    is_candidate = (route_norms > 0) & ~np.isin(names, design.feature_names)
    effects = np.zeros(len(names))
    cycle_totals = features[cycle.turns].T @ cycle.turn_counts
    np.divide(cycle_totals, route_norms, out=effects, where=is_candidate)
    min_effect = _MIN_RELATIVE_EFFECT * effects.max(initial=0)
    indices = np.argsort(-effects, kind="stable")[:_MAX_SUGGESTED_FEATURES]
    return [names[index] for index in indices if effects[index] > min_effect]
