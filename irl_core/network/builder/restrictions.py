"""Turn restrictions as forbidden paths: sequences of segments that no route may contain.

https://wiki.openstreetmap.org/wiki/Relation:restriction
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import combinations, pairwise
from typing import NamedTuple

from irl_core.network.network import Segments
from irl_core.network.osm_data import OsmData, Relation, Tags, WarningCounts
from irl_core.network.tags.access import CAR_MODES

type SegmentPath = tuple[int, ...]
type SuccessorFunction = Callable[[int], list[int]]  # the segments that start where one ends

_WARNING_PREFIX = "restrictions left out: "
_MISSING_MEMBER_REASON = "a member is no road on this map"
_AMBIGUOUS_REASON = "its members fit more than one turn"
_MALFORMED_REASON = "its from, via or to is missing or malformed"
_MAX_VIA_PATHS = 1000  # more means that the via ways are not a simple chain
_RESTRICTION_KEYS = (*(f"restriction:{mode}" for mode in CAR_MODES), "restriction")
_TIME_KEYS = frozenset({"hour_on", "day_on", "time"})


class _NotModelledError(Exception):
    """A relation restricts no turn of the network. The message is the reason."""


class _Members(NamedTuple):
    """The ids of a restriction's members, by role."""

    from_ways: set[int]
    via_nodes: set[int]
    via_ways: set[int]
    to_ways: set[int]


def find_forbidden_paths(
    osm_data: OsmData,
    segments: Segments,
    get_successors: SuccessorFunction,
    warning_counts: WarningCounts,
) -> tuple[set[SegmentPath], int]:
    """Return the forbidden paths, and the number of restrictions that they enforce.

    Every other restriction is added to `warning_counts`, with the reason.
    """
    forbidden = _resolve_exported_paths(
        osm_data.forbidden_paths, segments, get_successors, warning_counts
    )
    restriction_count = len(forbidden)
    allowed_by_prefix: dict[SegmentPath, set[int]] = defaultdict(set)
    for relation in osm_data.restrictions:
        try:
            restriction = _parse_restriction(relation.tags)
            paths = _resolve_relation(relation, restriction, segments, get_successors)
        except _NotModelledError as reason:
            warning_counts[f"{_WARNING_PREFIX}{reason}"] += 1
            continue
        restriction_count += 1
        if restriction.startswith("no_"):
            forbidden.update(paths)
            continue
        for path in paths:
            for prefix_length in range(1, len(path)):
                allowed_by_prefix[path[:prefix_length]].add(path[prefix_length])
    for prefix, allowed in allowed_by_prefix.items():
        forbidden.update((*prefix, segment) for segment in {*get_successors(prefix[-1])} - allowed)
    return forbidden, restriction_count


def remove_redundant_paths(forbidden: set[SegmentPath]) -> set[SegmentPath]:
    """Return the paths that contain no other path. The others would only add useless states."""
    return {
        path
        for path in forbidden
        if not any(
            path[start:end] in forbidden and end - start < len(path)
            for start, end in combinations(range(len(path) + 1), 2)
        )
    }


def _resolve_exported_paths(
    id_paths: list[list[str]],
    segments: Segments,
    get_successors: SuccessorFunction,
    warning_counts: WarningCounts,
) -> set[SegmentPath]:
    """Return the paths that still exist, since a graph may have been cropped after its export."""
    paths = set()
    for ids in id_paths:
        path = tuple(segment for segment in map(segments.find_index, ids) if segment is not None)
        is_connected = all(head in get_successors(tail) for tail, head in pairwise(path))
        if len(path) == len(ids) > 1 and is_connected:
            paths.add(path)
        else:
            warning_counts[_WARNING_PREFIX + _MISSING_MEMBER_REASON] += 1
    return paths


def _parse_restriction(tags: Tags) -> str:
    """Return the permanent `no_*` or `only_*` value for cars.

    A `:conditional` tag beside it is an exception at certain times, so the permanent value holds.
    """
    if any(mode.strip() in CAR_MODES for mode in tags.get("except", "").split(";")):
        raise _NotModelledError("cars are excepted")
    restriction = next((tags[key] for key in _RESTRICTION_KEYS if key in tags), "none")
    has_condition = any(f"{key}:conditional" in tags for key in _RESTRICTION_KEYS)
    is_only_conditional = restriction == "none" and has_condition
    if is_only_conditional or restriction.endswith("_on_red") or _TIME_KEYS & tags.keys():
        raise _NotModelledError("only at certain times")
    if restriction == "none":
        raise _NotModelledError("not for cars")
    if not restriction.startswith(("no_", "only_")):
        raise _NotModelledError("of an unknown kind")
    return restriction


def _resolve_relation(
    relation: Relation, restriction: str, segments: Segments, get_successors: SuccessorFunction
) -> list[SegmentPath]:
    """Return the drivable paths from a `from` way, through the `via` members, into a `to` way."""
    members = _group_members(relation)
    via_count = len(members.via_nodes) + bool(members.via_ways)
    if not members.from_ways or not members.to_ways or via_count != 1:
        raise _NotModelledError(_MALFORMED_REASON)
    member_ways = members.from_ways | members.via_ways | members.to_ways
    if not all(_find_way_segments(segments, {way}) for way in member_ways):
        raise _NotModelledError(_MISSING_MEMBER_REASON)

    paths = _search_paths(members, segments, get_successors)
    if members.via_nodes:
        paths = _disambiguate_same_way_paths(paths, restriction, segments)
    if not paths and _are_members_connected(members, segments):
        raise _NotModelledError("its turn goes against a one-way")
    if not paths:
        raise _NotModelledError("its members don't meet at a junction")
    way_pairs = {(segments.way[path[0]], segments.way[path[-1]]) for path in paths}
    is_u_turn_on_one_way = "u_turn" in restriction and members.from_ways == members.to_ways
    if len(way_pairs) < len(paths) and not is_u_turn_on_one_way:
        raise _NotModelledError(_AMBIGUOUS_REASON)
    return paths


def _group_members(relation: Relation) -> _Members:
    ids: dict[tuple[str, str], set[int]] = defaultdict(set)
    for member_type, member_id, role in relation.members:
        ids[member_type, role].add(member_id)
    return _Members(ids["w", "from"], ids["n", "via"], ids["w", "via"], ids["w", "to"])


def _search_paths(
    members: _Members, segments: Segments, get_successors: SuccessorFunction
) -> list[SegmentPath]:
    """Enumerate the paths through `members` by breadth-first search."""
    from_segments = _find_way_segments(segments, members.from_ways)
    queue: list[SegmentPath] = [
        (segment,)
        for segment in from_segments
        if members.via_ways or segments.to_node[segment] in members.via_nodes
    ]
    paths = []
    for path in queue:  # the loop appends to `queue`
        if len(queue) > len(from_segments) + _MAX_VIA_PATHS:
            raise _NotModelledError(_AMBIGUOUS_REASON)
        has_all_via_ways = {segments.way[segment] for segment in path[1:]} == members.via_ways
        visited = (*path, segments.reverse_segment[path[-1]])
        for successor in get_successors(path[-1]):
            if has_all_via_ways and segments.way[successor] in members.to_ways:
                paths.append((*path, successor))
            elif segments.way[successor] in members.via_ways and successor not in visited:
                queue.append((*path, successor))
    return paths


def _find_way_segments(segments: Segments, way_ids: set[int]) -> list[int]:
    search = segments.way.searchsorted
    return [
        segment
        for way_id in sorted(way_ids)
        for segment in range(search(way_id), search(way_id, "right"))
    ]


def _disambiguate_same_way_paths(
    paths: list[SegmentPath], restriction: str, segments: Segments
) -> list[SegmentPath]:
    """Resolve a turn from a way into itself.

    It means reversing if `restriction` is about a U-turn or the way ends, and else continuing.
    """
    reversing = {path for path in paths if segments.reverse_segment[path[0]] == path[1]}
    same_way = {path for path in paths if segments.way[path[0]] == segments.way[path[1]]}
    continuing = same_way - reversing
    is_u_turn = "u_turn" in restriction
    if reversing and not continuing and restriction.startswith("only_") and not is_u_turn:
        raise _NotModelledError(_MALFORMED_REASON)  # it would force every car to turn round
    unintended = continuing if is_u_turn or not continuing else reversing
    return [path for path in paths if path not in unintended]


def _are_members_connected(members: _Members, segments: Segments) -> bool:
    """Return whether `members` would form a path if every road were two-way."""

    def find_junctions(way_ids: set[int]) -> set[int]:
        way_segments = _find_way_segments(segments, way_ids)
        return {*segments.from_node[way_segments], *segments.to_node[way_segments]}

    if members.via_nodes:
        node_sets = [members.via_nodes]
    else:
        node_sets = [find_junctions({way_id}) for way_id in members.via_ways]
    connected_nodes = set(node_sets.pop())
    while adjacent := [nodes for nodes in node_sets if nodes & connected_nodes]:
        connected_nodes.update(*adjacent)
        node_sets = [nodes for nodes in node_sets if nodes not in adjacent]
    return not node_sets and all(
        connected_nodes & find_junctions(ways) for ways in (members.from_ways, members.to_ways)
    )
