"""Detection of several vehicles merged into one trace, and of the column that separates them.

A step is a pair of consecutive fixes of one trace. It is suspect if it is impossibly fast, if it
sharply reverses a long step, or if it resumes a trip id elsewhere after a gap. A column separates
vehicles if grouping by it removes most suspect steps and shortens the total path.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from irl_core.errors import InputError
from irl_core.ingest.columns import build_ambiguity_error
from irl_core.ingest.options import ReadOptions
from irl_core.ingest.rows import RowReader
from irl_core.ingest.segmentation import REUSED_ID_GAP_SECONDS
from irl_core.ingest.stay_points import METRES_PER_DEGREE
from irl_core.ingest.table_files import TripTable
from irl_core.ingest.vehicle_keys import STARTS_KEY
from irl_core.tables.parsing import cast_to_text

_SAMPLE_FIX_COUNT = 20_000
_MAX_CANDIDATE_COUNT = 100
_MAX_SPEED = 100.0  # metres per second
_CLOCK_TOLERANCE_SECONDS = 2.0
_MIN_REVERSAL_METRES = 100.0  # shorter steps reverse through GPS noise
_MAX_REVERSAL_COSINE = -0.7
_MIN_RELOCATION_METRES = 500.0


class VehicleSeparation(NamedTuple):
    """What separates the vehicles: an unused column, or, if `column` is None, the files."""

    column: str | None


class _StepCounts(NamedTuple):
    trace_count: int
    step_count: int
    suspect_count: int
    jump_count: int  # impossibly fast steps
    zigzag_count: int  # jumps that also reverse the previous step
    relocation_count: int
    path_metres: float
    first_jump: int  # the index of the fix at which the first jump ends


def infer_vehicle_separation(
    table: TripTable, readers: Sequence[RowReader], sorted_fixes: pl.DataFrame, options: ReadOptions
) -> VehicleSeparation | None:
    """Return what separates the vehicles in `sorted_fixes`, or None if they are not mixed.

    Raises:
        InputError: Several columns separate the vehicles, or they are mixed and nothing does.
    """
    if "lat" not in sorted_fixes or sorted_fixes["vehicle_key"].count():
        return None
    sample = sorted_fixes.head(_SAMPLE_FIX_COUNT).with_columns(trace=STARTS_KEY.cum_sum())
    # A fix at 0,0 means that the device had no position.
    sample = sample.filter(pl.col("lat") != 0, pl.col("time").is_not_null())
    # One time on every row of a trip is its departure, and gives no speeds.
    sample = sample.filter((pl.col("time").max() > pl.col("time").min()).over("trace"))
    if sample.is_empty():
        return None
    has_trip_ids = readers[0].has_trip_ids
    counts = _count_steps(sample, options)
    is_interleaved = counts.suspect_count >= max(4, 0.05 * counts.step_count)
    has_reused_ids = counts.relocation_count >= max(3, 0.2 * counts.trace_count)
    if not is_interleaved and not has_reused_ids:
        return None

    if "vehicle" not in options.columns:
        candidates = _read_candidate_columns(readers, sample)
        names = _find_separating_columns(sample, candidates, counts, options)
        if len(names) > 1:
            reader = next(reader for reader in readers if names[0] in reader.columns)
            indices = [reader.columns.index(name) for name in names if name in reader.columns]
            raise build_ambiguity_error(reader.files[0], "vehicle", indices)
        if names:
            return VehicleSeparation(names[0])
    if _find_separating_columns(sample, [sample["file_index"]], counts, options):
        return VehicleSeparation(None)

    # With trip ids, coarse timestamps alone can cause jumps, so reversals are required too.
    jump_count = counts.zigzag_count if has_trip_ids else counts.jump_count
    if jump_count >= 10 and jump_count > 0.3 * counts.step_count:
        raise InputError(
            f"{table.format_location(sample, counts.first_jump)}: the fixes jump back and forth "
            "like those of several vehicles; name the column that separates them with "
            '`columns={"vehicle": "NAME"}` or `columns={"trip": "NAME"}`'
        )
    return None


def _count_steps(fixes: pl.DataFrame, options: ReadOptions) -> _StepCounts:
    """Classify the steps of `fixes`, which are sorted by `trace` and `time`."""
    lat = fixes["lat"].to_numpy()
    east = np.diff(fixes["lon"].to_numpy()) * np.cos(np.radians(lat[1:])) * METRES_PER_DEGREE
    north = np.diff(lat) * METRES_PER_DEGREE
    lengths = np.hypot(east, north)
    durations = np.diff(fixes["time"].to_numpy())
    max_duration = REUSED_ID_GAP_SECONDS if fixes["trip"].count() else options.gap_seconds
    is_step = (np.diff(fixes["trace"].to_numpy()) == 0) & (durations <= max_duration)

    is_jump = is_step & (lengths > _MAX_SPEED * (durations + _CLOCK_TOLERANCE_SECONDS))
    is_long = is_step & (lengths > _MIN_REVERSAL_METRES)
    dot_products = east[1:] * east[:-1] + north[1:] * north[:-1]
    is_reversal = np.zeros(len(lengths), bool)
    is_reversal[1:] = dot_products < _MAX_REVERSAL_COSINE * lengths[1:] * lengths[:-1]
    is_reversal[1:] &= is_long[1:] & is_long[:-1]
    is_relocation = is_step & (durations > options.gap_seconds) & (lengths > _MIN_RELOCATION_METRES)
    return _StepCounts(
        trace_count=len(fixes) - int(is_step.sum()),
        step_count=int(is_step.sum()),
        suspect_count=int((is_jump | is_reversal | is_relocation).sum()),
        jump_count=int(is_jump.sum()),
        zigzag_count=int((is_jump & is_reversal).sum()),
        relocation_count=int(is_relocation.sum()),
        path_metres=float(lengths[is_step].sum()),
        first_jump=int(is_jump.argmax()) + 1 if is_jump.any() else 0,
    )


def _read_candidate_columns(readers: Sequence[RowReader], sample: pl.DataFrame) -> list[pl.Series]:
    """Return each candidate column as text, with one cell for each row of `sample`."""
    sample_rows = sample.select("row")
    aliases: dict[str, str] = {}
    parts = []
    for reader in readers:
        indices = {}
        for index in reader.candidate_columns[:_MAX_CANDIDATE_COUNT]:
            indices[aliases.setdefault(reader.columns[index], str(len(aliases)))] = index
        if not indices:
            continue
        for chunk in reader.read_chunks(indices):
            if chunk["row"][0] > sample["row"].max():
                break
            rows = chunk.join(sample_rows, on="row", how="semi")
            parts.append(rows.select("row", **{name: cast_to_text(rows[name]) for name in indices}))
    if not parts:
        return []
    cells = sample_rows.join(
        pl.concat(parts, how="diagonal"), on="row", how="left", maintain_order="left"
    )
    return [cells[alias].rename(name) for name, alias in aliases.items() if alias in cells]


def _find_separating_columns(
    sample: pl.DataFrame, candidates: Sequence[pl.Series], mixed: _StepCounts, options: ReadOptions
) -> list[str]:
    fixes = sample.select("trace", "trip", "lat", "lon", "time")
    step_counts = {}
    for cells in candidates:
        if cells.count() < 0.9 * len(cells):
            continue
        grouped = fixes.with_columns(value=cells).sort("trace", "value", maintain_order=True)
        # A column that only flags outliers leaves nearly all of each trace in one group.
        group_sizes = grouped.group_by("trace", "value").len()
        split_traces = group_sizes.filter(pl.len().over("trace") > 1)
        largest_groups = split_traces.group_by("trace").agg(pl.col("len").max())
        is_balanced = largest_groups["len"].sum() < 0.8 * int(split_traces["len"].sum())

        grouped = grouped.with_columns(trace=pl.struct("trace", "value").rle_id())
        counts = _count_steps(grouped, options)
        if (
            is_balanced
            and counts.step_count >= 0.7 * mixed.step_count
            and counts.suspect_count <= 0.2 * mixed.suspect_count
            and counts.path_metres <= 0.9 * mixed.path_metres
        ):
            step_counts[cells.name] = counts.step_count
    # A column that splits the vehicles further, such as a status, is not a candidate.
    best_count = max(step_counts.values(), default=0)
    return [name for name, count in step_counts.items() if count >= 0.98 * best_count]
