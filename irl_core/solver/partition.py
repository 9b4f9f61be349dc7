"""The log partition function of many origin-destination pairs, and its gradient in one pass."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from irl_core.solver.adjoint import FactorAdjoints, factorise_adjoint
from irl_core.solver.frontal import allocate_aligned_zeros
from irl_core.solver.numeric import Factors
from irl_core.solver.pair_plan import BlockPlan, PairPlan, Part, plan_pair_query, split_into_blocks
from irl_core.solver.pair_query import (
    ODPairs,
    PairAccumulator,
    SolveAdjoints,
    backpropagate_labels,
    compute_labels,
    join_origins,
)
from irl_core.solver.symbolic import SymbolicFactorization
from irl_core.utils.arrays import Floats, Ints, compute_offsets, concatenate_ranges
from irl_core.utils.threads import map_in_threads

# The adjoint solve skips log-adjoints below this fraction of the smallest trip count, which is
# less than the rounding error.
_NEGLIGIBLE_FRACTION = 1e-18

_EMPTY = np.empty(0)
_NO_ADJOINTS = SolveAdjoints(_EMPTY, np.empty(0, np.int64), _EMPTY, _EMPTY, 0.0)


class ExpectedCounts(NamedTuple):
    """The result of `compute_expected_counts`.

    Attributes:
        log_z: (pairs,) The log partition function of each pair, or −inf if it has no walk.
        arc_counts: (arcs,) The expected number of traversals of each arc, over all trips.
        origin_counts: (origin entries,) The expected number of trips that start at each entry
            of `pairs.origins`.
    """

    log_z: Floats
    arc_counts: Floats
    origin_counts: Floats


class _PairGradient:
    """Accumulates log Z and the factors' log-adjoints over blocks of pairs, on several threads.

    Each endpoint of a block is solved once, so the work does not grow with the number of threads.
    """

    def __init__(
        self,
        symbolic: SymbolicFactorization,
        factors: Factors,
        plan: PairPlan,
        trip_counts: Floats,
    ) -> None:
        pairs, partition_count, _ = plan
        self._symbolic = symbolic
        self._factors = factors
        self._pairs = pairs
        self._partition_count = partition_count
        min_trip_count = trip_counts.min(where=trip_counts > 0, initial=np.inf)
        self._min_hub_count = _NEGLIGIBLE_FRACTION * float(min_trip_count)
        origin_counts = np.zeros(pairs.origins.offsets[-1])
        self.accumulator = PairAccumulator(
            trip_counts, np.empty(len(trip_counts)), origin_counts, _EMPTY
        )
        self._up = allocate_aligned_zeros(len(factors.up), np.float64)
        self._down = allocate_aligned_zeros(len(factors.down), np.float64)
        self._inverse_pivots = np.zeros((partition_count, len(symbolic.rank)))

    def add_block(self, plan: BlockPlan) -> None:
        """Run the three phases of the query for the pairs of one block."""
        symbolic = self._symbolic
        factors = self._factors
        pairs = self._pairs
        labels = plan.block.allocate_labels(pairs, self._partition_count)

        def label_part(part: Part) -> None:
            compute_labels(symbolic, factors, pairs.destinations, part.indices, labels)

        def join_part(thread: int, indices: Ints, adjoints: SolveAdjoints) -> None:
            accumulator = self.accumulator._replace(label_counts=labels.hub_counts[thread])
            join_origins(symbolic, factors, pairs, indices, labels, accumulator, adjoints)

        def backpropagate_part(_thread: int, indices: Ints, adjoints: SolveAdjoints) -> None:
            backpropagate_labels(symbolic, factors, pairs.destinations, indices, labels, adjoints)

        map_in_threads(label_part, plan.destination_parts)
        self._run_adjoint_solves(join_part, plan.pair_parts, self._up)
        self._run_adjoint_solves(backpropagate_part, plan.destination_parts, self._down)

    def sum_adjoints(self) -> FactorAdjoints:
        """Return the log-adjoints of all blocks so far."""
        return FactorAdjoints(self._up, self._down, self._inverse_pivots.sum(axis=0))

    def _run_adjoint_solves(
        self,
        solve_part: Callable[[int, Ints, SolveAdjoints], None],
        parts: Sequence[Part],
        triangle_adjoints: Floats,
    ) -> None:
        """Call `solve_part` in parallel, with the position and the indices of each of `parts`.

        A front's rows in `triangle_adjoints` belong to the first part that reaches it, and later
        parts increment a private copy.
        """
        symbolic = self._symbolic

        def run_part(thread: int) -> tuple[Ints, Floats]:
            indices, fronts = parts[thread]
            starts = symbolic.factor_offsets[symbolic.pivot_offsets[fronts]]
            lengths = symbolic.factor_offsets[symbolic.pivot_offsets[fronts + 1]] - starts
            offsets = compute_offsets(lengths)
            private_start = np.full(len(symbolic.front_parent), -1)
            private_start[fronts] = offsets[:-1]
            private = allocate_aligned_zeros(offsets[-1], np.float64)
            inverse_pivots = self._inverse_pivots[thread]
            adjoints = SolveAdjoints(
                triangle_adjoints, private_start, private, inverse_pivots, self._min_hub_count
            )
            solve_part(thread, indices, adjoints)
            return concatenate_ranges(starts, lengths), private

        for entries, private in map_in_threads(run_part, range(len(parts))):
            triangle_adjoints[entries] += private


def compute_log_partitions(
    symbolic: SymbolicFactorization, factors: Factors, pairs: ODPairs
) -> Floats:
    """Return log Z of each pair, shape (pairs,). It is −inf for a pair with no walk."""
    log_z = np.empty(pairs.pair_count)
    accumulator = PairAccumulator(np.zeros(pairs.pair_count), log_z, _EMPTY, _EMPTY)
    for block in split_into_blocks(symbolic, pairs):
        labels = block.allocate_labels(pairs, 0)
        compute_labels(symbolic, factors, pairs.destinations, block.destinations, labels)
        join_origins(
            symbolic, factors, pairs, block.pair_indices, labels, accumulator, _NO_ADJOINTS
        )
    return log_z


def compute_expected_counts(
    symbolic: SymbolicFactorization,
    factors: Factors,
    pairs: ODPairs,
    trip_counts: Floats,
    *,
    barrier: float = 0.0,
    partition_count: int = 1,
) -> ExpectedCounts:
    """Return log Z and the expected counts of trips whose walks have probability `weight / Z`.

    The arc counts are the negative gradient, with respect to the costs, of
    `trip_counts @ log_z + barrier * compute_log_barrier(factors)`.

    Args:
        symbolic: The symbolic factorisation.
        factors: A numeric factorisation in the (+, ×) semiring.
        pairs: The origin-destination pairs.
        trip_counts: (pairs,) The non-negative number of trips of each pair.
        barrier: The coefficient of the log-determinant barrier.
        partition_count: The number of parallel tasks. See `choose_partition_count`.
    """
    plan = plan_pair_query(symbolic, pairs, partition_count)
    return compute_planned_counts(symbolic, factors, plan, trip_counts, barrier=barrier)


def compute_planned_counts(
    symbolic: SymbolicFactorization,
    factors: Factors,
    plan: PairPlan,
    trip_counts: Floats,
    *,
    barrier: float = 0.0,
) -> ExpectedCounts:
    """Return what `compute_expected_counts` does, for pairs that are queried with many costs."""
    gradient = _PairGradient(symbolic, factors, plan, trip_counts)
    for block in plan.blocks:
        gradient.add_block(block)
    adjoints = gradient.sum_adjoints()
    # The barrier is Σ log D⁻¹[k], so it adds its coefficient to the log-adjoint of each D⁻¹[k].
    adjoints.inverse_pivots[:] += barrier
    arc_counts = factorise_adjoint(symbolic, factors, adjoints)
    accumulator = gradient.accumulator
    return ExpectedCounts(accumulator.log_z, arc_counts, accumulator.origin_counts)
