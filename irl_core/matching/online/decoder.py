"""The online matcher's kernel: the Viterbi algorithm, resumed from each vehicle's saved beam."""

from irl_core.matching.backtrace import rank_final_positions, run_backward_pass
from irl_core.matching.lattice import Lattice
from irl_core.matching.matcher import Matcher, allocate_matches
from irl_core.matching.noise import (
    MAX_NOISE_ITERATIONS,
    estimate_trip_noise,
    is_noise_consistent,
    sum_residuals,
)
from irl_core.matching.observations import Trace, build_observations, mark_outliers
from irl_core.matching.online.checkpoint import (
    CHECKPOINT_INDEX,
    Decoding,
    OnlineWorkspace,
    assign_final_costs,
    restore_beam,
    save_beam,
    take_snapshot,
    trace_route,
)
from irl_core.matching.online.route_summary import RouteMeasures
from irl_core.matching.online.state import CurrentMatches, Tracks
from irl_core.matching.online.window import (
    MAX_NEW_FIXES,
    MAX_WINDOW_FIXES,
    append_fixes,
    count_committed,
    load_window,
    save_pending_fixes,
)
from irl_core.matching.parameters import MatcherParameters, compute_search_radius
from irl_core.matching.results import Matches, Status
from irl_core.matching.viterbi import SETTLE_BUDGET_PER_TRIP, run_forward_pass
from irl_core.utils.arrays import Array, Ints
from irl_core.utils.cancellation import check_cancellation
from irl_core.utils.jit import compile_internal, compile_kernel

_STATES_PER_CALL = 50_000  # settled between two checks for cancellation


def advance_tracks(
    matcher: Matcher,
    measures: RouteMeasures,
    tracks: Tracks,
    new_fixes: Array,
    fix_offsets: Ints,
    noise_m: float,
) -> tuple[Tracks, CurrentMatches]:
    """Return the vehicles' next states and their matches, computed in the calling thread.

    Args:
        matcher: The map, and the parameters of the HMM.
        measures: What the routes' summaries sum.
        tracks: The states so far, which are not modified. Their counts and states must be valid,
            and each vehicle must have a pending or a new fix.
        new_fixes: `PENDING_FIX_DTYPE` records.
        fix_offsets: Vehicle `i` has `new_fixes[fix_offsets[i]:fix_offsets[i + 1]]`.
        noise_m: The fleet's GPS noise, which is the prior for each trip's estimate.
    """

    def decode(lattice: Lattice, capacity_per_fix: int) -> tuple[Tracks, CurrentMatches] | None:
        workspace = OnlineWorkspace.allocate(
            allocate_matches(1, MAX_WINDOW_FIXES, capacity_per_fix)
        )
        next_tracks = Tracks._make(array.copy() for array in tracks)
        output = CurrentMatches.allocate(len(tracks.headers))
        decoding = Decoding(matcher.graph, measures, lattice, workspace, next_tracks)
        vehicle = 0
        while 0 <= vehicle < len(tracks.headers):
            check_cancellation()
            vehicle = _decode_tracks(
                decoding, matcher.parameters, new_fixes, fix_offsets, vehicle, noise_m, output
            )
        return None if vehicle < 0 else (next_tracks, output)

    fix_count = len(new_fixes) + int(tracks.headers["pending_count"].sum())
    return matcher.run_decoder(decode, fix_count, MAX_WINDOW_FIXES)


@compile_kernel
def _decode_tracks(
    decoding: Decoding,
    parameters: MatcherParameters,
    new_fixes: Array,
    fix_offsets: Ints,
    first_vehicle: int,
    fleet_noise_m: float,
    output: CurrentMatches,
) -> int:
    """Advance vehicles by their new fixes, a window at a time, until enough work is done.

    Returns the next vehicle to advance, or -1 on overflow.
    """
    window = decoding.workspace.window
    counters = decoding.lattice.counters[0]
    initial_work_limit = counters.work_limit
    for vehicle in range(first_vehicle, len(fix_offsets) - 1):
        if initial_work_limit - counters.work_limit > _STATES_PER_CALL:
            return vehicle
        counters.settle_budget = SETTLE_BUDGET_PER_TRIP
        fixes = new_fixes[fix_offsets[vehicle] : fix_offsets[vehicle + 1]]
        for start in range(0, max(len(fixes), 1), MAX_NEW_FIXES):
            count = load_window(decoding.tracks, vehicle, window)
            chunk = fixes[start : start + MAX_NEW_FIXES]
            count = append_fixes(chunk, window, count, output.outcomes[vehicle])
            trace = Trace(
                window.x[:count],
                window.y[:count],
                window.time[:count],
                window.accuracy[:count],
                window.heading[:count],
            )
            if not _step_track(decoding, parameters, vehicle, trace, fleet_noise_m, output):
                return -1
    return len(fix_offsets) - 1


@compile_internal
def _step_track(
    decoding: Decoding,
    parameters: MatcherParameters,
    vehicle: int,
    trace: Trace,
    fleet_noise_m: float,
    output: CurrentMatches,
) -> bool:
    """Decode a window, as often as its noise estimate requires, and move the checkpoint."""
    header = decoding.tracks.headers[vehicle]
    fixes = decoding.workspace.matches.fixes[: len(trace.x)]
    first_fix = 1 if header.has_checkpoint else 0
    total_m = header.residual_total_m
    count = header.residual_count
    noise_m = estimate_trip_noise(parameters, total_m, count, fleet_noise_m)
    if is_noise_consistent(fleet_noise_m, noise_m):
        noise_m = fleet_noise_m
    committed_count = 0
    for _ in range(MAX_NOISE_ITERATIONS):
        committed_count = _decode_window(decoding, parameters, vehicle, trace, noise_m, output)
        if committed_count < 0:
            return False
        window_m, window_count = sum_residuals(fixes[first_fix:], noise_m)
        estimate_m = estimate_trip_noise(
            parameters, total_m + window_m, count + window_count, fleet_noise_m
        )
        if is_noise_consistent(noise_m, estimate_m):
            break
        noise_m = estimate_m

    first_pending_fix = first_fix
    if committed_count > (CHECKPOINT_INDEX + 1 if header.has_checkpoint else 0):
        first_pending_fix = decoding.workspace.trip.observations[committed_count].first_fix
        committed_m, committed_fixes = sum_residuals(fixes[first_fix:first_pending_fix], noise_m)
        header.residual_total_m += committed_m
        header.residual_count += committed_fixes
        elapsed_s = trace.time[-1] - header.start_time
        save_beam(decoding, vehicle, committed_count, output.routes[vehicle].driven_m, elapsed_s)
    save_pending_fixes(trace, first_pending_fix, decoding.tracks, vehicle)
    return True


@compile_internal
def _decode_window(
    decoding: Decoding,
    parameters: MatcherParameters,
    vehicle: int,
    trace: Trace,
    noise_m: float,
    output: CurrentMatches,
) -> int:
    """Run the forward pass from the saved beam, with a snapshot at the next checkpoint.

    Returns the number of observations before that checkpoint, or -1 on overflow.
    """
    graph, _, lattice, workspace, _ = decoding
    fixes = workspace.matches.fixes[: len(trace.x)]
    restored_count = restore_beam(decoding, vehicle)
    mark_outliers(trace, noise_m, fixes)
    if restored_count:
        fixes[0].status = Status.WILD.value  # it has its observation already
    observation_count = build_observations(
        parameters, trace, noise_m, fixes, workspace.trip.observations, restored_count
    )
    observations = workspace.trip.observations[:observation_count]
    committed_count = count_committed(observations, restored_count, len(fixes))
    index_range = restored_count, committed_count
    if not run_forward_pass(graph, parameters, lattice, observations, index_range, fixes):
        return -1
    take_snapshot(lattice, workspace.snapshot)
    index_range = committed_count, observation_count
    if not run_forward_pass(graph, parameters, lattice, observations, index_range, fixes):
        return -1
    assign_final_costs(lattice, workspace.snapshot, committed_count)

    best_index = rank_final_positions(lattice, output.positions[vehicle])
    radius_m = compute_search_radius(parameters, noise_m)
    buffers = workspace.matches
    matches = Matches(buffers.trips, fixes, buffers.pieces, buffers.states, buffers.current)
    if run_backward_pass(graph, lattice, workspace.trip, best_index, trace, radius_m, matches) < 0:
        return -1
    trace_route(decoding, vehicle, best_index, output.routes[vehicle])
    outcome = output.outcomes[vehicle]
    outcome.last_status = fixes[-1].status
    if best_index >= 0:
        matched = observations[lattice.hypotheses[best_index].observation_index]
        outcome.matched_x = matched.x
        outcome.matched_y = matched.y
    return committed_count
