"""Conversion of nested JSON objects to flat records."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any

from irl_core.errors import InputError
from irl_core.tables.parsing import normalize_name
from irl_core.tables.reader import OpenOptions
from irl_core.tables.records import Record

MAX_KEY_DEPTH = 3  # `a.b.c`; deeper objects are omitted
_FIX_LIST_KEYS = frozenset(
    {"points", "fixes", "positions", "locations", "trace", "track", "path", "coordinates", "gps"}
)
_TIME_LIST_KEYS = frozenset({"times", "coordtimes", "timestamps"})


class RecordFlattener:
    """Flattens objects to dotted keys, and expands a nested list of fixes to one record each."""

    def __init__(self, name: str, options: OpenOptions) -> None:
        self._name = name
        self._accepts_keys = lru_cache(256)(lambda keys: options.accepts_columns(list(keys)))

    def flatten_record(
        self, row_number: int, value: Any, inherited: Mapping[str, Any] | None = None
    ) -> Iterator[Record]:
        """Yield one record, or one per fix if `value` holds a list of fixes.

        Args:
            row_number: The line or record number of `value`.
            value: A parsed JSON value.
            inherited: Values for the keys that `value` lacks.

        Raises:
            InputError: Several lists could each be the fixes.
        """
        if not isinstance(value, dict):
            yield Record(row_number, {}, drop_reason="the record is not a JSON object")
            return
        if "geometry" in value and isinstance(value.get("properties"), dict):
            feature_members = {key: value[key] for key in ("id", "geometry") if key in value}
            value = feature_members | value["properties"]
        elif _is_geometry(value):
            value = {"geometry": value}
        values = _flatten_object(value)
        if inherited:
            values = {**inherited, **values}

        list_keys = [key for key, item in values.items() if type(item) is list and item]
        fix_list_key = self._find_fix_list(values, list_keys) if list_keys else None
        if fix_list_key is None:
            _concatenate_time_lists(values, list_keys)
            yield Record(row_number, values)
            return
        fixes = values.pop(fix_list_key)
        # The `id` of the enclosing object names the trip, so it overrides that of a fix.
        trip_id = {"id": values["id"]} if "id" in values else {}
        for fix in fixes:
            fix_values = values | _flatten_object(fix) | trip_id
            yield Record(row_number, fix_values, group_number=row_number)

    def _find_fix_list(self, values: dict[str, Any], list_keys: list[str]) -> str | None:
        """Return the key of the list of fixes: by its name, or else by its objects' keys."""
        candidates = [key for key in list_keys if set(map(type, values[key])) == {dict}]
        for key in candidates:
            if _normalize_last_key(key) in _FIX_LIST_KEYS:
                return key
        if not candidates or self._accepts_keys(tuple(values)):
            return None
        usable = [key for key in candidates if self._accepts_keys(_get_fix_keys(values, key))]
        if len(usable) > 1:
            raise InputError(
                f"{self._name}: both {usable[0]!r} and {usable[1]!r} could be the list of fixes; "
                'rename the right one to "points"'
            )
        return usable[0] if usable else None


def _get_fix_keys(values: dict[str, Any], list_key: str) -> tuple[str, ...]:
    """Return the keys of the first record that expanding the list at `list_key` would give."""
    return tuple(values | _flatten_object(values[list_key][0]))


def _concatenate_time_lists(values: dict[str, Any], list_keys: list[str]) -> None:
    """Join the times of a MultiLineString, which togeojson writes as one list per line."""
    for key in list_keys:
        is_nested = all(type(item) is list for item in values[key])
        if is_nested and _normalize_last_key(key) in _TIME_LIST_KEYS:
            values[key] = list(chain.from_iterable(values[key]))


def _normalize_last_key(dotted_key: str) -> str:
    return normalize_name(dotted_key.rpartition(".")[2])


def _is_geometry(value: dict[str, Any]) -> bool:
    return "type" in value and value.keys() - {"type", "bbox", "crs"} == {"coordinates"}


def _flatten_object(value: dict[str, Any], prefix: str = "", depth: int = 1) -> dict[str, Any]:
    """Return the members under dotted keys. Lists and geometries stay whole."""
    if not prefix and dict not in map(type, value.values()):
        return value
    flattened = {}
    for key, item in value.items():
        if not isinstance(item, dict) or _is_geometry(item) or key == "geometry":
            flattened[prefix + key] = item
        elif depth < MAX_KEY_DEPTH:
            flattened |= _flatten_object(item, f"{prefix}{key}.", depth + 1)
    return flattened
