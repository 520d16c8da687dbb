"""What `explain` returns."""

from dataclasses import dataclass
from typing import Any

from torch_accy.report.model import GraphReport
from torch_accy.report.text import format_graphs, megabytes


@dataclass(frozen=True, repr=False)
class Report:
    """The work of one call. `print` it, or take `to_dict()`; either compiles its kernels."""

    target: str
    graphs: tuple[GraphReport, ...]  # in the order that they run, each as often as it runs
    peak_bytes: int  # the most that the graphs hold at once, beyond what existed before the call
    compile_seconds: float  # AOTAutograd and planning, without Dynamo and Triton
    suggestions: tuple[str, ...] = ()  # options that would help this call

    @property
    def launches(self) -> int:
        return sum(len(graph.steps) for graph in self.graphs)

    @property
    def bytes(self) -> int:
        return sum(graph.bytes for graph in self.graphs)

    def to_dict(self) -> dict[str, Any]:
        return {
            "target": self.target,
            "launches": self.launches,
            "bytes": self.bytes,
            "peak_bytes": self.peak_bytes,
            "compile_seconds": self.compile_seconds,
            "graphs": [graph.to_dict() for graph in self.graphs],
        }

    def __repr__(self) -> str:
        return f"<Report for {self.target}: launches={self.launches}, bytes={self.bytes}>"

    def __str__(self) -> str:
        summary = (
            f"Plan for {self.target}: launches {self.launches}, moved {megabytes(self.bytes)} MB, "
            f"peak {megabytes(self.peak_bytes)} MB, compiled in {self.compile_seconds:.1f} s"
        )
        return "\n".join([summary, *self.suggestions, *format_graphs(self.graphs)])
