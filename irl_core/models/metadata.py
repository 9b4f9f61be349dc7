"""How a model was trained, on which data, and how well it scores."""

from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field


class TrainingConfig(NamedTuple):
    """The user's choices for one training run."""

    method: str = "maxent"
    seed: int = 0
    driver_history: bool = False


class TripSources(NamedTuple):
    """The stored trips that a model was trained on."""

    keys: list[str]
    since: float = 0.0  # the start of the training window, in Unix seconds


class _Record(BaseModel):
    """An immutable part of the metadata. A field's alias is its key in files and responses."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


def _declare_field(key: str, default: Any = None) -> Any:
    """Declare a field whose stored `key` differs from its name."""
    return Field(default, validation_alias=key, serialization_alias=key)


class TrainingSettings(_Record):
    """The `TrainingConfig`, and the context columns of the training trips."""

    method: str = "maxent"
    seed: int = 0
    driver_history: bool = False
    context_columns: list[str] = _declare_field("context", [])


class HeldOutScores(_Record):
    """Route accuracy on trips that were not trained on. Scores are None without such trips."""

    trip_count: int = _declare_field("trips", 0)
    log_probability: float | None = None  # the mean for a route, in nats
    match: float | None = None  # the percentage of the driven distance that was predicted
    match90: float | None = None  # the percentage of routes with a match of at least 90%


class TuningState(_Record):
    """How many trips the hyperparameters were chosen on, and how many have been added since."""

    trip_count: int = _declare_field("trips", 0)
    added_trip_count: int = _declare_field("trips_since", 0)


class PrivacySummary(_Record):
    """What the privacy filter did. A "personal" model has too few contributors to be filtered."""

    filter: Literal["applied", "personal"]
    contributor_count: int = _declare_field("contributors", 0)
    dropped_step_fraction: float = 0.0  # of the steps of the training routes


class ModelMetadata(_Record):
    """A model's record, as `/v1/model` and `routecast models show` give it.

    It names no trip and no driver. Fields of type `dict` are only displayed.
    """

    created: str = ""  # ISO 8601, in UTC
    routecast_version: str = _declare_field("routecast", "")
    method: str = ""
    map_summary: dict[str, Any] = _declare_field("map", {})
    data_summary: dict[str, Any] = _declare_field("data", {})
    settings: TrainingSettings = TrainingSettings()
    time_zone: str = "UTC"
    privacy: PrivacySummary | None = None  # None if the model predates the privacy filter
    held_out: HeldOutScores = HeldOutScores()
    baseline_comparison: dict[str, Any] = _declare_field("beside_baselines", {})
    tuning: TuningState = TuningState()
    converged: bool = True
    diagnostics: dict[str, Any] = _declare_field("learning", {})
    weights: list[dict[str, Any]] = []
    # The unit of each weight's `seconds`. Both are None if the model predates reference roads.
    reference_road: str | None = None  # such as "a primary road"
    reference_nats_per_second: float | None = _declare_field("reference_nats_a_second")
    nats_per_second: float = _declare_field("nats_a_second", 0.0)  # the cost of ordinary driving
    offset_precision: float = 0.0
    outlier_weight: float = _declare_field("wandering_share", 0.0)
    classes: list[dict[str, Any]] = []
    map_errors: list[dict[str, Any]] = []
    gate_scores: dict[str, Any] | None = _declare_field("test")  # of the run that published it

    @property
    def map_digest(self) -> str:
        """The digest of the map and feature files, or "" if it is unknown."""
        return str(self.map_summary.get("digest", ""))

    @property
    def training_trip_count(self) -> int:
        """The number of trips that the model was trained on."""
        return int(self.data_summary["trips"]["used"])

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """Validate JSON values under their stored keys. Raises ValueError if one is invalid."""
        return cls.model_validate(record)

    def to_record(self) -> dict[str, Any]:
        """Return JSON values under their stored keys, without the fields that are None."""
        return self.model_dump(exclude_none=True)
