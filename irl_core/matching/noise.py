"""The estimate of one trip's GPS noise, from the residuals of its match."""

from irl_core.matching.parameters import MatcherParameters
from irl_core.matching.results import Status
from irl_core.utils.arrays import Array
from irl_core.utils.jit import compile_internal

MAX_NOISE_ITERATIONS = 4
OFF_ROAD_NOISE_M = 75.0  # wide enough to match a vehicle in a depot or a car park

_NOISE_PRIOR_WEIGHT = 3.0  # the fleet's noise has the weight of this many fixes of a trip
_MAX_NOISE_M = 80.0
_NOISE_PER_MEAN_RESIDUAL = 1.3  # about sqrt(pi / 2), the ratio for a half-normal distribution


@compile_internal
def sum_residuals(fixes: Array, noise_m: float) -> tuple[float, float]:
    """Return the sum of the noise that each of `fixes` near a road implies, and their count.

    Residuals are capped, so that a few far fixes cannot dominate.
    """
    max_residual_m = 3 * noise_m
    total_m = count = 0.0
    for fix in fixes:
        if fix.status == Status.MATCHED.value:
            total_m += _NOISE_PER_MEAN_RESIDUAL * min(fix.distance, max_residual_m)
            count += 1
        elif fix.status == Status.OFF_ROUTE.value:
            total_m += max_residual_m
            count += 1
    return total_m, count


@compile_internal
def estimate_trip_noise(
    parameters: MatcherParameters, total_m: float, count: float, fleet_noise_m: float
) -> float:
    """Return the mean of a result of `sum_residuals`, with `fleet_noise_m` as the prior."""
    mean_m = (_NOISE_PRIOR_WEIGHT * fleet_noise_m + total_m) / (_NOISE_PRIOR_WEIGHT + count)
    return float(min(max(mean_m, parameters.min_noise_m), _MAX_NOISE_M))


@compile_internal
def is_noise_consistent(assumed_m: float, estimated_m: float) -> bool:
    """Return whether a match that assumed one noise can stand, given the estimate from it."""
    return 0.6 * assumed_m < estimated_m < 1.4 * assumed_m
