"""Views of arrays that compiled code passes around without counting references.

Numba counts a reference, by an atomic instruction, for each array in each tuple that it reads. For
a model of dozens of arrays that takes a tenth of a query, and threads contend for the counters.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic


@_intrinsic
def borrow_arrays(_: Any, value_type: Any) -> Any:
    """Return nested tuples with each array replaced by a view that does not keep it alive.

    The caller must hold the argument for as long as the result is used, and must not return one of
    the views to Python.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_borrowed_value(context, builder, value_type, arguments[0])

    return value_type(value_type), generate_code


def _emit_borrowed_value(context: Any, builder: Any, value_type: Any, value: Any) -> Any:
    if isinstance(value_type, types.Array):
        array = context.make_array(value_type)(context, builder, value)
        array.meminfo = cgutils.get_null_value(array.meminfo.type)
        return array._getvalue()
    if isinstance(value_type, types.BaseTuple):
        for index, item_type in enumerate(value_type):
            item = builder.extract_value(value, index)
            borrowed_item = _emit_borrowed_value(context, builder, item_type, item)
            value = builder.insert_value(value, borrowed_item, index)
    return value
