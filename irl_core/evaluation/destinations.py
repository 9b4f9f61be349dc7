"""The accuracy of destination predictions from a prefix of each trip."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from irl_core.metrics.baselines import NearestTrips
from irl_core.models.destination import summaries
from irl_core.models.destination.batch import Forecasts, forecast_batch
from irl_core.models.destination.cells import find_exit_cells
from irl_core.models.destination.prefix_posterior import PartialTrip, PrefixPosterior
from irl_core.models.destination.prefix_summary import PrefixSteps, summarize_steps
from irl_core.models.fleet_model import FleetModel
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.route_choice.snapping import SnappedLocation
from irl_core.network.network import Network
from irl_core.training.destination_exits import locate_trip_ends
from irl_core.training.destination_prefixes import compute_on_map_spans, cut_trips
from irl_core.trips.context import TripContext
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import Array, Bools, Floats
from irl_core.utils.threads import map_in_threads

PREDICTOR_NAMES = ("routecast", "last fix", "nearest past trips")
_NEGATIVE_SAMPLE_COUNT = 4
_TRIPS_PER_CHUNK = 32


class DestinationScores(NamedTuple):
    """A row for each trip. The first two arrays have a column for each of `PREDICTOR_NAMES`."""

    error_m: Floats  # from the point estimate to the true destination
    among_five: Floats  # 1 if the true destination is preferred to those of four random trips
    rank: Floats  # of the true cell, among all cells
    in_region: Floats  # 1 if the true cell is in the 80% credible region
    in_radius: Floats  # 1 if the true destination is within the 80% radius
    top_probability: Floats  # of the most probable mode
    in_top_mode: Floats  # 1 if the true cell belongs to that mode
    remaining_error_s: Floats  # NaN for a trip without times
    in_interval: Floats  # 1 if the true remaining time is within the 80% interval
    leaves_map_probability: Floats


def compute_destination_errors(
    model: FleetModel, trips: Demonstrations, prefix_fraction: float | None
) -> Floats:
    """Return the first column of `DestinationScores.error_m` alone, which is much faster."""
    _, prefixes, contexts, route_models = _build_prefixes(model, trips, prefix_fraction)
    estimates = forecast_batch(model, prefixes, contexts, route_models).estimate
    return np.asarray(np.abs(estimates - locate_trip_ends(model.network, trips)))


def score_destinations(
    model: FleetModel, baseline: NearestTrips, trips: Demonstrations, prefix_fraction: float | None
) -> DestinationScores:
    """Return the scores after `prefix_fraction` of each trip, or if None a random fraction.

    The fraction is one of the time that the trip spends on the map.
    """
    network = model.network
    cells = model.destination_model.prior.cells
    destinations = trips.last_segments
    end_positions = locate_trip_ends(network, trips)
    true_cells = cells.segment_cell[destinations]
    if cells.exit_count:
        true_cells[trips.leaves_map] = find_exit_cells(cells, end_positions[trips.leaves_map])
    steps, prefixes, contexts, route_models = _build_prefixes(model, trips, prefix_fraction)
    negative_shape = trips.trip_count, _NEGATIVE_SAMPLE_COUNT
    negatives = np.random.default_rng(1).choice(destinations, negative_shape)

    def score_trip(index: int, forecasts: Forecasts, row: int) -> tuple[Array | float, ...]:
        distribution = forecasts.details[row].distribution
        positions = distribution.positions
        probabilities = distribution.probabilities
        true_cell = true_cells[index]
        trip = PartialTrip.from_routes(route_models[index], steps.get_pieces(index))
        last_position = network.complex_midpoints[trip.pieces.segment[-1]]
        neighbour_estimate = baseline.predict_destination(trip.pieces.segment)
        estimates = np.array([forecasts.estimate[row], last_position, neighbour_estimate])
        errors_m = np.abs(estimates - end_positions[index])
        top_cell, top_probability = distribution.top_mode
        lower_s, median_s, upper_s = forecasts.remaining_s[row]
        remaining_s = trips.duration[index] - steps.elapsed_s[index]
        posterior = PrefixPosterior(route_models[index], trip)
        return (
            errors_m,
            _classify_candidates(
                network, posterior, estimates[1:], negatives[index], destinations[index]
            ),
            float((probabilities >= probabilities[true_cell]).sum()),
            true_cell in summaries.find_credible_cells(cells.size_m, probabilities),
            errors_m[0] <= forecasts.radius_m[row],
            top_probability,
            abs(positions[top_cell] - positions[true_cell]) <= summaries.MODE_SEPARATION_M,
            abs(median_s - remaining_s),
            lower_s <= remaining_s <= upper_s,
            forecasts.leaves_map_probability[row],
        )

    def score_chunk(start: int) -> list[tuple[Array | float, ...]]:
        rows = slice(start, start + _TRIPS_PER_CHUNK)
        forecasts = forecast_batch(
            model,
            prefixes[rows],
            contexts[rows],
            route_models[rows],
            with_details=True,
            max_workers=1,
        )
        return [score_trip(start + row, forecasts, row) for row in range(len(forecasts.details))]

    chunks = map_in_threads(score_chunk, range(0, trips.trip_count, _TRIPS_PER_CHUNK))
    columns = zip(*chain.from_iterable(chunks), strict=True)
    return DestinationScores._make(np.array(column, float) for column in columns)


def _build_prefixes(
    model: FleetModel, trips: Demonstrations, prefix_fraction: float | None
) -> tuple[PrefixSteps, Array, list[TripContext], list[RouteModel]]:
    """Return a prefix of each trip, its summary, and each trip's context and route model."""
    starts, stops = compute_on_map_spans(model.network, trips).T
    fractions = prefix_fraction or np.random.default_rng(0).random(trips.trip_count)
    indices = np.arange(trips.trip_count)
    steps = cut_trips(model.network, trips, indices, starts + (stops - starts) * fractions)
    contexts = trips.build_contexts(model.time_zone)
    route_models = list(map(model.route_choice.get_model, contexts))
    prefixes = summarize_steps(model.travel_times, steps, contexts, route_models)
    return steps, prefixes, contexts, route_models


def _classify_candidates(
    network: Network,
    prefix_posterior: PrefixPosterior,
    baseline_estimates: Array,
    negatives: Array,
    destination: int,
) -> Bools:
    """Return whether each predictor prefers the segment `destination` to all `negatives`."""
    # The true destination comes last, so that a tie with another segment is an error.
    candidates = np.append(negatives, destination)
    locations = [
        SnappedLocation.on_segment(segment, network.segments.length[segment] / 2)
        for segment in candidates
    ]
    choices = [np.argmax(prefix_posterior.compute_location_evidence(locations)[0])]
    for estimate in baseline_estimates:
        choices.append(np.argmin(np.abs(network.complex_midpoints[candidates] - estimate)))
    return np.asarray(candidates[choices] == destination)
