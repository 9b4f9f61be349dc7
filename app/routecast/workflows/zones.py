"""Traffic analysis zones: a partition of a network's junctions. No trip affects it."""

from typing import Any, NamedTuple

import numpy as np
import shapely

from irl_core.errors import InputError
from irl_core.network.components import find_main_component_segments
from irl_core.network.network import Network
from irl_core.network.new_links import find_junction_positions
from irl_core.network.osm_ids import parse_osm_id
from irl_core.network.readers.crs import are_valid_degrees
from irl_core.network.tags.car import Flag, RoadClass
from irl_core.tables.attribute_table import AttributeTable, read_attribute_table
from irl_core.utils.arrays import Ints, sum_by_group

DEFAULT_ZONE_SIZE_M = 1000.0
_MIN_ZONE_SIZE_M = 100.0
_ROLES = {"zone": "zone_id taz taz_id", "node": "node_id", "geometry": "geom wkt boundary"}
_LAYOUTS = ("zone", "node"), ("zone", "geometry")
_NO_LOADING_FLAGS = Flag.RAMP | Flag.PARKING | Flag.PRIVATE | Flag.BUS_OR_TAXI | Flag.TUNNEL


class Zones(NamedTuple):
    """The zone of each junction, and the junction that stands for each zone."""

    junctions: Ints  # sorted node ids
    junction_zone: Ints  # -1 outside all zones
    names: list[str]
    loading_nodes: Ints  # for each zone, a node id

    def find_zones(self, nodes: Ints) -> Ints:
        """Return the zone of each of `nodes`, which must be junctions, or -1."""
        return self.junction_zone[self.junctions.searchsorted(nodes)]


def build_zones(network: Network, source: Any = None, size_m: float | None = None) -> Zones:
    """Return the zones of the table `source`, or else squares with sides of `size_m`.

    Without either, the squares have the default size; on a map without coordinates, each junction
    is a zone.

    Raises:
        InputError: Both arguments are set, or one is invalid or does not fit the map.
    """
    junctions = np.union1d(network.segments.from_node, network.segments.to_node)
    lat, lon = find_junction_positions(network, junctions)
    x, y = network.projection.project(lat, lon)
    if source is not None:
        if size_m is not None:
            raise InputError("give either `zones=...` or `zone_size=...`, not both")
        table = read_attribute_table(source, _ROLES, _LAYOUTS)
        table.raise_for_rows(np.array(table.get_strings("zone")) == "", "the row needs a `zone`")
        if "node" in table.layout:
            junction_rows = _join_nodes(table, junctions)
        else:
            junction_rows = _join_polygons(table, network, shapely.points(lon, lat))
        if (junction_rows < 0).all():
            raise InputError(f"{table.name}: no zone holds a junction of this map")
        labels = np.array([*table.get_strings("zone"), ""])[junction_rows]
    elif network.has_coordinates:
        size_m = DEFAULT_ZONE_SIZE_M if size_m is None else size_m
        if not _MIN_ZONE_SIZE_M <= size_m < np.inf:
            raise InputError(f"`zone_size=...` is in metres, and at least {_MIN_ZONE_SIZE_M:.0f}")
        columns = ((x - x.min()) // size_m).astype(np.int64).tolist()
        rows = ((y - y.min()) // size_m).astype(np.int64).tolist()
        labels = np.array([f"E{column}N{row}" for column, row in zip(columns, rows, strict=True)])
    elif size_m is None:
        labels = junctions.astype(str)
    else:
        raise InputError("this map has no positions on Earth; give `zones=...` by node")

    is_zoned = labels != ""
    names, zone = np.unique(labels[is_zoned], return_inverse=True)
    junction_zone = np.full(len(junctions), -1)
    junction_zone[is_zoned] = zone

    junction_counts = np.bincount(zone)
    centre_x = sum_by_group(zone, x[is_zoned], len(names)) / junction_counts
    centre_y = sum_by_group(zone, y[is_zoned], len(names)) / junction_counts
    distances_m = np.hypot(x[is_zoned] - centre_x[zone], y[is_zoned] - centre_y[zone])
    nodes = junctions[is_zoned]
    order = np.lexsort([distances_m, _rank_loading_nodes(network, nodes), zone])
    loading_nodes = nodes[order[zone[order].searchsorted(np.arange(len(names)))]]
    return Zones(junctions, junction_zone, names.tolist(), loading_nodes)


def _rank_loading_nodes(network: Network, nodes: Ints) -> Ints:
    """Return 0 for a junction of a connected public street, 1 for one connected, and else 2."""
    segments = network.segments
    connected = find_main_component_segments(network)
    road_class = segments.road_class[connected]
    is_street = (road_class >= RoadClass.PRIMARY) & (road_class <= RoadClass.RESIDENTIAL)
    is_street &= (segments.flags[connected] & _NO_LOADING_FLAGS) == 0
    is_connected = np.isin(nodes, segments.from_node[connected])
    is_on_street = np.isin(nodes, segments.from_node[connected[is_street]])
    return np.where(is_on_street, 0, np.where(is_connected, 1, 2))


def _join_nodes(table: AttributeTable, junctions: Ints) -> Ints:
    """Return the row of each junction, or -1."""
    zone_names = table.get_strings("zone")
    row_by_node: dict[int, int] = {}
    for row, text in enumerate(table.get_strings("node")):
        node = parse_osm_id(text)
        if node is None:
            raise InputError(f"{table.format_location(row)}: `node` must be a node id")
        if zone_names[row_by_node.setdefault(node, row)] != zone_names[row]:
            raise InputError(f"{table.format_location(row)}: this node is in another zone already")
    return np.array([row_by_node.get(node, -1) for node in junctions.tolist()], np.int64)


def _join_polygons(table: AttributeTable, network: Network, points: Any) -> Ints:
    """Return the first row whose polygon holds each point, or -1."""
    if not network.has_coordinates:
        raise InputError(f"{table.name}: this map has no positions on Earth; give zones by `node`")
    polygons = np.array(list(map(_parse_geometry, table.get_strings("geometry"))), object)
    table.raise_for_rows(shapely.get_dimensions(polygons) != 2, "`geometry` is not a polygon")
    if not are_valid_degrees(*shapely.get_coordinates(polygons).T):
        raise InputError(f"{table.name}: the polygons are not in degrees; save them in WGS 84")
    rows, point_indices = shapely.STRtree(points).query(polygons, predicate="intersects")
    point_rows = np.full(len(points), len(polygons))
    np.minimum.at(point_rows, point_indices, rows)
    return np.where(point_rows < len(polygons), point_rows, -1)


def _parse_geometry(text: str) -> Any:
    """Return the geometry of GeoJSON, hexadecimal WKB or WKT, or None if it is invalid."""
    if text.startswith("{"):
        return shapely.from_geojson(text, on_invalid="ignore")
    if text.startswith("0"):
        return shapely.from_wkb(text, on_invalid="ignore")
    return shapely.from_wkt(text, on_invalid="ignore")
