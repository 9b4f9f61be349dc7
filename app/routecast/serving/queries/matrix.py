"""`/v1/matrix`: lengths, durations and logsums between many waypoints."""

from typing import NotRequired, Self, cast

import numpy as np
from pydantic import (
    Field,
    model_validator,
)
from pydantic_core import PydanticCustomError

from irl_core.models.fleet_model import FleetModel
from irl_core.models.route_choice import snapping
from irl_core.models.route_choice.od_batch import ODBatch
from irl_core.utils.arrays import Floats
from irl_core.utils.cancellation import check_cancellation
from routecast.serving.closures import compute_delays
from routecast.serving.requests import (
    _TOO_BIG,
    MAX_MATRIX_CELLS,
    MAX_MATRIX_SIDE,
    AvoidedSegments,
    ContextRequest,
    Waypoint,
)
from routecast.serving.resolver import Conditions, RequestResolver
from routecast.serving.responses import ContextResponse


class MatrixRequest(ContextRequest):
    origins: list[Waypoint] = Field(min_length=1, max_length=MAX_MATRIX_SIDE)
    destinations: list[Waypoint] = Field(min_length=1, max_length=MAX_MATRIX_SIDE)
    avoid: AvoidedSegments = Field(default=[])

    @model_validator(mode="after")
    def _check_cell_count(self) -> Self:
        if len(self.origins) * len(self.destinations) > MAX_MATRIX_CELLS:
            raise PydanticCustomError(
                _TOO_BIG, "may have at most {n} pairs", {"n": MAX_MATRIX_CELLS}
            )
        return self


class MatrixResponse(ContextResponse):
    length_m: list[list[float | None]]
    duration_s: list[list[float | None]]
    logsum: list[list[float | None]]
    off_map: NotRequired[list[str]]


def handle_matrix(resolver: RequestResolver, request: MatrixRequest) -> MatrixResponse:
    """Return the length, duration and logsum from each origin to each destination.

    A point that is far from every road has a row or a column of None, and is listed in `off_map`.
    """
    common_fields = resolver.build_common_fields(request)
    origins = _parse_waypoints(resolver, request.origins, "origins")
    destinations = _parse_waypoints(resolver, request.destinations, "destinations")
    conditions = resolver.resolve_conditions(request.context, request.avoid)
    shape = len(origins), len(destinations)
    batch = ODBatch.from_waypoints(
        conditions.route_model, origins, destinations, *np.indices(shape).reshape(2, -1)
    )
    lengths_m, durations_s = _compute_skims(resolver.model, conditions, batch)
    logsums = np.where(np.isnan(lengths_m), np.nan, batch.compute_logsums())
    response = {
        **common_fields,
        "length_m": _serialize_matrix(lengths_m.round(2).reshape(shape)),
        "duration_s": _serialize_matrix(durations_s.round(1).reshape(shape)),
        "logsum": _serialize_matrix(logsums.reshape(shape)),
    }
    is_origin_on_map, is_destination_on_map = batch.find_on_map_ends()
    rows = np.flatnonzero(~is_origin_on_map.reshape(shape)[:, 0])
    columns = np.flatnonzero(~is_destination_on_map.reshape(shape)[0])
    off_map = [f"origins.{row}" for row in rows] + [f"destinations.{column}" for column in columns]
    if off_map:
        response["off_map"] = off_map
    return cast(MatrixResponse, response)


def _parse_waypoints(
    resolver: RequestResolver, waypoints: list[Waypoint], field_name: str
) -> list[snapping.Waypoint]:
    return [
        resolver.parse_waypoint(waypoint, f"{field_name}.{index}")
        for index, waypoint in enumerate(waypoints)
    ]


def _compute_skims(model: FleetModel, conditions: Conditions, batch: ODBatch) -> Floats:
    """Return a row of lengths and a row of median durations, with NaN for a pair with no route."""
    delays_s = compute_delays(model, conditions.route_model)
    skims = np.full((2, batch.pair_count), np.nan)
    for pairs, paths in batch.iterate_shortest_paths():
        measures = model.travel_times.measure_paths(
            model.network, conditions.context, paths, delays_s
        )
        skims[:, pairs] = measures.length_m, measures.quantiles_s[1]
    return skims


def _serialize_matrix(values: Floats) -> list[list[float | None]]:
    """Return the rows as lists, with None for NaN."""
    check_cancellation()
    cells: list[list[float | None]] = values.tolist()
    for row, column in np.argwhere(np.isnan(values)).tolist():
        cells[row][column] = None
    return cells
