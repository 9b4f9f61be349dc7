"""Closed and penalised segments. The costs are refactorised, so probabilities stay exact."""

from typing import NamedTuple

import numpy as np

from irl_core.models.route_choice.mixture import Component, RouteModel
from irl_core.network.features import Costs
from irl_core.network.network import Network
from irl_core.solver import find_stale_fronts, refactorise
from irl_core.utils.arrays import Array, Floats, Indices, Ints, sum_by_group, take_ragged
from irl_core.utils.copy_on_write import copy_for_writing
from irl_core.utils.threads import map_in_threads


class Closures(NamedTuple):
    """Penalties on segments. Those of a repeated segment add up."""

    segment: Indices
    penalty: Floats  # at least 0; infinite for a closed segment

    @classmethod
    def from_segments(cls, segments: Array) -> Closures:
        """Return closures that close all of `segments`."""
        return cls(segments, np.full(len(segments), np.inf))


def apply_closures(
    models: list[RouteModel], closures: Closures, nats_per_unit: float = 1.0
) -> list[RouteModel]:
    """Return `models`, which share a network, with `nats_per_unit` times each penalty added.

    Only the fronts that depend on the penalised segments are refactorised, once for a component
    that several models share. The result equals a full factorisation. If `models` are
    memory-mapped, it shares all unchanged pages with them.
    """
    if not len(closures.segment):
        return models
    network = models[0].network
    symbolic = models[0].symbolic
    segments, segment_indices = np.unique(closures.segment, return_inverse=True)
    penalties = nats_per_unit * sum_by_group(segment_indices, closures.penalty, len(segments))
    # Endpoints subtract fractions of segment costs, so only turn costs may be infinite.
    is_finite = penalties != np.inf
    is_closed = np.zeros(network.segment_count, np.bool_)
    is_closed[segments[~is_finite]] = True
    turns = _find_entering_turns(network, segments)
    turn_penalties = penalties[segments.searchsorted(network.turn_segment[turns])]
    stale_fronts = find_stale_fronts(symbolic, network.turns.tail[turns], network.turns.head[turns])

    def add_penalties(component: Component) -> Component:
        segment_costs = _add_at(component.costs.segment, segments[is_finite], penalties[is_finite])
        turn_costs = _add_at(component.costs.turn, turns, turn_penalties)
        return Component(
            Costs(segment_costs, turn_costs),
            refactorise(symbolic, component.factors, turn_costs, stale_fronts),
            refactorise(symbolic, component.shortest_path_factors, turn_costs, stale_fronts),
        )

    originals = {id(component): component for model in models for component in model.components}
    results = map_in_threads(add_penalties, list(originals.values()))
    penalised = dict(zip(originals, results, strict=True))
    return [
        RouteModel(
            network,
            symbolic,
            tuple(penalised[id(component)] for component in model.components),
            model.mixture_weights,
            is_closed if model.closed is None else is_closed | model.closed,
            model.without_closures or model,
        )
        for model in models
    ]


def _find_entering_turns(network: Network, segments: Array) -> Ints:
    """Return the turns into `segments`, without a scan of all turns."""
    offsets, predecessors = network.predecessors
    states, _ = network.get_states(np.unique(predecessors[take_ragged(offsets, segments)[1]]))
    _, turns = take_ragged(network.turns.first_out, states)
    return turns[np.isin(network.turn_segment[turns], segments)]


def _add_at(costs: Floats, indices: Array, penalties: Floats) -> Floats:
    """Return `costs` plus `penalties` at the distinct `indices`; with none, `costs` itself."""
    if not len(indices):
        return costs
    result = copy_for_writing(costs, indices, indices + 1)
    result[indices] += penalties
    return result
