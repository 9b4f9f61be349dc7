"""What maps, reports and exports show of each segment."""

from typing import NamedTuple

import numpy as np

from irl_core.models.route_choice.context_classes import RouteChoice
from irl_core.utils.arrays import Array, Ints, sum_by_group

_TRIP_BANDS = np.append(0, 4 ** np.arange(1, 15))


class SegmentStatistics(NamedTuple):
    """Arrays with a value for each segment."""

    trip_band: Array  # a lower bound on the number of trips that drove it: 0, 4, 16, 64, ...
    preference_offset: Array  # nats by which it is cheaper than its features predict


def compute_segment_statistics(choice: RouteChoice, trip_counts: Ints) -> SegmentStatistics:
    """Return the statistics, given how many trips drove each segment after the privacy filter.

    A segment's preference is minus the sum of its offset and the mean offset of the turns into it,
    weighted by the trips that could take each. It is 0 if no trip drove it or could turn into it.
    """
    network = choice.network
    parameters = choice.classes[0].parameters
    approaching_counts = trip_counts[network.turn_from_segment]

    def sum_entering_turns(values: Array) -> Array:
        return sum_by_group(network.turn_segment, values, network.segment_count)

    approaching_totals = sum_entering_turns(approaching_counts)
    turn_offset_totals = sum_entering_turns(approaching_counts * parameters.turn_offsets)
    offsets = parameters.segment_offsets + turn_offset_totals / np.maximum(approaching_totals, 1)
    has_evidence = np.where(offsets < 0, trip_counts > 0, approaching_totals > 0)
    return SegmentStatistics(
        _TRIP_BANDS[_TRIP_BANDS.searchsorted(trip_counts, "right") - 1].astype(np.int32),
        np.where(has_evidence, -offsets, 0).astype(np.float32),
    )
