"""The workspace of the Viterbi search: the lattice of hypotheses, the beam and the A* queue."""

from typing import NamedTuple

import numpy as np

from irl_core.network.network import Network
from irl_core.network.spatial_index import NearbySegments, allocate_nearby
from irl_core.utils.arrays import Array, Indices
from irl_core.utils.jit import compile_internal

_MAX_NEARBY_SEGMENTS = 32  # for one observation
MAX_CANDIDATES = 4 * _MAX_NEARBY_SEGMENTS
_QUEUE_CAPACITY = 1 << 16
_PATH_STATES_PER_HYPOTHESIS = 8

NO_BREAK = -1  # the `break_reason` of a hypothesis that continues its predecessor's piece

# A node of the lattice: a position of the vehicle at one observation, with the best route to it.
_HYPOTHESIS_DTYPE = np.dtype(
    [
        ("offset_m", "f8"),
        ("distance_m", "f8"),  # from the observation
        ("ambiguity", "f8"),  # the odds of other routes from its predecessor, against this one
        ("state", "i4"),
        ("observation_index", "i4"),
        ("backpointer", "i4"),  # the index of its predecessor, or -1
        ("break_reason", "i4"),  # a BreakReason, or NO_BREAK
        ("path_start", "i4"),  # in `path_states`: those entered since its predecessor, in reverse
        ("path_length", "i4"),
    ],
    align=True,
)
# An active hypothesis, with the limits on its transition to the current observation.
_BEAM_ENTRY_DTYPE = np.dtype(
    [
        ("cost", "f8"),
        ("free_time_s", "f8"),  # a longer travel time at the speed limits has a speed penalty
        ("direct_length_m", "f8"),  # up to this length, the speed penalty is capped
        ("max_length_m", "f8"),
        ("hypothesis_index", "i4"),
    ],
    align=True,
)
# A point on a segment near the current observation.
_CANDIDATE_DTYPE = np.dtype(
    [
        ("offset_m", "f8"),
        ("distance_m", "f8"),
        ("emission_cost", "f8"),
        ("cost", "f8"),  # of the best route to it, including `emission_cost`
        ("segment", "i4"),
        ("state", "i4"),
        ("beam_index", "i4"),  # the entry that the route extends, or -1 if it starts a piece
        ("has_path", "i4"),  # whether the route has turns, which the labels then hold
    ],
    align=True,
)
# The best known route to the start of a state.
_LABEL_DTYPE = np.dtype(
    [
        ("cost", "f8"),  # `path_cost` plus the speed penalty
        ("path_cost", "f8"),
        ("time_s", "f8"),  # at the speed limits, since the beam entry
        ("length_m", "f8"),
        ("alternative_odds", "f8"),  # of the routes through other predecessors, against this one
        ("predecessor", "i4"),  # a state; bitwise inverted if it is the beam entry's state
        ("beam_index", "i4"),
        ("search_id", "i4"),  # the label is stale unless this is the current search's id
        ("is_settled", "i4"),
    ],
    align=True,
)
_QUEUE_ENTRY_DTYPE = np.dtype([("key", "f8"), ("state", "i4")], align=True)
_COUNTERS_DTYPE = np.dtype(
    [
        ("settle_budget", "f8"),  # the number of states that this trip's searches may still settle
        ("work_limit", "i8"),  # settling more states than this aborts the kernel, as an overflow
        ("skip_all_cost", "f8"),  # the cost of skipping every observation so far
        ("search_id", "i4"),
        ("beam_size", "i4"),
        ("hypothesis_count", "i4"),
        ("path_state_count", "i4"),
        ("queue_size", "i4"),
        ("has_overflowed", "i4"),  # whether `hypotheses` or `path_states` was too short
    ],
    align=True,
)


class Lattice(NamedTuple):
    """One thread's workspace."""

    counters: Array  # one record
    hypotheses: Array
    path_states: Indices
    beam: Array
    nearby: NearbySegments
    candidates: Array
    candidate_index: Indices  # by segment; stale unless that candidate is on the segment
    labels: Array  # by state
    queue: Array  # a binary min-heap

    @classmethod
    def from_network(cls, network: Network) -> Lattice:
        """Return a workspace for `network`, with no capacity for hypotheses yet."""
        return cls(
            counters=np.zeros(1, _COUNTERS_DTYPE),
            hypotheses=np.empty(0, _HYPOTHESIS_DTYPE),
            path_states=np.empty(0, np.int32),
            beam=np.empty(2 * MAX_CANDIDATES, _BEAM_ENTRY_DTYPE),
            nearby=allocate_nearby(_MAX_NEARBY_SEGMENTS),
            candidates=np.empty(MAX_CANDIDATES, _CANDIDATE_DTYPE),
            candidate_index=np.zeros(network.segment_count, np.int32),
            labels=np.zeros(network.state_count, _LABEL_DTYPE),
            queue=np.empty(_QUEUE_CAPACITY, _QUEUE_ENTRY_DTYPE),
        )

    def with_capacity(self, hypothesis_count: int) -> Lattice:
        """Return a workspace for `hypothesis_count` hypotheses that shares the other arrays."""
        return self._replace(
            hypotheses=np.empty(hypothesis_count, _HYPOTHESIS_DTYPE),
            path_states=np.empty(_PATH_STATES_PER_HYPOTHESIS * hypothesis_count, np.int32),
        )


@compile_internal
def push_state(lattice: Lattice, key: float, state: int) -> None:
    """Insert `state` into the heap. A full heap drops it, which only truncates the search."""
    counters = lattice.counters[0]
    queue = lattice.queue
    if counters.queue_size == len(queue):
        return
    index = np.uint64(counters.queue_size)
    counters.queue_size += 1
    while index:
        parent = (index - np.uint64(1)) >> np.uint64(1)
        if queue[parent].key <= key:
            break
        queue[index] = queue[parent]
        index = parent
    queue[index].key = key
    queue[index].state = state


@compile_internal
def pop_state(lattice: Lattice) -> int:
    """Remove and return the state with the minimum key. The heap must not be empty."""
    counters = lattice.counters[0]
    queue = lattice.queue
    min_state = queue[0].state
    counters.queue_size -= 1
    last_index = counters.queue_size
    key = queue[last_index].key
    index = 0
    while 2 * index + 1 < last_index:
        # Adding the comparison selects the smaller child without a branch.
        child = 2 * index + 1 + (queue[2 * index + 2].key < queue[2 * index + 1].key)
        if key <= queue[child].key:
            break
        queue[index] = queue[child]
        index = child
    queue[index] = queue[last_index]
    return int(min_state)
