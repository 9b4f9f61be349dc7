"""The lines of text that describe how trip files were read."""

from collections.abc import Iterator
from typing import Any

_MAX_EXAMPLE_LENGTH = 80
_MIN_GPS_ERROR_M = 5.0  # the matcher estimates no smaller error
_TIME_ZONE_ORIGINS = {
    "option": "from --time-zone",
    "column name": "from the column's name",
    "file format": "as the file format defines",
    "map": "the map's zone; change it with --time-zone",
    "default": "with a map, the map's zone; change it with --time-zone",
}


def format_ingest_summary(summary: dict[str, Any]) -> Iterator[str]:
    """Yield the lines for a result of `IngestStats.build_summary`."""
    for interpretation in summary.get("interpretations", ()):
        yield from _format_interpretation(interpretation)
    for entry in summary.get("skipped_files", ()):
        file_count = _format_file_count(entry["count"])
        yield f"Skipped {file_count}: {entry['reason']}{_format_examples(entry)}"
    for unit in ("rows", "trips"):
        yield from _format_counts(unit, summary[unit])
    gps_error_m = summary.get("gps_error_m")
    if gps_error_m is None:
        return
    if gps_error_m <= _MIN_GPS_ERROR_M:
        yield f"GPS error: {_MIN_GPS_ERROR_M:.0f} m or less"
    else:
        yield f"GPS error: about {gps_error_m:.1f} m"


def _format_interpretation(interpretation: dict[str, Any]) -> Iterator[str]:
    file_names = interpretation.get("files", [])
    heading = _format_file_count(interpretation["file_count"])
    if file_names:
        heading += f" ({_format_names(file_names, interpretation['file_count'])})"
    if "columns" not in interpretation:
        yield f"Read {heading} in other layouts"
        return
    yield f"Read {heading}, one {interpretation['layout']}"

    assignments = []
    for role, name in interpretation["columns"].items():
        remark = " (inferred from its values)" if role in interpretation["inferred_roles"] else ""
        assignments.append(f"{role}={name}{remark}")
    yield f"  Columns: {', '.join(assignments)}"
    if interpretation["context_columns"]:
        yield f"  Context: {', '.join(interpretation['context_columns'])}"
    if interpretation["unused_columns"]:
        names = _format_names(
            interpretation["unused_columns"], interpretation["unused_column_count"]
        )
        yield f"  Unused columns: {names}"
    yield from _format_times(interpretation)


def _format_times(interpretation: dict[str, Any]) -> Iterator[str]:
    if interpretation["times"] == "none":
        yield "  Times: none; fixes keep the order of their rows"
    elif interpretation["times"] == "relative":
        yield "  Times: relative, so trips have durations but no departure time"
    else:
        yield f"  Dates: {interpretation['first_date']} to {interpretation['last_date']} (UTC)"
        if interpretation["time_zone"]:
            origin = _TIME_ZONE_ORIGINS[interpretation["time_zone_origin"]]
            yield f"  Time zone assumed: {interpretation['time_zone']} ({origin})"
        else:
            yield "  Time zone assumed: none; the times are Unix times or have UTC offsets"


def _format_counts(unit: str, counts: dict[str, Any]) -> Iterator[str]:
    if counts["read"]:
        yield f"{unit.title()}: {counts['read']:,} read, {counts['used']:,} used"
    for entry in counts["dropped"]:
        yield f"  {entry['count']:>9,}  dropped: {entry['reason']}{_format_examples(entry)}"


def _format_file_count(file_count: int) -> str:
    return "1 file" if file_count == 1 else f"{file_count:,} files"


def _format_names(names: list[str], total_count: int) -> str:
    omitted_count = total_count - len(names)
    return ", ".join(names) + (f" and {omitted_count:,} more" if omitted_count else "")


def _format_examples(entry: dict[str, Any]) -> str:
    examples = [repr(_shorten_name(name)) for name in entry.get("examples", ())]
    return f" ({', '.join(examples)})" if examples else ""


def _shorten_name(name: str) -> str:
    """Keep the end of a long name, where a path has its file name and a location its line."""
    return name if len(name) <= _MAX_EXAMPLE_LENGTH else "..." + name[-_MAX_EXAMPLE_LENGTH:]
