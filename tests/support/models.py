"""Route models with known costs, for drawn maps."""

import numpy as np

from irl_core.matching.driven_route import DrivenRoute
from irl_core.models.route_choice.analysis import analyze_network
from irl_core.models.route_choice.detours import score_detour
from irl_core.models.route_choice.mixture import RouteModel, factorise_component
from irl_core.models.route_choice.snapping import Point
from irl_core.network.features import Costs
from irl_core.trips.routes import Routes


def build_route_model(network, metres_per_nat=100, turn=0.0, u_turn=6.0, outlier_weight=0.0):
    """Return a model whose costs are lengths, plus `turn` nats a turn and `u_turn` a U-turn.

    With an `outlier_weight`, a second component has random costs that rank routes differently.
    """
    symbolic = analyze_network(network)
    segment_costs = network.segments.length / metres_per_nat
    penalties = turn + u_turn * (network.turns.angle == 180)
    turn_costs = segment_costs[network.turn_segment] + penalties
    if not outlier_weight:
        component = factorise_component(symbolic, Costs(segment_costs, turn_costs))
        return RouteModel(network, symbolic, (component,))
    perturbations = np.random.default_rng(0).random(len(turn_costs))
    components = (
        factorise_component(symbolic, Costs(2.5 * segment_costs, 2.5 * turn_costs)),
        factorise_component(symbolic, Costs(segment_costs, turn_costs + perturbations)),
    )
    return RouteModel(network, symbolic, components, (1 - outlier_weight, outlier_weight))


def build_route(network, segments):
    """Return `Routes` with the one route through `segments`."""
    return Routes.from_segments(network, np.array([0, len(segments)]), np.asarray(segments))


def compute_route_likelihood(model, route):
    """Return the `DetourStatistics` of a complete route of one piece."""
    return score_detour(model, DrivenRoute.from_routes(model.network, route))


def build_point(drawn, name, fraction=0.5, heading=None):
    """Return the point at `fraction` of the line between two nodes, such as "ab"."""
    return Point(**drawn.point(name, fraction), heading=heading)
