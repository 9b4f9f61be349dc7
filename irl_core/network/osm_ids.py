"""Parsing of node, way and link ids."""

import re
from collections.abc import Iterable

# Editors give new objects negative ids. 18 digits always fit in an int64.
_OSM_ID = re.compile(r"-?[0-9]{1,18}")


def parse_osm_id(text: str) -> int | None:
    """Return the integer that `text` spells, or None if it is not a valid id."""
    return int(text) if _OSM_ID.fullmatch(text) else None


def assign_node_ids[Node](nodes: Iterable[Node]) -> dict[Node, int]:
    """Return an id for each node: itself if all are distinct integers, else its rank from 1."""
    ids = {node: parse_osm_id(str(node)) for node in nodes}
    integer_ids = {node: node_id for node, node_id in ids.items() if node_id is not None}
    if len(set(integer_ids.values())) == len(ids):
        return integer_ids
    return {node: rank for rank, node in enumerate(sorted(ids, key=str), 1)}
