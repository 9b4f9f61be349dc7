"""The new links of a scenario table, with defaults from the map for what a row leaves out."""

import numpy as np

from irl_core.errors import InputError
from irl_core.network.network import Network
from irl_core.network.new_links import NewLink, find_junction_positions
from irl_core.network.osm_ids import parse_osm_id
from irl_core.network.tags.car import RoadClass
from irl_core.tables.attribute_table import AttributeTable
from irl_core.tables.quantities import METRES_PER_UNIT
from irl_core.utils.arrays import Floats, Ints
from routecast.workflows.scenario_table import parse_flags, parse_quantities

_MAX_LINK_COUNT = 1000
_MIN_LENGTH_M = 1e-3
# A link that is shorter than this fraction of the straight line has a length in the wrong unit.
_MIN_STRAIGHT_LINE_FRACTION = 0.5


def parse_links(table: AttributeTable, speeds: Floats, network: Network) -> list[NewLink]:
    """Return a link for each row of `table`. `speeds` are in m/s, and NaN for the default.

    Raises:
        InputError: A node is not a junction, a value is invalid, or the link exists already.
    """
    if len(table.rows) > _MAX_LINK_COUNT:
        raise InputError(f"{table.name}: adds over {_MAX_LINK_COUNT:,} links; build a new map")
    from_nodes = _parse_junctions(table, "from_node", network)
    to_nodes = _parse_junctions(table, "to_node", network)
    table.raise_for_rows(from_nodes == to_nodes, "`from_node` and `to_node` are the same")
    is_two_way = parse_flags(table, "two_way")
    _reject_duplicates(table, network, from_nodes, to_nodes, is_two_way.tolist())
    lengths_m = _parse_lengths(table, network, from_nodes, to_nodes)
    lanes = np.full(len(table.rows), np.nan)
    if "lanes" in table:
        lanes = table.parse_numbers("lanes", np.nan, units={})
        table.raise_for_rows(lanes < 1, "`lanes` must be at least 1")

    segments = network.segments
    links = []
    for row, road_class in enumerate(_parse_road_classes(table, network, from_nodes, to_nodes)):
        is_similar = segments.road_class == road_class
        if not is_similar.any():
            is_similar[:] = True
        link = NewLink(
            from_node=int(from_nodes[row]),
            to_node=int(to_nodes[row]),
            is_two_way=bool(is_two_way[row]),
            length_m=float(lengths_m[row]),
            speed=float(np.nan_to_num(speeds[row], nan=np.median(segments.speed[is_similar]))),
            lanes=float(np.nan_to_num(lanes[row], nan=np.median(segments.lanes[is_similar]))),
            road_class=road_class,
        )
        links.append(link)
    return links


def _parse_junctions(table: AttributeTable, column: str, network: Network) -> Ints:
    ids = [parse_osm_id(text) for text in table.get_strings(column)]
    table.raise_for_rows(np.array([node is None for node in ids]), f"`{column}` must be a node id")
    nodes = np.array(ids, np.int64)
    table.raise_for_rows(
        ~np.isin(nodes, network.segments.from_node) & ~np.isin(nodes, network.segments.to_node),
        f"`{column}` is not a junction of this map; use a node at which a segment starts or ends",
    )
    return nodes


def _reject_duplicates(
    table: AttributeTable,
    network: Network,
    from_nodes: Ints,
    to_nodes: Ints,
    is_two_way: list[bool],
) -> None:
    """Refuse a second link between two nodes, since its row may be meant to change the first."""
    segments = network.segments
    nearby = np.flatnonzero(np.isin(segments.from_node, [from_nodes, to_nodes]))
    node_pairs = zip(
        segments.from_node[nearby].tolist(), segments.to_node[nearby].tolist(), strict=True
    )
    names = [f"the segment {segment_id}" for segment_id in network.format_segment_ids(nearby)]
    name_by_pair = dict(zip(node_pairs, names, strict=True))
    is_parallel = parse_flags(table, "parallel")
    for row, pair in enumerate(zip(from_nodes.tolist(), to_nodes.tolist(), strict=True)):
        for direction in (pair, pair[::-1]) if is_two_way[row] else (pair,):
            if direction in name_by_pair and not is_parallel[row]:
                raise InputError(
                    f"{table.format_location(row)}: {name_by_pair[direction]} joins these nodes "
                    "already; name a `segment` to change it, or write true in a column `parallel` "
                    "to add another"
                )
            name_by_pair.setdefault(direction, "an earlier row")


def _parse_lengths(
    table: AttributeTable, network: Network, from_nodes: Ints, to_nodes: Ints
) -> Floats:
    lengths_m = parse_quantities(table, "length_m", METRES_PER_UNIT)
    table.raise_for_rows(lengths_m <= 0, "the length must be above 0")
    if not network.has_coordinates:
        table.raise_for_rows(
            np.isnan(lengths_m), "this map has no positions on Earth, so a link needs `length_m`"
        )
        return lengths_m
    from_x, from_y = network.projection.project(*find_junction_positions(network, from_nodes))
    to_x, to_y = network.projection.project(*find_junction_positions(network, to_nodes))
    # In whole millimetres, as the map builder measures a segment.
    distances_m = np.maximum(np.hypot(to_x - from_x, to_y - from_y).round(3), _MIN_LENGTH_M)
    if not network.summary.get("has_stated_lengths"):
        table.raise_for_rows(
            lengths_m < _MIN_STRAIGHT_LINE_FRACTION * distances_m,
            "the length is under half the distance between the nodes; check its unit",
        )
    return np.where(np.isnan(lengths_m), distances_m, lengths_m)


def _parse_road_classes(
    table: AttributeTable, network: Network, from_nodes: Ints, to_nodes: Ints
) -> list[int]:
    """The default is the more minor of the main roads at the two nodes."""
    segments = network.segments

    def find_main_class(node: int) -> int:
        is_adjacent = (segments.from_node == node) | (segments.to_node == node)
        return int(segments.road_class[is_adjacent].min())

    texts = table.get_strings("road_class") if "road_class" in table else [""] * len(table.rows)
    names = [text.upper().replace(" ", "_") for text in texts]
    table.raise_for_rows(
        ~np.isin(names, ["", *RoadClass.__members__]),
        f"`road_class` must be one of {', '.join(RoadClass.__members__).lower()}",
    )
    return [
        RoadClass[name].value if name else max(find_main_class(start), find_main_class(end))
        for name, start, end in zip(names, from_nodes.tolist(), to_nodes.tolist(), strict=True)
    ]
