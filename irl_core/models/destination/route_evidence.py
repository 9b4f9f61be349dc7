"""How well each destination cell explains the routes so far, for a batch of trips.

`Z[a, b]` is the sum of exp(-cost) over all walks from state a to state b. A trip's origin is o, its
current state c, and a destination d.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from irl_core.matching.results import MAX_CURRENT_POSITIONS
from irl_core.models.destination.cell_labels import CellLabels
from irl_core.models.destination.prefix_summary import MAX_COMPONENTS
from irl_core.models.route_choice.kernel_model import SUM_PRODUCT, KernelModel, get_kernel_model
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.solver import (
    LabelLayout,
    Labels,
    LazySolution,
    OriginLabels,
    WeightedStates,
    allocate_origin_labels,
    build_solution,
    query_labels,
    read_log_weight,
    solve_origin_labels,
)
from irl_core.utils.arrays import Array, Floats, Indices
from irl_core.utils.compiled import add_logs, expand_inline, to_int64
from irl_core.utils.jit import compile_inline, compile_kernel

_BLOCK_SIZE = 128  # labels


class RouteEvidence(NamedTuple):
    """The weights of walks, with a row for each prefix. A component that is absent has −inf.

    Attributes:
        from_origin: (prefixes, destinations) The main component's log Z[o, d].
        via_current: Likewise log(P(c) Z[o, c] Z[c, d]), summed over the possible states c.
        log_total: (prefixes,) The main component's log(P(c) Z[o, c]), summed likewise.
        current_log_weights: (prefixes, MAX_COMPONENTS, MAX_CURRENT_POSITIONS) log(P(c) Z[o, c]).
        log_joints: (prefixes, MAX_COMPONENTS) log P(component, prefix) if the trip ended at its
            current state.
    """

    from_origin: Floats
    via_current: Floats
    log_total: Floats
    current_log_weights: Floats
    log_joints: Floats

    def compute_weights_to_go(self) -> Floats:
        """Return the main component's log Z[c, d], averaged over the states c."""
        return self.via_current - self.log_total[:, None]


def compute_route_evidence(
    model: RouteModel, cell_labels: CellLabels, prefixes: Array, label_rows: Indices
) -> RouteEvidence:
    """Return the evidence for the destinations at `label_rows`, which is padded with -1."""
    count = len(prefixes)
    evidence = RouteEvidence(
        np.empty(label_rows.shape),
        np.empty(label_rows.shape),
        np.empty(count),
        np.empty((count, MAX_COMPONENTS, MAX_CURRENT_POSITIONS)),
        np.empty((count, MAX_COMPONENTS)),
    )
    labels = cell_labels.get_labels(model.components[0].factors, label_rows)
    kernel_model = get_kernel_model(model)
    _fill_evidence(kernel_model, cell_labels.layout, labels, prefixes, label_rows, evidence)
    return evidence


@expand_inline
def get_solution(
    model: KernelModel, component: int, buffer_index: int, is_from_origins: bool
) -> LazySolution:
    """Return a component's sum-product solution in one of the two buffers of `model`."""
    factors = model.factors[component][SUM_PRODUCT]
    return build_solution(model.symbolic, factors, model.buffers[buffer_index], is_from_origins)


@compile_kernel
def _fill_evidence(
    model: KernelModel,
    layout: LabelLayout,
    labels: Labels,
    prefixes: Array,
    label_rows: Indices,
    evidence: RouteEvidence,
) -> None:
    """Solve from each origin, and for the main component also from the current states.

    Consecutive prefixes with one origin share its solve.
    """
    mixture_log_weights = model.mixture.log_weights
    origin = WeightedStates(np.empty(1, np.int32), np.zeros(1))
    origin_labels = allocate_origin_labels(layout, len(origin.state))
    current_labels = allocate_origin_labels(layout, to_int64(MAX_CURRENT_POSITIONS))
    current_states = np.empty(MAX_CURRENT_POSITIONS, np.int32)
    for component in range(MAX_COMPONENTS):
        from_origin = get_solution(model, component, to_int64(0), True)
        from_current = get_solution(model, component, to_int64(1), True)
        origin.state[0] = -1
        for row in range(len(prefixes)):
            prefix = prefixes[row]
            current = WeightedStates(current_states, evidence.current_log_weights[row, component])
            evidence.log_joints[row, component] = -math.inf
            for entry in range(MAX_CURRENT_POSITIONS):
                current.state[entry] = prefix.current_states[entry]
                current.log_weight[entry] = -math.inf
            if component >= len(mixture_log_weights):
                continue
            # If no road bridges a gap, only the last piece counts, or else only the current state.
            for state, cost in (
                (prefix.origin_segment, prefix.route_costs[component]),
                (prefix.piece_segment, prefix.piece_costs[component]),
                (current.state[0], 0.0),
            ):
                if state != origin.state[0]:
                    origin.state[0] = state
                    solve_origin_labels(from_origin, layout, origin, origin_labels)
                log_z = _weigh_current_states(from_origin, prefix, current)
                if log_z > -math.inf:
                    log_joint = mixture_log_weights[component] - cost - log_z
                    evidence.log_joints[row, component] = log_joint
                    break
            if component == 0:
                solve_origin_labels(from_current, layout, current, current_labels)
                both_labels = origin_labels, current_labels
                log_weights = evidence.from_origin[row], evidence.via_current[row]
                _query_in_blocks(layout, both_labels, labels, label_rows[row], log_weights)
                evidence.log_total[row] = -math.inf
                for log_weight in current.log_weight:
                    evidence.log_total[row] = add_logs(evidence.log_total[row], log_weight)


@compile_inline
def _query_in_blocks(
    layout: LabelLayout,
    origins: tuple[OriginLabels, OriginLabels],
    labels: Labels,
    rows: Indices,
    log_weights: tuple[Floats, Floats],
) -> None:
    """Run `query_labels` for both `origins`. The second reads `labels` from the CPU cache."""
    for start in range(0, len(rows), _BLOCK_SIZE):
        stop = start + _BLOCK_SIZE
        for i in range(len(origins)):
            query_labels(layout, origins[i], labels, rows[start:stop], log_weights[i][start:stop])


@compile_inline
def _weigh_current_states(from_origin: LazySolution, prefix: Any, current: WeightedStates) -> float:
    """Write log(P(c) Z[o, c]) for each state c of `current`, and return the first's log Z[o, c]."""
    log_z = -math.inf
    for entry in range(len(current.state) - 1, -1, -1):
        if current.state[entry] >= 0:
            log_z = read_log_weight(from_origin, to_int64(current.state[entry]))
            current.log_weight[entry] = log_z + prefix.current_log_probabilities[entry]
    return log_z
