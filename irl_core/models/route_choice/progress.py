"""The detour score of trips in progress, from running totals of a fixed size."""

from typing import NamedTuple

import numpy as np

from irl_core.models.route_choice.anomaly import compute_anomaly_score
from irl_core.models.route_choice.detours import DetourCalibrator
from irl_core.models.route_choice.kernel_model import (
    MAIN_COMPONENT,
    MAX_PRODUCT,
    SUM_PRODUCT,
    KernelModel,
    get_kernel_model,
    get_values,
)
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.route_choice.pair_ends import get_location
from irl_core.models.route_choice.route_comparison import measure_shortest_walk
from irl_core.models.route_choice.snapping import SnappedLocations
from irl_core.models.route_choice.trip_scoring import build_target_ends
from irl_core.solver import read_state_value, solve_values
from irl_core.utils.arrays import Array, Floats, Ints
from irl_core.utils.cancellation import check_cancellation
from irl_core.utils.jit import compile_kernel

_TRIPS_PER_CHUNK = 16  # a few milliseconds of work


class ToGo(NamedTuple):
    """What lies between the ends of some states and their targets, in the main component."""

    log_z: Floats  # −inf if the target is unreachable
    cost: Floats  # of the least-cost walk, with the whole of its last segment
    length_m: Floats  # of the same walk


def measure_to_go(
    model: RouteModel, origin_states: Array, current_states: Array, targets: SnappedLocations
) -> tuple[ToGo, ToGo]:
    """Return the values from each trip's origin, and from its current state, to its target."""
    kernel_model = get_kernel_model(model)
    states = np.column_stack([origin_states, current_states]).astype(np.int64)
    rows = np.empty((*states.shape, len(ToGo._fields)))
    for start in range(0, len(states), _TRIPS_PER_CHUNK):
        check_cancellation()
        stop = start + _TRIPS_PER_CHUNK
        chunk_targets = targets.get_range(start, stop)
        _fill_values(kernel_model, states[start:stop], chunk_targets, rows[start:stop])
    return ToGo._make(rows[:, 0].T.copy()), ToGo._make(rows[:, 1].T.copy())


def score_progress(
    calibrator: DetourCalibrator,
    origin: ToGo,
    current: ToGo,
    driven_cost: Floats,
    driven_length_m: Floats,
) -> Floats:
    """Return the detour score of each trip with a known, reachable destination and no stops.

    `driven_cost` and `driven_length_m` are sums over the steps after the origin's: of the main
    component's turn costs, and of the lengths of the segments entered.
    """
    best_cost = origin.cost - current.cost
    progress_m = origin.length_m - current.length_m
    log_z_ratio = origin.log_z - current.log_z
    best_length_m = np.maximum(progress_m, 0)
    extra_length_m = driven_length_m - progress_m
    columns = driven_cost + log_z_ratio, best_cost + log_z_ratio, extra_length_m, best_length_m
    scores = [compute_anomaly_score(*row) for row in np.transpose(columns).tolist()]
    return calibrator.compute_detour_scores(np.array(scores), best_length_m, extra_length_m)


@compile_kernel
def _fill_values(model: KernelModel, states: Ints, targets: SnappedLocations, rows: Floats) -> None:
    """Write the `ToGo` fields of `states[i, j]` to `rows[i, j]`, by two solves for each `i`."""
    for index in range(len(states)):
        ends = build_target_ends(model, get_location(targets, index))
        sums = get_values(model, MAIN_COMPONENT, SUM_PRODUCT, ends)
        solve_values(sums)
        for column in range(states.shape[1]):
            rows[index, column, 0] = read_state_value(sums, states[index, column])
        maxima = get_values(model, MAIN_COMPONENT, MAX_PRODUCT, ends)
        solve_values(maxima)
        for column in range(states.shape[1]):
            _, totals = measure_shortest_walk(model.roads, maxima, states[index, column])
            rows[index, column, 1] = totals.cost
            rows[index, column, 2] = totals.length_m
