"""A model's costs and times as OSRM's segment speed file and turn penalty file.

OSRM's weight of a route is the sum of length / rate over its pairs of adjacent nodes, plus the
weight penalties of its turns. Its duration is the same sum with speeds and duration penalties.
"""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from irl_core.errors import InputError, NoRouteError
from irl_core.models.fleet_model import FleetModel
from irl_core.models.route_choice.distribution import RouteDistribution
from irl_core.network.features import Costs
from irl_core.network.geometry import sum_along_route
from irl_core.network.network import Network
from irl_core.trips.context import TripContext
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Floats, compute_row_indices, concatenate_ranges
from irl_core.utils.atomic_write import write_atomically

SEGMENT_SPEED_FILE_NAME = "segment-speeds.csv"
TURN_PENALTY_FILE_NAME = "turn-penalties.csv"
# Below this range, rounding weights to tenths changes routes. Above it, turn weights overflow.
_SECONDS_PER_NAT_BOUNDS = 10.0, 100.0
_MAX_TURN_WEIGHT = 3000.0  # OSRM stores tenths in 16 bits, and aborts on an overflow
_MAX_RATE = 10_000.0  # metres per unit of weight, for a segment that costs nothing
_MIN_SPEED_KMH = 0.1  # a speed or a rate of 0 closes the segment in OSRM
_MIN_RATE = 0.001
_MIN_LENGTH_M = 0.01
_MIN_DIVISOR = 0.001
_SAMPLE_ROUTE_COUNT = 300
_KMH_PER_MPS = 3.6
_RELAXATION_TOLERANCE = 1e-6  # nats


class OsrmTables(NamedTuple):
    """The rows of the two files, sorted by their node ids."""

    segment_speeds: pl.DataFrame  # from_node, to_node, speed in km/h, rate
    turn_penalties: pl.DataFrame  # from_node, via_node, to_node, duration in s, weight


def build_osrm_tables(
    model: FleetModel, context: TripContext, weight_per_second: float = 1.0
) -> OsrmTables:
    """Return the tables for trips in `context`.

    A typical route's weight is `weight_per_second` times its duration.

    Raises:
        InputError: The map has no OSM node ids.
    """
    network = model.network
    _check_osm_node_ids(network)
    costs = model.route_choice.get_model(context).costs
    segment_seconds = model.travel_times.compute_segment_seconds(context)
    duration_factor, seconds_per_nat = _compute_scales(model, context, segment_seconds, costs)
    weight_per_nat = weight_per_second * seconds_per_nat

    segment_costs, turn_costs = split_costs(network, costs)
    lengths_m = np.maximum(network.segments.length, _MIN_LENGTH_M)
    durations_s = np.maximum(duration_factor * segment_seconds, _MIN_DIVISOR)
    speeds_kmh = np.maximum(_KMH_PER_MPS * lengths_m / durations_s, _MIN_SPEED_KMH)
    rates = lengths_m / np.maximum(weight_per_nat * segment_costs, lengths_m / _MAX_RATE)
    turn_weights = np.minimum(weight_per_nat * turn_costs, _MAX_TURN_WEIGHT)
    return OsrmTables(
        _build_speed_table(network, speeds_kmh, np.maximum(rates, _MIN_RATE)),
        _build_penalty_table(network, turn_weights),
    )


def write_osrm_tables(tables: OsrmTables, output_directory: Path) -> tuple[Path, Path]:
    """Write both files, and return their paths. Raises InputError if one can't be written."""
    speed_path = output_directory / SEGMENT_SPEED_FILE_NAME
    penalty_path = output_directory / TURN_PENALTY_FILE_NAME
    # The files only make sense as a pair, so neither is replaced until both are written.
    with (
        write_atomically(speed_path) as temporary_speed_path,
        write_atomically(penalty_path) as temporary_penalty_path,
    ):
        tables.segment_speeds.write_csv(temporary_speed_path, include_header=False)
        tables.turn_penalties.write_csv(temporary_penalty_path, include_header=False)
    return speed_path, penalty_path


def split_costs(network: Network, costs: Costs) -> tuple[Floats, Floats]:
    """Return non-negative costs of segments and of turns, which rank routes as `costs` does.

    Learned costs may be negative, and OSRM's may not. Johnson's reweighting removes them, and
    changes the cost of all routes between two segments by the same amount. Each segment then takes
    the cost of the cheapest turn into it, because OSRM has no turn where a road merely continues.

    Returns:
        Nats, in shapes (segment_count,) and (turn_count,). A turn's exclude its segment's.
    """
    potentials = np.zeros(network.segment_count)
    np.minimum.at(potentials, network.turns.state_segment, _compute_potentials(network, costs.turn))
    reduced_costs = costs.turn + potentials[network.turn_from_segment]
    reduced_costs -= potentials[network.turn_segment]
    reduced_costs = np.maximum(reduced_costs, 0)  # via-way states share their segment's potential

    segment_costs = np.full(network.segment_count, np.inf)
    np.minimum.at(segment_costs, network.turn_segment, reduced_costs)
    has_no_entry = np.isinf(segment_costs)
    segment_costs[has_no_entry] = np.maximum(costs.segment[has_no_entry], 0)
    return segment_costs, reduced_costs - segment_costs[network.turn_segment]


def _compute_potentials(network: Network, turn_costs: Floats) -> Floats:
    """Return the cost of the cheapest walk into each state, by the Bellman-Ford algorithm.

    It terminates because a model whose partition function converges has no negative cycle.
    """
    turns = network.turns
    potentials = np.zeros(network.state_count)
    active_turns = np.flatnonzero(turn_costs < 0)
    while len(active_turns):
        heads = turns.head[active_turns]
        candidates = potentials[turns.tail[active_turns]] + turn_costs[active_turns]
        improved_states = np.unique(heads[candidates < potentials[heads] - _RELAXATION_TOLERANCE])
        np.minimum.at(potentials, heads, candidates)
        starts = turns.first_out[improved_states]
        active_turns = concatenate_ranges(starts, turns.first_out[improved_states + 1] - starts)
    return potentials


def _compute_scales(
    model: FleetModel, context: TripContext, segment_seconds: Floats, costs: Costs
) -> tuple[float, float]:
    """Return the seconds of duration per second of `segment_seconds`, and per nat of `costs`.

    routecast's duration is not a sum over segments, so the first scale makes the sum a typical
    trip's duration. The second makes its weight equal that duration, as in OSRM's car profile. Then
    OSRM neither prefers nor avoids the roads that the files omit. Both are medians over a fixed
    sample of routes whose ends are drawn from the destination prior.
    """
    network = model.network
    route_model = model.route_choice.get_model(context)
    prior = model.destination_model.prior
    density = prior.narrow_density.astype(float)
    rng = np.random.default_rng(0)
    cell_pairs = rng.choice(len(density), (_SAMPLE_ROUTE_COUNT, 2), p=density / density.sum())
    pairs = prior.cells.representative_segments[cell_pairs, 0]
    ratios = []
    for origin, destination in pairs.tolist():
        with suppress(NoRouteError):
            distribution = RouteDistribution.from_waypoints(route_model, origin, destination)
            route = distribution.find_shortest_route()
            extent = route.segments, route.start, route.end
            _, median_s, _ = model.travel_times.predict_route_duration(network, context, *extent)
            driving_s = sum_along_route(network, segment_seconds, *extent)
            steps = Routes.from_segments(
                network, np.array([0, len(route.segments)]), route.segments
            )
            cost = steps.compute_costs(costs.turn)[0] + costs.segment[route.segments[0]]
            ratios.append(median_s / np.maximum([driving_s, cost], _MIN_DIVISOR))
    duration_factor, seconds_per_nat = np.median(ratios or [(1.0, 0.0)], axis=0)
    return float(duration_factor), float(np.clip(seconds_per_nat, *_SECONDS_PER_NAT_BOUNDS))


def _check_osm_node_ids(network: Network) -> None:
    """Link tables state their lengths, and the bends of a simplified graph have negative ids."""
    if (
        not network.has_coordinates
        or network.summary.get("has_stated_lengths")
        or network.shapes.node.min() < 0
    ):
        raise InputError(
            "OSRM's files name roads by OSM node ids, and this model's map has nodes without one, "
            "as a link table or a simplified graph has; train on the OSM file that OSRM reads"
        )


def _build_speed_table(network: Network, speeds_kmh: Floats, rates: Floats) -> pl.DataFrame:
    """Return a row for each directed pair of adjacent nodes. Of overlapping ways, the best wins."""
    point_segment = compute_row_indices(network.shapes.offsets)
    start_points = np.flatnonzero(point_segment[:-1] == point_segment[1:])
    segments = point_segment[start_points]
    table = pl.DataFrame(
        {
            "from_node": network.shapes.node[start_points],
            "to_node": network.shapes.node[start_points + 1],
            "speed": speeds_kmh[segments].round(2),
            "rate": rates[segments].round(4),
        }
    )
    key_columns = ["from_node", "to_node"]
    return table.sort(*key_columns, "rate", "speed").unique(
        key_columns, keep="last", maintain_order=True
    )


def _build_penalty_table(network: Network, turn_weights: Floats) -> pl.DataFrame:
    """Return a row for each legal turn, named by its node and the nodes before and after it.

    Every duration is 0. It replaces the profile's, because the speeds include junction delays.
    """
    shapes = network.shapes
    via_points = shapes.offsets[network.turn_segment]
    table = pl.DataFrame(
        {
            "from_node": shapes.node[shapes.offsets[network.turn_from_segment + 1] - 2],
            "via_node": shapes.node[via_points],
            "to_node": shapes.node[via_points + 1],
            "duration": np.zeros(len(via_points), np.int8),
            "weight": turn_weights.round(1),
        }
    )
    key_columns = ["from_node", "via_node", "to_node"]
    return table.sort(*key_columns, "weight").unique(key_columns, keep="first", maintain_order=True)
