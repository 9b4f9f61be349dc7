"""The disk cache of compiled kernels.

A kernel is loaded from the first of these that holds it, and is otherwise compiled:

1. The precompiled kernels under `PRECOMPILED_DIRECTORY`, which are only read. The container
   image ships them.
2. The first writable directory among `NUMBA_CACHE_DIR`, the module's `__pycache__`, the user's
   cache directory, and a private directory under the temporary directory. If
   `NUMBA_CACHE_LOCATOR_CLASSES` is set, it replaces this list.

A newly compiled kernel is saved to the second. If that fails, it is only kept in memory.
"""

import functools
import inspect
import logging
import os
import stat
import sys
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba.core import caching, config
from numba.core.environment import Environment
from numba.core.runtime import rtsys

# Holds one Numba cache directory per CPU target, named after the target.
PRECOMPILED_DIRECTORY = Path(sys.prefix, "share", "routecast", "kernels")

# The x86-64 microarchitecture levels of the psABI, by LLVM's CPU and feature names.
_X86_64_V3_FEATURES = {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
_X86_64_V4_FEATURES = {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}
_CPU_TARGET_FEATURES: dict[str, set[str]] = {
    "x86-64-v4": _X86_64_V3_FEATURES | _X86_64_V4_FEATURES,
    "x86-64-v3": _X86_64_V3_FEATURES,
    "generic": set(),
}

# The prefix of the only native symbols that one of Numba's implementations defines on import.
_HASH_SECRET_SYMBOL = b"_numba_hashsecret"

_logger = logging.getLogger("routecast")


def create_kernel_cache(function: Callable[..., Any]) -> caching.FunctionCache:
    """Return the cache for the dispatcher of `function`, whose qualified name it extends."""
    # Numba invalidates a cache entry only when the kernel's own file changes. The qualified name
    # is part of the entry's file name, so a checksum there also covers the imported modules.
    function.__qualname__ += f"_{_compute_source_checksum(function.__module__):x}"
    return _KernelCache(function)


def list_cpu_targets() -> list[str]:
    """Return the portable LLVM CPU targets that this CPU supports, fastest first."""
    try:
        feature_flags = llvmlite.binding.get_host_cpu_features()
    except RuntimeError:  # LLVM has no feature detection for this platform
        feature_flags = {}
    host_features = {name for name, is_enabled in feature_flags.items() if is_enabled}
    return [name for name, required in _CPU_TARGET_FEATURES.items() if required <= host_features]


def _select_precompiled_target() -> None:
    """Make Numba target the fastest supported CPU that has precompiled kernels, if any has.

    The CPU name is part of Numba's cache key. An explicit `NUMBA_CPU_NAME` takes precedence.
    """
    if config.CPU_NAME is not None:
        return
    for target in list_cpu_targets():
        if (PRECOMPILED_DIRECTORY / target).is_dir():
            # Numba resets attributes of `config` from the environment whenever that changes.
            os.environ["NUMBA_CPU_NAME"] = target
            os.environ["NUMBA_CPU_FEATURES"] = ""
            config.reload_config()
            return


@functools.cache
def _compute_source_checksum(module_name: str) -> int:
    """Return the CRC-32 of the source of a module and of its transitive `irl_core` imports."""
    names: set[str] = set()
    pending_names = {module_name} if _is_tracked(module_name) else set()
    while pending_names:
        names |= pending_names
        pending_names = set().union(*map(_list_dependencies, pending_names)) - names
    return zlib.crc32(b"".join(map(_compute_file_checksum, sorted(names))))


def _is_tracked(module_name: str) -> bool:
    """Whether a change to the module may change compiled code. One to this module can't."""
    return module_name.startswith("irl_core.") and module_name != __name__


@functools.cache
def _compute_file_checksum(module_name: str) -> bytes:
    return zlib.crc32(Path(inspect.getfile(sys.modules[module_name])).read_bytes()).to_bytes(
        4, "little"
    )


@functools.cache
def _list_dependencies(module_name: str) -> set[str]:
    """Return the names of the tracked modules that the globals of a module reference."""
    names = set()
    for value in vars(sys.modules[module_name]).values():
        if not inspect.ismodule(value):
            names.add(getattr(value, "__module__", ""))
        # Which submodules a package has as attributes depends on the import order.
        elif not value.__name__.startswith(f"{module_name}."):
            names.add(value.__name__)
    return {name for name in names if name in sys.modules and _is_tracked(name)}


def _detach_environment(environment: Any) -> Any:
    """Return a copy without the globals of a Numba module, which only object mode would read.

    Unpickling an environment imports its module, and `numba.np.arraymath` imports SciPy's BLAS.
    """
    if not environment.globals["__name__"].startswith("numba."):
        return environment
    detached = Environment(vars(numba))
    detached.consts[:] = environment.consts
    detached.env_name = environment.env_name
    return detached


@functools.cache
def _build_empty_bitcode() -> bytes:
    return bytes(llvmlite.binding.parse_assembly("").as_bitcode())


@functools.cache
def _log_first_compilation() -> None:
    """Log once per process. At level WARNING, it reaches stderr with no logging configured."""
    _logger.warning("Compiling numerical kernels for first use. This can take a minute or two.")


class _HomeLocator(caching.UserWideCacheLocator):  # type: ignore[misc]
    """The user's cache directory, unless the user has no home directory."""

    def ensure_cache_path(self) -> None:
        # An unexpanded "~" would be created in the working directory.
        if not Path(self.get_cache_path()).is_absolute():
            raise FileNotFoundError("the user has no home directory")
        super().ensure_cache_path()


class _TemporaryLocator(caching.InTreeCacheLocator):  # type: ignore[misc]
    """A per-user directory under the temporary directory, on POSIX systems."""

    def get_cache_path(self) -> str:
        user_directory = Path(tempfile.gettempdir(), f"routecast-kernels-{os.geteuid()}")
        return str(user_directory / self.get_suitable_cache_subpath(self._py_file))

    def ensure_cache_path(self) -> None:
        if os.name != "posix":
            raise PermissionError("directory ownership can only be checked on POSIX systems")
        user_directory = Path(self.get_cache_path()).parent
        user_directory.mkdir(mode=0o700, exist_ok=True)
        # Cache entries are executable code, and any user could have created this path first.
        status = user_directory.lstat()
        is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o077
        if not (stat.S_ISDIR(status.st_mode) and is_private):
            raise PermissionError(f"{user_directory} is not a private directory of this user")
        super().ensure_cache_path()


class _ReadOnlyLocator(caching.InTreeCacheLocator):  # type: ignore[misc]
    """The module's `__pycache__` with no write check, so that an import never fails."""

    def ensure_cache_path(self) -> None:
        pass


class _KernelCacheImpl(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (
        caching.UserProvidedCacheLocator,
        caching.InTreeCacheLocator,
        _HomeLocator,
        _TemporaryLocator,
        _ReadOnlyLocator,
        caching.IPythonCacheLocator,
        caching.ZipCacheLocator,
    )

    def reduce(self, result: Any) -> Any:
        """Return the payload to store, whose environments import none of Numba's modules."""
        *payload, environments = super().reduce(result)
        return *payload, tuple(map(_detach_environment, environments))

    def rebuild(self, target_context: Any, payload: Any) -> Any:
        """Load a kernel's object code, without the two steps that only a compilation needs.

        Numba would first import all its implementations, and parse the kernel's bitcode in case a
        caller is compiled later. Those take several times as long as the loading itself.
        """
        (name, kind, (object_code, bitcode)), descriptor, *details = payload
        rtsys.initialize(target_context)
        if _HASH_SECRET_SYMBOL in object_code:
            target_context.refresh()
        engine = target_context.codegen()._engine
        engine._defined_symbols.add(descriptor.llvm_cpython_wrapper_name)
        library_state = name, kind, (object_code, _build_empty_bitcode())
        result = super().rebuild(target_context, (library_state, descriptor, *details))

        @functools.cache
        def parse_bitcode() -> Any:
            module = llvmlite.binding.parse_bitcode(bitcode)
            engine._load_defined_symbols(module)
            return module

        result.library._get_module_for_linking = parse_bitcode
        return result


class _KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """Numba's function cache, plus the precompiled kernels. An I/O error is never fatal."""

    _impl_class = _KernelCacheImpl

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the cached compile result, or None, upon which Numba compiles the kernel."""
        result = None
        with suppress(OSError):
            result = self._load_precompiled(signature, target_context)
        if result is None:
            with suppress(OSError):
                result = self._load_overload(signature, target_context)
        if result is None:
            _log_first_compilation()
        return result

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, result)

    def _load_precompiled(self, signature: Any, target_context: Any) -> Any:
        if not config.CPU_NAME:
            return None
        locator = self._impl.locator
        subdirectory = locator.get_suitable_cache_subpath(inspect.getfile(self._py_func))
        cache_file = caching.IndexDataCacheFile(
            cache_path=str(PRECOMPILED_DIRECTORY / config.CPU_NAME / subdirectory),
            filename_base=self._impl.filename_base,
            source_stamp=locator.get_source_stamp(),
        )
        payload = cache_file.load(self._index_key(signature, target_context.codegen()))
        if payload is None:
            return None
        return self._impl.rebuild(target_context, payload)


# Numba fixes its CPU target when the first function is decorated.
_select_precompiled_target()
