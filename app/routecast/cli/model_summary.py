"""The text that describes a map and a trained model."""

from collections.abc import Iterator
from typing import Any

from irl_core.models.record_text import describe_privacy, describe_weight_unit, split_weights
from irl_core.utils.text_table import format_table
from routecast.cli.ingest_summary import format_ingest_summary


def format_map_summary(summary: dict[str, Any]) -> Iterator[str]:
    """Yield the size of a network, and the counts of what its build assumed or left out."""
    yield (
        f"Map: {summary['segments']:,} segments, {summary['turns']:,} turns, "
        f"{summary['restrictions_obeyed']:,} turn restrictions obeyed"
    )
    for note, occurrence_count in summary["notes"].items():
        yield f"  {occurrence_count:>9,}  {note}"


def format_model_record(record: dict[str, Any]) -> Iterator[str]:
    """Yield a model's map, data, privacy, weights and scores, from its JSON `record`."""
    yield from format_map_summary(record["map"])
    yield from format_ingest_summary(record["data"])
    yield describe_privacy(record)
    yield from _format_weights(record)
    if record["classes"]:
        contexts = "; ".join(" and ".join(entry["when"]) for entry in record["classes"])
        yield f"Drivers choose differently for: {contexts}"
    if "estimate" in record.get("learning", {}):
        yield "The costs are from `estimate`, which holds no trips out, so there is no score."
    else:
        yield _format_held_out_scores(record["held_out"])
    if record["converged"]:
        yield "Learning converged."
    else:
        yield "Learning did NOT converge: the model is valid, but may not be the best fit."


def _format_weights(record: dict[str, Any]) -> Iterator[str]:
    yield f"What drivers trade off, in seconds of {describe_weight_unit(record)}:"
    road_weights, extra_weights = split_weights(record)
    rows = [
        (weight["meaning"], format(weight["seconds"], spec), f"{weight['observed']:,.0f}")
        for weights, spec in ((road_weights, "z.0f"), (extra_weights, "+z.0f"))
        for weight in weights
    ]
    for line in format_table(("feature", "seconds", "observed"), rows):
        yield f"  {line}"
    yield "A row with a sign is added to the road's own cost: avoided (+) or preferred (-)."


def _format_held_out_scores(scores: dict[str, Any]) -> str:
    if not scores["trips"]:
        return "There are too few trips to hold any out, so the model has no score."
    return (
        f"On {scores['trips']:,} held-out trips: {scores['match']}% of the distance predicted, "
        f"{scores['match90']}% of routes 90% right, log-probability {scores['log_probability']}"
    )
