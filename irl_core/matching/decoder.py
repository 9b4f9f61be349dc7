"""The kernel that decodes a batch of trips, estimating each trip's GPS noise as it does."""

from irl_core.matching.backtrace import TripWorkspace, rank_final_positions, run_backward_pass
from irl_core.matching.graph import SearchGraph
from irl_core.matching.lattice import Lattice
from irl_core.matching.noise import (
    MAX_NOISE_ITERATIONS,
    estimate_trip_noise,
    is_noise_consistent,
    sum_residuals,
)
from irl_core.matching.observations import Trace, build_observations, mark_outliers
from irl_core.matching.parameters import MatcherParameters, compute_search_radius
from irl_core.matching.results import Matches
from irl_core.matching.viterbi import SETTLE_BUDGET_PER_TRIP, reset_lattice, run_forward_pass
from irl_core.utils.arrays import Ints
from irl_core.utils.compiled import to_int64
from irl_core.utils.jit import compile_internal, compile_kernel


@compile_kernel
def decode_trips(
    graph: SearchGraph,
    parameters: MatcherParameters,
    lattice: Lattice,
    workspace: TripWorkspace,
    traces: Trace,
    fix_offsets: Ints,
    fleet_noise_m: float,
    output: Matches,
) -> tuple[int, int]:
    """Fill `output` with the Viterbi path of each trip. `fix_offsets` starts at 0.

    A trip is decoded again while its residuals contradict the assumed noise (Viterbi training).
    Returns the piece count and the state count, or (-1, -1) if a buffer is too short.
    """
    piece_count = state_count = 0
    for trip_index in range(len(fix_offsets) - 1):
        start, stop = fix_offsets[trip_index], fix_offsets[trip_index + 1]
        trace = Trace(
            traces.x[start:stop],
            traces.y[start:stop],
            traces.time[start:stop],
            traces.accuracy[start:stop],
            traces.heading[start:stop],
        )
        trip_output = Matches(
            output.trips[trip_index:],
            output.fixes[start:stop],
            output.pieces[piece_count:],
            output.states[state_count:],
            output.current[trip_index:],
        )
        trip = output.trips[trip_index]
        trip.fixes = stop - start
        noise_m = fleet_noise_m
        trip_state_count = 0
        for _ in range(MAX_NOISE_ITERATIONS):
            trip_state_count = _decode_trip(
                graph, parameters, lattice, workspace, trace, noise_m, trip_output
            )
            if trip_state_count < 0:
                return -1, -1
            total_m, count = sum_residuals(trip_output.fixes, noise_m)
            trip.noise = estimate_trip_noise(parameters, total_m, count, fleet_noise_m)
            if is_noise_consistent(noise_m, trip.noise):
                break
            noise_m = trip.noise
        piece_count += trip.pieces
        state_count += trip_state_count
    return piece_count, state_count


@compile_internal
def _decode_trip(
    graph: SearchGraph,
    parameters: MatcherParameters,
    lattice: Lattice,
    workspace: TripWorkspace,
    trace: Trace,
    noise_m: float,
    output: Matches,
) -> int:
    """Write one trip to the start of `output`. Returns its state count, or -1 on overflow."""
    mark_outliers(trace, noise_m, output.fixes)
    observation_count = build_observations(
        parameters, trace, noise_m, output.fixes, workspace.observations, to_int64(0)
    )
    observations = workspace.observations[:observation_count]
    reset_lattice(lattice)
    lattice.counters[0].settle_budget = SETTLE_BUDGET_PER_TRIP
    index_range = to_int64(0), observation_count
    if not run_forward_pass(graph, parameters, lattice, observations, index_range, output.fixes):
        return -1
    best_index = rank_final_positions(lattice, output.current[0])
    radius_m = compute_search_radius(parameters, noise_m)
    return run_backward_pass(graph, lattice, workspace, best_index, trace, radius_m, output)
