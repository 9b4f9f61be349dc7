"""A route model on a changed network: other speeds or feature values, and more links."""

from collections.abc import Sequence

import numpy as np

from irl_core.errors import DivergenceError
from irl_core.models.route_choice.analysis import analyze_network
from irl_core.models.route_choice.context_classes import LatentClass
from irl_core.models.route_choice.linear_costs import LinearCosts, build_feature_terms
from irl_core.models.route_choice.mixture import Component, RouteModel, factorise_component
from irl_core.network.features import Costs
from irl_core.network.network import Network
from irl_core.utils.arrays import Bools, Floats, Ints
from irl_core.utils.threads import map_in_threads

_MAX_EXAMPLE_SEGMENTS = 3


def reprice_model(
    model: RouteModel, classes: Sequence[LatentClass], network: Network, original_turns: Ints
) -> RouteModel:
    """Return `model` on `network`, with the same feature weights and the same offsets.

    Args:
        model: A model without closures.
        classes: The class of each of its components.
        network: The changed network, whose first segments are those of `model`. The added
            segments and turns have no offsets.
        original_turns: For each turn of `model`, its index in `network`.

    Raises:
        DivergenceError: The changes make the sum over all routes infinite.
    """
    original = model.network
    added_count = network.segment_count - original.segment_count
    symbolic = model.symbolic
    if added_count:
        symbolic = analyze_network(network)
    original_features = LinearCosts(original, build_feature_terms(original))
    changed_features = LinearCosts(network, build_feature_terms(network))

    def reprice_class(latent_class: LatentClass) -> Component:
        weights = latent_class.parameters.feature_weights
        costs = latent_class.component.costs
        before = original_features.compute_costs(weights)
        after = changed_features.compute_costs(weights)

        # Differences come first, so that an unchanged cost stays exactly as it is.
        segment_changes = after.segment - np.pad(before.segment, (0, added_count))
        turn_changes = after.turn[original_turns] - before.turn
        segment_costs = np.pad(costs.segment, (0, added_count)) + segment_changes
        segment_offsets = segment_costs - after.segment
        turn_costs = after.turn + segment_offsets[network.turn_segment]
        turn_costs[original_turns] = costs.turn + turn_changes
        try:
            return factorise_component(symbolic, Costs(segment_costs, turn_costs))
        except DivergenceError as error:
            is_suspect = np.ones(len(turn_costs), bool)
            is_suspect[original_turns] = turn_changes < 0
            raise _build_divergence_error(network, is_suspect, turn_costs) from error

    components = tuple(map_in_threads(reprice_class, list(classes)))
    return RouteModel(network, symbolic, components, model.mixture_weights)


def _build_divergence_error(
    network: Network, is_suspect: Bools, turn_costs: Floats
) -> DivergenceError:
    """Name the cheapest of the segments that the turns `is_suspect`, new or cheaper, enter."""
    turns = np.flatnonzero(is_suspect)
    segments = network.turn_segment[turns[np.argsort(turn_costs[turns], kind="stable")]]
    examples = np.array(list(dict.fromkeys(segments.tolist()))[:_MAX_EXAMPLE_SEGMENTS], np.int64)
    return DivergenceError(
        "the scenario makes a cycle so cheap that drivers would circle for ever: the sum over all "
        "routes diverges. The cheapest segments that it changes or adds are "
        f"{', '.join(network.format_segment_ids(examples))}; make the change smaller"
    )
