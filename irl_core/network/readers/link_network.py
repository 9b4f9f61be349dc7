"""Construction of a network from a transport model's nodes and links, as GMNS and TNTP have them.

A link becomes one way with the link's id. The table's lengths outrank those of the geometry.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from pyproj import Geod

from irl_core.network.builder.build import build_network
from irl_core.network.features import get_feature_names
from irl_core.network.network import CustomFeature, Network
from irl_core.network.osm_data import OsmData, Tags, WarningCounts, Way
from irl_core.network.osm_ids import parse_osm_id
from irl_core.network.projection import LocalProjection
from irl_core.network.readers.crs import are_valid_degrees, transform_to_degrees
from irl_core.network.tags.maxspeed import MAX_SPEED_KMH, MIN_SPEED_KMH
from irl_core.tables.quantities import METRES_PER_UNIT
from irl_core.utils.arrays import Array, Bools, Floats, Ints, compute_offsets, compute_row_indices

_LENGTH_UNITS = ("m", "km", "ft", "mi")
# Lengths fit the geometry in a unit if their median ratio is within this factor of 1.
_MAX_INFERRED_UNIT_ERROR = 1.5
_MAX_DECLARED_UNIT_ERROR = 2.0
_MAX_DEGREES_ERROR = 10.0  # beyond it, coordinates without a CRS are not degrees
_MAX_MEDIAN_LENGTH_IN_KM = 30  # a larger median length is in metres or feet
_PLAUSIBLE_MEDIAN_KMH = (5, 150)
_SCHEMATIC_LINK_LENGTH_M = 500.0  # the median length if neither table nor geometry gives one
# Lower bounds that keep a link's speed positive and finite
_MIN_LENGTH_M = 1e-3
_MIN_TRAVEL_TIME_S = 1e-3


@dataclass
class LinkTable:
    """Nodes and drivable links. Unless a comment says otherwise, arrays have one value per link.

    NaN stands for a missing number.
    """

    node_ids: Ints  # per node
    node_xy: Floats | None  # shape (node count, 2); None without coordinates
    centroid_ids: Ints  # nodes at which trips may start and end, but which they may not pass
    link_ids: Ints
    link_nodes: Ints  # shape (link count, 2): indices of the from-node and the to-node
    tags: list[Tags]
    length: Floats  # in `length_unit`
    length_unit: str | None  # a key of METRES_PER_UNIT, if the source declares one
    feature_columns: dict[str, Floats]
    crs: str | None = None
    bends: dict[int, Floats] = field(default_factory=dict)  # by link index; shape (n, 2)
    node_tags: dict[int, Tags] = field(default_factory=dict)
    speed_kmh: Floats | None = None
    travel_time_s: Floats | None = None  # outranks `speed_kmh`
    warning_counts: WarningCounts = field(default_factory=Counter)


def find_file(directory: Path, name: str) -> Path | None:
    """Return the file `name` in `directory`, in any letter case, or None."""
    paths = sorted(directory.iterdir()) if directory.is_dir() else []
    return next((path for path in paths if path.name.lower() == name.lower()), None)


def assign_link_ids(texts: list[str]) -> Ints:
    """Return the ids `texts` if they are distinct integers, else the row numbers from 1."""
    ids = [link_id for link_id in map(parse_osm_id, texts) if link_id is not None]
    return np.array(ids if len(set(ids)) == len(texts) else range(1, len(texts) + 1), np.int64)


def build_link_network(table: LinkTable) -> Network:
    """Return the network of `table`. Its summary states each assumption about units.

    Raises InputError if the coordinates do not fit the table's CRS.
    """
    warning_counts = table.warning_counts.copy()
    link_count = len(table.link_ids)
    point_ids, xy, offsets, link_points = _concatenate_polylines(table)
    x, y = xy.T
    lon, lat = x, y
    if table.crs:
        lon, lat = transform_to_degrees(x, y, table.crs, remedy="correct `crs` in config.csv")

    has_coordinates = table.node_xy is not None and are_valid_degrees(lon, lat)
    geodesic_length = np.zeros(link_count)
    if has_coordinates:
        start = link_points[:-1]
        end = link_points[1:]
        step_length = Geod(ellps="WGS84").inv(lon[start], lat[start], lon[end], lat[end])[2]
        geodesic_length = _sum_steps(step_length, offsets)
    metres_per_unit = _choose_length_unit(table, geodesic_length, warning_counts)
    length_m = table.length * metres_per_unit
    scale = _compute_median_ratio(length_m, geodesic_length)
    if scale and not table.crs and _compute_error_factor(scale) > _MAX_DEGREES_ERROR:
        has_coordinates = False

    if not has_coordinates:
        warning_counts["links have no position on Earth: give trips as lists of nodes"] = link_count
        planar_length = _sum_steps(np.hypot(*np.diff(xy[link_points], axis=0).T), offsets)
        lon, lat = _place_schematic(xy, planar_length, length_m)
        length_m[np.isnan(length_m) & (planar_length == 0)] = _SCHEMATIC_LINK_LENGTH_M

    node_lists = np.split(point_ids[link_points], offsets[1:-1])
    speed_kmh = _compute_speeds(table, length_m, warning_counts)
    ways = [
        _build_way(int(table.link_ids[link]), nodes, table.tags[link], length_m[link], kmh)
        for link, (nodes, kmh) in enumerate(zip(node_lists, speed_kmh, strict=True))
    ]
    osm_data = OsmData(
        ways=ways,
        node_ids=point_ids,
        node_lat=lat,
        node_lon=lon,
        node_tags=table.node_tags,
        warning_counts=warning_counts,
        has_coordinates=has_coordinates,
    )
    network = _add_link_columns(build_network(osm_data), table, metres_per_unit)
    passes_centroid = np.isin(network.segments.from_node[network.turn_segment], table.centroid_ids)
    return remove_turns(network, passes_centroid)


def remove_turns(network: Network, is_removed: Bools) -> Network:
    """Return `network` without the turns `is_removed`. It must have no custom turn features."""
    turns = network.turns
    is_kept = ~is_removed
    turns = turns._replace(
        first_out=compute_offsets(is_kept)[turns.first_out].astype(np.int32),
        tail=turns.tail[is_kept],
        head=turns.head[is_kept],
        angle=turns.angle[is_kept],
    )
    return replace(network, turns=turns, summary=network.summary | {"turns": len(turns.head)})


def _concatenate_polylines(table: LinkTable) -> tuple[Ints, Floats, Ints, Ints]:
    """Return the ids and positions of all nodes and bends, and each link's indices into them.

    The third result holds the offsets of each link's part of the fourth.
    """
    node_count = len(table.node_ids)
    node_xy = np.zeros((node_count, 2)) if table.node_xy is None else table.node_xy
    bend_xy = [table.bends[link] for link in sorted(table.bends)]
    xy = np.concatenate([node_xy, *bend_xy])
    bend_ids = table.node_ids.min(initial=0) - 1 - np.arange(len(xy) - node_count)
    bend_counts = [len(table.bends.get(link, ())) for link in range(len(table.link_ids))]
    offsets = compute_offsets(np.add(bend_counts, 2))
    link_points = np.full(offsets[-1], -1)
    link_points[offsets[:-1]] = table.link_nodes[:, 0]
    link_points[offsets[1:] - 1] = table.link_nodes[:, 1]
    link_points[link_points < 0] = np.arange(node_count, len(xy))
    return np.concatenate([table.node_ids, bend_ids]), xy, offsets, link_points


def _sum_steps(step_length: Array, offsets: Ints) -> Floats:
    """Return each link's length, given the distances between consecutive points of all links."""
    link = compute_row_indices(offsets)
    is_inner = link[:-1] == link[1:]
    return np.asarray(np.bincount(link[1:][is_inner], step_length[is_inner]), np.float64)


def _compute_median_ratio(numerator: Floats, denominator: Floats) -> float | None:
    """Return the median ratio where both are positive, or None if they never are."""
    is_valid = (numerator > 0) & (denominator > 0)
    return float(np.median(numerator[is_valid] / denominator[is_valid])) if is_valid.any() else None


def _compute_error_factor(ratio: float) -> float:
    return max(ratio, 1 / ratio)


def _choose_length_unit(
    table: LinkTable, geodesic_length: Floats, warning_counts: WarningCounts
) -> float:
    """Return the metres per unit of `table.length`.

    The geometry outranks a declared unit that it contradicts, because GMNS's own examples declare
    miles and give feet. Without either, the magnitudes of lengths and speeds decide.
    """
    declared_unit = table.length_unit
    length_count = int((table.length > 0).sum())
    if not length_count:
        return 1.0
    metres_per_unit = _compute_median_ratio(geodesic_length, table.length)
    if metres_per_unit:

        def compute_error(unit: str) -> float:
            return _compute_error_factor(METRES_PER_UNIT[unit] / metres_per_unit)

        if declared_unit and compute_error(declared_unit) <= _MAX_DECLARED_UNIT_ERROR:
            return METRES_PER_UNIT[declared_unit]
        unit = min(_LENGTH_UNITS, key=compute_error)
        if compute_error(unit) <= _MAX_INFERRED_UNIT_ERROR:
            contrast = f", not the declared {declared_unit}" if declared_unit else ""
            warning_counts[f"lengths read as {unit}{contrast}, to fit the geometry"] = length_count
            return METRES_PER_UNIT[unit]
        if table.crs:
            warning_counts["lengths fit the geometry in no unit: check them"] = length_count
    if declared_unit:
        return METRES_PER_UNIT[declared_unit]

    unit = "km"
    if np.median(table.length[table.length > 0]) > _MAX_MEDIAN_LENGTH_IN_KM:
        travel_time_s = table.travel_time_s
        speed = (
            None if travel_time_s is None else _compute_median_ratio(table.length, travel_time_s)
        )
        unit = "ft" if speed and 3.6 * speed > _PLAUSIBLE_MEDIAN_KMH[1] else "m"
    message = (
        f"lengths have no declared unit: assumed {unit}; a header such as `length (mi)` sets it"
    )
    warning_counts[message] = length_count
    return METRES_PER_UNIT[unit]


def _place_schematic(xy: Floats, planar_length: Floats, length_m: Floats) -> tuple[Floats, Floats]:
    """Return lon and lat for a drawing in arbitrary units, scaled to `length_m` around 0°, 0°."""
    scale = (
        _compute_median_ratio(length_m, planar_length)
        or _compute_median_ratio(np.full(len(length_m), _SCHEMATIC_LINK_LENGTH_M), planar_length)
        or 1.0
    )
    x, y = ((xy - np.median(xy, axis=0)) * scale).T
    lat, lon = LocalProjection(0.0, 0.0).unproject(x, y)
    return lon, lat


def _compute_speeds(table: LinkTable, length_m: Floats, warning_counts: WarningCounts) -> Floats:
    """Return each link's speed in km/h, or NaN where the table gives none."""
    if table.travel_time_s is None:
        return np.full(len(length_m), np.nan) if table.speed_kmh is None else table.speed_kmh
    speed = _compute_median_ratio(length_m, table.travel_time_s)
    min_kmh, max_kmh = _PLAUSIBLE_MEDIAN_KMH
    if speed and not min_kmh <= 3.6 * speed <= max_kmh:
        message = (
            f"lengths and times give a median speed of {3.6 * speed:.3g} km/h: check the units"
        )
        warning_counts[message] = len(length_m)
    return (
        3.6
        * np.maximum(length_m, _MIN_LENGTH_M)
        / np.maximum(table.travel_time_s, _MIN_TRAVEL_TIME_S)
    )


def _build_way(link_id: int, nodes: Ints, tags: Tags, length_m: float, speed_kmh: float) -> Way:
    if speed_kmh > 0:
        tags = tags | {"maxspeed": f"{min(max(speed_kmh, MIN_SPEED_KMH), MAX_SPEED_KMH):.9f}"}
    stated_length_m = None if np.isnan(length_m) else max(float(length_m), _MIN_LENGTH_M)
    return Way(link_id, nodes.tolist(), tags, stated_length_m)


def _add_link_columns(network: Network, table: LinkTable, metres_per_unit: float) -> Network:
    """Set the exact travel times, and add each column that varies as a feature, with a note."""
    segments = network.segments
    id_order = np.argsort(table.link_ids)
    link = id_order[np.searchsorted(table.link_ids, segments.way, sorter=id_order)]
    if table.travel_time_s is not None:
        travel_time_s = np.maximum(table.travel_time_s[link], _MIN_TRAVEL_TIME_S)
        speed = np.maximum(segments.length, _MIN_LENGTH_M) / travel_time_s
        segments = segments._replace(speed=np.where(np.isnan(speed), segments.speed, speed))

    columns = {
        column: np.nan_to_num(values[link]) for column, values in table.feature_columns.items()
    }
    length = table.length[link]
    if not np.isnan(length).all():
        columns["length"] = np.where(np.isnan(length), segments.length / metres_per_unit, length)
    built_in_names = set(get_feature_names(network))
    features = []
    for column, values in columns.items():
        name = f"link_{column}" if column in built_in_names else column
        if np.ptp(values):
            features.append(CustomFeature(name, f"one unit of `{name}`", False, values))
    notes = network.summary["notes"] | {
        f"segments have a value in a column that became the feature `{feature.name}`": int(
            np.count_nonzero(feature.values)
        )
        for feature in features
    }
    return replace(
        network,
        segments=segments,
        custom_features=tuple(features),
        summary=network.summary | {"notes": notes},
    )
