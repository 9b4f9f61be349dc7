"""Synthetic detours, which are the positive examples for evaluating the detour score."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from irl_core.errors import NoRouteError
from irl_core.metrics.bootstrap import Estimate
from irl_core.models.route_choice.context_classes import RouteChoice
from irl_core.models.route_choice.distribution import RouteDistribution
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Array, Floats, compute_offsets

_MIN_LENGTH_RATIO = 1.27
_MAX_LENGTH_RATIO = 1.33
_MAX_ATTEMPTS = 60


class Detour(NamedTuple):
    """A route with a detour through a via segment."""

    segments: Array
    turning: int  # the step of the via segment
    rejoining: int  # the step at which it rejoins the original route


def simulate_detour_trips(choice: RouteChoice, trips: Demonstrations) -> Demonstrations:
    """Return `trips`, each of one piece, with detours. Those with no legal detour are omitted."""
    main_model = RouteModel(choice.network, choice.symbolic, choice.base_model.components[:1])
    rng = np.random.default_rng(0)
    detours = [
        simulate_detour(main_model, trips.routes.get_segments(index), rng)
        for index in range(trips.trip_count)
    ]
    segment_arrays = [detour.segments for detour in detours if detour is not None]
    routes = Routes.from_segments_unchecked(
        choice.network,
        compute_offsets(list(map(len, segment_arrays))),
        np.concatenate([[], *segment_arrays]),
    )
    detour_trips = replace(
        trips.filter(np.array([detour is not None for detour in detours])),
        routes=routes,
        entry_seconds=np.full(len(routes.segment), np.nan),
    )
    # Joining legal parts can break a restriction with via ways. Only a first step has no turn.
    is_legal = routes.sum_steps(routes.turn < 0) == 1
    return detour_trips.filter(is_legal)


def simulate_detour(model: RouteModel, driven: Array, rng: np.random.Generator) -> Detour | None:
    """Return the `driven` segments made 27 to 33% longer, or None if no attempt succeeds.

    The middle half is replaced by the most probable route through a random via segment.
    """
    lengths_m = model.network.segments.length
    x, y = model.network.midpoints
    cumulative_m = np.cumsum(lengths_m[driven])
    total_m = cumulative_m[-1]
    start_step, end_step = cumulative_m.searchsorted([total_m / 4, 3 * total_m / 4])
    start, end = int(driven[start_step]), int(driven[end_step])
    # Candidates lie between two ellipses whose foci are the ends of the middle half.
    via_distances_m = np.hypot(x - x[start], y - y[start]) + np.hypot(x - x[end], y - y[end])
    is_candidate = (via_distances_m > 0.3 * total_m) & (via_distances_m < 0.83 * total_m)
    for via in rng.permutation(np.flatnonzero(is_candidate))[:_MAX_ATTEMPTS].tolist():
        try:
            outbound = _find_top_segments(model, start, via)
            inbound = _find_top_segments(model, via, end)
        except NoRouteError:
            continue
        segments = np.concatenate(
            [driven[:start_step], outbound, inbound[1:], driven[end_step + 1 :]]
        )
        if _MIN_LENGTH_RATIO <= lengths_m[segments].sum() / total_m <= _MAX_LENGTH_RATIO:
            via_step = start_step + len(outbound) - 1
            return Detour(segments, via_step, via_step + len(inbound) - 1)
    return None


def compute_auc(negative_scores: Floats, positive_scores: Floats) -> Estimate:
    """Return the area under the ROC curve, P(positive > negative), with DeLong's interval."""
    comparisons = (np.sign(positive_scores[:, None] - negative_scores) + 1) / 2
    variance = sum(comparisons.mean(axis).var() / comparisons.shape[1 - axis] for axis in (0, 1))
    values = np.clip(comparisons.mean() + np.array([0, -1.96, 1.96]) * np.sqrt(variance), 0, 1)
    return Estimate(*values.round(4).tolist())


def _find_top_segments(model: RouteModel, origin: int, destination: int) -> Array:
    [route] = RouteDistribution.from_waypoints(model, origin, destination).find_top_routes(1)
    return route.segments
