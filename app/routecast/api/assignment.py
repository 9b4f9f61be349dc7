"""The implementation of `Model.assign` and `Model.count_demand`. See docs/scenarios.md."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from irl_core.errors import InputError
from irl_core.ingest.options import ReadOptions
from irl_core.models.fleet_model import FleetModel
from irl_core.utils.progress import ProgressCallback
from routecast.api.results import Table
from routecast.serving import requests
from routecast.serving.predictor import Predictor
from routecast.storage.model_store import Store
from routecast.storage.trip_store import TripStore
from routecast.workflows.assign import assign_demand
from routecast.workflows.count_demand import count_zone_pairs
from routecast.workflows.demand_table import read_demand
from routecast.workflows.scenario import build_base_variant, build_scenario_variant
from routecast.workflows.trip_source import ReadKeywords, build_demonstrations, open_trips
from routecast.workflows.zones import build_zones

type RoadIds = str | int | Sequence[str | int]


def assign(
    predictor: Predictor,
    demand: Any,
    scenario: Any,
    select_link: RoadIds,
    context: Mapping[str, Any] | None,
) -> tuple[Table, Table]:
    """Return the segment flows and the pairs' logsums, under the closures of `predictor`.

    Raises:
        InputError: A table, an id or the context is invalid.
        DivergenceError: The scenario makes the sum over all routes infinite.
    """
    model = predictor.model
    demand_table = read_demand(demand.to_polars() if isinstance(demand, Table) else demand)
    request_context = requests.validate_request(requests.Context, context or {})
    trip_context = predictor.build_trip_context(request_context)
    departure = predictor.get_departure(request_context)
    base_model = predictor.closure_cache.get_request_model(trip_context, timestamp=departure)
    base = build_base_variant(model, base_model, trip_context)

    variant = None
    changes: dict[str, Any] = {}
    sources = scenario if isinstance(scenario, list | tuple) else [scenario]
    if scenario is not None and sources:
        variant, changes = build_scenario_variant(
            model, base_model, sources, trip_context, departure
        )
    if base_model.without_closures:
        changes["base_closures"] = predictor.closure_cache.count_segments(departure)
    road_ids = np.atleast_1d(select_link).astype(str).tolist()
    flows, pairs, summary = assign_demand(base, variant, demand_table, road_ids)
    summary |= changes
    return Table([flows], summary.copy), Table([pairs], summary.copy)


def count_demand(
    store: Store,
    model: FleetModel,
    trips: Any,
    zones: Any,
    zone_size: float | None,
    progress: ProgressCallback,
    reading: ReadKeywords,
) -> Table:
    """Return the zone-to-zone counts of `trips` or, if it is None, of the training trips.

    Raises:
        InputError: The zones or the trips are invalid, or no pair passes the privacy filter.
    """
    network = model.network
    zone_system = build_zones(network, zones, zone_size)
    source, stats = open_trips([] if trips is None else trips, reading)
    summary: dict[str, Any] = {}
    if trips is None:
        if source.options != ReadOptions() or stats.on_drop:
            raise InputError("the options for reading trips apply only with `trips=...`")
        demonstrations = TripStore(store).load_training_trips(model.sources, network)
    else:
        batches = source.read(network, stats)
        demonstrations = build_demonstrations(network, batches, stats, progress).shuffle_unique()
        summary["data"] = stats.build_summary()
    table, summary["demand"] = count_zone_pairs(network, demonstrations, zone_system)
    return Table([table], summary.copy)
