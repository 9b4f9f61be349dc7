"""What the tags of an OSM way mean for a car."""

import re
from enum import IntEnum, IntFlag, auto
from typing import NamedTuple

from irl_core.network.osm_data import Tags, WarningCounts
from irl_core.network.tags.access import (
    CAR_MODES,
    DIRECTION_SUFFIXES,
    LOCAL_ACCESS,
    OPEN_ACCESS,
    TRANSIT_MODES,
    get_car_access,
)
from irl_core.network.tags.maxspeed import parse_speed
from irl_core.network.tags.nodes import NodeControls


class RoadClass(IntEnum):
    """From major to minor. https://wiki.openstreetmap.org/wiki/Key:highway"""

    MOTORWAY = 0
    TRUNK = auto()
    PRIMARY = auto()
    SECONDARY = auto()
    TERTIARY = auto()
    UNCLASSIFIED = auto()
    RESIDENTIAL = auto()
    LIVING_STREET = auto()
    SERVICE = auto()
    TRACK = auto()


class Flag(IntFlag):
    """The bits of `Segments.flags`. Networks store them, so add new members only at the end."""

    RAMP = auto()
    ROUNDABOUT = auto()
    TOLL = auto()
    UNPAVED = auto()
    PARKING = auto()  # an aisle or a driveway
    LOCAL_ACCESS = auto()
    PRIVATE = auto()  # or closed to cars for another reason
    BUS_OR_TAXI = auto()
    TUNNEL = auto()
    ENDS_AT_FIXED_BARRIER = auto()


class DirectionAttributes(NamedTuple):
    """The attributes of one direction of a way."""

    road_class: int
    flags: int
    speed: float  # m/s
    lanes: float
    # The next three are nonzero only in an exported graph, which has counted its nodes already.
    signals: int = 0
    stops: int = 0
    barriers: int = 0


_CLASS_BY_HIGHWAY = {member.name.lower(): member for member in RoadClass} | {
    "road": RoadClass.UNCLASSIFIED,
    "ice_road": RoadClass.UNCLASSIFIED,
    "busway": RoadClass.SERVICE,
}
_RAMP_HIGHWAYS = [f"{member.name.lower()}_link" for member in RoadClass][: RoadClass.TERTIARY + 1]
# These are roads only where a tag admits some motor vehicle.
_SHARED_SPACE_HIGHWAYS = frozenset({"pedestrian", "footway", "cycleway", "path"})
_DEFAULT_KMH = (100, 80, 50, 50, 40, 35, 30, 10, 15, 15)  # by RoadClass
_MAX_DEFAULT_RAMP_KMH = 45
_MAX_LANES = 30
# Where `maxspeed` is absent, these may name the law that applies, such as "DE:urban".
_IMPLICIT_SPEED_KEYS = ("maxspeed:type", "source:maxspeed", "zone:maxspeed")
_UNPAVED_SURFACES = frozenset(
    {"unpaved", "compacted", "gravel", "fine_gravel", "dirt", "earth", "ground", "grass"}
    | {"sand", "mud", "pebblestone"}
)
_PARKING_SERVICES = frozenset({"parking_aisle", "driveway", "drive-through"})
_TAG_BY_FLAG = {
    Flag.ROUNDABOUT: ("junction", "roundabout"),
    Flag.TOLL: ("toll", "yes"),
    Flag.UNPAVED: ("surface", "unpaved"),
    Flag.PARKING: ("service", "parking_aisle"),
    Flag.LOCAL_ACCESS: ("access", "destination"),
    Flag.PRIVATE: ("access", "private"),
    Flag.BUS_OR_TAXI: ("access", "psv"),
    Flag.TUNNEL: ("tunnel", "yes"),
}

# What readers select: values of `highway`, values of a relation's `type`, and keys of a way
PATH_HIGHWAYS = _SHARED_SPACE_HIGHWAYS | {"steps", "bridleway"}
HIGHWAYS = sorted({*_CLASS_BY_HIGHWAY, *_RAMP_HIGHWAYS, *PATH_HIGHWAYS})
RESTRICTION_TYPES = ("restriction", *(f"restriction:{mode}" for mode in CAR_MODES))
WAY_KEYS = frozenset(
    {"highway", "area", "junction", "oneway", "toll", "surface", "service", "name", "ref"}
    | {"tunnel", "smoothness", "impassable", *TRANSIT_MODES, *_IMPLICIT_SPEED_KEYS}
    | {f"oneway:{mode}" for mode in (*CAR_MODES, *TRANSIT_MODES, "conditional")}
    | {
        key + suffix
        for key in (*CAR_MODES, "access", "maxspeed", "lanes")
        for suffix in ("", *DIRECTION_SUFFIXES)
    }
)
_MOTOR_ACCESS_KEYS = frozenset(
    {mode + suffix for mode in CAR_MODES[:2] for suffix in ("", *DIRECTION_SUFFIXES)}
    | {*TRANSIT_MODES}
)
_VEHICLE_ACCESS_KEYS = frozenset(f"vehicle{suffix}" for suffix in ("", *DIRECTION_SUFFIXES))


def is_road(tags: Tags) -> bool:
    """Return whether some motor vehicle may drive on a way."""
    highway = tags.get("highway", "")
    if tags.get("area") == "yes":
        return False
    if highway not in _SHARED_SPACE_HIGHWAYS:
        return highway.removesuffix("_link") in _CLASS_BY_HIGHWAY
    if any(tags[key] != "no" for key in tags.keys() & _MOTOR_ACCESS_KEYS):
        return True
    # On a path, `access=yes` means its own users, whereas `vehicle=yes` includes cars.
    if tags.keys().isdisjoint(_VEHICLE_ACCESS_KEYS):
        return False
    vehicle_tags = {key: value for key, value in tags.items() if not key.startswith("access")}
    return any(
        get_car_access(vehicle_tags, suffix) & (OPEN_ACCESS | LOCAL_ACCESS)
        for suffix in DIRECTION_SUFFIXES
    )


def get_road_class(highway: str) -> RoadClass:
    """Return the class of a road with the tag `highway`. A shared space is a living street."""
    return _CLASS_BY_HIGHWAY.get(highway.removesuffix("_link"), RoadClass.LIVING_STREET)


def parse_directions(tags: Tags, warning_counts: WarningCounts) -> list[DirectionAttributes | None]:
    """Return a road's forward and backward attributes; None where a one-way forbids travel.

    Defaults that replace a missing or unreadable tag are added to `warning_counts`.
    """
    is_open_to_cars = _parse_oneway(tags)
    has_contraflow_lane = any(tags.get(f"oneway:{mode}") == "no" for mode in TRANSIT_MODES)
    directions: list[DirectionAttributes | None] = []
    for suffix, is_open in zip(DIRECTION_SUFFIXES, is_open_to_cars, strict=True):
        if is_open:
            directions.append(_parse_direction(tags, suffix, all(is_open_to_cars), warning_counts))
        elif has_contraflow_lane:
            bus_lane_tags = tags | {f"motorcar{suffix}": "psv", f"lanes{suffix}": "1"}
            directions.append(_parse_direction(bus_lane_tags, suffix, False, warning_counts))
        else:
            directions.append(None)
    return directions


def build_way_tags(road_class: int, flags: int) -> Tags:
    """Return tags that `parse_directions` reads as `road_class` and `flags`."""
    highway = RoadClass(road_class).name.lower()
    if flags & Flag.RAMP.value:
        highway += "_link"
    flag_tags = dict(tag for flag, tag in _TAG_BY_FLAG.items() if flags & flag.value)
    return {"highway": highway, "access": "yes"} | flag_tags


def _parse_oneway(tags: Tags) -> tuple[bool, bool]:
    """Return whether cars may drive forward and backward.

    https://wiki.openstreetmap.org/wiki/Key:oneway
    """
    if tags.get("oneway:conditional", "").startswith(("no", "-1")):
        return True, True  # each direction is legal at some time
    keys = [*(f"oneway:{mode}" for mode in CAR_MODES), "oneway"]
    oneway = next((tags[key].lower() for key in keys if key in tags), "")
    if oneway in ("-1", "reverse"):
        return False, True
    if oneway:
        return True, oneway not in ("yes", "true", "1")
    is_implied = _is_roundabout(tags) or tags["highway"] in ("motorway", "motorway_link")
    return True, not is_implied


def _is_roundabout(tags: Tags) -> bool:
    return tags.get("junction") in ("roundabout", "circular")


def _parse_direction(
    tags: Tags, suffix: str, is_two_way: bool, warning_counts: WarningCounts
) -> DirectionAttributes:
    road_class = get_road_class(tags["highway"])
    is_ramp = tags["highway"].endswith("_link")

    speed_keys = ("maxspeed" + suffix, "maxspeed")
    limits = (parse_speed(tags[key]) for key in (*speed_keys, *_IMPLICIT_SPEED_KEYS) if key in tags)
    kmh = next(filter(None, limits), None)
    if kmh is None:
        problem = "unreadable" if any(map(tags.get, speed_keys)) else "missing"
        warning_counts[f"maxspeed {problem}: took the road class's"] += 1
        kmh = _DEFAULT_KMH[road_class]
        if is_ramp:
            kmh = min(kmh, _MAX_DEFAULT_RAMP_KMH)

    lanes = _parse_direction_lanes(tags, suffix, is_two_way)
    if lanes is None:
        problem = "unreadable" if "lanes" in tags else "missing"
        warning_counts[f"lanes {problem}: took the road class's"] += 1
        lanes = 2 if road_class <= RoadClass.TRUNK and not is_ramp else 1

    flags = _parse_access_flag(tags, suffix) | _parse_physical_flags(tags)
    control_counts = (int(tags.get(control + suffix, 0)) for control in NodeControls._fields)
    return DirectionAttributes(int(road_class), flags, kmh / 3.6, lanes, *control_counts)


def _parse_physical_flags(tags: Tags) -> int:
    conditions = {
        Flag.RAMP: tags["highway"].endswith("_link"),
        Flag.ROUNDABOUT: _is_roundabout(tags),
        Flag.TOLL: tags.get("toll") == "yes",
        Flag.UNPAVED: tags.get("surface") in _UNPAVED_SURFACES,
        Flag.PARKING: tags.get("service") in _PARKING_SERVICES,
        # A passage through a building is too short to interrupt GPS reception.
        Flag.TUNNEL: tags.get("tunnel", "no") not in ("no", "building_passage"),
    }
    return sum(flag.value for flag, applies in conditions.items() if applies)


def _parse_access_flag(tags: Tags, suffix: str) -> int:
    if tags.get("smoothness") == "impassable" or tags.get("impassable") == "yes":
        return Flag.PRIVATE.value
    is_busway = tags["highway"] == "busway"
    is_closed_by_default = (
        is_busway
        or tags["highway"] in _SHARED_SPACE_HIGHWAYS
        or tags.get("service") == "emergency_access"
    )
    access = get_car_access(tags, suffix) or {"no" if is_closed_by_default else "yes"}
    if access & OPEN_ACCESS:
        return 0
    if access & LOCAL_ACCESS:
        return Flag.LOCAL_ACCESS.value
    if is_busway or any(tags.get(mode) in OPEN_ACCESS or mode in access for mode in TRANSIT_MODES):
        return Flag.BUS_OR_TAXI.value
    return Flag.PRIVATE.value


def _parse_direction_lanes(tags: Tags, suffix: str, is_two_way: bool) -> float | None:
    """Return the lanes of one direction. The tag `lanes` counts both directions."""
    lanes = _parse_lanes(tags.get("lanes" + suffix, ""))
    if lanes is not None:
        return lanes
    total = _parse_lanes(tags.get("lanes", ""))
    if total is None:
        return None
    if not is_two_way:
        return max(total, 1)
    [opposite_suffix] = set(DIRECTION_SUFFIXES) - {suffix}
    opposite_lanes = _parse_lanes(tags.get("lanes" + opposite_suffix, ""))
    return max(total - (opposite_lanes or total / 2), 1)


def _parse_lanes(text: str) -> float | None:
    """Return a `lanes` value, or None if unreadable. A list gives its mean."""
    numbers = map(float, re.findall(r"\d+(?:\.\d+)?", text))
    lane_counts = [number for number in numbers if 0 < number < _MAX_LANES]
    return sum(lane_counts) / len(lane_counts) if lane_counts else None
