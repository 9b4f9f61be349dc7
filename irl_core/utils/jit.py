"""Numba decorators for the project's compiled functions."""

from collections.abc import Callable
from typing import Any, cast

import numba

from irl_core.utils.kernel_cache import create_kernel_cache

_COMMON_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_INTERNAL_OPTIONS: dict[str, Any] = {
    **_COMMON_OPTIONS,
    "no_cpython_wrapper": True,
    "_nrt": False,
    "fastmath": {"contract", "reassoc"},
}


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls. It is cached on disk and releases the GIL."""
    cache = create_kernel_cache(function)
    dispatcher = numba.njit(**_COMMON_OPTIONS)(function)
    dispatcher._cache = cache  # `cache=True` would assign a `FunctionCache`
    return cast(Function, dispatcher)


def compile_allocating[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only compiled code calls, and that may allocate arrays and lists."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_COMMON_OPTIONS)(function))


def compile_internal[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only compiled code calls, and that allocates no arrays.

    Reference counting is disabled, so passing a tuple of arrays costs no atomic operations.
    """
    return cast(Function, numba.njit(**_INTERNAL_OPTIONS)(function))


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `compile_internal`, but LLVM always inlines the function, to avoid call overhead."""
    return cast(Function, numba.njit(forceinline=True, **_INTERNAL_OPTIONS)(function))
