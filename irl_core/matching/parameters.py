"""The parameters of the HMM. Costs are negative log-probabilities, in nats."""

import math
from typing import NamedTuple

from irl_core.utils.jit import compile_internal

_MAX_SEARCH_RADIUS_M = 300.0


class MatcherParameters(NamedTuple):
    """The parameters of the matcher. A "sigma" is a multiple of the GPS noise.

    Attributes:
        degrees_of_freedom: Of the Student's t distribution of the noise.
        map_error_m: The noise above which the degrees of freedom grow in proportion.
        min_search_radius_m: The minimum radius of the candidate search.
        search_radius_sigmas: The radius of the candidate search, if that is larger.
        beam_width: A hypothesis that costs this much more than the best is pruned.
        skip_penalty: The cost of ignoring an observation that has candidates.
        break_penalty: The cost of ending a piece and starting another.
        free_circuity: A transition is free up to this multiple of the straight-line distance.
        max_direct_speed_penalty: The cap on the speed penalty within `free_circuity`.
        free_speed_ratio: There is no speed penalty up to this multiple of the speed limit.
        speed_penalty_weight: The scale of the penalty for needing more than the elapsed time.
        heading_weight: The scale of the cost of a heading that differs from the road's.
        stationary_sigmas: Fixes within this distance are merged, as one stationary vehicle.
        merge_speed_mps: Fixes within `noise / merge_speed_mps` seconds are merged.
        min_noise_m: The minimum noise, because roads have width and maps have errors.
        tunnel_penalty: The emission cost of a fix deep in a tunnel, which blocks GPS signals.
        mid_block_penalty: What a U-turn in mid-block costs more than one at the segment's end.
        banned_turn_penalty: What a banned turn costs more than driving for the elapsed time.
    """

    degrees_of_freedom: float = 6.0
    map_error_m: float = 10.0
    min_search_radius_m: float = 50.0
    search_radius_sigmas: float = 4.0
    beam_width: float = 8.0
    skip_penalty: float = 13.0
    break_penalty: float = 26.0
    free_circuity: float = 1.5
    max_direct_speed_penalty: float = 4.0
    free_speed_ratio: float = 1.4
    speed_penalty_weight: float = 4.0
    heading_weight: float = 3.0
    stationary_sigmas: float = 1.5
    merge_speed_mps: float = 6.0
    min_noise_m: float = 5.0
    tunnel_penalty: float = 2.5
    mid_block_penalty: float = 3.0
    banned_turn_penalty: float = 7.0


@compile_internal
def compute_distance_cost(
    parameters: MatcherParameters, distance_m: float, noise_m: float
) -> float:
    """Return the Student's t emission cost of a fix that is `distance_m` from the vehicle."""
    # The heavy tail mostly models map errors, which matter less as the noise grows.
    degrees = parameters.degrees_of_freedom * max(1.0, noise_m / parameters.map_error_m)
    return (degrees + 1) / 2 * math.log(1 + (distance_m / noise_m) ** 2 / degrees)


@compile_internal
def compute_search_radius(parameters: MatcherParameters, noise_m: float) -> float:
    """Return the radius of the candidate search, in metres."""
    radius_m = min(parameters.search_radius_sigmas * noise_m, _MAX_SEARCH_RADIUS_M)
    return max(parameters.min_search_radius_m, radius_m)
