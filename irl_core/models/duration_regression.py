"""A log-linear regression of a trip's duration on its route's driving time, its ends and its time.

A sum of segment times misses what belongs to the trip as a whole: boarding and parking, and the
drivers who do not take the most probable route.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from irl_core.trips.context import HOURS_OF_WEEK, MINUTES_PER_WEEK, TripContext
from irl_core.utils.arrays import Array, Floats, Ints
from irl_core.utils.jit import compile_internal

LOG_SHIFT_S = 30.0  # added to a time before its logarithm is taken
_LOG_SHIFT_M = 100.0  # the same for a length
_REFERENCE_S = 400.0  # the logarithms are centred on a typical urban trip
_REFERENCE_M = 3000.0
SLOT_MINUTES = 20
_BLOCK_HOURS = 3
# Each count is also the index that stands for an unknown departure.
SLOT_COUNT = MINUTES_PER_WEEK // SLOT_MINUTES
BLOCK_COUNT = HOURS_OF_WEEK // _BLOCK_HOURS


class DepartureIndices(NamedTuple):
    """Departure times as indices into the tables of a `DurationRegression`."""

    slot: Ints  # 20 minutes of the week
    block: Ints  # 3 hours of a weekday or of a weekend day

    @classmethod
    def from_contexts(cls, contexts: Sequence[TripContext]) -> DepartureIndices:
        """Return one slot and one block for each of `contexts`."""
        slots = np.array(list(map(get_slot, contexts)), np.int64)
        return cls(slots, np.array(list(map(get_block, contexts)), np.int64))


def get_slot(context: TripContext) -> int:
    """Return the index of the departure's 20 minutes of the week."""
    return SLOT_COUNT if context.minute_of_week is None else context.minute_of_week // SLOT_MINUTES


def get_block(context: TripContext) -> int:
    """Return the index of the departure's 3 hours of a weekday or of a weekend day."""
    return BLOCK_COUNT if context.hour is None else context.hour_of_week // _BLOCK_HOURS


def compute_size_features(driving_s: Any, length_m: Any) -> tuple[Any, Any]:
    """Return the centred logarithms of driving times and lengths: numbers or arrays."""
    return (
        np.log((driving_s + LOG_SHIFT_S) / _REFERENCE_S),
        np.log((length_m + _LOG_SHIFT_M) / _REFERENCE_M),
    )


_compute_route_features = compile_internal(compute_size_features)


class DurationRegression(NamedTuple):
    """The terms of log(median duration / driving time).

    The coefficient of the driving time is above -1, and that of the length is not negative. So
    between the same ends, a route that is longer and slower never has the shorter duration.
    """

    coefficients: Floats  # the intercept, and one for each of `compute_size_features`
    slot_effects: Array  # shape (SLOT_COUNT + 1,)
    origin_effects: Array  # for each segment
    destination_effects: Array  # for each segment
    segment_zone: Array  # for each segment; zone 0 has no effects
    zone_pair_effects: Array  # shape (origin zones, destination zones)
    origin_block_effects: Array  # shape (zones, BLOCK_COUNT + 1)
    destination_block_effects: Array  # the same shape


@compile_internal
def predict_median(
    regression: DurationRegression,
    departure: tuple[int, int],
    totals: tuple[float, float],
    end_segments: tuple[int, int],
) -> float:
    """Return a route's median duration in seconds.

    Args:
        regression: The fitted terms.
        departure: The slot and the block.
        totals: The driving time in seconds, and the length in metres.
        end_segments: The first and the last segment.
    """
    slot, block = departure
    driving_s, length_m = totals
    origin, destination = end_segments
    log_time, log_length = _compute_route_features(driving_s, length_m)
    origin_zone = regression.segment_zone[origin]
    destination_zone = regression.segment_zone[destination]
    log_ratio = (
        regression.coefficients[0]
        + regression.coefficients[1] * log_time
        + regression.coefficients[2] * log_length
        + regression.slot_effects[slot]
        + regression.origin_effects[origin]
        + regression.destination_effects[destination]
        + regression.zone_pair_effects[origin_zone, destination_zone]
        + regression.origin_block_effects[origin_zone, block]
        + regression.destination_block_effects[destination_zone, block]
    )
    return driving_s * math.exp(log_ratio)
