"""The full forecast for a trip in progress: its destination, next turn, route and remaining time.

Positions are complex numbers in the network's projection: metres east + i · metres north.
"""

import math
from collections.abc import Sequence
from operator import add
from typing import NamedTuple

import numpy as np

from irl_core.models.destination import remaining_time, summaries
from irl_core.models.destination.batch import (
    estimate_times_from_distances,
    forecast_batch,
    has_time_penalties,
)
from irl_core.models.destination.distribution import (
    Candidate,
    DestinationDistribution,
    build_candidate_distribution,
)
from irl_core.models.destination.prefix_posterior import Continuation, PartialTrip, PrefixPosterior
from irl_core.models.destination.prefix_summary import summarize_trips
from irl_core.models.fleet_model import FleetModel
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.route_choice.snapping import NO_LOCATION, SnappedLocations
from irl_core.models.route_choice.top_routes import RouteBatch, find_top_routes
from irl_core.network.network import Network
from irl_core.trips.context import TripContext
from irl_core.utils.arrays import Array, Floats, Indices
from irl_core.utils.cancellation import declare_long_step

# A trip to a mode may end before the end of its route, or later: it may circle, park or wait.
_MODE_EARLY_SLACK_S = 60.0
_MODE_LATE_SLACK_S = 60.0, 180.0, math.inf  # for each quantile
_MAX_SHORT_STEP_CANDIDATES = 10  # these take about 2 ms


class DestinationForecast(NamedTuple):
    """The posterior, its summaries, and what it implies for the rest of the trip."""

    distribution: DestinationDistribution
    estimate: complex  # the geometric median, which minimises the expected error
    radius_m: float  # of the 80% circle around `estimate`
    continuation: Continuation  # its turns have the probability that the trip does not stop
    remaining_s: Floats  # (3,) at the `QUANTILE_LEVELS`

    def reconcile_with_route(self, route_duration_s: Sequence[float]) -> list[float]:
        """Return `remaining_s`, changed as little as the top mode's route requires."""
        distribution = self.distribution
        index, probability = distribution.top_mode
        lower_s, upper_s = remaining_time.compute_mixture_bounds(route_duration_s, probability)
        if distribution.squares.size_m[index]:
            lower_s = [seconds - _MODE_EARLY_SLACK_S for seconds in lower_s]
            upper_s = list(map(add, upper_s, _MODE_LATE_SLACK_S, strict=True))
        if index >= distribution.on_map_count:  # the route ends at the edge of the map
            upper_s = [math.inf] * len(upper_s)
        rows = zip(lower_s, self.remaining_s.tolist(), upper_s, strict=True)
        return [min(max(seconds, lower), upper) for lower, seconds, upper in rows]


def forecast_destinations(
    model: FleetModel,
    trips: Sequence[PartialTrip],
    contexts: Sequence[TripContext],
    route_model: RouteModel,
) -> tuple[list[DestinationForecast], RouteBatch]:
    """Forecast among all cells for each of `trips`, at least one, on the caller's thread.

    Returns:
        The forecasts, and the most probable route of each trip to its top mode, if there is one.
        A vehicle that is off the map has no next turns and no route.
    """
    route_models = [route_model] * len(trips)
    prefixes = summarize_trips(model.travel_times, trips, contexts, route_models)
    batch = forecast_batch(
        model, prefixes, contexts, route_models, with_details=True, max_workers=1
    )
    forecasts = [
        DestinationForecast(
            distribution=distribution,
            estimate=batch.estimate.item(row),
            radius_m=batch.radius_m.item(row),
            continuation=_build_continuation(model.network, trips[row], distribution, turn_weights),
            remaining_s=batch.remaining_s[row],
        )
        for row, (distribution, turn_weights) in enumerate(batch.details)
    ]
    distributions = [forecast.distribution for forecast in forecasts]
    return forecasts, _find_remaining_routes(route_model, prefixes, distributions)


def forecast_destination(
    model: FleetModel,
    trip: PartialTrip,
    context: TripContext,
    route_model: RouteModel,
    candidates: Sequence[Candidate] = (),
    *,
    with_expected_counts: bool = False,
) -> tuple[DestinationForecast, RouteBatch]:
    """Like `forecast_destinations` for one trip, among `candidates` if there are any.

    Args:
        with_expected_counts: Also compute each segment's expected use in the rest of the trip.

    Raises:
        NoSegmentError: A candidate is too far from any road.
        NoRouteError: No candidate is reachable.
    """
    if with_expected_counts or len(candidates) > _MAX_SHORT_STEP_CANDIDATES:
        declare_long_step()
    if candidates:
        posterior = PrefixPosterior(route_model, trip)
        return _forecast_among_candidates(
            model, posterior, context, candidates, with_expected_counts
        )
    [forecast], routes = forecast_destinations(model, [trip], [context], route_model)
    if not with_expected_counts:
        return forecast, routes
    counts: Floats | None = np.zeros(model.network.segment_count)
    if not trip.is_off_map:
        posterior = PrefixPosterior(route_model, trip)
        states, probabilities = _spread_over_segments(model, posterior, forecast.distribution)
        _, _, counts = posterior.compute_continuation(
            states, probabilities, with_expected_counts=True
        )
    continuation = forecast.continuation._replace(expected_counts=counts)
    return forecast._replace(continuation=continuation), routes


def _spread_over_segments(
    model: FleetModel, trip: PrefixPosterior, distribution: DestinationDistribution
) -> tuple[Indices, Floats]:
    """Return the representative segments of all cells, and their probabilities."""
    segments = model.destination_model.prior.cells.representative_segments
    log_visits = trip.compute_log_visits(segments.ravel(), 0).reshape(segments.shape)
    log_visits = np.maximum(log_visits, np.finfo(float).min)  # a cell may be unreachable
    fractions = np.exp(log_visits - log_visits.max(axis=1, keepdims=True))
    fractions /= fractions.sum(axis=1, keepdims=True)
    return segments.ravel(), (distribution.probabilities[:, None] * fractions).ravel()


def _forecast_among_candidates(
    model: FleetModel,
    posterior: PrefixPosterior,
    context: TripContext,
    candidates: Sequence[Candidate],
    with_expected_counts: bool,
) -> tuple[DestinationForecast, RouteBatch]:
    network = model.network
    route_model = posterior.model
    trip = posterior.partial_trip
    distribution, states, state_probabilities = build_candidate_distribution(posterior, candidates)
    _, turn_weights, counts = posterior.compute_continuation(
        states, state_probabilities, with_expected_counts=with_expected_counts
    )
    if counts is not None and trip.is_off_map:
        counts[:] = 0
    continuation = _build_continuation(network, trip, distribution, turn_weights)

    prefixes = summarize_trips(model.travel_times, [trip], [context], [route_model])
    routes = _find_remaining_routes(route_model, prefixes, [distribution])
    last_segments = None
    if len(routes.pair):  # the route's roads count towards the pace
        segments = routes.paths.segments[1:]
        prefixes["driving_s"] += model.travel_times.compute_segment_seconds(context, segments).sum()
        prefixes["driven_m"] += network.segments.length[segments].sum()
        last_segments = routes.paths.segments[-1:]
    positions = distribution.positions[None]
    probabilities = distribution.probabilities[None]
    remaining_s = estimate_times_from_distances(
        model, prefixes, [context], positions, probabilities, last_segments
    )
    if has_time_penalties(route_model) and not trip.is_off_map:
        open_posterior = PrefixPosterior(route_model.without_closures or route_model, trip)
        remaining_s += remaining_time.compute_delay_quantiles(
            posterior.compute_log_weights_to_go(states)[None],
            open_posterior.compute_log_weights_to_go(states)[None],
            state_probabilities[None],
            model.metadata.nats_per_second,
        )
    [estimate], [radius_m] = summaries.compute_credible_circles(positions, probabilities)
    forecast = DestinationForecast(
        distribution=distribution,
        estimate=complex(estimate),
        radius_m=float(radius_m),
        continuation=continuation._replace(expected_counts=counts),
        remaining_s=remaining_s[:, 0],
    )
    return forecast, routes


def _build_continuation(
    network: Network, trip: PartialTrip, distribution: DestinationDistribution, turn_weights: Floats
) -> Continuation:
    """Return the next turns, with probabilities that complement the stop probability."""
    state = trip.current.state.item(0)
    first_turn, stop_turn = network.turns.first_out[state : state + 2].tolist()
    turns = np.arange(first_turn, first_turn if trip.is_off_map else stop_turn)
    weights = turn_weights[: len(turns)]
    if not sum(
        weights.tolist()
    ):  # no destination is reachable, as on a one-way road out of the map
        weights = np.ones(len(turns))
    probabilities = weights / sum(weights.tolist()) * (1 - distribution.stop_probability)
    return Continuation(turns, probabilities, None)


def _find_remaining_routes(
    route_model: RouteModel, prefixes: Array, distributions: Sequence[DestinationDistribution]
) -> RouteBatch:
    origins = SnappedLocations.on_states(prefixes["current_states"][:, 0], prefixes["offset_m"])
    destinations = [
        NO_LOCATION
        if is_off_map or distribution.top_location is None
        else distribution.top_location
        for distribution, is_off_map in zip(distributions, prefixes["is_off_map"], strict=True)
    ]
    return find_top_routes(route_model, origins, SnappedLocations.from_locations(destinations))
