"""Where trips end given a condition, such as a segment that they passed or the hour of the day."""

import math
from typing import NamedTuple

import numpy as np

from irl_core.utils.arrays import Array, Floats, Indices, Ints, sum_by_group
from irl_core.utils.compiled import bisect_left, to_int64
from irl_core.utils.jit import compile_allocating

_PRIOR_TRIP_COUNT = 10.0  # the unconditional distribution counts as this many trips


class ConditionalCounts(NamedTuple):
    """`trip_count[i]` trips with the condition `key[i]` ended in `zone[i]`. Sorted by key."""

    key: Ints
    zone: Indices  # a value of `Cells.zones`, on any level
    trip_count: Indices


class Zones(NamedTuple):
    """The zones of all levels."""

    of_cells: Indices  # `Cells.zones`
    probability: Floats  # a result of `compute_zone_probabilities`


def count_conditional_ends(keys: Array, zones: Array, weights: Floats) -> ConditionalCounts:
    """Sum the weights of the trip ends for each key and zone. Ends of weight 0 are left out."""
    has_weight = weights > 0
    distinct_keys, key_indices = np.unique(keys[has_weight], return_inverse=True)
    zone_count = int(zones.max(initial=0)) + 1
    groups, end_group = np.unique(key_indices * zone_count + zones[has_weight], return_inverse=True)
    return ConditionalCounts(
        distinct_keys[groups // zone_count].astype(np.int64),
        (groups % zone_count).astype(np.int32),
        np.rint(sum_by_group(end_group, weights[has_weight], len(groups))).astype(np.int32),
    )


def compute_zone_probabilities(zones: Indices, cell_probabilities: Floats) -> Floats:
    """Return the probability of each zone, on all levels of `zones`."""
    return sum_by_group(
        zones.ravel(), np.tile(cell_probabilities, len(zones)), int(zones.max()) + 1
    )


@compile_allocating
def fill_log_lifts(
    counts: ConditionalCounts, zones: Zones, keys: Ints, cells: Indices, log_lifts: Array
) -> None:
    """Write log(P(cell | keys) / P(cell)) for `cells`, unless it is 0. They are padded with -1.

    With n[z] the trips that have one of `keys` and count in zone z, and a prior count a:
    lift = (a + sum of n[z] / P(z) over the cell's zones) / (a + sum of n[z] over all zones).
    """
    zone_lifts = np.zeros(len(zones.probability))
    total_count = _PRIOR_TRIP_COUNT
    for key in keys:
        index = bisect_left(counts.key, key, to_int64(0), len(counts.key))
        while index < len(counts.key) and counts.key[index] == key:
            zone = counts.zone[index]
            zone_lifts[zone] += counts.trip_count[index] / zones.probability[zone]
            total_count += counts.trip_count[index]
            index += 1
    if total_count == _PRIOR_TRIP_COUNT:  # no trip has these keys
        return
    for column in range(len(cells)):
        if cells[column] < 0:
            break
        numerator = _PRIOR_TRIP_COUNT
        for level in range(len(zones.of_cells)):
            numerator += zone_lifts[np.uint32(zones.of_cells[level, np.uint32(cells[column])])]
        log_lifts[column] = math.log(np.float32(numerator / total_count))
