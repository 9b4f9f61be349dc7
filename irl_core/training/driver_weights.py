"""A cap on one driver's influence on the route choice of the whole fleet.

This is a modelling rule, not a privacy rule: a van that takes the same odd route every day is one
opinion, not a hundred.
"""

import numpy as np

from irl_core.network.network import Network
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import Array, Floats, Ints
from irl_core.utils.hashing import hash_rows

_ZONE_SIZE_M = 400.0
_MIN_CAP = 2  # trips between two zones that no other driver connects
_MIN_CAP_FRACTION = 0.05  # of all trips, which a driver may have whatever the others do


def compute_trip_weights(network: Network, trips: Demonstrations) -> Floats:
    """Return a weight from 0 to 1 for each trip.

    No driver weighs more than the second busiest, between any two zones or overall. Trips without
    a driver id are not capped, and neither is a fleet of one driver.
    """
    od_keys = hash_rows(
        _compute_zone_keys(network, trips.first_segments),
        _compute_zone_keys(network, trips.last_segments),
    )
    weights = _cap_weights(np.ones(trips.trip_count), od_keys, trips.driver, _MIN_CAP)
    min_overall_cap = max(_MIN_CAP_FRACTION * trips.trip_count, _MIN_CAP)
    return _cap_weights(weights, np.zeros_like(od_keys), trips.driver, min_overall_cap)


def _compute_zone_keys(network: Network, segments: Array) -> Ints:
    return hash_rows(*((axis[segments] // _ZONE_SIZE_M).astype(int) for axis in network.midpoints))


def _cap_weights(weights: Floats, groups: Ints, drivers: Ints, min_cap: float) -> Floats:
    """Scale each driver's total in a group down to the second highest, or to `min_cap`."""
    if len(np.unique(drivers)) <= 1:
        return weights
    _, first_trips, trip_pair = np.unique(
        hash_rows(groups, drivers), return_index=True, return_inverse=True
    )
    pair_totals = np.bincount(trip_pair, weights)
    pair_group = np.unique(groups[first_trips], return_inverse=True)[1]
    order = np.lexsort((-pair_totals, pair_group))
    lower_pairs = order[1:][np.diff(pair_group[order]) == 0]  # all but each group's highest
    group_caps = np.full(len(first_trips), float(min_cap))
    np.maximum.at(group_caps, pair_group[lower_pairs], pair_totals[lower_pairs])
    factors = np.minimum(group_caps[pair_group] / pair_totals, 1)[trip_pair]
    return np.where(drivers != 0, weights * factors, weights)
