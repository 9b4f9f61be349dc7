"""Select-link analysis: the flows of only those trips that drive on some selected segments."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from irl_core.models.route_choice.closures import Closures, apply_closures
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.route_choice.od_batch import ODBatch
from irl_core.utils.arrays import Array, Floats


def assign_select_link(
    model: RouteModel,
    build_batch: Callable[[RouteModel], ODBatch],
    trip_counts: Floats,
    selected_segments: Array,
) -> tuple[Floats, Floats]:
    """Return the flows of the trips that use any of `selected_segments`, each trip counted once.

    They are all flows, less those of the routes that avoid the selection. Within a component,
    those routes have the distribution of the model with the selection closed, and the total
    probability `Z(closed) / Z`.

    Args:
        model: The route model.
        build_batch: Builds the batch of pairs on a variant of `model`.
        trip_counts: The trips of each pair, shape (pair_count,).
        selected_segments: Segment indices.

    Returns:
        The flow on each segment, and the number of each pair's trips that use the selection.
    """
    [avoiding_model] = apply_closures([model], Closures.from_segments(selected_segments))
    flows = np.zeros(model.network.segment_count)
    selected_counts = np.zeros(len(trip_counts))
    for index, weight in enumerate(model.mixture_weights):
        all_flows, log_z = build_batch(_isolate_component(model, index)).assign_trips(trip_counts)
        avoiding_batch = build_batch(_isolate_component(avoiding_model, index))
        is_routed = np.isfinite(log_z)
        log_fractions = np.zeros(len(trip_counts))  # of the trips that avoid the selection
        log_fractions[is_routed] = avoiding_batch.compute_logsums()[is_routed] - log_z[is_routed]
        avoiding_counts = trip_counts * np.exp(np.minimum(log_fractions, 0))
        avoiding_flows, _ = avoiding_batch.assign_trips(avoiding_counts)
        flows += weight * np.maximum(all_flows - avoiding_flows, 0)
        selected_counts += weight * (trip_counts - avoiding_counts)
    return flows, selected_counts


def _isolate_component(model: RouteModel, component_index: int) -> RouteModel:
    return replace(model, components=(model.components[component_index],), mixture_weights=(1.0,))
