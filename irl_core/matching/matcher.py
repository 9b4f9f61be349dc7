"""The map matcher that the command line, training and the service share."""

from collections import deque
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from irl_core.matching.backtrace import TripWorkspace
from irl_core.matching.banned_turns import split_at_banned_turns
from irl_core.matching.decoder import decode_trips
from irl_core.matching.graph import SearchGraph, build_search_graph
from irl_core.matching.lattice import Lattice
from irl_core.matching.observations import OBSERVATION_DTYPE, Trace
from irl_core.matching.parameters import MatcherParameters
from irl_core.matching.results import (
    FIX_DTYPE,
    MAX_CURRENT_POSITIONS,
    PIECE_DTYPE,
    POSITION_DTYPE,
    TRIP_DTYPE,
    Matches,
)
from irl_core.network.features import Costs, cap_barrier_costs, compute_prior_costs
from irl_core.network.network import Network
from irl_core.trips.traces import Fixes
from irl_core.utils.arrays import Floats, Ints
from irl_core.utils.cancellation import declare_long_step
from irl_core.utils.threads import get_core_count, map_in_threads

DEFAULT_NOISE_M = 6.0

_MIN_FIXES_PER_TASK = 800
_MAX_FIXES_PER_TASK = 4000
_TASKS_PER_CORE = 8
_MIN_NOISE_SAMPLE_FIXES = 3000
_MIN_NOISE_SAMPLE_TRIPS = 30
_MAX_NOISE_ITERATIONS = 6
_NOISE_TOLERANCE = 0.05  # relative
_INITIAL_CAPACITY_PER_FIX = 16  # hypotheses, and output states
_PADDING_FIXES = 50  # extra capacity, for short traces with long transitions
_MAX_SEARCH_ID = 2**30  # a lattice is discarded before its 32-bit search id overflows
_OFF_MAP_COORDINATE_M = 1e9
# A kernel call within both limits takes about 2 ms at most.
_MAX_SHORT_STEP_FIXES = 300
_MAX_SHORT_STEP_STATES = 15_000
_NO_WORK_LIMIT = 2**62


class Matcher:
    """An HMM map matcher for one network. It is thread-safe."""

    def __init__(
        self,
        network: Network,
        costs: Costs | None = None,
        parameters: MatcherParameters | None = None,
        *,
        graph: SearchGraph | None = None,
    ) -> None:
        """Use `costs` for transitions, or by default the prior costs, which are like a router's.

        `graph` is that of another matcher with the same `network` and `costs`, if there is one.
        """
        self.network = network
        self._costs = costs
        self.parameters = parameters or MatcherParameters()
        self.graph = graph or build_search_graph(
            network, cap_barrier_costs(network, costs) if costs else compute_prior_costs(network)
        )
        self._lattice_pool: deque[Lattice] = deque()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Matcher, (self.network, self._costs, self.parameters)

    def match(
        self,
        fixes: Fixes,
        fix_offsets: Ints,
        noise_m: float = DEFAULT_NOISE_M,
        thread_count: int | None = None,
    ) -> Matches:
        """Return the matches of a batch of trips.

        Args:
            fixes: The fixes of all trips.
            fix_offsets: Trip `i` has the fixes `fix_offsets[i]:fix_offsets[i + 1]`.
            noise_m: The fleet's GPS noise, which is the prior for each trip's estimate.
            thread_count: By default, one for each core. It does not affect the result.
        """
        trip_count = len(fix_offsets) - 1
        if trip_count <= 1:
            return self._match_partition(fixes, fix_offsets, noise_m)
        fix_count = fix_offsets[-1]
        task_size = fix_count // (_TASKS_PER_CORE * get_core_count())
        task_size = int(np.clip(task_size, _MIN_FIXES_PER_TASK, _MAX_FIXES_PER_TASK))
        first_trips = fix_offsets.searchsorted(range(0, fix_count, task_size))
        boundaries = np.unique([*first_trips, trip_count])
        partitions = [fix_offsets[start : stop + 1] for start, stop in pairwise(boundaries)]
        results = map_in_threads(
            lambda offsets: self._match_partition(fixes, offsets, noise_m), partitions, thread_count
        )
        return Matches.concatenate(results)

    def estimate_noise(
        self, fixes: Fixes, fix_offsets: Ints, thread_count: int | None = None
    ) -> float:
        """Return the fleet's GPS noise in metres: the median estimate of its first trips."""
        trip_count = max(
            int(fix_offsets.searchsorted(_MIN_NOISE_SAMPLE_FIXES)), _MIN_NOISE_SAMPLE_TRIPS
        )
        noise_m = DEFAULT_NOISE_M
        for _ in range(_MAX_NOISE_ITERATIONS):
            trips = self.match(fixes, fix_offsets[: trip_count + 1], noise_m, thread_count).trips
            estimates_m = trips["noise"][trips["pieces"] > 0]
            if not len(estimates_m):
                break
            previous_noise_m = noise_m
            noise_m = float(np.median(estimates_m))
            if abs(noise_m / previous_noise_m - 1) < _NOISE_TOLERANCE:
                break
        return noise_m

    def _match_partition(self, fixes: Fixes, fix_offsets: Ints, noise_m: float) -> Matches:
        """Match consecutive trips in the calling thread."""
        boundaries = fix_offsets.tolist()
        fix_range = slice(boundaries[0], boundaries[-1])
        lat, lon, time, accuracy, heading = [column[fix_range] for column in fixes]
        traces = Trace(*project_fixes(self.network, lat, lon), time, accuracy, heading)
        fix_offsets = fix_offsets - boundaries[0]
        max_trip_fixes = max((stop - start for start, stop in pairwise(boundaries)), default=0)
        workspace = TripWorkspace(
            np.empty(max_trip_fixes, OBSERVATION_DTYPE), np.empty(max_trip_fixes, np.int32)
        )

        def decode(lattice: Lattice, capacity_per_fix: int) -> Matches | None:
            output = allocate_matches(len(fix_offsets) - 1, len(lat), capacity_per_fix)
            piece_count, state_count = decode_trips(
                self.graph,
                self.parameters,
                lattice,
                workspace,
                traces,
                fix_offsets,
                float(noise_m),
                output,
            )
            if piece_count < 0:
                return None
            pieces = output.pieces[:piece_count].copy()
            states = output.states[:state_count].copy()
            return Matches(output.trips, output.fixes, pieces, states, output.current)

        matches = self.run_decoder(decode, len(lat), max_trip_fixes)
        return split_at_banned_turns(self.network, matches)

    def run_decoder[Result](
        self, decode: Callable[[Lattice, int], Result | None], fix_count: int, max_trip_fixes: int
    ) -> Result:
        """Return `decode(lattice, capacity_per_fix)`, which is retried while it returns None.

        None means an overflow: of a buffer, upon which the capacity grows, or of the work limit,
        upon which the call is declared as a long step and the limit is lifted.

        Args:
            decode: Runs a kernel with a lattice that no other thread is using.
            fix_count: The number of fixes that it decodes.
            max_trip_fixes: The maximum number of fixes that the lattice holds at once.
        """
        is_long_step = fix_count > _MAX_SHORT_STEP_FIXES
        capacity_per_fix = _INITIAL_CAPACITY_PER_FIX
        lattice = self._acquire_lattice()
        try:
            while True:
                if is_long_step:
                    declare_long_step()
                work_limit = _NO_WORK_LIMIT if is_long_step else _MAX_SHORT_STEP_STATES
                lattice.counters["work_limit"] = work_limit
                capacity = capacity_per_fix * (max_trip_fixes + _PADDING_FIXES)
                result = decode(lattice.with_capacity(capacity), capacity_per_fix)
                if result is not None:
                    return result
                if lattice.counters["work_limit"][0] < 0:
                    is_long_step = True
                else:
                    capacity_per_fix *= 4
        finally:
            if lattice.counters["search_id"][0] < _MAX_SEARCH_ID:
                self._lattice_pool.append(lattice)

    def _acquire_lattice(self) -> Lattice:
        """Return a lattice that no thread is using. Pooling avoids map-sized allocations."""
        try:
            return self._lattice_pool.pop()
        except IndexError:
            return Lattice.from_network(self.network)


def project_fixes(network: Network, lat: Floats, lon: Floats) -> tuple[Floats, Floats]:
    """Return x and y in metres. A point that cannot be projected is put far from the map."""
    points = np.array(network.projection.project(lat, lon))
    points[~np.isfinite(points)] = _OFF_MAP_COORDINATE_M
    return points[0], points[1]


def allocate_matches(trip_count: int, fix_count: int, states_per_fix: int) -> Matches:
    """Return uninitialised output buffers for a decoding kernel."""
    return Matches(
        np.empty(trip_count, TRIP_DTYPE),
        np.empty(fix_count, FIX_DTYPE),
        np.empty(fix_count, PIECE_DTYPE),
        np.empty(states_per_fix * (fix_count + _PADDING_FIXES), np.int32),
        np.empty((trip_count, MAX_CURRENT_POSITIONS), POSITION_DTYPE),
    )
