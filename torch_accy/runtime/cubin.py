"""Kernel source -> machine code for one architecture. No GPU is needed."""

import re
import subprocess
import tempfile
from functools import cache, cached_property
from typing import Any

import triton

from torch_accy.artifact import KernelSource, Launch
from torch_accy.errors import CapabilityMismatch
from torch_accy.runtime import triton_private
from torch_accy.runtime.module import TRITON_LOCK, define, digest

_WARP = 32
_MOST_ATTEMPTS = 4
_FRAME_ALIGNMENT = 8


class Cubin:
    """A compiled kernel and the resources that it takes."""

    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled

    @property
    def ptx(self) -> str:
        return str(self._compiled.asm["ptx"])

    @property
    def shared_bytes(self) -> int:
        return int(self._compiled.metadata.shared)

    @property
    def registers(self) -> int:
        """For each thread."""
        return self._usage["REG"]

    @property
    def spill_bytes(self) -> int:
        """For each thread: the stack that ptxas added to the local arrays of the PTX."""
        arrays = re.findall(r"\.local\s.*\[(\d+)\];", self.ptx)
        declared = sum(-(-int(size) // _FRAME_ALIGNMENT) * _FRAME_ALIGNMENT for size in arrays)
        return max(0, self._usage["STACK"] - declared)

    def load(self) -> triton_private.Launcher:
        """Loads the kernel on the current CUDA device."""
        return triton_private.load(self._compiled)

    @cached_property
    def _usage(self) -> dict[str, int]:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self._compiled.asm["cubin"])
            file.flush()
            command = [triton_private.cuobjdump_path(), "--dump-resource-usage", file.name]
            text = subprocess.check_output(command, text=True)
        line = text.partition(f"Function {self._compiled.name}:")[2].split("\n")[1]
        return {name: int(amount) for name, amount in re.findall(r"(\w+):(\d+)", line)}


class _Program(triton_private.ASTSource):
    """Keyed in Triton's disk cache by the whole source, not by the parts that Triton tracks."""

    def __init__(self, source: KernelSource) -> None:
        promises = {
            (position,): [["tt.divisibility", parameter.multiple_of]]
            for position, parameter in enumerate(source.parameters)
            if parameter.multiple_of > 1
        }
        signature = {parameter.name: parameter.type for parameter in source.parameters}
        super().__init__(define(source), signature, {}, promises)
        self._key = digest(repr(source))

    def hash(self) -> str:
        return self._key


def build(source: KernelSource, arch: int) -> Cubin:
    """Compiles for `arch`, such as 90 for sm_90, once in a process."""
    with TRITON_LOCK:
        return _build(source, arch)


@cache
def _build(source: KernelSource, arch: int) -> Cubin:
    options = {
        "num_warps": source.threads // _WARP,
        "num_stages": source.stages,
        "enable_fp_fusion": source.fp_fusion,
        "enable_reflect_ftz": False,  # libdevice keeps denormals, as ATen's kernels do
        "debug": source.has_checks,  # without it, `tl.device_assert` compiles to nothing
        "sanitize_overflow": False,
    }
    target = triton_private.GPUTarget("cuda", arch, _WARP)
    return Cubin(triton.compile(_Program(source), target, options))


def without_spills(launch: Launch, arch: int) -> Launch:
    """The launch or the first leaner one that does not spill; failing that, one that can run."""
    runnable: list[Launch] = []
    for _ in range(_MOST_ATTEMPTS):
        built = build(launch.source, arch)
        if built.shared_bytes <= launch.shared_bytes:
            if not built.spill_bytes:
                return launch
            runnable.append(launch)
        if launch.leaner is None:
            break
        launch = launch.leaner()
    if not runnable:
        raise CapabilityMismatch(
            f"{launch.source.name} needs {built.shared_bytes} bytes of shared memory even with "
            f"smaller tiles, and the target has {launch.shared_bytes}; leave this code uncompiled"
        )
    return min(runnable, key=lambda candidate: build(candidate.source, arch).spill_bytes)
