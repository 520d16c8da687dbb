"""The parts of a report: runs of graphs, and their steps."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch_accy.artifact import KernelSource, Launch
from torch_accy.runtime import cubin


@dataclass(frozen=True)
class StepReport:
    """One launch."""

    kind: str  # a kernel kind, or "library", or "fallback"
    name: str
    ops: tuple[str, ...]
    location: str
    bytes: int
    launch: Launch | None = None  # the variant that this call chooses
    arch: int = 0
    apart: tuple[tuple[str, str], ...] = ()  # earlier kernels that it did not join, and why
    reason: str = ""  # why a fallback is one

    @cached_property
    def kernel(self) -> KernelSource | None:
        """What runs, which only compiling tells: a variant that spills gives way to another."""
        return cubin.without_spills(self.launch, self.arch).source if self.launch else None

    @cached_property
    def resources(self) -> tuple[int, int] | tuple[None, None]:
        """Registers and spilled bytes of each thread. Asking for them compiles the kernel."""
        if self.kernel is None:
            return None, None
        built = cubin.build(self.kernel, self.arch)
        return built.registers, built.spill_bytes

    def to_dict(self) -> dict[str, Any]:
        registers, spill_bytes = self.resources
        return {
            "kind": self.kind,
            "name": self.name,
            "ops": list(self.ops),
            "location": self.location,
            "bytes": self.bytes,
            "source": self.kernel and self.kernel.text,
            "threads": self.kernel and self.kernel.threads,
            "registers": registers,
            "spill_bytes": spill_bytes,
            "apart": [{"from": name, "reason": reason} for name, reason in self.apart],
            "reason": self.reason or None,
        }


@dataclass(frozen=True)
class GraphReport:
    """One run of a graph."""

    role: str  # "forward", "backward" or "inference"
    steps: tuple[StepReport, ...]

    @property
    def bytes(self) -> int:
        return sum(step.bytes for step in self.steps)

    def to_dict(self) -> dict[str, Any]:
        return {"role": self.role, "steps": [step.to_dict() for step in self.steps]}
