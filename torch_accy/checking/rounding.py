"""Tells a wrong result from one that was only rounded otherwise.

No fixed tolerance can: a sum may cancel, and an argmax or a comparison may turn on the last bit.
So the reference is run again with its own rounding disturbed at random, and each element may be as
far from the reference as those runs show that rounding can move it.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_accy.ir import Graph, Node, ops
from torch_accy.ir.elementwise import Elementwise
from torch_accy.ir.evaluate import Evaluation
from torch_accy.passes.match import unrounded

_MOST_RUNS = 48  # only a result that is about to be called wrong takes them all
_MARGIN = 2  # times the furthest that a run has moved an element
_ULPS = 32  # that an op in float32 or float64 may be off; the GPU's quick functions take several
_TF32_EPS = 2**-10


class Difference(NamedTuple):
    """The elements of one result that rounding does not explain, and the worst of them."""

    result: int
    elements: int
    position: tuple[int, ...]
    found: float
    expected: float
    allowed: float


def first_difference(
    graph: Graph, args: Sequence[Any], found: Sequence[Tensor]
) -> Difference | None:
    """Holds `found` to the outputs of `graph`. The arguments stay as they are."""
    expected = _Reference(graph, args).outputs
    bands = [_Band(*pair) for pair in zip(found, expected, strict=True)]
    noise = torch.Generator(graph.device).manual_seed(0)
    for run in range(_MOST_RUNS):
        if not any(band.unexplained.any() for band in bands):
            break
        # An index that is computed from floats may be pushed out of its range.
        with contextlib.suppress(IndexError):
            other = _Reference(graph, args, noise if run else None, rounds=bool(run % 2))
            for band, x in zip(bands, other.outputs, strict=True):
                band.widen(x)
    return next((band.worst(n) for n, band in enumerate(bands) if band.unexplained.any()), None)


class _Band:
    """How far from the reference each element of a result may be, by the runs so far."""

    def __init__(self, found: Tensor, expected: Tensor) -> None:
        self._found, self._expected = _comparable(found), _comparable(expected)
        self._error = _distance(self._found, self._expected)
        self._allowed = torch.full_like(self._error, _underflow(found.dtype))
        self.unexplained = self._error > self._allowed

    def widen(self, other: Tensor) -> None:
        moved = _distance(_comparable(other), self._expected)
        self._allowed = self._allowed.maximum(_MARGIN * moved)
        self.unexplained = self._error > self._allowed

    def worst(self, result: int) -> Difference:
        at = torch.where(self.unexplained, self._error, 0).argmax()
        index = tuple(map(int, torch.unravel_index(at, self._error.shape)))
        found, expected, allowed = (
            x[index].item() for x in (self._found, self._expected, self._allowed)
        )
        return Difference(result, int(self.unexplained.sum()), index, found, expected, allowed)


def _comparable(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x.long()


def _distance(x: Tensor, y: Tensor) -> Tensor:
    """Zero only between equal elements and between NaNs. A NaN is infinitely far from a number."""
    gap = (x - y).double().abs().nan_to_num(math.inf, math.inf)
    return torch.where((x == y) | (x.isnan() & y.isnan()), 0, gap)


def _underflow(dtype: torch.dtype) -> float:
    """Arithmetic may flush denormals, and a narrow float's smallest steps are not relative."""
    if not dtype.is_floating_point:
        return 0.0
    own = torch.finfo(dtype)
    return max(own.tiny * own.eps, min(own.tiny, torch.finfo(torch.float32).tiny))


class _Reference(Evaluation):
    """Takes the liberties of a kernel: with `noise` it rounds otherwise and scatters in another
    order, and unless it `rounds` it keeps float32 between soft conversions."""

    def __init__(
        self,
        graph: Graph,
        args: Sequence[Any],
        noise: torch.Generator | None = None,
        *,
        rounds: bool = True,
    ) -> None:
        self._noise, self._rounds = noise, rounds
        super().__init__(graph, args)

    def _run(self, node: Node) -> None:
        op, values = node.op, self.values
        if isinstance(op, ops.Write):
            old, new = (values[x] for x in node.operands)
            values[node.result] = old.new_empty_strided(old.shape, old.stride()).copy_(new)
        elif not self._rounds and isinstance(op, ops.Convert) and unrounded(node.result) in values:
            values[node.result] = values[unrounded(node.result)]
        elif self._noise and isinstance(op, (Elementwise, ops.Convert, *ops.COMBINING)):
            self._run_disturbed(node)
        else:
            super()._run(node)

    def _run_disturbed(self, node: Node) -> None:
        op, values = node.op, self.values
        exact = {x: values[x] for x in node.operands}
        terms = _terms(node, list(exact.values())) if isinstance(op, ops.COMBINING) else 0
        least = _TF32_EPS if getattr(op, "tf32", False) else 0.0
        for x in node.operands:
            if not isinstance(op, ops.Convert) and not isinstance(x.node.op, ops.Constant):
                values[x] = self._disturbed(exact[x], terms, least)
        if isinstance(op, ops.Scatter) and node.operands[0] not in node.operands[1:]:
            count = values[node.operands[1]].numel()
            order = torch.randperm(count, generator=self._noise, device=self.device)
            values.update({x: values[x].flatten()[order] for x in node.operands[1:]})
        super()._run(node)
        values.update(exact)
        values.update({x: self._disturbed(values[x], terms, least) for x in node.results})

    def _disturbed(self, x: Tensor, terms: int, least: float) -> Tensor:
        if not x.is_floating_point():
            return x
        eps = torch.finfo(x.dtype).eps
        size = max(least, eps * (_ULPS + math.sqrt(terms)) if x.dtype.itemsize >= 4 else eps)
        factors = torch.empty(x.shape, dtype=torch.float64, device=self.device)
        factors.uniform_(1 - size, 1 + size, generator=self._noise)
        return (x.double() * factors).to(x.dtype)


def _terms(node: Node, operands: Sequence[Tensor]) -> int:
    """About the most elements that one result combines."""
    if isinstance(node.op, ops.Reduce):
        return math.prod(operands[0].shape[axis] for axis in node.op.axes)
    return max((side for x in operands for side in x.shape), default=1)
