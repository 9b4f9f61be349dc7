"""Forecasts for a batch of trips in progress, from their fixed-size summaries.

Positions are complex numbers in the network's projection: metres east + i · metres north.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from irl_core.models.destination import remaining_time, summaries
from irl_core.models.destination.chunks import map_chunks
from irl_core.models.destination.distribution import (
    DestinationDistribution,
    build_cell_distributions,
    build_off_map_distribution,
    compute_stop_fractions,
)
from irl_core.models.destination.features import compute_learned_pace
from irl_core.models.destination.horizon import (
    HORIZON_DTYPE,
    MAX_HORIZON_SEGMENTS,
    compute_horizons,
    resample_destinations,
)
from irl_core.models.destination.model import SampledPosterior, compute_progress
from irl_core.models.destination.prefix_summary import MAX_COMPONENTS
from irl_core.models.destination.route_evidence import compute_route_evidence
from irl_core.models.fleet_model import FleetModel
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.travel_time import QUANTILE_LEVELS
from irl_core.trips.context import TripContext
from irl_core.utils.arrays import Array, Floats, Ints, compute_offsets, take_ragged

_CHUNK_SIZE = 32  # prefixes, which take about 20 ms


class ForecastDetails(NamedTuple):
    """The whole posterior of one trip."""

    distribution: DestinationDistribution
    turn_weights: Floats  # proportional to P(turn) out of the current state, padded with 0


class Forecasts(NamedTuple):
    """A row for each trip."""

    estimate: Array  # the geometric median, which minimises the expected error
    radius_m: Floats  # of the 80% circle around `estimate`
    remaining_s: Floats  # shape (trips, QUANTILE_LEVELS)
    leaves_map_probability: Floats
    stop_probability: Floats  # of ending on the current segment, without a further turn
    log_joints: Floats  # as in `RouteEvidence`
    horizon_offsets: Ints  # trip `i` has the nodes `horizon_offsets[i]:horizon_offsets[i + 1]`
    horizon: Array  # records of `HORIZON_DTYPE`
    details: list[ForecastDetails]  # empty unless they were requested


def forecast_batch(
    model: FleetModel,
    prefixes: Array,
    contexts: Sequence[TripContext],
    route_models: Sequence[RouteModel],
    *,
    horizon_m: float = 0.0,
    with_details: bool = False,
    max_workers: int | None = None,
) -> Forecasts:
    """Return where and when each trip will end. No trip's result depends on the others.

    Args:
        prefixes: Records of `PREFIX_DTYPE`.
        contexts: The context of each trip.
        route_models: The route model of each trip, with any closures and time penalties.
        horizon_m: If positive, each trip on the map gets the tree of likely segments that start
            within this distance ahead.
        with_details: Also return each trip's `ForecastDetails`, which take 8 bytes for each cell.
        max_workers: The maximum number of threads; by default, one for each core.
    """

    def forecast_rows(route_model: RouteModel, rows: Ints) -> Forecasts:
        row_contexts = [contexts[row] for row in rows.tolist()]
        return _forecast_chunk(
            model, route_model, prefixes.take(rows), row_contexts, horizon_m, with_details
        )

    chunks, order = map_chunks(forecast_rows, route_models, _CHUNK_SIZE, max_workers)
    return chunks[0] if len(chunks) == 1 else _merge_chunks(chunks, order)


def has_time_penalties(route_model: RouteModel) -> bool:
    """Return whether `route_model` penalises a segment that it does not close."""
    open_model = route_model.without_closures
    if open_model is None or open_model.costs.segment is route_model.costs.segment:
        return False
    return not np.array_equal(open_model.costs.segment, route_model.costs.segment)


def estimate_times_from_distances(
    model: FleetModel,
    prefixes: Array,
    contexts: Sequence[TripContext],
    positions: Array,
    probabilities: Floats,
    last_segments: Array | None = None,
) -> Floats:
    """Return the quantiles of the remaining seconds, shape (3, prefixes), without the time MLPs.

    The straight-line distances to `positions` (prefixes, destinations) are converted at the mean
    speed of the trip's roads, or beyond the map at the pace of the trips that left it. Costs to go
    are no measure of time: they are near 0 along popular roads, and may be infinite.
    `last_segments` are those of the remaining routes, if these are known.
    """
    segments = prefixes["current_segment"].astype(np.int64)
    has_left = np.isfinite(prefixes["off_map_position"])
    matched_positions = model.network.complex_midpoints[segments]
    starts = np.where(has_left, prefixes["off_map_position"], matched_positions)
    distances_m = summaries.compute_weighted_quantiles(
        np.abs(positions - starts[:, None]), probabilities, QUANTILE_LEVELS
    )
    lengths_m = remaining_time.estimate_road_lengths(distances_m)
    driving_s = lengths_m[1] * compute_learned_pace(prefixes["driving_s"], prefixes["driven_m"])
    destinations = segments if last_segments is None else last_segments.astype(np.int64)
    durations_s = model.travel_times.predict_durations(
        model.network, contexts, driving_s, lengths_m[1].copy(), segments, destinations
    )
    if off_map_paces := model.destination_model.off_map_paces:
        durations_s = np.where(has_left, np.outer(off_map_paces, lengths_m[1]), durations_s)
    return remaining_time.combine_spreads(durations_s, lengths_m)


def _forecast_chunk(
    model: FleetModel,
    route_model: RouteModel,
    prefixes: Array,
    contexts: list[TripContext],
    horizon_m: float,
    with_details: bool,
) -> Forecasts:
    destination_model = model.destination_model
    prior = destination_model.prior
    posterior = destination_model.compute_posterior(route_model, prefixes, contexts)
    positions = posterior.positions
    probabilities = posterior.probabilities
    progress = compute_progress(prefixes)
    estimates, radii_m = destination_model.compute_circles(positions, probabilities, progress)
    if destination_model.time_mlps:
        remaining_s = destination_model.predict_remaining_times(posterior, progress)
    else:
        remaining_s = estimate_times_from_distances(
            model, prefixes, contexts, positions, probabilities
        )
    is_on_map = ~prefixes["is_off_map"]
    if has_time_penalties(route_model):
        remaining_s += _estimate_delays(model, route_model, posterior, prefixes) * is_on_map
    stop_fractions = compute_stop_fractions(prior, model.network, prefixes, posterior)
    stop_probabilities = stop_fractions[0] * stop_fractions[1]

    details = []
    node_counts = np.zeros(len(prefixes), np.int64)
    nodes = np.empty(0, HORIZON_DTYPE)
    if horizon_m > 0 or with_details:
        horizons = compute_horizons(
            route_model,
            prior.get_cell_labels(route_model.symbolic),
            prefixes,
            posterior.segments.routes,
            posterior.list_destinations(),
            stop_probabilities,
            horizon_m,
        )
        if horizon_m > 0:
            node_counts += horizons.node_counts * is_on_map
            nodes = horizons.nodes[np.arange(MAX_HORIZON_SEGMENTS) < node_counts[:, None]]
        if with_details:
            distributions = build_cell_distributions(
                prior, model.network, prefixes, posterior, stop_fractions
            )
            details = list(map(ForecastDetails, distributions, horizons.turn_weights, strict=True))
    forecasts = Forecasts(
        estimate=estimates,
        radius_m=radii_m,
        remaining_s=remaining_s.T.copy(),
        leaves_map_probability=posterior.compute_exit_probabilities(),
        stop_probability=stop_probabilities * is_on_map,
        log_joints=posterior.segments.routes.log_joints,
        horizon_offsets=np.array([0, *accumulate(node_counts.tolist())]),
        horizon=nodes,
        details=details,
    )
    for row in np.isfinite(prefixes["off_map_position"]).nonzero()[0].tolist():
        _replace_off_map_row(model, prefixes[row : row + 1], contexts[row], forecasts, row)
    return forecasts


def _estimate_delays(
    model: FleetModel, route_model: RouteModel, posterior: SampledPosterior, prefixes: Array
) -> Floats:
    cell_labels = model.destination_model.prior.get_cell_labels(route_model.symbolic)
    samples = resample_destinations(posterior.list_destinations(), np.ones((len(prefixes), 1)))
    label_rows = samples.label_rows[:, 0]
    log_weights, open_log_weights = (
        compute_route_evidence(item, cell_labels, prefixes, label_rows).compute_weights_to_go()
        for item in (route_model, route_model.without_closures or route_model)
    )
    return remaining_time.compute_delay_quantiles(
        log_weights, open_log_weights, samples.probabilities[:, 0], model.metadata.nats_per_second
    )


def _replace_off_map_row(
    model: FleetModel, prefix: Array, context: TripContext, forecasts: Forecasts, row: int
) -> None:
    """Forecast for one vehicle that has left the map, from its own position."""
    destination_model = model.destination_model
    distribution = build_off_map_distribution(
        model.network,
        destination_model.prior,
        complex(model.network.complex_midpoints[prefix["current_segment"][0]]),
        complex(prefix["off_map_position"][0]),
    )
    positions = distribution.positions[None]
    probabilities = distribution.probabilities[None]
    progress = compute_progress(prefix)
    estimates, radii_m = destination_model.compute_circles(positions, probabilities, progress)
    remaining_s = estimate_times_from_distances(model, prefix, [context], positions, probabilities)
    forecasts.estimate[row] = estimates[0]
    forecasts.radius_m[row] = radii_m[0]
    forecasts.remaining_s[row] = remaining_s[:, 0]
    forecasts.leaves_map_probability[row] = 1
    if forecasts.details:
        forecasts.details[row] = forecasts.details[row]._replace(distribution=distribution)


def _merge_chunks(chunks: list[Forecasts], order: Array) -> Forecasts:
    """Return the concatenated rows of `chunks` at `order`. There may be no chunks."""

    def merge_column(name: str, empty: Array) -> Array:
        return np.concatenate([empty, *(getattr(chunk, name) for chunk in chunks)])

    node_counts = [count for chunk in chunks for count in np.diff(chunk.horizon_offsets).tolist()]
    horizon_offsets, node_indices = take_ragged(compute_offsets(node_counts), order)
    details = [item for chunk in chunks for item in chunk.details]
    return Forecasts(
        estimate=merge_column("estimate", np.empty(0, complex))[order],
        radius_m=merge_column("radius_m", np.empty(0))[order],
        remaining_s=merge_column("remaining_s", np.empty((0, len(QUANTILE_LEVELS))))[order],
        leaves_map_probability=merge_column("leaves_map_probability", np.empty(0))[order],
        stop_probability=merge_column("stop_probability", np.empty(0))[order],
        log_joints=merge_column("log_joints", np.empty((0, MAX_COMPONENTS)))[order],
        horizon_offsets=horizon_offsets,
        horizon=merge_column("horizon", np.empty(0, HORIZON_DTYPE))[node_indices],
        details=[details[index] for index in order] if details else [],
    )
