"""The likelihood of routes that each have their own costs, on a large network.

Link size and numeric interactions need a factorisation for nearly every route. Here each one is
restricted to the route's corridor: the states that some reference model expects it to visit, and
those that it did visit. Many corridors are solved together, as the components of one graph.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from irl_core.errors import TooBigError
from irl_core.solver import (
    Factors,
    ODPairs,
    SymbolicFactorization,
    WeightedStates,
    WeightedStateSets,
    analyze_pattern,
    compute_expected_counts,
    factorise,
    find_corridor,
    solve_from_origins,
    solve_to_destinations,
)
from irl_core.training.estimation.cycles import list_inner_turns
from irl_core.training.estimation.design import Design, Observations
from irl_core.training.estimation.groups import PartitionSums
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Array, Floats, Indices, Ints, compute_offsets, sum_by_group
from irl_core.utils.progress import ProgressEvent
from irl_core.utils.threads import map_in_threads

MAX_STATE_COUNT = 20_000_000  # in all corridors; each takes about 200 bytes
CORRIDORS_PER_BATCH = 250


class Reference(NamedTuple):
    """Costs that all routes share. A corridor has each state with `min_visits` expected visits."""

    factors: Factors
    min_visits: float


class CorridorBatch(NamedTuple):
    """The disjoint union of some corridors. Its arcs are copies of the network's turns."""

    design: Design
    symbolic: SymbolicFactorization
    pairs: ODPairs  # one for each of `route_indices`
    route_indices: Ints
    attributes: Floats  # shape (corridors, attributes)
    arc_offsets: Ints  # corridor `i` has the arcs `arc_offsets[i]:arc_offsets[i + 1]`
    arc_turn: Indices
    arc_link_size: Floats

    def compute_partition_sums(
        self, weights: Floats, turn_costs: Floats, route_weights: Floats
    ) -> PartitionSums:
        """Return the sums of this batch's routes.

        Args:
            weights: The weight matrix.
            turn_costs: The cost of each turn for one unit of each attribute, without link size;
                shape (attributes, turns).
            route_weights: Those of all routes.

        Raises:
            DivergenceError: The costs define no distribution in some corridor.
        """
        arc_attributes = self.attributes.T.repeat(np.diff(self.arc_offsets), axis=1)
        unit_costs = turn_costs[:, self.arc_turn] + np.outer(weights[-1], self.arc_link_size)
        factors = factorise(self.symbolic, (unit_costs * arc_attributes).sum(axis=0))
        counts = compute_expected_counts(
            self.symbolic, factors, self.pairs, route_weights[self.route_indices]
        )
        totals = np.empty(weights.shape)
        for column, arc_counts in enumerate(arc_attributes * counts.arc_counts):
            turn_counts = sum_by_group(self.arc_turn, arc_counts, turn_costs.shape[1])
            totals[:-1, column] = self.design.features.T @ turn_counts
            totals[-1, column] = (arc_counts * self.arc_link_size).sum()
        return PartitionSums(self.route_indices, counts.log_z, totals)


class _Subgraph(NamedTuple):
    """One corridor, with its own state numbers. State 0 is the origin."""

    state_count: int
    turns: Ints
    tails: Ints
    heads: Ints
    link_sizes: Floats  # of each of `turns`
    destinations: Ints


def build_corridor_batches(
    design: Design,
    observations: Observations,
    groups: Sequence[Ints],
    references: Sequence[Reference],
) -> list[CorridorBatch]:
    """Return a corridor for each of `groups`: the indices of routes with equal ends and attributes.

    Raises:
        TooBigError: The corridors have more than `MAX_STATE_COUNT` states in all.
    """
    state_counts: list[int] = []

    def build_batch(start: int) -> CorridorBatch:
        design.fitter.progress(ProgressEvent("Finding corridors", start, len(groups)))
        batch_groups = groups[start : start + CORRIDORS_PER_BATCH]
        subgraphs = [
            _extract_subgraph(design, observations.routes.take(indices), references)
            for indices in batch_groups
        ]
        state_counts.extend(subgraph.state_count for subgraph in subgraphs)
        max_group_count = int(MAX_STATE_COUNT / np.mean(state_counts))
        if len(groups) > max_group_count:
            raise TooBigError(
                f"link size and numeric interactions need a corridor for each of {len(groups):,} "
                f"routes, and about {max_group_count:,} such corridors fit in the limit of "
                f"{MAX_STATE_COUNT:,} states; estimate on a sample of the trips"
            )
        attributes = observations.attributes[[indices[0] for indices in batch_groups]]
        return _join_subgraphs(design, subgraphs, batch_groups, attributes)

    # Groups are sorted by their keys, so they are shuffled to make each batch representative.
    groups = [groups[index] for index in np.random.default_rng(0).permutation(len(groups))]
    starts = range(0, len(groups), CORRIDORS_PER_BATCH)
    return [build_batch(starts[0]), *map_in_threads(build_batch, starts[1:])]


def _extract_subgraph(design: Design, routes: Routes, references: Sequence[Reference]) -> _Subgraph:
    network = design.network
    segments = routes.get_segments(0)
    origin = int(segments[0])
    destination_states = network.get_states(segments[-1:])[0]
    destination = WeightedStates.from_states(*destination_states)
    state_sets = [routes.compute_states(network)]
    for factors, min_visits in references:
        forward = solve_from_origins(design.symbolic, factors, WeightedStates.from_states(origin))
        backward = solve_to_destinations(design.symbolic, factors, destination)
        state_sets.append(find_corridor(design.graph, origin, forward, backward, min_visits).states)
    states = np.append(origin, np.setdiff1d(np.concatenate(state_sets), origin))
    turns, tails, heads = list_inner_turns(design, states)
    link_sizes = np.zeros(len(turns))
    if design.has_link_size:
        link_sizes = design.compute_link_sizes(segments, network.turns.state_segment[states])[heads]
    destinations = np.flatnonzero(np.isin(states, destination_states))
    return _Subgraph(len(states), turns, tails, heads, link_sizes, destinations)


def _join_subgraphs(
    design: Design, subgraphs: Sequence[_Subgraph], groups: Sequence[Ints], attributes: Floats
) -> CorridorBatch:
    state_offsets = compute_offsets([subgraph.state_count for subgraph in subgraphs])

    def renumber_states(arrays: Sequence[Ints]) -> Array:
        offsets = state_offsets[:-1].repeat(list(map(len, arrays)))
        return (np.concatenate(arrays) + offsets).astype(np.int32)

    tails = renumber_states([subgraph.tails for subgraph in subgraphs])
    heads = renumber_states([subgraph.heads for subgraph in subgraphs])
    destinations = renumber_states([subgraph.destinations for subgraph in subgraphs])
    route_corridor = np.arange(len(groups)).repeat(list(map(len, groups)))
    pairs = ODPairs(
        WeightedStateSets.from_states(state_offsets[:-1]),
        WeightedStateSets(
            compute_offsets([len(subgraph.destinations) for subgraph in subgraphs]),
            WeightedStates(destinations, np.zeros(len(destinations))),
        ),
        route_corridor,
        route_corridor,
    )
    return CorridorBatch(
        design,
        analyze_pattern(int(state_offsets[-1]), tails, heads),
        pairs,
        np.concatenate(groups),
        attributes,
        compute_offsets([len(subgraph.turns) for subgraph in subgraphs]),
        np.concatenate([subgraph.turns for subgraph in subgraphs]).astype(np.int32),
        np.concatenate([subgraph.link_sizes for subgraph in subgraphs]),
    )
