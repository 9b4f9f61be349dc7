"""Record linkage between trip catalogs: which incoming trips are versions of stored ones.

An id alone identifies nothing, because exports reuse ids. So rules are applied from the strongest
evidence to the weakest, each to the trips that are still unlinked, and links are one to one. If
no rule applies, both trips are kept. docs/operations.md states the rules for users.
"""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

_MIN_REMATCHED_LENGTH_FRACTION = 0.98  # a shorter route on another map does not replace a route
# The columns that say how a trip was delivered, rather than what was driven.
_DELIVERY_COLUMNS = "id_key", "options_key", "file_key", "source"
# Two versions of a trip agree on at least one of these lists of columns.
_BLOCKING_KEYS = ["fingerprint"], ["trace_key"], ["leading_key"], ["departure_s"], ["id_key", "day"]
_DAY_S = 86_400


def _select_stored(name: str) -> pl.Expr:
    """In a table of pairs, select the stored trip's column. `pl.col` is the incoming trip's."""
    return pl.col(f"{name}_stored")


def _is_equal(name: str) -> pl.Expr:
    return pl.col(name) == _select_stored(name)


def _is_known(name: str) -> pl.Expr:
    return pl.col(name) != 0


_ALWAYS = pl.lit(value=True)
_HAS_DEPARTURE = _is_known("departure_s")
_HAS_DURATION = pl.col("arrival_s") > pl.col("departure_s")
# Scheduled and date-only departures are whole minutes, and are often equal for different trips.
_HAS_MEASURED_DEPARTURE = pl.col("departure_s") % 60 != 0
_HAS_SAME_DRIVER = _is_equal("driver") & _is_known("driver")
_HAS_COMPATIBLE_DRIVER = (
    _is_equal("driver") | (pl.col("driver") == 0) | (_select_stored("driver") == 0)
)
_IS_FORMAT_1 = _select_stored("point_count") == 0


class _Rule(NamedTuple):
    """Links trips in `scope` that have equal `keys`, if the pair satisfies `condition`."""

    keys: Sequence[str]
    scope: pl.Expr = _ALWAYS
    condition: pl.Expr = _ALWAYS


_EXACT_RULES = (
    _Rule(["fingerprint"]),
    # A copy under another trip id.
    _Rule(["trace_key", "departure_s"], _is_known("trace_key"), _HAS_COMPATIBLE_DRIVER),
    # Corrected times. GPS noise never repeats, so equal fixes come from one trip.
    _Rule(["id_key", "trace_key"], _is_known("start_key")),
    # A corrected or truncated end.
    _Rule(["id_key", "departure_s", "start_key"], _HAS_DEPARTURE & _is_known("start_key")),
    _Rule(["id_key", "leading_key"], ~_HAS_DEPARTURE & _is_known("leading_key")),
    # Corrected fixes.
    _Rule(["id_key", "departure_s", "source"], _HAS_DEPARTURE & _is_known("id_key")),
    _Rule(
        ["id_key", "departure_s"],
        _HAS_DEPARTURE & _is_known("id_key"),
        _HAS_SAME_DRIVER
        | (_HAS_COMPATIBLE_DRIVER & _HAS_DURATION & _is_equal("arrival_s"))
        | (_HAS_COMPATIBLE_DRIVER & _HAS_MEASURED_DEPARTURE & _is_equal("origin_key")),
    ),
    # Of a trip from a format 1 store, only the fingerprint, times, route and driver are known.
    _Rule(
        ["departure_s", "arrival_s", "origin_key"],
        _HAS_DURATION,
        _IS_FORMAT_1 & _HAS_COMPATIBLE_DRIVER,
    ),
    _Rule(["departure_s", "driver"], _HAS_MEASURED_DEPARTURE & _is_known("driver"), _IS_FORMAT_1),
    # Two taxis do leave one rank in the same second, so the origin alone is not enough.
    _Rule(
        ["departure_s", "origin_key", "source"],
        _HAS_MEASURED_DEPARTURE,
        _IS_FORMAT_1 & _HAS_COMPATIBLE_DRIVER,
    ),
)
# Trips that overlap in time are linked if they share their id and one of these.
_OVERLAP_RULES = (
    _Rule(["id_key", "source"]),
    _Rule(["id_key", "driver"], _is_known("driver")),
    _Rule(["id_key", "start_key"], _is_known("start_key")),
)

_IS_REINTERPRETED = _is_equal("file_key") & ~_is_equal("options_key")
_HAS_SAME_CONTENT = _is_equal("content_key")
# The last point is not compared, because a file may end in the middle of a number.
_IS_PREFIX = (
    (pl.col("point_count") < _select_stored("point_count"))
    & _select_stored("point_hashes").bin.starts_with(pl.col("point_hashes").bin.head(-1))
    & ~_is_equal("end_key")
)
_IS_FORMAT_1_PREFIX = (
    _IS_FORMAT_1 & _is_equal("origin_key") & (pl.col("arrival_s") < _select_stored("arrival_s"))
)
_IS_TRUNCATED = (_IS_PREFIX | _IS_FORMAT_1_PREFIX) & _is_equal("departure_s") & ~_IS_REINTERPRETED
# A file that is only being read again must not undo what a later file delivered.
_IS_SUPERSEDED = (
    pl.col("is_reread") & ~_select_stored("is_reread") & ~_is_equal("file_key") & ~_IS_FORMAT_1
)
_IS_CUT_BY_MAP = (
    ~_is_equal("map_key")
    & (pl.col("length_m") < _MIN_REMATCHED_LENGTH_FRACTION * _select_stored("length_m"))
    & (_HAS_SAME_CONTENT | _is_equal("file_key") | _IS_FORMAT_1)
)


def merge_catalogs(stored: pl.DataFrame, incoming: pl.DataFrame) -> pl.DataFrame:
    """Return one row for each trip of both catalogs: that of the version which is to be kept.

    A version without a driver takes the driver of the other version, so that erasure finds it.
    Beyond the catalog's columns, both frames have `is_reread`: the row's file was ingested before.
    """
    if stored.is_empty() or incoming.is_empty():
        return pl.concat([stored, incoming])
    # Joins return rows in any order, and a cluster that repeats this must get the same catalog.
    links = link_trips(stored, incoming).sort("index")
    stored_versions = stored[links["index_stored"]]
    pairs = incoming[links["index"]].hstack(stored_versions.rename(lambda name: f"{name}_stored"))

    is_ignored = _IS_TRUNCATED | _IS_SUPERSEDED | (_IS_CUT_BY_MAP & ~_HAS_SAME_CONTENT)
    keeps_route = is_ignored | _IS_CUT_BY_MAP | (_HAS_SAME_CONTENT & _is_equal("map_key"))
    keeps_driver = (is_ignored & (_select_stored("driver") != 0)) | (pl.col("driver") == 0)
    keeps_stored_value = dict.fromkeys(stored.columns, keeps_route)
    keeps_stored_value |= dict.fromkeys([*_DELIVERY_COLUMNS, "is_reread"], is_ignored)
    keeps_stored_value["driver"] = keeps_driver
    merged = pairs.select(
        pl.when(condition).then(_select_stored(name)).otherwise(pl.col(name)).alias(name)
        for name, condition in keeps_stored_value.items()
    )
    unlinked_stored = _drop_resegmented(drop_rows(stored, links["index_stored"]), incoming)
    return pl.concat([unlinked_stored, merged, drop_rows(incoming, links["index"])])


def merge_catalog_groups(catalog: pl.DataFrame, column: str) -> pl.DataFrame:
    """Merge the groups of rows that share a value of `column`. Later groups are newer.

    Only rows that share a blocking key with another group take part, and groups are merged as a
    balanced tree, so that thousands of small files are cheap.
    """

    def merge_tree(groups: list[pl.DataFrame]) -> pl.DataFrame:
        if len(groups) == 1:
            return groups[0]
        middle = len(groups) // 2
        return merge_catalogs(merge_tree(groups[:middle]), merge_tree(groups[middle:]))

    group_ranks = catalog[column].unique(maintain_order=True).to_frame().with_row_index("rank")
    if len(group_ranks) < 2:
        return catalog
    is_shared = pl.any_horizontal(
        _is_known(keys[0]) & (pl.col("rank").n_unique().over(keys) > 1) for keys in _BLOCKING_KEYS
    )
    rows = (
        catalog.join(group_ranks, on=column, maintain_order="left")
        .with_columns(day=pl.col("departure_s") // _DAY_S)
        .with_columns(is_shared=is_shared)
    )
    shared_rows = rows.filter("is_shared").sort("rank", maintain_order=True).select(catalog.columns)
    if shared_rows.is_empty():
        return catalog
    merged_rows = merge_tree(shared_rows.partition_by(column))
    return pl.concat([rows.filter(~pl.col("is_shared")).select(catalog.columns), merged_rows])


def link_trips(stored: pl.DataFrame, incoming: pl.DataFrame) -> pl.DataFrame:
    """Return the row numbers `index_stored` and `index` of the versions of the same trips."""
    stored = stored.with_row_index()
    incoming = incoming.with_row_index()
    links = pl.DataFrame(schema={"index": pl.UInt32, "index_stored": pl.UInt32})
    steps = [(_join_exactly, rule) for rule in _EXACT_RULES]
    steps += [(_join_by_overlap, rule) for rule in _OVERLAP_RULES]
    for join, rule in steps:
        if len(links) == min(len(stored), len(incoming)):
            return links
        pairs = join(
            _select_unlinked(stored, links["index_stored"]).filter(rule.scope),
            _select_unlinked(incoming, links["index"]).filter(rule.scope),
            rule.keys,
        )
        links = pl.concat([links, pairs.filter(rule.condition).select(links.columns).collect()])
    return pl.concat([links, _link_revised_files(stored, incoming, links)])


def drop_rows(catalog: pl.DataFrame, row_numbers: pl.Series) -> pl.DataFrame:
    """Return `catalog` without the rows at `row_numbers`."""
    return _select_unlinked(catalog.with_row_index(), row_numbers).drop("index").collect()


def _select_unlinked(catalog: pl.DataFrame, linked_indices: pl.Series) -> pl.LazyFrame:
    return catalog.lazy().filter(~pl.col("index").is_in(linked_indices.implode()))


def _join_exactly(
    stored: pl.LazyFrame, incoming: pl.LazyFrame, keys: Sequence[str]
) -> pl.LazyFrame:
    """Pair the nth incoming row that has some `keys` with the nth stored row that has them."""
    occurrence = pl.int_range(pl.len()).over(keys).alias("occurrence")
    candidates = stored.join(incoming, on=keys, how="semi", maintain_order="left")
    return incoming.with_columns(occurrence).join(
        candidates.with_columns(occurrence),
        on=[*keys, "occurrence"],
        suffix="_stored",
        coalesce=False,
    )


def _join_by_overlap(
    stored: pl.LazyFrame, incoming: pl.LazyFrame, keys: Sequence[str]
) -> pl.LazyFrame:
    """Pair each incoming row with the stored row that departs closest to it, if they overlap."""
    scope = _is_known("id_key") & _HAS_DURATION
    candidates = stored.filter(scope).join(incoming, on=keys, how="semi").sort("departure_s")
    pairs = (
        incoming.filter(scope)
        .sort("departure_s")
        .join_asof(
            candidates,
            on="departure_s",
            by=keys,
            strategy="nearest",
            suffix="_stored",
            coalesce=False,
            check_sortedness=False,
        )
    )
    return pairs.filter(
        pl.col("departure_s") < _select_stored("arrival_s"),
        _select_stored("departure_s") < pl.col("arrival_s"),
    ).unique("index_stored", keep="first", maintain_order=True)


def _link_revised_files(
    stored: pl.DataFrame, incoming: pl.DataFrame, links: pl.DataFrame
) -> pl.DataFrame:
    """Link the remaining trips by id, where a file is a revision of one of the same name.

    It is a revision if it repeats most trips of the earlier file and has the id of every other.
    """
    file_columns = ["source", "file_key"]
    repeated_counts = (
        stored[links["index_stored"]]
        .select(*file_columns, new_source=incoming["source"].gather(links["index"]))
        .filter(pl.col("source") == pl.col("new_source"))
        .group_by(file_columns)
        .len("repeated_count")
    )
    has_unique_id = _is_known("id_key") & (pl.len().over(*file_columns, "id_key") == 1)
    earlier_trips = stored.join(repeated_counts, on=file_columns).with_columns(
        has_unique_id=has_unique_id
    )
    later_trips = _select_unlinked(incoming.filter(has_unique_id), links["index"])
    pairs = (
        _select_unlinked(earlier_trips, links["index_stored"])
        .rename({"index": "index_stored"})
        .join(later_trips.select("source", "id_key", "index"), on=["source", "id_key"], how="left")
    )
    is_paired = pl.col("index").is_not_null() & pl.col("has_unique_id")
    is_revision = is_paired.all() & (pl.col("repeated_count").first() > pl.len())
    return (
        pairs.filter(is_revision.over(file_columns))
        .select(links.columns)
        .sort(links.columns)
        .unique("index", keep="first", maintain_order=True)
        .unique("index_stored", keep="first")
        .collect()
    )


def _drop_resegmented(stored: pl.DataFrame, incoming: pl.DataFrame) -> pl.DataFrame:
    """Drop the stored trips that are now part of a longer trip, because read options changed."""
    keys = ["file_key", "driver"]
    covering_trips = (
        incoming.filter(_HAS_DURATION)
        .sort("departure_s")
        .select(
            *keys,
            "departure_s",
            new_options_key="options_key",
            covered_until_s=pl.col("arrival_s").cum_max().over(keys),
        )
    )
    covered_trips = (
        stored.with_row_index()
        .join(covering_trips, on=keys, how="semi")
        .sort("departure_s")
        .join_asof(covering_trips, on="departure_s", by=keys, check_sortedness=False)
        .filter(
            pl.col("options_key") != pl.col("new_options_key"),
            pl.col("departure_s") < pl.col("covered_until_s"),
        )
    )
    return drop_rows(stored, covered_trips["index"])
