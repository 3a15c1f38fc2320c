"""Compile options and the disk cache of the numba kernels."""

import gc
import inspect
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from types import SimpleNamespace
from typing import Any

from llvmlite import binding as llvm
from numba import extending, njit
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

# Sums may be reordered, but NaN and infinity must propagate, since they reveal invalid input.
# Kernels allocate nothing, so reference counting is disabled.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"contract", "reassoc", "nsz"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "_nrt": False,
}
# Inlined, since a call would copy every array descriptor for each tile.
INLINE_OPTIONS: Any = _OPTIONS | {"no_cpython_wrapper": True, "forceinline": True}
_IMPORT_PATTERN = re.compile(rb"^from torchlogreg\.matrix\.cpu(?:\.| import )(\w+)", re.MULTILINE)
# Decorates a function that takes argument types, and returns a signature and an LLVM IR emitter.
intrinsic: Any = extending.intrinsic


class _MachineCodeCache(FunctionCache):
    """numba's cache, without importing the whole compiler before a function is loaded.

    That import takes 0.3 s in every process, and code that allocates nothing does not need it.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            loaded = self._load_overload(sig, target_context)
        except (OSError, EOFError, UnpicklingError):  # A truncated cache file.
            with suppress(OSError):
                self.flush()
            return None
        # numba reuses file names and writes the index first, so after a failed write an entry can
        # point to the code for other argument types.
        return loaded if loaded is None or loaded.signature.args == tuple(sig) else None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # On a full disk, the next process compiles again.
            super().save_overload(sig, data)


class _CompactLibrary(JITCodeLibrary):
    """Optimizes once and unrolls no loop, which halves the compile time of a large kernel."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = options.loop_interleaving = options.slp_vectorization = False
        builder = llvm.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _LinkOnlyLibrary(_CompactLibrary):
    """Keeps a function as LLVM IR, which the kernel that calls it optimizes and compiles.

    numba would do both again, for all callees, at every level of the call tree. Inlined functions
    do not use this, since their loops vectorize better if they are optimized first.
    """

    @property
    def codegen(self) -> Any:
        return SimpleNamespace(set_env=lambda *_: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class _KernelCompiler(Compiler):
    library_class: type[JITCodeLibrary] = JITCodeLibrary

    def compile_extra(self, func: Any) -> Any:
        self.state.library = self.library_class(self.state.targetctx.codegen(), func.__qualname__)
        self.state.library.enable_object_caching()
        # Compiling allocates so many objects that collections would take a tenth of its time.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(func)
        finally:
            if was_enabled:
                gc.enable()


class _CompactCompiler(_KernelCompiler):
    library_class = _CompactLibrary


class _LinkOnlyCompiler(_KernelCompiler):
    library_class = _LinkOnlyLibrary


@cache
def _compute_checksum(path: Path) -> int:
    """Return a checksum of a source file, and of the modules in this package that it imports."""
    source = path.read_bytes()
    paths = (Path(__file__).with_name(f"{n.decode()}.py") for n in _IMPORT_PATTERN.findall(source))
    return zlib.crc32(source + str([*map(_compute_checksum, paths)]).encode())


def compile_inline(function: Callable[..., Any]) -> Any:
    """Compile a function that only other compiled functions call."""
    return njit(pipeline_class=_KernelCompiler, **INLINE_OPTIONS)(function)


def compile_function(function: Callable[..., Any]) -> Any:
    """Do `compile_inline` for a function with several callers, which would compile slowly."""
    options = INLINE_OPTIONS | {"forceinline": False}
    return njit(pipeline_class=_LinkOnlyCompiler, **options)(function)


def compile_kernel(function: Callable[..., Any], compiler: type = _KernelCompiler) -> Any:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk."""
    # numba would miss a change to an inlined function in another file, so the cache key covers all.
    function.__qualname__ += f"_{_compute_checksum(Path(inspect.getfile(function))):08x}"
    compiled = njit(nogil=True, pipeline_class=compiler, **_OPTIONS)(function)
    with suppress(RuntimeError):  # Neither the package nor the home directory is writable.
        compiled._cache = _MachineCodeCache(function)
    return compiled


def compile_compact_kernel(function: Callable[..., Any]) -> Any:
    """Do `compile_kernel` for a function whose loops are short, or vectorized in its source."""
    return compile_kernel(function, _CompactCompiler)
