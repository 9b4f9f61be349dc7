"""A model's training report: one self-contained HTML file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from irl_core.models.fleet_model import FleetModel
from irl_core.models.record_text import describe_privacy, describe_weight_unit, split_weights
from irl_core.utils.arrays import sum_by_group
from irl_core.utils.atomic_write import write_atomically
from routecast.report.charts import build_coverage_map, build_loss_curve
from routecast.storage.drift import DriftEntry

_MAX_DRIFT_ROWS = 30
_LISTED_STREET_COUNT = 6
_PSEUDO_SEGMENT_COUNT = 2  # shrinks the mean offset of a short street towards zero


def write_report(
    model: FleetModel, version: str, path: Path, drift: Sequence[DriftEntry] = ()
) -> None:
    """Write the report atomically, with the latest entries of the store's `drift` history.

    Raises:
        InputError: `path` can't be written.
    """
    environment = Environment(
        loader=PackageLoader(__name__, "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["integer"] = "{:z,.0f}".format
    losses_by_stage = model.metadata.diagnostics.get("losses", {})
    record = model.record
    road_weights, extra_weights = split_weights(record)
    page = environment.get_template("report.html").render(
        version=version,
        record=record,
        privacy=describe_privacy(record),
        weight_unit=describe_weight_unit(record),
        road_weights=road_weights,
        extra_weights=extra_weights,
        curves={stage: build_loss_curve(losses) for stage, losses in losses_by_stage.items()},
        drift=drift[-_MAX_DRIFT_ROWS:],
        streets=_rank_streets(model),
        coverage=build_coverage_map(model),
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, "utf-8", "replace")


def _rank_streets(model: FleetModel) -> dict[str, list[dict[str, Any]]]:
    """Return the streets with the highest and the lowest mean preference offset, in seconds."""
    network = model.network
    nats_per_second = model.metadata.reference_nats_per_second or model.metadata.nats_per_second
    offsets_s = model.segment_statistics.preference_offset / nats_per_second
    is_counted = (network.segments.street >= 0) & (offsets_s != 0)
    streets = network.segments.street[is_counted]
    street_count = len(network.street_names)
    segment_counts = np.bincount(streets, minlength=street_count) + _PSEUDO_SEGMENT_COUNT
    mean_offsets_s = sum_by_group(streets, offsets_s[is_counted], street_count) / segment_counts

    def list_top_streets(seconds: Any) -> list[dict[str, Any]]:
        return [
            {"name": network.street_names[street], "seconds": seconds[street]}
            for street in np.argsort(-seconds)[:_LISTED_STREET_COUNT]
            if seconds[street] > 0
        ]

    return {
        "preferred": list_top_streets(mean_offsets_s),
        "avoided": list_top_streets(-mean_offsets_s),
    }
