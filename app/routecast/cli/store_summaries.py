"""The text that the commands of cli/operations.py print."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from irl_core.utils.text_table import format_table
from routecast.cli.ingest_summary import format_ingest_summary
from routecast.cli.printing import format_number

_MAX_DRIFT_ROWS = 14
_SCORE_TEMPLATES = {
    "match": "match {}%",
    "log_probability": "log-probability {}",
    "destination_error_m": "destination error {:,.0f} m",
    "duration_log_error": "duration log error {}",
}


def format_run_record(record: dict[str, Any]) -> Iterator[str]:
    """Yield what a run of `retrain` read, quarantined, measured and decided."""
    for name, summary in record.get("files", {}).items():
        yield f"Read {name}"
        for line in format_ingest_summary(summary):
            yield f"  {line}"
    for name, reason in record.get("set_aside", {}).items():
        yield f"Set aside {name}: {reason}"
    for error in record.get("damaged", ()):
        yield f"Skipped {error}"
    if "erasure" in record:
        yield "Completed an interrupted erasure."
    if "lasting_change" in record:
        yield "The anomalies have lasted, so the trips that were set aside for them are now used."
    if "trips" in record:
        yield f"{record['trips']:,} trips are in the window, {record['new_trips']:,} of them new."
    for model_name in ("live", "candidate"):
        if scores := record.get("test", {}).get(model_name):
            parts = [
                template.format(scores[name])
                for name, template in _SCORE_TEMPLATES.items()
                if name in scores
            ]
            yield f"The {model_name} model: {', '.join(parts)}"
    yield f"{record['outcome'].capitalize()}: {record.get('reason') or record['version']}"


def format_new_version(summary: dict[str, Any]) -> str:
    """Return what is live after an erasure or a withdrawal."""
    if "version" in summary:
        return f"Published model {summary['version']}."
    return "No model could be trained on what is left, so none is live. Restart the service."


def format_versions(rows: list[dict[str, Any]]) -> Iterator[str]:
    """Yield the table of `models list`, and then the error of each unreadable version."""
    cells = []
    for row in rows:
        scores = row.get("held_out", {})
        cells.append(
            (
                f"{row['version']} (live)" if row["live"] else row["version"],
                row.get("created", "damaged"),
                format_number(row.get("trips"), ","),
                format_number(scores.get("match"), ""),
                format_number(scores.get("log_probability"), ""),
            )
        )
    header = "version", "created", "trips", "match", "log-probability"
    yield from format_table(header, cells, text_columns=(0, 1))
    yield from (row["error"] for row in rows if "error" in row)


def format_drift(entries: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield the latest of the drift `entries` as a table, or nothing if there are none."""
    if not entries:
        return
    cells = [
        (
            entry["started"],
            entry["version"],
            f"{entry['trips']:,}",
            format_number(entry["match"], ".1f"),
            format_number(entry["destination_error_m"], ",.0f"),
            format_number(entry["duration_error_s"], ",.0f"),
        )
        for entry in entries[-_MAX_DRIFT_ROWS:]
    ]
    header = "run", "version", "trips", "match", "destination error, m", "duration error, s"
    yield ""
    yield "The live model on each run's new trips, before it learned them:"
    yield from format_table(header, cells, text_columns=(0, 1))


def format_trip_counts(summary: dict[str, Any]) -> Iterator[str]:
    """Yield the table of `trips list`."""
    cells = [
        (row["source"], row["day"] or "unknown", f"{row['trips']:,}", f"{row['set_aside']:,}")
        for row in summary["sources"]
    ]
    yield from format_table(("source", "day", "trips", "set aside"), cells, text_columns=(0, 1))
    yield (
        f"{summary['trips']:,} trips, and {summary['set_aside']:,} set aside. "
        f"Days are in {summary['time_zone']}."
    )
