"""Export of a model to other routing engines."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from irl_core.errors import InputError
from routecast.export.osrm import build_osrm_tables, write_osrm_tables
from routecast.serving import requests
from routecast.serving.resolver import RequestResolver
from routecast.storage.model_store import Store


def export_osrm(
    store: str | Path | Store,
    output_directory: str | Path,
    *,
    departure: Any = None,
    context: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write the live model as OSRM's `segment-speeds.csv` and `turn-penalties.csv`.

    Args:
        store: The directory or URL of the model's store.
        output_directory: It is created if it is missing.
        departure: A datetime, ISO 8601 text or Unix seconds. By default, the files are for any
            time of day.
        context: Values of context columns, such as `{"weather": "rain"}`.

    Returns:
        The model's version, and each file's path and number of rows.

    Raises:
        InputError: The map has no OSM node ids, the model predates the privacy filter, an argument
            is invalid, or a file can't be written.
    """
    fields = dict(context or {})
    if departure is not None:
        fields["departure"] = departure
    request = requests.ContextRequest(context=requests.validate_request(requests.Context, fields))
    version, model = Store.at(store).load_live()
    if model.metadata.privacy is None:
        raise InputError(
            f"model {version} was trained without the privacy filter, so its speeds would show "
            "the roads of single trips; train or retrain it first"
        )
    resolver = RequestResolver(model, version, allow_driver_ids=False)
    common_fields = resolver.build_common_fields(request)
    tables = build_osrm_tables(model, resolver.build_trip_context(request.context))
    speed_path, penalty_path = write_osrm_tables(tables, Path(output_directory))
    return {
        **common_fields,
        "output": str(output_directory),
        "segment_speed_file": str(speed_path),
        "segment_speeds": len(tables.segment_speeds),
        "turn_penalty_file": str(penalty_path),
        "turn_penalties": len(tables.turn_penalties),
    }
