"""Moving a vehicle's beam between its saved state and a thread's lattice."""

import math
from typing import NamedTuple

import numpy as np

from irl_core.matching.backtrace import TripWorkspace
from irl_core.matching.graph import SearchGraph
from irl_core.matching.lattice import MAX_CANDIDATES, Lattice
from irl_core.matching.observations import OBSERVATION_DTYPE, Trace
from irl_core.matching.online.route_summary import RouteMeasures, extend_route, trim_route
from irl_core.matching.online.state import MAX_SAVED_HYPOTHESES, ROUTE_DTYPE, Tracks
from irl_core.matching.online.window import MAX_WINDOW_FIXES
from irl_core.matching.results import BreakReason, Matches
from irl_core.matching.viterbi import reset_lattice
from irl_core.utils.arrays import Array
from irl_core.utils.jit import compile_internal
from irl_core.utils.records import clear_record, copy_record

CHECKPOINT_INDEX = MAX_SAVED_HYPOTHESES  # among the observations of a vehicle that has one

_HISTORY_MARGIN_M = 100.0  # a later update may match a shorter route

# An entry of the beam as it was at the next checkpoint.
_SNAPSHOT_ENTRY_DTYPE = np.dtype(
    [
        ("cost", "f8"),
        ("final_cost", "f8"),  # of its best descendant in the final beam; infinite without one
        ("hypothesis_index", "i8"),  # -1 ends the snapshot
    ]
)


class OnlineWorkspace(NamedTuple):
    """One thread's buffers, apart from the lattice."""

    window: Trace
    trip: TripWorkspace
    matches: Matches  # of the window
    snapshot: Array
    new_routes: Array  # the next beam, while the saved one is still read

    @classmethod
    def allocate(cls, matches: Matches) -> OnlineWorkspace:
        """Return a workspace. `matches` must have capacity for a trip of `MAX_WINDOW_FIXES`."""
        observation_count = MAX_SAVED_HYPOTHESES + MAX_WINDOW_FIXES
        return cls(
            Trace(*np.empty((len(Trace._fields), MAX_WINDOW_FIXES))),
            TripWorkspace(
                np.zeros(observation_count, OBSERVATION_DTYPE),
                np.empty(observation_count, np.int32),
            ),
            matches,
            np.empty(2 * MAX_CANDIDATES + 1, _SNAPSHOT_ENTRY_DTYPE),
            np.empty(MAX_SAVED_HYPOTHESES, ROUTE_DTYPE),
        )


class Decoding(NamedTuple):
    """What the steps of one kernel call share."""

    graph: SearchGraph
    measures: RouteMeasures
    lattice: Lattice
    workspace: OnlineWorkspace
    tracks: Tracks


@compile_internal
def restore_beam(decoding: Decoding, vehicle: int) -> int:
    """Start the lattice with a vehicle's beam, and return the number of observations restored.

    Hypothesis `i` of the lattice is the saved route `i`.
    """
    lattice = decoding.lattice
    tracks = decoding.tracks
    header = tracks.headers[vehicle]
    reset_lattice(lattice)
    if not header.has_checkpoint:
        return 0
    observations = decoding.workspace.trip.observations
    for index in range(CHECKPOINT_INDEX + 1):
        copy_record(tracks.observations[vehicle, index], observations[index])
        observations[index].first_fix = observations[index].last_fix = 0
    counters = lattice.counters[0]
    counters.skip_all_cost = header.skip_all_cost
    counters.beam_size = counters.hypothesis_count = header.beam_size
    for index in range(header.beam_size):
        route = tracks.routes[vehicle, index]
        hypothesis = lattice.hypotheses[index]
        hypothesis.state = route.states[route.step_count - 1]
        hypothesis.offset_m = route.offset_m
        hypothesis.observation_index = index if route.has_skipped else CHECKPOINT_INDEX
        hypothesis.backpointer = -1
        hypothesis.break_reason = BreakReason.START.value
        hypothesis.distance_m = hypothesis.ambiguity = 0.0
        hypothesis.path_start = hypothesis.path_length = 0
        lattice.beam[index].hypothesis_index = index
        lattice.beam[index].cost = route.beam_cost
    return CHECKPOINT_INDEX + 1


@compile_internal
def take_snapshot(lattice: Lattice, snapshot: Array) -> None:
    """Copy the beam to `snapshot`, with costs relative to that of skipping every observation."""
    counters = lattice.counters[0]
    for index in range(counters.beam_size):
        snapshot[index].cost = lattice.beam[index].cost - counters.skip_all_cost
        snapshot[index].final_cost = math.inf
        snapshot[index].hypothesis_index = lattice.beam[index].hypothesis_index
    snapshot[counters.beam_size].hypothesis_index = -1


@compile_internal
def assign_final_costs(lattice: Lattice, snapshot: Array, committed_count: int) -> None:
    """Trace each beam entry back to `snapshot`, which followed `committed_count` observations."""
    for entry in lattice.beam[: lattice.counters[0].beam_size]:
        ancestor = entry.hypothesis_index
        while ancestor >= 0 and lattice.hypotheses[ancestor].observation_index >= committed_count:
            ancestor = lattice.hypotheses[ancestor].backpointer
        for saved in snapshot:
            if saved.hypothesis_index < 0:
                break
            if saved.hypothesis_index == ancestor:
                saved.final_cost = min(saved.final_cost, entry.cost)


@compile_internal
def trace_route(decoding: Decoding, vehicle: int, hypothesis_index: int, route: np.record) -> None:
    """Set `route` to the whole route to a hypothesis, or to an empty one for -1."""
    graph, measures, lattice, workspace, tracks = decoding
    header = tracks.headers[vehicle]
    path = workspace.trip.best_path
    path_length = 0
    while hypothesis_index >= header.beam_size:
        path[path_length] = hypothesis_index
        path_length += 1
        hypothesis_index = lattice.hypotheses[hypothesis_index].backpointer
    if hypothesis_index >= 0:
        copy_record(tracks.routes[vehicle, hypothesis_index], route)
    else:
        clear_record(route)
    observations = workspace.trip.observations
    route.period_index = header.period_index
    route.hour_index = header.hour_index
    for index in range(path_length - 1, -1, -1):
        hypothesis = lattice.hypotheses[path[index]]
        extend_route(graph, measures, lattice, observations, hypothesis, header.start_time, route)


@compile_internal
def _pop_best_entry(snapshot: Array) -> int:
    """Return the index of the entry with the lowest final cost, or -1, and clear that cost."""
    best_index = -1
    best_cost = math.inf
    for index in range(len(snapshot)):
        if snapshot[index].hypothesis_index < 0:
            break
        if snapshot[index].final_cost < best_cost:
            best_index = index
            best_cost = snapshot[index].final_cost
    if best_index >= 0:
        snapshot[best_index].final_cost = math.inf
    return best_index


@compile_internal
def save_beam(
    decoding: Decoding, vehicle: int, committed_count: int, driven_m: float, elapsed_s: float
) -> None:
    """Save the snapshot's entries that have the best descendants, as the vehicle's beam.

    `driven_m` and `elapsed_s` are those of the whole trip, and determine which steps are recent.
    """
    graph, measures, lattice, workspace, tracks = decoding
    observations = workspace.trip.observations
    checkpoint = observations[committed_count - 1]
    saved_observations = tracks.observations[vehicle]
    min_end_m = driven_m - measures.history_m - _HISTORY_MARGIN_M
    beam_size = 0
    base_cost = 0.0
    for slot in range(MAX_SAVED_HYPOTHESES):
        route = workspace.new_routes[slot]
        clear_record(route)
        clear_record(saved_observations[slot])
        entry_index = _pop_best_entry(workspace.snapshot)
        if entry_index < 0:
            continue
        entry = workspace.snapshot[entry_index]
        trace_route(decoding, vehicle, entry.hypothesis_index, route)
        trim_route(graph, min_end_m, elapsed_s - measures.history_s, route)
        if slot == 0:
            base_cost = entry.cost
        route.beam_cost = entry.cost - base_cost
        observation_index = lattice.hypotheses[entry.hypothesis_index].observation_index
        route.has_skipped = observation_index < committed_count - 1
        if route.has_skipped:
            _save_observation(observations[observation_index], checkpoint, saved_observations[slot])
        beam_size += 1
    _save_observation(checkpoint, checkpoint, saved_observations[CHECKPOINT_INDEX])
    for slot in range(MAX_SAVED_HYPOTHESES):
        copy_record(workspace.new_routes[slot], tracks.routes[vehicle, slot])
    header = tracks.headers[vehicle]
    header.skip_all_cost = -base_cost
    header.beam_size = beam_size
    header.has_checkpoint = True


@compile_internal
def _save_observation(observation: np.record, checkpoint: np.record, saved: np.record) -> None:
    """Copy `observation`, with distances relative to `checkpoint`, so that they stay small."""
    copy_record(observation, saved)
    saved.trace_distance_m -= checkpoint.trace_distance_m
    saved.off_road_distance_m -= checkpoint.off_road_distance_m
