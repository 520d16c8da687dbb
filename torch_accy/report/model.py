"""The parts of a report: runs of graphs, and their steps."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch_accy.artifact import KernelSource, Launch
from torch_accy.report import occupancy
from torch_accy.runtime import cubin
from torch_accy.target import Target


class _Compiled(NamedTuple):
    launch: Launch
    code: cubin.Cubin
    target: Target

    @property
    def footprint(self) -> tuple[int, int, int, Target]:
        return self.launch.source.threads, self.code.registers, self.code.shared_bytes, self.target


@dataclass(frozen=True)
class StepReport:
    """One launch."""

    kind: str  # a kernel kind, "library", "fallback", or the "upload" of a batch's table
    name: str
    ops: tuple[str, ...]
    location: str
    bytes: int  # distinct ones; a further pass over them counts again
    launch: Launch | None = None  # the variant that this call chooses
    target: Target | None = None
    apart: tuple[tuple[str, str], ...] = ()  # earlier kernels that it did not join, and why
    reason: str = ""  # why a fallback is one
    requested_bytes: int | None = None  # what a kernel's blocks ask for, repeats included

    @cached_property
    def _compiled(self) -> _Compiled | None:
        """What runs, which only compiling tells: a variant that spills gives way to another."""
        if self.launch is None or self.target is None:
            return None
        launch = cubin.without_spills(self.launch, self.target.arch)
        return _Compiled(launch, cubin.build(launch.source, self.target.arch), self.target)

    @property
    def kernel(self) -> KernelSource | None:
        return self._compiled.launch.source if self._compiled else None

    @property
    def blocks(self) -> int | None:
        return self._compiled.launch.blocks if self._compiled else None

    @property
    def resources(self) -> tuple[int, int] | tuple[None, None]:
        """Registers and spilled bytes of each thread. Asking for them compiles the kernel."""
        if self._compiled is None:
            return None, None
        return self._compiled.code.registers, self._compiled.code.spill_bytes

    @property
    def resident_warps(self) -> int | None:
        return occupancy.resident_warps(*self._compiled.footprint) if self._compiled else None

    @property
    def low_occupancy(self) -> tuple[str, ...]:
        """Why a kernel that moves much has too few blocks or warps to fill the card, if it has."""
        exempt = self.bytes <= occupancy.LARGE_BYTES or self.kind in occupancy.TENSOR_CORE_KINDS
        if exempt or (compiled := self._compiled) is None:
            return ()
        return tuple(occupancy.shortfalls(self.kind, compiled.launch.blocks, *compiled.footprint))

    def to_dict(self) -> dict[str, Any]:
        registers, spill_bytes = self.resources
        return {
            "kind": self.kind,
            "name": self.name,
            "ops": list(self.ops),
            "location": self.location,
            "bytes": self.bytes,
            "requested_bytes": self.requested_bytes,
            "source": self.kernel and self.kernel.text,
            "threads": self.kernel and self.kernel.threads,
            "blocks": self.blocks,
            "registers": registers,
            "spill_bytes": spill_bytes,
            "resident_warps": self.resident_warps,
            "low_occupancy": list(self.low_occupancy),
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
