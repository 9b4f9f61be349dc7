"""The result of an estimation as a readable summary, and as CSV, Markdown and LaTeX tables."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from irl_core.errors import InputError
from irl_core.utils.atomic_write import write_atomically
from irl_core.utils.text_table import format_table
from routecast.export.writers import write_tables

TABLE_SUFFIXES = ".csv", ".parquet", ".md", ".tex"
_ERROR_TITLES = {"standard": "std. error", "robust": "robust", "clustered": "by driver"}
_ERROR_DESCRIPTIONS = {
    "standard": "standard errors",
    "robust": "robust errors",
    "clustered": "errors clustered by driver",
}
_WALD_TITLES = "t", "p", "95% low", "95% high"
_SIGNIFICANT_DIGITS = 4
_SUMMARY_TRIP_COUNT = 5
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")

type Result = Mapping[str, Any]


def format_significant(value: float | None) -> str:
    """Return `value` with four decimals, or with four significant digits if that shows more."""
    if value is None:
        return "-"
    if not value or abs(value) >= 0.1:
        return f"{value:.4f}"
    return f"{value:#.{_SIGNIFICANT_DIGITS}g}"


def build_coefficient_frame(result: Result) -> pl.DataFrame:
    """Return a row for each coefficient, at full precision."""
    rows = result["coefficients"]
    schema = {key: pl.String if key in ("feature", "note") else pl.Float64 for key in rows[0]}
    return pl.DataFrame(rows, schema)


def format_summary(result: Result) -> Iterator[str]:
    """Yield the lines of the coefficients, the fit, the least likely trips and the warnings."""
    yield f"Costs in nats, from {result['routes']:,} routes by {result['drivers']:,} known drivers."
    if excluded_count := result["round_trips"].get("excluded"):
        yield f"{excluded_count:,} round trips were left out."
    yield from _render_table(*_build_cells(result, list(_ERROR_TITLES)))
    yield f"t, p and the intervals use {_ERROR_DESCRIPTIONS[result['errors']]}."
    yield (
        f"Log-likelihood {result['log_likelihood']:,.2f}, "
        f"AIC {result['aic']:,.2f}, BIC {result['bic']:,.2f}"
    )
    if approximation := result["approximation"]:
        yield _format_approximation(approximation)
    yield ""
    header = "least likely trips", "log-likelihood", "% of total", "influence", ""
    rows = [
        (
            trip["trip_id"],
            f"{trip['log_likelihood']:,.1f}",
            f"{100 * trip['fraction']:.1f}",
            f"{trip['influence']:.2f}",
            "round trip" if trip["round_trip"] else "",
        )
        for trip in result["dominant_trips"][:_SUMMARY_TRIP_COUNT]
    ]
    yield from _render_table(header, rows)
    for warning in result["warnings"]:
        yield f"Warning: {warning}"


def format_markdown(result: Result) -> str:
    """Return the coefficients as a Markdown table, followed by a note on the fit."""
    header, rows = _build_cells(result, [result["errors"]])
    escaped_rows = [[_MARKDOWN_SYNTAX.sub(r"\\\g<0>", cell) for cell in row] for row in rows]
    lines = _render_table([*header[:-1], "note"], escaped_rows, is_markdown=True)
    return "\n".join([*lines, "", _format_caption(result), ""])


def format_latex(result: Result) -> str:
    """Return the coefficients as a LaTeX `table`, which needs the package booktabs."""
    import pandas as pd

    header, rows = _build_cells(result, [result["errors"]])
    styler = pd.DataFrame(rows, columns=header).style.hide()
    styler = styler.format(escape="latex").format_index(escape="latex", axis="columns")
    column_format = "l" + "r" * (len(header) - 2) + "l"
    return str(
        styler.to_latex(column_format=column_format, hrules=True, caption=_format_caption(result))
    )


def write_coefficients(path: Path, result: Result) -> None:
    """Write the table in the format that the suffix of `path` names.

    Raises:
        InputError: The suffix is unknown, or the file can't be written.
    """
    suffix = path.suffix.lower()
    if suffix not in TABLE_SUFFIXES:
        raise InputError(f"{path}: the name must end in {' or '.join(TABLE_SUFFIXES)}")
    formatter = {".md": format_markdown, ".tex": format_latex}.get(suffix)
    if formatter is None:
        write_tables(path, [build_coefficient_frame(result)])
        return
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(formatter(result), encoding="utf-8")


def _build_cells(result: Result, error_kinds: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    # A single kind of error is named by the caption.
    titles = [_ERROR_TITLES[kind] for kind in error_kinds] if error_kinds[1:] else ["std. error"]
    header = ["feature", "cost", *titles, *_WALD_TITLES, ""]
    rows = [
        [
            " ".join(row["feature"].split()),
            format_significant(row["coefficient"]),
            *(format_significant(row[f"{kind}_error"]) for kind in error_kinds),
            "-" if row["t"] is None else f"{row['t']:.2f}",
            "-" if row["p"] is None else f"{row['p']:.3f}",
            format_significant(row["low"]),
            format_significant(row["high"]),
            row["note"] or "",
        ]
        for row in result["coefficients"]
    ]
    return header, rows


def _format_caption(result: Result) -> str:
    caption = (
        f"Recursive logit costs in nats, with {_ERROR_DESCRIPTIONS[result['errors']]}. "
        f"{result['routes']:,} routes, log-likelihood {result['log_likelihood']:,.2f}."
    )
    if result["binding_loops"]:
        caption += " The errors are conditional on a bound on the cost of a loop."
    if result["approximation"]:
        caption += " Each route's alternatives are restricted to a corridor."
    return caption


def _format_approximation(approximation: Result) -> str:
    return (
        "Each route's alternatives are restricted to a corridor. That raises a log-probability by "
        f"{approximation['mean_log_probability_error']:.2g} on average and at most about "
        f"{approximation['max_log_probability_error']:.2g}, and moves no coefficient by more "
        f"than about {approximation['max_coefficient_error']:.2g} standard errors."
    )


def _render_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], *, is_markdown: bool = False
) -> list[str]:
    """Return the lines of a table whose first and last columns hold text."""
    return format_table(header, rows, text_columns=(0, len(header) - 1), is_markdown=is_markdown)
