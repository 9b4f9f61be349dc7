"""A dry run of reading trips, without a map."""

from typing import Any, Unpack

from routecast.workflows.trip_source import ReadKeywords, open_trips


def inspect(trips: Any, **reading: Unpack[ReadKeywords]) -> dict[str, Any]:
    """Read `trips` as `train` would, and return the summary of how they were interpreted.

    The summary's `data` has the role of each column, the assumed time zone, the span of dates,
    the unused columns and files, and the counts of rows and trips. With no map to take a zone
    from, times without a UTC offset are UTC unless `time_zone` is passed.

    Raises:
        RoutecastError: A source is unreadable or ambiguous, or no source holds a trip.
    """
    source, stats = open_trips(trips, reading)
    for _batch in source.read(None, stats):
        pass
    return {"data": stats.build_summary()}
