"""`/v1/track`: many vehicles in motion, each advanced by its new fixes."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from irl_core.errors import InputError, NoMatchError, RoutecastError
from irl_core.models.destination.batch import forecast_batch
from irl_core.models.route_choice.snapping import Waypoint
from irl_core.models.tracking.prefixes import build_prefixes
from irl_core.models.tracking.tracker import FleetUpdate, TrackedTrips, Tracker
from irl_core.trips.context import TripContext
from irl_core.utils.arrays import compute_offsets
from irl_core.utils.cancellation import check_cancellation
from irl_core.utils.threads import get_core_count, map_in_threads
from routecast.serving.requests import validate_request
from routecast.serving.resolver import RequestResolver
from routecast.serving.tracking import serializers
from routecast.serving.tracking.known_destinations import measure_progress
from routecast.serving.tracking.schemas import (
    FailedVehicle,
    TrackedVehicle,
    TrackRequest,
    TrackResponse,
    Vehicle,
)

_MIN_PARTITION_SIZE = 16  # vehicles; fewer are not worth a thread
_MAX_PARTITION_SIZE = 128
_NO_MATCH_MESSAGE = "no fix lies near a road of the map; check that lat and lon are not swapped"

type _Outcomes = dict[int, TrackedVehicle | RoutecastError]  # by `_ParsedVehicle.item_index`


class _ParsedVehicle(NamedTuple):
    item_index: int  # in its partition
    fields: Vehicle
    destination: Waypoint | None
    ignored_context: list[str]


def handle_track(
    resolver: RequestResolver, tracker: Tracker, request: TrackRequest
) -> TrackResponse:
    """Return a reply for each vehicle, in order. Partitions of them run in parallel."""
    items = request.vehicles
    partition_size = _MIN_PARTITION_SIZE
    if len(items) > _MIN_PARTITION_SIZE:
        size_per_core = math.ceil(len(items) / get_core_count())
        partition_size = min(max(size_per_core, _MIN_PARTITION_SIZE), _MAX_PARTITION_SIZE)

    def track_partition(start: int) -> list[TrackedVehicle | FailedVehicle]:
        return _track_items(resolver, tracker, request, items[start : start + partition_size])

    partitions = map_in_threads(track_partition, range(0, len(items), partition_size))
    return {"model_version": resolver.version, "vehicles": list(chain.from_iterable(partitions))}


def _track_items(
    resolver: RequestResolver, tracker: Tracker, request: TrackRequest, items: Sequence[Any]
) -> list[TrackedVehicle | FailedVehicle]:
    outcomes: _Outcomes = {}
    vehicles = []
    for index, item in enumerate(items):
        check_cancellation()
        try:
            vehicles.append(_parse_vehicle(resolver, index, item))
        except RoutecastError as error:
            outcomes[index] = error
    if vehicles:
        outcomes |= _track_vehicles(resolver, tracker, request, vehicles)
    replies: list[TrackedVehicle | FailedVehicle] = []
    for index, item in enumerate(items):
        outcome = outcomes[index]
        if isinstance(outcome, RoutecastError):
            replies.append(serializers.serialize_failure(item, outcome))
        else:
            replies.append(outcome)
    return replies


def _parse_vehicle(resolver: RequestResolver, index: int, item: Any) -> _ParsedVehicle:
    """Raises a RoutecastError if a field of `item` is invalid."""
    if not isinstance(item, Mapping):
        raise InputError("a vehicle must be an object with `id` and `points`")
    fields = validate_request(Vehicle, item)
    if fields.state is None and not fields.points:
        raise InputError("points: must have a fix, unless `state` continues a trip")
    destination = None
    if fields.destination is not None:
        destination = resolver.parse_waypoint(fields.destination, "destination")
    ignored_context = resolver.build_common_fields(fields).get("ignored_context", [])
    return _ParsedVehicle(index, fields, destination, ignored_context)


def _read_update(
    resolver: RequestResolver, tracker: Tracker, vehicles: Sequence[Vehicle]
) -> tuple[FleetUpdate, dict[int, InputError]]:
    fixes = resolver.convert_points([fix for vehicle in vehicles for fix in vehicle.points])
    fix_offsets = compute_offsets([len(vehicle.points) for vehicle in vehicles])
    return tracker.read_update([vehicle.state for vehicle in vehicles], fixes, fix_offsets)


def _track_vehicles(
    resolver: RequestResolver,
    tracker: Tracker,
    request: TrackRequest,
    vehicles: list[_ParsedVehicle],
) -> _Outcomes:
    """Return the outcome of each of `vehicles`. Each stage passes on those that did not fail."""
    update, errors = _read_update(resolver, tracker, [vehicle.fields for vehicle in vehicles])
    outcomes: _Outcomes = {vehicles[row].item_index: error for row, error in errors.items()}
    if errors:
        rows = np.setdiff1d(np.arange(len(vehicles)), list(errors))
        update = update.take(rows)
        vehicles = [vehicles[row] for row in rows]

    start_times = update.tracks.headers["start_time"].tolist()
    contexts = [
        resolver.build_trip_context(vehicle.fields.context, start_time)
        for vehicle, start_time in zip(vehicles, start_times, strict=True)
    ]
    route_models = [
        resolver.closure_cache.get_request_model(context, timestamp=latest_time)
        for context, latest_time in zip(contexts, update.find_latest_times().tolist(), strict=True)
    ]
    trips = tracker.advance(update, contexts, route_models)
    is_matched = trips.matches.routes["step_count"] > 0
    if not is_matched.all():
        for row in np.flatnonzero(~is_matched):
            outcomes[vehicles[row].item_index] = NoMatchError(_NO_MATCH_MESSAGE)
        rows = np.flatnonzero(is_matched)
        trips = trips.take(rows)
        vehicles = [vehicles[row] for row in rows]
        contexts = [contexts[row] for row in rows]
    if vehicles:
        outcomes |= _describe_trips(resolver, tracker, request, vehicles, contexts, trips)
    return outcomes


def _describe_trips(
    resolver: RequestResolver,
    tracker: Tracker,
    request: TrackRequest,
    vehicles: list[_ParsedVehicle],
    contexts: list[TripContext],
    trips: TrackedTrips,
) -> _Outcomes:
    """Forecast `trips`, which all have a route, and return their replies."""
    model = resolver.model
    network = model.network
    prefixes = build_prefixes(network, trips)
    forecasts = forecast_batch(
        model,
        prefixes,
        contexts,
        trips.route_models,
        horizon_m=request.horizon_m or 0.0,
        max_workers=1,
    )
    progress_by_row = measure_progress(
        model, trips, contexts, [item.destination for item in vehicles]
    )
    tokens = tracker.write_tokens(trips.tracks)
    positions = serializers.serialize_positions(network, prefixes, trips.tracks.get_recent_fixes())
    estimates = serializers.serialize_points(
        network, forecasts.estimate.real, forecasts.estimate.imag
    )
    radii_m = forecasts.radius_m.round().tolist()
    remaining_s = forecasts.remaining_s.round(1).tolist()
    ignored_counts = trips.matches.outcomes["ignored_count"].tolist()
    horizons = None
    if request.horizon_m is not None:
        horizons = serializers.serialize_horizons(
            network, forecasts, with_geometry=request.geometry
        )

    outcomes: _Outcomes = {}
    for row, vehicle in enumerate(vehicles):
        progress = progress_by_row.get(row)
        if isinstance(progress, RoutecastError):
            outcomes[vehicle.item_index] = progress
            continue
        lower_s, median_s, upper_s = progress.remaining_s if progress else remaining_s[row]
        reply: TrackedVehicle = {
            "id": vehicle.fields.id,
            "state": tokens[row],
            "position_status": "off_map" if positions[row]["segment"] is None else "on_map",
            "position": positions[row],
            "estimate": estimates[row],
            "radius_m": radii_m[row],
            "remaining_s": median_s,
            "remaining_interval_s": [lower_s, upper_s],
            "detour_score": progress.detour_score if progress else None,
        }
        if progress:
            reply["detour_status"] = progress.detour_status
        if horizons is not None:
            reply["horizon"] = horizons[row]
        if ignored_counts[row]:
            reply["ignored_points"] = ignored_counts[row]
        if vehicle.ignored_context:
            reply["ignored_context"] = vehicle.ignored_context
        outcomes[vehicle.item_index] = reply
    return outcomes
