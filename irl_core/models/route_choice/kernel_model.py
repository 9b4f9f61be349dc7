"""A `RouteModel` in the form that compiled queries take."""

import math
import threading
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.experimental import structref

from irl_core.models.route_choice.mixture import RouteModel
from irl_core.network.features import Costs
from irl_core.network.network import Adjacency, Network, Turns
from irl_core.solver import (
    Factors,
    Graph,
    SolveBuffers,
    SymbolicFactorization,
    ValueFunction,
    WeightedStates,
    allocate_buffers,
    build_values,
)
from irl_core.utils.arrays import Bools, Floats, Indices, Ints
from irl_core.utils.borrowing import borrow_arrays
from irl_core.utils.compiled import bisect_left
from irl_core.utils.jit import compile_allocating, compile_kernel
from irl_core.utils.object_cache import cache_by_identity

_NO_CLOSURES = np.zeros(0, bool)


class Roads(NamedTuple):
    """The topology of a `Network`. The arrays have one value for each segment."""

    turns: Turns
    length_m: Floats
    reverse_segment: Indices
    from_node: Ints
    to_node: Ints
    successors: Adjacency
    predecessors: Adjacency

    @classmethod
    def from_network(cls, network: Network) -> Roads:
        """Return views of the arrays of `network`."""
        segments = network.segments
        return cls(
            network.turns,
            segments.length,
            segments.reverse_segment,
            segments.from_node,
            segments.to_node,
            Adjacency(network.turns.first_out, network.turn_segment),
            network.predecessors,
        )


class Mixture(NamedTuple):
    """The costs of a mixture of one or two components.

    A single component is repeated in each pair, so that all models have one compiled type.
    """

    log_weights: Floats  # shape (component_count,)
    costs: tuple[Costs, Costs]
    closed: Bools  # by segment, or empty


class KernelModel(structref.StructRefProxy):  # type: ignore[misc]
    """Everything that a route query reads, and its buffers. Only compiled code sees the fields.

    It is passed as one pointer. Numba would otherwise unpack about 70 arrays in every call.
    """

    roads: Roads
    mixture: Mixture
    symbolic: SymbolicFactorization
    factors: tuple[tuple[Factors, Factors], tuple[Factors, Factors]]  # by component and semiring
    buffers: tuple[SolveBuffers, SolveBuffers]  # by component; no kernel leaves state in them
    owner: Any  # keeps the arrays alive, of which the other fields hold `borrow_arrays` views


class _KernelModelType(types.StructRef):  # type: ignore[misc]
    """The Numba type of a `KernelModel`."""


structref.register(_KernelModelType)
structref.define_proxy(KernelModel, _KernelModelType, list(KernelModel.__annotations__))


def get_kernel_model(model: RouteModel) -> KernelModel:
    """Return the calling thread's compiled form of `model`, which has one or two components."""
    thread_cache = vars(_get_thread_cache(model))
    if not thread_cache:
        assert len(model.components) <= 2
        main = model.components[0]
        last = model.components[-1]
        mixture = Mixture(
            np.array(
                [math.log(weight) if weight else -math.inf for weight in model.mixture_weights]
            ),
            (main.costs, last.costs),
            _NO_CLOSURES if model.closed is None else model.closed,
        )
        factors = (
            (main.factors, main.shortest_path_factors),
            (last.factors, last.shortest_path_factors),
        )
        buffers = allocate_buffers(model.symbolic), allocate_buffers(model.symbolic)
        roads = Roads.from_network(model.network)
        thread_cache["model"] = _create_model(roads, mixture, model.symbolic, factors, buffers)
    kernel_model: KernelModel = thread_cache["model"]
    return kernel_model


@cache_by_identity
def _get_thread_cache(_model: RouteModel) -> threading.local:
    return threading.local()


@compile_kernel
def _create_model(
    roads: Roads, mixture: Mixture, symbolic: SymbolicFactorization, factors: Any, buffers: Any
) -> KernelModel:
    owner = roads, mixture, symbolic, factors, buffers
    return KernelModel(*borrow_arrays(owner), owner)


# Indices of the semirings in `KernelModel.factors`. A NumPy integer is no literal to Numba, so both
# share one compiled version of a callee. The same holds for `MAIN_COMPONENT`.
SUM_PRODUCT: int = np.int64(0)  # type: ignore[assignment]
MAX_PRODUCT: int = np.int64(1)  # type: ignore[assignment]
MAIN_COMPONENT: int = np.int64(0)  # type: ignore[assignment]


class EndStates(NamedTuple):
    """The distinct states on which a route may end, with the log weight of stopping on each."""

    state: Indices
    log_weights: Floats  # shape (component_count, state_count)


@compile_allocating
def get_values(model: KernelModel, component: int, semiring: int, ends: EndStates) -> ValueFunction:
    """Return a component's value function for routes to `ends`, in that component's buffers.

    `solve_values` makes it valid, and invalidates the component's previous one.
    """
    turns = model.roads.turns
    graph = Graph(turns.first_out, turns.head, model.mixture.costs[component].turn)
    destinations = WeightedStates(ends.state, ends.log_weights[component])
    factors = model.factors[component][semiring]
    return build_values(model.symbolic, factors, graph, destinations, model.buffers[component])


@compile_allocating
def build_end_states(model: KernelModel, segments: Indices, costs: Floats) -> EndStates:
    """Return all states of `segments`, whose `costs` have shape (component_count, segments)."""
    state_segment = model.roads.turns.state_segment
    segment_count = len(model.roads.length_m)
    entries = []
    for index, segment in enumerate(segments):
        entries.append((np.int64(segment), index))
        state = bisect_left(state_segment, segment, segment_count, len(state_segment))
        while state < len(state_segment) and state_segment[state] == segment:  # via-way states
            entries.append((np.int64(state), index))
            state += 1
    ends = EndStates(np.empty(len(entries), np.int32), np.empty((len(costs), len(entries))))
    for entry in range(len(entries)):
        ends.state[entry], index = entries[entry]
        for component in range(len(costs)):
            ends.log_weights[component, entry] = -costs[component, index]
    return ends
