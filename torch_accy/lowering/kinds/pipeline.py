"""A chain of reductions and scans along one axis, with the work before, between and after them.

Along the columns this is the row pipeline; along the rows, a column reduction. A block holds the
whole axis in registers if it can, and else walks it once for each stage.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

from torch_accy.ir import elementwise as ew
from torch_accy.ir import ops
from torch_accy.ir.scalars import identity
from torch_accy.kernel import helpers
from torch_accy.kernel.builder import named
from torch_accy.kernel.ir import Var
from torch_accy.lowering.index import Axis
from torch_accy.lowering.kinds.frame import Frame, Span
from torch_accy.lowering.kinds.reductions import Along, Simple, algebra, combined_as
from torch_accy.lowering.kinds.stages import Stage, stages_of
from torch_accy.lowering.kinds.tile import Results, Tile
from torch_accy.lowering.roots import part_axis


def build(frame: Frame) -> None:
    domain, axis = frame.domain, frame.domain.reduced
    kept = domain.column if axis == domain.row else domain.row
    if domain.parts:
        part, number = frame.split_block(kept)
        spans = {kept: frame.tile_span(kept, number), part_axis(domain.parts): Span(part)}
        bounds = frame.part_bounds(axis, named(part, "part"))
    else:
        spans = {kept: frame.tile_span(kept, frame.block)}
        bounds = frame.size(0), frame.size(axis.size), frame.ragged_end(axis)
    if not frame.schedule.looped:
        hold(frame, {**spans, axis: frame.whole_span(axis)}, stages_of(frame.body))
        return
    *passes, last = stages_of(frame.body, walked=axis)
    results: Results = {}
    for stage in passes:
        _walk(Along(frame, axis), spans, bounds, stage, results)
    Tile(frame, spans, results).perform(last.effects)


def hold(frame: Frame, spans: Mapping[Axis, Span], stages: Sequence[Stage]) -> Tile:
    """Runs the stages on one tile that has the whole reduced axis, so each input is loaded once."""
    along = Along(frame, frame.domain.reduced)

    def scan(tile: Tile, number: int, x: Var) -> Var:
        running = along.prefix(_scan_kind(frame, number), _widened(frame, x))
        return frame.b.convert(running, x.dtype)

    tile = Tile(frame, spans, scanner=scan)
    for stage in stages:
        reductions = [Reduction(along, number) for number in stage.reductions]
        operands = [reduction.operands(tile) for reduction in reductions]
        tile.perform(stage.effects)
        for reduction, xs in zip(reductions, operands, strict=True):
            reduction.record(tile.results, reduction.algebra.whole(xs, spans[along.axis].mask))
    return tile


class Reduction:
    """One of a body's reductions, along one axis of its tiles."""

    def __init__(self, along: Along, number: int) -> None:
        self._along, self._number = along, number
        self._instruction = along.frame.body[number]
        assert isinstance(self._instruction.op, ops.Reduce)
        self.algebra: Simple = algebra(self._instruction.op, along)

    def operands(self, tile: Tile) -> list[Var]:
        return [_widened(tile.frame, x) for x in tile.values(self._instruction.args)]

    def start(self) -> list[Var]:
        shape = self._along.frame.shape(self._instruction.axes)
        return self.algebra.start(combined_as(self._instruction.dtype), shape)

    def step(self, state: Sequence[Var], tile: Tile) -> list[Var]:
        return self.algebra.step(state, self.operands(tile), tile.spans[self._along.axis].mask)

    def record(self, results: Results, found: Sequence[Var]) -> None:
        first = self._along.b.convert(found[0], self._instruction.dtype)
        results[self._number] = [first, *found[1:]]


def loop_with_states(
    along: Along,
    bounds: tuple[Var, Var, Var | None],
    states: Sequence[Sequence[Var]],
    step: Callable[[Span, list[list[Var]]], list[list[Var]]],
) -> list[list[Var]]:
    """Walks an axis tile by tile, carrying several lists of values."""
    frame, (first, stop, masked_from) = along.frame, bounds

    def regroup(flat: Sequence[Var]) -> list[list[Var]]:
        rest = iter(flat)
        return [list(itertools.islice(rest, len(state))) for state in states]

    def body(start: Var, carried: list[Var]) -> list[Var]:
        after = step(frame.span(along.axis, start, masked_from), regroup(carried))
        return [var for state in after for var in state]

    initial = [var for state in states for var in state]
    return regroup(frame.b.loop((first, stop, frame.extents[along.axis]), initial, body))


def _walk(
    along: Along,
    spans: Mapping[Axis, Span],
    bounds: tuple[Var, Var, Var | None],
    stage: Stage,
    results: Results,
) -> None:
    """One pass. Each lane keeps its own state, so the block's lanes meet once, after the loop."""
    frame, b, body = along.frame, along.b, along.frame.body
    reductions = [Reduction(along, number) for number in stage.reductions]
    scans = [number for number in stage.reached(body) if isinstance(body[number].op, ops.Scan)]

    def first_carry(number: int) -> Var:
        kind, dtype = _scan_kind(frame, number), combined_as(body[number].dtype)
        start = b.constant(identity("max" if kind == "logaddexp" else kind, dtype), dtype)
        return b.expand(start, frame.shape(body[number].axes - {along.axis}))

    def step(span: Span, states: list[list[Var]]) -> list[list[Var]]:
        carries = dict(zip(scans, states.pop(), strict=True))

        def scan(tile: Tile, number: int, x: Var) -> Var:
            kind = _scan_kind(frame, number)
            running = helpers.combine(
                b, kind, carries[number], along.prefix(kind, _widened(frame, x))
            )
            carries[number] = _last_lane(along, running)
            return b.convert(running, x.dtype)

        tile = Tile(frame, {**spans, along.axis: span}, results, scan)
        after = [r.step(state, tile) for r, state in zip(reductions, states, strict=True)]
        tile.perform(stage.effects)
        return [*after, list(carries.values())]

    initial = [*(reduction.start() for reduction in reductions), list(map(first_carry, scans))]
    for reduction, state in zip(
        reductions, loop_with_states(along, bounds, initial, step), strict=False
    ):
        reduction.record(results, reduction.algebra.finish(state))


def _last_lane(along: Along, x: Var) -> Var:
    if not along.lanes:
        return x
    frame, extent = along.frame, along.frame.extents[along.axis]
    lanes = frame.lanes(along.axis)
    return along.fold("sum", x, along.b.apply(ew.EQ, lanes, extent - 1))


def _scan_kind(frame: Frame, number: int) -> str:
    op = frame.body[number].op
    assert isinstance(op, ops.Scan)
    return op.kind


def _widened(frame: Frame, x: Var) -> Var:
    return frame.b.convert(x, combined_as(x.dtype))
