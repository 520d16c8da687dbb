"""How each reduction is computed: over a tile that holds all of its elements, or tile by tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from torch_accy.ir import elementwise as ew
from torch_accy.ir import ops
from torch_accy.ir.scalars import identity
from torch_accy.kernel import helpers, ir
from torch_accy.kernel.builder import KernelBuilder, joint_shape, named
from torch_accy.kernel.ir import TileShape, Var
from torch_accy.lowering.index import Axis
from torch_accy.lowering.kinds.frame import Frame

_LAST_POSITION = torch.iinfo(torch.int64).max
_NOUNS = {"sum": "total", "prod": "product", "max": "highest", "min": "lowest"}


@dataclass(frozen=True)
class Along:
    """One axis of a tile, to combine lanes along."""

    frame: Frame
    axis: Axis

    @property
    def b(self) -> KernelBuilder:
        return self.frame.b

    @property
    def lanes(self) -> TileShape:
        return self.frame.shape({self.axis})

    def masked(self, kind: str, x: Var, mask: Var | None) -> Var:
        """A masked lane gets the identity here, whatever was loaded for it or computed since."""
        return self.b.select(mask, x, identity(kind, x.dtype))

    def fold(self, kind: str, x: Var, mask: Var | None = None) -> Var:
        x = self.b.expand(self.masked(kind, x, mask), self.lanes)
        if not self.lanes:
            return x
        dim = self.frame.dims.index(self.axis)
        shape = () if len(x.shape) == 1 else (*x.shape[:dim], 1, *x.shape[dim + 1 :])
        folded = self.b.emit(ir.Fold(dim, self._combiner(kind, x)), [x], x.dtype, shape)
        return named(folded, _NOUNS[kind])

    def prefix(self, kind: str, x: Var) -> Var:
        if not self.lanes:
            return x
        op = ir.Prefix(self.frame.dims.index(self.axis), self._combiner(kind, x))
        return named(self.b.emit(op, [self.b.expand(x, self.lanes)], x.dtype), "running")

    def filled(self, value: float, dtype: torch.dtype, shape: TileShape, name: str) -> Var:
        block = self.b.expand(self.b.constant(value, dtype), joint_shape(shape, self.lanes))
        return replace(block, name=name)  # equal starts are one instruction, with several names

    def _combiner(self, kind: str, x: Var) -> str:
        return kind if kind == "sum" else helpers.combiner(self.b, kind, x.dtype).name


def combined_as(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype.itemsize < 4 else dtype


@dataclass(frozen=True)
class Simple:
    """A sum, a product, a max or a min. The other reductions override its four methods."""

    along: Along
    kind: str

    def whole(self, xs: Sequence[Var], mask: Var | None) -> list[Var]:
        return [self.along.fold(self.kind, xs[0], mask)]

    def start(self, dtype: torch.dtype, shape: TileShape) -> list[Var]:
        """What each lane holds before the first tile."""
        return [self.along.filled(identity(self.kind, dtype), dtype, shape, f"lane_{self.kind}")]

    def step(self, state: Sequence[Var], xs: Sequence[Var], mask: Var | None) -> list[Var]:
        x = self.along.masked(self.kind, xs[0], mask)
        return [helpers.combine(self.along.b, self.kind, state[0], x)]

    def finish(self, state: Sequence[Var]) -> list[Var]:
        return self.whole(state, None)


class Extreme(Simple):
    """A max or a min with its lowest position. NaN beats every number."""

    def whole(self, xs: Sequence[Var], mask: Var | None) -> list[Var]:
        b, (x, position) = self.along.b, xs
        best = self.along.fold(self.kind, x, mask)
        return [best, self.along.fold("min", position, b.all_of(mask, self._reaches(x, best)))]

    def start(self, dtype: torch.dtype, shape: TileShape) -> list[Var]:
        position = self.along.filled(_LAST_POSITION, torch.int64, shape, "lane_position")
        return [*super().start(dtype, shape), position]

    def step(self, state: Sequence[Var], xs: Sequence[Var], mask: Var | None) -> list[Var]:
        b = self.along.b
        (best,) = super().step(state, xs, mask)
        old = b.select(self._reaches(state[0], best), state[1], _LAST_POSITION)
        new = b.select(b.all_of(mask, self._reaches(xs[0], best)), xs[1], _LAST_POSITION)
        return [best, b.apply(ew.MINIMUM, old, new)]

    def _reaches(self, x: Var, best: Var) -> Var:
        b = self.along.b
        equal = b.apply(ew.EQ, x, best)
        return b.apply(ew.OR, equal, b.apply(ew.NE, x, x)) if x.dtype.is_floating_point else equal


class Softmax(Simple):
    """The max and the sum of exponentials. Tile by tile, a lane rescales as its max grows."""

    def whole(self, xs: Sequence[Var], mask: Var | None) -> list[Var]:
        peak = self.along.fold("max", xs[0], mask)
        return [peak, self.along.fold("sum", self._exp(xs[0], peak), mask)]

    def start(self, dtype: torch.dtype, shape: TileShape) -> list[Var]:
        return [*super().start(dtype, shape), self.along.filled(0, dtype, shape, "lane_sum")]

    def step(self, state: Sequence[Var], xs: Sequence[Var], mask: Var | None) -> list[Var]:
        b, (peak, total) = self.along.b, state
        x = self.along.masked("max", xs[0], mask)
        gap = b.select(b.apply(ew.EQ, x, peak), 0, b.apply(ew.ABS, b.sub(x, peak)))
        # One exponential serves both cases. The quick one errs only on terms too small to count.
        ratio = named(b.apply(helpers.QUICK_EXP, b.apply(ew.NEG, gap)), "ratio")
        total = b.select(
            b.apply(ew.GT, x, peak), b.add(b.mul(total, ratio), 1), b.add(total, ratio)
        )
        return [b.apply(ew.MAXIMUM, peak, x), total]

    def finish(self, state: Sequence[Var]) -> list[Var]:
        peak = self.along.fold("max", state[0])
        return [peak, self.along.fold("sum", self.along.b.mul(state[1], self._exp(state[0], peak)))]

    def _exp(self, x: Var, peak: Var) -> Var:
        b = self.along.b
        return b.apply(helpers.in_mode(ew.EXP, self.along.frame.numerics), b.sub(x, peak))


class Moments(Simple):
    """The sum and the squared deviations. Tile by tile, a lane updates them as Welford does."""

    def whole(self, xs: Sequence[Var], mask: Var | None) -> list[Var]:
        along, b, (x,) = self.along, self.along.b, xs
        total = along.fold("sum", x, mask)
        count = b.convert(along.frame.size(along.axis.size), x.dtype)
        mean = named(b.apply(helpers.in_mode(ew.DIV, along.frame.numerics), total, count), "mean")
        deviation = named(b.sub(x, mean), "deviation")
        return [total, along.fold("sum", b.mul(deviation, deviation), mask)]

    def start(self, dtype: torch.dtype, shape: TileShape) -> list[Var]:
        sums = [self.along.filled(0, dtype, shape, name) for name in ("lane_sum", "lane_squares")]
        return [*sums, self.along.filled(0, dtype, (), "lane_count")]

    def step(self, state: Sequence[Var], xs: Sequence[Var], mask: Var | None) -> list[Var]:
        b, (total, squares, count), (x,) = self.along.b, state, xs
        deviation = named(b.sub(x, self._mean(total, count)), "deviation")
        weighted = b.mul(deviation, b.div(count, b.add(count, 1)))
        news = b.add(total, x), b.add(squares, b.mul(weighted, deviation)), b.add(count, 1)
        return [b.select(mask, new, old) for new, old in zip(news, state, strict=True)]

    def finish(self, state: Sequence[Var]) -> list[Var]:
        along, b, (sums, squares, counts) = self.along, self.along.b, state
        total = along.fold("sum", sums)
        apart = b.sub(self._mean(sums, counts), self._mean(total, along.fold("sum", counts)))
        return [total, along.fold("sum", b.add(squares, b.mul(b.mul(counts, apart), apart)))]

    def _mean(self, total: Var, count: Var) -> Var:
        return self.along.b.div(total, self.along.b.apply(ew.MAXIMUM, count, 1))


_COMPOUND: dict[str, tuple[type[Simple], str]] = {
    "argmax": (Extreme, "max"),
    "argmin": (Extreme, "min"),
    "softmax": (Softmax, "max"),
    "moments": (Moments, "sum"),
}


def algebra(op: ops.Reduce, along: Along) -> Simple:
    cls, kind = _COMPOUND.get(op.kind, (Simple, op.kind))
    return cls(along, kind)
