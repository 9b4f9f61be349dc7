"""The key that identifies a fix's vehicle. Fixes with different keys never share a trip."""

from collections.abc import Collection, Iterable, Iterator

import polars as pl

# `trip_id_length` makes trip 2 precede trip 10.
SORT_KEYS = ("group_number", "trip_id_length", "trip", "vehicle_key", "time")
# In sorted fixes, marks the first of those with the same group, trip id and vehicle.
STARTS_KEY = pl.any_horizontal(
    pl.int_range(pl.len()) == 0,
    *(
        pl.col(name).ne_missing(pl.col(name).shift())
        for name in ("group_number", "trip", "vehicle_key")
    ),
)


def add_sort_keys(
    fixes: pl.DataFrame, roles: Collection[str], *, has_trip_ids: bool
) -> pl.DataFrame:
    """Return `fixes` with `trip_id_length`, and with `vehicle_key`, which is null if unknown."""
    if has_trip_ids:
        # Under one trip id, `ANA` and `Ana.` are the same driver.
        name = pl.col("vehicle" if "vehicle" in roles else "driver")
        vehicle_key = name.str.normalize("NFKC").str.to_lowercase().str.strip_chars_end(".")
    else:
        names = pl.concat_str("vehicle", "driver", separator="\0", ignore_nulls=True)
        vehicle_key = pl.when(names != "").then(names)
    return fixes.with_columns(
        vehicle_key=vehicle_key, trip_id_length=pl.col("trip").str.len_bytes()
    )


def fill_vehicle_keys(blocks: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yield sorted `blocks` with each null key set to its trip id's key, if that is unique."""
    key = pl.col("vehicle_key")
    filled_key = key.fill_null(pl.when(key.min() == key.max()).then(key.min()))
    carried_rows: list[pl.DataFrame] = []
    for block in blocks:
        fixes = pl.concat([*carried_rows, block])
        yield fixes.with_columns(filled_key.over("group_number", "trip")).tail(len(block))
        # Nulls sort last, so the next block needs only the extreme keys of the last trip id.
        keyed_rows = fixes.filter(
            key.is_not_null(), group_number=fixes["group_number"][-1], trip=fixes["trip"][-1]
        )
        carried_rows = [keyed_rows.head(1), keyed_rows.tail(1)]
