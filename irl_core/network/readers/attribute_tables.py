"""Users' tables keyed by segment id or OSM way id, such as custom features and closures."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from irl_core.errors import InputError
from irl_core.network.features import get_feature_names
from irl_core.network.network import CustomFeature, Network
from irl_core.network.osm_ids import parse_osm_id
from irl_core.tables.attribute_table import AttributeTable, read_attribute_table
from irl_core.tables.ingest_stats import MAX_EXAMPLES
from irl_core.utils.arrays import Floats, Ints
from irl_core.utils.hashing import find_keys, hash_rows

KEY_COLUMNS = {"segment": "segment_id", "way": "way_id osmid osm_id osm_way_id"}
# These label a row, so they are no features even where they hold numbers.
LABEL_COLUMNS = frozenset(
    {"id", "fid", "objectid", "index", "unnamed:_0", "__index_level_0__", "geometry", "wkt"}
    | {"name", "ref", "street", "note", "notes", "comment", "comments", "description", "source"}
)
TURN_KEY_COLUMNS = {
    f"{end}_{key}": f"{end}_{key}_id" for end in ("from", "to") for key in ("segment", "way")
}
_FEATURE_LAYOUTS = ("from_segment", "to_segment"), ("from_way", "to_way"), ("segment",), ("way",)
_PER_KM_UNIT = "a km with `{}` 1"
_MAX_FEATURE_COUNT = 100
_MAX_EXAMPLE_LENGTH = 80
_UNKNOWN_ID = -(2**62)  # has more digits than any valid id
NUMBER_BY_BOOLEAN = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0, "": 0.0}


class TableJoin(NamedTuple):
    """The rows of a table, joined to a network's segments or turns."""

    row: Ints  # for each segment or turn, its row in the table, or -1
    unknown: int  # the number of rows whose ids are not on the map
    examples: list[str]  # the quoted ids of a few of those


def join_table(network: Network, table: AttributeTable) -> TableJoin:
    """Return the row of each segment, or of each turn if `table` has two key columns.

    Of several rows with the same key, the last one applies.
    """
    segment_keys = (
        network.segments.way if _is_keyed_by_way(table) else np.arange(network.segment_count)
    )
    if len(table.layout) == 1:
        network_keys = hash_rows(segment_keys)
    else:
        network_keys = hash_rows(
            segment_keys[network.turn_from_segment], segment_keys[network.turn_segment]
        )
    id_columns = [table.get_strings(column) for column in table.layout]
    row_keys = hash_rows(*(_parse_keys(network, table, ids) for ids in id_columns))

    unknown_rows = np.flatnonzero(~np.isin(row_keys, network_keys))
    examples = [
        repr(" ".join(ids[row] for ids in id_columns)[:_MAX_EXAMPLE_LENGTH])
        for row in unknown_rows[:MAX_EXAMPLES]
    ]
    if not len(row_keys):
        return TableJoin(np.full(len(network_keys), -1), 0, [])
    distinct_keys, rows_from_end = np.unique(row_keys[::-1], return_index=True)
    last_rows = len(row_keys) - 1 - rows_from_end
    key_index = find_keys(distinct_keys, network_keys)
    return TableJoin(
        np.where(key_index >= 0, last_rows[key_index], -1), len(unknown_rows), examples
    )


def add_custom_features(network: Network, source: Any) -> Network:
    """Return `network` with a feature for each column of numbers or booleans in a table.

    `source` is a path or a data frame. A value keyed by `way` counts for each km driven.

    Raises:
        InputError: The table is malformed or contradicts itself, has a column that is neither a
            feature nor an annotation, or has no id that is on the map.
    """
    table = read_attribute_table(source, KEY_COLUMNS | TURN_KEY_COLUMNS, _FEATURE_LAYOUTS)
    columns = _parse_feature_columns(table)
    if not 0 < len(columns) <= _MAX_FEATURE_COUNT:
        raise InputError(
            f"{table.name}: needs 1 to {_MAX_FEATURE_COUNT} columns of numbers beside its ids"
        )
    table.reject_unknown_columns(ignored={*columns, *LABEL_COLUMNS})
    join = join_table(network, table)
    examples = ", ".join(join.examples)
    if (join.row < 0).all():
        raise InputError(f"{table.name}: no id is on this map ({examples})")
    # `estimate` computes `link_size` itself.
    if taken_names := columns.keys() & {*get_feature_names(network), "link_size"}:
        raise InputError(
            f"{table.name}: there is a feature `{min(taken_names)}` already; rename the column"
        )

    is_per_km = tuple(table.layout) == ("way",)
    on_turns = len(table.layout) == 2
    first_row = find_first_rows(table)
    features = []
    for name, row_values in columns.items():
        table.raise_for_rows(
            row_values != row_values[first_row], f"an earlier row gives this id another `{name}`"
        )
        values = np.where(join.row >= 0, row_values[join.row], 0.0)
        if is_per_km:
            values *= network.segments.length / 1000
        unit = _PER_KM_UNIT.format(name) if is_per_km else f"one unit of `{name}`"
        features.append(CustomFeature(name, unit, on_turns, values))

    notes = dict(network.summary["notes"])
    if join.unknown:
        notes[f"rows of {table.name} name nothing on this map ({examples})"] = join.unknown
    return replace(
        network,
        custom_features=(*network.custom_features, *features),
        summary=network.summary | {"notes": notes},
    )


def is_per_km_feature(feature: CustomFeature) -> bool:
    """Return whether the user's values count for each km driven, and not for each traversal."""
    return feature.unit == _PER_KM_UNIT.format(feature.name)


def _is_keyed_by_way(table: AttributeTable) -> bool:
    return table.layout[0].endswith("way")


def _parse_keys(network: Network, table: AttributeTable, ids: list[str]) -> Ints:
    """Return way ids or segment indices, with `_UNKNOWN_ID` for a text that is neither."""
    if _is_keyed_by_way(table):
        # pandas writes the integers of a column with empty cells as `7.0`.
        keys = [parse_osm_id(text.removesuffix(".0")) for text in ids]
    else:
        keys = [network.segments.find_index(text) for text in ids]
    return np.array([_UNKNOWN_ID if key is None else key for key in keys], np.int64)


def find_first_rows(table: AttributeTable) -> Ints:
    """Return, for each row, the first row with the same ids."""
    row_ids = zip(*map(table.get_strings, table.layout), strict=True)
    first_rows: dict[tuple[str, ...], int] = {}
    return np.array([first_rows.setdefault(ids, row) for row, ids in enumerate(row_ids)], np.int64)


def _parse_feature_columns(table: AttributeTable) -> dict[str, Floats]:
    columns = {}
    for name in table.extra_columns:
        if name in LABEL_COLUMNS or name.endswith("_note"):
            continue
        if table.is_numeric(name):
            columns[name] = table.parse_numbers(name, blank=0)
            continue
        texts = [text.lower() for text in table.get_strings(name)]
        if any(texts) and NUMBER_BY_BOOLEAN.keys() >= set(texts):
            columns[name] = np.array([NUMBER_BY_BOOLEAN[text] for text in texts])
    return columns
