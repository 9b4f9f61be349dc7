"""Conversion of a trip's fixes to the HMM's observations: outlier removal and merging."""

import math
from typing import NamedTuple

import numpy as np

from irl_core.matching.parameters import MatcherParameters
from irl_core.matching.results import Status
from irl_core.utils.arrays import Array, Floats
from irl_core.utils.jit import compile_internal

_MAX_SPEED_MPS = 55.0
_HAIRPIN_SPEED_MPS = 10.0
_MAX_DECELERATION_MPS2 = 3.0
_MIN_UNTIMED_SPIKE_M = 1000.0  # the shortest spike that is an outlier in a trace without times
_MAX_OUTLIER_RUN = 3  # consecutive fixes
_UNTIMED_SPEED_MPS = 6.0  # assumed in a trace without times
_MAX_STEP_M = 1e6  # keeps cumulative distances precise after a fix that cannot be projected

# One or more consecutive fixes, merged.
OBSERVATION_DTYPE = np.dtype(
    [
        ("x", "f8"),
        ("y", "f8"),
        ("noise_m", "f8"),
        ("heading_east", "f8"),  # a unit vector, or zero if the heading is unknown
        ("heading_north", "f8"),
        ("start_time", "f8"),  # of its first fix
        ("end_time", "f8"),  # of its last fix
        ("trace_distance_m", "f8"),  # cumulative, along the observations
        ("off_road_distance_m", "f8"),  # the part of that between observations with no candidate
        ("first_fix", "i4"),
        ("last_fix", "i4"),  # inclusive
        ("has_candidates", "?"),
    ],
    align=True,
)


class Trace(NamedTuple):
    """Fixes in projected metres. Time, accuracy and heading are as in `Fixes`, and may be NaN."""

    x: Floats
    y: Floats
    time: Floats
    accuracy: Floats
    heading: Floats


@compile_internal
def compute_norm(dx: float, dy: float) -> float:
    """Return the Euclidean norm, without the cost of `math.hypot`'s overflow protection."""
    return math.sqrt(dx * dx + dy * dy)


@compile_internal
def estimate_interval(start_time: float, end_time: float, distance_m: float) -> float:
    """Return the elapsed seconds, or a high estimate if the times are missing or do not advance."""
    if end_time > start_time:
        return end_time - start_time
    return 30 + 2 * distance_m / _UNTIMED_SPEED_MPS


@compile_internal
def _compute_distance(trace: Trace, from_fix: int, to_fix: int) -> float:
    return compute_norm(trace.x[from_fix] - trace.x[to_fix], trace.y[from_fix] - trace.y[to_fix])


@compile_internal
def _exceeds_max_speed(trace: Trace, from_fix: int, to_fix: int, noise_m: float) -> bool:
    """Return False also if the times are missing or do not advance."""
    interval_s = trace.time[to_fix] - trace.time[from_fix]
    max_distance_m = _MAX_SPEED_MPS * max(interval_s, 1.0) + 6 * noise_m
    return bool(interval_s > 0 and _compute_distance(trace, from_fix, to_fix) > max_distance_m)


@compile_internal
def _is_spike(trace: Trace, from_fix: int, to_fix: int, noise_m: float) -> bool:
    """Return whether the fixes between two others are too far out for a U-turn to explain them."""
    outbound_m = _compute_distance(trace, from_fix, from_fix + 1)
    inbound_m = _compute_distance(trace, to_fix - 1, to_fix)
    base_m = _compute_distance(trace, from_fix, to_fix)
    if not base_m < 0.4 * (outbound_m + inbound_m):
        return False
    one_way_s = (trace.time[to_fix] - trace.time[from_fix]) / 2
    if not one_way_s > 0:
        return bool(min(outbound_m, inbound_m) > max(_MIN_UNTIMED_SPIKE_M, 5 * base_m))
    mean_speed_mps = min(
        _HAIRPIN_SPEED_MPS + _MAX_DECELERATION_MPS2 * one_way_s / 2, 0.6 * _MAX_SPEED_MPS
    )
    return bool(min(outbound_m, inbound_m) > mean_speed_mps * one_way_s + 6 * noise_m)


@compile_internal
def _find_next_inlier(trace: Trace, inlier: int, noise_m: float) -> int:
    """Return the fix after the run of outliers, possibly empty, that follows the fix `inlier`."""
    next_inlier = inlier + 1
    jumps_away = _exceeds_max_speed(trace, inlier, inlier + 1, noise_m)
    for fix_index in range(min(inlier + 1 + _MAX_OUTLIER_RUN, len(trace.x) - 1), inlier + 1, -1):
        jumps_back = (
            jumps_away
            and _exceeds_max_speed(trace, fix_index - 1, fix_index, noise_m)
            and not _exceeds_max_speed(trace, inlier, fix_index, noise_m)
        )
        if jumps_back or _is_spike(trace, inlier, fix_index, noise_m):
            next_inlier = fix_index
    return next_inlier


@compile_internal
def mark_outliers(trace: Trace, noise_m: float, fixes: Array) -> None:
    """Reset the records `fixes` to NO_ROAD, and mark outliers as WILD.

    An outlier is in a short run that jumps away from the trace and back, or is a first or last fix
    that is too far from its neighbour.
    """
    fix_count = len(fixes)
    for fix in fixes:
        fix.status = Status.NO_ROAD.value
        fix.step = -1
        fix.offset_m = fix.distance = math.nan
    inlier = 0
    while inlier < fix_count - 1:
        next_inlier = _find_next_inlier(trace, inlier, noise_m)
        for outlier in range(inlier + 1, next_inlier):
            fixes[outlier].status = Status.WILD.value
        is_adjacent = next_inlier == inlier + 1
        if is_adjacent and fix_count > 3 and _exceeds_max_speed(trace, inlier, inlier + 1, noise_m):
            # Only a single end fix: several that agree may follow a gap that the times omit.
            if inlier == 0:
                fixes[0].status = Status.WILD.value
            elif next_inlier == fix_count - 1:
                fixes[next_inlier].status = Status.WILD.value
        inlier = next_inlier


@compile_internal
def _has_valid_headings(trace: Trace, noise_m: float) -> bool:
    """Return whether the headings follow the movement. Devices with no compass write 0."""
    cosine_sum = 0.0
    move_count = 0
    anchor = 0
    for index in range(1, len(trace.x)):
        if not math.isfinite(trace.heading[index]):
            continue
        if 4 * noise_m < _compute_distance(trace, anchor, index) < math.inf:
            course = math.atan2(trace.x[index] - trace.x[anchor], trace.y[index] - trace.y[anchor])
            cosine_sum += math.cos(course - math.radians(trace.heading[index]))
            move_count += 1
            anchor = index
    has_variation = False
    for index in range(1, len(trace.x)):
        has_variation |= abs(trace.heading[index] - trace.heading[index - 1]) > 0
    return (has_variation or move_count < 3) and cosine_sum >= 0.4 * move_count


@compile_internal
def build_observations(
    parameters: MatcherParameters,
    trace: Trace,
    noise_m: float,
    fixes: Array,
    observations: Array,
    observation_count: int,
) -> int:
    """Merge inliers that are close in time or space, and return the new `observation_count`.

    The results are appended to `observations[:observation_count]`.
    """
    use_headings = _has_valid_headings(trace, noise_m)
    fix_index = 0
    while fix_index < len(fixes):
        if fixes[fix_index].status == Status.WILD.value:
            fix_index += 1
            continue
        observation = observations[observation_count]
        _merge_fixes(parameters, trace, noise_m, fixes, fix_index, observation)
        observation.heading_east = observation.heading_north = 0.0
        observation.trace_distance_m = observation.off_road_distance_m = 0.0
        heading = math.radians(trace.heading[(observation.first_fix + observation.last_fix) // 2])
        if use_headings and math.isfinite(heading):
            observation.heading_east = math.sin(heading)
            observation.heading_north = math.cos(heading)
        if observation_count:
            previous = observations[observation_count - 1]
            step_m = compute_norm(observation.x - previous.x, observation.y - previous.y)
            capped_step_m = step_m if step_m < _MAX_STEP_M else _MAX_STEP_M
            observation.trace_distance_m = previous.trace_distance_m + capped_step_m
            if step_m < 2 * noise_m:  # a stationary vehicle's heading drifts
                observation.heading_east = observation.heading_north = 0.0
        observation_count += 1
        fix_index = observation.last_fix + 1
    return observation_count


@compile_internal
def _merge_fixes(
    parameters: MatcherParameters,
    trace: Trace,
    noise_m: float,
    fixes: Array,
    first_fix: int,
    observation: np.record,
) -> None:
    """Set `observation` to the precision-weighted mean of a run of fixes from `first_fix`.

    The trip's first and last fixes merge only with stationary fixes, so its ends do not move.
    """
    x, y = trace.x[first_fix], trace.y[first_fix]
    precision = 0.0
    min_fix_noise_m = math.inf
    last_fix = first_fix
    for index in range(first_fix, len(fixes)):
        if fixes[index].status == Status.WILD.value:
            continue
        # A device's accuracy is the radius that holds about two thirds of its fixes.
        accuracy_m = trace.accuracy[index]
        fix_noise_m = max(noise_m, accuracy_m / 1.5) if accuracy_m > 0 else noise_m
        if index > first_fix:
            distance_m = compute_norm(trace.x[index] - x, trace.y[index] - y)
            elapsed_s = trace.time[index] - trace.time[first_fix]
            is_stationary = distance_m <= parameters.stationary_sigmas * noise_m
            is_oversampled = (
                0 < elapsed_s <= noise_m / parameters.merge_speed_mps
                and first_fix > 0
                and index < len(fixes) - 1
                and distance_m < 8 * noise_m
            )
            if not (is_oversampled or is_stationary):
                break
        precision += fix_noise_m**-2
        x += (trace.x[index] - x) * fix_noise_m**-2 / precision
        y += (trace.y[index] - y) * fix_noise_m**-2 / precision
        last_fix = index
        min_fix_noise_m = min(min_fix_noise_m, fix_noise_m)
    observation.x, observation.y = x, y
    observation.first_fix = first_fix
    observation.last_fix = last_fix
    observation.start_time = trace.time[first_fix]
    observation.end_time = trace.time[last_fix]
    # Errors close in time are correlated, so averaging removes only part of them.
    observation.noise_m = max(precision**-0.5, 0.6 * min_fix_noise_m, parameters.min_noise_m)
