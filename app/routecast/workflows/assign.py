"""Traffic assignment: load an origin–destination table onto a base and a scenario."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from irl_core.errors import InputError
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.route_choice.od_batch import ODBatch
from irl_core.models.route_choice.select_link import assign_select_link
from irl_core.network.network import Network
from irl_core.network.osm_ids import parse_osm_id
from irl_core.tables.attribute_table import AttributeTable
from irl_core.tables.ingest_stats import IngestStats
from irl_core.utils.arrays import Bools, Floats, Ints
from routecast.export.tables import build_segment_table
from routecast.workflows.demand_table import (
    find_intrazonal_rows,
    locate_endpoints,
    parse_trip_counts,
)
from routecast.workflows.scenario import Variant

_MIN_REPORTED_FLOW = 1e-6


class Assignment(NamedTuple):
    """The flow on each used segment, the logsum of each demand row, and a JSON summary."""

    flows: pl.DataFrame
    pairs: pl.DataFrame
    summary: dict[str, Any]


class _Loading:
    """A demand table on one variant.

    Attributes:
        flows: The flow on each segment of the variant's network.
        logsums: The logsum of each row, or NaN if it is not assigned.
    """

    def __init__(self, variant: Variant, demand: AttributeTable, trip_counts: Floats) -> None:
        network = variant.route_model.network
        self._variant = variant
        self._trip_counts = trip_counts
        self.origins = locate_endpoints(network, demand, is_end=False)
        self.destinations = locate_endpoints(network, demand, is_end=True)
        self.is_on_map = (self.origins.indices >= 0) & (self.destinations.indices >= 0)
        self.is_intrazonal = self.is_on_map & find_intrazonal_rows(demand)
        self._rows = np.flatnonzero(self.is_on_map & ~self.is_intrazonal)
        self.flows, self.logsums = self._assign_trips(trip_counts)

    @property
    def is_routed(self) -> Bools:
        return np.isfinite(self.logsums)

    def compute_totals(self, is_counted: Bools) -> tuple[float, float]:
        """Return the vehicle-km and the vehicle-hours of the rows `is_counted`."""
        flows = self.flows
        if self._trip_counts[self.is_routed & ~is_counted].any():
            flows, _ = self._assign_trips(np.where(is_counted, self._trip_counts, 0))
        lengths_m = self._variant.route_model.network.segments.length
        return float(flows @ lengths_m) / 1000, float(flows @ self._variant.segment_seconds) / 3600

    def assign_select_link(self, segments: Ints) -> tuple[Floats, Floats]:
        """Return the flows of the trips that use `segments`, and their number in each row."""
        model = self._variant.route_model
        segments = segments[segments < model.network.segment_count]
        flows = np.zeros(model.network.segment_count)
        row_counts = np.zeros(len(self._trip_counts))
        if len(segments) and len(self._rows):
            flows, row_counts[self._rows] = assign_select_link(
                model, self._build_batch, self._trip_counts[self._rows], segments
            )
        return flows, row_counts

    def _assign_trips(self, trip_counts: Floats) -> tuple[Floats, Floats]:
        model = self._variant.route_model
        flows = np.zeros(model.network.segment_count)
        logsums = np.full(len(trip_counts), np.nan)
        if len(self._rows):
            batch = self._build_batch(model)
            flows, logsums[self._rows] = batch.assign_trips(trip_counts[self._rows])
        return flows, np.where(np.isfinite(logsums), logsums, np.nan)

    def _build_batch(self, model: RouteModel) -> ODBatch:
        return ODBatch.from_waypoints(
            model,
            self.origins.waypoints,
            self.destinations.waypoints,
            self.origins.indices[self._rows],
            self.destinations.indices[self._rows],
        )


def assign_demand(
    base: Variant,
    scenario: Variant | None,
    demand: AttributeTable,
    select_link: Sequence[str] = (),
) -> Assignment:
    """Return the expected flows and logsums under `base`, and under `scenario` if there is one.

    A row with an endpoint off the map, or with no route, gets no logsum and counts as dropped.
    `select_link` holds segment ids and way ids.

    Raises:
        InputError: A cell or an id is invalid, or no row has both endpoints on the map.
    """
    network = (scenario or base).route_model.network
    selected_segments = _find_selected_segments(network, select_link)
    trip_counts = parse_trip_counts(demand)
    base_loading = _Loading(base, demand, trip_counts)
    loadings = {"": base_loading}  # by the prefix of their columns
    if scenario:
        loadings["scenario_"] = _Loading(scenario, demand, trip_counts)
    if not any(loading.is_on_map.any() for loading in loadings.values()):
        raise InputError(
            f"{demand.name}: no row has both ends on this map; "
            "are lat and lon swapped, or the ids another map's?"
        )

    def pad_flows(flows: Floats) -> Floats:
        """The base has no flow on the scenario's new links."""
        return np.pad(flows, (0, network.segment_count - len(flows)))

    flow_columns = {}
    pair_columns = base_loading.origins.columns | base_loading.destinations.columns
    pair_columns["trips"] = trip_counts
    totals = {"trips": float(trip_counts[base_loading.is_routed].sum())}
    for prefix, loading in loadings.items():
        flow_columns[f"{prefix}flow"] = pad_flows(loading.flows)
        pair_columns[f"{prefix}logsum"] = loading.logsums
        totals[f"{prefix}km"], totals[f"{prefix}hours"] = loading.compute_totals(loading.is_routed)
    if scenario:
        flow_columns["flow_change"] = flow_columns["scenario_flow"] - flow_columns["flow"]
        pair_columns["logsum_change"] = pair_columns["scenario_logsum"] - pair_columns["logsum"]
        totals |= _compare_loadings(base_loading, loadings["scenario_"], trip_counts)
    if len(selected_segments):
        for prefix, loading in loadings.items():
            flows, row_counts = loading.assign_select_link(selected_segments)
            flow_columns[f"{prefix}select_link_flow"] = pad_flows(flows)
            pair_columns[f"{prefix}select_link_trips"] = row_counts
            totals[f"{prefix}select_link_trips"] = float(row_counts.sum())

    is_reported = np.max(list(flow_columns.values()), axis=0) >= _MIN_REPORTED_FLOW
    is_reported[base.route_model.network.segment_count :] = True
    return Assignment(
        flows=build_segment_table(network, np.flatnonzero(is_reported), **flow_columns),
        pairs=pl.DataFrame(pair_columns).fill_nan(None),
        summary={"data": _summarize_rows(demand, base_loading), "assignment": totals},
    )


def _compare_loadings(base: _Loading, scenario: _Loading, trip_counts: Floats) -> dict[str, float]:
    """Return the changes over the trips that have a route in both, so a cut-off is no saving."""
    is_compared = base.is_routed & scenario.is_routed
    base_km, base_hours = base.compute_totals(is_compared)
    scenario_km, scenario_hours = scenario.compute_totals(is_compared)
    return {
        "cut_off_trips": float(trip_counts[base.is_routed & ~is_compared].sum()),
        "connected_trips": float(trip_counts[scenario.is_routed & ~is_compared].sum()),
        "km_change": scenario_km - base_km,
        "hours_change": scenario_hours - base_hours,
        "logsum_change": float(np.nansum(trip_counts * (scenario.logsums - base.logsums))),
    }


def _summarize_rows(demand: AttributeTable, loading: _Loading) -> dict[str, Any]:
    stats = IngestStats(file_count=1, read_counts=Counter({"rows": len(demand.rows)}))
    is_interzonal = loading.is_on_map & ~loading.is_intrazonal
    for reason, is_dropped in (
        ("an end is not on the map", ~loading.is_on_map),
        ("it starts and ends at the same node", loading.is_intrazonal),
        ("no route joins its ends", is_interzonal & ~loading.is_routed),
    ):
        locations = [demand.format_location(row) for row in np.flatnonzero(is_dropped).tolist()]
        stats.record_dropped("rows", reason, locations)
    return stats.build_summary()


def _find_selected_segments(network: Network, ids: Sequence[str]) -> Ints:
    """Return the segments with the segment ids or way ids `ids`. Raises InputError."""
    segments: list[int] = []
    for road_id in ids:
        way = parse_osm_id(road_id)
        if way is None:
            segment = network.segments.find_index(road_id)
            matches = [] if segment is None else [segment]
        else:
            matches = np.flatnonzero(network.segments.way == way).tolist()
        if not matches:
            raise InputError(f"`select_link={road_id}` is no segment id or way id of this map")
        segments += matches
    return np.unique(np.array(segments, np.int64))
