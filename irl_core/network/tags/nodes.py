"""What the tags of an OSM node mean for a car: signals, signs, gates and fixed barriers."""

from enum import Enum, auto
from typing import NamedTuple

from irl_core.network.osm_data import Tags
from irl_core.network.tags.access import (
    CAR_MODES,
    DIRECTION_SUFFIXES,
    LOCAL_ACCESS,
    OPEN_ACCESS,
    get_car_access,
)

# https://wiki.openstreetmap.org/wiki/Key:traffic_signals:direction
_FACING_KEYS = ("traffic_signals:direction", "stop:direction", "direction")
# https://wiki.openstreetmap.org/wiki/Key:barrier. Any other value counts as a gate.
_PASSABLE_BARRIERS = frozenset(
    {"no", "toll_booth", "cattle_grid", "border_control", "entrance", "height_restrictor"}
    | {"kerb", "sally_port"}
)
_FIXED_BARRIERS = frozenset(
    {"bollard", "block", "jersey_barrier", "planter", "log", "debris", "tank_trap", "tyres"}
    | {"wall", "city_wall", "retaining_wall", "fence", "hedge", "ditch", "guard_rail"}
    | {"cable_barrier", "handrail", "bus_trap", "sump_buster", "cycle_barrier"}
    | {"motorcycle_barrier", "stile", "horse_stile", "kissing_gate", "wicket_gate"}
    | {"turnstile", "full-height_turnstile"}
)
_ACCESS_WITH_PERMISSION = LOCAL_ACCESS | {"private", "permit", "residents", "taxi", "psv"}

# A node matters only if it has one of the `PRIMARY_NODE_KEYS`.
PRIMARY_NODE_KEYS = ("highway", "barrier", "access", *CAR_MODES)
NODE_KEYS = frozenset({*PRIMARY_NODE_KEYS, *_FACING_KEYS, "bollard", "locked", "psv", "taxi"})
FIXED_BARRIER_TAGS = {"barrier": "block"}  # what an export writes for any fixed barrier


class Barrier(Enum):
    """How far a node obstructs cars."""

    NONE = auto()
    GATE = auto()  # opens for some cars
    FIXED = auto()  # physically or legally closed to all cars


class NodeControls(NamedTuple):
    """What a node has for approaching traffic. The names are fields of `Segments`."""

    signals: bool
    stops: bool
    barriers: bool  # a gate


def classify_barrier(tags: Tags) -> Barrier:
    """Return the barrier that a node is. Its access tags outrank its `barrier` tag."""
    barrier = tags.get("barrier", "no")
    if barrier == "no" and tags.get("highway") == "crossing":
        return Barrier.NONE  # its access tags describe the path that crosses the road
    access = get_car_access(tags)
    if access & OPEN_ACCESS:
        return Barrier.NONE
    if access & _ACCESS_WITH_PERMISSION:
        return Barrier.GATE
    is_fixed = barrier in _FIXED_BARRIERS and tags.get("bollard") != "rising"
    if access or is_fixed or tags.get("locked") == "yes":
        admits_taxis = tags.get("taxi", tags.get("psv")) in OPEN_ACCESS
        return Barrier.GATE if admits_taxis else Barrier.FIXED
    return Barrier.NONE if barrier in _PASSABLE_BARRIERS else Barrier.GATE


def parse_node_controls(tags: Tags, suffix: str) -> NodeControls:
    """Return a node's controls for one of the `DIRECTION_SUFFIXES`, or for any if it is empty."""
    facing = next((f":{tags[key]}" for key in _FACING_KEYS if key in tags), "")
    faces_away = bool(suffix) and facing in DIRECTION_SUFFIXES and facing != suffix
    highway = None if faces_away else tags.get("highway")
    return NodeControls(
        signals=highway == "traffic_signals",
        stops=highway in ("stop", "give_way"),
        barriers=classify_barrier(tags) is Barrier.GATE,
    )
