"""An explicit SIMD vector type for Numba, lowered to LLVM vector instructions.

LLVM's loop vectoriser does not pay off on rows as short as the solver's. The operators,
`maximum` and the bit casts also accept scalars, so one formula serves both. An operator needs the
vector as its left operand, and broadcasts a scalar right operand.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

VECTOR_WIDTH = 8  # lanes; those of 64 bits fill one cache line
_PREFETCH_FLAGS = 0, 3, 1  # for reading, into all levels, of the data cache

_OPERATOR_INSTRUCTIONS = {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.and_: "and_",
    operator.lshift: "shl",
    operator.rshift: "lshr",  # for non-negative lanes; AVX2 has no 64-bit arithmetic shift
}


class SimdVector(types.Type):  # type: ignore[misc]
    """The Numba type of `VECTOR_WIDTH` values of `element_type`."""

    def __init__(self, element_type: Any) -> None:
        self.element_type = element_type
        super().__init__(f"SimdVector({element_type})")


class _SimdVectorModel(models.PrimitiveModel):  # type: ignore[misc]
    """Represents a `SimdVector` as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: SimdVector) -> None:
        llvm_element_type = manager.lookup(vector_type.element_type).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(llvm_element_type, VECTOR_WIDTH))


register_model(SimdVector)(_SimdVectorModel)
_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic


def _get_element_type(value_type: Any) -> Any:
    """Return the element type of a vector type, and float64 or int64 for a scalar type."""
    if isinstance(value_type, SimdVector):
        return value_type.element_type
    return types.float64 if isinstance(value_type, types.Float) else types.int64


def _replace_element_type(value_type: Any, element_type: Any) -> Any:
    """Return a vector of `element_type` if `value_type` is a vector, and else the scalar type."""
    return SimdVector(element_type) if isinstance(value_type, SimdVector) else element_type


def _infer_binary_type(left_type: Any, right_type: Any) -> Any:
    """Return the left operand's element type, as a vector if either operand is one."""
    widest_type = left_type if isinstance(left_type, SimdVector) else right_type
    return _replace_element_type(widest_type, _get_element_type(left_type))


def _emit_shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), VECTOR_WIDTH), lanes)
    return builder.shuffle_vector(vector, vector, mask)


def _emit_cast(context: Any, builder: Any, value: Any, value_type: Any, target_type: Any) -> Any:
    """Cast a scalar to `target_type`, broadcasting it if that is a vector. A vector is kept."""
    if isinstance(value_type, SimdVector):
        return value
    scalar = context.cast(builder, value, value_type, _get_element_type(target_type))
    if not isinstance(target_type, SimdVector):
        return scalar
    undefined = ir.Constant(context.get_value_type(target_type), ir.Undefined)
    vector = builder.insert_element(undefined, scalar, ir.IntType(32)(0))
    return _emit_shuffle(builder, vector, [0] * VECTOR_WIDTH)


def _emit_binary(builder: Any, instruction: str, element_type: Any, left: Any, right: Any) -> Any:
    is_float = isinstance(element_type, types.Float)
    if instruction == "max":
        compare = builder.fcmp_ordered if is_float else builder.icmp_signed
        return builder.select(compare(">", left, right), left, right)
    if is_float:
        return getattr(builder, "f" + instruction)(left, right, flags=["contract"])
    return getattr(builder, instruction)(left, right)


def _emit_vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return a vector pointer to `array[start]`, which are the first two `arguments`."""
    array_type = signature.args[0]
    data = context.make_array(array_type)(context, builder, arguments[0]).data
    llvm_vector_type = context.get_value_type(SimdVector(array_type.dtype))
    return builder.bitcast(cgutils.gep(builder, data, arguments[1]), llvm_vector_type.as_pointer())


def _make_binary_lowering(instruction: str) -> Callable[..., Any]:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result_type = signature.return_type
        left = _emit_cast(context, builder, arguments[0], signature.args[0], result_type)
        right = _emit_cast(context, builder, arguments[1], signature.args[1], result_type)
        return _emit_binary(builder, instruction, _get_element_type(result_type), left, right)

    return generate_code


def _make_reduction(instruction: str) -> Callable[..., Any]:
    """Return an intrinsic for the horizontal (butterfly) reduction of a vector."""

    def reduce_lanes(_: Any, vector_type: SimdVector) -> Any:
        element_type = vector_type.element_type

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            vector = arguments[0]
            for distance in (4, 2, 1):
                lanes = [lane ^ distance for lane in range(VECTOR_WIDTH)]
                swapped = _emit_shuffle(builder, vector, lanes)
                vector = _emit_binary(builder, instruction, element_type, vector, swapped)
            return builder.extract_element(vector, ir.IntType(32)(0))

        return element_type(vector_type), generate_code

    return _intrinsic(reduce_lanes)


def _make_bit_cast(kind: str) -> Callable[..., Any]:
    """Return an intrinsic that reinterprets a scalar or a vector as the `kind` of equal width."""

    def cast_bits(_: Any, value_type: Any) -> Any:
        element_type = getattr(types, f"{kind}{_get_element_type(value_type).bitwidth}")

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

        return _replace_element_type(value_type, element_type)(value_type), generate_code

    return _intrinsic(cast_bits)


@_intrinsic
def load_vector(_: Any, array: Any, start: Any) -> Any:
    """Return `array[start : start + VECTOR_WIDTH]`, with no bounds check."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _emit_vector_pointer(context, builder, signature, arguments)
        return builder.load(pointer, align=array.dtype.bitwidth // 8)

    return SimdVector(array.dtype)(array, types.int64), generate_code


@_intrinsic
def store_vector(_: Any, array: Any, start: Any, value: Any) -> Any:
    """Assign `array[start : start + VECTOR_WIDTH] = value`, with no bounds check."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = _emit_cast(context, builder, arguments[2], value, SimdVector(array.dtype))
        pointer = _emit_vector_pointer(context, builder, signature, arguments)
        builder.store(vector, pointer, align=array.dtype.bitwidth // 8)

    return types.void(array, types.int64, value), generate_code


@_intrinsic
def broadcast(_: Any, value: Any) -> Any:
    """Return a vector with the scalar `value` in every lane, which has the same width."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_cast(context, builder, arguments[0], value, signature.return_type)

    return SimdVector(types.unliteral(value))(value), generate_code


@_intrinsic
def widen_to_int64(_: Any, vector: Any) -> Any:
    """Return a vector of non-negative int32 as one of int64."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(arguments[0], context.get_value_type(signature.return_type))

    return SimdVector(types.int64)(vector), generate_code


@_intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to load the cache line of `array[index]`, which may be out of bounds."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _emit_vector_pointer(context, builder, signature, arguments)
        flags = [cgutils.int32_t(flag) for flag in _PREFETCH_FLAGS]
        operands = [builder.bitcast(pointer, cgutils.voidptr_t), *flags]
        function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, operands)

    return types.void(array, types.int64), generate_code


@_intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    """Return the element-wise maximum."""
    return _infer_binary_type(left, right)(left, right), _make_binary_lowering("max")


@_intrinsic
def maximum_of_halves(_: Any, left: Any, right: Any) -> Any:
    """Return the element-wise maximum of the signed upper 32 bits, and that of the lower 32 bits.

    In AVX2 this is one instruction, where `maximum` is two. For scalars it is `maximum`.
    """
    result_type = _infer_binary_type(left, right)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        halves_type = ir.VectorType(ir.IntType(32), 2 * VECTOR_WIDTH)
        operands = [
            _emit_cast(context, builder, value, value_type, result_type)
            for value, value_type in zip(arguments, signature.args, strict=True)
        ]
        if not isinstance(result_type, SimdVector):
            return _emit_binary(builder, "max", types.int64, *operands)
        halves = [builder.bitcast(operand, halves_type) for operand in operands]
        return builder.bitcast(_emit_binary(builder, "max", types.int32, *halves), operands[0].type)

    return result_type(left, right), generate_code


reduce_sum = _make_reduction("add")
reduce_max = _make_reduction("max")
bit_cast_to_float = _make_bit_cast("float")
bit_cast_to_int = _make_bit_cast("int")


def _make_operator_typer(_: Any) -> Any:
    def infer_type(left: Any, right: Any) -> Any:
        return _infer_binary_type(left, right) if isinstance(left, SimdVector) else None

    return infer_type


def _register_operators() -> None:
    for python_operator, instruction in _OPERATOR_INSTRUCTIONS.items():
        type_callable(python_operator)(_make_operator_typer)
        lower_builtin(python_operator, SimdVector, types.Any)(_make_binary_lowering(instruction))


_register_operators()
