"""Reading an origin–destination table, and locating its endpoints on a network."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from irl_core.errors import InputError, NoSegmentError
from irl_core.models.route_choice.snapping import Point, SnappedLocation, Waypoint, snap_waypoint
from irl_core.network.network import Network
from irl_core.network.osm_ids import parse_osm_id
from irl_core.network.readers.tntp_format import read_tntp_demand
from irl_core.tables.attribute_table import AttributeTable, read_attribute_table
from irl_core.tables.sources import is_path
from irl_core.utils.arrays import Bools, Floats, Ints

# An endpoint column is named by a prefix and a suffix, such as `from_lat`.
_PREFIXES = {"origin": "origin o from start", "destination": "destination d to end dest"}
_SUFFIXES = {
    "lat": "lat latitude y",
    "lon": "lon lng longitude x",
    "segment": "segment segment_id",
    "node": "node node_id zone zone_id id",
}
_ROLES = {
    "trips": "count demand volume flow n_trips num_trips number_of_trips trip_count total_trips",
    "origin": "from",
    "destination": "to",
} | {
    f"{endpoint}_{kind}": " ".join(
        prefix + suffix for prefix in prefixes.split() for suffix in suffixes.split()
    )
    for endpoint, prefixes in _PREFIXES.items()
    for kind, suffixes in _SUFFIXES.items()
}
# The first half of a layout is the origin, and the second half the destination.
_LAYOUTS = (
    ("origin_segment", "destination_segment"),
    ("origin_lat", "origin_lon", "destination_lat", "destination_lon"),
    ("origin_node", "destination_node"),
    ("origin", "destination"),
)
# Flows are in the unit of the demand, so a rate needs no conversion. A multiple is not listed.
_TRIP_UNITS = {
    f"{noun}{period}": 1.0
    for period in ("", "/h", "/hr", "/hour", "/day", " per hour", " per day")
    for noun in ("trips", "trip", "veh", "vehicles")
} | dict.fromkeys(["per hour", "per day", "hourly", "daily", "vph", "vpd"], 1.0)
_DEGREE_UNITS = dict.fromkeys(
    ["°", "deg", "degrees", "decimal degrees", "wgs84", "wgs 84", "epsg:4326"], 1.0
)


class Endpoints(NamedTuple):
    """The origins or the destinations of a demand table.

    Attributes:
        columns: The parsed cells, by role.
        waypoints: The distinct endpoints that are on the map.
        indices: For each row, the index into `waypoints`, or -1.
    """

    columns: dict[str, Any]
    waypoints: list[Waypoint | SnappedLocation]
    indices: Ints


def read_demand(source: Any) -> AttributeTable:
    """Read a demand table from a TNTP trips file, any other table file, or a frame.

    Raises:
        InputError: The table is unreadable, lacks endpoint columns, or has an unknown column.
    """
    if is_path(source) and Path(source).suffix.lower() == ".tntp":
        entries = read_tntp_demand(Path(source))
        table = read_attribute_table(entries.drop("line"), _ROLES, _LAYOUTS)
        return replace(table, name=str(source), unit="line", row_numbers=entries["line"])
    table = read_attribute_table(source, _ROLES, _LAYOUTS)
    table.reject_unknown_columns()
    return table


def parse_trip_counts(demand: AttributeTable) -> Floats:
    """Return the trips of each row: 0 for an empty cell, and 1 if there is no such column."""
    if "trips" not in demand:
        return np.ones(len(demand.rows))
    trip_counts = demand.parse_numbers("trips", blank=0, units=_TRIP_UNITS)
    demand.raise_for_rows(trip_counts < 0, "the number of trips is below 0")
    return trip_counts


def find_intrazonal_rows(demand: AttributeTable) -> Bools:
    """Return whether each row starts and ends at the same node id."""
    if len(demand.layout) > 2:
        return np.zeros(len(demand.rows), bool)
    origins, destinations = map(demand.get_strings, demand.layout)
    return np.array(
        [
            origin == destination and parse_osm_id(origin) is not None
            for origin, destination in zip(origins, destinations, strict=True)
        ],
        bool,
    )


def locate_endpoints(network: Network, demand: AttributeTable, *, is_end: bool) -> Endpoints:
    """Return the origins or (`is_end`) the destinations. Raises InputError for an invalid cell."""
    role_count = len(demand.layout) // 2
    roles = demand.layout[role_count:] if is_end else demand.layout[:role_count]
    keys: Sequence[Point | str]
    columns: dict[str, Any]
    if len(roles) == 1:
        keys = demand.get_strings(roles[0])
        columns = {roles[0]: keys}
    else:
        if not network.has_coordinates:
            raise InputError(
                f"{demand.name}: this map has no positions on Earth; "
                "give `origin` and `destination` as node ids"
            )
        columns = {
            role: demand.parse_numbers(role, units=_DEGREE_UNITS, grouping=False) for role in roles
        }
        lat, lon = columns.values()
        demand.raise_for_rows(
            (np.abs(lat) > 90) | (np.abs(lon) > 180),
            "the position is not in degrees of latitude and longitude",
        )
        keys = list(map(Point, lat.tolist(), lon.tolist(), strict=True))

    locator = _EndpointLocator(network, is_end=is_end)
    waypoints: list[Waypoint | SnappedLocation] = []
    index_by_key = {}
    for key in dict.fromkeys(keys):
        waypoint = locator.find_waypoint(key)
        if waypoint is not None:
            index_by_key[key] = len(waypoints)
            waypoints.append(waypoint)
    indices = np.array([index_by_key.get(key, -1) for key in keys], np.int64)
    return Endpoints(columns, waypoints, indices)


class _EndpointLocator:
    """Resolves points, segment ids and node ids, as origins or (`is_end`) as destinations."""

    def __init__(self, network: Network, *, is_end: bool) -> None:
        self._network = network
        self._is_end = is_end
        nodes = network.segments.to_node if is_end else network.segments.from_node
        self._segments_by_node = np.argsort(nodes).astype(np.int32)
        self._sorted_nodes = nodes[self._segments_by_node]

    def find_waypoint(self, key: Point | str) -> Waypoint | SnappedLocation | None:
        """Return the waypoint for `key`, or `None` if it is not on the map."""
        if isinstance(key, Point):
            try:
                snap_waypoint(self._network, key, is_end=self._is_end)
            except NoSegmentError:
                return None
            return key
        node_id = parse_osm_id(key)
        if node_id is None:
            return self._network.segments.find_index(key)
        return self._locate_node(node_id)

    def _locate_node(self, node_id: int) -> SnappedLocation | None:
        """Return the ends of the segments entering the node, or the starts of those leaving it."""
        start = self._sorted_nodes.searchsorted(node_id, side="left")
        stop = self._sorted_nodes.searchsorted(node_id, side="right")
        segments = self._segments_by_node[start:stop]
        if not len(segments):
            return None
        lengths = self._network.segments.length[segments]
        offsets = lengths if self._is_end else np.zeros_like(lengths)
        return SnappedLocation(segments, offsets, np.zeros(len(segments)))
