"""The results of `evaluate`, `compare` and `estimate`, as lines of text."""

from collections.abc import Iterator
from typing import Any

from irl_core.utils.text_table import format_table
from routecast.cli.ingest_summary import format_ingest_summary
from routecast.cli.model_summary import format_map_summary
from routecast.cli.printing import format_number

_MEASURES = {  # by key: the title, and the number of decimal places
    "match": ("Distance match, %", 1),
    "match90": ("Trips matched 90% or more, %", 1),
    "log_probability": ("Mean log-probability", 2),
    "detour_score_over_0.9": ("Detour score over 0.9, %", 1),
    "detour_auc": ("AUC on simulated detours", 3),
    "duration_error_s": ("Mean error of the duration, s", 1),
    "remaining_error_s": ("Mean error of the remaining time, s", 1),
    "in_80_interval": ("Inside its 80% interval, %", 1),
    "error_m": ("Mean error, m", 0),
    "among_five": ("Right among five candidates, %", 1),
    "median_rank": ("Median rank of the true cell", 0),
    "in_80_region": ("Inside the 80% region, %", 1),
    "in_80_radius": ("Inside the 80% radius, %", 1),
    "leaves_map": ("Leaves the map, %", 1),
}


def format_evaluation(result: dict[str, Any]) -> Iterator[str]:
    """Yield the text for the result of `Model.evaluate`."""
    yield from format_ingest_summary(result["data"])
    if result["split"]:
        yield (
            f"Split: {result['split']}. A model like {result['model_version']} learned from "
            f"{result['past_trips']:,} trips, and is tested on {result['test_trips']:,}."
        )
    else:
        yield (
            f"Model {result['model_version']} on {result['test_trips']:,} trips, "
            f"without {result['seen_trips']:,} that it has seen."
        )
    yield "In brackets are 95% intervals."
    if routes := result.get("routes"):
        title = f"Routes, given both ends ({routes['trips']:,} trips)"
        yield from _format_measures(title, {"": routes})
    if destinations := result.get("destinations"):
        columns = {
            "any moment" if percent == "any" else f"{percent}% seen": scores
            for percent, scores in destinations["by_percent_seen"].items()
        }
        yield from _format_measures(f"Destinations ({destinations['trips']:,} trips)", columns)


def _format_measures(title: str, columns: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Yield a row for each measure and method. `columns` holds scores by column heading."""
    first_column = next(iter(columns.values()))
    rows = []
    for measure, (measure_title, decimals) in _MEASURES.items():
        if measure not in first_column:
            continue
        rows.append([f"  {measure_title}"])
        for method in first_column[measure]:
            intervals = (scores[measure][method] for scores in columns.values())
            cells = [_format_interval(interval, decimals) for interval in intervals]
            rows.append([f"    {method}", *cells])
    yield ""
    yield from format_table([title, *columns], rows)
    yield "  Calibration of the first answer: stated % -> right %"
    for scores in columns.values():
        bins = [
            f"{entry['stated']:.0f} -> {entry['right']:.0f} ({entry['trips']:,} trips)"
            for entry in scores["calibration"]
        ]
        yield f"    {', '.join(bins)}"


def _format_interval(interval: dict[str, float], decimals: int) -> str:
    value, low, high = (f"{interval[key]:.{decimals}f}" for key in ("value", "low", "high"))
    return f"{value} ({low} to {high})"


def format_comparison(result: dict[str, Any]) -> Iterator[str]:
    """Yield the text for the summary of `routecast.compare`, with its rows under "methods"."""
    yield from format_ingest_summary(result["data"])
    yield (
        f"Trained on {result['training_trips']:,} trips, "
        f"and scored on {result['test_trips']:,} others."
    )
    header = "method", "match %", "90% match", "log-probability", "seconds", ""
    rows = [
        (
            row["method"],
            format_number(row["match"], ".1f"),
            format_number(row["match90"], ".1f"),
            format_number(row["log_probability"], ".2f"),
            format_number(row["seconds"], ".0f"),
            row["error"] or "",
        )
        for row in result["methods"]
    ]
    yield from format_table(header, rows, text_columns=(0, 5))


def format_estimate(result: dict[str, Any]) -> Iterator[str]:
    """Yield the text for the result of `routecast.estimate`, and for what the command adds."""
    from routecast.export.coefficients import format_significant, format_summary

    yield from format_map_summary(result["map"])
    yield from format_ingest_summary(result["data"])
    yield from format_summary(result)
    for ratio in result.get("ratios", ()):
        value, error, low, high = (
            format_significant(ratio[key]) for key in ("ratio", "error", "low", "high")
        )
        yield (
            f"{ratio['numerator']} / {ratio['denominator']} = {value}, with an error of {error} "
            f"and a 95% interval from {low} to {high}"
        )
    if test := result.get("likelihood_ratio"):
        yield (
            f"Likelihood ratio {test['statistic']:,.2f} on {test['degrees_of_freedom']} degrees of "
            f"freedom, p = {test['p']:.3g}"
        )
        yield from (f"Warning: {warning}" for warning in test["warnings"])
    if held_out := result.get("held_out"):
        yield (
            f"Log-likelihood of {held_out['routes']:,} test routes: "
            f"{held_out['log_likelihood']:,.2f}, or {held_out['mean_log_probability']:.4f} a route"
        )
    if "version" in result:
        yield f"Published {result['version']}"
    if "output" in result:
        yield f"Wrote {result['output']}"
