"""Roots: the computations that would each be a kernel if nothing were fused."""

from __future__ import annotations

from dataclasses import dataclass

from torch_accy.errors import Origin
from torch_accy.ir import ops
from torch_accy.ir.graph import Node, Value
from torch_accy.ir.sizes import Shape
from torch_accy.lowering.body import Output
from torch_accy.lowering.index import Axis, Index, Point
from torch_accy.lowering.memory import Place
from torch_accy.lowering.tracing import Tracer

# Tells apart the parts of a split reduction. It is no axis of a domain: blocks stand for it.
PART = Axis(2**31, "part")


def axes_of(point: Point) -> frozenset[Axis]:
    return frozenset(axis for index in point for axis in index.axes())


@dataclass(frozen=True, eq=False)
class Root:
    """Computes `value` at each point of `shape` and puts it in `places`."""

    value: Value
    places: tuple[Place, ...]
    origin: Origin

    @property
    def node(self) -> Node:
        return self.value.node

    @property
    def shape(self) -> Shape:
        return self.value.shape

    def trace(self, tracer: Tracer, point: Point) -> list[Output]:
        """An output for each place. Its slot is left for the caller, who may not need to store."""
        return self._plain(tracer.compute(self.value, point), point)

    def _plain(self, result: int, point: Point) -> list[Output]:
        return [Output(-1, self.places[0].address(point), result, axes_of(point))]


class Copy(Root):
    """Puts a value in one more place."""

    def trace(self, tracer: Tracer, point: Point) -> list[Output]:
        return self._plain(tracer.value(self.value, point), point)


class Reduction(Root):
    @property
    def op(self) -> ops.Reduce:
        assert isinstance(self.node.op, ops.Reduce)
        return self.node.op

    @property
    def shape(self) -> Shape:
        return self.node.operands[0].shape

    def reduced(self, point: Point) -> frozenset[Axis]:
        return axes_of(tuple(point[dim] for dim in self.op.axes))

    def trace(self, tracer: Tracer, point: Point) -> list[Output]:
        kept = tuple(index for dim, index in enumerate(point) if dim not in self.op.axes)
        if self.op.parts is not None:
            kept = (Index.of(PART), *kept)
        results = tracer.reduction(
            self.node, self.op.kind, self.node.operands, point, axes := axes_of(kept)
        )
        return [
            Output(-1, place.address(kept), result, axes)
            for place, result in zip(self.places, results, strict=True)
        ]


class Segments(Root):
    """A reduction whose parts are given by data. It is always alone in its group."""

    @property
    def shape(self) -> Shape:
        return self.node.operands[0].shape

    def trace(self, tracer: Tracer, point: Point) -> list[Output]:
        segment = (Index.of(PART),)
        kept, (_, starts, stops) = (*segment, *point[1:]), self.node.operands
        tracer.bounds = tracer.value(starts, segment), tracer.value(stops, segment)
        (total,) = tracer.reduction(self.node, "sum", self.node.operands[:1], point, axes_of(kept))
        if self.node.operands[0].dtype != self.value.dtype:
            total = tracer.emit(ops.Convert(), (total,), self.value.dtype)
        return self._plain(total, kept)


class Scan(Root):
    def along(self, point: Point) -> Index:
        assert isinstance(self.node.op, ops.Scan)
        return point[self.node.op.axis]

    def trace(self, tracer: Tracer, point: Point) -> list[Output]:
        return self._plain(tracer.scan(self.node, point, axes_of(point)), point)


class Scatter(Root):
    """Puts the updates in a place that already holds the base."""

    @property
    def shape(self) -> Shape:
        return self.node.operands[1].shape

    def trace(self, tracer: Tracer, point: Point) -> list[Output]:
        tracer.visited[self.node] = None
        assert isinstance(self.node.op, ops.Scatter)
        _, updates, mask, *indices = self.node.operands
        guard = None if mask.node.op == ops.Constant(True) else tracer.value(mask, point)
        target, valid = tracer.indirect(self.node, tuple(indices), point, guard)
        offset, result = self.places[0].address(target), tracer.value(updates, point)
        return [Output(-1, offset, result, axes_of(point), valid, self.node.op.combine)]
