"""Listing and withdrawing the trips of a store."""

from contextlib import suppress
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import polars as pl

from irl_core.errors import InputError, NoModelError
from irl_core.utils.progress import ProgressCallback
from routecast.storage.model_store import Store
from routecast.storage.remote import normalize_source_name
from routecast.storage.trip_adoption import format_unknown_source
from routecast.storage.trip_store import (
    IS_QUARANTINED,
    TripStore,
    Withdrawal,
    build_departure_predicate,
)
from routecast.storage.trip_table import TripTable
from routecast.workflows.erase import complete_pending_erasure
from routecast.workflows.publish import replace_history


def count_stored_trips(store: Store) -> dict[str, Any]:
    """Return the numbers of stored trips, in total and by source file and day.

    Raises:
        InputError: There is no such store, or a trips file is corrupt.
    """
    store.check_exists()
    trip_store = TripStore(store)
    catalog = trip_store.denylist.drop_erased_trips(trip_store.history).catalog
    trip_store.check_readable()
    time_zone = _get_time_zone(store)
    departure = pl.from_epoch(pl.col("departure_s").replace(0, None)).dt.replace_time_zone("UTC")
    counts = (
        catalog.group_by("source", day=departure.dt.convert_time_zone(time_zone).dt.strftime("%F"))
        .agg(trips=(~IS_QUARANTINED).sum(), set_aside=IS_QUARANTINED.sum())
        .sort("source", "day", nulls_last=True)
    )
    return {
        "trips": counts["trips"].sum(),
        "set_aside": counts["set_aside"].sum(),
        "time_zone": time_zone,
        "sources": counts.to_dicts(),
    }


def withdraw_trips(
    store: Store,
    source: str | Path | None,
    from_day: date | str | None,
    to_day: date | str | None,
    progress: ProgressCallback,
) -> dict[str, Any]:
    """Delete the trips that meet all the criteria, and publish a model trained without them.

    Returns:
        `removed_trips`, and either the new `version` or `emptied`.

    Raises:
        InputError: No criterion is set, a day is invalid, or no trip meets the criteria.
    """
    if not (source or from_day or to_day):
        raise InputError("name the trips to remove, by a source file, a first day or a last day")
    store.check_exists()
    with store.lock_for_writing():
        trip_store = TripStore(store)
        complete_pending_erasure(trip_store, progress)
        history = trip_store.denylist.drop_erased_trips(trip_store.history)
        trip_store.check_readable()

        time_zone = _get_time_zone(store)
        start_s = _compute_midnight(from_day, time_zone) if from_day else None
        end_s = _compute_midnight(to_day, time_zone, day_offset=1) if to_day else None
        is_withdrawn = build_departure_predicate(start_s, end_s)
        if source:
            is_withdrawn &= _build_source_predicate(history, str(source))
        withdrawn_trips = history.catalog.filter(is_withdrawn)
        if withdrawn_trips.is_empty():
            raise InputError(
                f"{store.name}: holds no such trip; `routecast trips list` shows what it holds"
            )
        withdrawal = Withdrawal(
            file_keys=sorted(withdrawn_trips["file_key"].unique()),
            start_s=start_s,
            end_s=end_s,
            fingerprints=sorted(withdrawn_trips["fingerprint"]),
        )
        trip_store.index.withdrawals.append(withdrawal)
        version = replace_history(trip_store, history.filter(~is_withdrawn), progress)
    summary: dict[str, Any] = {"removed_trips": len(withdrawn_trips)}
    return summary | ({"version": version} if version else {"emptied": True})


def _get_time_zone(store: Store) -> str:
    """Return the time zone of the live model's map, in which days are counted."""
    with suppress(InputError, NoModelError):
        return store.read_header(store.get_live_version()).metadata.time_zone
    return "UTC"


def _compute_midnight(day: date | str, time_zone: str, day_offset: int = 0) -> int:
    """Return the Unix time at which the day `day_offset` days after `day` starts."""
    try:
        parsed_day = date.fromisoformat(day) if isinstance(day, str) else day
        midnight = datetime.combine(parsed_day, time(), ZoneInfo(time_zone))
        return int((midnight + timedelta(days=day_offset)).timestamp())
    except ValueError, OverflowError:
        raise InputError(f"{day!r} is not a usable day; write it like 2024-03-31") from None


def _build_source_predicate(history: TripTable, source: str) -> pl.Expr:
    """Select the file or directory `source`, or else the one file whose path ends in it."""
    name = normalize_source_name(source)
    column = pl.col("source")
    predicate = column.is_in([source, name, format_unknown_source(name)])
    predicate |= column.str.starts_with(f"{name}/")
    if history.filter(predicate).trip_count:
        return predicate
    predicate = column.str.ends_with(f"/{source}")
    names = history.catalog.filter(predicate)["source"].unique().sort()
    if len(names) > 1:
        raise InputError(f"{source}: may be {names[0]} or {names[1]}; give the whole path")
    return predicate
