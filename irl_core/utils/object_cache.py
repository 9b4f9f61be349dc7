"""A cache of values that are derived from objects which cannot be dictionary keys."""

import functools
import weakref
from collections.abc import Callable


class IdentityCache[Owner, Value]:
    """A function whose result for an `owner` is cached while `owner` lives."""

    def __init__(self, function: Callable[[Owner], Value]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._values: dict[int, Value] = {}

    def __call__(self, owner: Owner) -> Value:
        if id(owner) not in self._values:
            self.set_value(owner, self._function(owner))
        return self._values[id(owner)]

    def set_value(self, owner: Owner, value: Value) -> None:
        """Use `value` as the result for `owner`, instead of computing it."""
        self._values[id(owner)] = value
        weakref.finalize(owner, self._values.pop, id(owner), None)


def cache_by_identity[Owner, Value](
    function: Callable[[Owner], Value],
) -> IdentityCache[Owner, Value]:
    """Cache `function(owner)` while `owner` lives. The value must not refer to `owner` itself."""
    return IdentityCache(function)
