"""The rows that each kind of reply has as a table. A `geometry` is WKB."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import shapely.geometry

Row = dict[str, Any]
RowBuilder = Callable[[Mapping[str, Any]], list[Row]]


def build_route_rows(reply: Mapping[str, Any]) -> list[Row]:
    """Return a row for each route of `routes` or `samples`."""
    return [route | _encode_geometry(route["geometry"]) for route in reply["routes"]]


def build_piece_rows(reply: Mapping[str, Any]) -> list[Row]:
    """Return a row for each piece of a match."""
    return [piece | _encode_geometry(piece["geometry"]) for piece in reply["pieces"]]


def build_flow_rows(reply: Mapping[str, Any]) -> list[Row]:
    """Return a row for each segment with flow."""
    return [
        feature["properties"] | _encode_geometry(feature["geometry"])
        for feature in reply["features"]
    ]


def build_destination_rows(reply: Mapping[str, Any]) -> list[Row]:
    """Return a row for each listed destination."""
    return list(reply["destinations"])


def build_likelihood_rows(reply: Mapping[str, Any]) -> list[Row]:
    """Return a row for each driven segment, with the surprisal of the turn into it."""
    surprisals: dict[tuple[str | None, str], deque[float]] = defaultdict(deque)
    for turn in reply["turns"]:
        surprisals[turn["from"], turn["to"]].append(turn["surprise"])
    rows = []
    previous_segment = None
    for segment, line in zip(reply["segments"], reply["lines"], strict=True):
        pending = surprisals[previous_segment, segment]  # empty at the start of a piece
        surprisal = pending.popleft() if pending else 0.0
        rows.append({"segment": segment, "surprise": surprisal} | _encode_geometry(line))
        previous_segment = segment
    return rows


def build_matrix_rows(reply: Mapping[str, Any]) -> list[Row]:
    """Return a row for each pair of an origin index and a destination index."""
    rows = []
    for origin, logsums in enumerate(reply["logsum"]):
        for destination in range(len(logsums)):
            row = {"origin": origin, "destination": destination}
            for name in ("length_m", "duration_s", "logsum"):
                row[name] = reply[name][origin][destination]
            rows.append(row)
    return rows


def _encode_geometry(geojson: dict[str, Any]) -> Row:
    return {"geometry": shapely.geometry.shape(geojson).wkb}
