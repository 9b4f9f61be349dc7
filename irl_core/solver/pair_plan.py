"""The division of a pair query into blocks that bound its memory, and into parts for threads.

It depends on the pairs and not on the costs, so one plan serves every gradient of a fit.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from irl_core.solver.pair_query import (
    DestinationLabels,
    ODPairs,
    WeightedStateSets,
    mark_reaches,
    measure_reaches,
)
from irl_core.solver.symbolic import SymbolicFactorization
from irl_core.utils.arrays import Array, Ints, compute_offsets
from irl_core.utils.threads import get_core_count

_LABEL_ENTRIES_PER_BLOCK = 4_000_000  # bounds the memory of the labels and of their hub counts
_STATES_PER_PAIR = 2000  # a thread's buffers for this many take as long as one pair query
_MIN_PAIRS_PER_PARTITION = 500
_MAX_PARTITIONS = 16  # each has hub counts for all labels, which are summed
_ENTRIES_PER_PIVOT = 100  # a solve's overhead for each pivot, in factor entries
_JOIN_COST = 0.1  # the time to join a pair, relative to one endpoint's solves


class PairBlock(NamedTuple):
    """Pairs whose destinations' labels are in memory together.

    Attributes:
        destinations: The indices of the distinct destinations, by rank.
        label_lengths: The number of entries in the label of each of `destinations`.
        solve_costs: The estimated time of the solve of each, in factor entries.
        pair_indices: The pairs, sorted by the rank of their origin.
    """

    destinations: Ints
    label_lengths: Ints
    solve_costs: Ints
    pair_indices: Ints

    def allocate_labels(self, pairs: ODPairs, partition_count: int) -> DestinationLabels:
        """Return uninitialised labels, with hub counts for `partition_count` partitions."""
        offsets = compute_offsets(self.label_lengths)
        start = np.empty(len(pairs.destinations.offsets) - 1, np.int64)
        start[self.destinations] = offsets[:-1]
        hub_counts = np.empty((partition_count, offsets[-1]))
        return DestinationLabels(start, np.empty(offsets[-1], np.int64), hub_counts)


class Part(NamedTuple):
    """One thread's work in one phase of a block.

    Attributes:
        indices: Those of its destinations, or of its pairs grouped by origin.
        shared_fronts: The fronts in its reach that an earlier part also reaches. Parts are ranges
            of ranks, so these are few.
    """

    indices: Ints
    shared_fronts: Ints


class BlockPlan(NamedTuple):
    """A block, with a part of its destinations and a part of its pairs for each thread."""

    block: PairBlock
    destination_parts: list[Part]
    pair_parts: list[Part]


class PairPlan(NamedTuple):
    """The result of `plan_pair_query`."""

    pairs: ODPairs
    partition_count: int
    blocks: list[BlockPlan]


def plan_pair_query(
    symbolic: SymbolicFactorization, pairs: ODPairs, partition_count: int
) -> PairPlan:
    """Return the plan for `partition_count` threads. See `choose_partition_count`."""
    blocks = [
        BlockPlan(
            block,
            _divide_destinations(symbolic, pairs, block, partition_count),
            _divide_pairs(symbolic, pairs, block, partition_count),
        )
        for block in split_into_blocks(symbolic, pairs)
    ]
    return PairPlan(pairs, partition_count, blocks)


def choose_partition_count(symbolic: SymbolicFactorization, pair_count: int) -> int:
    """Return how many threads `pair_count` pairs justify, as each has buffers for all states."""
    break_even_pairs = len(symbolic.rank) // _STATES_PER_PAIR
    pairs_per_partition = max(break_even_pairs, _MIN_PAIRS_PER_PARTITION)
    return min(get_core_count(), _MAX_PARTITIONS, pair_count // pairs_per_partition + 1)


def partition_pairs(
    symbolic: SymbolicFactorization, pairs: ODPairs, partition_count: int
) -> list[Ints]:
    """Split `pairs` into index arrays of similar cost: one forward solve per distinct endpoint."""
    order = np.argsort(
        pairs.destinations.compute_sort_keys(symbolic)[pairs.destination], stable=True
    )
    origin_costs = 1 / np.bincount(pairs.origin)[pairs.origin[order]]
    destination_costs = 1 / np.bincount(pairs.destination)[pairs.destination[order]]
    costs = origin_costs + destination_costs + _JOIN_COST
    return np.split(order, _find_boundaries(costs, partition_count))


def split_into_blocks(symbolic: SymbolicFactorization, pairs: ODPairs) -> list[PairBlock]:
    """Group `pairs` by ranges of destinations. In rank order, solves share cached factor rows."""
    destination_keys = pairs.destinations.compute_sort_keys(symbolic)
    destinations = np.flatnonzero(np.bincount(pairs.destination))
    destinations = destinations[destination_keys[destinations].argsort()]
    label_lengths, solve_costs = _measure_solves(symbolic, pairs.destinations, destinations)
    block_indices = label_lengths.cumsum() // _LABEL_ENTRIES_PER_BLOCK
    destination_blocks = np.empty(len(destination_keys), np.int64)
    destination_blocks[destinations] = block_indices

    # The keys are distinct, so that the order of the sums does not depend on the sort algorithm.
    pair_keys = pairs.origins.compute_sort_keys(symbolic).argsort().argsort()[pairs.origin]
    order = (pair_keys * pairs.pair_count + np.arange(pairs.pair_count)).argsort()
    pair_blocks = destination_blocks[pairs.destination[order]]
    boundaries = np.flatnonzero(np.diff(block_indices, prepend=-1, append=-1))
    return [
        PairBlock(
            destinations[start:stop],
            label_lengths[start:stop],
            solve_costs[start:stop],
            order[pair_blocks == block_indices[start]],
        )
        for start, stop in pairwise(boundaries.tolist())
    ]


def _divide_destinations(
    symbolic: SymbolicFactorization, pairs: ODPairs, block: PairBlock, partition_count: int
) -> list[Part]:
    groups = np.split(block.destinations, _find_boundaries(block.solve_costs, partition_count))
    return list(
        map(Part, groups, _find_shared_fronts(symbolic, pairs.destinations, groups), strict=True)
    )


def _divide_pairs(
    symbolic: SymbolicFactorization, pairs: ODPairs, block: PairBlock, partition_count: int
) -> list[Part]:
    """Split the pairs between origins, so that each origin is solved once."""
    pair_origins = pairs.origin[block.pair_indices].astype(np.int64, copy=False)
    offsets = np.flatnonzero(np.diff(pair_origins, prepend=-1, append=-1))
    origins = pair_origins[offsets[:-1]]
    _, solve_costs = _measure_solves(symbolic, pairs.origins, origins)
    costs = solve_costs + _JOIN_COST * solve_costs.mean() * np.diff(offsets)
    boundaries = _find_boundaries(costs, partition_count)
    shared_fronts = _find_shared_fronts(symbolic, pairs.origins, np.split(origins, boundaries))
    return list(
        map(Part, np.split(block.pair_indices, offsets[boundaries]), shared_fronts, strict=True)
    )


def _find_shared_fronts(
    symbolic: SymbolicFactorization, sets: WeightedStateSets, groups: Sequence[Ints]
) -> list[Ints]:
    """Return `Part.shared_fronts` for each of `groups`, which hold indices of `sets`."""
    is_claimed = np.zeros(len(symbolic.front_parent), bool)
    shared_fronts = []
    for indices in groups:
        is_reached = mark_reaches(symbolic, sets, indices)
        shared_fronts.append(np.flatnonzero(is_reached & is_claimed))
        is_claimed |= is_reached
    return shared_fronts


def _measure_solves(
    symbolic: SymbolicFactorization, sets: WeightedStateSets, indices: Ints
) -> tuple[Ints, Ints]:
    """Return the label length of each set at `indices`, and its solve's cost in factor entries."""
    label_lengths, entry_counts = measure_reaches(symbolic, sets, indices)
    return label_lengths, entry_counts + _ENTRIES_PER_PIVOT * label_lengths


def _find_boundaries(costs: Array, partition_count: int) -> Ints:
    """Return the `partition_count - 1` indices that split `costs` into runs with similar sums."""
    cumulative_costs = costs.cumsum()
    targets = cumulative_costs.max(initial=0) * np.arange(1, partition_count) / partition_count
    return np.asarray(cumulative_costs.searchsorted(targets))
