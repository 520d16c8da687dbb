"""Every name of Triton that is not public, and every difference between its versions."""

import copy
from collections.abc import Callable
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.core import is_builtin
from triton.language.semantic import TritonSemantic
from triton.language.standard import _sum_combine as sum_combine
from triton.runtime.interpreter import InterpreterBuilder, InterpreterOptions, TensorHandle
from triton.runtime.interpreter import _get_np_dtype as numpy_dtype
from triton.runtime.jit import KernelInterface

__all__ = [
    "ASTSource",
    "GPUTarget",
    "InterpreterBuilder",
    "InterpreterOptions",
    "KernelInterface",
    "Launcher",
    "TensorHandle",
    "TritonSemantic",
    "bind_builtin",
    "cuobjdump_path",
    "is_builtin",
    "load",
    "numpy_dtype",
    "parse_type",
    "sum_combine",
]

Launcher = Callable[[int, int, tuple[int | float, ...]], None]
"""Takes the number of blocks, the stream and the arguments, with pointers as integers."""


def parse_type(name: str) -> Any:
    return triton.language.str_to_ty(name, None)


def cuobjdump_path() -> str:
    return str(triton.knobs.nvidia.cuobjdump.path)


def bind_builtin(builtin: Any, semantic: Any, finish: Callable[[Any], Any]) -> Any:
    """A function of `triton.language` as the code generator would call it."""
    body = getattr(builtin, "__wrapped__", builtin)

    def bound(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
        return finish(body(*args, _semantic=semantic, **kwargs))

    return bound


def load(compiled: Any) -> Launcher:
    """Loads a compiled kernel on the current device.

    The launchers refer to `kernel`, because Triton unloads a module when that object dies.
    """
    kernel = copy.copy(compiled)  # one object holds the handles of one device
    run = kernel.run
    launch, metadata = run.launch, kernel.packed_metadata
    cooperative, dependent = run.launch_cooperative_grid, run.launch_pdl

    # Each `None` is a scratch buffer, a profiler's hook or the metadata for that hook.
    # fmt: off
    def with_scratch(blocks: int, stream: int, arguments: tuple[int | float, ...]) -> None:
        run(blocks, 1, 1, stream, kernel.function, metadata, None, None, None, *arguments)

    def per_signature(blocks: int, stream: int, arguments: tuple[int | float, ...]) -> None:
        launch(blocks, 1, 1, stream, kernel.function, cooperative, dependent,
               None, None, metadata, None, None, None, *arguments)

    def shared(blocks: int, stream: int, arguments: tuple[int | float, ...]) -> None:
        launch(blocks, 1, 1, stream, kernel.function, cooperative, dependent,
               metadata, None, None, None, None, None,
               run.arg_annotations, run.kernel_signature, arguments)
    # fmt: on

    if run.global_scratch_size or run.profile_scratch_size:
        return with_scratch
    # Triton 3.6 generates a launcher for each signature; later versions share one.
    return shared if hasattr(run, "kernel_signature") else per_signature
