"""Copying and clearing of structured records, for compiled code only.

Numba assigns a record as one LLVM aggregate, which takes seconds to compile for a record of a few
hundred bytes. These call `memmove` and `memset` instead.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def _type_copy_record(_typing_context: Any, source: Any, target: Any) -> Any:
    """`copy_record(source, target)` overwrites the record `target`, of the same dtype."""
    if not isinstance(source, types.Record) or source != target:
        return None

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        count = context.get_constant(types.intp, source.size)
        cgutils.raw_memmove(builder, arguments[1], arguments[0], count, itemsize=1)

    return types.void(source, target), generate_code


def _type_clear_record(_typing_context: Any, record: Any) -> Any:
    """`clear_record(record)` sets all bytes of `record` to zero."""
    if not isinstance(record, types.Record):
        return None

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        cgutils.memset(builder, arguments[0], context.get_constant(types.intp, record.size), 0)

    return types.void(record), generate_code


copy_record: Any = intrinsic(_type_copy_record)
clear_record: Any = intrinsic(_type_clear_record)
