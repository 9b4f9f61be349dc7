"""Finding the waypoint at fault when no route connects a query's waypoints."""

from collections.abc import Callable, Sequence

import numpy as np

from irl_core.models.route_choice.endpoints import build_destination_states, build_origin_states
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.route_choice.snapping import SnappedLocation, format_waypoint_name
from irl_core.solver import read_log_weights, solve_from_origins, solve_to_destinations
from irl_core.utils.cancellation import declare_long_step


def explain_disconnection(
    model: RouteModel,
    locations: Sequence[SnappedLocation],
    connect: Callable[[RouteModel, Sequence[SnappedLocation]], object | None],
) -> str:
    """Return an error message that starts with the name of the waypoint at fault.

    Args:
        model: The model, possibly with closures.
        locations: The origin, any stops and the destination, which no route connects.
        connect: Returns None if no route of a model connects some locations.
    """
    declare_long_step()
    end_index = 1
    while end_index < len(locations) - 1 and connect(model, locations[: end_index + 1]) is not None:
        end_index += 1
    open_model = model.without_closures
    if open_model is not None and connect(open_model, locations[: end_index + 1]) is not None:
        cause = "a closure cuts off every route"
    else:
        cause = "no legal route leads"
        model = open_model or model
    if _is_start_at_fault(model, locations[end_index - 1], locations[end_index]):
        name = format_waypoint_name(end_index - 1, len(locations))
        return f"{name}: {cause} from this waypoint to the next one"
    name = format_waypoint_name(end_index, len(locations))
    return f"{name}: {cause} to this waypoint from the previous one"


def _is_start_at_fault(model: RouteModel, start: SnappedLocation, end: SnappedLocation) -> bool:
    """Return whether the start of a leg is connected to fewer states than its end."""
    factors = model.components[0].factors
    origins = build_origin_states(model, start).get_weighted_states(0)
    destinations = build_destination_states(model, end).get_weighted_states(0)
    if not np.isfinite(origins.log_weight).any():
        return True
    forward = read_log_weights(solve_from_origins(model.symbolic, factors, origins))
    if np.isfinite(forward[destinations.state]).any():
        return True  # a stop that can be left only in a direction in which no route arrives
    backward = read_log_weights(solve_to_destinations(model.symbolic, factors, destinations))
    return bool(np.isfinite(forward).sum() < np.isfinite(backward).sum())
