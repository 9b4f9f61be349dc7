"""Reading a table of changes to a network. See docs/scenarios.md.

In a table of closures, a row with only an id closes its road. So here too, every column is
understood, known to hold remarks, or refused.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from irl_core.errors import InputError
from irl_core.network.network import Network
from irl_core.network.readers.attribute_tables import (
    KEY_COLUMNS,
    NUMBER_BY_BOOLEAN,
    TURN_KEY_COLUMNS,
)
from irl_core.network.tags.maxspeed import MAX_SPEED_KMH, MIN_SPEED_KMH
from irl_core.tables.attribute_table import AttributeTable, read_attribute_table
from irl_core.tables.quantities import KMH_PER_UNIT
from irl_core.utils.arrays import Bools, Floats, Ints
from routecast.serving.closure_table import (
    CLOSURE_COLUMNS,
    find_id_columns,
    parse_penalties,
    select_rows,
)

type Layout = tuple[str, ...]

ROAD_LAYOUTS: tuple[Layout, ...] = ("way",), ("segment",)  # a later one outranks an earlier one
TURN_LAYOUTS: tuple[Layout, ...] = ("from_way", "to_way"), ("from_segment", "to_segment")
LINK_LAYOUT: Layout = "from_node", "to_node"

_LINK_COLUMNS = {
    "length_m": "length length_km length_mi length_ft",
    "road_class": "highway facility_type",
    "lanes": "",
    "two_way": "",
    "parallel": "",
}
_ROLES = (
    KEY_COLUMNS
    | CLOSURE_COLUMNS
    | {"closed": "", "speed_kmh": "speed speed_kph speed_mph speed_mps speed_limit free_speed"}
    | {"from_node": "from_node_id", "to_node": "to_node_id"}
    | _LINK_COLUMNS
    | TURN_KEY_COLUMNS
)
_FEATURE_PREFIX = "feature:"
# Such a column holds remarks if it is text. With numbers, it is meant as a feature.
_FEATURE_LIKE_ANNOTATION = re.compile(r".+[\W_](road|street)")


@dataclass(frozen=True)
class ScenarioTable:
    """The changes of one table. Each array has an item for each row, and NaN for no change."""

    table: AttributeTable
    rows_by_layout: dict[Layout, Ints]  # the rows that each set of key columns identifies
    penalties_s: Floats  # infinite for a closed road
    speeds: Floats  # m/s
    feature_values: dict[str, Floats]  # by the name of a custom feature


def read_scenario(source: Any, network: Network) -> ScenarioTable:
    """Read the changes to `network` from a file or a data frame.

    Raises:
        InputError: The table is unreadable, has an unknown column or unit, or an unclear row.
    """
    table = read_attribute_table(source, _ROLES, [*ROAD_LAYOUTS, LINK_LAYOUT, *TURN_LAYOUTS])
    feature_columns = _find_feature_columns(table, network)
    rows_by_layout = _group_rows(table)
    feature_values = {
        name: _parse_feature_values(table, column) for name, column in feature_columns.items()
    }
    speeds_kmh = parse_quantities(table, "speed_kmh", KMH_PER_UNIT)
    table.raise_for_rows(
        (speeds_kmh < MIN_SPEED_KMH) | (speeds_kmh > MAX_SPEED_KMH),
        f"the speed must be from {MIN_SPEED_KMH} to {MAX_SPEED_KMH} km/h; to close a road, write "
        "true in a column `closed`",
    )

    def select_layouts(*layouts: Layout) -> Bools:
        rows = np.concatenate([rows_by_layout[layout] for layout in layouts])
        return np.isin(np.arange(len(table.rows)), rows)

    is_road = select_layouts(*ROAD_LAYOUTS)
    is_link = select_layouts(LINK_LAYOUT)
    is_turn = select_layouts(*TURN_LAYOUTS)
    road_rule = is_road, "a `segment` or a `way`"
    segment_rule = ~is_turn, "a `segment`, a `way` or a new link"
    rules = {"penalty_s": road_rule, "closed": road_rule, "speed_kmh": segment_rule}
    rules |= dict.fromkeys(_LINK_COLUMNS, (is_link, "a new link, with `from_node` and `to_node`"))
    for feature in network.custom_features:
        if feature.name in feature_columns:
            turn_rule = is_turn, "a turn, such as one with `from_way` and `to_way`"
            rules[feature_columns[feature.name]] = turn_rule if feature.on_turns else segment_rule
    for column, (is_allowed, subject) in rules.items():
        is_misplaced = _has_value(table, column) & ~is_allowed
        table.raise_for_rows(is_misplaced, f"`{column}` applies only to {subject}")

    has_change = ~np.isnan([speeds_kmh, *feature_values.values()]).all(axis=0)
    table.raise_for_rows(is_turn & ~has_change, "the row gives its turn no feature value")
    is_closure_table = not (feature_columns or "speed_kmh" in table or "closed" in table)
    penalties_s = _parse_closures(table, is_road, has_change, is_closure_table=is_closure_table)
    return ScenarioTable(table, rows_by_layout, penalties_s, speeds_kmh / 3.6, feature_values)


def parse_quantities(table: AttributeTable, column: str, units: dict[str, float]) -> Floats:
    """Return numbers whose header or cell states one of `units`, and NaN for no value.

    Raises:
        InputError: A cell is no number, or its unit is unknown or missing.
    """
    if column not in table:
        return np.full(len(table.rows), np.nan)
    # With all factors 0, only a number without a unit is left.
    unitless = table.parse_numbers(column, 0, units=dict.fromkeys(units, 0.0))
    table.raise_for_rows(
        unitless != 0,
        f"{table.headers[column]!r} has no unit; name the column `{column}`, or state its unit in "
        "brackets",
    )
    return table.parse_numbers(column, np.nan, units=units)


def parse_flags(table: AttributeTable, column: str) -> Bools:
    """Return a column of true and false, in which no value is false. Raises InputError."""
    if column not in table:
        return np.zeros(len(table.rows), bool)
    number_by_text = NUMBER_BY_BOOLEAN | {"0": 0.0, "1": 1.0}
    numbers = np.array([number_by_text.get(text.lower(), -1) for text in table.get_strings(column)])
    table.raise_for_rows(numbers < 0, f"`{column}` must be true or false")
    return numbers > 0


def _has_value(table: AttributeTable, column: str) -> Bools:
    if column not in table:
        return np.zeros(len(table.rows), bool)
    return np.array([bool(text) for text in table.get_strings(column)], bool)


def _is_boolean(table: AttributeTable, column: str) -> bool:
    texts = {text.lower() for text in table.get_strings(column)}
    return any(texts) and texts <= NUMBER_BY_BOOLEAN.keys()


def _parse_feature_values(table: AttributeTable, column: str) -> Floats:
    if _is_boolean(table, column):
        return np.where(_has_value(table, column), parse_flags(table, column), np.nan)
    return table.parse_numbers(column, np.nan)


def _find_feature_columns(table: AttributeTable, network: Network) -> dict[str, str]:
    """Return the column of each custom feature that has one, and refuse unknown columns."""
    names = [feature.name for feature in network.custom_features]
    columns: dict[str, str] = {}
    for column, header in table.headers.items():
        name = "_".join(header.casefold().removeprefix(_FEATURE_PREFIX).split())
        if name not in names:
            continue
        if column not in table.extra_columns:
            raise InputError(
                f"{table.name}: {header!r} could be the scenario's `{column}` or the model's "
                f"feature; rename it to `{column}` or `{_FEATURE_PREFIX}{name}`"
            )
        if columns.setdefault(name, column) != column:
            raise InputError(f"{table.name}: two columns set the feature `{name}`; remove one")

    feature_list = ", ".join(names) or "none"
    for column in set(table.extra_columns) - set(columns.values()):
        is_feature_like = column == "toll" or _FEATURE_LIKE_ANNOTATION.fullmatch(column)
        if is_feature_like and (table.is_numeric(column) or _is_boolean(table, column)):
            raise InputError(
                f"{table.name}: unknown column {table.headers[column]!r}; a scenario can set only "
                f"the model's custom features, which are: {feature_list}"
            )
    replace(table, roles=[*names, *table.roles]).reject_unknown_columns(columns.values())
    return columns


def _group_rows(table: AttributeTable) -> dict[Layout, Ints]:
    """Return the rows of each layout. `segment` outranks `way`, as in a table of closures."""
    is_road = _has_value(table, "segment") | _has_value(table, "way")
    kind_counts = is_road.astype(int)
    rows_by_layout = {}
    for layout in (LINK_LAYOUT, *TURN_LAYOUTS):
        has_start, has_end = (_has_value(table, column) for column in layout)
        table.raise_for_rows(
            has_start != has_end, "the row needs both `{}` and `{}`".format(*layout)
        )
        rows_by_layout[layout] = np.flatnonzero(has_start)
        kind_counts += has_start
    table.raise_for_rows(
        kind_counts == 0, "the row needs a `segment` or a `way` id, or `from_node` and `to_node`"
    )
    table.raise_for_rows(
        kind_counts > 1,
        "the row has several kinds of id; give a `segment` or `way` to change a road, or only "
        "`from_node` and `to_node` to add one",
    )
    road_rows = np.flatnonzero(is_road)
    id_columns = find_id_columns(select_rows(table, road_rows, table.layout))
    return rows_by_layout | {layout: road_rows[id_columns == layout[0]] for layout in ROAD_LAYOUTS}


def _parse_closures(
    table: AttributeTable, is_road: Bools, has_change: Bools, *, is_closure_table: bool
) -> Floats:
    """Return each row's penalty in seconds: infinite if it closes its road, and NaN for neither."""
    penalties_s = parse_penalties(table)
    has_penalty = np.isfinite(penalties_s)
    has_flag = _has_value(table, "closed")
    is_closed = parse_flags(table, "closed")
    is_bare = is_road & ~has_penalty & ~has_change & ~has_flag
    if not is_closure_table:
        table.raise_for_rows(
            is_bare,
            "the row changes nothing; fill in a value, or write true in a column `closed` to close "
            "the road",
        )
    return np.where(is_closed | is_bare, np.inf, np.where(has_penalty, penalties_s, np.nan))
