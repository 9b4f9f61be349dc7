"""`/v1/traces`: the trips in an uploaded file, as the trace readers interpret it."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import pairwise
from typing import Literal, NotRequired, cast

import numpy as np
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field
from typing_extensions import TypedDict

from irl_core.errors import InputError, TooBigError
from irl_core.ingest.options import DateOrder, ReadOptions
from irl_core.tables.ingest_stats import IngestStats
from irl_core.trips.traces import Fixes, PrematchedTrips, Trips
from irl_core.utils.cancellation import check_cancellation
from routecast.serving.requests import MAX_FIXES
from routecast.serving.resolver import RequestResolver
from routecast.serving.responses import LatLon, Response

MAX_LISTED_TRIPS = 1000
MAX_LISTED_FIXES = 100_000


class TracesRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    file_name: str = Field(
        pattern=r"^[^\x00]+$", max_length=255, description="Its suffix gives the file's type"
    )
    content: Base64Bytes = Field(description="The file's bytes, in Base64")
    date_order: DateOrder | None = None
    encoding: Literal["utf-8", "utf-16", "cp1252"] | None = None
    crs: str | None = Field(default=None, pattern=r"^(?i:EPSG):[0-9]{1,6}$")


class TracePoint(LatLon):
    time: NotRequired[float]
    accuracy: NotRequired[float]
    heading: NotRequired[float]


class FileTrip(TypedDict):
    id: str
    departure: float | None
    points: list[TracePoint]


class DroppedRecords(TypedDict):
    unit: Literal["rows", "trips"]
    reason: str
    count: int
    examples: list[str]


class TracesResponse(Response):
    trips: list[FileTrip]
    truncated: bool
    dropped: list[DroppedRecords]


def handle_traces(resolver: RequestResolver, request: TracesRequest) -> TracesResponse:
    """Return the file's trips by departure, up to `MAX_LISTED_TRIPS` and `MAX_LISTED_FIXES`.

    Raises:
        InputError: The file is unreadable or ambiguous, or holds no GPS trace.
    """
    from irl_core.ingest.read import read_uploaded_trips  # most services never load the readers

    options = ReadOptions(date_order=request.date_order, encoding=request.encoding, crs=request.crs)
    stats = IngestStats()
    time_zone = resolver.model.time_zone
    trips: list[FileTrip] = []
    fix_count = 0
    is_truncated = False
    batches = read_uploaded_trips(request.file_name, request.content, options, stats, time_zone)
    with closing(batches):
        for trip_id, departure, fixes in _iterate_trips(request.file_name, batches):
            check_cancellation()
            if len(fixes.lat) > MAX_FIXES:
                stats.record_dropped("trips", f"over {MAX_FIXES:,} fixes", [trip_id])
                continue
            fix_count += len(fixes.lat)
            if len(trips) == MAX_LISTED_TRIPS or fix_count > MAX_LISTED_FIXES:
                is_truncated = True
                break
            trips.append(
                {
                    "id": trip_id,
                    "departure": None if math.isnan(departure) else departure,
                    "points": serialize_fixes(fixes),
                }
            )
    if not trips:
        raise TooBigError(
            f"{request.file_name}: every trip has over {MAX_FIXES:,} fixes; shorten one"
        )
    trips.sort(key=lambda trip: trip["departure"] or math.inf)
    dropped: list[DroppedRecords] = [
        {"unit": unit, "reason": reason, "count": count, "examples": stats.examples[unit, reason]}
        for (unit, reason), count in stats.dropped_counts.most_common()
    ]
    return {
        "model_version": resolver.version,
        "trips": trips,
        "truncated": is_truncated,
        "dropped": dropped,
    }


def serialize_fixes(fixes: Fixes) -> list[TracePoint]:
    """Return a point for each fix, without its unknown values."""
    points = [
        {
            name: value
            for name, value in zip(Fixes._fields, row, strict=True)
            if not math.isnan(value)
        }
        for row in np.column_stack(fixes).tolist()
    ]
    return cast("list[TracePoint]", points)


def _iterate_trips(
    file_name: str, batches: Iterable[Trips | PrematchedTrips]
) -> Iterator[tuple[str, float, Fixes]]:
    """Yield each trip's id, its departure in Unix seconds or NaN, and its fixes."""
    for batch in batches:
        if isinstance(batch, PrematchedTrips):
            raise InputError(f"{file_name}: holds segment or node ids, and no GPS positions")
        departures = batch.labels.departure.tolist()
        for index, (start, end) in enumerate(pairwise(batch.fix_offsets)):
            fixes = Fixes._make(column[start:end] for column in batch.fixes)
            yield batch.labels.ids[index], departures[index], fixes
