"""The wording that every display of a model's JSON record shares."""

from typing import Any

type WeightRows = list[dict[str, Any]]


def describe_privacy(record: dict[str, Any]) -> str:
    """Return whether the model is filtered, personal, or older than the privacy filter."""
    privacy = record.get("privacy")
    if privacy is None:
        return "This model was trained without the privacy filter. The next training applies it."
    if privacy["filter"] == "personal":
        return (
            "This is a personal model: its trips come from fewer than three drivers, so they are "
            "not filtered. It shows where those drivers go."
        )
    return "Privacy filter: what fewer than three drivers did is left out of the model."


def describe_weight_unit(record: dict[str, Any]) -> str:
    """Return the kind of driving that a weight's `seconds` are of."""
    if "reference_road" not in record:  # a format 1 model
        return "ordinary driving"
    return f"driving on {record['reference_road']} at its speed limit"


def split_weights(record: dict[str, Any]) -> tuple[WeightRows, WeightRows]:
    """Return the observed weights that are a road's whole cost, and those that add to it."""
    weights = [weight for weight in record["weights"] if round(weight["observed"])]
    return (
        [weight for weight in weights if weight.get("kind") == "road"],
        [weight for weight in weights if weight.get("kind") != "road"],
    )
