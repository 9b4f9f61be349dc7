"""Example trips and requests. They are sampled from a model, never taken from its training data."""

from base64 import b64encode
from contextlib import suppress
from typing import Any

import numpy as np

from irl_core.errors import NoRouteError
from irl_core.models.destination.prior import DestinationPrior
from irl_core.models.fleet_model import FleetModel
from irl_core.models.route_choice.distribution import Route, snap_and_connect
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.route_choice.multi_leg import MultiLegDistribution
from irl_core.simulation import sample_fixes
from irl_core.trips.context import build_trip_context
from irl_core.utils.cancellation import check_cancellation
from routecast.serving import requests, responses

_TARGET_DISTANCE_M = 3000.0  # between origin and destination, if the map is large enough
_SAMPLED_CELL_COUNT = 12
_DETOUR_POSITION = 0.5 + 0.45j  # along and across the line from origin to destination
_FIX_INTERVAL_S = 15.0
_NOISE_DEGREES = 3e-5
_DEPARTURE = 1_704_196_800  # noon on a Tuesday, UTC
_MAX_ATTEMPTS = 20


def handle_example(
    model: FleetModel, version: str, request: requests.ExampleRequest
) -> responses.ExampleResponse:
    """Return the trip of `seed` and, with `count`, the trips of that many consecutive seeds.

    Raises:
        NoRouteError: No sampled pair of cells is connected.
    """
    trips: list[responses.ExampleTrip] = []
    for seed in range(request.seed, request.seed + (request.count or 1)):
        check_cancellation()
        trips.append({"points": simulate_example_trip(model, seed, detour=request.detour)})
    response: responses.ExampleResponse = {"model_version": version, "points": trips[0]["points"]}
    if request.count is not None:
        response["trips"] = trips
    return response


def simulate_example_trip(
    model: FleetModel, seed: int, *, detour: bool = False
) -> list[responses.TimedPoint]:
    """Return the noisy fixes of a trip between two cells drawn from the destination prior.

    Raises:
        NoRouteError: No sampled pair of cells is connected.
    """
    rng = np.random.default_rng(seed)
    prior = model.destination_model.prior
    main_component = model.route_choice.base_model.components[:1]
    route_model = RouteModel(model.network, model.route_choice.symbolic, main_component)
    for _ in range(_MAX_ATTEMPTS):
        cells = _sample_waypoint_cells(prior, rng, detour)
        waypoints = prior.cells.representative_segments[cells, 0].tolist()
        with suppress(NoRouteError):
            distribution = snap_and_connect(route_model, waypoints, MultiLegDistribution)
            [route] = distribution.sample_routes(1, rng)
            fixes = sample_fixes(model.network, route, _FIX_INTERVAL_S, rng)
            fixes[:, 2] = np.round(fixes[:, 2] * _compute_time_scale(model, route, fixes[-1, 2]), 1)
            fixes[:, :2] += rng.normal(0, _NOISE_DEGREES, (len(fixes), 2))
            return [
                {"lat": lat, "lon": lon, "time": _DEPARTURE + elapsed_s}
                for lon, lat, elapsed_s in fixes.round(5).tolist()
            ]
    raise NoRouteError("no connected origin and destination were found on this map")


def build_example_requests(model: FleetModel) -> dict[str, dict[str, Any]]:
    """Return a request body for each POST path under /v1. Raises NoRouteError as above."""
    fixes = simulate_example_trip(model, seed=0)
    points = [{"lat": fix["lat"], "lon": fix["lon"]} for fix in fixes[:-1:2] + fixes[-1:]]
    endpoints = {"origin": points[0], "destination": points[-1]}
    csv_text = "lat,lon\n" + "".join(f"{point['lat']},{point['lon']}\n" for point in points)
    return {
        "match": {"trace": {"points": points}},
        "likelihood": {"trace": {"points": points}},
        "routes": endpoints | {"k": 3},
        "samples": endpoints | {"n": 2, "seed": 0},
        "flow": endpoints,
        "matrix": {"origins": points[:2], "destinations": points[-2:]},
        "destination": {"trace": {"points": points[: (len(points) + 1) // 2]}},
        "track": {
            "vehicles": [
                {
                    "id": "taxi-1",
                    "points": fixes[: (len(fixes) + 1) // 2],
                    "destination": points[-1],
                }
            ],
            "horizon_m": 500,
        },
        "nearest": points[0],
        "roads": {"z": 0, "x": 0, "y": 0},
        "example": {"seed": 0},
        "traces": {"file_name": "trip.csv", "content": b64encode(csv_text.encode()).decode()},
    }


def _compute_time_scale(model: FleetModel, route: Route, simulated_s: float) -> float:
    """Return the factor from `simulated_s`, which is near the speed limits, to the fleet's pace."""
    context = build_trip_context(_DEPARTURE, model.time_zone, {})
    _, median_s, _ = model.travel_times.predict_route_duration(
        model.network, context, route.segments, route.start, route.end
    )
    return float(median_s / max(simulated_s, 1.0))


def _sample_waypoint_cells(
    prior: DestinationPrior, rng: np.random.Generator, detour: bool
) -> list[int]:
    """Return the cells of the origin, of a stop off the direct line if `detour`, and of the end."""
    positions = prior.cell_positions
    cells = rng.choice(len(positions), _SAMPLED_CELL_COUNT, p=prior.wide_density)
    destination = int(cells[0])
    distances_m = np.abs(positions[cells[1:]] - positions[destination])
    origin = int(cells[1 + np.argmin(np.abs(distances_m - _TARGET_DISTANCE_M))])
    if not detour:
        return [origin, destination]
    displacement = positions[destination] - positions[origin]
    stop_position = positions[origin] + displacement * _DETOUR_POSITION
    return [origin, int(np.argmin(np.abs(positions - stop_position))), destination]
