"""Roads in OSM's data model: the output of every reader, and the input of the builder."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from irl_core.utils.arrays import Floats, Ints

type Tags = dict[str, str]
# How often a build assumed or omitted something, by message. It becomes `summary["notes"]`.
type WarningCounts = Counter[str]

OMITTED_PATHS_WARNING = "cycleways, paths and steps left out: not for cars"


class Way(NamedTuple):
    """An OSM way. Several have the same `id` if the source has already split it."""

    id: int
    nodes: list[int]
    tags: Tags
    # Overrides the length of the geometry. Only for a way without inner junctions.
    stated_length_m: float | None = None


class Relation(NamedTuple):
    """An OSM turn restriction. A member is its type ("n", "w" or "r"), its id and its role."""

    members: list[tuple[str, int, str]]
    tags: Tags


@dataclass
class OsmData:
    """Ways, their nodes and turn restrictions. At the edge of an extract, nodes may be missing."""

    ways: list[Way]
    node_ids: Ints
    node_lat: Floats
    node_lon: Floats
    node_tags: dict[int, Tags] = field(default_factory=dict)
    restrictions: list[Relation] = field(default_factory=list)
    forbidden_paths: list[list[str]] = field(default_factory=list)  # segment ids, from an export
    warning_counts: WarningCounts = field(default_factory=Counter)
    has_coordinates: bool = True  # see `Network.has_coordinates`
