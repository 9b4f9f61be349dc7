"""The reader of OSM files: PBF or XML, compressed or not, with objects in any order."""

import bz2
import gzip
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from io import BufferedIOBase
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import osmium
from osmium.filter import KeyFilter, TagFilter
from osmium.osm import NODE, RELATION, WAY

from irl_core.errors import InputError
from irl_core.network.osm_data import OMITTED_PATHS_WARNING, OsmData, Relation, Tags, Way
from irl_core.network.tags.car import HIGHWAYS, PATH_HIGHWAYS, RESTRICTION_TYPES, WAY_KEYS, is_road
from irl_core.network.tags.nodes import NODE_KEYS, PRIMARY_NODE_KEYS

_UNITS_PER_DEGREE = 10**7  # osmium's fixed-point coordinates
_SELECTED_TAGS = [
    *(("highway", value) for value in HIGHWAYS),
    *(("type", value) for value in RESTRICTION_TYPES),
]
# Sorting holds all objects in memory, so a larger PBF file is sorted only if it repeats one.
_MAX_SORTED_PBF_BYTES = 16 * 2**20
_XML_SUFFIXES = frozenset({".osm", ".osh", ".xml"})
_XML_CHUNK_BYTES = 2**22

type _ObjectKey = tuple[str, int]  # "n", "w" or "r", and the id
type _ScanFunction = Callable[[Sequence[Any]], None]  # passes a file through osmium handlers


class _RepeatedObjectError(Exception):
    """An unsorted scan met an object twice, so the file may hold several versions of any."""


class _RoadCollector:
    """An osmium handler that collects node tags, roads and restrictions."""

    def __init__(self, deleted_keys: set[_ObjectKey]) -> None:
        self.node_tags: dict[int, Tags] = {}
        self.ways: dict[int, Way] = {}
        self.restrictions: list[Relation] = []
        self.omitted_path_count = 0
        self._deleted_keys = deleted_keys

    def node(self, node: Any) -> None:
        if node.id in self.node_tags:
            raise _RepeatedObjectError
        if node.visible:
            self.node_tags[node.id] = _select_tags(node, NODE_KEYS)

    def way(self, way: Any) -> None:
        way_id = way.id
        if way_id in self.ways:
            raise _RepeatedObjectError
        if not way.visible or ("w", way_id) in self._deleted_keys:
            return
        tags = _select_tags(way, WAY_KEYS)
        if is_road(tags):
            self.ways[way_id] = Way(way_id, [node.ref for node in way.nodes], tags)
        elif tags.get("highway") in PATH_HIGHWAYS:
            self.omitted_path_count += 1

    def relation(self, relation: Any) -> None:
        is_deleted = not relation.visible or ("r", relation.id) in self._deleted_keys
        if not is_deleted and relation.tags.get("type") in RESTRICTION_TYPES:
            members = [(member.type, member.ref, member.role) for member in relation.members]
            self.restrictions.append(Relation(members, dict(relation.tags)))


class _LocationCollector:
    """An osmium handler that collects the id, y and x of the nodes `node_ids`."""

    def __init__(self, node_ids: set[int]) -> None:
        self.rows: list[tuple[int, int, int]] = []
        self._node_ids = node_ids

    def node(self, node: Any) -> None:
        if node.id in self._node_ids and node.visible and node.location.valid():
            self.rows.append((node.id, node.location.y, node.location.x))


def read_osm(path: Path) -> OsmData:
    """Return the roads, their nodes and the turn restrictions in an OSM file.

    Of each object, only the newest version counts, and none if that is deleted.

    Raises:
        InputError: The file is not OSM data, or is an incomplete Overpass response.
    """
    try:
        if _is_large_snapshot(path):
            with suppress(_RepeatedObjectError):
                return _collect_roads(partial(_scan_unsorted, path), set())
        is_xml = path.suffix != ".pbf" and not _XML_SUFFIXES.isdisjoint(path.suffixes)
        deleted_keys = _read_xml_extensions(path) if is_xml else set()
        return _collect_roads(partial(_scan_newest_versions, path), deleted_keys)
    except (
        RuntimeError,
        ValueError,
        EOFError,
        zlib.error,
        ElementTree.ParseError,
        osmium.InvalidLocationError,
    ) as error:
        raise InputError(f"not a readable OSM file ({error})") from error


def check_overpass_remark(remark: str) -> None:
    """Raise InputError if `remark` reports an error.

    Out of time or memory, Overpass still answers with status 200 and a part of the map.
    """
    if "error" in remark:
        raise InputError(
            f"the Overpass response is incomplete ({remark.strip()[:200]}); "
            "download a smaller area, or use an extract"
        )


def _is_large_snapshot(path: Path) -> bool:
    """Return whether `path` is a large PBF file whose header declares no history."""
    if path.suffix != ".pbf" or path.stat().st_size <= _MAX_SORTED_PBF_BYTES:
        return False
    return not osmium.FileProcessor(path).header.has_multiple_object_versions


def _scan_unsorted(path: Path, handlers: Sequence[Any]) -> None:
    for entities in (NODE, WAY | RELATION):
        with osmium.io.Reader(path, entities) as reader:
            osmium.apply(reader, *handlers)


def _scan_newest_versions(path: Path, handlers: Sequence[Any]) -> None:
    reader = osmium.MergeInputReader()
    reader.add_file(str(path))
    reader.apply(*handlers, simplify=True)


def _collect_roads(scan: _ScanFunction, deleted_keys: set[_ObjectKey]) -> OsmData:
    location_index = osmium.index.create_map("flex_mem")
    # This handler fills `location_index` from the nodes, and sorts it at the first way.
    location_handler = osmium.NodeLocationsForWays(location_index)
    location_handler.ignore_errors()
    way_filter = TagFilter(*_SELECTED_TAGS)
    way_filter.enable_for(WAY | RELATION)
    node_filter = KeyFilter(*PRIMARY_NODE_KEYS)
    node_filter.enable_for(NODE)
    roads = _RoadCollector(deleted_keys)
    scan([way_filter, location_handler, node_filter, roads])

    node_ids = set(chain.from_iterable(way.nodes for way in roads.ways.values()))
    node_ids -= {object_id for object_type, object_id in deleted_keys if object_type == "n"}
    if min(node_ids, default=0) < 0:
        # Editors give new nodes negative ids, which osmium's index can't hold.
        locations = _LocationCollector(node_ids)
        scan([locations])
        rows = locations.rows
    else:
        rows = _look_up_locations(location_index, node_ids)
    ids, y, x = np.array(rows, np.int64).reshape(-1, 3).T
    return OsmData(
        ways=list(roads.ways.values()),
        node_ids=ids,
        node_lat=y / _UNITS_PER_DEGREE,
        node_lon=x / _UNITS_PER_DEGREE,
        node_tags=roads.node_tags,
        restrictions=roads.restrictions,
        warning_counts=Counter({OMITTED_PATHS_WARNING: roads.omitted_path_count}),
    )


def _look_up_locations(location_index: Any, node_ids: set[int]) -> list[tuple[int, int, int]]:
    """Return the id, y and x of those `node_ids` that have a valid location."""
    rows = []
    for node_id in node_ids:
        try:
            location = location_index.get(node_id)
        except KeyError:
            continue
        if location.valid():
            rows.append((node_id, location.y, location.x))
    return rows


def _select_tags(osm_object: Any, keys: frozenset[str]) -> Tags:
    return {key: value for key, value in osm_object.tags if key in keys}


def _read_xml_extensions(path: Path) -> set[_ObjectKey]:
    """Check Overpass's `<remark>`, and return the objects with JOSM's `action="delete"`.

    Osmium ignores both.
    """
    deleted_keys: set[_ObjectKey] = set()
    if not _may_have_xml_extensions(path):
        return deleted_keys
    with _open_xml(path) as file:
        for _, element in ElementTree.iterparse(file):
            if element.tag == "remark":
                check_overpass_remark(element.text or "")
            elif element.get("action") == "delete":
                deleted_keys.add((element.tag[0], int(element.get("id", ""))))
            element.clear()
    return deleted_keys


def _may_have_xml_extensions(path: Path) -> bool:
    """Search the bytes, which is much faster than parsing them."""
    with _open_xml(path) as file:
        while chunk := file.read(_XML_CHUNK_BYTES) + file.readline():
            if any(marker in chunk for marker in (b"<remark", b'"delete"', b"'delete'")):
                return True
    return False


def _open_xml(path: Path) -> BufferedIOBase:
    if path.suffix == ".gz":
        return gzip.open(path)
    if path.suffix == ".bz2":
        return bz2.open(path)
    return path.open("rb")
