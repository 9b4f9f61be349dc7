"""The reward features of segments and turns, and the prior means of their weights."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from irl_core.network.network import Network
from irl_core.network.tags.car import Flag, RoadClass
from irl_core.utils.arrays import Array, Bools, Floats

_MAX_STRAIGHT_DEGREES = 35
_MIN_SHARP_DEGREES = 125
_MAX_SLOW_SPEED = 9.5  # m/s: includes 30 km/h and 20 mph
_MIN_FAST_SPEED = 22.0  # m/s: includes 80 km/h and 50 mph
_MAX_COUNTED_LANES = 4
_CLASS_PRIOR_MEANS = {RoadClass.LIVING_STREET: 2, RoadClass.SERVICE: 5, RoadClass.TRACK: 20}
# It equals a detour of about 2 km on residential streets. It is finite because maps have errors,
# so training must be able to lower it.
_FIXED_BARRIER_PRIOR_MEAN = 20
# At the full cost, the matcher would invent a detour for a sparse trace that does pass a barrier,
# and training would never see the evidence.
_MAX_BARRIER_MATCHING_COST = 8


class Feature(NamedTuple):
    """A named column of values, one per segment or one per turn."""

    name: str
    meaning: str  # of one unit
    prior_mean: float  # the cost of one unit before training, in nats
    values: Array


class Costs(NamedTuple):
    """Negative rewards, in nats. A turn's cost includes that of the segment that it enters."""

    segment: Floats
    turn: Floats


def compute_segment_features(network: Network) -> Iterator[Feature]:
    """Yield the built-in and then the custom features, with values of shape (segment_count,)."""
    segments = network.segments
    km = segments.length / 1000

    def select_km(flag: Flag) -> Array:
        return np.where(segments.flags & flag, km, 0)

    yield Feature("travel_time", "a minute at the speed limit", 3.5, network.travel_time / 60)
    yield Feature("length", "a km of any road", 4, km)
    for road_class in RoadClass:
        name = road_class.name.lower()
        meaning = f"a km of {name.replace('_', ' ')}"
        if road_class not in (RoadClass.MOTORWAY, RoadClass.LIVING_STREET, RoadClass.TRACK):
            meaning += " road"
        prior_mean = _CLASS_PRIOR_MEANS.get(road_class, 0)
        yield Feature(name, meaning, prior_mean, km * (segments.road_class == road_class))
    is_slow = segments.speed < _MAX_SLOW_SPEED
    is_fast = segments.speed > _MIN_FAST_SPEED
    extra_lanes = np.minimum(segments.lanes, _MAX_COUNTED_LANES) - 1
    yield Feature("ramp", "a km of ramp", 0, select_km(Flag.RAMP))
    yield Feature("slow", "a km limited to 30 km/h or less", 0, km * is_slow)
    yield Feature("fast", "a km open to 80 km/h or more", 0, km * is_fast)
    yield Feature("lanes", "a km of one more lane", 0, km * extra_lanes)
    yield Feature("one_way", "a km of one-way road", 0, km * (segments.reverse_segment < 0))
    yield Feature("toll", "a km of toll road", 1, select_km(Flag.TOLL))
    yield Feature("unpaved", "a km unpaved", 10, select_km(Flag.UNPAVED))
    yield Feature("parking", "a km of parking aisle or driveway", 10, select_km(Flag.PARKING))
    yield Feature("local_access", "a km for local access only", 5, select_km(Flag.LOCAL_ACCESS))
    yield Feature("private", "a km of private road", 20, select_km(Flag.PRIVATE))
    yield Feature("bus_or_taxi", "a km for buses or taxis only", 15, select_km(Flag.BUS_OR_TAXI))
    yield Feature("signals", "a traffic signal", 0.1, segments.signals)
    yield Feature("stops", "a stop or give-way sign", 0.1, segments.stops)
    yield Feature("barriers", "a gate", 2, segments.barriers)
    yield from _iterate_custom_features(network, on_turns=False)


def compute_turn_features(network: Network) -> Iterator[Feature]:
    """Yield the built-in and then the custom features, with values of shape (turn_count,).

    Left and right have equal priors: the trips show which of them crosses traffic.
    """
    segments = network.segments
    angle = network.turns.angle
    from_segment = network.turn_from_segment
    to_segment = network.turn_segment

    def is_entering(flags: Flag) -> Array:
        has_flag = (segments.flags & flags) > 0
        return np.asarray(has_flag[to_segment] & ~has_flag[from_segment])

    # In a link table each direction is a separate way, so only the angle shows a U-turn.
    is_u_turn = (segments.reverse_segment[from_segment] == to_segment) | (abs(angle) == 180)
    node_degree = segments.node_degree[from_segment]
    is_at_barrier = _is_at_fixed_barrier(network)
    is_dead_end = (node_degree <= 1) | is_at_barrier
    is_at_junction = (node_degree > 2) & ~is_u_turn
    is_turning = is_at_junction & (abs(angle) > _MAX_STRAIGHT_DEGREES)
    is_sharp = is_turning & (abs(angle) > _MIN_SHARP_DEGREES)
    class_change = segments.road_class[to_segment] - segments.road_class[from_segment]
    is_new_street = segments.street[from_segment] != segments.street[to_segment]
    enters_restricted = is_entering(Flag.PRIVATE | Flag.BUS_OR_TAXI)

    yield Feature("segment", "one more segment", 0.05, np.ones(len(angle)))
    yield Feature("straight", "going straight at a junction", 0.1, is_at_junction & ~is_turning)
    yield Feature("left", "a left turn", 1, is_turning & ~is_sharp & (angle < 0))
    yield Feature("right", "a right turn", 1, is_turning & ~is_sharp & (angle > 0))
    yield Feature("sharp_left", "a sharp left turn", 2.5, is_sharp & (angle < 0))
    yield Feature("sharp_right", "a sharp right turn", 2.5, is_sharp & (angle > 0))
    yield Feature("u_turn", "a U-turn", 5, is_u_turn & ~is_dead_end)
    yield Feature("dead_end", "turning round at a dead end", 3, is_u_turn & is_dead_end)
    yield Feature("class_up", "turning into a more major road", 0.4, class_change < 0)
    yield Feature("class_down", "turning into a more minor road", 0.2, class_change > 0)
    yield Feature("new_street", "a change of street name", 0.2, is_new_street)
    yield Feature("roundabout", "entering a roundabout", 0, is_entering(Flag.ROUNDABOUT))
    yield Feature("restricted", "entering a private, bus or taxi road", 2, enters_restricted)
    yield Feature(
        "fixed_barrier",
        "passing a bollard, wall or closed node",
        _FIXED_BARRIER_PRIOR_MEAN,
        is_at_barrier & ~is_u_turn,
    )
    yield from _iterate_custom_features(network, on_turns=True)


def get_feature_names(network: Network) -> list[str]:
    """Return the names of the segment features and then the turn features: the weights' order."""
    features = chain(compute_segment_features(network), compute_turn_features(network))
    return [feature.name for feature in features]


def compute_prior_costs(network: Network) -> Costs:
    """Return the costs for matching before any training: the prior means, with barriers capped."""
    segment_costs = _sum_prior_costs(compute_segment_features(network))
    turn_costs = _sum_prior_costs(compute_turn_features(network))
    costs = Costs(segment_costs, turn_costs + segment_costs[network.turn_segment])
    return cap_barrier_costs(network, costs)


def cap_barrier_costs(network: Network, costs: Costs) -> Costs:
    """Return `costs` for matching: low enough at fixed barriers for a trace to outweigh them."""
    max_costs = costs.segment[network.turn_segment] + _MAX_BARRIER_MATCHING_COST
    is_capped = _is_at_fixed_barrier(network) & (costs.turn > max_costs)
    return Costs(costs.segment, np.where(is_capped, max_costs, costs.turn))


def _is_at_fixed_barrier(network: Network) -> Bools:
    """Return whether each turn's node is a fixed barrier."""
    return (network.segments.flags[network.turn_from_segment] & Flag.ENDS_AT_FIXED_BARRIER) > 0


def _sum_prior_costs(features: Iterator[Feature]) -> Floats:
    return np.asarray(sum(feature.prior_mean * feature.values for feature in features), np.float64)


def _iterate_custom_features(network: Network, *, on_turns: bool) -> Iterator[Feature]:
    for feature in network.custom_features:
        if feature.on_turns == on_turns:
            yield Feature(feature.name, feature.unit, 0, feature.values)
