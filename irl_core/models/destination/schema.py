"""The stored form of the destination model."""

from typing import Any

from irl_core.models.destination.cells import Cells
from irl_core.models.destination.conditional_counts import ConditionalCounts
from irl_core.models.destination.mlp import MLP, Layer
from irl_core.models.destination.model import CalibrationCurve, DestinationModel
from irl_core.models.destination.prior import DestinationPrior
from irl_core.utils.archive import Document
from irl_core.utils.schema import Schema


class _TupleSchema(Schema[tuple[Any, ...]]):
    """The stored form of a tuple of records that have one schema."""

    def __init__(self, item_schema: Schema[Any]) -> None:
        super().__init__(tuple)
        self._item_schema = item_schema

    def encode(self, record: tuple[Any, ...]) -> Document:
        return {"items": [self._item_schema.encode(item) for item in record]}

    def decode(self, document: Document, **other_fields: Any) -> tuple[Any, ...]:
        return tuple(self._item_schema.decode(item, **other_fields) for item in document["items"])


_CELLS = Schema(
    Cells,
    west="west",
    south="south",
    size_m="size_m",
    x="x",
    y="y",
    road_length_m="road_length_m",
    representative_segments="representative_segments",
    segment_cell="segment_cell",
    zones="zones",
    exit_count="exit_count",
)
_COUNTS = Schema(ConditionalCounts, key="key", zone="zone", trip_count="trip_count")
_PRIOR = Schema(
    DestinationPrior,
    narrow_density="narrow_density",
    wide_density="wide_density",
    context_values="context_values",
    cells=("cells", _CELLS),
    by_segment=("by_segment", _COUNTS),
    by_origin=("by_origin", _COUNTS),
    by_hour=("by_hour", _COUNTS),
    by_value=("by_value", _COUNTS),
    by_driver=("by_driver", _COUNTS),
)
_LAYER = Schema(Layer, weights="weights", bias="bias")
_MLP = Schema(
    MLP,
    feature_min="feature_min",
    feature_max="feature_max",
    feature_mean="feature_mean",
    feature_scale="feature_scale",
    hidden_layers=("hidden_layers", _TupleSchema(_LAYER)),
    output_weights="output_weights",
    skip_weights="skip_weights",
    output_bias="output_bias",
    activation="activation",
)
_CURVE = Schema(CalibrationCurve, progress="progress", log_factors="log_factors")
DESTINATION_MODEL_SCHEMA = Schema(
    DestinationModel,
    prior=("prior", _PRIOR),
    mlp=("mlp", _MLP),
    time_mlps=("time_mlps", _TupleSchema(_MLP)),
    radius_curve=("radius_curve", _CURVE),
    lower_time_curve=("lower_time_curve", _CURVE),
    upper_time_curve=("upper_time_curve", _CURVE),
    off_map_paces="off_map_paces",
)
