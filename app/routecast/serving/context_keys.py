"""Checks of a request's context keys against the columns that a model was trained on."""

import difflib
import re

from irl_core.errors import InputError
from irl_core.models.fleet_model import FleetModel
from routecast.serving import requests

# Keys that mean `departure` or `driver`, as `_normalize_key` returns them.
_RESERVED_KEYS = {
    **dict.fromkeys(["departure", "departuretime", "departat", "depart"], "departure"),
    **dict.fromkeys(["driver", "driverid"], "driver"),
}
_MIN_SIMILARITY = 0.82  # one wrong letter in `driver` gives 0.83


def find_ignored_keys(
    model: FleetModel, context: requests.Context | None, *, allow_driver_ids: bool
) -> list[str]:
    """Return the keys of `context` that have no effect on `model`.

    Raises:
        InputError: A key is no context column, and resembles `departure` or `driver`.
    """
    if context is None:
        return []
    settings = model.metadata.settings
    ignored_keys = []
    if context.driver is not None and not (allow_driver_ids and settings.driver_history):
        ignored_keys.append("driver")
    columns = {column.strip().casefold() for column in settings.context_columns}
    for key in context.model_extra or ():
        if key.strip().casefold() not in columns:
            _check_spelling(key[: requests.MAX_QUOTED_NAME_LENGTH])
            ignored_keys.append(key)
    return ignored_keys


def _check_spelling(key: str) -> None:
    matches = difflib.get_close_matches(_normalize_key(key), _RESERVED_KEYS, 1, _MIN_SIMILARITY)
    if matches:
        raise InputError(
            f"context.{key}: unknown field; did you mean `{_RESERVED_KEYS[matches[0]]}`?"
        )


def _normalize_key(key: str) -> str:
    return re.sub(r"[\W_]", "", key.casefold())
