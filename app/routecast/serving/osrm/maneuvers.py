"""OSRM's maneuver types and modifiers for turns. Angles are positive to the right."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from irl_core.network.network import Segments
from irl_core.network.tags.car import Flag, RoadClass
from routecast.serving.osrm.junctions import JunctionIndex

_MAX_STRAIGHT_DEGREES = 20
_MAX_AHEAD_DEGREES = 40  # a road within this angle continues the one before it
_MAX_SLIGHT_DEGREES = 60
_MIN_SHARP_DEGREES = 130


class Maneuver(NamedTuple):
    type: str
    modifier: str
    exit: int | None = None  # the number of a roundabout's exit, from 1


def find_maneuvers(index: JunctionIndex, route: Sequence[int]) -> dict[int, Maneuver]:
    """Return the turns of `route` that need an instruction, by the index of the entered segment."""
    segments = index.network.segments
    maneuvers = {}
    entry_position = None
    exit_count = 0
    for position in range(1, len(route)):
        from_segment, to_segment = route[position - 1 : position + 1]
        exit_angles = index.get_exit_angles(from_segment)
        angle = exit_angles.pop(to_segment)
        exit_angles.pop(int(segments.reverse_segment[from_segment]), None)
        if not _is_roundabout(segments, from_segment):
            if _is_roundabout(segments, to_segment):
                maneuvers[position] = Maneuver("roundabout", _get_modifier(angle))
                entry_position = position
                exit_count = _count_exits(segments, exit_angles)
            elif maneuver := _classify_turn(segments, from_segment, to_segment, angle, exit_angles):
                maneuvers[position] = maneuver
        elif _is_roundabout(segments, to_segment):
            exit_count += _count_exits(segments, exit_angles)
        else:
            maneuvers[position] = Maneuver("exit roundabout", _get_modifier(angle), exit_count + 1)
            if entry_position is not None:
                maneuvers[entry_position] = maneuvers[entry_position]._replace(exit=exit_count + 1)
    return maneuvers


def _classify_turn(
    segments: Segments,
    from_segment: int,
    to_segment: int,
    angle: float,
    other_exit_angles: dict[int, float],
) -> Maneuver | None:
    """Return the maneuver outside a roundabout, or None if a driver needs no instruction."""
    if segments.reverse_segment[from_segment] == to_segment:
        return Maneuver("continue", "uturn")
    modifier = _get_modifier(angle)
    is_named = segments.street[to_segment] >= 0
    keeps_name = segments.street[to_segment] == segments.street[from_segment]
    name_change = Maneuver("new name", modifier) if is_named and not keeps_name else None

    leaves_ramp = _is_ramp(segments, from_segment)
    if leaves_ramp and _is_highway(segments, to_segment):
        # A ramp on the right bends right to line up, and its traffic then moves left.
        return Maneuver("merge", "slight left" if angle >= 0 else "slight right")
    is_ahead = abs(angle) <= _MAX_AHEAD_DEGREES
    turn = Maneuver("continue" if is_named and keeps_name else "turn", modifier)
    if not other_exit_angles:
        return name_change if is_ahead or segments.node_degree[from_segment] <= 2 else turn

    # The straightest of the other exits
    other_exit, other_angle = min(other_exit_angles.items(), key=lambda item: abs(item[1]))
    has_other_exit_ahead = abs(other_angle) <= _MAX_AHEAD_DEGREES
    fork_modifier = "slight right" if angle > other_angle else "slight left"
    if _is_ramp(segments, to_segment) and not leaves_ramp:
        ramp_type = "off ramp" if _is_highway(segments, from_segment) else "on ramp"
        return Maneuver(ramp_type, fork_modifier if is_ahead and has_other_exit_ahead else modifier)
    if is_ahead:
        if not has_other_exit_ahead or _get_rank(segments, to_segment) < _get_rank(
            segments, other_exit
        ):
            return name_change
        return Maneuver("fork", fork_modifier)
    is_t_junction = (
        len(other_exit_angles) == 1 and not has_other_exit_ahead and angle * other_angle < 0
    )
    return Maneuver("end of road", modifier) if is_t_junction else turn


def _get_modifier(angle: float) -> str:
    side = "right" if angle > 0 else "left"
    if abs(angle) <= _MAX_STRAIGHT_DEGREES:
        return "straight"
    if abs(angle) <= _MAX_SLIGHT_DEGREES:
        return f"slight {side}"
    return side if abs(angle) < _MIN_SHARP_DEGREES else f"sharp {side}"


def _get_rank(segments: Segments, segment: int) -> tuple[int, int]:
    """Return a key that is lower for a more important road."""
    return int(segments.road_class[segment]), int(segments.flags[segment] & Flag.RAMP)


def _is_roundabout(segments: Segments, segment: int) -> bool:
    return bool(segments.flags[segment] & Flag.ROUNDABOUT)


def _count_exits(segments: Segments, exits: Iterable[int]) -> int:
    """Return 1 if any of one junction's `exits` leaves the roundabout on a public road, else 0."""
    excluded_flags = Flag.ROUNDABOUT | Flag.PRIVATE | Flag.PARKING
    return int(any(not segments.flags[segment] & excluded_flags for segment in exits))


def _is_ramp(segments: Segments, segment: int) -> bool:
    """Return whether it is a link of a motorway or of a trunk road."""
    road_class, link_flag = _get_rank(segments, segment)
    return road_class <= RoadClass.TRUNK and link_flag > 0


def _is_highway(segments: Segments, segment: int) -> bool:
    """Return whether it is the main carriageway of a motorway or of a trunk road."""
    road_class, link_flag = _get_rank(segments, segment)
    return road_class <= RoadClass.TRUNK and link_flag == 0
