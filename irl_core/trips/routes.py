"""Routes as walks of the MDP: the output of matching, and the input of training and evaluation."""

from typing import NamedTuple

import numpy as np

from irl_core.errors import NoRouteError
from irl_core.network.network import Network, Turns
from irl_core.solver import ODPairs, WeightedStates, WeightedStateSets
from irl_core.utils.arrays import (
    Array,
    Floats,
    Indices,
    Ints,
    compute_offsets,
    compute_row_indices,
    sum_by_group,
    take_ragged,
)
from irl_core.utils.jit import compile_kernel


class Routes(NamedTuple):
    """A ragged array of routes. Route `i` has the steps `offsets[i]:offsets[i + 1]`, at least one.

    Attributes:
        offsets: Shape (route_count + 1,).
        segment: The segment of each step, shape (step_count,).
        turn: The turn into each step, or -1 at a route's first step; shape (step_count,).
    """

    offsets: Ints
    segment: Indices
    turn: Indices

    @classmethod
    def from_segments(cls, network: Network, offsets: Ints, segments: Array) -> Routes:
        """Return the routes through `segments`. Raises NoRouteError if a turn is illegal."""
        routes = cls.from_segments_unchecked(network, offsets, segments)
        illegal_steps = routes.find_illegal_steps()
        if len(illegal_steps):
            route_index = offsets.searchsorted(illegal_steps[0], "right") - 1
            step_number = illegal_steps[0] - offsets[route_index]
            raise NoRouteError(f"no legal turn leads from segment number {step_number} to the next")
        return routes

    @classmethod
    def from_segments_unchecked(cls, network: Network, offsets: Ints, segments: Array) -> Routes:
        """Return the routes through `segments`, with -1 for each illegal turn."""
        segments = segments.astype(np.int32)
        return cls(offsets, segments, find_turns(network.turns, offsets, segments))

    @classmethod
    def concatenate(cls, batches: list[Routes]) -> Routes:
        """Return the routes of all `batches`, in order."""
        step_counts = np.concatenate([np.diff(batch.offsets) for batch in batches])
        return cls(
            compute_offsets(step_counts),
            np.concatenate([batch.segment for batch in batches]),
            np.concatenate([batch.turn for batch in batches]),
        )

    @property
    def route_count(self) -> int:
        return len(self.offsets) - 1

    def find_illegal_steps(self) -> Ints:
        """Return the indices of the steps that no legal turn enters, except routes' first steps."""
        is_illegal = self.turn < 0
        is_illegal[self.offsets[:-1]] = False
        return np.flatnonzero(is_illegal)

    def take(self, indices: Array) -> Routes:
        """Return the routes at `indices`, in that order."""
        offsets, steps = take_ragged(self.offsets, indices)
        return Routes(offsets, self.segment[steps], self.turn[steps])

    def get_route(self, route_index: int) -> Routes:
        """Return one route, as views."""
        start, stop = self.offsets[route_index : route_index + 2].tolist()
        return Routes(np.array([0, stop - start]), self.segment[start:stop], self.turn[start:stop])

    def get_segments(self, route_index: int) -> Indices:
        """Return the segments of one route, as a view."""
        return self.segment[self.offsets[route_index] : self.offsets[route_index + 1]]

    def compute_states(self, network: Network) -> Indices:
        """Return the MDP state of each step, shape (step_count,).

        It differs from the step's segment only inside a turn restriction with via ways.
        """
        states = self.segment.copy()
        has_turn = self.turn >= 0
        states[has_turn] = network.turns.head[self.turn[has_turn]]
        return states

    def sum_steps(self, step_values: Array) -> Floats:
        """Return each route's sum of `step_values`, which has shape (step_count,)."""
        return sum_by_group(compute_row_indices(self.offsets), step_values, self.route_count)

    def count_turns(self, network: Network) -> Ints:
        """Return how often the routes take each turn of `network`."""
        return np.bincount(self.turn[self.turn >= 0], minlength=len(network.turn_segment))

    def compute_costs(self, turn_cost: Floats) -> Floats:
        """Return each route's sum of `turn_cost`, which has one value for each turn of the map."""
        return self.sum_steps(np.where(self.turn >= 0, turn_cost[self.turn], 0))

    def build_od_pairs(self, network: Network) -> ODPairs:
        """Return one pair a route: its first state, and all states of its last segment."""
        first_segments = self.segment[self.offsets[:-1]]
        last_segments = self.segment[self.offsets[1:] - 1]
        return build_segment_pairs(network, first_segments, last_segments)


def build_segment_pairs(network: Network, first_segments: Array, last_segments: Array) -> ODPairs:
    """Return what `Routes.build_od_pairs` does for routes with these end segments."""
    origin_states, origin_indices = np.unique(first_segments.astype(np.int32), return_inverse=True)
    destination_segments, destination_indices = np.unique(
        last_segments.astype(np.int32), return_inverse=True
    )
    states, set_indices = network.get_states(destination_segments)
    destinations = WeightedStateSets(
        compute_offsets(np.bincount(set_indices)), WeightedStates(states, np.zeros(len(states)))
    )
    origins = WeightedStateSets.from_states(origin_states)
    return ODPairs(origins, destinations, origin_indices, destination_indices)


@compile_kernel
def find_turns(turns: Turns, offsets: Ints, segments: Indices) -> Indices:
    """Follow each route through the turn graph, and return the turn into each step or -1.

    After an illegal turn, the walk restarts from the segment's own state.
    """
    step_turns = np.full(len(segments), -1, np.int32)
    for route_index in range(len(offsets) - 1):
        state = segments[offsets[route_index]]
        for step in range(offsets[route_index] + 1, offsets[route_index + 1]):
            for turn in range(turns.first_out[state], turns.first_out[state + 1]):
                if turns.state_segment[turns.head[turn]] == segments[step]:
                    step_turns[step] = turn
            state = turns.head[step_turns[step]] if step_turns[step] >= 0 else segments[step]
    return step_turns
