"""Estimation of a recursive logit model, and its result. See docs/research.md."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import polars as pl

from irl_core.errors import InputError
from irl_core.ingest.options import ReadOptions
from irl_core.models.metadata import TrainingConfig
from irl_core.network.features import get_feature_names
from irl_core.training.estimation import statistics
from irl_core.training.estimation.fit import Specification
from irl_core.training.estimation.serving import check_servable
from irl_core.training.estimation.terms import PERIOD, find_column_name, normalize_label
from irl_core.utils.progress import ProgressCallback, ignore_progress
from routecast.export import coefficients
from routecast.storage.model_store import Store
from routecast.storage.temporary import exit_on_sigterm
from routecast.workflows.estimate import Study
from routecast.workflows.map_source import compute_map_digest, load_map
from routecast.workflows.train import read_delivery, train_and_publish
from routecast.workflows.trip_source import (
    ReadKeywords,
    TripSource,
    build_demonstrations,
    open_trips,
)

if TYPE_CHECKING:
    import pandas as pd


class Estimate(dict[str, Any]):
    """The coefficients, errors and fit as JSON values. Printing it gives a readable summary."""

    def __init__(
        self,
        values: Mapping[str, Any],
        study: Study | None = None,
        reading: ReadKeywords | None = None,
    ) -> None:
        """Wrap `values`, such as saved JSON. Only `compute_log_likelihood` needs the `study`."""
        super().__init__(values)
        self._study = study
        self._reading = reading or ReadKeywords()

    def __str__(self) -> str:
        return "\n".join(coefficients.format_summary(self))

    def __reduce__(self) -> tuple[type[Estimate], tuple[dict[str, Any]]]:
        """Pickle and copy only the values, without the map and the routes."""
        return Estimate, (dict(self),)

    def to_polars(self) -> pl.DataFrame:
        """Return a row for each coefficient."""
        return coefficients.build_coefficient_frame(self)

    def to_pandas(self) -> pd.DataFrame:
        """Return a row for each coefficient."""
        return self.to_polars().to_pandas()

    def to_markdown(self) -> str:
        """Return the coefficients as a Markdown table."""
        return coefficients.format_markdown(self)

    def to_latex(self) -> str:
        """Return the coefficients as a LaTeX table, which needs the package booktabs."""
        return coefficients.format_latex(self)

    def save(self, path: str | Path) -> None:
        """Write the coefficients to a .csv, .parquet, .md or .tex file, atomically."""
        coefficients.write_coefficients(Path(path), self)

    def compute_ratio(self, numerator: str, denominator: str) -> dict[str, Any]:
        """Return the `ratio` of two coefficients, with its `error`, `t`, `p`, `low` and `high`."""
        return statistics.compute_ratio(self, numerator, denominator)

    def compute_likelihood_ratio(self, other: Mapping[str, Any]) -> dict[str, Any]:
        """Test against a nested estimate. Returns `statistic`, `degrees_of_freedom` and `p`."""
        return statistics.compute_likelihood_ratio(self, other)

    def compute_log_likelihood(
        self,
        trips: Any,
        *,
        progress: ProgressCallback = ignore_progress,
        **reading: Unpack[ReadKeywords],
    ) -> dict[str, Any]:
        """Return the `log_likelihood` and `mean_log_probability` of the `routes` of other `trips`.

        They are read and selected as the estimation's trips were, unless `reading` overrides that.
        """
        study = self._study
        if study is None:
            raise InputError("a saved or copied estimate has no map; call `estimate` again")
        source, stats = open_trips(trips, self._reading | reading)
        batches = source.read(study.network, stats)
        demonstrations = build_demonstrations(study.network, batches, stats, progress)
        demonstrations = demonstrations.filter(study.select_trips(demonstrations))
        log_probabilities = study.fit.compute_log_probabilities(demonstrations)
        return {
            "data": stats.build_summary(),
            "routes": len(log_probabilities),
            "log_likelihood": float(log_probabilities.sum()),
            "mean_log_probability": float(log_probabilities.mean()),
        }


def estimate(
    map: Any,
    trips: Any,
    *,
    use: Sequence[str] = (),
    fixed: Mapping[str, float] | None = None,
    start: Mapping[str, float] | None = None,
    features: Sequence[Any] = (),
    exclude_round_trips: bool = False,
    errors: str | None = None,
    store: str | Path | Store | None = None,
    force: bool = False,
    progress: ProgressCallback = ignore_progress,
    **reading: Unpack[ReadKeywords],
) -> Estimate:
    """Estimate a recursive logit model by maximum likelihood.

    Args:
        use: The terms to estimate: features, `link_size`, `FEATURE:COLUMN=VALUE`, `FEATURE:COLUMN`
            or `FEATURE:period=PERIOD`. The default is all features.
        fixed: Coefficients to hold constant, in nats, by term.
        start: Values from which to search, by term. They do not change the optimum.
        exclude_round_trips: Leave out the trips that end near their start.
        errors: "standard", "robust" or "clustered", for t, p and the intervals.
        store: Add the trips to this store, and publish a model with exactly these coefficients.
        force: With `store`, as for `train`.

    Raises:
        InputError: The input can't be used, an option would have no effect, or the search stalled.
    """
    statistics.check_error_kind(errors)
    if force and store is None:
        raise InputError("`force=True` has no effect without `store=...`")
    if store is not None:
        exit_on_sigterm()
        store = Store.at(store)
        store.check_writable()
    source, stats = open_trips(trips, reading)
    network = load_map(map, features, progress)
    feature_names = get_feature_names(network)
    use = [use] if isinstance(use, str) else list(use)
    options = _add_term_columns(source.options, [*use, *(fixed or {})], feature_names)
    specification = Specification.from_names(feature_names, options.context, use, fixed, start)
    study = Study(network, specification, exclude_round_trips, errors, progress)
    published = {}
    if store is None:
        _check_context_is_used(options.context, specification)
        study.estimate_from_source(TripSource(source.sources, options), stats)
    else:
        check_servable(specification.terms)
        has_only_files = all(isinstance(item, str | PathLike) for item in (map, *features))
        source = TripSource(source.sources, options)
        published["version"] = train_and_publish(
            store,
            network,
            read_delivery(network, source, stats, progress, inspect_batches=study.record_trip_ids),
            stats,
            TrainingConfig(),
            progress,
            map_digest=compute_map_digest(map, features) if has_only_files else "",
            force=force,
            build_model=study.build_model,
        )
    values = {"map": network.summary, "data": stats.build_summary(), **study.result, **published}
    return Estimate(values, study, reading | ReadKeywords(context=options.context, dropped=None))


def _add_term_columns(
    options: ReadOptions, term_names: Sequence[str], feature_names: Sequence[str]
) -> ReadOptions:
    """Return `options` with each column that an interaction names in its context."""
    columns = {normalize_label(column): column for column in options.context}
    for name in term_names:
        column = find_column_name(name, feature_names)
        if column and normalize_label(column) != PERIOD:
            columns.setdefault(normalize_label(column), column)
    return replace(options, context=tuple(columns.values()))


def _check_context_is_used(columns: Sequence[str], specification: Specification) -> None:
    used_columns = {term.attribute.column for term in specification.terms if term.attribute}
    for column in columns:
        if normalize_label(column) not in used_columns:
            raise InputError(
                f'`context="{column}"` would have no effect, because no term uses that column; add '
                f'one such as `use="left:{column}=VALUE"`, or `use="left:{column}"` for a number'
            )
