"""The methods by name, with their properties. A method's module is imported when it is used."""

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from irl_core.errors import InputError

if TYPE_CHECKING:
    from irl_core.problem import Method


class MethodSpec(NamedTuple):
    """Where a method is implemented, and how training on a road network treats it."""

    module: str  # within `irl_core.methods`
    function: str = "learn"
    # Turns are deterministic, so the method equals the recursive logit of the default pipeline.
    uses_default_pipeline: bool = False
    # The method scales to one parameter for each segment and turn, beside the feature weights.
    supports_offsets: bool = False


METHODS = {
    "maxent": MethodSpec("maxent", uses_default_pipeline=True),
    "max-causal-entropy": MethodSpec("causal_entropy", uses_default_pipeline=True),
    "deep-maxent": MethodSpec("deep_maxent"),
    "mmp": MethodSpec("max_margin", supports_offsets=True),
    "learch": MethodSpec("learch"),
    "apprenticeship": MethodSpec("apprenticeship", "learn_by_projection"),
    "apprenticeship-max-margin": MethodSpec("apprenticeship", "learn_by_max_margin"),
    "linear-program": MethodSpec("linear_program"),
    "bayesian": MethodSpec("bayesian"),
    "relative-entropy": MethodSpec("relative_entropy"),
    "guided-cost": MethodSpec("guided_cost"),
    "action": MethodSpec("action", supports_offsets=True),
}


def get_method_spec(name: str) -> MethodSpec:
    """Return the registry entry for `name`. Raises InputError if there is none."""
    if name not in METHODS:
        raise InputError(f"there is no method {name!r}; there are {', '.join(METHODS)}")
    return METHODS[name]


def method(name: str) -> Method:
    """Return the function `learn(problem, rng, progress)` of the method `name`.

    Raises InputError if there is no such method.
    """
    spec = get_method_spec(name)
    function: Method = getattr(import_module(f"irl_core.methods.{spec.module}"), spec.function)
    return function
