"""How a fleet chooses routes: a route model for each class of context."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from irl_core.models.route_choice.linear_costs import CostParameters
from irl_core.models.route_choice.mixture import Component, RouteModel
from irl_core.network.network import Network
from irl_core.solver import SymbolicFactorization
from irl_core.trips.context import TripContext
from irl_core.utils.arrays import Floats, Ints


class ClassNode(Protocol):
    """A node of the tree of classes. It replaces its parent in contexts with its value.

    Trees are listed with the base class first, and parents before their children.
    """

    @property
    def parent(self) -> int: ...

    @property
    def context_value(self) -> str: ...


def find_class_index(classes: Sequence[ClassNode], context: TripContext) -> int:
    """Return the index of the most specific class that applies in `context`."""
    values = context.context_values.values()
    class_index = 0
    for index, node in enumerate(classes):
        if node.parent == class_index and node.context_value in values:
            class_index = index
    return class_index


def list_ancestry(classes: Sequence[ClassNode], class_index: int) -> list[int]:
    """Return the path from the base class, which is left out, down to `class_index`."""
    if class_index == 0:
        return []
    return [*list_ancestry(classes, classes[class_index].parent), class_index]


class LatentClass(NamedTuple):
    """One set of factorised costs, as a `ClassNode`."""

    component: Component
    parameters: CostParameters  # for a warm start
    parent: int = -1
    context_value: str = ""


@dataclass(frozen=True)
class RouteChoice:
    """A mixture of a main component, which depends on the context, and an outlier component."""

    network: Network
    symbolic: SymbolicFactorization
    time_zone: str
    classes: tuple[LatentClass, ...]  # the main component's tree of classes
    outlier_classes: tuple[LatentClass, ...]  # one or none, for every context
    outlier_weight: float
    parameter_keys: Ints  # identifies each entry of `CostParameters.to_vector` on any map
    feature_only_weights: Floats  # fitted without offsets; they assign routes to the components
    offset_precision: float  # of the prior on the base class's offsets
    converged: bool
    diagnostics: dict[str, Any] = field(default_factory=dict)  # of the method, as JSON values

    @cached_property
    def models(self) -> list[RouteModel]:
        """The route model of each class."""
        outliers = tuple(latent_class.component for latent_class in self.outlier_classes)
        weights = (1 - self.outlier_weight, self.outlier_weight) if outliers else (1.0,)
        return [
            RouteModel(self.network, self.symbolic, (latent_class.component, *outliers), weights)
            for latent_class in self.classes
        ]

    @property
    def base_model(self) -> RouteModel:
        """The route model for a trip without context."""
        return self.models[0]

    def find_class(self, context: TripContext) -> int:
        """Return the index of the class that applies in `context`."""
        return find_class_index(self.classes, context)

    def get_model(self, context: TripContext) -> RouteModel:
        """Return the route model that applies in `context`."""
        return self.models[self.find_class(context)]

    def get_ancestry(self, class_index: int) -> list[int]:
        """Return the path from the base class, which is left out, down to `class_index`."""
        return list_ancestry(self.classes, class_index)
