"""A sparse direct solver for sums over all walks of a weighted directed graph.

With `M[a, b] = exp(−cost(a→b))`, the entry `Z[o, d]` of `Z = (I − M)⁻¹ = Σ Mⁿ` is the partition
function: the total weight of all walks from state `o` to state `d`. In the max-product semiring,
the same code is a customisable contraction hierarchy (CCH), and finds shortest paths.

| Module           | Sparse direct solver                      | CCH                 |
|------------------|-------------------------------------------|---------------------|
| `ordering`       | Nested dissection                         | Contraction order   |
| `symbolic`       | Supernodal analysis                       | Contraction         |
| `numeric`        | Multifrontal LU factorisation             | Customisation       |
| `refactorisation`| Partial refactorisation                   | Partial update      |
| `forward_solve`  | Sparse forward substitution               | Upward search       |
| `backward_solve` | Back substitution, on demand              | Lazy RPHAST         |
| `pair_query`     | Single entries of the inverse             | Many-to-many query  |
| `pair_plan`      | Their division among blocks and threads   |                     |
| `labels`         | Stored forward substitutions              | Hub labels          |
| `adjoint`        | Adjoint factorisation, selected inversion |                     |

`partition` batches pair queries and returns their gradient. `paths`, `shortest_walks` and `astar`
extract single walks, and `corridor` the states that one pair is likely to visit. Other packages
import only from this module. See docs/solver.md.
"""

from irl_core.solver.astar import find_shortest_walk
from irl_core.solver.backward_solve import (
    LazySolution,
    SolveBuffers,
    allocate_buffers,
    build_solution,
    join_solutions,
    read_log_weight,
    read_log_weights,
    restart_solution,
    solve_from_origins,
    solve_to_destinations,
)
from irl_core.solver.corridor import Corridor, find_corridor
from irl_core.solver.forward_solve import WeightedStates
from irl_core.solver.labels import (
    LabelLayout,
    Labels,
    OriginLabels,
    allocate_destination_labels,
    allocate_origin_labels,
    build_label_layout,
    fill_destination_labels,
    query_labels,
    solve_origin_labels,
    solve_to_labels,
)
from irl_core.solver.numeric import Factors, compute_log_barrier, factorise
from irl_core.solver.ordering import order_states
from irl_core.solver.pair_plan import (
    PairPlan,
    choose_partition_count,
    partition_pairs,
    plan_pair_query,
)
from irl_core.solver.pair_query import ODPairs, WeightedStateSets
from irl_core.solver.partition import (
    ExpectedCounts,
    compute_expected_counts,
    compute_log_partitions,
    compute_planned_counts,
)
from irl_core.solver.paths import (
    STOP,
    Graph,
    PathSampler,
    ValueFunction,
    Walk,
    append_shortest_walk,
    build_values,
    draw_walk,
    get_stop_value,
    read_arc_value,
    read_state_value,
    select_best_action,
    solve_values,
)
from irl_core.solver.refactorisation import find_stale_fronts, refactorise
from irl_core.solver.shortest_walks import WalkQueue, create_walk_queue, peek_log_weight, pop_walk
from irl_core.solver.symbolic import SymbolicFactorization, analyze_pattern

__all__ = [
    "STOP",
    "Corridor",
    "ExpectedCounts",
    "Factors",
    "Graph",
    "LabelLayout",
    "Labels",
    "LazySolution",
    "ODPairs",
    "OriginLabels",
    "PairPlan",
    "PathSampler",
    "SolveBuffers",
    "SymbolicFactorization",
    "ValueFunction",
    "Walk",
    "WalkQueue",
    "WeightedStateSets",
    "WeightedStates",
    "allocate_buffers",
    "allocate_destination_labels",
    "allocate_origin_labels",
    "analyze_pattern",
    "append_shortest_walk",
    "build_label_layout",
    "build_solution",
    "build_values",
    "choose_partition_count",
    "compute_expected_counts",
    "compute_log_barrier",
    "compute_log_partitions",
    "compute_planned_counts",
    "create_walk_queue",
    "draw_walk",
    "factorise",
    "fill_destination_labels",
    "find_corridor",
    "find_shortest_walk",
    "find_stale_fronts",
    "get_stop_value",
    "join_solutions",
    "order_states",
    "partition_pairs",
    "peek_log_weight",
    "plan_pair_query",
    "pop_walk",
    "query_labels",
    "read_arc_value",
    "read_log_weight",
    "read_log_weights",
    "read_state_value",
    "refactorise",
    "restart_solution",
    "select_best_action",
    "solve_from_origins",
    "solve_origin_labels",
    "solve_to_destinations",
    "solve_to_labels",
    "solve_values",
]
