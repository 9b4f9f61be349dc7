"""Snap variants: walks that differ only in the segment that an endpoint snapped to.

A point near a junction snaps to several segments, so one route on the ground is several walks. Two
rules, applied at both ends, reduce a walk to a key that its variants share:

1. The end segment is dropped if the next segment's snapped point is at most 40 m further on. A
   U-turn is a manoeuvre of its own, so before one the limit is 10 m.
2. The remaining end segment is a wildcard if the walk drives at most 40 m of it.
"""

import math
from typing import NamedTuple

import numpy as np

from irl_core.models.route_choice.kernel_model import KernelModel, Roads
from irl_core.models.route_choice.snapping import SnappedLocation
from irl_core.trips.routes import Routes, find_turns
from irl_core.utils.arrays import Bools, Floats, Indices, Ints
from irl_core.utils.compiled import add_logs, find_index, to_int64
from irl_core.utils.jit import compile_allocating, compile_internal, compile_kernel

_MAX_VARIANT_DISTANCE_M = 40.0
_MAX_U_TURN_DISTANCE_M = 10.0
_MAX_DROPPED_SEGMENTS = 3  # by rule 1, at each end; it bounds the number of variants
_WILDCARD = -1
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

# The columns of `EndpointRules.prefixes`
_POINT = 0  # the outermost point
_PARENT = 1  # the row of the prefix without that point, or -1
_ROOT = 2  # the innermost point
_LENGTH = 3  # the number of points


class EndpointRules(NamedTuple):
    """The rules at one endpoint. Sequences run inwards from it: backwards at a destination.

    Attributes:
        state: (points,) The state of each snapped point.
        segment: (points,) Its segment.
        group: (points,) The first of the points that rule 2 does not tell from this one, or -1 if
            there is no other.
        is_dropped: (points, points) Whether rule 1 drops the row's segment before the column's.
        prefixes: (prefixes, 4) A forest of each point and its outward extensions that rule 1 drops.
            Row `i` is point `i` alone, and parents precede their children.
        is_end: Whether the endpoint is a destination.
        has_variants: Whether any two walks are variants at this endpoint.
    """

    state: Indices
    segment: Indices
    group: Ints
    is_dropped: Bools
    prefixes: Ints
    is_end: bool
    has_variants: bool


class SnapVariants(NamedTuple):
    """The partition of the walks between two endpoints into sets of variants."""

    origin: EndpointRules
    destination: EndpointRules


class _Core(NamedTuple):
    """The steps `first` to `last` of a walk that rule 1 keeps, and where rule 2 applies."""

    first: int
    last: int
    has_first_wildcard: bool
    has_last_wildcard: bool


@compile_kernel
def build_variants(
    model: KernelModel, origin: SnappedLocation, destination: SnappedLocation
) -> SnapVariants:
    """Return the rules for the walks from `origin` to `destination`."""
    rules = [
        _build_rules(model.roads, location, index == 1)
        for index, location in enumerate((origin, destination))
    ]
    return SnapVariants(rules[0], rules[1])


@compile_allocating
def _build_rules(roads: Roads, location: SnappedLocation, is_end: bool) -> EndpointRules:
    point_count = len(location.segment)
    outer_nodes = roads.to_node if is_end else roads.from_node
    inner_nodes = roads.from_node if is_end else roads.to_node
    segments = np.empty(point_count, np.int32)
    driven_m = np.empty(point_count)
    for point in range(point_count):
        segments[point] = roads.turns.state_segment[location.segment[point]]
        offset_m = location.offset_m[point]
        driven_m[point] = offset_m if is_end else roads.length_m[segments[point]] - offset_m

    groups = np.full(point_count, -1)
    is_dropped = np.zeros((point_count, point_count), np.bool_)
    has_variants = False
    for point in range(point_count):
        if driven_m[point] > _MAX_VARIANT_DISTANCE_M:
            continue
        node = inner_nodes[segments[point]]
        for other, segment in enumerate(segments):
            if other == point:
                continue
            is_short = driven_m[other] <= _MAX_VARIANT_DISTANCE_M
            if is_short and inner_nodes[segment] == node and groups[point] < 0:
                groups[point] = min(point, other)
            is_u_turn = roads.reverse_segment[segment] == segments[point]
            limit_m = _MAX_U_TURN_DISTANCE_M if is_u_turn else _MAX_VARIANT_DISTANCE_M
            distance_m = driven_m[point] + (roads.length_m[segment] - driven_m[other])
            is_dropped[point, other] = outer_nodes[segment] == node and distance_m <= limit_m
            has_variants |= is_dropped[point, other] or groups[point] >= 0
    prefixes = _list_prefixes(is_dropped)
    return EndpointRules(
        location.segment, segments, groups, is_dropped, prefixes, is_end, has_variants
    )


@compile_allocating
def _list_prefixes(is_dropped: Bools) -> Ints:
    """Return `EndpointRules.prefixes` by breadth-first search. No prefix repeats a point."""
    rows = [(point, -1, point, 1) for point in range(len(is_dropped))]
    parent = 0
    while parent < len(rows) and rows[parent][_LENGTH] <= _MAX_DROPPED_SEGMENTS:
        outermost, _, root, length = rows[parent]
        for point in range(len(is_dropped)):
            if is_dropped[point, outermost]:
                ancestor = parent
                while ancestor >= 0 and rows[ancestor][_POINT] != point:
                    ancestor = rows[ancestor][_PARENT]
                if ancestor < 0:
                    rows.append((point, parent, root, length + 1))
        parent += 1
    return np.array(rows)


@compile_kernel
def compute_key(variants: SnapVariants, segments: Indices) -> int:
    """Return a 64-bit hash of a walk's key, which its variants share."""
    core = _find_core(variants, segments)
    key = np.uint64(1)
    for step in range(core.first, core.last + 1):
        is_wildcard = (step == core.first and core.has_first_wildcard) or (
            step == core.last and core.has_last_wildcard
        )
        key = (key + np.uint64(_WILDCARD if is_wildcard else segments[step])) * _HASH_MULTIPLIER
        key = (key ^ key >> np.uint64(32)) + _HASH_MULTIPLIER
    return to_int64(key)


@compile_internal
def _find_core(variants: SnapVariants, segments: Indices) -> _Core:
    last = len(segments) - 1
    first = _skip_dropped_steps(variants.origin, segments, to_int64(0), last)
    last = _skip_dropped_steps(variants.destination, segments, last, first)
    has_first_wildcard = last > first and _is_wildcard(variants.origin, segments[first])
    has_other_segment = last - first > has_first_wildcard
    has_last_wildcard = has_other_segment and _is_wildcard(variants.destination, segments[last])
    return _Core(first, last, has_first_wildcard, has_last_wildcard)


@compile_internal
def _is_wildcard(rules: EndpointRules, segment: int) -> bool:
    point = find_index(rules.segment, segment)
    return bool(point >= 0 and rules.group[point] >= 0)


@compile_internal
def _skip_dropped_steps(rules: EndpointRules, segments: Indices, outer: int, inner: int) -> int:
    """Return the first step from `outer` towards `inner` that rule 1 does not drop."""
    direction = -1 if rules.is_end else 1
    step = outer
    while step != inner and abs(step - outer) < _MAX_DROPPED_SEGMENTS:
        next_segment = segments[step + direction]
        point = find_index(rules.segment, segments[step])
        next_point = find_index(rules.segment, next_segment)
        if min(point, next_point) < 0 or not rules.is_dropped[point, next_point]:
            break
        if find_index(segments[min(outer, step) : max(outer, step) + 1], next_segment) >= 0:
            break
        step += direction
    return step


@compile_kernel
def list_variants(model: KernelModel, variants: SnapVariants, segments: Indices) -> Routes:
    """Return all variants of a walk, itself included, with -1 for each illegal turn.

    The first step of each holds the state of its origin point, and not that state's segment.
    """
    origin, destination = variants
    key = compute_key(variants, segments)
    core = _find_core(variants, segments)
    prefixes = _select_prefixes(origin, segments[core.first], core.has_first_wildcard)
    suffixes = _select_prefixes(destination, segments[core.last], core.has_last_wildcard)
    variant_count = len(prefixes) * len(suffixes)
    steps = np.empty(variant_count * (len(segments) + 2 * _MAX_DROPPED_SEGMENTS), np.int32)
    offsets = np.zeros(variant_count + 1, np.int64)
    variant_count = 0
    for prefix in prefixes:
        for suffix in suffixes:
            # The roots of the prefix and the suffix are the first and the last step of the core.
            start = offsets[variant_count]
            core_start = start + origin.prefixes[prefix, _LENGTH] - 1
            stop = core_start + core.last - core.first + destination.prefixes[suffix, _LENGTH]
            for step in range(core.last - core.first):
                steps[core_start + step] = segments[core.first + step]
            _write_prefix(origin, prefix, steps, start)
            _write_prefix(destination, suffix, steps, stop - 1)
            if compute_key(variants, steps[start:stop]) == key:
                steps[start] = origin.state[origin.prefixes[prefix, _POINT]]
                variant_count += 1
                offsets[variant_count] = stop
    offsets = offsets[: variant_count + 1]
    steps = steps[: offsets[-1]]
    return Routes(offsets, steps, find_turns(model.roads.turns, offsets, steps))


@compile_allocating
def _select_prefixes(rules: EndpointRules, segment: int, is_wildcard: bool) -> list[int]:
    """Return the prefixes whose root is on `segment` or, for a wildcard, in its group."""
    point = find_index(rules.segment, segment)
    rows = []
    for row in range(len(rules.prefixes)):
        root = rules.prefixes[row, _ROOT]
        if root == point or (is_wildcard and rules.group[root] == rules.group[point]):
            rows.append(row)
    return rows


@compile_internal
def _write_prefix(rules: EndpointRules, row: int, steps: Indices, outer_step: int) -> None:
    """Write the segments of one prefix to `steps`, inwards from `outer_step`."""
    while row >= 0:
        steps[outer_step] = rules.segment[rules.prefixes[row, _POINT]]
        outer_step += -1 if rules.is_end else 1
        row = rules.prefixes[row, _PARENT]


@compile_allocating
def compute_max_gain(
    roads: Roads, rules: EndpointRules, turn_costs: Floats, point_costs: Floats
) -> float:
    """Return a bound on log(a route's weight / that of its best variant) at one endpoint.

    It is the maximum over the sets of prefixes that are variants if their walks continue in the
    same way: those of one root, and those of a group of wildcards before one next segment.
    """
    if not rules.has_variants:
        return 0.0
    point_count = len(rules.segment)
    log_sums = np.full(point_count, -math.inf)  # by root
    log_maxima = np.full(point_count, -math.inf)
    chain_costs = np.zeros(len(rules.prefixes))
    for row in range(len(rules.prefixes)):
        point = rules.prefixes[row, _POINT]
        parent = rules.prefixes[row, _PARENT]
        root = rules.prefixes[row, _ROOT]
        if parent >= 0:
            inner_segment = rules.segment[rules.prefixes[parent, _POINT]]
            turn_cost = _find_turn_cost(roads, rules, turn_costs, point, inner_segment)
            chain_costs[row] = chain_costs[parent] + turn_cost
        log_weight = -chain_costs[row] - point_costs[point]
        log_sums[root] = add_logs(log_sums[root], log_weight)
        log_maxima[root] = max(log_maxima[root], log_weight)

    max_gain = 0.0
    neighbors = roads.predecessors if rules.is_end else roads.successors
    for point, segment in enumerate(rules.segment):
        if log_maxima[point] > -math.inf:
            max_gain = max(max_gain, log_sums[point] - log_maxima[point])
        if rules.group[point] < 0:
            continue
        for neighbor in neighbors.segment[
            neighbors.offsets[segment] : neighbors.offsets[segment + 1]
        ]:
            next_point = find_index(rules.segment, neighbor)
            log_sum = log_max = -math.inf
            for root in range(point_count):
                is_dropped = next_point >= 0 and rules.is_dropped[root, next_point]
                if rules.group[root] == rules.group[point] and not is_dropped:
                    turn_cost = _find_turn_cost(roads, rules, turn_costs, root, neighbor)
                    log_sum = add_logs(log_sum, log_sums[root] - turn_cost)
                    log_max = max(log_max, log_maxima[root] - turn_cost)
            if log_max > -math.inf:
                max_gain = max(max_gain, log_sum - log_max)
    return max_gain


@compile_internal
def _find_turn_cost(
    roads: Roads, rules: EndpointRules, turn_costs: Floats, point: int, inner_segment: int
) -> float:
    """Return the cost of the turn between a point's segment and the next inwards, or infinity."""
    tail = inner_segment if rules.is_end else rules.segment[point]
    head = rules.segment[point] if rules.is_end else inner_segment
    for turn in range(roads.successors.offsets[tail], roads.successors.offsets[tail + 1]):
        if roads.successors.segment[turn] == head:
            return float(turn_costs[turn])
    return math.inf
