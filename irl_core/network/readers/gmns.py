"""The reader of GMNS networks: https://github.com/zephyr-data-specs/GMNS"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import shapely

from irl_core.errors import InputError
from irl_core.network.network import CustomFeature, Network
from irl_core.network.osm_data import OMITTED_PATHS_WARNING, Tags, WarningCounts
from irl_core.network.osm_ids import assign_node_ids
from irl_core.network.readers.attribute_tables import LABEL_COLUMNS
from irl_core.network.readers.gmns_uses import (
    UseGroups,
    build_link_tags,
    parse_allowed_uses,
    split_uses,
)
from irl_core.network.readers.link_network import (
    LinkTable,
    assign_link_ids,
    build_link_network,
    find_file,
    remove_turns,
)
from irl_core.tables.attribute_table import AttributeTable, read_attribute_table
from irl_core.tables.quantities import KMH_PER_UNIT, METRES_PER_UNIT, SECONDS_PER_UNIT
from irl_core.utils.arrays import Array, Floats, Ints
from irl_core.utils.hashing import hash_rows

# For each table: its required columns, and its optional columns
_COLUMNS = {
    "node": ("node_id x_coord y_coord", "node_type ctrl_type"),
    "link": (
        "from_node_id to_node_id",
        "link_id directed name geometry_id geometry dir_flag length facility_type free_speed "
        "lanes allowed_uses",
    ),
    "geometry": ("geometry_id geometry", ""),
    "movement": ("node_id ib_link_id ob_link_id", "allowed_uses penalty"),
    "use_group": ("use_group uses", ""),
    "config": ("", "dataset_name crs speed long_length"),
}
_COLUMN_ALIASES = {
    "node_id": "node",
    "x_coord": "x",
    "y_coord": "y",
    "from_node_id": "init_node from tail",
    "to_node_id": "term_node to head",
}
_TRUE_VALUES = ("", "1", "1.0", "true", "t", "yes")  # an empty `directed` means directed
_FALSE_VALUES = ("0", "0.0", "false", "f", "no")
_NUMERIC_LINK_COLUMNS = ("capacity", "grade", "toll", "row_width")  # by the specification
_HIGHWAY_BY_CONTROL_TYPE = {
    "signal": "traffic_signals",
    "stop": "stop",
    "4_stop": "stop",
    "yield": "give_way",
}


def find_gmns_directory(path: Path) -> Path | None:
    """Return the GMNS directory that `path` is, or whose `link.csv` it is; else None."""
    if path.name.lower() == "link.csv":
        return path.parent
    return path if find_file(path, "link.csv") else None


def list_gmns_files(directory: Path) -> list[Path]:
    """Return the files that `read_gmns_network` reads."""
    return [path for name in _COLUMNS if (path := find_file(directory, f"{name}.csv"))]


def read_gmns_network(directory: Path) -> Network:
    """Return the network of the links in `directory` that motor vehicles may use.

    Raises InputError, naming the file and line, if a table is missing or malformed.
    """
    config = _read_config(directory)
    use_groups = _read_use_groups(directory)
    nodes = _read_required_table(directory, "node")
    all_links = _read_required_table(directory, "link")
    all_link_names = _get_ids(all_links, "link_id")
    all_link_ids = assign_link_ids(all_link_names)

    accesses = parse_allowed_uses(all_links, use_groups)
    facility_types = _get_strings(all_links, "facility_type")
    all_tags = list(map(build_link_tags, facility_types, accesses, strict=True))
    is_drivable = np.array([tags is not None for tags in all_tags], bool)
    if not is_drivable.any():
        raise InputError(f"{all_links.name} holds no link that a car can drive")
    links = replace(
        all_links,
        rows=all_links.rows.filter(is_drivable),
        row_numbers=all_links.row_numbers.filter(is_drivable),
    )
    warning_counts: WarningCounts = Counter({OMITTED_PATHS_WARNING: int((~is_drivable).sum())})

    node_names = _get_ids(nodes, "node_id")
    node_xy = np.column_stack(
        [nodes.parse_numbers(column, grouping=False) for column in ("x_coord", "y_coord")]
    )
    node_index = {name: index for index, name in enumerate(node_names)}
    last_row = [node_index[name] for name in node_names]
    nodes.raise_for_rows(
        (node_xy != node_xy[last_row]).any(axis=1), "a later row gives this node another position"
    )
    node_id_by_name = assign_node_ids(node_index)
    node_ids = np.array([node_id_by_name[name] for name in node_names], np.int64)
    link_nodes = np.array(
        [[node_index.get(name, -1) for name in _get_ids(links, end)] for end in links.layout]
    ).T
    links.raise_for_rows(link_nodes.min(axis=1) < 0, f"names a node that is not in {nodes.name}")
    is_centroid = ["centroid" in text.lower() for text in _get_strings(nodes, "node_type")]

    length, length_unit = _parse_lengths(links, config)
    table = LinkTable(
        node_ids=node_ids,
        node_xy=node_xy,
        centroid_ids=node_ids[is_centroid],
        link_ids=all_link_ids[is_drivable],
        link_nodes=link_nodes,
        tags=_complete_link_tags(links, [tags for tags in all_tags if tags is not None]),
        length=length,
        length_unit=length_unit,
        feature_columns=_parse_feature_columns(links, warning_counts),
        crs=config.get("crs"),
        bends=_parse_bends(directory, links, node_xy[link_nodes[:, 0]], warning_counts),
        node_tags=_parse_node_tags(nodes, node_ids),
        speed_kmh=_parse_speeds(links, config, length_unit, warning_counts),
        warning_counts=warning_counts,
    )
    network = build_link_network(table)
    movements = _read_table(directory, "movement")
    if movements is None:
        return network
    link_id_by_name = dict(zip(all_link_names, all_link_ids.tolist(), strict=True))
    return _apply_movements(network, movements, node_id_by_name, link_id_by_name, use_groups)


def _read_table(directory: Path, name: str) -> AttributeTable | None:
    path = find_file(directory, f"{name}.csv")
    if path is None or not path.stat().st_size:
        return None
    required, optional = map(str.split, _COLUMNS[name])
    roles = {column: _COLUMN_ALIASES.get(column, "") for column in (*required, *optional)}
    layouts = [required] if required else [[column] for column in optional]
    table = read_attribute_table(path, roles, layouts)
    cells = pl.col(pl.String).replace("NA", None)  # how R writes a missing value
    return replace(table, rows=table.rows.with_columns(cells))


def _read_required_table(directory: Path, name: str) -> AttributeTable:
    table = _read_table(directory, name)
    if table is None:
        raise InputError(f"{name}.csv is missing or empty; GMNS needs node.csv and link.csv")
    return table


def _get_strings(table: AttributeTable, column: str) -> list[str]:
    """Return the cells of `column`; empty strings if the table lacks it."""
    return table.get_strings(column) if column in table else [""] * len(table.rows)


def _get_ids(table: AttributeTable, column: str) -> list[str]:
    """pandas writes the integers of a column with empty cells as `7.0`."""
    return [text.removesuffix(".0") for text in _get_strings(table, column)]


def _read_config(directory: Path) -> dict[str, str]:
    table = _read_table(directory, "config")
    if table is None or not len(table.rows):
        return {}
    values = {column: _get_strings(table, column)[0] for column in ("crs", "speed", "long_length")}
    return {column: value for column, value in values.items() if value}


def _read_use_groups(directory: Path) -> UseGroups:
    table = _read_table(directory, "use_group")
    if table is None:
        return {}
    rows = zip(table.get_strings("use_group"), table.get_strings("uses"), strict=True)
    return {group: split_uses(uses) for name, uses in rows for group in split_uses(name)}


def _find_unit(
    links: AttributeTable, column: str, config_unit: str | None, units: Mapping[str, float]
) -> str | None:
    """Return the unit in the column's header, else `config_unit`. Raises InputError if unknown."""
    unit = links.get_header_unit(column) or config_unit
    if unit is not None and unit.lower() not in units:
        raise InputError(f"the unit {unit!r} of `{column}` is unknown; use {', '.join(units)}")
    return unit and unit.lower()


def _parse_nonnegative(links: AttributeTable, column: str) -> Floats:
    """Return a column's numbers, with NaN for an empty cell or an absent column."""
    if column not in links:
        return np.full(len(links.rows), np.nan)
    numbers = links.parse_numbers(column, blank=math.nan)
    links.raise_for_rows(numbers < 0, f"`{column}` is negative")
    return numbers


def _parse_lengths(links: AttributeTable, config: dict[str, str]) -> tuple[Floats, str | None]:
    length = _parse_nonnegative(links, "length")
    if not (length > 0).any():
        return np.full(len(length), np.nan), None
    return length, _find_unit(links, "length", config.get("long_length"), METRES_PER_UNIT)


def _parse_speeds(
    links: AttributeTable,
    config: dict[str, str],
    length_unit: str | None,
    warning_counts: WarningCounts,
) -> Floats:
    """Return `free_speed` in km/h."""
    speed = _parse_nonnegative(links, "free_speed")
    speed_count = int((speed > 0).sum())
    if not speed_count:
        return speed
    unit = _find_unit(links, "free_speed", config.get("speed"), KMH_PER_UNIT)
    if unit is None:
        is_imperial = length_unit is not None and length_unit.startswith(("mi", "f"))
        unit = "mph" if is_imperial else "km/h"
        message = f"speeds have no declared unit: assumed {unit}; `speed` in config.csv sets it"
        warning_counts[message] = speed_count
    return speed * KMH_PER_UNIT[unit]


def _complete_link_tags(links: AttributeTable, access_tags: list[Tags]) -> list[Tags]:
    """Add each link's direction, name and lanes to its tags."""
    directed = np.array([text.lower() for text in _get_strings(links, "directed")])
    links.raise_for_rows(
        ~np.isin(directed, (*_TRUE_VALUES, *_FALSE_VALUES)), "`directed` must be true or false"
    )
    is_directed = np.isin(directed, _TRUE_VALUES)
    names = _get_strings(links, "name")
    lanes = _parse_nonnegative(links, "lanes")
    link_tags = []
    for row, tags in enumerate(access_tags):
        tags = tags | {"oneway": "yes" if is_directed[row] else "no", "name": names[row]}
        if lanes[row] > 0:  # GMNS counts the lanes of one direction
            tags |= dict.fromkeys(("lanes:forward", "lanes:backward"), f"{lanes[row]:g}")
        link_tags.append(tags)
    return link_tags


def _parse_node_tags(nodes: AttributeTable, node_ids: Ints) -> dict[int, Tags]:
    control_types = map(str.lower, _get_strings(nodes, "ctrl_type"))
    return {
        node_id: {"highway": _HIGHWAY_BY_CONTROL_TYPE[control_type]}
        for node_id, control_type in zip(node_ids.tolist(), control_types, strict=True)
        if control_type in _HIGHWAY_BY_CONTROL_TYPE
    }


def _parse_feature_columns(
    links: AttributeTable, warning_counts: WarningCounts
) -> dict[str, Floats]:
    """Return the other columns that hold only numbers. A user may add any columns to GMNS."""
    columns = {}
    for column in links.extra_columns:
        is_label = column.endswith(("_id", "_note")) or column in LABEL_COLUMNS
        if is_label or not links.is_numeric(column):
            continue
        try:
            columns[column] = links.parse_numbers(column, blank=0)
        except InputError:
            if column in _NUMERIC_LINK_COLUMNS:
                raise
            message = f"links have a column `{column}` that is not all plain numbers: no feature"
            warning_counts[message] = len(links.rows)
    return columns


def _parse_lines(table: AttributeTable) -> Array:
    """Return the `geometry` column as Shapely geometries, with None for an empty cell."""
    texts = np.array([text or None for text in _get_strings(table, "geometry")], object)
    with np.errstate(invalid="ignore"):
        lines = np.asarray(shapely.from_wkt(texts, on_invalid="ignore"))
    coordinates, row = shapely.get_coordinates(lines, return_index=True)
    is_invalid = (shapely.get_dimensions(lines) != 1) & texts.astype(bool)
    is_invalid[row[~np.isfinite(coordinates).all(axis=1)]] = True
    table.raise_for_rows(is_invalid, "`geometry` is not WKT such as LINESTRING(7 45, 7.1 45)")
    return lines


def _parse_bends(
    directory: Path, links: AttributeTable, from_xy: Floats, warning_counts: WarningCounts
) -> dict[int, Floats]:
    """Return, by row, the points of a link's geometry between its from-node and its to-node."""
    geometries = _read_table(directory, "geometry")
    line_by_id = {}
    if geometries is not None:
        geometry_ids = _get_ids(geometries, "geometry_id")
        line_by_id = dict(zip(geometry_ids, _parse_lines(geometries), strict=True))
    columns = _parse_lines(links), _get_ids(links, "geometry_id"), _get_ids(links, "dir_flag")
    bends = {}
    for row, (inline_line, geometry_id, direction_flag) in enumerate(zip(*columns, strict=True)):
        line = line_by_id.get(geometry_id) if inline_line is None else inline_line
        if line is None or line.is_empty:
            if geometry_id:
                warning_counts["links whose `geometry_id` has no geometry are straight"] += 1
            continue
        points = shapely.get_coordinates(line)
        # `dir_flag` is optional and sometimes wrong, so it decides only on a loop.
        first_distance = math.dist(points[0], from_xy[row])
        last_distance = math.dist(points[-1], from_xy[row])
        if last_distance < first_distance or (
            last_distance == first_distance and direction_flag == "-1"
        ):
            points = points[::-1]
        bends[row] = points[1:-1]
    return bends


def _apply_movements(
    network: Network,
    movements: AttributeTable,
    node_id_by_name: Mapping[str, int],
    link_id_by_name: Mapping[str, int],
    use_groups: UseGroups,
) -> Network:
    """Allow an inbound link that has movements at a node only those, and add their penalties.

    A link without movements keeps all its turns, since tables often cover only some junctions.
    """

    def look_up_ids(column: str, id_by_name: Mapping[str, int]) -> Ints:
        names = _get_ids(movements, column)
        return np.array([id_by_name.get(name, unknown_id) for name in names], np.int64)

    def get_turn_columns(network: Network) -> Sequence[Array]:
        segments = network.segments
        from_segment = network.turn_from_segment
        to_way = segments.way[network.turn_segment]
        return segments.to_node[from_segment], segments.way[from_segment], to_way

    unknown_id = np.iinfo(np.int64).min
    node = look_up_ids("node_id", node_id_by_name)
    inbound = look_up_ids("ib_link_id", link_id_by_name)
    outbound = look_up_ids("ob_link_id", link_id_by_name)
    is_known = (node != unknown_id) & (inbound != unknown_id) & (outbound != unknown_id)
    accesses = parse_allowed_uses(movements, use_groups)
    is_allowed = is_known & np.array([access in (None, "yes") for access in accesses], bool)
    movement_keys = hash_rows(node, inbound, outbound)

    turn_columns = get_turn_columns(network)
    has_movements = np.isin(hash_rows(*turn_columns[:2]), hash_rows(node, inbound)[is_known])
    is_listed = np.isin(hash_rows(*turn_columns), movement_keys[is_allowed])
    is_removed = has_movements & ~is_listed
    network = remove_turns(network, is_removed)

    notes = dict(network.summary["notes"])
    if not is_known.all():
        notes["movements left out: a node or link is unknown"] = int((~is_known).sum())
    summary = network.summary | {"notes": notes, "restrictions_obeyed": int(is_removed.sum())}
    features = network.custom_features
    if "penalty" in movements:
        penalty_s = movements.parse_numbers("penalty", blank=0, units=SECONDS_PER_UNIT)
        penalty_by_key = dict(
            zip(movement_keys[is_allowed].tolist(), penalty_s[is_allowed], strict=True)
        )
        turn_keys = hash_rows(*get_turn_columns(network)).tolist()
        minutes = np.array([penalty_by_key.get(key, 0.0) for key in turn_keys]) / 60
        if minutes.any():
            unit = "a minute of movement penalty"
            features = (*features, CustomFeature("movement_penalty", unit, True, minutes))
    return replace(network, summary=summary, custom_features=features)
