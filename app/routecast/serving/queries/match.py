"""`/v1/match`: the route that a trace took."""

import numpy as np
from typing_extensions import TypedDict

from irl_core.matching.results import BreakReason, Matches, Status
from irl_core.matching.u_turns import build_piece_lines, compute_step_extents
from irl_core.network.geometry import interpolate_points
from irl_core.network.network import Network
from irl_core.utils.arrays import Array
from routecast.serving.requests import ContextRequest, Trace
from routecast.serving.resolver import RequestResolver
from routecast.serving.responses import ContextResponse, LatLon, Path


class MatchRequest(ContextRequest):
    trace: Trace


class Piece(Path):
    first_point: int
    last_point: int
    confidence: float
    reason: str | None


class MatchedPoint(TypedDict):
    status: str
    piece: int | None
    segment: str | None
    lat: float | None
    lon: float | None
    distance_m: float | None


class Position(LatLon):
    segment: str
    probability: float


class Match(TypedDict):
    pieces: list[Piece]
    points: list[MatchedPoint]
    current: list[Position]
    start_matched: bool
    end_matched: bool
    noise_m: float


class MatchResponse(Match, ContextResponse):
    pass


def serialize_match(network: Network, matches: Matches) -> Match:
    """Return the match of one trace."""
    statuses = matches.fixes["status"]
    return {
        "pieces": _serialize_pieces(network, matches),
        "points": _serialize_matched_points(network, matches),
        "current": _serialize_current_positions(network, matches.current[0]),
        "start_matched": bool(statuses[0] == Status.MATCHED),
        "end_matched": bool(statuses[-1] == Status.MATCHED),
        "noise_m": round(float(matches.trips["noise"][0]), 1),
    }


def _serialize_pieces(network: Network, matches: Matches) -> list[Piece]:
    state_offsets = matches.state_offsets
    segments = network.turns.state_segment[matches.states]
    extents = compute_step_extents(network, matches)
    point_offsets, points = build_piece_lines(network, state_offsets, segments, extents)
    step_lengths_m = extents.end_m - extents.start_m
    pieces: list[Piece] = []
    for index, piece in enumerate(matches.pieces):
        steps = slice(*state_offsets[index : index + 2])
        coordinates = points[point_offsets[index] : point_offsets[index + 1]].tolist()
        pieces.append(
            {
                "segments": network.format_segment_ids(segments[steps]),
                "geometry": {"type": "LineString", "coordinates": coordinates},
                "length_m": round(float(step_lengths_m[steps].sum()), 2),
                "first_point": int(piece["first_fix"]),
                "last_point": int(piece["last_fix"]),
                "confidence": round(float(piece["confidence"]), 3),
                "reason": BreakReason(int(piece["break_reason"])).name.lower()
                if piece["break_reason"]
                else None,
            }
        )
    return pieces


def _serialize_matched_points(network: Network, matches: Matches) -> list[MatchedPoint]:
    fixes = matches.fixes
    status_names = np.array([status.name.lower() for status in Status])
    points: list[MatchedPoint] = [
        {
            "status": status_name,
            "piece": None,
            "segment": None,
            "lat": None,
            "lon": None,
            "distance_m": None,
        }
        for status_name in status_names[fixes["status"]].tolist()
    ]
    matched_indices = np.flatnonzero(fixes["status"] == Status.MATCHED)
    steps = fixes["step"][matched_indices]
    segments = network.turns.state_segment[matches.states[steps]]
    rows = zip(
        matched_indices.tolist(),
        (matches.state_offsets.searchsorted(steps, "right") - 1).tolist(),
        network.format_segment_ids(segments),
        interpolate_points(network, segments, fixes["offset_m"][matched_indices]).tolist(),
        fixes["distance"][matched_indices].round(1).tolist(),
        strict=True,
    )
    for fix_index, piece_index, segment_id, (lon, lat), distance_m in rows:
        point = points[fix_index]
        point["piece"] = piece_index
        point["segment"] = segment_id
        point["lat"] = lat
        point["lon"] = lon
        point["distance_m"] = distance_m
    return points


def _serialize_current_positions(network: Network, hypotheses: Array) -> list[Position]:
    hypotheses = hypotheses[hypotheses["state"] >= 0]
    segments = network.turns.state_segment[hypotheses["state"]]
    rows = zip(
        network.format_segment_ids(segments),
        interpolate_points(network, segments, hypotheses["offset_m"]).tolist(),
        hypotheses["probability"].tolist(),
        strict=True,
    )
    return [
        {"segment": segment_id, "lat": lat, "lon": lon, "probability": probability}
        for segment_id, (lon, lat), probability in rows
    ]


def handle_match(resolver: RequestResolver, request: MatchRequest) -> MatchResponse:
    """Return the route of a trace, and the status of each fix."""
    common_fields = resolver.build_common_fields(request)
    matches = resolver.match_fixes(resolver.parse_trace(request.trace))
    return {**common_fields, **serialize_match(resolver.model.network, matches)}
